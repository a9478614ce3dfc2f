"""The options of one seed, and the scopes that its watcher may be given."""

import random
from dataclasses import dataclass
from typing import NamedTuple, Self

TIERS = {"team-a": "gold", "team-b": "plain", "ops": "gold"}
"""The namespaces, with the first label of each."""
GOLD = "tier=gold"
COLOURS = ("red", "green", "blue")

# What each value of the options covers is spelt out, so that the package is not its own judge.
NAMESPACES = {
    "": set(TIERS),
    "team-a": {"team-a"},
    "team-a,team-b": {"team-a", "team-b"},
    "team-b,ops": {"team-b", "ops"},
    "team-*": {"team-a", "team-b"},
    "*-a,ops": {"team-a", "ops"},
    GOLD: set(TIERS),
}
SELECTORS = {"": set(COLOURS), "colour=red": {"red"}, "colour!=blue": {"red", "green"}}


class Scope(NamedTuple):
    namespaces: str
    selector: str

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        return cls(rng.choice((*NAMESPACES, GOLD)), rng.choice(("", *SELECTORS)))

    def changed(self, rng: random.Random) -> "Scope":
        other = self.draw(rng)
        one = (self._replace(namespaces=other.namespaces), self._replace(selector=other.selector))
        return rng.choice((*one, other))

    def has(self, key: str, colour: str | None, is_gold: bool) -> bool:
        """`is_gold` is about the object's namespace."""
        if self.namespaces == GOLD and not is_gold:
            return False
        return key.partition("/")[0] in NAMESPACES[self.namespaces] and colour in SELECTORS[self.selector]


@dataclass(frozen=True)
class Scenario:
    durable: bool
    """Only with a journal on disk is a process killed, stopped, deposed or given another scope."""
    shards: int
    """With one, the watcher is not split, and its replicas stand by for each other."""
    replicas: int
    scope: Scope
    """The first."""
    rescopes: bool
    relabels: bool
    """Whether the namespaces' labels change."""
    workers: int
    pooled: bool
    keys: tuple[str, ...]
    max_pending: int
    max_attempts: int
    retry_for: float | None
    debounce: float | None
    debounce_max: float | None
    batch_size: int | None
    batch_wait: float
    outbox: bool
    """Whether its hook passes each event on to a second watcher."""

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        durable = rng.random() < 0.85
        debounce, batch_size = rng.choice((None, None, None, 0.5)), rng.choice((None, None, 2, 8))
        return cls(
            durable=durable,
            shards=rng.choice((1, 4)) if durable else 1,
            replicas=rng.choice((1, 2, 2, 3)) if durable else 1,
            scope=Scope.draw(rng),
            rescopes=durable and rng.random() < 0.75,
            relabels=rng.random() < 0.6,
            workers=rng.choice((1, 2, 3, 4)),
            pooled=rng.random() < 0.5,
            keys=tuple(f"{list(TIERS)[n % 3]}/{n}" for n in range(rng.choice((3, 6, 12)))),
            max_pending=rng.choice((1, 4, 12, 1000)),
            max_attempts=rng.choice((1, 2, 3)),
            retry_for=rng.choice((None, 4.0)),
            debounce=debounce,
            debounce_max=debounce and 2.0,
            batch_size=batch_size,
            batch_wait=rng.choice((0, 0.3)) if batch_size else 0,
            outbox=rng.random() < 0.3,
        )
