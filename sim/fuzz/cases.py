"""Draws the case of a seed. Each case has its own subset of the kinds of fault, so that rare mixes come up.

A change in the order of the draws gives every seed another case.
"""

import random
from collections.abc import Sequence
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from ...events.peers import rank_name
from ...fsm.peer.liveness import Timeouts
from ...fsm.room.protocol import Deadlines
from ...transports.plugin import Fences
from ..faults import (
    Crash,
    FailLog,
    FailWrites,
    FaultPlan,
    Hang,
    HoldGil,
    Partition,
    Pause,
    Shutdown,
)
from ..planning.scenario import COORDINATOR, Cache, Scenario
from ..traces.trace import Arrival
from .cluster_cases import draw_arrivals, draw_scenario
from .fault_draws import draw_plan, with_faults, with_restarts, with_tier_faults, with_unnoticed_death
from .leader_cases import (
    BarrierSetup,
    Call,
    GroupSetup,
    MemberSpec,
    Prompt,
    TierSetup,
    draw_barrier,
    draw_group,
    draw_tiers,
)
from .saga_cases import SHOP, STOCK_NODE, OrderSpec, SagaSetup, draw_saga
from .serving_cases import BUSY_S, RequestSpec, ServingCase, draw_requests, draw_serving
from .transfer_cases import Ranks, Transfer, draw_transfers

LEADER = "leader"
_FENCES: list[Fences] = [True, "peer", False]


class Case(Struct, frozen=True):
    """Everything that one seed decides. One of `scenario`, `nodes`, `serving` and `setup` gives the kind of case."""

    seed: int
    plan: FaultPlan
    fences: Fences
    latency_s: float
    timeouts: Timeouts
    durable: bool
    workload: tuple[Arrival | Transfer | RequestSpec | MemberSpec | Call | Prompt | OrderSpec, ...]
    scenario: Scenario | None = None
    """The modelled cluster, if the workload is of arrivals."""
    nodes: tuple[str, ...] = ()
    """The nodes, if the workload is of transfers."""
    deadlines: Deadlines = Deadlines()
    room_tombstones: int | None = None
    """A low limit on rooms' tombstones, so that late messages meet forgotten rooms and ids are used again."""
    ranks: dict[str, Ranks] = field(default_factory=dict[str, Ranks])
    heads: int = 1
    agrees: bool = False
    """Whether the ranks act on `agree`, and not on `poll`."""
    serving: ServingCase | None = None
    """The workers and routers, if the workload is of requests."""
    setup: BarrierSetup | GroupSetup | TierSetup | SagaSetup | None = None
    """The settings of the barrier, group, cache or saga, if the case is one of those."""


def case_of(seed: int) -> Case:
    """Return the case of a seed. Each change after the first draw has its own generator, so it alters no other."""
    case = _with_held_gil(_draw_case(seed), random.Random(f"{seed}/gil"))
    case = _with_mistakes(case, random.Random(f"{seed}/mistakes"))
    return _with_resumption(case, random.Random(f"{seed}/resumption"))


def _draw_case(seed: int) -> Case:
    rng = random.Random(f"{seed}/case")
    heartbeat = rng.choice([0.5, 1.0])
    timeouts = Timeouts(
        heartbeat=heartbeat,
        suspect=heartbeat * rng.choice([2, 5]),
        retire=rng.choice([6.0, 15.0]),
        resend=rng.choice([0.3, 1.0]),
        drain=rng.choice([0.5, 5.0]),
    )
    fences = rng.choices(_FENCES, [4, 2, 4])[0]
    empty = Case(seed, FaultPlan(), fences, rng.choice([2e-5, 0.01, 0.1]), timeouts, rng.random() < 0.15, ())
    if seed % 14 == 8:
        return _saga_case(empty, rng)
    if draw := random.Random(f"{seed}/led").choice([draw_barrier, draw_group, draw_tiers, *[None] * 6]):
        return _leader_case(empty, *draw(rng), rng)
    kind = rng.random()
    return (_serving_case if kind < 0.3 else _cluster_case if kind < 0.5 else _transfer_case)(empty, rng)


def _saga_case(empty: Case, rng: random.Random) -> Case:
    saga, orders = draw_saga(rng)
    plan = with_restarts(draw_plan(rng, [SHOP, STOCK_NODE], []), SHOP, rng)
    return replace(empty, plan=plan, workload=orders, setup=saga)


def _leader_case(
    empty: Case, setup: BarrierSetup | GroupSetup | TierSetup, workload: Sequence[object], rng: random.Random
) -> Case:
    # Losing any node ends a barrier, a group or a cache, so some cases have few faults.
    plan = draw_plan(rng, [LEADER, *setup.nodes], [], odds=rng.choice([0.08, 0.3]))
    if isinstance(setup, TierSetup):
        plan = with_tier_faults(plan, rng, setup.nodes)
    elif isinstance(setup, BarrierSetup) and rng.random() < 0.5:
        plan = with_unnoticed_death(plan, [item for item in workload if isinstance(item, MemberSpec)])
    return replace(empty, plan=plan, workload=workload, setup=setup)


def _serving_case(empty: Case, rng: random.Random) -> Case:
    serving = draw_serving(rng)
    plan = draw_plan(rng, serving.names(), [])
    case = replace(empty, plan=plan, workload=draw_requests(rng, serving), serving=serving)
    if rng.random() < 0.3:  # A durable coordinator resumes its work after each restart.
        return replace(case, durable=True, plan=with_restarts(plan, COORDINATOR, rng))
    if rng.random() < 0.5:
        return _with_standbys(case, serving, rng)
    return _with_stall(case, serving, rng) if rng.random() < 0.4 else case


def _cluster_case(empty: Case, rng: random.Random) -> Case:
    scenario = draw_scenario(rng)
    plan = draw_plan(rng, list(scenario.workers()), [COORDINATOR])
    case = replace(empty, plan=plan, workload=draw_arrivals(rng), scenario=scenario)
    return _with_cache(case, scenario, rng) if rng.random() < 0.4 else case


def _transfer_case(empty: Case, rng: random.Random) -> Case:
    names = [f"node-{index}" for index in range(rng.randint(2, 3))]
    deadlines = Deadlines(meet=rng.choice([3.0, 12.0]), queued=rng.choice([4.0, 20.0]), progress=2.0)
    transfers = draw_transfers(rng, names)
    tombstones = rng.choice([None, 0, 0, 1])
    plan = draw_plan(rng, names, [])
    case = replace(
        empty, plan=plan, workload=transfers, nodes=tuple(names), deadlines=deadlines, room_tombstones=tombstones
    )
    if rng.random() < 0.15:
        return _with_reused_id(case, rng)
    if case.fences == "peer" and rng.random() < 0.4:
        late = FailWrites(nodes=(transfers[0].source,), for_s=BUSY_S, land_after_s=2 * case.timeouts.drain)
        return replace(case, plan=with_faults(plan, late))
    return _with_ranks(case, rng) if rng.random() < 0.4 else case


def _with_stall(case: Case, serving: ServingCase, rng: random.Random) -> Case:
    """Hang many of the workers. Other faults are made rare, since most would end the work that a stall needs."""
    names = [worker.name for worker in serving.workers]
    hung = tuple(rng.sample(names, rng.randint(len(names) // 2 or 1, len(names))))
    hang = Hang(nodes=hung, at_s=round(rng.uniform(0.2, 1), 3), for_s=20)
    plan = draw_plan(rng, serving.names(), [], odds=0.05)
    requests = tuple(replace(item, assign=True) for item in case.workload if isinstance(item, RequestSpec))
    return replace(case, plan=with_faults(plan, hang), workload=requests, serving=replace(serving, stall_s=4))


def _with_standbys(case: Case, serving: ServingCase, rng: random.Random) -> Case:
    """Give the coordinator standbys. Most of the added faults hit the first, which leads at the start."""
    standbys = tuple(f"standby-{index}" for index in range(rng.choice([2, 2, 3])))
    kinds = [Shutdown, Crash, Pause, Pause, FailLog, *(partial(Partition, direction=d) for d in ("both", "in", "out"))]
    upheavals = (
        rng.choice(kinds)(
            nodes=(rng.choice([standbys[0], standbys[0], *standbys, COORDINATOR]),),
            at_s=round(rng.uniform(0.05, BUSY_S), 3),
            for_s=rng.choice([0.3, 1.5, 4, 12]),
        )
        for _ in range(rng.randint(1, 4))
    )
    plan = draw_plan(rng, [*standbys, *(name for name in serving.names() if name != COORDINATOR)], [], odds=0.15)
    return replace(
        case,
        plan=with_faults(plan, *upheavals),
        timeouts=replace(case.timeouts, lease=rng.choice([0.3, 1.0, 3.0])),
        serving=replace(serving, standbys=standbys, by_name=rng.random() < 0.5),
    )


def _with_cache(case: Case, scenario: Scenario, rng: random.Random) -> Case:
    """Add slower tiers, shrink the device tier and add later requests, so that some hit in a slower tier."""
    host, disk = rng.choice([(12, None), (None, 20), (3, 20)])
    caching = [name for name, group in scenario.workers().items() if group.role in ("prefill", "union")]
    groups = (group.changed(blocks=8) if group.role in ("prefill", "union") else group for group in scenario.groups())
    scenario = replace(scenario.with_groups(groups), cache=Cache(host_blocks=host, disk_blocks=disk))
    later = (replace(arrival, time_s=arrival.time_s + BUSY_S) for arrival in draw_arrivals(rng))
    plan = with_tier_faults(case.plan, rng, caching)
    return replace(case, plan=plan, workload=(*case.workload, *later), scenario=scenario)


def _with_reused_id(case: Case, rng: random.Random) -> Case:
    """Give all transfers one id, and repeat and delay messages, so that they reach later rooms with that id."""
    transfers = tuple(replace(item, id=0, request=None) for item in case.workload if isinstance(item, Transfer))
    plan = FaultPlan(duplicate=0.9, delay=0.4, max_delay_s=rng.choice([0.5, 1.5]))
    return replace(case, plan=plan, workload=transfers, room_tombstones=0)


def _with_ranks(case: Case, rng: random.Random) -> Case:
    """Split the first two nodes into ranks, and draw new faults for those ranks."""
    shapes = [Ranks(), Ranks(2), Ranks(2), Ranks(2, stages=2), Ranks(2, stages=2), Ranks(4, stages=2)]
    ranks, heads = {name: rng.choice(shapes) for name in case.nodes[:2]}, rng.choice([1, 2])
    if rng.random() < 0.3:  # Each rank has a partner of its own, and may finish long before the other.
        ranks = dict.fromkeys(ranks, Ranks(2))
    elif rng.random() < 0.5:  # One rank's heads are split between two.
        ranks, heads = dict(zip(ranks, [Ranks(), Ranks(2)], strict=True)), 2
    everyone = [rank_name(name, r, shape.world_size) for name, shape in ranks.items() for r in range(shape.world_size)]
    transfers = tuple(
        replace(
            transfer,
            by_layer=rng.random() < 0.3,
            with_state=rng.random() < 0.3,
            aborting_rank=rng.randrange(2),
            rank_lag_s=rng.choice([0, 0, 0.2, 4]),
        )
        for transfer in case.workload
        if isinstance(transfer, Transfer)
    )
    plan = draw_plan(rng, [*everyone, *case.nodes[2:]], [])
    return replace(case, plan=plan, workload=transfers, ranks=ranks, heads=heads, agrees=rng.random() < 0.5)


def _with_held_gil(case: Case, rng: random.Random) -> Case:
    """Turn some pauses into calls that hold the GIL. Whether peers wait these out depends on `Timeouts.busy`."""
    faults = tuple(
        HoldGil(nodes=fault.nodes, at_s=fault.at_s, for_s=fault.for_s)
        if isinstance(fault, Pause) and rng.random() < 0.4
        else fault
        for fault in case.plan.faults
    )
    timeouts = replace(case.timeouts, busy=rng.choice([6.0, 15.0, 60.0]))
    return replace(case, plan=replace(case.plan, faults=faults), timeouts=timeouts)


def _with_mistakes(case: Case, rng: random.Random) -> Case:
    """Add the mistakes of an engine, which the library has to refuse or to work around."""
    workload = tuple(
        replace(item, partial=rng.random() < 0.5, tries_busy_blocks=rng.random() < 0.3)
        if isinstance(item, Transfer)
        else item
        for item in case.workload
    )
    if case.serving is None:
        return replace(case, workload=workload)
    workers = tuple(replace(worker, finishes_early=rng.random() < 0.3) for worker in case.serving.workers)
    serving = replace(case.serving, workers=workers)
    # A failing worker is only taken out after several requests, and where another can do its work.
    if (spares := [worker for worker in workers if worker.name.endswith("-1")]) and rng.random() < 0.4:
        broken = rng.choice(spares)
        workers = tuple(replace(worker, fails_for_s=2 * BUSY_S) if worker is broken else worker for worker in workers)
        serving = replace(serving, workers=workers, policy="round-robin")
        more = (
            replace(item, id=item.id + first_id, assign=True, fails_at=None, leaves_after_s=None)
            for first_id in (10, 20, 30)
            for item in draw_requests(rng, serving)
        )
        workload = (*workload, *more)
    return replace(case, workload=workload, serving=serving)


def _with_resumption(case: Case, rng: random.Random) -> Case:
    """Let some cases use what a gateway does: resumption, priorities, limits on waiting, and decode without prefill."""
    if case.serving is None or rng.random() < 0.6:
        return case
    workers = tuple(
        replace(worker, can_prefill=worker.role == "decode" and rng.random() < 0.5) for worker in case.serving.workers
    )

    def changed(request: RequestSpec) -> RequestSpec:
        request = replace(request, priority=rng.randint(0, 1), max_wait_s=rng.choice([None, 1.0]))
        after_first_token = 0 if request.assign else 3
        return replace(
            request, resumable=rng.random() < 0.8, fails_at=rng.choice([request.fails_at, after_first_token])
        )

    workload = tuple(changed(item) for item in case.workload if isinstance(item, RequestSpec))
    return replace(case, workload=workload, serving=replace(case.serving, workers=workers))
