"""Run more seeds, or longer ones, than the tests do."""

import argparse
import sys
from collections import Counter

from tests.simulation.world import ROUNDS, Breach, simulate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="bursts of writes for each seed")
    options = parser.parse_args()
    if min(options.seeds, options.rounds) < 1:
        parser.error("--seeds and --rounds must be at least 1")
    happened: Counter[str] = Counter()
    for seed in range(options.first, options.first + options.seeds):
        try:
            happened += simulate(seed, options.rounds)
        except Breach as breach:
            sys.exit(f"Seed {seed} broke the contract. {breach}")
    for what, count in sorted(happened.items()):
        print(f"{count:9} {what}")
    print(f"The contract held for {options.seeds} seeds.")


if __name__ == "__main__":
    main()
