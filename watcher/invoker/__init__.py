"""`FunctionInvoker`: a watcher that POSTs each change to a function."""
