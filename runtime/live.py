"""The live driver: one private anyio thread owns the control sockets and the timer."""

import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio
import anyio.lowlevel

from ..events.log import LogStore
from ..events.memory_log import MemoryLog
from ..events.sqlite_log import SqliteLog
from ..transports.address import resolve_listen
from ..transports.control import ControlChannel
from ..transports.plugin import Transport, load_transport
from .driver import Driven
from .threads import Threads, guarded

WORK_THREADS = 32
_IDLE_OUTBOX_S = 60
_MESSAGES_PER_TURN = 256
_MESSAGES_BEFORE_TIMERS = 20_000


class _ThreadWaiter:
    def __init__(self) -> None:
        self._woken = threading.Event()

    def wait(self, timeout: float | None) -> bool:
        return self._woken.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        self._woken.set()


class LiveDriver:
    flush_s = 0.05

    def __init__(self, listen: str, insecure: bool, log: str | os.PathLike[str] | None) -> None:
        self._channel = ControlChannel(*resolve_listen(listen, insecure))
        self.address = self._channel.address
        self.incarnation = time.time_ns() // 1000
        self._log = log
        self._epoch = time.time() - time.monotonic()
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._tick_at = math.inf
        self._bell, self._clapper = socket.socketpair()
        self._bell.setblocking(False)
        self._clapper.setblocking(False)
        self._rung = False
        self._stopping = False
        self._thread: threading.Thread | None = None
        self._storing = Threads(1, "kvratchet-log")
        self._in_order = Threads(1, "kvratchet-subscribers")
        self._working = Threads(WORK_THREADS, "kvratchet-work")

    def now(self) -> float:
        """Unix time as of the start, advancing steadily whatever happens to the system clock."""
        return self._epoch + time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def waiter(self) -> _ThreadWaiter:
        return _ThreadWaiter()

    def polled(self) -> None:
        pass

    def open_log(self, stream: str, durable: bool) -> LogStore:
        if self._log is not None:
            return SqliteLog(self._log, "durable" if durable else "write", claim=stream)
        if durable:
            raise ValueError("durable=True needs a file to be durable in: pass log=")
        return MemoryLog()

    def load_transport(self, name: str) -> Transport:
        return load_transport(name)

    def start(self, driven: Driven) -> None:
        self._thread = threading.Thread(target=anyio.run, args=[self._run, driven], name="kvratchet", daemon=True)
        self._storing.run(lambda: None)  # starts its thread here, where no Ctrl-C in a step can start it twice
        self._thread.start()

    def wake_at(self, time: float) -> None:
        self._tick_at = time
        self._ring()

    def send(self, to: str, message: bytes) -> None:
        self._outbox.append((to, message))
        self._ring()

    def run_storing(self, job: Callable[[], None]) -> None:
        self._storing.run(job)

    def run_in_order(self, job: Callable[[], None]) -> None:
        self._in_order.run(job)

    def run_work(self, job: Callable[[], None]) -> None:
        self._working.run(job)

    def stop(self) -> None:
        self._stopping = True
        self._ring()
        if self._thread is not None:
            self._thread.join()
        self._send_queued()
        self._channel.close()
        self._bell.close()
        self._clapper.close()
        self._storing.finish()
        self._in_order.finish()
        self._working.abandon()

    def _ring(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(OSError):
                self._clapper.send(b"\0")

    async def _run(self, driven: Driven) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._listen, driven)
            tasks.start_soon(self._close_idle_outboxes)
            while not self._stopping:
                with anyio.move_on_after(self._tick_at - self.now()):
                    await anyio.wait_readable(self._bell)
                self._rung = True  # we are awake, so our own sends need not ring
                with suppress(BlockingIOError):
                    self._bell.recv(4096)
                if self.now() >= self._tick_at:
                    # The inbox signals only when it turns non-empty, so whoever starts reading must finish.
                    if not self._receive(driven, _MESSAGES_BEFORE_TIMERS):
                        tasks.start_soon(self._read_all, driven)
                    guarded(driven.tick)
                self._rung = False
                self._send_queued()
            tasks.cancel_scope.cancel()

    async def _listen(self, driven: Driven) -> None:
        while True:
            await self._read_all(driven)
            await anyio.wait_readable(self._channel.fileno())

    async def _read_all(self, driven: Driven) -> None:
        while not self._receive(driven, _MESSAGES_PER_TURN):
            await anyio.lowlevel.checkpoint()

    def _receive(self, driven: Driven, limit: int) -> bool:
        """Returns whether the inbox is now empty."""
        for _ in range(limit):
            message = self._channel.receive()
            if message is None:
                return True
            guarded(driven.receive, message)
            self._send_queued()
        return False

    def _send_queued(self) -> None:
        while self._outbox:
            self._channel.send(*self._outbox.popleft())

    async def _close_idle_outboxes(self) -> None:
        while True:
            await anyio.sleep(_IDLE_OUTBOX_S)
            self._channel.close_idle()
