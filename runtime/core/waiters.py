"""The live driver's waiters, by which a thread or an asyncio or trio task sleeps until it is woken."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any

import anyio
import anyio.lowlevel


class ThreadWaiter:
    """Implements `Waiter` with a bare lock."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wait(self, timeout: float | None) -> bool:
        return self._asleep.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        self._asleep.release()


class TaskWaiter:
    """Implements `AsyncWaiter` for the event loop on which it is made."""

    def __init__(self) -> None:
        self._woken = anyio.Event()
        # anyio's own call from another thread waits for the loop, which may be waiting for the lock that we hold.
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon: Callable[..., object] = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    async def wait(self, timeout: float | None) -> bool:
        with nullcontext() if timeout is None else anyio.move_on_after(timeout):
            await self._woken.wait()
        return self._woken.is_set()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The task's event loop has ended.
            self._call_soon(self._woken.set)


async def run_to_end(call: Callable[[], None]) -> None:
    """Run `call` on a new thread, and put off any cancellation of the task until the call has ended.

    `anyio.to_thread` will not do, because asyncio's own `Task.cancel` gets past its shield, even before the call has
    begun.
    """
    outcome, waiter = Future[None](), TaskWaiter()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        waiter.wake()

    thread = threading.Thread(target=copy_context().run, args=[run], name="kvratchet-call")
    thread.start()
    cancellation: BaseException | None = None
    with anyio.CancelScope(shield=True):
        while not outcome.done():
            try:
                await waiter.wait(None)
            except anyio.get_cancelled_exc_class() as error:
                cancellation = error
    thread.join()
    outcome.result()
    if cancellation is not None:
        raise cancellation
