"""Events, errors, options and the clock: plain values, with no I/O."""
