"""List-then-watch as a state machine with no I/O, and the reader that drives it."""
