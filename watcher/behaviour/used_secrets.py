"""Which Secrets were used for the object in hand, and so are hidden in what is said about it.

A call knows the Secrets that it was given, read or sent. When it ends they are remembered, since the next
call may use what this one kept:

- What `init` used is hidden everywhere, and what was used for an object is hidden for that object.
- An instance that has a state or attributes of its own may carry a Secret to other objects. One from the
  object's own namespace is then hidden for that namespace, and any other everywhere, but for mere words.
"""

import json
import re
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple

from watcher.journal.records import Entry
from watcher.model.errors import ConfigError, WatcherError
from watcher.model.events import Event, split_key
from watcher.model.redactor import Redactor, Span, hide
from watcher.model.secrets import VALUE_FIELDS, is_secret, values_of
from watcher.model.text import Hide, describe, safe_str

# Each scope beside these two is an object's UID, or a namespace in a tuple.
_EVERYWHERE, _NO_OBJECT = 0, 1
_SHELF_BYTES = 1 << 20
_MOST_SHELVES = 3
# Anybody's text may have these, so only the Secret's own object hides them.
_WORDS = re.compile(r"(?:(?:[^\W\d]{1,11}|\d{1,11})(?: |$))+")

_caller = ContextVar["Caller | None"]("caller", default=None)
_in_process = weakref.WeakSet["UsedSecrets"]()
"""Those that have seen a Secret."""
_process_lock = threading.RLock()


class _Secret(NamedTuple):
    namespace: str
    copy: str
    """As JSON, since the hook may change its own."""


class _Use(NamedTuple):
    secret: _Secret
    scope: Hashable = None
    with_words: bool = True


class _Shelf:
    """Some uses. Their values are read when there first is a text to hide, which mostly is never."""

    def __init__(self) -> None:
        self.uses: set[_Use] = set()
        self.size = 0
        self._unread: list[_Use] = []
        self._redactor = Redactor()

    def add(self, use: _Use) -> None:
        if use not in self.uses:
            self.uses.add(use)
            self._unread.append(use)
            self.size += len(use.secret.copy)

    def find(self, text: str, scopes: Collection[Hashable]) -> Iterable[Span]:
        while self._unread:
            secret, scope, with_words = self._unread.pop()
            values, plain = values_of(json.loads(secret.copy))
            self._redactor.add((it for it in values if with_words or not _WORDS.fullmatch(it)), plain, scope)
        return self._redactor.find(text, scopes)


class UsedSecrets:
    """Those of one running watcher. Safe from any thread."""

    def __init__(self) -> None:
        self.callers: set[Caller] = set()
        """Those whose call is running."""
        # A signal handler may log.
        self._lock = threading.RLock()
        self._shelves: list[_Shelf] = []

    def saw(self, obj: Any) -> None:
        """Note an object that a hook gets or sends, if it is a Secret."""
        if not (isinstance(obj, dict) and is_secret(obj)):
            return
        metadata = obj["metadata"] if isinstance(obj.get("metadata"), dict) else {}
        kept = {field: obj.get(field) for field in VALUE_FIELDS}
        kept["metadata"] = {field: metadata.get(field) for field in ("namespace", "name", "annotations")}
        secret = _Secret(str(metadata.get("namespace") or ""), json.dumps(kept, default=str, skipkeys=True))
        with _process_lock:
            _in_process.add(self)
        with self._lock:
            callers = [caller for caller in self._callers() if caller in self.callers]
            for caller in callers:
                caller.shelf = shelf = caller.shelf or _Shelf()
                shelf.add(_Use(secret))
            if not callers:
                self._shelve(_Use(secret, _EVERYWHERE, with_words=False))

    def hide(self, text: str) -> str:
        return (self.hider() or str)(text)

    def hider(self, entry: Entry | None = None) -> Hide | None:
        """Return what hides values in a text about that event, or the one in hand. None if none is known."""
        callers = self._callers()
        if entry:
            callers = [caller for caller in callers if caller.uid in (None, entry.uid)]
        shelves = [*self._shelves, *(shelf for caller in callers if (shelf := caller.shelf))]
        if not shelves:
            return None
        scopes = {None, _EVERYWHERE, *(_scopes(entry.uid, entry.key) if entry else ())}
        scopes.update(scope for caller in callers for scope in _scopes(caller.uid, caller.key))
        return partial(hide, find=partial(self._find, shelves, scopes))

    def remember(self, caller: "Caller", keeps_anything: bool) -> None:
        home = split_key(caller.key)[0]
        with self._lock:
            for secret, _, _ in caller.shelf.uses if caller.shelf else ():
                if caller.is_init:
                    self._shelve(_Use(secret, _EVERYWHERE))
                    continue
                if caller.uid:
                    self._shelve(_Use(secret, caller.uid))
                if keeps_anything:
                    # A patch names no namespace.
                    is_local = caller.is_batch or (home and secret.namespace in (home, ""))
                    for scope in ((home,), _NO_OBJECT) if is_local else (_EVERYWHERE,):
                        self._shelve(_Use(secret, scope, with_words=False))

    def _callers(self) -> list["Caller"]:
        """A thread that a hook has started has no context, so it may work for any call that is running."""
        caller = _caller.get()
        return [caller] if caller and caller.secrets is self else list(self.callers)

    def _shelve(self, use: _Use) -> None:
        shelves = self._shelves
        if shelves and (use in shelves[0].uses or use in shelves[-1].uses):
            return
        if not shelves or shelves[-1].size > _SHELF_BYTES:
            shelves.append(_Shelf())
        if len(shelves) > _MOST_SHELVES:
            # The first stays, since a program reads its own credentials early, and only once.
            del shelves[1]
        shelves[-1].add(use)

    def _find(self, shelves: list[_Shelf], scopes: Collection[Hashable], text: str) -> list[Span]:
        with self._lock:
            return [span for shelf in shelves for span in shelf.find(text, scopes)]


class Caller:
    """One instance's latest call. That outlasts the hook, since its failure is logged afterwards.

    Making it, and each `begin`, put it in the thread's context, from which the instance's tasks inherit it.
    """

    def __init__(self, secrets: UsedSecrets) -> None:
        self.secrets = secrets
        self.uid: str | None = None
        self.key = ""
        self.shelf: _Shelf | None = None
        self.is_init = self.is_batch = False
        _caller.set(self)

    def begin(
        self, entry: Entry | None = None, events: Collection[Event] = (), is_init: bool = False
    ) -> None:
        self.uid, self.key = (entry.uid, entry.key) if entry else (None, "")
        self.shelf, self.is_init = None, is_init
        self.is_batch = entry is None and bool(events)
        self.secrets.callers.add(self)
        if _caller.get() is not self:
            _caller.set(self)
        for event in events:
            if event.obj.get("kind") == "Secret":
                self.secrets.saw(event.obj)
                self.secrets.saw(event.old)

    def begin_last(self) -> None:
        """`terminate` gets the exception of the call before, so that call's Secrets are still in hand."""
        shelf = self.shelf
        self.begin()
        self.shelf = shelf

    def end(self, keeps_anything: Callable[[], bool]) -> None:
        self.secrets.callers.discard(self)
        if self.shelf:
            self.secrets.remember(self, keeps_anything())


def process_hider() -> Hide | None:
    """For a text that names no watcher. On a thread that a hook has started, it may be any watcher's."""
    if caller := _caller.get():
        return caller.secrets.hider()
    with _process_lock:
        everyone = list(_in_process)
    hiders = [hider for secrets in everyone if (hider := secrets.hider())]
    return partial(reduce, lambda text, hider: hider(text), hiders) if hiders else None


def _scopes(uid: str | None, key: str) -> tuple[Hashable, ...]:
    return (_NO_OBJECT,) if uid is None else (uid, (split_key(key)[0],))


def hidden_error(error: BaseException, hide: Hide) -> BaseException:
    """Hide values in an exception and its causes. One whose text cannot be changed is replaced."""
    todo, seen = [error], set[int]()
    while todo:
        if id(each := todo.pop()) in seen:
            continue
        seen.add(id(each))
        todo += filter(None, (each.__cause__, each.__context__))
        todo += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        if (shown := hide(text := safe_str(each))) != text:
            each.args = (shown,)
            if hide(text := safe_str(each)) != text:
                kind = ConfigError if isinstance(error, ConfigError) else WatcherError
                return kind(describe(error, hide)).with_traceback(error.__traceback__)
    return error
