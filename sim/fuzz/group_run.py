"""Runs a worker group's leader and ranks. Each rank notes what it runs, and its answer names the call and the rank."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ...events.log.store import LogError
from ...runtime import BarrierError, Node, WorkerError, WorkerGroup, serve_commands
from ...runtime.groups.rank import Commands
from ..driver import driver_of
from ..faults import Hang, HoldGil, Pause
from ..nodes import start_loop
from ..world import World
from .cases import LEADER, Case
from .leader_cases import Call, GroupSetup
from .runs import START_S, STARTS, LeaderFollowerRun

_PROBE = -1
"""The id of the call that checks a group once all faults have healed."""
_PROBE_S = 60
_ROUNDING_S = 1e-3


@dataclass
class _History:
    """What the ranks of one group have run. `begun` and `ended` hold the ids of the calls, for each rank."""

    number: int
    begun: list[list[int]]
    ended: list[list[int]]
    refused: set[int]
    """The calls whose callers were told that no rank runs them."""

    def label(self, id: int) -> str:
        return f"call-{self.number}-{id}"


class GroupRun(LeaderFollowerRun[GroupSetup, Call]):
    """A run of a worker group. It checks that all ranks run the same calls, once each and in the same order."""

    _kind = "rank_split"

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._probe = Call(_PROBE, 0, _PROBE_S, (0,) * len(self._setup.nodes))
        self._calls = {call.id: call for call in (*self._workload, self._probe)}
        self._histories: list[_History] = []
        self._open_groups: dict[Node, tuple[WorkerGroup, _History]] = {}

    def check(self) -> None:
        if self._await_loops([LEADER]):
            self._run_extra_loops(
                partial(self._probe_and_close, may_be_lost=not self._is_fault_free(LEADER, *self._setup.nodes))
            )
        if self._await_loops():
            self._simulation.drain()
            self._run_extra_loops(self._probe_a_new_group, self._serve)
            self._await_loops()
        for history in self._histories:
            for id in history.refused.intersection(id for begun in history.begun for id in begun):
                self._report(LEADER, history.label(id), f"call {id} ran, but its caller was told that it would not")

    def _lead(self, node: Node) -> None:
        if not any(self._adopt(node) for _ in range(STARTS)):
            return
        for call in self._workload:
            start_loop(node, partial(self._call, call, *self._open_groups[node]))
        if self._setup.closes_at_s is not None:
            node.sleep(self._setup.closes_at_s)
            self._open_groups.pop(node)[0].close()

    def _adopt(self, node: Node) -> bool:
        """Try to start a group on the leader, and return whether it started."""
        ranks = self._setup.nodes
        history = _History(len(self._histories), [[] for _ in ranks], [[] for _ in ranks], set())
        self._histories.append(history)
        with suppress(WorkerError):
            group = WorkerGroup.adopt(
                node,
                world_size=len(ranks),
                arguments={"number": history.number},
                timeout=START_S,
                grace=self._setup.grace_s,
            )
            self._open_groups[node] = group, history
        return node in self._open_groups

    def _call(self, call: Call, group: WorkerGroup, history: _History, node: Node) -> WorkerError | None:
        """Make one call, check its results and that it kept its deadline, and return its error if any."""
        node.sleep(call.at_s)
        label, due_at = history.label(call.id), self._postponed(self._world.now() + call.timeout_s)
        try:
            results = group.call("work", {"id": call.id}, timeout=call.timeout_s, request=label)
        except LogError:
            history.refused.add(call.id)
        except WorkerError as error:
            if error.failure.code == "not_started":
                history.refused.add(call.id)
            for rank, failure in error.failures.items():
                if failure.code == "raised" and _answer(label, rank) not in failure.message:
                    self._report(LEADER, label, f"rank {rank}'s exception is another's: {failure.message}")
            return error
        else:
            if call.raising_ranks or results != [_answer(label, rank) for rank in range(group.world_size)]:
                self._report(LEADER, label, f"{call} returned {results}")
        finally:
            if (late_s := min(self._world.now(), driver_of(node).died_at) - due_at) > _ROUNDING_S:
                self._report(LEADER, label, f"{call} went on for {late_s:.3f} s after its deadline")
        return None

    def _postponed(self, time: float) -> float:
        """Return when the leader must have acted on a deadline at `time`, given the faults that stop the leader."""
        for fault in sorted(self._case.plan.faults, key=lambda fault: fault.at_s):
            if isinstance(fault, Pause | HoldGil | Hang) and LEADER in fault.nodes and fault.at_s <= time + _ROUNDING_S:
                time += fault.for_s if fault.at_s + fault.for_s >= self._world.now() else 0
        return time

    def _probe_and_close(self, node: Node, may_be_lost: bool) -> None:
        """Check that the leader's group still works, unless it may have lost a rank, and close it."""
        if node not in self._open_groups:
            return
        group, history = self._open_groups.pop(node)
        with group:
            error = self._call(self._probe, group, history, node)
        if error is None and _PROBE in history.refused:
            self._report(LEADER, history.label(_PROBE), "after all was healed, the log refused a call")
        if error is None and any(ended != history.begun[0] for ended in history.ended):
            self._report(LEADER, history.label(_PROBE), f"the group has survived, but its ranks ran {history.ended}")
        if error is not None and not (may_be_lost and error.failure.code == "rank_lost"):
            self._report(LEADER, history.label(_PROBE), f"after all was healed, {error}")

    def _probe_a_new_group(self, node: Node) -> None:
        if not self._adopt(node):
            self._report(LEADER, "", "a new group did not start after all was healed")
        self._probe_and_close(node, may_be_lost=False)

    def _follow(self, node: Node) -> None:
        for _ in range(STARTS):
            self._serve(node)

    def _serve(self, node: Node) -> None:
        def create(rank: int, _: int, number: int) -> Commands:
            return {"work": partial(self._work, node, self._histories[number], rank)}

        ranks = self._setup.nodes
        with suppress(BarrierError, WorkerError):
            serve_commands(
                create, leader=self._world.address(LEADER), node=node, rank=ranks.index(node.name),
                world_size=len(ranks), timeout=START_S,
            )  # fmt: skip

    def _work(self, node: Node, history: _History, rank: int, id: int) -> str:
        call, label, ours = self._calls[id], history.label(id), history.begun[rank]
        if id in ours:
            self._report(node.name, label, f"it runs call {id} again")
        if any(ended[: len(ours)] != ours for ended in history.ended):
            self._report(node.name, label, f"it begins call {id} after {ours}, but the ranks have run {history.ended}")
        if any(begun[len(ours) :] not in ([], [id]) for begun in history.begun):
            self._report(node.name, label, f"it begins call {id}, but the ranks have begun {history.begun}")
        ours.append(id)
        node.sleep(call.takes_s[rank])
        history.ended[rank].append(id)
        if rank in call.raising_ranks:
            raise ValueError(_answer(label, rank))
        return _answer(label, rank)


def _answer(label: str, rank: int) -> str:
    return f"{label} on rank {rank}"
