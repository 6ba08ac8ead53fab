"""What the runs of barriers, groups and caches share: a leader, its followers, and loops on them that all must end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, cast

from ...runtime import Node
from ...runtime.handles import impl_of
from ..driver import driver_of
from ..nodes import run_loop
from ..world import World
from .barriers import BarrierSetup
from .cases import LEADER, Case
from .groups import GroupSetup
from .patience import PROMPT_S, run_patiently
from .tiers import TierSetup

START_S = 10.0
STARTS = 2
"""How often each incarnation tries, so that it may meet the successor of a peer that has died."""

Setup = TypeVar("Setup", BarrierSetup, GroupSetup, TierSetup)
Item = TypeVar("Item")


class LedRun(ABC, Generic[Setup, Item]):
    _kind: ClassVar[str]
    """Of its violations, unless they name another."""

    def __init__(self, world: World, case: Case, setup: Setup) -> None:
        self._world = world
        self._plan = case.plan
        self._setup: Setup = setup
        self._workload = cast(Sequence[Item], case.workload)
        self._leader_address = world.address(LEADER)
        options: dict[str, Any] = {"timeouts": case.timeouts, "durable": case.durable}
        world.spawn(LEADER, self._lead, **options)
        for name in setup.nodes:
            world.spawn(name, self._follow, **options)

    @abstractmethod
    def check(self) -> None:
        """Once all faults have healed."""

    @abstractmethod
    def _lead(self, node: Node) -> None: ...

    @abstractmethod
    def _follow(self, node: Node) -> None: ...

    def _fork(self, node: Node, loop: Callable[[Node], object]) -> None:
        driver_of(node).run_effect_handler(partial(run_loop, node, loop))

    def _play(self, leader: Callable[[Node], object], follower: Callable[[Node], object] | None = None) -> None:
        """Runs one more loop on the leader to its end, and perhaps one on each follower."""
        self._fork(self._world.node(LEADER), leader)
        if follower is not None:
            for name in self._setup.nodes:
                self._fork(self._world.node(name), follower)
        self._await_loops([LEADER])

    def _await_loops(self, names: Collection[str] | None = None) -> bool:
        """By default on every node. Whether they ended."""

        def running() -> list[str]:
            return [
                owner.name
                for owner in impl_of(self._world).scheduler.loops.values()
                if not names or owner.name in names
            ]

        run_patiently(self._world, lambda: not running())
        for name in dict.fromkeys(running()):
            self._report(name, "", f"a loop has not ended {PROMPT_S} s after all was healed")
        return not running()

    def _is_spared(self, *names: str) -> bool:
        """Whether those nodes have no faults, and their messages come at once."""
        plan = self._plan
        return not (plan.drop or plan.delay or any(name in fault.nodes for fault in plan.faults for name in names))

    def _report(self, name: str, key: str, message: str, kind: str | None = None) -> None:
        impl_of(self._world).checker.report(kind or self._kind, name, key, message)
