"""What a hook notes about its objects: `event.memo` and `event.revisit`."""

import json
from collections.abc import Callable
from typing import Any

from watcher.model.errors import WatcherError
from watcher.model.outbox import Outgoing

LARGEST_MEMO = 16 * 1024


class Memo(dict[str, Any]):
    """A dict that refuses what the journal could not keep, where the hook can still catch that."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *others: Any, **items: Any) -> None:
        changes = dict(*others, **items)
        encode_memo({**self, **changes})
        super().update(changes)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


def encode_memo(memo: dict[str, Any]) -> str:
    """Return the JSON, or no text for an empty memo."""
    try:
        text = json.dumps(memo, allow_nan=False, separators=(",", ":"))
        _check_keys(memo)
    except (TypeError, ValueError) as error:
        raise type(error)(f"event.memo holds only JSON: {error}") from None
    if len(text) > LARGEST_MEMO:
        raise ValueError(
            f"event.memo would be {len(text):,} bytes of JSON, and the limit is {LARGEST_MEMO:,}. "
            "Keep a digest or a name in it instead."
        )
    return text if memo else ""


def _check_keys(value: Any) -> None:
    # JSON would turn 1 into "1", and the next event would not find it.
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise TypeError("keys must be text")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_keys(item)


class Notes:
    """The notes of one call to a hook, by UID. They take effect only if its events are done.

    `read` gives the JSON that the journal has for a UID.
    """

    __slots__ = ("_closed", "_read", "memos", "outgoing", "revisits", "texts", "unconfirmed")

    def __init__(self, read: Callable[[str], str]) -> None:
        self.memos: dict[str, Memo] = {}
        self.revisits: dict[str, float | None] = {}
        """The seconds to wait, or None to cancel."""
        self.texts: dict[str, str] = {}
        """The memos as JSON, once the call has ended."""
        self.unconfirmed: set[str] = set()
        """The revisits that must have the server confirm their object, as if set before the start."""
        self.outgoing: list[Outgoing] = []
        self._read = read
        self._closed = False

    @property
    def has_any(self) -> bool:
        return bool(self.texts or self.revisits or self.outgoing)

    def memo(self, uid: str) -> Memo:
        self._check_open("memo")
        if uid not in self.memos:
            self.memos.setdefault(uid, Memo(json.loads(self._read(uid) or "{}")))
        return self.memos[uid]

    def revisit(self, uid: str, after: float | None) -> None:
        self._check_open("revisit")
        self.revisits[uid] = after

    def close(self, keep: bool) -> None:
        """Raise if a value within a memo has since become something that cannot be kept."""
        self._closed = True
        if keep and self.memos:
            self.texts = {uid: encode_memo(memo) for uid, memo in self.memos.items()}

    def _check_open(self, name: str) -> None:
        if self._closed:
            raise WatcherError(f"event.{name} works only while the hook that was given this event is running")
