"""The selector loop, its pool, clocks, backoff and logs."""
