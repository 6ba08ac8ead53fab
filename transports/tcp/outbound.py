"""The sending half of the TCP transport.

The frames for one peer wait in one queue, from which several connections take them. Each connection stages its own
frame, so a CUDA pool's copies overlap with the sending of other frames. One more connection takes only small rooms.
"""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from ...events.peers import address_of
from ..address import split_address
from ..memory import HostMemory
from ..plugin import Listener, WriteOrder
from ..write_queue import WriteQueue
from .link import Link, Write
from .wire import GRANT, Frame, split_into_frames

SMALL_ROOM_BYTES = 2**20
"""A room is small while it has no more than this in the queue."""
_SEND_NOW_BYTES = 2**16
"""Up to this size, sending a write takes less time than waking a thread for it."""
_GROW_PAUSE_S = 5
"""After a connection has broken, the others do the work for this long before a new one is tried."""


class _Route:
    """The queue of frames for one peer, and the links that send them.

    The caller holds the lock, except for `fail` and `report_if_ended`.
    """

    def __init__(self, outbound: "Outbound", address: tuple[str, int]) -> None:
        self.address = address
        self.progress_at = -math.inf
        """When the peer last answered on any link."""
        self.queue = WriteQueue[Write, Frame]()
        self._outbound = outbound
        self._small_link: Link | None = None
        """The link for small rooms."""
        self._shared_links: list[Link] = []
        """The links for rooms of any size."""
        self._grow_at = -math.inf

    @property
    def links(self) -> list[Link]:
        return [self._small_link, *self._shared_links] if self._small_link else self._shared_links

    def add(self, write: Write, frames: list[Frame]) -> bool:
        """Queue a write, or send it at once if it is tiny and a link is idle. Return whether all of it was sent.

        Raise `RuntimeError` if there is no link, and the system cannot start a thread for one.
        """
        small_link, is_tiny = self._small_link, len(frames) == 1 and frames[0][0].size <= _SEND_NOW_BYTES
        if is_tiny and isinstance(write.order.memory, HostMemory) and small_link and small_link.is_idle:
            return small_link.send_now(write, frames[0])
        room_bytes = self.queue.add(write, write.order.ticket, [(frame, frame[0].size) for frame in frames])
        if small_link and small_link.is_connected and max(room_bytes, self.queue.bytes) <= SMALL_ROOM_BYTES:
            small_link.wake()
        else:
            self.assign_links()
        return False

    def take(self, link: Link) -> tuple[Write, Frame] | None:
        """Return the next frame for a link to send, if there is one."""
        if link is self._small_link and self._has_shared_connection():
            return self.queue.take_small(SMALL_ROOM_BYTES)
        return self.queue.take()

    def assign_links(self) -> None:
        """Wake or open a link for each queued frame, as far as there may be links."""
        frames, has_small_room = self.queue.parts, self.queue.smallest_room_bytes <= SMALL_ROOM_BYTES
        if has_small_room and not self._small_link:
            self._small_link = self._open_link()
        elif frames and self._small_link and (has_small_room or not self._has_shared_connection()):
            self._small_link.wake()
        idle = [link for link in self._shared_links if link.is_idle][:frames]
        for link in idle:
            link.wake()
        if self.queue.bytes > SMALL_ROOM_BYTES or not has_small_room:
            for _ in range(min(frames - len(idle), self._outbound.connections - len(self._shared_links))):
                self._shared_links += filter(None, [self._open_link()])

    def retire(self, link: Link) -> list[Write]:
        """Stop using a link. Return the queued writes that have failed because no other link can be opened."""
        try:
            if self._remove(link):
                self.assign_links()
        except RuntimeError as error:
            return self._fail_queued(str(error))
        return []

    def remove_broken(self, link: Link, why: str) -> list[Write]:
        """Stop using a link that has broken. If it was the last, fail the queued writes and return them."""
        if not self._remove(link):
            return []
        if not self.links:
            return self._fail_queued(why)
        self._grow_at = time.monotonic() + _GROW_PAUSE_S
        self.assign_links()
        return []

    def fail(self, writes: list[Write], why: str) -> None:
        self._outbound.fail(writes, why)

    def report_if_ended(self, write: Write) -> None:
        self._outbound.report_if_ended(write)

    def _has_shared_connection(self) -> bool:
        return any(link.is_connected for link in self._shared_links)

    def _remove(self, link: Link) -> bool:
        """Take a link out of the route, and return whether it was still in it."""
        if link.is_retired:
            return False
        link.stop_taking()
        if link is self._small_link:
            self._small_link = None
        else:
            self._shared_links.remove(link)
        return True

    def _fail_queued(self, why: str) -> list[Write]:
        for write in (writes := self.queue.writes()):
            write.error = write.error or why
            self.queue.discard(write)
        return writes

    def _open_link(self) -> Link | None:
        """Return a new link, or None if the present ones must do. More are opened only once one has connected."""
        if not self.links:
            return self._outbound.open_link(self)
        if time.monotonic() >= self._grow_at and any(link.is_connected for link in self.links):
            with suppress(RuntimeError):  # The system cannot start another thread.
                return self._outbound.open_link(self)
        return None


class Outbound:
    """Sends writes to peers, and reports how each ends. One lock guards this object, its routes and their links."""

    def __init__(self, key: bytes, listener: Listener, connections: int) -> None:
        self.connections = connections
        self._key, self._listener = key, listener
        self._lock = threading.Lock()
        self._routes: dict[str, _Route] = {}
        self._unreported: dict[int, dict[Write, None]] = {}
        """By ticket, the writes whose end has not been reported."""
        self._links: list[Link] = []
        """All links, including retired ones. Those whose thread has ended are pruned from time to time."""
        self._prune_above = 0

    def write(self, order: WriteOrder) -> bool:
        """Begin or queue a write, and return whether all of it has been sent already."""
        # Each frame has a cost, so split a write only as far as it takes to give every link two.
        queued = known.queue.parts if (known := self._routes.get(order.peer)) else 0
        frames = split_into_frames(order, max(1, 2 * self.connections - queued))
        write = Write(order, len(frames))
        with self._lock:
            route = self._routes.get(order.peer)
            if route is None or not route.links:
                route = _Route(self, (split_address(address_of(order.peer))[0], GRANT.unpack(order.grant)[0]))
            has_left = route.add(write, frames)
            self._routes[order.peer] = route
            self._unreported.setdefault(order.ticket, {})[write] = None
        return has_left

    def idle_s(self, peer: str, ticket: int) -> float:
        """Return the longest silence of a link that owes the room an answer, or if there is none, that of the peer."""
        with self._lock:
            writes = (write for write in self._unreported.get(ticket, ()) if write.order.peer == peer)
            paths = {link for write in writes for link in write.links_owing_answers()} or {self._routes.get(peer)}
            return time.monotonic() - min(path.progress_at if path else -math.inf for path in paths)

    def cancel(self, ticket: int) -> None:
        with self._lock:
            writes = list(self._unreported.get(ticket, ()))
        self.fail(writes, "cancelled")

    def fail(self, writes: Iterable[Write], why: str) -> None:
        """Fail these writes, and retire the links on which they have unanswered frames."""
        with self._lock:
            failed = [write for write in writes if self._is_unreported(write)]
            for write in failed:
                write.error = write.error or why
                if route := self._routes.get(write.order.peer):
                    route.queue.discard(write)
            for write in failed:  # This also visits those that it appends.
                for link in write.links_owing_answers():
                    failed += link.leave_route()
        for write in failed:
            self.report_if_ended(write)

    def report_if_ended(self, write: Write) -> None:
        """Report the write to the listener, once, if it has landed or failed and its source is no longer being read."""
        with self._lock:
            if not self._is_unreported(write) or write.readers or (write.frames_left and write.error is None):
                return
            del (of_ticket := self._unreported[write.order.ticket])[write]
            if not of_ticket:
                del self._unreported[write.order.ticket]
            for link in write.links:
                link.forget(write)
        if write.error is None:
            self._listener.landed(write.order)
        else:
            self._listener.failed(write.order, write.error, in_doubt=bool(write.links))

    def open_link(self, route: _Route) -> Link:
        """Start a link. The caller holds the lock."""
        if len(self._links) > self._prune_above:
            self._links = [link for link in self._links if link.thread.is_alive()]
            self._routes = {peer: kept for peer, kept in self._routes.items() if kept.links or kept is route}
            self._prune_above = 2 * len(self._links)
        self._links.append(link := Link(route, self._lock, self._key))
        return link

    def close(self) -> None:
        seen: set[Link] = set()
        while links := self._take_unseen_links(seen):
            for link in links:
                link.abort("the node closed")
        for link in seen:
            link.thread.join()

    def _is_unreported(self, write: Write) -> bool:
        return write in self._unreported.get(write.order.ticket, ())

    def _take_unseen_links(self, seen: set[Link]) -> list[Link]:
        """Return the links that are not in `seen`, and add them to it."""
        with self._lock:
            links = [link for link in self._links if link not in seen]
        seen.update(links)
        return links
