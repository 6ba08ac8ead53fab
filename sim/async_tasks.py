"""The futures, tasks and executors of a simulated event loop."""

import asyncio
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from .blocking_calls import call_for_user


class _Numbered:
    """Hashes a future by its number, so that a set of them has the same order in every process."""

    number = 0

    def __hash__(self) -> int:
        return self.number


class VirtualFuture(_Numbered, asyncio.Future[Any]):
    """A future of a `VirtualEventLoop`."""

    def done(self) -> bool:
        """Count a dead process's future as done, so that a queue that nodes share wakes a living task instead."""
        loop = cast(Any, self.get_loop())
        return super().done() or (loop.process.dead and not loop.is_closed())


class VirtualTask(_Numbered, asyncio.Task[Any]):
    """A task of a `VirtualEventLoop`. It notes its cancellation in the loop, which then orders the wake-ups."""

    is_handler = False
    """Whether it belongs to an effect handler or a follower, and so outlives the user's loop."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self.number = number  # A task is hashed as soon as it is initialized.
        super().__init__(coroutine, **options)

    def cancel(self, msg: Any = None) -> bool:
        loop = cast(Any, self.get_loop())
        queued = len(loop.ready)
        is_cancelled = super().cancel(msg)
        if len(loop.ready) == queued + 1:
            loop.cancellations.append((self.number, queued))
        return is_cancelled


class VirtualExecutor:
    """Stands in for an executor. It begins its jobs in order, and runs no more at once than the executor would."""

    def __init__(self, workers: float) -> None:
        self.idle = workers
        self.jobs: deque[tuple[asyncio.Future[Any], Callable[..., object], tuple[Any, ...]]] = deque()

    def work(self) -> None:
        while self.jobs:
            self._run(*self.jobs.popleft())
        self.idle += 1

    def _run(self, future: asyncio.Future[Any], function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            result = None if future.done() else call_for_user(function, *arguments)
        except Exception as error:
            if not future.done():
                future.set_exception(error)
        else:
            if not future.done():
                future.set_result(result)


def describe_lost(future: Any, error: BaseException) -> str:
    """Describe an exception that nothing has awaited. `future` is None if a callback has raised it."""
    if isinstance(future, asyncio.Task):
        source = f"the task {getattr(cast(Any, future).get_coro(), '__qualname__', future.get_name())}"
    else:
        source = "a callback" if future is None else "a future"
    place = "".join(f" at {f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)[-1:])
    return f"{source} raised {error!r}{place}, and nothing awaited it"
