"""How a live thread, and an asyncio or trio task, wait to be woken."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel


class ThreadWaiter:
    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wait(self, timeout: float | None) -> bool:
        return self._asleep.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        self._asleep.release()


class TaskWaiter:
    def __init__(self) -> None:
        self._woken = anyio.Event()
        # anyio's own call from another thread waits for the loop, which may be waiting for the lock that we hold.
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon: Callable[..., object] = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    async def wait(self, timeout: float | None) -> bool:
        with anyio.move_on_after(timeout):
            await self._woken.wait()
        return self._woken.is_set()

    def wake(self) -> None:
        with suppress(RuntimeError):  # its loop has ended
            self._call_soon(self._woken.set)
