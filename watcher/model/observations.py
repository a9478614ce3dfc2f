"""What the stream hands to the journal."""

import msgspec


class Observation(msgspec.Struct, gc=False):
    """An object as the server showed it. What changed is decided against the index."""

    key: str
    uid: str
    version: str
    raw: bytes
    gone: bool = False


def is_before(version: str, other: str) -> bool:
    """Whether one resourceVersion of a kind is known to be older than another."""
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)


class Listed(msgspec.Struct, frozen=True, gc=False):
    """One page of a list. `version` is the list's resourceVersion, and None until the last page."""

    stream: str
    """From a reader it is only the namespace, and the observations' keys have no resource yet."""
    observations: list[Observation]
    first: bool
    version: str | None


class Watched(msgspec.Struct, frozen=True, gc=False):
    """All that has arrived on a watch, and the resourceVersion after it. A bookmark has no observations."""

    stream: str
    observations: list[Observation]
    position: str


class Rewound(msgspec.Struct, frozen=True):
    """The server is behind our position, as after a restore, so it may use a resourceVersion again."""


class Relisting(msgspec.Struct, frozen=True):
    """A relist comes next. A consumer that has no room waits here, so that the list is not stale."""


class Opened(msgspec.Struct, frozen=True):
    """The server has accepted the first watch."""


StreamItem = Listed | Watched | Rewound | Relisting | Opened


class Resource(msgspec.Struct, frozen=True):
    """A kind, as discovery describes it."""

    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool
    verbs: tuple[str, ...] = ()

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural
