"""The sending half: for each peer, one thread that writes frames and one that reads the answers."""

import socket
import struct
import threading
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...events.peers import address_of
from ..address import family_of, join_address, resolve, split_address
from ..memory import HostMemory
from ..plugin import REVOKED, Listener, WriteOrder
from .sockets import Pump, configure, hang_up
from .wire import GRANT, HANDSHAKE_S, LANDED, Frame, frames, greet_reader

IDLE_S = 30
_SMALL_BYTES = 2**16
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@dataclass(slots=True, eq=False)
class _Write:
    order: WriteOrder
    frames: list[Frame]
    """Those not yet begun, last first."""
    frames_unanswered: int
    pump: Pump | None = None
    started: bool = False
    reading: bool = False
    """The writing thread is inside its source blocks, so its end cannot be reported yet."""
    error: str | None = None


def _is_small(write: _Write) -> bool:
    in_place = isinstance(write.order.memory, HostMemory)
    return in_place and len(write.frames) == 1 and write.frames[0][0].size <= _SMALL_BYTES


class _Link:
    """One connection. When it breaks, all its writes fail, and the next write makes a new one.

    A write that is given up halfway retires it: half a frame cannot be taken back, and the link may be
    clogged. It then ends once its earlier writes are answered, and those that had not begun move on.
    """

    def __init__(self, outbound: "Outbound", address: tuple[str, int]) -> None:
        self.retired = False
        self.writes: dict[_Write, None] = {}
        """Those whose end has not been reported."""
        self._outbound = outbound
        self._address = address
        self._lock = outbound.lock
        self._changed = threading.Condition(self._lock)
        self._queue: deque[_Write] = deque()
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
        pump = self._next_frame(write) if self._is_idle and _is_small(write) else None
        self.writes[write] = None
        if pump is not None:
            write.started = True
            pump.send_what_fits()
            if not pump.left:
                return
            write.reading, write.pump, self._begun = True, pump, write
        else:
            self._queue.append(write)
        self._is_idle = False
        self._changed.notify()

    def fail(self, why: str, which: Callable[[_Write], bool]) -> None:
        with self._lock:
            failed = [write for write in self.writes if which(write)]
            for write in failed:
                write.error = write.error or why
            if any(write.started for write in failed):
                self._retire()
                failed = [write for write in self.writes if write.error is not None]
        for write in failed:
            self._report_if_ended(write)

    def shut(self, why: str) -> None:
        with self._lock:
            self.retired = True
            self._queue.clear()
            self._changed.notify()
            if self._socket is not None:
                hang_up(self._socket)
        self.fail(why, lambda _: True)

    def _retire(self) -> None:
        self.retired = True
        self._changed.notify()
        while self._queue:
            if (write := self._queue.popleft()).error is None:
                try:
                    self._outbound.enqueue(write)
                    del self.writes[write]
                except RuntimeError as error:  # there is no thread for a new link
                    write.error = str(error)

    def _report_if_ended(self, write: _Write) -> None:
        with self._lock:
            if write not in self.writes or write.reading or (write.frames_unanswered and write.error is None):
                return
            del self.writes[write]
            if self.retired:
                self._changed.notify()
        if write.error is None:
            self._outbound.listener.landed(write.order)
        else:
            self._outbound.listener.failed(write.order, write.error, in_doubt=write.started)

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
        greet_reader(connection, self._outbound.key)
        configure(connection, socket.SO_SNDTIMEO)
        self._descriptor = connection.fileno()
        return connection

    def _next(self) -> _Write | None:
        with self._changed:
            while not (self.retired or self._begun):
                self._is_idle = not self._queue
                if self._is_idle:
                    answered = self._answered_frames
                    if not self._changed.wait(IDLE_S) and not self.writes and answered == self._answered_frames:
                        self.retired = True
                elif self._queue[0].error is None:
                    self._queue[0].started = self._queue[0].reading = True
                    return self._queue.popleft()
                else:
                    self._queue.popleft()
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
            self.fail(f"{join_address(*self._address)}: {error}", lambda other: other is write)
        write.reading = False
        self._report_if_ended(write)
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
                for answer in answers:
                    self._answered(self._frames.popleft(), answer == LANDED[0])
            self.shut("the receiver closed the connection")
        except (OSError, IndexError) as error:
            self.shut(f"the connection broke: {error}")

    def _answered(self, write: _Write, landed: bool) -> None:
        if not landed:
            self.fail(REVOKED, lambda other: other is write)
        with self._lock:
            write.frames_unanswered -= 1
            self._answered_frames += 1
        self._report_if_ended(write)


class Outbound:
    def __init__(self, key: bytes, listener: Listener) -> None:
        self.key = key
        self.listener = listener
        self.lock = threading.Lock()
        self._current: dict[str, _Link] = {}
        self._links: list[_Link] = []
        """Retired ones too, until their threads have ended."""

    def write(self, order: WriteOrder) -> None:
        unsent = frames(order)[::-1]
        with self.lock:
            self.enqueue(_Write(order, unsent, len(unsent)))

    def enqueue(self, write: _Write) -> None:
        """With the lock held."""
        peer = write.order.peer
        link = self._current.get(peer)
        if link is None or link.retired:
            link = _Link(self, (split_address(address_of(peer))[0], GRANT.unpack(write.order.grant)[0]))
            self._current = {other: kept for other, kept in self._current.items() if not kept.retired} | {peer: link}
            self._links = [*(kept for kept in self._links if kept.thread.is_alive()), link]
        link.add(write)

    def cancel(self, ticket: int) -> None:
        # A link that retires meanwhile hands its writes on to a new one, so look until there is none.
        seen: set[_Link] = set()
        while links := self._links_but(seen):
            for link in links:
                link.fail("cancelled", lambda write: write.order.ticket == ticket)

    def close(self) -> None:
        seen: set[_Link] = set()
        while links := self._links_but(seen):
            for link in links:
                link.shut("the node closed")
        for link in seen:
            link.thread.join()

    def _links_but(self, seen: set[_Link]) -> list[_Link]:
        with self.lock:
            links = [link for link in self._links if link not in seen]
        seen.update(links)
        return links
