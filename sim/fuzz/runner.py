"""Runs one case. It checks safety while the faults last, liveness once they have healed, and then the logs."""

import gc
import traceback
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...fsm.compiler import BUILT_IN_EVENTS, moves
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.table import STAY, Expired
from ...runtime.handles import impl_of
from ...runtime.services import BUILT_IN
from ..audit.safety import Violation
from ..world import World
from .barrier_run import BarrierRun
from .cases import Case, case_of
from .cluster_run import ClusterRun
from .group_run import GroupRun
from .leader_cases import BarrierSetup, GroupSetup, TierSetup
from .log_checks import Edge, check_logs
from .runs import CaseRun
from .saga_cases import SagaSetup
from .saga_run import SagaRun
from .serving_run import ServingRun
from .tier_run import TierRun
from .transfer_loop import BLOCK_BYTES
from .transfer_run import TransferRun

_FAULTS_END_S = 25
_SNAPSHOT_BYTES = (300, 3000, 10**9)
_LIMIT_S = 50_000
_RUNS = {BarrierSetup: BarrierRun, GroupSetup: GroupRun, TierSetup: TierRun, SagaSetup: SagaRun}


@dataclass
class Outcome:
    """The result of a case: its violations, the story of the first, and the edges that its entities took."""

    case: Case
    violations: list[Violation] = field(default_factory=list[Violation])
    story: str = ""
    edges: set[Edge] = field(default_factory=set[Edge])


def all_edges() -> set[Edge]:
    """Return the edges that the built-in machines' tables declare, with those of their deadlines."""
    return {
        (machine.name, source, row.event.__name__, source if target == STAY else target)
        for machine in BUILT_IN
        for source, row, target in moves(machine.table)
        if row.event is Expired or row.event not in BUILT_IN_EVENTS
    }


def run_seed(seed: int) -> Outcome:
    """Run the case of a seed, and shrink it if it fails."""
    outcome = run_case(case_of(seed))
    return shrink(outcome) if outcome.violations else outcome


@contextmanager
def _without_garbage_collection() -> Generator[None]:
    """Put off collections. Nearly all of a world lives until its case ends, so they would search it in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def run_case(case: Case) -> Outcome:
    """Run a case. An exception in it becomes a violation of the kind `exception`."""
    outcome = Outcome(case)
    bytes_per_s = case.scenario.network.gigabytes_per_second * 1e9 if case.scenario else BLOCK_BYTES * 10
    world = World(
        seed=case.seed,
        faults=case.plan,
        fences=case.fences,
        latency_s=case.latency_s,
        bytes_per_s=bytes_per_s,
        host_bytes_per_s=4 * bytes_per_s,
        disk_bytes_per_s=bytes_per_s,
        limit_s=_LIMIT_S,
    )
    simulation = impl_of(world)
    simulation.scheduler.is_checked = True  # Each kind of case makes its own final checks.
    simulation.disks.snapshot_every_bytes = _SNAPSHOT_BYTES[case.seed % len(_SNAPSHOT_BYTES)]
    with _room_tombstones(case.room_tombstones):
        try:
            run = _kind_of_run(case)(world, case)
            _run_faults_then_heal(case, world)
            run.check()
            check_logs(simulation, outcome.edges)
        except Exception:
            simulation.checker.report("exception", "", "", traceback.format_exc(limit=-3))
        finally:
            simulation.shut_down()
    outcome.violations = world.violations
    if outcome.violations and outcome.violations[0].key:
        outcome.story = world.story(outcome.violations[0].key)
    return outcome


def shrink(outcome: Outcome) -> Outcome:
    """Drop faults and work, one at a time, for as long as the first violation keeps its kind."""
    for smaller in _smaller_cases(outcome.case):
        again = run_case(smaller)
        if again.violations and again.violations[0].kind == outcome.violations[0].kind:
            again.edges |= outcome.edges
            return shrink(again)
    return outcome


def _smaller_cases(case: Case) -> Iterator[Case]:
    plan, workload = case.plan, case.workload
    for share in ("drop", "duplicate", "delay"):
        if getattr(plan, share):
            yield replace(case, plan=replace(plan, **{share: 0.0}))
    for index in range(len(plan.faults)):
        yield replace(case, plan=replace(plan, faults=[*plan.faults[:index], *plan.faults[index + 1 :]]))
    for index in range(len(workload) if len(workload) > 1 else 0):
        yield replace(case, workload=workload[:index] + workload[index + 1 :])


def _kind_of_run(case: Case) -> type[CaseRun]:
    if case.setup is not None:
        return _RUNS[type(case.setup)]
    return ClusterRun if case.scenario else ServingRun if case.serving else TransferRun


def _run_faults_then_heal(case: Case, world: World) -> None:
    """Run the world while the case's faults last, and then heal it."""
    world.run(min(_FAULTS_END_S, max([6.0, *(fault.at_s + fault.for_s for fault in case.plan.faults)])))
    world.heal()
    world.run(2 * case.timeouts.heartbeat)  # A silence that began before the healing may still make a peer suspect.


@contextmanager
def _room_tombstones(limit: int | None) -> Generator[None]:
    """Limit the tombstones of the room machines inside the block. None keeps the usual limit."""
    usual = SENDER.max_tombstones
    SENDER.max_tombstones = RECEIVER.max_tombstones = usual if limit is None else limit
    try:
        yield
    finally:
        SENDER.max_tombstones = RECEIVER.max_tombstones = usual
