"""One POST for each notification, signed as Standard Webhooks specifies."""

import time
from typing import Any

from watcher.model.events import EventType
from watcher.model.pool import Pool
from watcher.rules.destinations.base import HttpSink, notification_in
from watcher.rules.signature import signature_headers, signing_key


class Webhook(HttpSink):
    workers = Pool(4)

    def handle_event(self, event_type: EventType, obj: dict[str, Any], state: None) -> None:
        self._hold_back(self.event)
        note, destination = notification_in(self.event), self._route.destination
        body, headers = note.public(), {"webhook-id": note.id}
        if destination and destination.signing_secret:
            key = signing_key(destination.signing_secret.value)
            headers |= signature_headers(key, note.id, int(time.time()), body)
        self._post(self.event.id, self._url, headers, body)
        self._count_sent([note])
