"""The options of one run, drawn from its seed."""

import random
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Scenario:
    durable: bool
    """Only with a journal on disk is the process killed, stopped or deposed."""
    workers: int
    pooled: bool
    namespaces: tuple[str, ...]
    keys: tuple[str, ...]
    max_pending: int
    max_attempts: int
    retry_for: float | None
    debounce: float | None
    debounce_max: float | None

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        debounce = rng.choice((None, None, 0.5))
        return cls(
            durable=rng.random() < 0.65,
            workers=rng.choice((1, 2, 3, 4)),
            pooled=rng.random() < 0.5,
            namespaces=rng.choice(((), ("a", "b"))),
            keys=tuple(f"{'ab'[n % 2]}/{n}" for n in range(rng.choice((2, 5, 10)))),
            max_pending=rng.choice((1, 4, 12, 1000)),
            max_attempts=rng.choice((1, 2, 3)),
            retry_for=rng.choice((None, 4.0)),
            debounce=debounce,
            debounce_max=debounce and 2.0,
        )
