"""An asyncio event loop that runs in virtual time, as a loop of a simulated process.

It builds on private parts of `asyncio.BaseEventLoop`, which are reached through `_base`.
"""

import asyncio
import contextvars
import gc
import math
import random
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import contextmanager, suppress
from heapq import heappop, heappush
from itertools import count
from typing import Any, NoReturn, Protocol, TypeVar, cast

from greenlet import GreenletExit

from ..runtime.core.user_calls import current_call
from .async_tasks import VirtualExecutor, VirtualFuture, VirtualTask, describe_lost
from .scheduler import Scheduler, VirtualWaiter

T = TypeVar("T")

_TURNS_PER_INSTANT = 100
"""After this many turns without a wait, time passes, as it would for a task that polls with `sleep(0)`."""
_MAX_SPIN_STEP_S = 0.01
_CLOSE_TRIES = 100
"""How often to close a coroutine. Each try fails if one of its `finally` blocks waits or raises."""

_tasks: Any = asyncio.tasks
_events: Any = asyncio.events


class LoopProcess(Protocol):
    """What an event loop needs of its simulated process."""

    name: str
    dead: bool
    has_several_loops: bool

    def waiter(self) -> VirtualWaiter: ...

    def spawn(self, loop: Callable[[], object]) -> None: ...

    def is_from_closing(self, error: BaseException) -> bool: ...


class VirtualEventLoop(asyncio.BaseEventLoop):
    """Runs callbacks in asyncio's order. The seed orders the timers of one instant, and the loop among other loops.

    While it has nothing to do, it does not count as a running loop, so it keeps no world from being idle.
    """

    _is_serving = False
    """Whether a greenlet runs the loop. The base class's `__init__` reads it, through `is_running`."""

    def __init__(self, scheduler: Scheduler, process: LoopProcess, seed: str) -> None:
        super().__init__()
        self._base: Any = self
        self.set_debug(False)
        self.ready: deque[Any] = self._base._ready
        self.cancellations: list[tuple[int, int]] = []
        """For each task that the running callback has cancelled, its number and the place of its wake-up in `ready`."""
        self.has_main = False
        self.process = process
        self._scheduler = scheduler
        self._order = random.Random(seed).random
        self._numbers = count(1)
        self._timers: list[tuple[float, float, asyncio.TimerHandle]] = []
        self._last_timer_at = -math.inf
        self._unfinished: dict[VirtualTask, None] = {}
        self._failed: list[weakref.ref[Any]] = []
        """The futures that have ended with an exception. One that is dropped unseen reports itself to `_errors`."""
        self._executors: dict[object, VirtualExecutor] = {}
        self._errors: list[str] = []
        self._sleeper: VirtualWaiter | None = None
        self._main_error: BaseException | None = None
        self._outer: tuple[Any, Any] = None, None
        """The running event loop and the generator hooks that `_leave` restores."""
        self._blocked_task: asyncio.Task[Any] | None = None
        """The task that is inside a blocking call, while other greenlets run."""

    # For the simulator

    def start(self, main: Awaitable[object]) -> None:
        """Run a user's loop as a task. When it ends, its tasks are cancelled, and its error is raised."""

        def finish(task: asyncio.Future[object]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            if error is not None and not self._is_from_closing(error):
                self._main_error = error
            for other in [other for other in self._unfinished if not other.is_handler]:
                other.cancel()

        self.has_main = True
        contextvars.Context().run(asyncio.ensure_future, main, loop=self).add_done_callback(finish)

    def is_current(self) -> bool:
        return _events._get_running_loop() is self

    def lost_exceptions(self) -> list[str]:
        """Describe each exception of a task or a callback that nobody has seen.

        A dead process might still have awaited a task that it had kept, so only those that it had dropped count.
        """
        if self.process.dead and self._unseen():
            gc.collect()
        return [*self._errors, *(describe_lost(f, f._exception) for f in self._unseen() if not self.process.dead)]

    def has_unseen_exceptions(self) -> bool:
        return not self.process.dead and bool(self._unseen())

    def _unseen(self) -> list[Any]:
        return [future for ref in self._failed if (future := ref()) is not None and future._log_traceback]

    def discard(self) -> None:
        """Free the tasks of a process that has ended. Only now do their `finally` blocks run, and they cannot wait."""
        with self._as_running():
            while self._unfinished:
                task, _ = self._unfinished.popitem()
                cast(Any, task)._log_destroy_pending = False
                for _ in range(_CLOSE_TRIES):
                    with suppress(BaseException):
                        cast(Coroutine[Any, Any, Any], task.get_coro()).close()
                        break
        self._timers.clear()
        self.close()

    # asyncio's interface

    def time(self) -> float:
        return max(self._scheduler.now, self._last_timer_at)  # Rounding must not make a timer look early.

    def is_running(self) -> bool:
        return self._is_serving and not self.process.dead

    def create_future(self) -> asyncio.Future[Any]:
        future = VirtualFuture(loop=self)
        future.number = next(self._numbers)
        return future

    def create_task(self, coro: Any, *, name: object = None, context: Any = None, **options: Any) -> Any:
        number = next(self._numbers)
        task = VirtualTask(number, coro, loop=self, name=name or f"Task-{number}", context=context, **options)
        task.is_handler = (current_call.get() if context is None else context.get(current_call)) is not None
        self._unfinished[task] = None
        task.add_done_callback(self._note_done)
        return task

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        self.ready.append(handle := asyncio.Handle(callback, args, self, context))
        self._wake()
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        self._scheduler.check_thread()
        return self.call_soon(callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (when, self._order(), timer))
        self._wake()
        return timer

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        """Run a blocking function as a plain loop of the process, in place of a thread of the executor."""
        (future := self.create_future()).add_done_callback(self._note_done)
        pool = self._executors.setdefault(executor, VirtualExecutor(getattr(executor, "_max_workers", math.inf)))
        pool.jobs.append((future, func, args))
        if pool.idle > 0:
            pool.idle -= 1
            self.process.has_several_loops = True
            self.process.spawn(pool.work)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Note the error of a callback, or of a future that has been dropped without being awaited."""
        if self.get_exception_handler() is not None:
            super().call_exception_handler(context)
        elif (error := context.get("exception")) and not (self.is_closed() or self._is_from_closing(error)):
            self._errors.append(describe_lost(context.get("future"), error))

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:
        """Do nothing, because a simulated process gets no signals."""

    def remove_signal_handler(self, sig: int) -> bool:
        return False

    def _refuse_io(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"the event loop of {self.process.name} runs in virtual time, so it has no sockets, pipes or subprocesses."
            " Pass the loop a function that stands in for them, such as one that uses an asyncio.Queue"
        )

    add_reader = add_writer = cast(Any, _refuse_io)
    connect_read_pipe = connect_write_pipe = subprocess_exec = subprocess_shell = _refuse_io
    create_connection = create_datagram_endpoint = create_server = getaddrinfo = getnameinfo = _refuse_io
    create_unix_connection = create_unix_server = _refuse_io
    sock_accept = sock_connect = sock_recv = sock_recv_into = sock_sendall = _refuse_io

    # The loop itself

    def _wake(self) -> None:
        if (sleeper := self._sleeper) is not None:
            self._sleeper = None
            sleeper.wake()
        elif not (self._is_serving or self.process.dead):
            self._is_serving = True
            self.process.spawn(self._serve)

    def _serve(self) -> None:
        try:
            with self._as_running(), self._scheduler.around_waits(self._leave, self._enter):
                turns = 0
                while self.ready or self._unfinished or self._next_timer_at() < math.inf:
                    turns = self._wait_for_work(turns + 1)
                    self._run_ready()
        finally:
            self._is_serving = False

    def _wait_for_work(self, turns: int) -> int:
        """Wait until a callback is ready, and queue the timers that are due. Return the turns since the last wait."""
        timer_at = self._next_timer_at()
        if self.ready:
            if turns > _TURNS_PER_INSTANT:  # The pause grows, so that a long poll takes few turns.
                self.process.waiter().wait(min(1e-6 * 1.1 ** min(turns - _TURNS_PER_INSTANT, 99), _MAX_SPIN_STEP_S))
        elif timer_at > self.time():
            self._sleeper = sleeper = self.process.waiter()
            if not sleeper.wait(timer_at - self._scheduler.now):
                self._last_timer_at = timer_at
            self._sleeper, turns = None, 0
        timers, now = self._timers, self.time()
        while timers and timers[0][0] <= now:
            self.ready.append(heappop(timers)[2])
        return turns

    def _next_timer_at(self) -> float:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heappop(timers)
        return timers[0][0] if timers else math.inf

    def _run_ready(self) -> None:
        ready = self.ready
        for _ in range(len(ready)):
            if not (handle := ready.popleft())._cancelled:
                self.cancellations.clear()
                handle._run()
                if len(self.cancellations) > 1:
                    self._order_cancellations()
                if self.process.dead:  # A task has swallowed the exception that unwinds the greenlet.
                    raise GreenletExit
                if (error := self._main_error) is not None:
                    self._main_error = None
                    raise error

    def _order_cancellations(self) -> None:
        """Wake the tasks that one callback has cancelled in a fixed order. anyio cancels in the order of addresses."""
        wake_ups = [self.ready[place] for _, place in sorted(self.cancellations)]
        for (_, place), handle in zip(self.cancellations, wake_ups, strict=True):
            self.ready[place] = handle

    def _note_done(self, task: Any) -> None:
        self._unfinished.pop(task, None)
        if task._log_traceback and not self._is_from_closing(task._exception):
            self._failed.append(weakref.ref(task))

    def _is_from_closing(self, error: BaseException) -> bool:
        """Return whether an error is only how a task learns that its node has closed."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self._is_from_closing, cast(BaseExceptionGroup[BaseException], error).exceptions))
        return self.process.is_from_closing(error)

    # asyncio keeps the running loop for each thread, and all greenlets share one thread.

    @contextmanager
    def _as_running(self) -> Generator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def _enter(self) -> None:
        self._outer = _events._get_running_loop(), sys.get_asyncgen_hooks()
        _events._set_running_loop(self)
        sys.set_asyncgen_hooks(self._base._asyncgen_firstiter_hook, self._base._asyncgen_finalizer_hook)
        if (task := self._blocked_task) is not None:
            self._blocked_task = None
            _tasks._enter_task(self, task)

    def _leave(self) -> None:
        if (task := asyncio.current_task(self)) is not None:  # The task makes a blocking call.
            self._blocked_task = task
            _tasks._leave_task(self, task)
        _events._set_running_loop(self._outer[0])
        sys.set_asyncgen_hooks(*self._outer[1])
