"""Begins and ends the faults of a simulation."""

import math
import random
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from ..events.event import Failure
from ..fsm.room.status import SETTLED
from ..fsm.serving.request import REQUEST
from ..fsm.serving.router_request import ROUTER_REQUEST
from ..fsm.table import Fail
from ..runtime.handles import host_of
from ..runtime.rooms.service import RoomService
from .driver import driver_of
from .environment import Environment
from .faults import (
    Cancel,
    Crash,
    DamageDisk,
    FailLog,
    FailWrites,
    Fault,
    FaultPlan,
    Hang,
    HoldGil,
    Partition,
    Pause,
    Shutdown,
    Skew,
    SlowWrites,
)
from .nodes import NodeTable

_RESTART_S = 0.1
"""How long a deposed standby stays down."""

Undo = Callable[[], None]
T = TypeVar("T")


class Injector:
    """Applies each fault at its time, and undoes it when it ends or the world heals."""

    def __init__(self, env: Environment, plan: FaultPlan) -> None:
        self.nodes = NodeTable(
            env, self._skew_of, lambda name: self.begin_now(Shutdown(nodes=(name,), for_s=_RESTART_S))
        )
        self._env = env
        self._random = random.Random(f"{env.seed}/faults")
        self._skews: list[Skew] = []
        self._scheduled: list[Fault] = []
        """Every fault that was scheduled, even if it was dropped before it began."""
        self._pending: dict[object, Fault] = {}
        """The faults that have yet to begin, each under a token, since two faults may be equal."""
        self._active: dict[Undo, Fault] = {}
        """The faults that hold now, by the function that ends each."""
        self._down: Counter[str] = Counter()
        """By node, the number of faults that keep it down."""
        self._paused: Counter[str] = Counter()
        """By node, the number of faults under which its Python code stands still."""
        env.control_plane.plan = plan
        self._note_change()
        for fault in plan.faults:
            self.schedule(fault)

    def schedule(self, fault: Fault) -> None:
        """Begin a fault at its `at_s`. A skew is only noted, and applies to the nodes that start while it lasts."""
        self._scheduled.append(fault)
        if isinstance(fault, Skew):
            self._skews.append(fault)
        else:
            token = object()
            self._pending[token] = fault
            self._env.scheduler.at(fault.at_s, None, self._begin_if_pending, token)

    def begin_now(self, fault: Fault) -> None:
        """Begin a fault at once, and schedule its end if it has one."""
        self._check_names(fault)
        if undo := self._apply(self._with_rank_names(fault)):
            self._active[undo] = fault
            self._note_change()
            if fault.for_s < math.inf:
                self._env.scheduler.at(self._env.scheduler.now + fault.for_s, None, self._end, undo)

    def has_more_to_do(self) -> bool:
        """Return whether a fault has yet to begin, or will end by itself."""
        return bool(self._pending) or any(fault.for_s < math.inf for fault in self._active.values())

    def _skew_of(self, node: str) -> float:
        now = self._env.scheduler.now
        return sum(
            s.by_s for s in self._skews if node in self._with_rank_names(s).nodes and s.at_s <= now < s.at_s + s.for_s
        )

    def heal(self) -> None:
        """End every fault, and drop those that have yet to begin."""
        self._env.control_plane.plan, self._env.control_plane.interceptor = FaultPlan(), None
        self._pending.clear()
        self._skews.clear()
        for undo in list(self._active):
            self._end(undo)
        self._note_change()

    def check_scheduled_names(self) -> None:
        """Raise `ValueError` if any fault names no node. This is checked last, because a fault may precede its node."""
        for fault in self._scheduled:
            self._check_names(fault)

    def _check_names(self, fault: Fault) -> None:
        if unknown := [node for node in fault.nodes if not self.nodes.ranks_named(node)]:
            known = ", ".join(self.nodes) or "none yet: spawn them first"
            raise ValueError(f"{fault} names {unknown[0]!r}; the nodes are {known}")

    def _with_rank_names(self, fault: Fault) -> Fault:
        """Return the fault with each name replaced by the ranks that it stands for."""
        ranks = tuple(rank for node in fault.nodes for rank in self.nodes.ranks_named(node) or [node])
        return replace(fault, nodes=ranks)

    def _begin_if_pending(self, token: object) -> None:
        if fault := self._pending.pop(token, None):
            self.begin_now(fault)

    def _end(self, undo: Undo) -> None:
        if self._active.pop(undo, None):
            undo()
            self._note_change()
            self._env.data_plane.retry_stalled()

    def _note_change(self) -> None:
        """Bring `quiet_since` up to date. Re-sends soon make up for lost messages, unless most are lost.

        The faults of writes do not count, because the data plane notes what they really hold up.
        """
        env = self._env
        stops_nodes = any(not isinstance(fault, SlowWrites | FailWrites) for fault in self._active.values())
        is_faulty = stops_nodes or env.control_plane.plan.drop > 0.5
        env.quiet_since = math.inf if is_faulty else min(env.quiet_since, env.scheduler.now)

    def _apply(self, fault: Fault) -> Undo | None:
        """Put a fault into effect. Return the function that ends it, or None if the fault has no duration."""
        match fault:
            case Crash() | Shutdown():
                return self._take_down(fault)
            case Pause() | HoldGil():
                return self._pause(fault)
            case Hang():
                return self._hang(fault)
            case Partition():
                return _add_until_undone(self._env.control_plane.cuts, _cut(fault))
            case SlowWrites():
                return _add_until_undone(self._env.data_plane.slowed, (fault.nodes, fault.by_s))
            case FailWrites():
                return _add_until_undone(self._env.data_plane.failing, (fault.nodes, fault.land_after_s))
            case FailLog():
                return self._fail_log(fault)
            case Cancel():
                return self._cancel(fault)
            case DamageDisk():
                return self._damage_disks(fault)
            case Skew():
                raise AssertionError(f"{fault} takes effect only when a node starts")

    def _take_down(self, fault: Crash | Shutdown) -> Undo:
        self._down.update(fault.nodes)
        for name in fault.nodes:
            if isinstance(fault, Crash):
                self.nodes.kill(name, keep_log_tail=not fault.lose_log_tail)
                if not fault.lose_log_tail:  # A machine that loses power closes no connection.
                    self._env.control_plane.hang_up(name, self.nodes[name].peer)
            else:
                self.nodes.shut_down(name)
        self._env.data_plane.retry_stalled()

        def restart() -> None:
            self._down.subtract(fault.nodes)
            for name in dict.fromkeys(fault.nodes):
                if not self._down[name]:
                    self.nodes.kill(name, keep_log_tail=True)  # The node may still be closing.
                    driver_of(self.nodes.boot(name)).running = not self._paused[name]

        return restart

    def _pause(self, fault: Pause | HoldGil) -> Undo:
        stopped = fault.nodes if isinstance(fault, Pause) else ()
        self._env.stopped.update(stopped)
        self._paused.update(fault.nodes)
        for name in fault.nodes:
            driver_of(self.nodes[name]).running = False
            driver_of(self.nodes[name]).update_stopped_time(self._env.scheduler.now)

        def resume() -> None:
            self._env.stopped.subtract(stopped)
            self._paused.subtract(fault.nodes)
            for name in fault.nodes:
                if not self._paused[name]:
                    self._env.scheduler.resume(driver_of(self.nodes[name]))

        return resume

    def _hang(self, fault: Hang) -> Undo:
        processes = [driver_of(self.nodes[name]) for name in fault.nodes]
        for process in processes:
            process.hangs += 1
            process.update_stopped_time(self._env.scheduler.now)

        def resume() -> None:
            for process in processes:
                process.hangs -= 1
                self._env.scheduler.requeue_backlog(process)

        return resume

    def _fail_log(self, fault: FailLog) -> Undo:
        scheduler, disks = self._env.scheduler, [self._env.disks.of(name) for name in fault.nodes]
        for disk, node in zip(disks, [self.nodes[name] for name in fault.nodes], strict=True):
            disk.failures += 1
            # A live node flushes often, so it would meet the failure almost at once.
            scheduler.at(scheduler.now, driver_of(node), lambda host: host.is_running() and host.flush(), host_of(node))

        def repair() -> None:
            for disk in disks:
                disk.failures -= 1

        return repair

    def _damage_disks(self, fault: DamageDisk) -> None:
        for tiers in [tiers for name in fault.nodes for tiers in driver_of(self.nodes[name]).tiers]:
            tiers.damage(fault.share, self._random)

    def _cancel(self, fault: Cancel) -> None:
        for node in [self.nodes[name] for name in fault.nodes]:
            host = host_of(node)
            if not driver_of(node).running or host.is_closing or not host.is_active:
                continue
            for machine in (REQUEST.name, ROUTER_REQUEST.name):
                for key in list(host.engine.stores[machine].open):
                    if self._random.random() < fault.share:
                        host.submit(machine, key, Fail(Failure("cancelled", "the client left")))
            for room in list(host.service(RoomService).table.followed.values()):
                if room.status not in SETTLED and self._random.random() < fault.share:
                    room.abort("the client left")


def _add_until_undone(items: list[T], item: T) -> Undo:
    """Add an item to a list, and return the function that removes it."""
    items.append(item)
    return lambda: items.remove(item)


def _cut(fault: Partition) -> Callable[[str, str], bool]:
    """Return a function that says whether the partition blocks traffic from a source to a target."""

    def is_cut(source: str, target: str) -> bool:
        leaving, entering = source in fault.nodes, target in fault.nodes
        return leaving != entering and fault.direction in ("both", "out" if leaving else "in")

    return is_cut
