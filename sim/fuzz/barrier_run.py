"""Runs a barrier's leader and members. Each side sends the index of its own record, so data shows where it came from."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ...runtime import BarrierError, BarrierLeader, BarrierMember, Node
from ...runtime.handles import impl_of
from ..world import World
from .barriers import GENERATION, BarrierSetup, Conduct, Opening, Visit
from .cases import LEADER, Case
from .led_run import LedRun

_NAME = "start"
_HEARD_WITHIN_S = 1.0
"""How long an arrival may take to reach the leader when there are no faults."""


@dataclass
class _Attendance:
    """What one member did at one opening."""

    visit: Visit
    arrived_at: float = math.inf
    ended_at: float = math.inf
    """When the member passed, failed or was killed."""
    gave_up: bool = False


@dataclass
class _Meeting:
    """What happened at one opening of the barrier."""

    key: str
    generation: int
    opened_at: float
    counted: dict[str, int] | None = None
    """What the leader's `wait` returned."""
    passed: dict[str, int] = field(default_factory=dict[str, int])
    """By member, the index of the record with which it passed."""
    failed: bool = False


class BarrierRun(LedRun[BarrierSetup, Visit]):
    """A run of a barrier. It checks that members pass only when all have arrived, and that the right ones are missed."""

    _kind = "barrier"

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._attendances: list[_Attendance] = []
        self._meetings: list[_Meeting] = []

    def check(self) -> None:
        if not self._await_loops():
            return
        self._simulation.drain()
        # A member that gave up before it found its leader still reports that to the next opening of its generation.
        generation = GENERATION + any(attendance.gave_up for attendance in self._attendances)
        self._play(
            lambda node: self._open(node, Opening(0, 0, 0), generation),
            lambda node: self._attend(node, Visit(node.name, node.name, 0, 0, 0, generation=generation), "arrives"),
        )
        if self._await_loops() and len(self._meetings[-1].passed) < len(self._setup.nodes):
            self._report(LEADER, self._meetings[-1].key, "a new opening failed after all was healed")
        for meeting in self._meetings:
            self._check_passes(meeting)

    def _lead(self, node: Node) -> None:
        for opening in self._setup.openings:
            node.sleep(opening.after_s)
            self._open(node, opening, GENERATION)

    def _open(self, node: Node, opening: Opening, generation: int) -> None:
        setup, index = self._setup, len(self._meetings)
        with BarrierLeader(node, _NAME, setup.nodes, generation=generation, timeout=setup.timeout_s) as leader:
            self._meetings.append(meeting := _Meeting(impl_of(leader).key, generation, self._world.now()))
            try:
                if opening.releases_after_s is None:
                    leader.release(index)
                with suppress(TimeoutError):
                    leader.wait(opening.gives_up_after_s)
                if not leader.ready():
                    leader.fail("it has waited enough")
                meeting.counted = leader.wait()
                self._check_arrivals(meeting, meeting.counted)
                if opening.releases_after_s is not None:
                    leader.progress()
                    node.sleep(opening.releases_after_s)
                    leader.release(index)
            except BarrierError as error:
                meeting.failed = True
                self._check_missing(LEADER, meeting.key, generation, error.missing)
                self._check_accused(meeting, error.missing if meeting.counted is None else ())
            node.sleep(opening.lingers_s)

    def _follow(self, node: Node) -> None:
        for visit in self._workload:
            if visit.node == node.name:
                self._fork(node, partial(self._visit, visit))

    def _visit(self, visit: Visit, node: Node) -> None:
        node.sleep(visit.at_s)
        for number, _ in enumerate(self._setup.openings):
            self._attend(node, visit, "arrives" if number else visit.first_conduct)

    def _attend(self, node: Node, visit: Visit, conduct: Conduct) -> None:
        timeout_s, index = self._setup.timeout_s, len(self._attendances)
        member = BarrierMember(
            node, _NAME, leader=self._world.address(LEADER), member=visit.member, generation=visit.generation,
            timeout=timeout_s,
        )  # fmt: skip
        self._attendances.append(attendance := _Attendance(visit))
        try:
            for _ in range(visit.steps):
                node.sleep(visit.step_s)
                member.progress()
            if conduct in ("arrives", "arrives and fails"):
                member.arrive(index)
                attendance.arrived_at = self._world.now()
            if conduct in ("fails", "arrives and fails"):
                node.sleep(visit.step_s)
                attendance.gave_up = True
                member.fail("it cannot go on")
            meeting = self._meetings[int(member.wait())]
            if meeting.passed.setdefault(visit.member, index) != index:
                self._report(node.name, meeting.key, f"{visit.member} passed twice")
        except BarrierError as error:
            if error.missing:  # Only a failure that comes from the leader lists missing members.
                self._check_missing(node.name, impl_of(member).key, visit.generation, error.missing)
        finally:
            attendance.ended_at = self._world.now()

    def _attendances_of(self, member: str, generation: int) -> list[_Attendance]:
        return [a for a in self._attendances if (a.visit.member, a.visit.generation) == (member, generation)]

    def _check_arrivals(self, meeting: _Meeting, counted: dict[str, int]) -> None:
        """Check that each arrival that counted is the right member's, and that none was gone before all had arrived."""
        arrivals = {member: self._attendances[index] for member, index in counted.items()}
        all_arrived_at = max(meeting.opened_at, *(attendance.arrived_at for attendance in arrivals.values()))
        for member, attendance in arrivals.items():
            if (attendance.visit.member, attendance.visit.generation) != (member, meeting.generation):
                self._report(LEADER, meeting.key, f"{member}'s data came from {attendance.visit}")
            if attendance.ended_at < all_arrived_at:
                self._report(LEADER, meeting.key, f"{member} counted, but was gone before all were in")

    def _check_passes(self, meeting: _Meeting) -> None:
        """Check that members passed only a barrier that did not fail, and only after every member had arrived."""
        if not meeting.passed:
            return
        if meeting.failed:
            self._report(LEADER, meeting.key, f"it failed, but {', '.join(meeting.passed)} passed")
        # A leader that released early may have died before it saw who had come.
        self._check_arrivals(meeting, meeting.passed)
        if meeting.counted is not None and not meeting.passed.items() <= meeting.counted.items():
            self._report(LEADER, meeting.key, f"it counted {meeting.counted}, but {meeting.passed} passed")
        first_pass_at = min(self._attendances[index].ended_at for index in meeting.passed.values())
        for member in self._setup.nodes:
            attendances = self._attendances_of(member, meeting.generation)
            if not any(a.arrived_at <= first_pass_at and a.ended_at >= meeting.opened_at for a in attendances):
                self._report(LEADER, meeting.key, f"some passed, but {member} had not arrived")

    def _check_missing(self, name: str, key: str, generation: int, missing: tuple[str, ...]) -> None:
        """Check that every member that never arrived is listed as missing."""
        for member in self._setup.nodes:
            if member not in missing and all(
                a.arrived_at == math.inf for a in self._attendances_of(member, generation)
            ):
                self._report(name, key, f"{member} never arrived, but the missing are {missing}")

    def _check_accused(self, meeting: _Meeting, missing: tuple[str, ...]) -> None:
        """Check that no waiting member is listed as missing. A member with faults or a duplicate may be."""
        for member in missing:
            records = self._attendances_of(member, meeting.generation)
            if (
                len(records) == 1
                and records[0].ended_at == math.inf
                and self._is_spared(LEADER, records[0].visit.node)
                and max(records[0].arrived_at, meeting.opened_at) + _HEARD_WITHIN_S < self._world.now()
            ):
                self._report(LEADER, meeting.key, f"{member} is waiting, but is said to be missing")
