"""A cluster in virtual time. The same seed and faults give the same run, record for record."""

# pyright: reportPrivateUsage=false

import os
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, NamedTuple, Self

from ..analysis.story import tell
from ..events.errors import KvratchetError
from ..events.log.store import LogError
from ..events.peers import check_name, node_name_of, rank_name
from ..fsm.room.sharding import RankLayout
from ..runtime import Node, Pool, QuarantineError
from ..runtime.core.waits import check_timeout
from ..runtime.handles.validation import block_indices
from ..transports.address import join_address, split_address
from ..transports.plugin import Fences, check_fences
from .audit.liveness import describe, unfinished
from .audit.safety import SafetyChecker, Violation
from .audit.steps import StepChecker
from .collective import Collectives
from .control_plane import SimControlPlane
from .data_plane import SimDataPlane
from .discovery import Registry
from .disks import Disks
from .driver import SimDriver, SimNode
from .faults import Fault, FaultPlan, Shutdown, Skew, check_fault
from .injector import Injector
from .scheduler import Scheduler, StalledError
from .shared_log import LeaseRow
from .tiers import DISK_BYTES_PER_S, HOST_BYTES_PER_S

_DRAIN_S = 3 * 3600
"""Past every default deadline."""
_CHECK_EVERY_S = 1.0
_RESTART_S = 0.1
_NODE_OPTIONS = ("machines", "effects", "durable", "timeouts")
_PLACE_OPTIONS = ("world_size", "stages", "groups")


class _Recipe(NamedTuple):
    address: str
    place: RankLayout
    loop: Callable[[Node], object] | None
    options: dict[str, Any]
    standby_for: str | None


class InvariantError(KvratchetError, AssertionError):
    """A simulation broke an invariant. The message tells the story of the first entity at fault."""

    def __init__(self, violations: list[Violation], story: str) -> None:
        super().__init__(violations, story)
        self.violations = violations
        self.story = story

    def __str__(self) -> str:
        shown = [str(violation) for violation in self.violations[:5]]
        more = [f"and {len(self.violations) - 5} more"] if len(self.violations) > 5 else []
        return "\n".join([*shown, *more, "", self.story])


class World:
    """Leaving its `with` block heals every fault, lets all work end, and raises `InvariantError` if need be."""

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
    ) -> None:
        if not (latency_s >= 0 and bytes_per_s > 0 and host_bytes_per_s > 0 and disk_bytes_per_s > 0):
            raise ValueError("latency_s must not be negative, and each bytes_per_s must be positive")
        if not isinstance(faults, FaultPlan | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"faults must be a FaultPlan(faults=[...]), not {faults!r}")
        self._seed = seed
        self._limit_s = limit_s
        self._scheduler = Scheduler(seed)
        self._auditor = SafetyChecker(self._scheduler)
        self._network = SimControlPlane(self._scheduler, seed, latency_s)
        self._wire = SimDataPlane(self._scheduler, self._network, self._auditor, bytes_per_s, check_fences(fences))
        self._tier_bytes_per_s = {"host": host_bytes_per_s, "disk": disk_bytes_per_s}
        self._disks = Disks(log)
        self._leases = dict[str, LeaseRow]()
        self._registry = Registry(self._scheduler)
        self._nodes: dict[str, SimNode] = {}
        self._recipes: dict[str, _Recipe] = {}
        self._collectives = Collectives()
        self._incarnations: Counter[str] = Counter()
        self._inspects_steps = True
        self._injector = Injector(self, seed, faults or FaultPlan())

    def now(self) -> float:
        return self._scheduler.now

    @property
    def violations(self) -> list[Violation]:
        return list(self._auditor.violations)

    def address(self, name: str) -> str:
        """Where that node, or its rank 0, listens or will. For one that has standbys, it is its name."""
        ranks = self._ranks_named(name)
        if name in self._leases:
            return name
        return self._recipes[ranks[0]].address if ranks else f"tcp://{check_name(name)}:7000"

    def spawn(self, name: str, loop: Callable[[Node], object], *, listen: str | None = None, **options: Any) -> None:
        """Calls `loop` with each rank of a new node, and again after each restart. `options` are those of `Node`.

        With `standby_for=`, it is a standby of that name, which starts again whenever it is deposed.
        """
        if not callable(loop):
            raise TypeError(f"loop is a function of a node, not {loop!r}")
        self._add(name, loop, listen, options)

    def node(self, name: str, *, listen: str | None = None, **options: Any) -> Node:
        """That node's current incarnation, made if need be. `name:1` is its rank 1. Waiting on it runs the world."""
        if not (listen or options) and (ranks := self._ranks_named(name)):
            return max((self._nodes[rank] for rank in ranks), key=lambda node: node._host.epoch)
        return self._add(name, None, listen, options)

    def run(self, seconds: float | None = None) -> None:
        """For that long, or else until every loop has returned or is idle and nothing is under way."""
        self._check_outside_loops()
        if seconds is None:
            self._run_until(self._is_idle)
        else:
            end = self.now() + check_timeout(seconds)
            self._scheduler.run(end)
            while self._scheduler.interrupted:
                self._scheduler.run(end)

    def inject(self, fault: Fault) -> None:
        """Begins a fault at its `at_s`, or now if that has passed."""
        self._check_outside_loops()
        check_fault(fault)
        if fault.at_s > self.now() or isinstance(fault, Skew):
            self._injector.schedule(fault)
        else:
            self._injector.begin_now(fault)

    def heal(self) -> None:
        """Ends every fault, and drops those that are yet to begin."""
        self._injector.heal()

    def freed(self, pool: Pool, blocks: Iterable[int]) -> None:
        """Tell the world when your allocator takes blocks back, and it will catch one that went too early."""
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be what register() returned, not {pool!r}")
        if isinstance(driver := pool._desk.host.driver, SimDriver) and not driver.dead:
            self._auditor.freed(pool._desk.held.values(), pool, _checked_blocks(blocks, pool))

    def story(self, key: int | str) -> str:
        """What happened to a request, room or worker, over all nodes."""
        self._store_everything()
        with self._disks.readable() as stores:
            return str(tell(str(key), stores))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._injector.check_skewed_names()
                if (
                    self.now() == 0 and self._scheduler.loops
                ):  # or loops that were never run would pass for want of reaching their asserts
                    self.run()
                self._drain()
            if violations := self.violations:
                broken = InvariantError(violations, self.story(violations[0].key))
                if error is None:
                    raise broken
                error.add_note(f"Before this, the world had seen: {broken}")
        finally:
            self._shut_down()

    def _add(
        self, name: str, loop: Callable[[Node], object] | None, listen: str | None, options: dict[str, Any]
    ) -> Node:
        if unknown := options.keys() - {*_NODE_OPTIONS, *_PLACE_OPTIONS, "standby_for"}:
            known = ", ".join([*_NODE_OPTIONS, *_PLACE_OPTIONS, "standby_for"])
            raise TypeError(f"a simulated node takes {known}, not {', '.join(sorted(unknown))}")
        shape = {option: options.pop(option) for option in _PLACE_OPTIONS if option in options}
        size, (host, port) = RankLayout(**shape).world_size, split_address(listen or self.address(check_name(name)))
        if (office := options.pop("standby_for", None)) is not None:
            if size > 1 or office == name or (self._ranks_named(check_name(office)) and office not in self._leases):
                raise ValueError("a standby has one rank, and stands by for a name that no other node has")
            self._leases.setdefault(office, LeaseRow())
        recipes = {
            rank_name(name, rank, size): _Recipe(
                join_address(host, port + rank), RankLayout(rank, **shape), loop, options, office
            )
            for rank in range(size)
        }
        taken = {recipe.address for recipe in self._recipes.values()}
        if self._ranks_named(name) or any(recipe.address in taken for recipe in recipes.values()):
            raise ValueError(f"this world already has a node named {name!r} or listening on {join_address(host, port)}")
        self._recipes |= recipes
        try:
            return next(iter([self._boot(rank) for rank in recipes]))
        except Exception:
            self._recipes = {rank: recipe for rank, recipe in self._recipes.items() if rank not in recipes}
            raise

    def _ranks_named(self, name: str) -> list[str]:
        if name in self._recipes:
            return [name]
        return [rank for rank, recipe in self._recipes.items() if name in (node_name_of(rank), recipe.standby_for)]

    def _boot(self, name: str) -> SimNode:
        address, place, loop, options, office = self._recipes[name]
        self._incarnations[stream := office or name] += 1
        driver = SimDriver(self, name, stream, self._incarnations[stream], address, place, self._injector.skew_of(name))
        node = self._nodes[name] = SimNode(driver, **options)
        inspect = partial(StepChecker, self._auditor, node) if self._inspects_steps else lambda: None
        if office is None:
            inspect()
        else:
            restart = Shutdown(nodes=(name,), for_s=_RESTART_S)
            node._host.on_resume.append(inspect)
            node._host.on_depose.append(
                lambda: self._scheduler.at(self.now(), driver, self._injector.begin_now, restart)
            )
        if loop is not None:
            self._scheduler.spawn(driver, partial(node.run_loop, loop))
        return node

    def _shut_node_down(self, name: str) -> None:
        node = self._nodes[name]

        def close() -> None:
            with suppress(QuarantineError, LogError):  # the process exits all the same
                node.close()
            self._scheduler.at(self.now(), node.driver, lambda _: self._kill(name, keep_log_tail=False))

        if not node.driver.dead:
            node.shutting_down = True
            self._scheduler.spawn(node.driver, close)

    def _kill(self, name: str, keep_log_tail: bool) -> None:
        node = self._nodes[name]
        if not node.driver.dead:
            if keep_log_tail:
                self._store(node)
            node.driver.unplug()
            self._scheduler.kill(node.driver)

    def _run_until(self, done: Callable[[], bool]) -> None:
        scheduler = self._scheduler
        while not done():
            if scheduler.is_empty() or self.now() > self._limit_s:
                why = "nothing more can happen" if scheduler.is_empty() else f"limit_s={self._limit_s:g} has passed"
                waiting = [describe(leftover) for leftover in islice(unfinished(self._nodes, self._wire), 10)]
                if scheduler.timed_waits:
                    loops = ", ".join(dict.fromkeys(process.name for process in scheduler.loops.values()))
                    waiting.append(f"loops on {loops} have not returned; for one that never does, use run(seconds)")
                raise StalledError("\n  ".join([f"the simulation stalled at {self.now():g} s: {why}", *waiting]))
            scheduler.run(self.now() + _CHECK_EVERY_S)

    def _is_idle(self) -> bool:
        scheduler = self._scheduler
        if scheduler.is_empty():
            return True
        if scheduler.timed_waits or scheduler.has_mail() or self._injector.has_more_to_do():
            return False
        if not scheduler.loops and any(recipe.loop for recipe in self._recipes.values()):
            return True
        return not any(unfinished(self._nodes, self._wire, users_too=True))

    def _is_drained(self) -> bool:
        if self._wire.in_flight or self.now() < self._network.quiet_at:
            return False
        logs_recovered = all(node._host.closed or not node._host.log_writer.error for node in self._nodes.values())
        return logs_recovered and not any(unfinished(self._nodes, self._wire))

    def _drain(self) -> None:
        self.heal()
        end = max(self.now(), self._network.quiet_at, self._wire.quiet_at) + _DRAIN_S
        self.run(2 * self._network.latency_s)
        while self.now() < end and not self._is_drained():
            self.run(_CHECK_EVERY_S)
        for leftover in unfinished(self._nodes, self._wire):
            node, _, entity = leftover
            self._auditor.report(
                "leak", node.driver.name, entity.key, f"{describe(leftover)}, long after all faults ended"
            )
        for name in self._collectives.stuck(list(self._scheduler.loops.values())):
            self._auditor.report("rank_split", name, name, "it waits in agree() for a rank whose loop has returned")

    def _store(self, node: SimNode) -> None:
        if not (node.driver.dead or node._host.closed or node._host.is_inert):
            node._host.flush()
            node._host.log_writer.store()
            node._host.log_writer.store_snapshot()

    def _store_everything(self) -> None:
        for node in self._nodes.values():
            self._store(node)

    def _shut_down(self) -> None:
        for name in self._nodes:
            self._kill(name, keep_log_tail=True)
        self._disks.close()

    def _check_outside_loops(self) -> None:
        if self._scheduler.is_inside_loop():
            raise RuntimeError("a spawned loop cannot run the world or inject faults; it waits with its node")


def _checked_blocks(blocks: Iterable[int], pool: Pool) -> tuple[int, ...]:
    in_order = sorted(blocks) if isinstance(blocks, Set) else blocks
    return block_indices(in_order, pool.name, pool.blocks)[0]
