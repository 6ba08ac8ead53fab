"""The public handle on a simulation."""

import os
from collections.abc import Callable, Iterable, Sequence, Set
from types import TracebackType
from typing import Any, Self, cast

from ..analysis.story import build_story
from ..events.errors import KvratchetError
from ..runtime import Node, Pool
from ..runtime.handles import Handle, block_indices, impl_of
from ..transports.plugin import Fences, check_fences
from .audit.safety import Violation
from .driver import SimDriver
from .faults import Fault, FaultPlan, Skew, check_fault
from .simulation import Simulation
from .tiers import DISK_BYTES_PER_S, HOST_BYTES_PER_S

_MAY_ALLOW = ("hang", "block_leak", "lost_exception")

exit_observers: list[Callable[["World"], None]] = []
"""These are called with each world whose `with` block ends. The pytest plugin adds one."""


class InvariantError(KvratchetError, AssertionError):
    """A simulation has broken an invariant. Leaving the `with` block of a `World` raises it.

    The message shows the first five violations, and the story of the first one's entity.
    """

    def __init__(self, violations: list[Violation], story: str) -> None:
        super().__init__(violations, story)
        self.violations = violations
        """Every violation, in the order in which they were found, except that lost exceptions come first."""
        self.story = story
        """What happened to the entity of the first violation."""

    def __str__(self) -> str:
        shown = [str(violation) for violation in self.violations[:5]]
        more = [f"and {len(self.violations) - 5} more"] if len(self.violations) > 5 else []
        return "\n".join([*shown, *more, "", self.story])


class World(Handle[Simulation]):
    """A cluster of real nodes in virtual time. The same seed and faults give the same run, record for record.

    It runs only inside its `with` block. Leaving the block heals every fault, lets all work end, and raises
    `InvariantError` if an invariant was broken. It raises `ValueError` if the test has mistyped a node's name.

    Args:
        seed: Decides every random choice, such as which messages are lost and the order of loops in one instant.
        faults: The faults to inject.
        fences: The kind of transport to simulate, as in `Transport.fences`. True is like TCP. With False, writes are
            one-sided, as over Mooncake. With `"peer"` they are too, but a writer can be cut off, as over RDMA.
        latency_s: The seconds that a message, or the end of a write, takes to arrive.
        bytes_per_s: The speed of each node's link.
        host_bytes_per_s: The speed of a cache's copies to and from host memory.
        disk_bytes_per_s: The speed of a cache's copies to and from disk. A disk tier goes in a temporary file,
            whatever its `directory`.
        log: A file to write the records of all nodes to. It replaces an earlier simulation's log, but never a live
            node's.
        limit_s: The virtual time after which a wait raises `StalledError`, which says what waits for what.
        allow: The kinds of violation that the test causes on purpose: `"hang"`, `"block_leak"` or `"lost_exception"`.

    Raises:
        ValueError: `latency_s` is negative, a speed is not positive, or `fences` or `allow` has an unknown value.
        TypeError: `faults` is not a `FaultPlan`.
        LogError: `log` is the log of a live node.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        faults: FaultPlan | None = None,
        fences: Fences = True,
        latency_s: float = 20e-6,
        bytes_per_s: float = 50e9,
        host_bytes_per_s: float = HOST_BYTES_PER_S,
        disk_bytes_per_s: float = DISK_BYTES_PER_S,
        log: str | os.PathLike[str] | None = None,
        limit_s: float = 86_400,
        allow: Iterable[str] = (),
    ) -> None:
        if not (latency_s >= 0 and bytes_per_s > 0 and host_bytes_per_s > 0 and disk_bytes_per_s > 0):
            raise ValueError("latency_s must not be negative, and each bytes_per_s must be positive")
        if not isinstance(faults, FaultPlan | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"faults must be a FaultPlan(faults=[...]), not {faults!r}")
        allowed = frozenset([allow] if isinstance(allow, str) else allow)
        if not allowed <= {*_MAY_ALLOW}:
            raise ValueError(f"allow takes {', '.join(_MAY_ALLOW)}, not {allow!r}")
        tiers = {"host": host_bytes_per_s, "disk": disk_bytes_per_s}
        plan = faults or FaultPlan()
        self._impl = Simulation(plan, limit_s, seed, check_fences(fences), latency_s, bytes_per_s, tiers, log)
        self._impl.checker.allowed = allowed

    def now(self) -> float:
        """Return the virtual time, in seconds since the world was made."""
        return self._impl.scheduler.now

    @property
    def violations(self) -> list[Violation]:
        """The invariants that have been broken so far. Each has a `kind`, `time`, `node`, `key` and `message`."""
        return list(self._impl.checker.violations)

    def address(self, name: str) -> str:
        """Return the address of the node with this `name`, even before it is made.

        For a node with several ranks it is that of rank 0. For a name that has standbys, it is the name itself.

        A node that has `listen` or standbys must be added before this call. If no node ever gets the name, nobody
        listens at the address. If a message goes there and the name looks like a typo, leaving the `with` block raises
        `ValueError`. A name looks like a typo if it resembles a node's name. It also does if some node has opened a
        room or served a request, yet has never talked to another node, since that node was probably meant.
        """
        address = self._impl.nodes.address(name)
        self._impl.given_addresses.setdefault(name, address)
        return address

    def spawn(
        self,
        name: str,
        loop: Callable[[Node], object] | Sequence[Callable[[Node], object]],
        *,
        listen: str | None = None,
        **options: Any,
    ) -> None:
        """Add a node that runs a loop. The loop starts when the world next runs, and again after each restart.

        Args:
            name: The node's name.
            loop: A function or an `async def` that takes the `Node`. It runs once for each rank, with `node.rank` set,
                and gets the new node after a restart. An `async def` runs on an asyncio event loop in virtual time.
                The loops of a list share the node, as the threads of an engine do.
            listen: The node's address, by default `tcp://NAME:7000`. Further ranks take the next ports.
            **options: The `machines`, `effects`, `durable`, `timeouts`, `world_size`, `stages` and `groups` of `Node`.
                With `standby_for=NAME` it is a standby for that name, and starts again whenever it is deposed.
                In a fault, `NAME` then means all its standbys. Discovery needs no option: every node has it.

        Raises:
            TypeError: `loop` is not callable, or an option is unknown.
            ValueError: The name or the address is taken, or a standby has several ranks or stands by for a node.
        """
        loops: list[Any] = list(cast(Any, loop)) if isinstance(loop, list | tuple) else [loop]
        if not (loops and all(map(callable, loops))):
            raise TypeError(f"loop is a function of a node, or a list of them, not {loop!r}")
        self._impl.nodes.add(name, loops, listen, options)

    def node(self, name: str, *, listen: str | None = None, **options: Any) -> Node:
        """Return the current incarnation of a node, and add the node if it is new.

        The test can call it directly. A call that waits runs the world until that call returns.

        Args:
            name: The node's name, or `NAME:RANK` for another rank than 0. A name that has standbys gives the
                latest leader.
            listen: As for `spawn`.
            **options: As for `spawn`.
        """
        nodes = self._impl.nodes
        is_lookup = not (listen or options) and nodes.ranks_named(name)
        return nodes.current(name) if is_lookup else nodes.add(name, (), listen, options)

    def run(self, seconds: float | None = None) -> None:
        """Let virtual time pass.

        Args:
            seconds: How long. By default it runs until every loop has returned, or until all wait without a timeout
                and nothing is under way. A loop that sleeps for ever needs `seconds`.

        Raises:
            StalledError: That does not happen before `limit_s`.
            RuntimeError: It was called from a spawned loop, or outside the `with` block.
        """
        self._check_outside_loops()
        self._impl.scheduler.require_checks()
        if seconds is None:
            self._impl.run_until(self._impl.is_idle)
        else:
            self._impl.run_for(seconds)

    def inject(self, fault: Fault) -> None:
        """Begin a `fault` at its `at_s`, or now if that time has passed.

        Raises:
            TypeError: `fault` is not a fault.
            ValueError: The fault names an unknown node. For a later fault, this is raised when the fault begins, or
                else when the `with` block ends.
            RuntimeError: It was called from a spawned loop.
        """
        self._check_outside_loops()
        check_fault(fault)
        if fault.at_s > self.now() or isinstance(fault, Skew):
            self._impl.injector.schedule(fault)
        else:
            self._impl.injector.begin_now(fault)

    def heal(self) -> None:
        """End every fault, and drop those that have not yet begun."""
        self._impl.injector.heal()

    def freed(self, pool: Pool, blocks: Iterable[int]) -> None:
        """Tell the world that your own allocator has taken these `blocks` of `pool` back.

        If one of them is still in a room that is not releasable, that is a violation of the kind `reuse`.
        """
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be what register() returned, not {pool!r}")
        if isinstance(driver := impl_of(pool).host.driver, SimDriver) and not driver.dead:
            in_order = sorted(blocks) if isinstance(blocks, Set) else blocks
            self._impl.checker.check_freed(impl_of(pool), block_indices(in_order, pool.name, pool.blocks)[0])

    def story(self, key: int | str) -> str:
        """Return what has happened to the request, room or worker with this `key`, as `kvratchet story` prints it."""
        self._impl.store_logs()
        with self._impl.disks.readable() as stores:
            return str(build_story(str(key), stores))

    def __enter__(self) -> Self:
        """Return the world, which checks its invariants when the block ends."""
        self._impl.scheduler.is_checked = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                self._report(error)
            finally:
                self._impl.shut_down()
                self._impl.scheduler.is_checked = False

    def _finish(self) -> None:
        # Loops that were never run would pass only because they never reach their asserts.
        if self.now() == 0 and self._impl.scheduler.loops:
            self._impl.run_at_exit()
        self._impl.drain()
        self._impl.wait_for_loops()

    def _report(self, error: BaseException | None) -> None:
        """Raise an error for a wrong name or for the violations, or add them to the error that is ending the block."""
        self._impl.report_lost_exceptions()
        # A task that has died is the likely cause of whatever else went wrong.
        violations = sorted(self.violations, key=lambda violation: violation.kind != "lost_exception")
        for observer in exit_observers:
            observer(self)
        problems: list[Exception] = []
        if violations:
            key = next((violation.key for violation in violations if violation.key), None)
            problems.append(InvariantError(violations, "" if key is None else self.story(key)))
        try:
            self._impl.check_names()
        except ValueError as mistake:
            problems.append(mistake)
        if problems:
            first = problems.pop(0) if error is None else error
            for problem in problems:
                if str(problem) != str(first):  # A fault with a wrong name has raised the same error when it began.
                    first.add_note(f"Before this, the world had seen: {problem}")
            if error is None:
                raise first

    def _check_outside_loops(self) -> None:
        if self._impl.scheduler.is_inside_loop():
            raise RuntimeError("a spawned loop cannot run the world or inject faults; it waits with its node")
