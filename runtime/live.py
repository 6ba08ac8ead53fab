"""The live driver: one private anyio thread owns the control sockets and the timer."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

from ..events.log import LogStore
from ..events.memory_log import MemoryLog
from ..events.sqlite_log import SqliteLog
from ..transports.address import Site
from ..transports.control.handshake import new_context
from ..transports.control.inbox import Inbox
from ..transports.control.outboxes import Outboxes
from ..transports.plugin import Transport, load_transport
from .driver import Driven
from .threads import Threads, guarded
from .waiters import TaskWaiter, ThreadWaiter

T = TypeVar("T")

WORK_THREADS = 32
_MAX_SOCKETS = 49_152
_TEND_EVERY_S = 0.25
_MESSAGES_PER_TURN = 256
_MESSAGES_BEFORE_TIMERS = 20_000


class LiveDriver:
    flush_s = 0.05

    def __init__(self, site: Site, log: str | os.PathLike[str] | None, idle_s: float) -> None:
        self._context = new_context(_MAX_SOCKETS)
        try:
            self._inbox = Inbox(self._context, site)
        except OSError:
            self._context.destroy()
            raise
        self._outboxes = Outboxes(self._context, site, idle_s)
        self.site = site
        self.address = self._inbox.address
        self.incarnation = time.time_ns() // 1000
        self._log = log
        self._epoch = time.time() - time.monotonic()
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

    def waiter(self) -> ThreadWaiter:
        return ThreadWaiter()

    async def sleep_async(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def async_waiter(self) -> TaskWaiter:
        return TaskWaiter()

    async def in_thread(self, call: Callable[[], T]) -> T:
        with anyio.CancelScope(shield=True):
            return await anyio.to_thread.run_sync(call)
        raise AssertionError("nothing cancels that scope")

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        from ..transports.collective import all_gather  # imports torch

        return all_gather(group, data)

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
        self._outboxes.send(to, message)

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
        self._inbox.close()
        self._outboxes.close()
        self._context.term()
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
            tasks.start_soon(self._tend_outboxes, driven)
            for descriptor in self._inbox.door_fds:
                tasks.start_soon(self._keep_door, driven, descriptor)
            while not self._stopping:
                with anyio.move_on_after(self._tick_at - self.now()):
                    await anyio.wait_readable(self._bell)
                self._rung = True  # we are awake, so our own timers need not ring
                with suppress(BlockingIOError):
                    self._bell.recv(4096)
                if self.now() >= self._tick_at:
                    # The inbox signals only when it turns non-empty, so whoever starts reading must finish.
                    if not self._receive(driven, _MESSAGES_BEFORE_TIMERS):
                        tasks.start_soon(self._read_all, driven)
                    guarded(driven.tick)
                self._rung = False
            tasks.cancel_scope.cancel()

    async def _listen(self, driven: Driven) -> None:
        while True:
            await self._read_all(driven)
            await anyio.wait_readable(self._inbox.messages_fd)

    async def _read_all(self, driven: Driven) -> None:
        while not self._receive(driven, _MESSAGES_PER_TURN):
            await anyio.lowlevel.checkpoint()

    def _receive(self, driven: Driven, limit: int) -> bool:
        """Returns whether the inbox is now empty."""
        for _ in range(limit):
            message = self._inbox.receive()
            if message is None:
                return True
            guarded(driven.receive, message)
        return False

    async def _keep_door(self, driven: Driven, descriptor: int) -> None:
        while True:
            if turned_away := self._inbox.answer_door():
                guarded(driven.turned_away, turned_away)
            await anyio.wait_readable(descriptor)

    async def _tend_outboxes(self, driven: Driven) -> None:
        while True:
            await anyio.sleep(_TEND_EVERY_S)
            for to, why in self._outboxes.tend():
                guarded(driven.refused, to, why)
