"""The base classes of the runs. Each kind of case has a run of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import ClassVar, Generic, TypeVar, cast

from ...runtime import Node
from ...runtime.handles import impl_of
from ..nodes import start_loop
from ..world import World
from .cases import LEADER, Case
from .leader_cases import BarrierSetup, GroupSetup, TierSetup

PROMPT_S = 100
"""How long anything may take once all faults have healed. A longer wait is a hang that a long deadline would hide."""
START_S = 10.0
"""The timeout for starting a group or a cache."""
STARTS = 2
"""How often each incarnation tries to start, so that it may meet the successor of a peer that has died."""

Setup = TypeVar("Setup", BarrierSetup, GroupSetup, TierSetup)
Item = TypeVar("Item")


class CaseRun(ABC):
    """One case in a world. Making a run spawns its nodes, and the caller then lets the faults happen."""

    def __init__(self, world: World, case: Case) -> None:
        self._world, self._simulation, self._case = world, impl_of(world), case
        self._spawn = partial(world.spawn, timeouts=case.timeouts, durable=case.durable)

    @abstractmethod
    def check(self) -> None:
        """Report what does not end or does not work again, now that all faults have healed."""

    def _await(self, done: Callable[[], object]) -> bool:
        """Let up to `PROMPT_S` pass until `done()` is true, and return whether it is."""
        return self._simulation.run_with_deadline(done, self._world.now() + PROMPT_S)


class LeaderFollowerRun(CaseRun, Generic[Setup, Item]):
    """A run of a barrier, a group or a cache: a leader and its followers, with loops that must all end."""

    _kind: ClassVar[str]
    """The kind of the run's violations, unless a report names another."""

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._setup: Setup = cast(Setup, case.setup)
        self._workload = cast(Sequence[Item], case.workload)
        self._spawn(LEADER, self._lead)
        for name in self._setup.nodes:
            self._spawn(name, self._follow)

    @abstractmethod
    def _lead(self, node: Node) -> None:
        """Run the loop of the leader."""

    @abstractmethod
    def _follow(self, node: Node) -> None:
        """Run the loop of one follower."""

    def _run_extra_loops(
        self, leader: Callable[[Node], object], follower: Callable[[Node], object] | None = None
    ) -> None:
        """Start one more loop on the leader, and perhaps one on each follower. Wait for the leader's to end."""
        start_loop(self._world.node(LEADER), leader)
        if follower is not None:
            for name in self._setup.nodes:
                start_loop(self._world.node(name), follower)
        self._await_loops([LEADER])

    def _await_loops(self, names: Collection[str] | None = None) -> bool:
        """Wait for the loops on these nodes, or on all. Report those that go on, and return whether all have ended."""

        def running() -> list[str]:
            processes = self._simulation.scheduler.loops.values()
            return [process.name for process in processes if not names or process.name in names]

        self._await(lambda: not running())
        for name in dict.fromkeys(running()):
            self._report(name, "", f"a loop has not ended {PROMPT_S} s after all was healed")
        return not running()

    def _is_fault_free(self, *names: str) -> bool:
        """Return whether these nodes have no faults, and no message is lost or delayed."""
        plan = self._case.plan
        return not (plan.drop or plan.delay or any(name in fault.nodes for fault in plan.faults for name in names))

    def _report(self, name: str, key: str, message: str, kind: str | None = None) -> None:
        self._simulation.checker.report(kind or self._kind, name, key, message)
