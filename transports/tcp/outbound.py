"""The sending half of the TCP transport.

Each connection has one thread that writes frames and one that reads answers.
"""

import math
import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...events.peers import address_of
from ..address import RESET_ON_CLOSE, family_of, join_address, resolve, split_address
from ..memory import HostMemory
from ..plugin import REVOKED, Listener, WriteOrder
from .sockets import VectoredIO, configure, shut_down
from .wire import ARRIVING, GRANT, HANDSHAKE_S, LANDED, Frame, handshake_as_writer, split_into_frames

IDLE_S = 30
"""How long an unused connection stays open."""
_READER_HANDSHAKE_S = 300
"""Seconds to wait for the reader's handshake. It is long because the reader may hold the GIL."""
_SMALL_BYTES = 2**16


@dataclass(slots=True, eq=False)
class _Write:
    """A write whose end has not been reported, and its progress."""

    order: WriteOrder
    frames: list[Frame]
    """The frames that have not begun, in reverse order."""
    frames_unanswered: int
    frame_io: VectoredIO | None = None
    """The rest of a frame that `_Link.add` could send only in part."""
    link: "_Link | None" = None
    """The connection on which the write has begun, if it has."""
    is_reading: bool = False
    """Whether the writing thread may be reading the source blocks, so that the end cannot be reported yet."""
    error: str | None = None


@dataclass(slots=True, eq=False)
class _Route:
    """The state that successive connections to one peer share, so that a new one takes over the queue as it is."""

    address: tuple[str, int]
    queue: deque[_Write] = field(default_factory=deque[_Write])
    """The writes that have not begun. A cancelled one is dropped when it comes to the front."""
    link: "_Link | None" = None
    """The connection that takes writes from the queue."""
    progress_at: float = -math.inf
    """When the peer last answered on any connection."""

    def next_write(self) -> _Write | None:
        """Return the first queued write that has not failed, and leave it in the queue."""
        while self.queue and self.queue[0].error is not None:
            self.queue.popleft()
        return self.queue[0] if self.queue else None


def _is_small(write: _Write) -> bool:
    """Return whether the write is one small frame from host memory, which the caller's thread may send."""
    in_place = isinstance(write.order.memory, HostMemory)
    return in_place and len(write.frames) == 1 and write.frames[0][0].size <= _SMALL_BYTES


class _Link:
    """One data connection. When it breaks, all its writes fail, and the next write makes a new connection.

    Abandoning a write that has begun retires the link, because half a frame cannot be recalled and the link may be
    clogged. A retired link closes once its earlier writes are answered. Writes that had not begun move to a new link.
    """

    def __init__(self, outbound: "Outbound", route: _Route) -> None:
        self.retired = False
        self.progress_at = -math.inf
        self.writes: dict[_Write, None] = {}
        """The writes that have begun on this link, and whose end has not been reported."""
        self._outbound = outbound
        self._route = route
        self._address = route.address
        self._lock = outbound.lock
        self._changed = threading.Condition(self._lock)
        self._unanswered: deque[_Write] = deque()
        """For each frame that awaits its answer, in order, the write that it belongs to."""
        self._socket: socket.socket | None = None
        self._descriptor = -1
        self._answered_frames = 0
        self._is_idle = False
        """Whether the link is connected and has nothing to send."""
        self._partly_sent: _Write | None = None
        """A write that `add` could send only in part, for the writing thread to finish."""
        self.thread = threading.Thread(target=self._run, name="kvratchet-tcp-write", daemon=True)
        self.thread.start()

    def add(self, write: _Write) -> bool:
        """Queue a write, or send it at once if it is small and the link is idle. The caller holds the lock.

        Returns whether all of it has been sent.
        """
        # For a small write, waking the thread would take longer than sending it.
        if self._is_idle and _is_small(write):
            frame_io = self._next_frame(write)
            self._begin(write)
            frame_io.send_what_fits()
            if not frame_io.left:
                return True
            write.is_reading, write.frame_io, self._partly_sent = True, frame_io, write
        else:
            self._route.queue.append(write)
        self._is_idle = False
        self._changed.notify()
        return False

    def retire(self) -> None:
        """Stop taking writes, and wake the writing thread so that it notices. The caller holds the lock."""
        self.retired = True
        self.wake()

    def wake(self) -> None:
        self._changed.notify()

    def abort(self, why: str) -> None:
        """Shut the connection down and fail its writes, including the queued ones unless another link took over."""
        with self._lock:
            writes = list(self.writes)
            if self._route.link is self:
                writes += self._route.queue
                self._route.queue.clear()
                self._route.link = None
            self.retire()
            if self._socket is not None:
                shut_down(self._socket)
        self._outbound.fail(writes, why)

    def _begin(self, write: _Write) -> None:
        write.link = self
        self.writes[write] = None

    def _run(self) -> None:
        """Connect, send until the link is retired, wait for the last answers, and close."""
        answers = threading.Thread(target=self._read_answers, name="kvratchet-tcp-answers", daemon=True)
        why = "the connection was closed"
        try:
            connection = self._connect()
            answers.start()
            while self._send_next():
                pass
            shut_down(connection, socket.SHUT_WR)
            with self._changed:
                self._changed.wait_for(lambda: not self.writes)
        except Exception as error:
            why = f"{join_address(*self._address)}: {error}"
        self.abort(why)
        if answers.ident is not None:
            answers.join()
        self._unanswered.clear()  # These writes would keep a closed pool's tensors alive.
        with self._lock:
            if self._socket is not None:
                self._socket.close()

    def _connect(self) -> socket.socket:
        ip = resolve(self._address[0])
        with self._lock:
            if self.retired:
                raise ConnectionError("the node closed")
            connection = self._socket = socket.socket(family_of(ip))
        # Discard unsent bytes on close, or the kernel would keep trying to deliver them for minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        connection.settimeout(HANDSHAKE_S)
        connection.connect((str(ip), self._address[1]))
        connection.settimeout(_READER_HANDSHAKE_S)
        handshake_as_writer(connection, self._outbound.key)
        configure(connection, socket.SO_SNDTIMEO)
        self._descriptor = connection.fileno()
        return connection

    def _wait_for_write(self) -> _Write | None:
        """Return the next write to send, or None once the link is retired. Retire it after `IDLE_S` without use."""
        with self._changed:
            while not (self.retired or self._partly_sent):
                if write := self._route.next_write():
                    self._begin(write)
                    self._is_idle, write.is_reading = False, True
                    return self._route.queue.popleft()
                self._is_idle, answered = True, self._answered_frames
                is_quiet = not self._changed.wait(IDLE_S) and answered == self._answered_frames
                if is_quiet and not (self.retired or self.writes or self._route.queue):
                    self.retired, self._route.link = True, None
            write_to_finish, self._partly_sent = self._partly_sent, None
            return write_to_finish

    def _send_next(self) -> bool:
        """Wait for a write and send its frames. Return False if the link was retired instead."""
        write = self._wait_for_write()
        if write is None:
            return False
        try:
            # Stopping halfway through a frame is safe, because setting an error also retires the link.
            while write.error is None and (write.frame_io or write.frames):
                (write.frame_io or self._next_frame(write)).send(lambda: write.error is not None)
                write.frame_io = None
        except Exception as error:
            self._outbound.fail([write], f"{join_address(*self._address)}: {error}")
        write.is_reading = False
        self._outbound.report_if_ended(write)
        return True

    def _next_frame(self, write: _Write) -> VectoredIO:
        """Take the write's next frame, note that it awaits an answer, and return its header and bytes to send."""
        header, blocks, window = write.frames.pop()
        view, packed = write.order.memory.gather(blocks, window), array("B", header.pack())
        self._unanswered.append(write)
        runs = array("q", packed.buffer_info()) + view[0]
        return VectoredIO(self._descriptor, (runs, (packed, view)), len(packed) + header.size)

    def _read_answers(self) -> None:
        assert self._socket is not None
        try:
            while answers := self._socket.recv(4096):
                self.progress_at = self._route.progress_at = time.monotonic()
                for answer in answers.replace(ARRIVING, b""):
                    self._handle_answer(self._unanswered.popleft(), answer == LANDED[0])
            self.abort("the receiver closed the connection")
        except (OSError, IndexError) as error:
            self.abort(f"the connection broke: {error}")

    def _handle_answer(self, write: _Write, landed: bool) -> None:
        if not landed:
            self._outbound.fail([write], REVOKED)
        with self._lock:
            write.frames_unanswered -= 1
            self._answered_frames += 1
        self._outbound.report_if_ended(write)


class Outbound:
    """Sends writes to peers, and reports how each ends. One lock guards this object and all its links."""

    def __init__(self, key: bytes, listener: Listener) -> None:
        self.key = key
        self.lock = threading.Lock()
        self._listener = listener
        self._routes: dict[str, _Route] = {}
        self._unreported: dict[int, dict[_Write, None]] = {}
        """By ticket, the writes whose end has not been reported."""
        self._links: list[_Link] = []
        """All links, including retired ones. Those whose thread has ended are pruned from time to time."""
        self._prune_above = 0

    def write(self, order: WriteOrder) -> bool:
        """Begin or queue a write, and return whether all of it has been sent already."""
        unsent = split_into_frames(order)[::-1]
        write = _Write(order, unsent, len(unsent))
        with self.lock:
            route = self._routes.get(order.peer)
            if route is None or route.link is None:
                route = _Route((split_address(address_of(order.peer))[0], GRANT.unpack(order.grant)[0]))
            has_left = (route.link or self._connect(route)).add(write)
            self._routes[order.peer] = route
            self._unreported.setdefault(order.ticket, {})[write] = None
        return has_left

    def idle_s(self, peer: str, ticket: int) -> float:
        """Return the seconds since the peer last answered.

        A write that began on a link that is now retired is judged by that link, and not by its replacement.
        """
        with self.lock:
            writes = (write for write in self._unreported.get(ticket, ()) if write.order.peer == peer)
            paths = {write.link for write in writes if write.link and write.link.retired} or {self._routes.get(peer)}
            return time.monotonic() - min(path.progress_at if path else -math.inf for path in paths)

    def cancel(self, ticket: int) -> None:
        with self.lock:
            writes = list(self._unreported.get(ticket, ()))
        self.fail(writes, "cancelled")

    def fail(self, writes: Iterable[_Write], why: str) -> None:
        """Fail these writes, and retire the links on which they had begun."""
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
        """Report the write to the listener, once, if it has landed or failed and its source is no longer being read."""
        with self.lock:
            if not self._is_unreported(write) or write.is_reading or (write.frames_unanswered and write.error is None):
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
        while links := self._take_unseen_links(seen):
            for link in links:
                link.abort("the node closed")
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
        """Start a new link for the queued writes, if there are any.

        If that fails, fail those writes and return them.
        """
        route.link = None
        try:
            if route.next_write():
                self._connect(route)
        except RuntimeError as error:  # The system cannot start another thread.
            for write in route.queue:
                write.error = write.error or str(error)
            return [route.queue.popleft() for _ in range(len(route.queue))]
        return []

    def _take_unseen_links(self, seen: set[_Link]) -> list[_Link]:
        """Return the links that are not in `seen`, and add them to it."""
        with self.lock:
            links = [link for link in self._links if link not in seen]
        seen.update(links)
        return links
