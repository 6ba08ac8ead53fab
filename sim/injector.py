"""Begins and ends faults."""

# pyright: reportPrivateUsage=false

import math
import random
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from ..events.event import Failure
from ..fsm.room.status import SETTLED
from ..fsm.serving.request import REQUEST
from ..fsm.serving.router_request import ROUTER_REQUEST
from ..fsm.table import Fail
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

if TYPE_CHECKING:
    from .world import World

Undo = Callable[[], None]
T = TypeVar("T")


class Injector:
    def __init__(self, world: "World", seed: int, plan: FaultPlan) -> None:
        self._world = world
        self._random = random.Random(f"{seed}/faults")
        self._skews: list[Skew] = []
        self._pending: dict[object, Fault] = {}
        self._active: dict[object, tuple[Fault, Undo]] = {}
        self._down: Counter[str] = Counter()
        self._paused: Counter[str] = Counter()
        """By node, the faults under which its Python code stands still."""
        self._stopped: Counter[str] = Counter()
        """By node, those of them under which its whole process does."""
        network = world._network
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
            self._world._scheduler.at(fault.at_s, None, self._begin, token)

    def begin_now(self, fault: Fault) -> None:
        token = object()
        self._pending[token] = fault
        self._begin(token)

    def has_more_to_do(self) -> bool:
        return bool(self._pending) or any(fault.for_s < math.inf for fault, _ in self._active.values())

    def is_stopped(self, node: str) -> bool:
        return self._stopped[node] > 0

    def skew_of(self, node: str) -> float:
        now = self._world._scheduler.now
        return sum(
            s.by_s for s in self._skews if node in self._spelled_out(s).nodes and s.at_s <= now < s.at_s + s.for_s
        )

    def heal(self) -> None:
        network = self._world._network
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
        if unknown := [node for node in fault.nodes if not self._world._ranks_named(node)]:
            known = ", ".join(self._world._nodes) or "none yet: spawn them first"
            raise ValueError(f"{fault} names {unknown[0]!r}; the nodes are {known}")

    def _spelled_out(self, fault: Fault) -> Fault:
        """A node's name stands for all its ranks."""
        ranks = tuple(rank for node in fault.nodes for rank in self._world._ranks_named(node) or [node])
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
            for tiers in [tiers for name in fault.nodes for tiers in self._world._nodes[name].driver.tiers]:
                tiers.damage(fault.share, self._random)
            return
        self._active[token] = (fault, self._apply(fault))
        if fault.for_s < math.inf:
            scheduler = self._world._scheduler
            scheduler.at(scheduler.now + fault.for_s, None, self._end, token)

    def _end(self, token: object) -> None:
        if active := self._active.pop(token, None):
            active[1]()
            self._world._wire.retry_stalled()

    def _apply(self, fault: Fault) -> Undo:
        match fault:
            case Crash() | Shutdown():
                return self._take_down(fault)
            case Pause() | HoldGil():
                return self._pause(fault)
            case Hang():
                return self._hang(fault)
            case Partition():
                return _listed(self._world._network.cuts, _cut(fault))
            case SlowWrites():
                return _listed(self._world._wire.slowed, (fault.nodes, fault.by_s))
            case FailWrites():
                return _listed(self._world._wire.failing, (fault.nodes, fault.land_after_s))
            case FailLog():
                return self._fail_log(fault)
            case Skew() | Cancel() | DamageDisk():
                raise AssertionError(f"{fault} has no duration")

    def _take_down(self, fault: Crash | Shutdown) -> Undo:
        world = self._world
        self._down.update(fault.nodes)
        for name in fault.nodes:
            if isinstance(fault, Crash):
                world._kill(name, keep_log_tail=not fault.lose_log_tail)
                if not fault.lose_log_tail:  # a machine that loses power closes no connection
                    world._network.hang_up(name, world._nodes[name].peer)
            else:
                world._shut_node_down(name)
        world._wire.retry_stalled()

        def restart() -> None:
            self._down.subtract(fault.nodes)
            for name in dict.fromkeys(fault.nodes):
                if not self._down[name]:
                    world._kill(name, keep_log_tail=True)  # if it is still closing
                    world._boot(name).driver.running = not self._paused[name]

        return restart

    def _pause(self, fault: Pause | HoldGil) -> Undo:
        world, stopped = self._world, fault.nodes if isinstance(fault, Pause) else ()
        self._stopped.update(stopped)
        self._paused.update(fault.nodes)
        for name in fault.nodes:
            world._nodes[name].driver.running = False
            world._nodes[name].driver.note_motion(world.now())

        def resume() -> None:
            self._stopped.subtract(stopped)
            self._paused.subtract(fault.nodes)
            for name in fault.nodes:
                if not self._paused[name]:
                    world._scheduler.resume(world._nodes[name].driver)
                    world._nodes[name].driver.note_motion(world.now())

        return resume

    def _hang(self, fault: Hang) -> Undo:
        processes = [self._world._nodes[name].driver for name in fault.nodes]
        for process in processes:
            process.hangs += 1
            process.note_motion(self._world.now())

        def go_on() -> None:
            for process in processes:
                process.hangs -= 1
                process.note_motion(self._world.now())
                self._world._scheduler.offer_backlog(process)

        return go_on

    def _fail_log(self, fault: FailLog) -> Undo:
        def change(by: int) -> None:
            for name in fault.nodes:
                self._world._disks.of(name).failures += by

        change(1)
        for name in fault.nodes:  # a live node would find out within its short flush interval
            node = self._world._nodes[name]
            self._world._scheduler.at(
                self._world._scheduler.now, node.driver, lambda host: host.is_running() and host.flush(), node._host
            )
        return lambda: change(-1)

    def _cancel(self, fault: Cancel) -> None:
        for name in fault.nodes:
            node = self._world._nodes[name]
            if not node.driver.running or node._host.closing or node._host.is_inert:
                continue
            for machine in (REQUEST.name, ROUTER_REQUEST.name):
                for key in list(node._host.engine.stores[machine].open):
                    if self._random.random() < fault.share:
                        node._host.submit(machine, key, Fail(Failure("cancelled", "the client left")))
            for room in list(node._desk.unclosed.values()):
                if room._status not in SETTLED and self._random.random() < fault.share:
                    room.abort("the client left")


def _listed(items: list[T], item: T) -> Undo:
    items.append(item)
    return lambda: items.remove(item)


def _cut(fault: Partition) -> Callable[[str, str], bool]:
    def is_cut(source: str, target: str) -> bool:
        leaving, entering = source in fault.nodes, target in fault.nodes
        return leaving != entering and fault.direction in ("both", "out" if leaving else "in")

    return is_cut
