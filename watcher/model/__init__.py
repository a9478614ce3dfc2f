"""Events, errors and options: plain values, with no threads, sleeps or logs."""
