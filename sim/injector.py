"""Begins and ends faults."""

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

Undo = Callable[[], None]
T = TypeVar("T")


class Injector:
    def __init__(self, env: Environment, plan: FaultPlan) -> None:
        self.nodes = NodeTable(
            env, self._skew_of, lambda name: self.begin_now(Shutdown(nodes=(name,), for_s=_RESTART_S))
        )
        self._env = env
        self._random = random.Random(f"{env.seed}/faults")
        self._skews: list[Skew] = []
        self._pending: dict[object, Fault] = {}
        self._active: dict[object, tuple[Fault, Undo]] = {}
        self._down: Counter[str] = Counter()
        self._paused: Counter[str] = Counter()
        """By node, the faults under which its Python code stands still."""
        network = env.control_plane
        network.drop, network.duplicate = plan.drop, plan.duplicate
        network.delay, network.max_delay_s = plan.delay, plan.max_delay_s
        for fault in plan.faults:
            self.schedule(fault)

    def schedule(self, fault: Fault) -> None:
        if isinstance(fault, Skew):
            self._skews.append(fault)
        else:
            token = object()
            self._pending[token] = fault
            self._env.scheduler.at(fault.at_s, None, self._begin, token)

    def begin_now(self, fault: Fault) -> None:
        token = object()
        self._pending[token] = fault
        self._begin(token)

    def has_more_to_do(self) -> bool:
        return bool(self._pending) or any(fault.for_s < math.inf for fault, _ in self._active.values())

    def _skew_of(self, node: str) -> float:
        now = self._env.scheduler.now
        return sum(
            s.by_s for s in self._skews if node in self._spelled_out(s).nodes and s.at_s <= now < s.at_s + s.for_s
        )

    def heal(self) -> None:
        network = self._env.control_plane
        network.drop = network.duplicate = network.delay = 0.0
        network.interceptor = None
        self._pending.clear()
        self._skews.clear()
        for token in list(self._active):
            self._end(token)

    def check_skewed_names(self) -> None:
        """Only now, since a skew has to be given before its node is made."""
        for skew in self._skews:
            self._check_names(skew)

    def _check_names(self, fault: Fault) -> None:
        if unknown := [node for node in fault.nodes if not self.nodes.ranks_named(node)]:
            known = ", ".join(self.nodes) or "none yet: spawn them first"
            raise ValueError(f"{fault} names {unknown[0]!r}; the nodes are {known}")

    def _spelled_out(self, fault: Fault) -> Fault:
        """A node's name stands for all its ranks."""
        ranks = tuple(rank for node in fault.nodes for rank in self.nodes.ranks_named(node) or [node])
        return replace(fault, nodes=ranks)

    def _begin(self, token: object) -> None:
        fault = self._pending.pop(token, None)
        if fault is None:
            return
        self._check_names(fault)
        fault = self._spelled_out(fault)
        if isinstance(fault, Cancel):
            self._cancel(fault)
            return
        if isinstance(fault, DamageDisk):
            for tiers in [tiers for name in fault.nodes for tiers in driver_of(self.nodes[name]).tiers]:
                tiers.damage(fault.share, self._random)
            return
        self._active[token] = (fault, self._apply(fault))
        if fault.for_s < math.inf:
            scheduler = self._env.scheduler
            scheduler.at(scheduler.now + fault.for_s, None, self._end, token)

    def _end(self, token: object) -> None:
        if active := self._active.pop(token, None):
            active[1]()
            self._env.data_plane.retry_stalled()

    def _apply(self, fault: Fault) -> Undo:
        match fault:
            case Crash() | Shutdown():
                return self._take_down(fault)
            case Pause() | HoldGil():
                return self._pause(fault)
            case Hang():
                return self._hang(fault)
            case Partition():
                return _listed(self._env.control_plane.cuts, _cut(fault))
            case SlowWrites():
                return _listed(self._env.data_plane.slowed, (fault.nodes, fault.by_s))
            case FailWrites():
                return _listed(self._env.data_plane.failing, (fault.nodes, fault.land_after_s))
            case FailLog():
                return self._fail_log(fault)
            case Skew() | Cancel() | DamageDisk():
                raise AssertionError(f"{fault} has no duration")

    def _take_down(self, fault: Crash | Shutdown) -> Undo:
        self._down.update(fault.nodes)
        for name in fault.nodes:
            if isinstance(fault, Crash):
                self.nodes.kill(name, keep_log_tail=not fault.lose_log_tail)
                if not fault.lose_log_tail:  # a machine that loses power closes no connection
                    self._env.control_plane.hang_up(name, self.nodes[name].peer)
            else:
                self.nodes.shut_down(name)
        self._env.data_plane.retry_stalled()

        def restart() -> None:
            self._down.subtract(fault.nodes)
            for name in dict.fromkeys(fault.nodes):
                if not self._down[name]:
                    self.nodes.kill(name, keep_log_tail=True)  # if it is still closing
                    driver_of(self.nodes.boot(name)).running = not self._paused[name]

        return restart

    def _pause(self, fault: Pause | HoldGil) -> Undo:
        stopped = fault.nodes if isinstance(fault, Pause) else ()
        self._env.stopped.update(stopped)
        self._paused.update(fault.nodes)
        for name in fault.nodes:
            driver_of(self.nodes[name]).running = False
            driver_of(self.nodes[name]).note_motion(self._env.scheduler.now)

        def resume() -> None:
            self._env.stopped.subtract(stopped)
            self._paused.subtract(fault.nodes)
            for name in fault.nodes:
                if not self._paused[name]:
                    self._env.scheduler.resume(driver_of(self.nodes[name]))
                    driver_of(self.nodes[name]).note_motion(self._env.scheduler.now)

        return resume

    def _hang(self, fault: Hang) -> Undo:
        processes = [driver_of(self.nodes[name]) for name in fault.nodes]
        for process in processes:
            process.hangs += 1
            process.note_motion(self._env.scheduler.now)

        def go_on() -> None:
            for process in processes:
                process.hangs -= 1
                process.note_motion(self._env.scheduler.now)
                self._env.scheduler.offer_backlog(process)

        return go_on

    def _fail_log(self, fault: FailLog) -> Undo:
        def change(by: int) -> None:
            for name in fault.nodes:
                self._env.disks.of(name).failures += by

        change(1)
        for name in fault.nodes:  # a live node would find out within its short flush interval
            node = self.nodes[name]
            self._env.scheduler.at(
                self._env.scheduler.now, driver_of(node), lambda host: host.is_running() and host.flush(), host_of(node)
            )
        return lambda: change(-1)

    def _cancel(self, fault: Cancel) -> None:
        for name in fault.nodes:
            node = self.nodes[name]
            if not driver_of(node).running or host_of(node).is_closing or not host_of(node).is_active:
                continue
            for machine in (REQUEST.name, ROUTER_REQUEST.name):
                for key in list(host_of(node).engine.stores[machine].open):
                    if self._random.random() < fault.share:
                        host_of(node).submit(machine, key, Fail(Failure("cancelled", "the client left")))
            for room in list(host_of(node).service(RoomService).table.followed.values()):
                if room.status not in SETTLED and self._random.random() < fault.share:
                    room.abort("the client left")


def _listed(items: list[T], item: T) -> Undo:
    items.append(item)
    return lambda: items.remove(item)


def _cut(fault: Partition) -> Callable[[str, str], bool]:
    def is_cut(source: str, target: str) -> bool:
        leaving, entering = source in fault.nodes, target in fault.nodes
        return leaving != entering and fault.direction in ("both", "out" if leaving else "in")

    return is_cut
