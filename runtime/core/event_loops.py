"""Runs users' coroutines on an asyncio or trio event loop, from a node's threads."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from .user_calls import Done, LoopEndedError, discard


class EventLoop:
    """Implements `AsyncRunner` with the loop on which it is made. Made outside any loop, it starts one when needed."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop: Any = loop
        """An asyncio loop, or a trio token."""
        with suppress(RuntimeError):  # No loop is running.
            self._loop = loop or anyio.lowlevel.current_token().native_token
        self._lock = threading.Lock()
        self._is_stopped = False
        self._cancels: set[Callable[[], object]] = set()
        """For each running task, the function that cancels it. Only the loop's thread uses this."""
        self._own_thread: threading.Thread | None = None

    def run(self, awaitable: Awaitable[object], done: Done) -> None:
        try:
            with self._lock:
                if self._is_stopped:
                    raise RuntimeError("the node is closed")
                if self._loop is None:
                    self._start_own_loop()
                start = self._start_on_asyncio if self._is_asyncio() else self._start_on_trio
                self._call_soon(partial(start, awaitable, done, contextvars.copy_context()))
        except RuntimeError:
            discard(awaitable)
            done(None, LoopEndedError("its event loop has ended"))

    def is_current(self) -> bool:
        with suppress(RuntimeError):  # No loop is running.
            return anyio.lowlevel.current_token().native_token is self._loop
        return False

    def stop(self) -> None:
        with self._lock, suppress(RuntimeError):
            was_stopped, self._is_stopped = self._is_stopped, True
            if self._loop is not None and not was_stopped:
                self._call_soon(self._cancel_all if self._own_thread is None else self._loop.stop)

    def _is_asyncio(self) -> bool:
        return isinstance(self._loop, asyncio.AbstractEventLoop)

    def _call_soon(self, call: Callable[[], object]) -> None:
        (self._loop.call_soon_threadsafe if self._is_asyncio() else self._loop.run_sync_soon)(call)

    def _cancel_all(self) -> None:
        for cancel in list(self._cancels):
            cancel()

    def _start_own_loop(self) -> None:
        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cancels the tasks that are left.
                runner.get_loop().run_forever()

        loop = self._loop = asyncio.new_event_loop()
        self._own_thread = threading.Thread(target=serve, name="kvratchet-async", daemon=True)
        self._own_thread.start()

    def _start_on_asyncio(self, awaitable: Awaitable[object], done: Done, context: contextvars.Context) -> None:
        async def outcome() -> tuple[object, BaseException | None]:
            try:
                return await awaitable, None
            except BaseException as error:
                # A `CancelledError` that nobody aimed at this task is the function's own failure.
                if task.cancelling() or isinstance(error, GeneratorExit):
                    raise
                return None, error

        def finish(_: object) -> None:
            self._cancels.discard(task.cancel)
            if task.cancelled() or task.exception() is not None:
                discard(awaitable)
                done(None, LoopEndedError("its task was cancelled"))
            else:
                done(*task.result())

        task = asyncio.get_running_loop().create_task(outcome(), context=context)
        self._cancels.add(task.cancel)
        task.add_done_callback(finish)

    def _start_on_trio(self, awaitable: Awaitable[object], done: Done, context: contextvars.Context) -> None:
        import trio  # It is installed, since this runs on its loop.

        async def main() -> None:
            outcome: tuple[object, BaseException | None] = None, LoopEndedError("its task was cancelled")
            try:
                with scope:
                    outcome = await awaitable, None
            except trio.Cancelled:
                raise
            except BaseException as error:  # An exception from a system task would crash the whole loop.
                outcome = None, error
            finally:
                self._cancels.discard(scope.cancel)
                done(*outcome)

        scope = trio.CancelScope()
        try:
            trio.lowlevel.spawn_system_task(main, context=context)
            self._cancels.add(scope.cancel)
        except RuntimeError:
            discard(awaitable)
            done(None, LoopEndedError("its event loop has ended"))
