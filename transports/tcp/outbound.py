"""The sending half: for each peer, one thread that writes frames and one that reads the answers."""

import math
import socket
import struct
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...events.peers import address_of
from ..address import family_of, join_address, resolve, split_address
from ..memory import HostMemory
from ..plugin import REVOKED, Listener, WriteOrder
from .sockets import Pump, configure, hang_up
from .wire import ARRIVING, GRANT, HANDSHAKE_S, LANDED, Frame, frames, greet_reader

IDLE_S = 30
_ANSWER_S = 300
"""Seconds to wait for the reader's handshake. It is long because the reader may hold the GIL."""
_SMALL_BYTES = 2**16
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@dataclass(slots=True, eq=False)
class _Write:
    order: WriteOrder
    frames: list[Frame]
    """Those not yet begun, last first."""
    frames_unanswered: int
    pump: Pump | None = None
    link: "_Link | None" = None
    """The connection on which it has begun."""
    reading: bool = False
    """The writing thread is inside its source blocks, so its end cannot be reported yet."""
    error: str | None = None


@dataclass(slots=True, eq=False)
class _Route:
    """What the connections to one peer share, so that a new one takes over from the last at no cost."""

    address: tuple[str, int]
    queue: deque[_Write] = field(default_factory=deque[_Write])
    """The writes that have not begun. A cancelled one is dropped when it comes to the front."""
    link: "_Link | None" = None
    """The connection that takes them."""
    moved_at: float = -math.inf

    def next_write(self) -> _Write | None:
        while self.queue and self.queue[0].error is not None:
            self.queue.popleft()
        return self.queue[0] if self.queue else None


def _is_small(write: _Write) -> bool:
    in_place = isinstance(write.order.memory, HostMemory)
    return in_place and len(write.frames) == 1 and write.frames[0][0].size <= _SMALL_BYTES


class _Link:
    """One connection. When it breaks, all its writes fail, and the next write makes a new one.

    A write that is given up halfway retires it: half a frame cannot be taken back, and the link may be
    clogged. It then ends once its earlier writes are answered, and those that had not begun move on.
    """

    def __init__(self, outbound: "Outbound", route: _Route) -> None:
        self.retired = False
        self.moved_at = -math.inf
        self.writes: dict[_Write, None] = {}
        """Those that have begun on it, and whose end has not been reported."""
        self._outbound = outbound
        self._route = route
        self._address = route.address
        self._lock = outbound.lock
        self._changed = threading.Condition(self._lock)
        self._frames: deque[_Write] = deque()
        self._socket: socket.socket | None = None
        self._descriptor = -1
        self._answered_frames = 0
        self._is_idle = False
        """Connected, with nothing to send."""
        self._begun: _Write | None = None
        """One that `add` could send only part of."""
        self.thread = threading.Thread(target=self._run, name="kvratchet-tcp-write", daemon=True)
        self.thread.start()

    def add(self, write: _Write) -> None:
        """With the lock held."""
        # For a small one, waking the thread would take longer than sending it.
        if self._is_idle and _is_small(write):
            pump = self._next_frame(write)
            self._begin(write)
            pump.send_what_fits()
            if not pump.left:
                return
            write.reading, write.pump, self._begun = True, pump, write
        else:
            self._route.queue.append(write)
        self._is_idle = False
        self._changed.notify()

    def retire(self) -> None:
        """Takes no more writes, and wakes its thread to see that. With the lock held."""
        self.retired = True
        self.wake()

    def wake(self) -> None:
        self._changed.notify()

    def shut(self, why: str) -> None:
        with self._lock:
            writes = list(self.writes)
            if self._route.link is self:
                writes += self._route.queue
                self._route.queue.clear()
                self._route.link = None
            self.retire()
            if self._socket is not None:
                hang_up(self._socket)
        self._outbound.fail(writes, why)

    def _begin(self, write: _Write) -> None:
        write.link = self
        self.writes[write] = None

    def _run(self) -> None:
        answers = threading.Thread(target=self._read_answers, name="kvratchet-tcp-answers", daemon=True)
        why = "the connection was closed"
        try:
            connection = self._connect()
            answers.start()
            while self._send_next():
                pass
            hang_up(connection, socket.SHUT_WR)
            with self._changed:
                self._changed.wait_for(lambda: not self.writes)
        except Exception as error:
            why = f"{join_address(*self._address)}: {error}"
        self.shut(why)
        if answers.ident is not None:
            answers.join()
        self._frames.clear()  # or they would keep a closed pool's tensors alive
        with self._lock:
            if self._socket is not None:
                self._socket.close()

    def _connect(self) -> socket.socket:
        ip = resolve(self._address[0])
        with self._lock:
            if self.retired:
                raise ConnectionError("the node closed")
            connection = self._socket = socket.socket(family_of(ip))
        # Nothing that is unsent at the close is wanted, and the kernel would go on trying for minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        connection.settimeout(HANDSHAKE_S)
        connection.connect((str(ip), self._address[1]))
        connection.settimeout(_ANSWER_S)
        greet_reader(connection, self._outbound.key)
        configure(connection, socket.SO_SNDTIMEO)
        self._descriptor = connection.fileno()
        return connection

    def _next(self) -> _Write | None:
        with self._changed:
            while not (self.retired or self._begun):
                if write := self._route.next_write():
                    self._begin(write)
                    self._is_idle, write.reading = False, True
                    return self._route.queue.popleft()
                self._is_idle, answered = True, self._answered_frames
                is_quiet = not self._changed.wait(IDLE_S) and answered == self._answered_frames
                if is_quiet and not (self.retired or self.writes or self._route.queue):
                    self.retired, self._route.link = True, None
            begun, self._begun = self._begun, None
            return begun

    def _send_next(self) -> bool:
        write = self._next()
        if write is None:
            return False
        try:
            while write.error is None and (write.pump or write.frames):  # whoever sets an error retires the link
                (write.pump or self._next_frame(write)).send(lambda: write.error is not None)
                write.pump = None
        except Exception as error:
            self._outbound.fail([write], f"{join_address(*self._address)}: {error}")
        write.reading = False
        self._outbound.report_if_ended(write)
        return True

    def _next_frame(self, write: _Write) -> Pump:
        header, blocks, window = write.frames.pop()
        loan, packed = write.order.memory.gather(blocks, window), array("B", header.pack())
        self._frames.append(write)
        runs = array("q", packed.buffer_info()) + loan[0]
        return Pump(self._descriptor, (runs, (packed, loan)), len(packed) + header.size)

    def _read_answers(self) -> None:
        assert self._socket is not None
        try:
            while answers := self._socket.recv(4096):
                self.moved_at = self._route.moved_at = time.monotonic()
                for answer in answers.replace(ARRIVING, b""):
                    self._answered(self._frames.popleft(), answer == LANDED[0])
            self.shut("the receiver closed the connection")
        except (OSError, IndexError) as error:
            self.shut(f"the connection broke: {error}")

    def _answered(self, write: _Write, landed: bool) -> None:
        if not landed:
            self._outbound.fail([write], REVOKED)
        with self._lock:
            write.frames_unanswered -= 1
            self._answered_frames += 1
        self._outbound.report_if_ended(write)


class Outbound:
    def __init__(self, key: bytes, listener: Listener) -> None:
        self.key = key
        self.lock = threading.Lock()
        self._listener = listener
        self._routes: dict[str, _Route] = {}
        self._unreported: dict[int, dict[_Write, None]] = {}
        """By ticket, the writes whose end has not been reported."""
        self._links: list[_Link] = []
        """Retired ones too, until some time after their threads have ended."""
        self._prune_above = 0

    def write(self, order: WriteOrder) -> None:
        unsent = frames(order)[::-1]
        write = _Write(order, unsent, len(unsent))
        with self.lock:
            route = self._routes.get(order.peer)
            if route is None or route.link is None:
                route = _Route((split_address(address_of(order.peer))[0], GRANT.unpack(order.grant)[0]))
            (route.link or self._connect(route)).add(write)
            self._routes[order.peer] = route
            self._unreported.setdefault(order.ticket, {})[write] = None

    def idle_s(self, peer: str, ticket: int) -> float:
        """A write that has begun depends on its own connection, which another may have replaced since."""
        with self.lock:
            writes = (write for write in self._unreported.get(ticket, ()) if write.order.peer == peer)
            carriers = {write.link for write in writes if write.link and write.link.retired} or {self._routes.get(peer)}
            return time.monotonic() - min(carrier.moved_at if carrier else -math.inf for carrier in carriers)

    def cancel(self, ticket: int) -> None:
        with self.lock:
            writes = list(self._unreported.get(ticket, ()))
        self.fail(writes, "cancelled")

    def fail(self, writes: Iterable[_Write], why: str) -> None:
        """Gives these writes up, and retires the connections on which they had begun."""
        with self.lock:
            failed = [write for write in writes if self._is_unreported(write)]
            for write in failed:
                write.error = write.error or why
            for write in list(failed):
                if write.link is not None and not write.link.retired:
                    write.link.retire()
                    failed += self._replace_link(self._routes[write.order.peer])
        for write in failed:
            self.report_if_ended(write)

    def report_if_ended(self, write: _Write) -> None:
        with self.lock:
            if not self._is_unreported(write) or write.reading or (write.frames_unanswered and write.error is None):
                return
            del (of_ticket := self._unreported[write.order.ticket])[write]
            if not of_ticket:
                del self._unreported[write.order.ticket]
            if (link := write.link) is not None:
                del link.writes[write]
                if link.retired:  # Its thread waits for the last write to end.
                    link.wake()
        if write.error is None:
            self._listener.landed(write.order)
        else:
            self._listener.failed(write.order, write.error, in_doubt=write.link is not None)

    def close(self) -> None:
        seen: set[_Link] = set()
        while links := self._links_but(seen):
            for link in links:
                link.shut("the node closed")
        for link in seen:
            link.thread.join()

    def _is_unreported(self, write: _Write) -> bool:
        return write in self._unreported.get(write.order.ticket, ())

    def _connect(self, route: _Route) -> _Link:
        if len(self._links) > self._prune_above:
            self._links = [link for link in self._links if link.thread.is_alive()]
            self._routes = {peer: kept for peer, kept in self._routes.items() if kept.link or kept is route}
            self._prune_above = 2 * len(self._links)
        self._links.append(link := _Link(self, route))
        route.link = link
        return link

    def _replace_link(self, route: _Route) -> list[_Write]:
        """Has a new connection take the writes that have not begun. Returns those that fail for want of one."""
        route.link = None
        try:
            if route.next_write():
                self._connect(route)
        except RuntimeError as error:  # The system has no thread for it.
            for write in route.queue:
                write.error = write.error or str(error)
            return [route.queue.popleft() for _ in range(len(route.queue))]
        return []

    def _links_but(self, seen: set[_Link]) -> list[_Link]:
        with self.lock:
            links = [link for link in self._links if link not in seen]
        seen.update(links)
        return links
