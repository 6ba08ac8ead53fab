"""Draws the case of a seed. Each case has its own subset of the kinds of fault, so that rare mixes come up.

A change in the order of the draws gives every seed another case.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from ...events.peers import rank_name
from ...fsm.peer.liveness import Timeouts
from ...fsm.room.protocol import Deadlines
from ...fsm.serving.worker_protocol import Role
from ...transports.plugin import Fences
from ..engines import Timing
from ..faults import (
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
from ..planning.scenario import COORDINATOR, Cache, Group, Model, Network, Routing, Scenario, WorkerPool
from ..traces.trace import Arrival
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

BLOCK_TOKENS = 16
POOL_BLOCKS = 12
LEADER = "leader"
_STEPS_MS: dict[Role, list[int]] = {"encode": [20], "prefill": [20, 200], "decode": [5, 50], "union": [5, 50]}
_FENCES: list[Fences] = [True, "peer", False]


class Transfer(Struct, frozen=True):
    """One room between two nodes that have no coordinator. Times count from each incarnation's start."""

    id: int
    source: str
    target: str
    request: str | None
    chunks: tuple[int, ...]
    start: int
    count: int
    sender_at_s: float | None
    receiver_at_s: float | None
    pause_s: float
    """The pause before each chunk. A queued receiver waits twice as long before it names its blocks."""
    queues: bool
    pins_source: bool
    """Whether the receiver names one incarnation of its source, and not only the address."""
    sender_aborts_after_s: float | None
    receiver_aborts_after_s: float | None
    by_layer: bool = False
    with_state: bool = False
    """Whether the room has a second pool."""
    aborting_rank: int = 0
    rank_lag_s: float = 0.0
    """How much later than rank 0 each further rank does everything."""
    partial: bool = True
    tries_busy_blocks: bool = False
    """Whether the receiver first asks for blocks that another room still uses."""


class Ranks(Struct, frozen=True):
    """How a node's KV cache is split among ranks."""

    world_size: int = 1
    stages: int = 1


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
    """Return the case of a seed."""
    case = _with_held_gil(_draw_case(seed), random.Random(f"{seed}/gil"))
    case = _with_mistakes(case, random.Random(f"{seed}/mistakes"))
    return _with_resumption(case, random.Random(f"{seed}/resumption"))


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
    common = (fences, rng.choice([2e-5, 0.01, 0.1]), timeouts, rng.random() < 0.15)
    if seed % 14 == 8:
        saga, orders = draw_saga(rng)
        return Case(seed, _with_restarts(_plan(rng, [SHOP, STOCK_NODE], []), SHOP, rng), *common, orders, setup=saga)
    if draw := random.Random(f"{seed}/led").choice([draw_barrier, draw_group, draw_tiers, *[None] * 6]):
        setup, workload = draw(rng)
        # Losing any node ends a barrier, a group or a cache, so some cases have few faults.
        plan = _plan(rng, [LEADER, *setup.nodes], [], odds=rng.choice([0.08, 0.3]))
        if isinstance(setup, TierSetup):
            plan = _with_tier_faults(plan, rng, setup.nodes)
        elif isinstance(setup, BarrierSetup) and rng.random() < 0.5:
            plan = _with_unnoticed_death(plan, [item for item in workload if isinstance(item, MemberSpec)])
        return Case(seed, plan, *common, workload, setup=setup)
    kind = rng.random()
    if kind < 0.3:
        serving = draw_serving(rng)
        case = Case(seed, _plan(rng, serving.names(), []), *common, draw_requests(rng, serving), serving=serving)
        if rng.random() < 0.3:
            return _with_resuming_coordinator(case, rng)
        if rng.random() < 0.5:
            return _with_standbys(case, serving, rng)
        return _with_stall(case, serving, rng) if rng.random() < 0.4 else case
    if kind < 0.5:
        scenario = _scenario(rng)
        names = list(scenario.workers())
        case = Case(seed, _plan(rng, names, [COORDINATOR]), *common, _arrivals(rng), scenario)
        return _with_cache(case, scenario, rng) if rng.random() < 0.4 else case
    names = [f"node-{index}" for index in range(rng.randint(2, 3))]
    deadlines = Deadlines(meet=rng.choice([3.0, 12.0]), queued=rng.choice([4.0, 20.0]), progress=2.0)
    transfers = _transfers(rng, names)
    tombstones = rng.choice([None, 0, 0, 1])
    case = Case(seed, _plan(rng, names, []), *common, transfers, None, tuple(names), deadlines, tombstones)
    if rng.random() < 0.15:
        return _with_reused_id(case, rng)
    if fences == "peer" and rng.random() < 0.4:
        late = FailWrites(nodes=(transfers[0].source,), for_s=BUSY_S, land_after_s=2 * timeouts.drain)
        return replace(case, plan=replace(case.plan, faults=(*case.plan.faults, late)))
    return _with_ranks(case, rng) if rng.random() < 0.4 else case


def _with_resuming_coordinator(case: Case, rng: random.Random) -> Case:
    """Make the nodes durable, and restart the coordinator."""
    return replace(case, durable=True, plan=_with_restarts(case.plan, COORDINATOR, rng))


def _with_restarts(plan: FaultPlan, node: str, rng: random.Random) -> FaultPlan:
    """Restart a node up to three times."""

    def restart() -> Fault:
        kind = rng.choice([Shutdown, Crash, partial(Crash, lose_log_tail=True)])
        return kind(nodes=(node,), at_s=round(rng.uniform(0.3, BUSY_S), 3), for_s=rng.choice([0.01, 0.3, 3]))

    return replace(plan, faults=(*plan.faults, *(restart() for _ in range(rng.randint(1, 3)))))


def _with_stall(case: Case, serving: ServingCase, rng: random.Random) -> Case:
    """Hang many of the workers. Other faults are made rare, since most would end the work that a stall needs."""
    names = [worker.name for worker in serving.workers]
    hung = tuple(rng.sample(names, rng.randint(len(names) // 2 or 1, len(names))))
    hang = Hang(nodes=hung, at_s=round(rng.uniform(0.2, 1), 3), for_s=20)
    plan = _plan(rng, serving.names(), [], odds=0.05)
    requests = tuple(replace(item, assign=True) for item in case.workload if isinstance(item, RequestSpec))
    plan = replace(plan, faults=(*plan.faults, hang))
    return replace(case, plan=plan, workload=requests, serving=replace(serving, stall_s=4))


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
    plan = _plan(rng, [*standbys, *(name for name in serving.names() if name != COORDINATOR)], [], odds=0.15)
    return replace(
        case,
        plan=replace(plan, faults=(*plan.faults, *upheavals)),
        timeouts=replace(case.timeouts, lease=rng.choice([0.3, 1.0, 3.0])),
        serving=replace(serving, standbys=standbys, by_name=rng.random() < 0.5),
    )


def _with_cache(case: Case, scenario: Scenario, rng: random.Random) -> Case:
    """Add slower tiers, shrink the device tier and add later requests, so that some hit in a slower tier."""
    host, disk = rng.choice([(12, None), (None, 20), (3, 20)])
    caching = [name for name, group in scenario.workers().items() if group.role in ("prefill", "union")]
    groups = (group.changed(blocks=8) if group.role in ("prefill", "union") else group for group in scenario.groups())
    scenario = replace(scenario.with_groups(groups), cache=Cache(host_blocks=host, disk_blocks=disk))
    later = (replace(arrival, time_s=arrival.time_s + BUSY_S) for arrival in _arrivals(rng))
    plan = _with_tier_faults(case.plan, rng, caching)
    return replace(case, plan=plan, workload=(*case.workload, *later), scenario=scenario)


def _with_tier_faults(plan: FaultPlan, rng: random.Random, names: Sequence[str]) -> FaultPlan:
    """Add faults of the tiers. They begin later than the other faults, once the tiers have filled."""
    kinds = [partial(DamageDisk, share=0.5), DamageDisk, partial(SlowWrites, by_s=2), FailWrites]
    faults = [
        kind(nodes=(rng.choice(names),), at_s=round(rng.uniform(BUSY_S, 3 * BUSY_S), 3), for_s=2)
        for kind in kinds
        if rng.random() < 0.6
    ]
    return replace(plan, faults=(*plan.faults, *faults))


def _with_unnoticed_death(plan: FaultPlan, specs: Sequence[MemberSpec]) -> FaultPlan:
    """Cut the power of the first member to arrive, just before the last one arrives."""
    arrivals = sorted((spec.at_s + spec.steps * spec.step_s, spec.node) for spec in specs)
    cut = Crash(nodes=(arrivals[0][1],), at_s=round(max(0.1, arrivals[-1][0] - 0.05), 3), for_s=2, lose_log_tail=True)
    return replace(plan, faults=(*plan.faults, cut))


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
    plan = _plan(rng, [*everyone, *case.nodes[2:]], [])
    return replace(case, plan=plan, workload=transfers, ranks=ranks, heads=heads, agrees=rng.random() < 0.5)


def _scenario(rng: random.Random) -> Scenario:
    def pool(step_ms: float) -> WorkerPool:
        return WorkerPool(
            workers=rng.randint(1, 2),
            blocks=rng.choice([8, 12, 40]),
            max_batch_tokens=rng.choice([32, 256]),
            max_sequences=rng.choice([1, 8]),
            timing=Timing(step_ms=step_ms),
        )

    roles = rng.choice([*["prefill decode"] * 3, "encode prefill decode", "union", "prefill decode union"]).split()
    return Scenario(
        model=Model(block_tokens=BLOCK_TOKENS, kv_bytes_per_token=1000, embedding_bytes_per_token=500),
        network=Network(gigabytes_per_second=rng.choice([1e-4, 1e-3, 1])),
        routing=Routing(policy=rng.choice(["round-robin", "least-load", "kv-affinity"])),
    ).with_groups(Group(role, pool(rng.choice(_STEPS_MS[role]))) for role in _STEPS_MS if role in roles)


def _arrivals(rng: random.Random) -> tuple[Arrival, ...]:
    def arrival() -> Arrival:
        tokens, family = rng.randint(0, 110), rng.randrange(3)
        hashes = tuple(100 * family + block for block in range(tokens // BLOCK_TOKENS))
        at_s = round(rng.uniform(0, BUSY_S), 2)
        return Arrival(at_s, tokens, rng.choice([1, 5, 30]), hashes, rng.choice([0, tokens // 2]))

    return tuple(arrival() for _ in range(rng.randint(2, 8)))


def _transfers(rng: random.Random, names: list[str]) -> tuple[Transfer, ...]:
    ids, aborts = rng.choice([1, 2, 100]), rng.choice([0, 0.3])
    labelled, one_way = rng.random() < 0.5, rng.random() < 0.6

    def maybe(share: float, low: float, high: float) -> float | None:
        return round(rng.uniform(low, high), 3) if rng.random() < share else None

    def transfer(index: int) -> Transfer:
        source, target = names[:2] if one_way else rng.sample(names, 2)
        chunks = tuple(rng.randint(0, 2) for _ in range(rng.randint(1, 3)))
        start = rng.randint(0, sum(chunks)) if rng.random() < 0.3 else 0
        at_s = rng.uniform(0, BUSY_S)
        return Transfer(
            id=rng.randrange(ids),
            source=source,
            target=target,
            request=f"request-{index}" if labelled else None,
            chunks=chunks,
            start=start,
            count=max(0, sum(chunks) - start + rng.choice([0] * 8 + [-1, 1])),
            sender_at_s=maybe(0.93, at_s, at_s + 0.4),
            receiver_at_s=maybe(0.93, at_s, at_s + 0.4),
            pause_s=rng.choice([0, 0, 0.1, 0.5]),
            queues=rng.random() < 0.3,
            pins_source=rng.random() < 0.6,
            sender_aborts_after_s=maybe(aborts / 2, 0, 0.5),
            receiver_aborts_after_s=maybe(aborts, 0, 0.5),
        )

    return tuple(transfer(index) for index in range(rng.randint(3, 14)))


def _plan(rng: random.Random, crashable: list[str], kept_up: list[str], odds: float = 0.3) -> FaultPlan:
    """Draw a fault plan that has each kind of fault with the probability `odds`.

    The nodes in `kept_up` never crash, shut down or hang, and their writes have no faults.
    """

    def span(names: list[str]) -> dict[str, object]:
        nodes = tuple(rng.sample(names, min(len(names), rng.choice([1, 1, 1, 2]))))
        return {
            "nodes": nodes,
            "at_s": round(rng.uniform(0.01, BUSY_S), 3),
            "for_s": rng.choice([0.2, 2, 8, 20]),
        }

    everyone = crashable + kept_up
    kinds: list[tuple[Callable[..., Fault], list[str], Callable[[], dict[str, object]]]] = [
        (Crash, crashable, lambda: {"lose_log_tail": rng.random() < 0.5}),
        (Shutdown, crashable, dict),
        (Pause, everyone, dict),
        (Partition, everyone, lambda: {"direction": rng.choice(["both", "in", "out"])}),
        (Skew, everyone, lambda: {"at_s": 0.0, "by_s": rng.uniform(-20_000, 20_000)}),
        (SlowWrites, crashable, lambda: {"by_s": rng.choice([0.3, 3, 8])}),
        (FailWrites, crashable, lambda: {"land_after_s": rng.choice([None, 0.5, 7])}),
        (FailLog, everyone, dict),
        (Cancel, everyone, lambda: {"share": rng.choice([0.5, 1])}),
        (FailWrites, crashable, lambda: {"at_s": 0.0, "for_s": BUSY_S / 2, "land_after_s": 7}),
        (Hang, crashable, dict),
    ]
    faults = [
        kind(**span(names) | options())
        for kind, names, options in kinds
        if rng.random() < odds
        for _ in range(rng.randint(1, 2))
    ]
    return FaultPlan(
        drop=rng.choice([0, 0, 0.05, 0.25]),
        duplicate=rng.choice([0, 0.1, 0.6]),
        delay=rng.choice([0, 0.2, 0.6]),
        max_delay_s=rng.choice([0.3, 3, 8]),
        faults=tuple(faults),
    )
