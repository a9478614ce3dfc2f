"""Reading a list page by page, from a server that may not page as it should."""

from typing import Any

import msgspec

from watcher.cluster.discovery import resource_path
from watcher.cluster.http.replies import TooLong, read_body
from watcher.cluster.http.session import Session
from watcher.model.errors import ApiError, ConfigError, Unreadable
from watcher.model.observations import Resource

# A page of very large objects can be longer. It is then asked for again, with fewer.
LONGEST_PAGE = 256 << 20
_MOST_LISTS = 3


class Pager:
    """For one list at a time."""

    def __init__(self) -> None:
        self._most: int | None = None
        self._followed: set[str] = set()

    def read(
        self, session: Session, path: str, params: dict[str, Any], headers: dict[str, str] | None = None
    ) -> bytes:
        """Return the page that `params` ask for, with fewer objects than their `limit` if need be."""
        if token := params.get("continue"):
            self._followed.add(token)
        else:
            self._followed.clear()
        while True:
            limit = min(params["limit"], self._most or params["limit"])
            try:
                with session.open("GET", path, params={**params, "limit": limit}, headers=headers) as reply:
                    return read_body(reply, LONGEST_PAGE)
            except TooLong:
                if limit == 1:
                    raise
                self._most = max(1, limit // 16)

    def check(self, token: str | None, resource: Resource) -> None:
        """Raise if a page's `continue` token leads back to a page that has been read."""
        if token in self._followed:
            raise ConfigError(
                f"the list of {resource} never ends: the server repeats its continue token.\n"
                "Check that no proxy on the way caches replies or drops the query of a URL."
            )
        if not token:
            self._followed.clear()


class _Metadata(msgspec.Struct):
    token: str | None = msgspec.field(name="continue", default=None)


class _Page(msgspec.Struct):
    # No default: a reply without items must not pass for an empty list.
    items: list[dict[str, Any]] | None
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def list_all(
    session: Session, resource: Resource, namespace: str | None, params: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the objects of one consistent list. It starts again if its token expires between pages."""
    pager, path, lists = Pager(), resource_path(resource, namespace), 1
    objects: list[dict[str, Any]] = []
    rest: dict[str, str] = {}
    while True:
        try:
            page = msgspec.json.decode(pager.read(session, path, params | rest), type=_Page)
        except ApiError as error:
            if error.status != 410 or not rest or lists == _MOST_LISTS:
                raise
            objects, rest, lists = [], {}, lists + 1
            continue
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Unreadable(f"the reply from {session.server} is not a JSON object with items") from None
        objects += (
            {"kind": resource.kind, "apiVersion": resource.api_version, **o} for o in page.items or ()
        )
        pager.check(page.metadata.token, resource)
        if not page.metadata.token:
            return objects
        rest = {"continue": page.metadata.token}
