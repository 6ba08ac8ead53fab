"""Passes a node's new records to a user's function, from memory."""

import logging
from collections import deque
from collections.abc import Callable

from ...events import Event, LogError, Record
from .delivery import Delivery, RecordFunction
from .host import Host
from .service import Service
from .user_calls import current_call

MAX_BACKLOG_BYTES = 256 * 2**20
"""A subscription ends if the records that wait for it would take more than this in a log."""

_logger = logging.getLogger("kvratchet")


class Subscription(Delivery):
    """One subscriber, which gets each record from its start on."""

    def __init__(self, host: Host, function: RecordFunction) -> None:
        super().__init__(host, "a subscriber", function)
        self._after_seq = host.engine.seq
        self._backlog: deque[tuple[list[Record[Event]], int]] = deque()
        self._backlog_bytes = 0

    def add(self, records: list[Record[Event]], size: int) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._give_up(LogError(f"it is more than {MAX_BACKLOG_BYTES:,} bytes behind; use Node.follow instead"))
            return
        self._backlog.append((records, size))
        self._backlog_bytes += size
        self.wake()

    def stop(self) -> None:
        super().stop()
        self._backlog.clear()
        self._host.subscribers.pop(self, None)

    def _has_more(self) -> bool:
        return bool(self._backlog)

    def _deliver_some(self) -> None:
        with self._host.lock:
            records, size = self._backlog.popleft() if self._backlog else ([], 0)
            self._backlog_bytes -= size
        for record in records:
            if record.seq > self._after_seq and not self._deliver(record):
                return


class Subscriptions(Service):
    """A node's subscribers."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host
        self._all: dict[Subscription, None] = {}

    def add(self, function: RecordFunction) -> Callable[[], None]:
        """Start a subscription, and return a function that ends it."""

        def unsubscribe() -> None:
            with self._host.lock:
                self._all.pop(subscription, None)
                subscription.stop()

        with self._host.lock:
            self._all[subscription := Subscription(self._host, function)] = None
            self._host.subscribers[subscription] = subscription.add
        return unsubscribe

    def stop(self) -> None:
        with self._host.lock:
            held_up = [each for each in self._all if each.is_held_up_by_caller() and current_call.get() is not each]
            for subscription in held_up:
                subscription.abandon()
        if held_up:
            _logger.warning("close() blocks the event loop, so an async subscriber may miss records; use aclose()")

    def close(self) -> None:
        with self._host.lock:
            for subscription in self._all:
                subscription.abandon()
