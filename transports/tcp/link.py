"""One outgoing data connection. It has a thread that writes frames and one that reads answers."""

import math
import socket
import threading
import time
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Protocol

from ..address import RESET_ON_CLOSE, family_of, join_address, resolve
from ..plugin import REVOKED, WriteOrder
from .sockets import VectoredIO, configure, shut_down
from .wire import ARRIVING, HANDSHAKE_S, LANDED, Frame, handshake_as_writer

IDLE_S = 30
"""How long an unused connection stays open."""
_READER_HANDSHAKE_S = 300
"""Seconds to wait for the reader's handshake. It is long because the reader may hold the GIL."""


@dataclass(slots=True, eq=False)
class Write:
    """A write whose end has not been reported, and its progress."""

    order: WriteOrder
    frames_left: int
    """How many of its frames have not been answered."""
    links: "Counter[Link]" = field(default_factory=Counter["Link"])
    """For each link that it has used, how many of its frames there await an answer."""
    readers: int = 0
    """How many threads may be reading the source blocks. The end cannot be reported while one does."""
    error: str | None = None

    def links_owing_answers(self) -> "list[Link]":
        return [link for link, frames in self.links.items() if frames]


class Owner(Protocol):
    """What a link needs from the route that it belongs to. `_Route` describes the methods."""

    address: tuple[str, int]
    progress_at: float

    def take(self, link: "Link") -> tuple[Write, Frame] | None: ...
    def assign_links(self) -> None: ...
    def retire(self, link: "Link") -> list[Write]: ...
    def remove_broken(self, link: "Link", why: str) -> list[Write]: ...
    def fail(self, writes: list[Write], why: str) -> None: ...
    def report_if_ended(self, write: Write) -> None: ...


class Link:
    """One data connection. When it breaks, the writes that have unanswered frames on it fail.

    Abandoning such a write retires the link, because half a frame cannot be recalled and the link may be clogged. A
    retired link takes no more frames, and closes once those of its other writes are answered.
    """

    def __init__(self, route: Owner, lock: threading.Lock, key: bytes) -> None:
        self.is_connected = self.is_retired = False
        self.is_idle = False
        """Whether the link is connected and has nothing to send."""
        self.progress_at = -math.inf
        self._route, self._lock, self._key = route, lock, key
        self._changed = threading.Condition(lock)
        self._writes: dict[Write, None] = {}
        """The writes that have unanswered frames here, and whose end has not been reported."""
        self._unanswered: deque[Write] = deque()
        """For each frame that awaits its answer, in order, the write that it belongs to."""
        self._socket: socket.socket | None = None
        self._descriptor = -1
        self._partly_sent: tuple[Write, VectoredIO] | None = None
        """A frame that `send_now` could send only in part, for the writing thread to finish."""
        self.thread = threading.Thread(target=self._run, name="kvratchet-tcp-write", daemon=True)
        self.thread.start()

    # The caller of these holds the lock.

    def send_now(self, write: Write, frame: Frame) -> bool:
        """Send a frame on the caller's thread, while the link is idle. Return whether all of it has been sent."""
        frame_io = self._frame_io(write, frame)
        self._begin(write)
        frame_io.send_what_fits()
        if frame_io.left:
            write.readers, self._partly_sent = 1, (write, frame_io)
            self.wake()
        return not frame_io.left

    def wake(self) -> None:
        self.is_idle = False
        self._changed.notify()

    def stop_taking(self) -> None:
        self.is_retired = True
        self.wake()

    def leave_route(self) -> list[Write]:
        """Retire the link, and return the queued writes that have failed because no other can be opened."""
        return self._route.retire(self)

    def forget(self, write: Write) -> None:
        """Stop waiting for the answers to a write."""
        self._writes.pop(write, None)
        if self.is_retired:  # Its thread waits for the last write to end.
            self.wake()

    # The rest takes the lock as needed.

    def abort(self, why: str) -> None:
        """Shut the connection down, and fail the writes that depend on it."""
        with self._lock:
            writes = [*self._writes, *self._route.remove_broken(self, why)]
            if self._socket is not None:
                shut_down(self._socket)
        self._route.fail(writes, why)

    def _run(self) -> None:
        """Connect, send until the link is retired, wait for the last answers, and close."""
        answers = threading.Thread(target=self._read_answers, name="kvratchet-tcp-answers", daemon=True)
        why = "the connection was closed"
        try:
            connection = self._connect()
            answers.start()
            with self._lock:
                self.is_connected = True
                self._route.assign_links()
            while self._send_next():
                pass
            shut_down(connection, socket.SHUT_WR)
            with self._changed:
                self._changed.wait_for(lambda: not self._writes)
        except Exception as error:
            why = f"{join_address(*self._route.address)}: {error}"
        self.abort(why)
        if answers.ident is not None:
            answers.join()
        self._unanswered.clear()  # These writes would keep a closed pool's tensors alive.
        with self._lock:
            if self._socket is not None:
                self._socket.close()

    def _connect(self) -> socket.socket:
        host, port = self._route.address
        ip = resolve(host)
        with self._lock:
            if self.is_retired:
                raise ConnectionError("the node closed")
            connection = self._socket = socket.socket(family_of(ip))
        # Discard unsent bytes on close, or the kernel would keep trying to deliver them for minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        connection.settimeout(HANDSHAKE_S)
        connection.connect((str(ip), port))
        connection.settimeout(_READER_HANDSHAKE_S)
        handshake_as_writer(connection, self._key)
        configure(connection, socket.SO_SNDTIMEO)
        self._descriptor = connection.fileno()
        return connection

    def _wait_for_frame(self) -> tuple[Write, Frame | VectoredIO] | None:
        """Return what to send next, or None once the link is retired. Retire it after `IDLE_S` without use."""
        with self._changed:
            while not (self.is_retired or self._partly_sent):
                if taken := self._route.take(self):
                    self.is_idle = False
                    taken[0].readers += 1
                    self._begin(taken[0])
                    return taken
                self.is_idle, progress_at = True, self.progress_at
                self._changed.wait(IDLE_S)
                if self.is_idle and progress_at == self.progress_at and not self._writes:
                    self._route.retire(self)
            rest, self._partly_sent = self._partly_sent, None
            return rest

    def _begin(self, write: Write) -> None:
        """Note that a frame of the write awaits an answer. The caller holds the lock."""
        if not self._unanswered:  # Its silence counts only while it owes an answer.
            self.progress_at = self._route.progress_at
        self._unanswered.append(write)
        self._writes[write] = None
        write.links[self] += 1

    def _send_next(self) -> bool:
        """Wait for a frame and send it. Return False if the link was retired instead."""
        if (taken := self._wait_for_frame()) is None:
            return False
        write, frame = taken
        try:
            # Stopping halfway through a frame is safe, because setting an error also retires the link.
            frame_io = frame if isinstance(frame, VectoredIO) else self._frame_io(write, frame)
            frame_io.send(lambda: write.error is not None)
        except Exception as error:
            self._route.fail([write], f"{join_address(*self._route.address)}: {error}")
        with self._lock:
            write.readers -= 1
        self._route.report_if_ended(write)
        return True

    def _frame_io(self, write: Write, frame: Frame) -> VectoredIO:
        """Return a frame's header and bytes to send. For a CUDA pool, this copies them to the host."""
        header, blocks, window = frame
        view, packed = write.order.memory.gather(blocks, window), array("B", header.pack())
        runs = array("q", packed.buffer_info()) + view[0]
        return VectoredIO(self._descriptor, (runs, (packed, view)), len(packed) + header.size)

    def _read_answers(self) -> None:
        assert self._socket is not None
        try:
            while answers := self._socket.recv(4096):
                self.progress_at = self._route.progress_at = time.monotonic()
                for answer in answers.replace(ARRIVING, b""):
                    self._handle_answer(answer == LANDED[0])
            self.abort("the receiver closed the connection")
        except (OSError, IndexError) as error:
            self.abort(f"the connection broke: {error}")

    def _handle_answer(self, has_landed: bool) -> None:
        if not has_landed:
            self._route.fail([self._unanswered[0]], REVOKED)
        with self._lock:
            write = self._unanswered.popleft()
            write.frames_left -= 1
            write.links[self] -= 1
            if not write.links[self]:
                self.forget(write)
        self._route.report_if_ended(write)
