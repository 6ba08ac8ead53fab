"""Runs a barrier's leader and members. Each side sends the index of its own record, so data shows its origin."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ...runtime import BarrierError, BarrierLeader, BarrierMember, Node
from ...runtime.handles import impl_of
from ..driver import driver_of
from ..nodes import start_loop
from ..scheduler import Process
from ..world import World
from .cases import LEADER, Case
from .leader_cases import GENERATION, BarrierSetup, Behaviour, MemberSpec, Opening
from .runs import LeaderFollowerRun

_NAME = "start"
_HEARD_WITHIN_S = 1.0
"""How long an arrival may take to reach the leader when there are no faults."""


@dataclass
class _MemberRecord:
    """What one member did at one opening."""

    spec: MemberSpec
    process: Process
    arrived_at: float = math.inf
    returned_at: float = math.inf
    gave_up: bool = False

    @property
    def ended_at(self) -> float:
        """When the member passed, failed or was killed."""
        return min(self.returned_at, self.process.died_at)


@dataclass
class _OpeningRecord:
    """What happened at one opening of the barrier."""

    key: str
    generation: int
    opened_at: float
    counted: dict[str, int] | None = None
    """What the leader's `wait` returned."""
    passed: dict[str, int] = field(default_factory=dict[str, int])
    """By member, the index of the record with which it passed."""
    failed: bool = False


class BarrierRun(LeaderFollowerRun[BarrierSetup, MemberSpec]):
    """A run of a barrier. It checks that members pass only when all have arrived, and who is listed as missing."""

    _kind = "barrier"

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._members: list[_MemberRecord] = []
        self._openings: list[_OpeningRecord] = []

    def check(self) -> None:
        if not self._await_loops():
            return
        self._simulation.drain()
        # A member that gave up before it found its leader still reports that to the next opening of its generation.
        generation = GENERATION + any(record.gave_up for record in self._members)
        self._run_extra_loops(
            lambda node: self._open(node, Opening(0, 0, 0), generation),
            lambda node: self._join(node, MemberSpec(node.name, node.name, 0, 0, 0, generation=generation), "arrives"),
        )
        if self._await_loops() and len(self._openings[-1].passed) < len(self._setup.nodes):
            self._report(LEADER, self._openings[-1].key, "a new opening failed after all was healed")
        for opened in self._openings:
            self._check_passes(opened)

    def _lead(self, node: Node) -> None:
        for opening in self._setup.openings:
            node.sleep(opening.after_s)
            self._open(node, opening, GENERATION)

    def _open(self, node: Node, opening: Opening, generation: int) -> None:
        setup, index = self._setup, len(self._openings)
        with BarrierLeader(node, _NAME, setup.nodes, generation=generation, timeout=setup.timeout_s) as leader:
            self._openings.append(opened := _OpeningRecord(impl_of(leader).key, generation, self._world.now()))
            try:
                if opening.releases_after_s is None:
                    leader.release(index)
                with suppress(TimeoutError):
                    leader.wait(opening.gives_up_after_s)
                if not leader.ready():
                    leader.fail("it has waited enough")
                opened.counted = leader.wait()
                self._check_arrivals(opened, opened.counted)
                if opening.releases_after_s is not None:
                    leader.progress()
                    node.sleep(opening.releases_after_s)
                    leader.release(index)
            except BarrierError as error:
                opened.failed = True
                self._check_missing(LEADER, opened.key, generation, error.missing)
                self._check_wrongly_missing(opened, error.missing if opened.counted is None else ())
            node.sleep(opening.lingers_s)

    def _follow(self, node: Node) -> None:
        for spec in self._workload:
            if spec.node == node.name:
                start_loop(node, partial(self._run_member, spec))

    def _run_member(self, spec: MemberSpec, node: Node) -> None:
        node.sleep(spec.at_s)
        for number, _ in enumerate(self._setup.openings):
            self._join(node, spec, "arrives" if number else spec.first_behaviour)

    def _join(self, node: Node, spec: MemberSpec, behaviour: Behaviour) -> None:
        timeout_s, index = self._setup.timeout_s, len(self._members)
        member = BarrierMember(
            node, _NAME, leader=self._world.address(LEADER), member=spec.member, generation=spec.generation,
            timeout=timeout_s,
        )  # fmt: skip
        self._members.append(record := _MemberRecord(spec, driver_of(node)))
        try:
            for _ in range(spec.steps):
                node.sleep(spec.step_s)
                member.progress()
            if behaviour in ("arrives", "arrives and fails"):
                member.arrive(index)
                record.arrived_at = self._world.now()
            if behaviour in ("fails", "arrives and fails"):
                node.sleep(spec.step_s)
                record.gave_up = True
                member.fail("it cannot go on")
            opened = self._openings[int(member.wait())]
            if opened.passed.setdefault(spec.member, index) != index:
                self._report(node.name, opened.key, f"{spec.member} passed twice")
        except BarrierError as error:
            if error.missing:  # Only a failure that comes from the leader lists missing members.
                self._check_missing(node.name, impl_of(member).key, spec.generation, error.missing)
        finally:
            record.returned_at = self._world.now()

    def _records_of(self, member: str, generation: int) -> list[_MemberRecord]:
        return [a for a in self._members if (a.spec.member, a.spec.generation) == (member, generation)]

    def _check_arrivals(self, opened: _OpeningRecord, counted: dict[str, int]) -> None:
        """Check that each arrival that counted is the right member's, and that none was gone before all had arrived."""
        arrivals = {member: self._members[index] for member, index in counted.items()}
        all_arrived_at = max(opened.opened_at, *(record.arrived_at for record in arrivals.values()))
        for member, record in arrivals.items():
            if (record.spec.member, record.spec.generation) != (member, opened.generation):
                self._report(LEADER, opened.key, f"{member}'s data came from {record.spec}")
            if record.ended_at < all_arrived_at:
                self._report(LEADER, opened.key, f"{member} counted, but was gone before all were in")

    def _check_passes(self, opened: _OpeningRecord) -> None:
        """Check that members passed only a barrier that did not fail, and only after every member had arrived."""
        if not opened.passed:
            return
        if opened.failed:
            self._report(LEADER, opened.key, f"it failed, but {', '.join(opened.passed)} passed")
        # A leader that released early may have died before it saw who had come.
        self._check_arrivals(opened, opened.passed)
        if opened.counted is not None and not opened.passed.items() <= opened.counted.items():
            self._report(LEADER, opened.key, f"it counted {opened.counted}, but {opened.passed} passed")
        first_pass_at = min(self._members[index].ended_at for index in opened.passed.values())
        for member in self._setup.nodes:
            records = self._records_of(member, opened.generation)
            if not any(a.arrived_at <= first_pass_at and a.ended_at >= opened.opened_at for a in records):
                self._report(LEADER, opened.key, f"some passed, but {member} had not arrived")

    def _check_missing(self, name: str, key: str, generation: int, missing: tuple[str, ...]) -> None:
        """Check that every member that never arrived is listed as missing."""
        for member in self._setup.nodes:
            if member not in missing and all(a.arrived_at == math.inf for a in self._records_of(member, generation)):
                self._report(name, key, f"{member} never arrived, but the missing are {missing}")

    def _check_wrongly_missing(self, opened: _OpeningRecord, missing: tuple[str, ...]) -> None:
        """Check that no waiting member is listed as missing. A member with faults or a duplicate may be."""
        for member in missing:
            records = self._records_of(member, opened.generation)
            if (
                len(records) == 1
                and records[0].ended_at == math.inf
                and self._is_fault_free(LEADER, records[0].spec.node)
                and max(records[0].arrived_at, opened.opened_at) + _HEARD_WITHIN_S < self._world.now()
            ):
                self._report(LEADER, opened.key, f"{member} is waiting, but is said to be missing")
