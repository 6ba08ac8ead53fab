"""The coordinator's queue of requests that no worker can take yet."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice

from .. import Entity
from .request import RequestData
from .worker_protocol import Task

Queued = Entity[RequestData]

_MAX_RETRIES_SCANNED = 32
_MEASURING_SHARE = 0.25
"""The share of `max_wait` for which a lane's rate is measured before any request is refused by it."""


class _Lane:
    """Requests that wait for the same workers, by priority and then by arrival."""

    def __init__(self, first: Queued) -> None:
        self.length = 0
        self.task, self.has_retries = first.data.task, first.data.is_retry()
        self._by_priority: dict[int, OrderedDict[str, Queued]] = {}
        # The rate is measured over the two latest periods, so that it follows a change of capacity.
        self._began = [first.since, first.since]
        self._dispatched = [0, 0]
        self._unserved_since: float | None = None

    def add(self, request: Queued) -> None:
        self._by_priority.setdefault(request.data.task.priority, OrderedDict())[request.key] = request
        self.length += 1

    def remove(self, request: Queued, *, is_dispatched: bool) -> None:
        del (peers := self._by_priority[request.data.task.priority])[request.key]
        if not peers:
            del self._by_priority[request.data.task.priority]
        self.length -= 1
        self._dispatched[1] += is_dispatched

    def in_order(self) -> Iterator[Queued]:
        return chain.from_iterable(self._by_priority[priority].values() for priority in sorted(self._by_priority))

    def from_the_end(self) -> Iterator[Queued]:
        priorities = sorted(self._by_priority, reverse=True)
        return chain.from_iterable(reversed(self._by_priority[priority].values()) for priority in priorities)

    def excess(self, now: float) -> list[Queued]:
        """Return the last requests, which would wait longer than their `max_wait` at the lane's recent rate."""
        max_wait_s = self.task.max_wait_s
        if self.has_retries or not max_wait_s or (seconds := now - self._began[0]) < _MEASURING_SHARE * max_wait_s:
            return []
        capacity = int((sum(self._dispatched) + 1) / seconds * max_wait_s)
        if now - self._began[1] >= max_wait_s:
            self._began, self._dispatched = [self._began[1], now], [self._dispatched[1], 0]
        return list(islice(self.from_the_end(), max(0, self.length - max(1, capacity))))

    def unserved(self, now: float, *, has_workers: bool) -> list[Queued]:
        """Return the retries that have had no worker to wait for during their `max_wait`."""
        if has_workers or not (self.has_retries and (max_wait_s := self.task.max_wait_s)):
            self._unserved_since = None
            return []
        if self._unserved_since is None:
            self._unserved_since = now
        if now - self._unserved_since < max_wait_s:
            return []
        return [request for request in self.in_order() if now - request.since >= max_wait_s]


class RequestQueue:
    """The queued requests, in lanes, so that those which wait for some workers do not hold up the others.

    Args:
        kind_of: Returns a value that is equal for tasks which the same workers can serve.
    """

    def __init__(self, kind_of: Callable[[Task], Hashable]) -> None:
        self._kind_of = kind_of
        self._lanes: dict[Hashable, _Lane] = {}
        self._lane_keys: dict[str, Hashable] = {}

    def __len__(self) -> int:
        return len(self._lane_keys)

    def __contains__(self, key: str) -> bool:
        return key in self._lane_keys

    def add(self, request: Queued) -> None:
        data = request.data
        key = self._kind_of(data.task), data.task.max_wait_s, data.is_retry(), bool(data.task.resumptions)
        self._lane_keys[request.key] = key
        (self._lanes.get(key) or self._lanes.setdefault(key, _Lane(request))).add(request)

    def remove(self, request: Queued, *, is_dispatched: bool) -> None:
        if (key := self._lane_keys.pop(request.key, None)) is not None:
            (lane := self._lanes[key]).remove(request, is_dispatched=is_dispatched)
            if not lane.length:
                del self._lanes[key]

    def last_beside(self, request: Queued) -> Queued:
        """Return the request that would be served last in the lane of this one."""
        return next(self._lanes[self._lane_keys[request.key]].from_the_end())

    def first(self, can_be_routed: Callable[[Queued], object]) -> Queued | None:
        """Return the request to route next, if any can be routed."""
        # Each retry avoids other workers, so one that must wait says little of the next.
        heads = (
            next(filter(can_be_routed, islice(lane.in_order(), _MAX_RETRIES_SCANNED if lane.has_retries else 1)), None)
            for lane in self._lanes.values()
        )
        return min(filter(None, heads), key=_turn, default=None)

    def excess(self, now: float, has_workers: Callable[[Task], object]) -> list[Queued]:
        """Return the requests to refuse now. A lane without workers has no rate, so its requests wait for one."""
        return [request for lane in self._lanes.values() if has_workers(lane.task) for request in lane.excess(now)]

    def unserved(self, now: float, has_workers: Callable[[Task], object]) -> list[Queued]:
        """Return the retries to give up now. They wait for busy workers, but no longer for none than a new request."""
        lanes = self._lanes.values()
        return [each for lane in lanes for each in lane.unserved(now, has_workers=bool(has_workers(lane.task)))]


def _turn(request: Queued) -> tuple[int, bool, int]:
    """A resumed request goes before the others of its priority, since its client sees an answer that has stopped."""
    return request.data.task.priority, not request.data.task.resumptions, request.seq
