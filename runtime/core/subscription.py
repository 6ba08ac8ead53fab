"""Passes a node's new records to a user's function."""

import logging
from collections.abc import Callable

from ...events import Event, Record
from .host import Host

_logger = logging.getLogger("kvratchet")


def subscribe(host: Host, subscriber: Callable[[Record[Event]], object]) -> Callable[[], None]:
    """Call `subscriber` with each record from now on, on another thread. Return a function that ends this."""

    def deliver(records: list[Record[Event]]) -> None:
        for record in records:
            if record.seq > last_seq_before and deliver in host.subscribers:
                try:
                    subscriber(record)
                except Exception:
                    _logger.exception("a subscriber raised on record %d", record.seq)

    def unsubscribe() -> None:
        with host.lock:
            if deliver in host.subscribers:
                host.subscribers.remove(deliver)

    with host.lock:
        last_seq_before = host.engine.seq
        host.subscribers.append(deliver)
    return unsubscribe
