"""`FunctionInvoker` beside a hand-written loop: the CPU for a delivery, and the rate to a slow function."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager

from tests.bench.receiver import delivery
from tests.bench.results import Check, Result, Table, median, ratio, spread
from tests.bench.rig import fresh_rig, interleaved, progress

PATH = "/function"
FUNCTION_TIME = 0.02
# A serial sender's rate is steady from the start, and thousands of calls would take it minutes.
SERIAL_CALLS = 150


class Sending:
    """A sender and the function that it calls. The function is the judge of what was delivered."""

    def __init__(self, sender, function):
        self.name = sender.name
        self._sender = sender
        self._function = function

    def begin(self, names):
        self._function.begin([delivery(PATH, name) for name in names])
        self._sender.begin([])

    def end(self):
        """Return the function's span, and the sender's CPU per delivery in microseconds."""
        try:
            received = self._function.end()
        finally:
            # If the sender has died, that is the error to report.
            sent = self._sender.end()
        return received, sent.cpu / received.events * 1e6


@contextmanager
def sending(rig, name, population, delay=0):
    with rig.receiver(name, delay) as function:
        function.begin([delivery(PATH, pod) for pod in rig.warm_up.names])
        with rig.reader(name, population, url=function.greeting + PATH) as sender:
            function.end()
            yield Sending(sender, function)


def measure_cost(settings):
    costs = {"first list": defaultdict(list), "stream": defaultdict(list)}
    with fresh_rig() as rig:
        population = rig.populate("bench", settings.objects // 2)
        changed = population.cycle(settings.changes)
        for order in interleaved(["loop", "invoker"], settings.runs):
            progress(f"deliveries: {', '.join(order)}")
            with ExitStack() as stack:
                senders = [stack.enter_context(sending(rig, name, population)) for name in order]
                for sender in senders:
                    sender.begin(population.names)
                    costs["first list"][sender.name].append(sender.end()[1])
                for sender in senders:
                    sender.begin(changed)
                population.patch(changed, settings.rate)
                for sender in senders:
                    costs["stream"][sender.name].append(sender.end()[1])
    return {"invoker": cost_result(costs, len(population.names), len(changed))}


def cost_result(costs, listed, changed):
    def against_loop(phase):
        share = median(costs[phase]["invoker"], float) / median(costs[phase]["loop"], float)
        return Check(f"Invoker's CPU per delivery, {phase}, against a hand-written loop", share, "below", 1)

    return Result(
        [against_loop(phase) for phase in costs],
        Table(
            "CPU per delivery",
            ["Sender", f"First list of {listed:,}, µs", f"Stream of {changed:,}, µs"],
            [[name, *(spread(costs[phase][name], float) for phase in costs)] for name in ("loop", "invoker")],
        ),
    )


def measure_rate(settings):
    rates = defaultdict(list)
    with fresh_rig() as rig:
        populations = {
            "loop": rig.populate("serial", SERIAL_CALLS),
            "invoker-32": rig.populate("bench", settings.objects // 2),
        }
        for order in interleaved(list(populations), settings.runs):
            for name in order:
                progress(f"slow function: {name}")
                with sending(rig, name, populations[name], FUNCTION_TIME) as sender:
                    sender.begin(populations[name].names)
                    rates[name].append(sender.end()[0].steady_rate)
    return {"workers": rate_result(rates, populations)}


def rate_result(rates, populations):
    medians = {name: median(runs, float) for name, runs in rates.items()}
    measure = "Deliveries per second, 32 workers against a serial sender"
    return Result(
        ratio(measure, medians, "invoker-32", "loop", "at least", 20),
        Table(
            f"A function that takes {FUNCTION_TIME * 1e3:.0f} ms",
            ["Sender", "Deliveries", "Deliveries per second"],
            [
                [name, f"{len(populations[name].names):,}", spread(runs, float)]
                for name, runs in rates.items()
            ],
        ),
    )
