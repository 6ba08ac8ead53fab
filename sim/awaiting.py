"""What a simulated node needs for awaitable calls and `async` functions. It is imported only when one is used."""

import asyncio
import contextvars
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from .event_loop import VirtualEventLoop


def running_loop() -> VirtualEventLoop:
    """Return the simulated event loop that runs the caller, or raise `TypeError` if another kind of loop does."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    if not isinstance(loop, VirtualEventLoop):
        raise TypeError(
            "a simulated node can be awaited only in virtual time: pass your async def to world.spawn(), and do not"
            " start an event loop yourself"
        )
    return loop


class VirtualTaskWaiter:
    """Implements `AsyncWaiter` on a simulated event loop."""

    def __init__(self) -> None:
        self._loop = running_loop()
        self._ended = self._loop.create_future()

    async def wait(self, timeout: float | None) -> bool:
        if timeout is None:
            return await self._ended
        timer = self._loop.call_later(timeout, self._end, False)
        try:
            return await self._ended
        finally:
            timer.cancel()

    def wake(self) -> None:
        self._end(True)

    def _end(self, is_woken: bool) -> None:
        if not self._ended.done():
            self._ended.set_result(is_woken)


async def run_to_end(call: Callable[[], None]) -> None:
    """Run a blocking call as another loop, and put off any cancellation of the task until the call has ended."""
    outcome = running_loop().run_in_executor(None, contextvars.copy_context().run, call)
    cancellation: BaseException | None = None
    while not outcome.done():
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError as error:
            cancellation = error
    outcome.result()
    if cancellation is not None:
        raise cancellation


@cache
def adapt_libraries() -> None:
    """Adapt asyncio and anyio to simulated event loops, once. They behave as before on any other loop."""
    _share_primitives()
    _keep_anyio_off_threads()


def _share_primitives() -> None:
    """Let simulated nodes share a queue, an event or a lock, as they could on one live event loop."""
    mixin: Any = vars(import_module("asyncio.mixins"))["_LoopBoundMixin"]
    bind = mixin._get_loop

    def get_loop(primitive: object) -> object:
        loop = asyncio.get_running_loop()
        return loop if isinstance(loop, VirtualEventLoop) else bind(primitive)

    mixin._get_loop = get_loop


def _keep_anyio_off_threads() -> None:
    """Make `anyio.to_thread` use a simulated loop's executor. Its own threads would not follow virtual time."""
    backend: Any = import_module("anyio._backends._asyncio").AsyncIOBackend
    on_thread = backend.run_sync_in_worker_thread

    async def run_sync(func: Any, args: Any, abandon_on_cancel: bool = False, limiter: Any = None) -> Any:
        if not isinstance(loop := asyncio.get_running_loop(), VirtualEventLoop):
            return await on_thread(func, args, abandon_on_cancel=abandon_on_cancel, limiter=limiter)
        await backend.checkpoint()
        async with limiter or backend.current_default_thread_limiter():
            with backend.create_cancel_scope(shield=not abandon_on_cancel):
                return await loop.run_in_executor(None, partial(contextvars.copy_context().run, func, *args))

    backend.run_sync_in_worker_thread = staticmethod(run_sync)
