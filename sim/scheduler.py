"""Virtual time: the queue of timed actions, the processes that own them, and the loops that wait in greenlets."""

import math
import random
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from heapq import heappop, heappush
from itertools import count
from threading import get_ident
from typing import Any

from greenlet import GreenletExit, getcurrent, greenlet

from ..events.errors import KvratchetError

MAX_POLLS = 1_000_000
"""How often a loop may poll without waiting before it counts as a busy loop."""
MIN_SLEEP_S = 1e-6
"""As on a real clock, even `sleep(0)` lets time pass."""
_LOOP_RANK = 2

Action = Callable[[Any], object]


class StalledError(KvratchetError, RuntimeError):
    """A simulation waits for something that cannot happen, or that has not happened by the world's `limit_s`.

    The message says what waits for what. A loop that polls without ever waiting raises it too.
    """


class Process:
    """A simulated process. Its actions are put off while it is paused, and dropped once it is dead."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.running = True
        self.dead = False
        self.died_at = math.inf
        self.has_several_loops = False
        """Whether the test has given it loops in place of threads, so that they wait only for each other."""
        self.hangs = 0
        """The number of `Hang` faults on the process. While there are any, its loops wait but its node runs."""
        self.backlog: list[tuple[float, Action, Any]] = []
        """The actions that fell due while the process could not run them, each with its rank and argument."""
        self.stopped_s = 0.0
        """The seconds for which its loops have been paused or hung, up to when they last resumed."""
        self._stopped_since: float | None = None

    def update_stopped_time(self, now: float) -> None:
        """Bring `stopped_s` up to date. Call this after each change of `running` or `hangs`."""
        self.stopped_s += 0 if self._stopped_since is None else now - self._stopped_since
        self._stopped_since = None if self.running and not self.hangs else now


class Scheduler:
    """The virtual clock. It runs actions in order of time, and the seed orders the loops of one instant."""

    def __init__(self, seed: int) -> None:
        self.now = 0.0
        self.polls = 0
        self.steps = 0
        """How many actions have run."""
        self.loops: dict[greenlet, Process] = {}
        """The loops that have not returned, each with its process."""
        self.timed: set[greenlet] = set()
        """The loops that will wake even if nothing else happens."""
        self.interrupted = False
        """Whether `run` must return early, because the test's own wait or the last loop has ended."""
        self.is_checked = False
        """Whether the invariants will be checked at the end. Otherwise the test's own code may not let time pass."""
        self.shuffles_loops = True
        """Whether the loops of one instant run in a random order. If not, they run in the order of their spawning."""
        self._ranks: dict[greenlet, int] = {}
        self._next_rank = count(_LOOP_RANK)
        self._order = random.Random(f"{seed}/loops").random
        self._queue: list[tuple[float, float, int, Process | None, Action, Any]] = []
        self._serial = count()
        self.wait_hooks: dict[greenlet, tuple[Callable[[], None], Callable[[], None]]] = {}
        """For some loops, what to call before each of their waits, and what after it."""
        self.killed: dict[greenlet, Process] = {}
        """The loops of dead processes, which stay where they waited until `unwind_killed`."""
        self._loops_thread: int | None = None
        """The thread on which the first loop started. A greenlet cannot move to another."""
        self._running_on: int | None = None
        """The thread that is inside `run`."""
        self._misuse: RuntimeError | None = None
        """The error that another thread got for using the world, which `run` raises too."""

    def at(self, time: float, process: Process | None, action: Action, argument: Any = None, rank: float = 0) -> None:
        """Schedule `action(argument)`. Within one instant lower ranks go first: messages, then timers, then loops."""
        heappush(self._queue, (time, rank, next(self._serial), process, action, argument))

    def loop_at(self, time: float, process: Process | None, loop: greenlet, action: Action) -> None:
        """Schedule an action that resumes a loop."""
        rank = _LOOP_RANK + self._order() if self.shuffles_loops else self._ranks.get(loop, _LOOP_RANK)
        heappush(self._queue, (time, rank, next(self._serial), process, action, None))

    def new_rank(self) -> int:
        """Return the rank of a new loop, if loops keep their order."""
        return next(self._next_rank)

    def run(self, until: float) -> None:
        """Run the actions that are due up to the time `until`, unless one sets `interrupted` first."""
        self.check_thread()
        self.check_can_wait()
        outer, self._running_on = self._running_on, get_ident()
        try:
            self._run(until)
        finally:
            self._running_on = outer
        if (misuse := self._misuse) is not None:
            self._misuse = None
            raise misuse

    def check_thread(self) -> None:
        """Refuse a call from another thread while the world runs. `run` raises the same error, so the test fails."""
        if self._running_on != get_ident() and self._running_on is not None:
            self._misuse = RuntimeError(
                "another thread used a simulated node while the world was running, so the run would not repeat:"
                " give that work a loop of its own with world.spawn()"
            )
            raise self._misuse

    def check_can_wait(self) -> None:
        if self._loops_thread not in (None, get_ident()):
            self._misuse = RuntimeError(
                "another thread waited on a simulated node or woke a loop, but a world's loops run only on the thread"
                " that started them: give that work a loop of its own, with world.spawn(name, [loop, other_loop])"
            )
            raise self._misuse

    def require_checks(self) -> None:
        """Refuse to run a world outside its `with` block, where a faulty engine would pass."""
        if not self.is_checked:
            raise RuntimeError(
                "a world runs only inside its with block, whose end checks for leaks and hangs:"
                " write `with World(...) as world:`"
            )

    def is_running(self) -> bool:
        return self._running_on is not None

    @contextmanager
    def around_waits(self, before: Callable[[], None], after: Callable[[], None]) -> Generator[None]:
        """Call `before` whenever the calling loop begins to wait, and `after` when it goes on, until the block ends."""
        self.wait_hooks[loop := getcurrent()] = before, after
        try:
            yield
        finally:
            del self.wait_hooks[loop]

    def _run(self, until: float) -> None:
        queue = self._queue
        self.interrupted = False
        while queue and queue[0][0] <= until:
            time, rank, _, process, action, argument = heappop(queue)
            if time > self.now:
                self.now = float(time)  # One 32-bit NumPy number would otherwise round all later times.
            self.polls = 0
            self.steps += 1
            if process is None or (process.running and not (process.hangs and rank >= _LOOP_RANK)):
                action(argument)
                if self.interrupted:
                    return
            elif not process.dead:
                process.backlog.append((rank, action, argument))
        if self.now < until < math.inf:
            self.now = until

    def run_all(self) -> None:
        """Run actions until none is left. This is faster than `run`, but knows no pauses, deaths or interruptions."""
        queue = self._queue
        while queue:
            self.now, _, _, _, action, argument = heappop(queue)
            action(argument)

    def is_empty(self) -> bool:
        return not self._queue

    def has_due_actions(self) -> bool:
        """Return whether an action is due at this very instant."""
        return self._queue[0][0] <= self.now if self._queue else False

    def is_inside_loop(self) -> bool:
        return getcurrent() in self.loops

    def resume(self, process: Process) -> None:
        """End the pause of a process."""
        process.running = not process.dead
        self.requeue_backlog(process)

    def requeue_backlog(self, process: Process) -> None:
        """Queue again what a paused or hung process has missed. What it still cannot run returns to its backlog."""
        process.update_stopped_time(self.now)
        backlog, process.backlog = process.backlog, []
        for rank, action, argument in backlog:
            self.at(self.now, process, action, argument, rank)

    def spawn(self, process: Process, function: Callable[[], object]) -> None:
        """Start `function` as a loop of the process, in this instant."""

        def run() -> None:
            try:
                function()
            finally:
                if self.loops.pop(loop, None) is not None:
                    self.interrupted = self.interrupted or not self.loops

        def start(_: None) -> None:
            self.timed.discard(loop)
            loop.parent, self._loops_thread = getcurrent(), get_ident()
            loop.switch()

        loop = greenlet(run)
        self.loops[loop] = process
        self.timed.add(loop)
        if not self.shuffles_loops:
            self._ranks[loop] = self.new_rank()
        self.loop_at(self.now, process, loop, start)

    def kill(self, process: Process) -> None:
        """End a process. As after a real kill, none of its code runs on, not even a `finally` block."""
        process.running, process.dead, process.died_at = False, True, self.now
        for loop in [loop for loop, owner in self.loops.items() if owner is process]:
            self.killed[loop] = self.loops.pop(loop)
            self.timed.discard(loop)
            self.interrupted = self.interrupted or not self.loops

    def unwind_killed(self) -> None:
        """Free the loops of dead processes, by raising `GreenletExit` where they wait."""
        for loop in filter(None, list(self.killed)):
            loop.parent = getcurrent()
            with suppress(Exception):  # What the `finally` blocks of a killed process raise is ignored.
                loop.throw()
        self.killed.clear()

    def count_poll(self) -> None:
        """Count one poll by a loop, and raise `StalledError` if it has polled too often without waiting."""
        self.polls += 1
        if self.polls > MAX_POLLS:
            self.polls = 0
            raise StalledError("a loop polls without waiting, so virtual time stands still: call node.sleep()")


class VirtualWaiter:
    """A `Waiter` in virtual time. A spawned loop switches away while it waits; the test's own code runs the world."""

    __slots__ = ("_ended", "_loop", "_process", "_run_world", "_scheduler", "_woken")

    def __init__(self, scheduler: Scheduler, run_world: Callable[[Callable[[], bool]], None]) -> None:
        self._scheduler = scheduler
        self._run_world = run_world
        self._loop = getcurrent()
        self._process = scheduler.loops.get(self._loop) or scheduler.killed.get(self._loop)
        self._woken = self._ended = False

    def wait(self, timeout: float | None) -> bool:
        """Wait for `wake` or the timeout, and return whether it was woken."""
        scheduler, process = self._scheduler, self._process
        timeout = math.inf if timeout is None else timeout
        if process is None:
            scheduler.check_can_wait()
            scheduler.require_checks()
        if timed := timeout < math.inf:
            scheduler.loop_at(scheduler.now + timeout, process, self._loop, self._end)
        if process is None:
            self._run_world(lambda: self._ended)
            return self._woken
        if process.dead:
            scheduler.count_poll()  # The loop may be catching `GreenletExit` and waiting again, for ever.
            raise GreenletExit
        assert self._loop.parent is not None
        if timed:
            scheduler.timed.add(self._loop)
        if hooks := scheduler.wait_hooks.get(self._loop):
            hooks[0]()
        try:
            self._loop.parent.switch()
        finally:
            scheduler.timed.discard(self._loop)
            if hooks:
                hooks[1]()
        return self._woken

    def wake(self) -> None:
        self._woken = True
        self._scheduler.loop_at(self._scheduler.now, self._process, self._loop, self._end)

    def wake_from_any_thread(self) -> None:
        """Wake the waiter, or refuse if the caller is a real thread, which does not follow virtual time."""
        self._scheduler.check_can_wait()
        self.wake()

    def is_dead(self) -> bool:
        return self._process is not None and self._process.dead

    def _end(self, _: None) -> None:
        if not self._ended:
            self._ended = True
            if self._process is None:
                self._scheduler.interrupted = True
            else:
                self._loop.switch()
