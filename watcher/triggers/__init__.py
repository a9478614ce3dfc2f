"""The trigger controller: a watcher that starts and stops a FunctionInvoker for each trigger."""
