"""What the stream hands to the journal."""

from dataclasses import dataclass

import msgspec


class Observation(msgspec.Struct, gc=False):
    """An object as the server showed it. What changed is decided against the index."""

    key: str
    uid: str
    version: str
    raw: bytes
    gone: bool = False


@dataclass(frozen=True)
class Resource:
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
