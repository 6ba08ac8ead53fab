"""Models how long transfers take when they share the nodes' links."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

from .scheduler import Scheduler

T = TypeVar("T")


class _Stream(Struct, Generic[T], eq=False):
    """The transfers from one node to another, and the progress of the first."""

    source: str
    target: str
    queue: deque[tuple[T, float]]
    """Each transfer with its size in bytes. The first is in progress."""
    left_bytes: float = 0.0
    """The bytes of the first transfer that remained at the time `since`."""
    bytes_per_s: float = 0.0
    since: float = 0.0
    version: int = 0
    """Rises with each change of speed, so that an end that was scheduled at an earlier speed is ignored."""


class BandwidthModel(Generic[T]):
    """Schedules the start and end of transfers between nodes, and calls `began` and `ended` with each.

    Transfers to one peer run one after another, and each node's link is shared evenly among its peers.
    """

    def __init__(
        self, scheduler: Scheduler, bytes_per_s: float, began: Callable[[T], None], ended: Callable[[T], None]
    ) -> None:
        self.bytes_per_s: defaultdict[str, float] = defaultdict(lambda: bytes_per_s)
        """The speed of each node's link, in each direction."""
        self._scheduler, self._began, self._ended = scheduler, began, ended
        self._outgoing: defaultdict[str, dict[str, _Stream[T]]] = defaultdict(dict)
        self._incoming: defaultdict[str, dict[str, _Stream[T]]] = defaultdict(dict)

    def enqueue(self, source: str, target: str, item: T, size: float) -> None:
        """Queue a transfer of `size` bytes. It begins at once if no other is in progress between those nodes."""
        if stream := self._outgoing[source].get(target):
            stream.queue.append((item, size))
        else:
            stream = _Stream(source, target, deque([(item, size)]))
            self._outgoing[source][target] = self._incoming[target][source] = stream
            self._begin(stream)

    def is_busy(self, source: str, target: str) -> bool:
        """Return whether a transfer from `source` to `target` is in progress."""
        return target in self._outgoing[source]

    def _begin(self, stream: _Stream[T]) -> None:
        item, stream.left_bytes = stream.queue[0]
        stream.bytes_per_s = 0.0
        self._update_speeds(stream)
        self._began(item)

    def _end(self, due: tuple[_Stream[T], int]) -> None:
        stream, version = due
        if version != stream.version:
            return
        self._ended(stream.queue.popleft()[0])
        if stream.queue:
            self._begin(stream)
        else:
            del self._outgoing[stream.source][stream.target], self._incoming[stream.target][stream.source]
            self._update_speeds(stream)

    def _update_speeds(self, changed: _Stream[T]) -> None:
        """Recompute the speed and end of every stream that shares a link with `changed`.

        A stream runs at the smaller of its shares of its two links.
        """
        now, speeds, outgoing, incoming = self._scheduler.now, self.bytes_per_s, self._outgoing, self._incoming
        for stream in (*outgoing[changed.source].values(), *incoming[changed.target].values()):
            source, target = stream.source, stream.target
            leaving, arriving = speeds[source] / len(outgoing[source]), speeds[target] / len(incoming[target])
            speed = leaving if leaving < arriving else arriving
            if speed != stream.bytes_per_s:
                if now > stream.since and stream.bytes_per_s:
                    stream.left_bytes = max(0.0, stream.left_bytes - (now - stream.since) * stream.bytes_per_s)
                stream.bytes_per_s, stream.since = speed, now
                stream.version += 1
                self._scheduler.at(now + stream.left_bytes / speed, None, self._end, (stream, stream.version))
