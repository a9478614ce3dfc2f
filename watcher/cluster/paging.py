"""Reading a list page by page, from a server that may not page as it should."""

from typing import Any

from watcher.cluster.session import Session, TooLong, read_body
from watcher.model.errors import ConfigError
from watcher.model.observations import Resource

# A page of very large objects can be longer. It is then asked for again, with fewer.
LONGEST_PAGE = 256 << 20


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
