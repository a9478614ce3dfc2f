"""POSTs each change to a function.

python -m watcher.run handlers.function_invoker --kind pod --set url=http://127.0.0.1:8888
"""

from watcher import FunctionInvoker


class Invoker(FunctionInvoker[None]):
    """Takes all of its options from the command line."""
