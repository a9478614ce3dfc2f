"""`FunctionInvoker` beside a hand-written loop: the CPU for a delivery, and the rate to a slow function.

Also how soon and how fast it drains a backlog once a function recovers.
"""

import signal
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from tests.bench.api import wait_until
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

    def fail(self):
        self._function.process.send_signal(signal.SIGUSR1)

    def recover(self):
        """Return when that was, on the clock of the function's span."""
        self._function.process.send_signal(signal.SIGUSR2)
        return time.monotonic()

    def wait_for_a_failure(self):
        wait_until(lambda: "the function is failing" in self._sender.log(), "the invoker's first calls")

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


def measure_recovery(settings):
    """Each backlog is a first list, which is all pending before the first call."""
    rates, delays = defaultdict(list), []
    with fresh_rig() as rig:
        population = rig.populate("bench", 2 * settings.objects)
        for order in interleaved(["fresh", "recovered"], settings.runs):
            for backlog in order:
                progress(f"backlog: {backlog}")
                with sending(rig, "invoker", population) as sender:
                    if backlog == "recovered":
                        recovered_at = through_an_outage(sender, population.names, settings.outage)
                    else:
                        sender.begin(population.names)
                    span = sender.end()[0]
                rates[backlog].append(span.steady_rate)
                if backlog == "recovered":
                    delays.append(span.first - recovered_at)
    return {"recovery": recovery_result(rates, delays, len(population.names), settings.outage)}


def through_an_outage(sender, names, seconds):
    sender.fail()
    sender.begin(names)
    sender.wait_for_a_failure()
    time.sleep(seconds)
    return sender.recover()


def recovery_result(rates, delays, pending, outage):
    medians = {backlog: median(runs, float) for backlog, runs in rates.items()}
    about = f"{pending:,} pending events when a function recovers"
    return Result(
        [
            Check(f"{about}: first delivery after", median(delays, float), "at most", 2, " s"),
            *ratio(f"{about}: rate against a fresh backlog", medians, "recovered", "fresh", "at least", 0.8),
        ],
        Table(
            f"A backlog of {pending:,} events",
            ["Backlog", "Deliveries per second", "Seconds from the recovery to the first"],
            [
                ["fresh", spread(rates["fresh"], float), ""],
                [f"after {outage} s of 503", spread(rates["recovered"], float), spread(delays, float, 2)],
            ],
        ),
    )
