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
from .barriers import BarrierSetup, Call, GroupSetup, Prompt, TierSetup, Visit, draw_barrier, draw_group, draw_tiers
from .fleets import BUSY_S, Fleet, Order, draw_fleet, draw_orders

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
    """Everything that one seed decides. One of `scenario`, `nodes`, `serving` and `setup` says what kind of case it is."""

    seed: int
    plan: FaultPlan
    fences: Fences
    latency_s: float
    timeouts: Timeouts
    durable: bool
    workload: tuple[Arrival | Transfer | Order | Visit | Call | Prompt, ...]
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
    fleet: Fleet | None = None
    """The workers and routers, if the workload is of requests."""
    led: BarrierSetup | GroupSetup | TierSetup | None = None
    """The settings of the barrier, group or cache, if the case has a leader and followers."""


def case_of(seed: int) -> Case:
    """Return the case of a seed."""
    case = _with_held_gil(_draw_case(seed), random.Random(f"{seed}/gil"))
    return _with_mistakes(case, random.Random(f"{seed}/mistakes"))


def _with_mistakes(case: Case, chance: random.Random) -> Case:
    """Add the mistakes of an engine, which the library has to refuse or to work around."""
    workload = tuple(
        replace(item, partial=chance.random() < 0.5, tries_busy_blocks=chance.random() < 0.3)
        if isinstance(item, Transfer)
        else item
        for item in case.workload
    )
    if case.fleet is None:
        return replace(case, workload=workload)
    posts = tuple(replace(post, finishes_early=chance.random() < 0.3) for post in case.fleet.posts)
    fleet = replace(case.fleet, posts=posts)
    # A failing worker is only taken out after several requests, and where another can do its work.
    if (spares := [post for post in posts if post.name.endswith("-1")]) and chance.random() < 0.4:
        broken = chance.choice(spares)
        posts = tuple(replace(post, fails_for_s=2 * BUSY_S) if post is broken else post for post in posts)
        fleet = replace(fleet, posts=posts, policy="round-robin")
        more = (replace(item, id=item.id + 10, assign=True, fails_at=None) for item in draw_orders(chance, fleet))
        workload = (*workload, *more)
    return replace(case, workload=workload, fleet=fleet)


def _with_held_gil(case: Case, chance: random.Random) -> Case:
    """Turn some pauses into calls that hold the GIL. Whether peers wait these out depends on `Timeouts.busy`."""
    faults = tuple(
        HoldGil(nodes=fault.nodes, at_s=fault.at_s, for_s=fault.for_s)
        if isinstance(fault, Pause) and chance.random() < 0.4
        else fault
        for fault in case.plan.faults
    )
    timeouts = replace(case.timeouts, busy=chance.choice([6.0, 15.0, 60.0]))
    return replace(case, plan=replace(case.plan, faults=faults), timeouts=timeouts)


def _draw_case(seed: int) -> Case:
    chance = random.Random(f"{seed}/case")
    heartbeat = chance.choice([0.5, 1.0])
    timeouts = Timeouts(
        heartbeat=heartbeat,
        suspect=heartbeat * chance.choice([2, 5]),
        retire=chance.choice([6.0, 15.0]),
        resend=chance.choice([0.3, 1.0]),
        drain=chance.choice([0.5, 5.0]),
    )
    fences = chance.choices(_FENCES, [4, 2, 4])[0]
    common = (fences, chance.choice([2e-5, 0.01, 0.1]), timeouts, chance.random() < 0.15)
    if draw := random.Random(f"{seed}/led").choice([draw_barrier, draw_group, draw_tiers, *[None] * 6]):
        led, workload = draw(chance)
        # Losing any node ends a barrier, a group or a cache, so some cases have few faults.
        plan = _plan(chance, [LEADER, *led.nodes], [], odds=chance.choice([0.08, 0.3]))
        if isinstance(led, TierSetup):
            plan = _with_tier_faults(plan, chance, led.nodes)
        elif isinstance(led, BarrierSetup) and chance.random() < 0.5:
            plan = _with_unnoticed_death(plan, [item for item in workload if isinstance(item, Visit)])
        return Case(seed, plan, *common, workload, led=led)
    kind = chance.random()
    if kind < 0.3:
        fleet = draw_fleet(chance)
        case = Case(seed, _plan(chance, fleet.names(), []), *common, draw_orders(chance, fleet), fleet=fleet)
        if chance.random() < 0.3:
            return _with_resuming_coordinator(case, chance)
        if chance.random() < 0.5:
            return _with_standbys(case, fleet, chance)
        return _with_stall(case, fleet, chance) if chance.random() < 0.4 else case
    if kind < 0.5:
        scenario = _scenario(chance)
        names = list(scenario.workers())
        case = Case(seed, _plan(chance, names, [COORDINATOR]), *common, _arrivals(chance), scenario)
        return _with_cache(case, scenario, chance) if chance.random() < 0.4 else case
    names = [f"node-{index}" for index in range(chance.randint(2, 3))]
    deadlines = Deadlines(meet=chance.choice([3.0, 12.0]), queued=chance.choice([4.0, 20.0]), progress=2.0)
    transfers = _transfers(chance, names)
    tombstones = chance.choice([None, 0, 0, 1])
    case = Case(seed, _plan(chance, names, []), *common, transfers, None, tuple(names), deadlines, tombstones)
    if chance.random() < 0.15:
        return _with_echoes(case, chance)
    if fences == "peer" and chance.random() < 0.4:
        late = FailWrites(nodes=(transfers[0].source,), for_s=BUSY_S, land_after_s=2 * timeouts.drain)
        return replace(case, plan=replace(case.plan, faults=(*case.plan.faults, late)))
    return _with_ranks(case, chance) if chance.random() < 0.4 else case


def _with_resuming_coordinator(case: Case, chance: random.Random) -> Case:
    """Make the nodes durable, and restart the coordinator up to three times."""

    def restart() -> Fault:
        kind = chance.choice([Shutdown, Crash, partial(Crash, lose_log_tail=True)])
        return kind(
            nodes=(COORDINATOR,), at_s=round(chance.uniform(0.3, BUSY_S), 3), for_s=chance.choice([0.01, 0.3, 3])
        )

    faults = (*case.plan.faults, *(restart() for _ in range(chance.randint(1, 3))))
    return replace(case, durable=True, plan=replace(case.plan, faults=faults))


def _with_stall(case: Case, fleet: Fleet, chance: random.Random) -> Case:
    """Hang half of the workers or more. Other faults are made rare, since most would end the work that a stall needs."""
    names = [post.name for post in fleet.posts]
    hung = tuple(chance.sample(names, chance.randint(len(names) // 2 or 1, len(names))))
    hang = Hang(nodes=hung, at_s=round(chance.uniform(0.2, 1), 3), for_s=20)
    plan = _plan(chance, fleet.names(), [], odds=0.05)
    orders = tuple(replace(item, assign=True) for item in case.workload if isinstance(item, Order))
    plan = replace(plan, faults=(*plan.faults, hang))
    return replace(case, plan=plan, workload=orders, fleet=replace(fleet, stall_s=4))


def _with_standbys(case: Case, fleet: Fleet, chance: random.Random) -> Case:
    """Give the coordinator standbys. Most of the added faults hit the first, which leads at the start."""
    standbys = tuple(f"standby-{index}" for index in range(chance.choice([2, 2, 3])))
    kinds = [Shutdown, Crash, Pause, Pause, FailLog, *(partial(Partition, direction=d) for d in ("both", "in", "out"))]
    upheavals = (
        chance.choice(kinds)(
            nodes=(chance.choice([standbys[0], standbys[0], *standbys, COORDINATOR]),),
            at_s=round(chance.uniform(0.05, BUSY_S), 3),
            for_s=chance.choice([0.3, 1.5, 4, 12]),
        )
        for _ in range(chance.randint(1, 4))
    )
    plan = _plan(chance, [*standbys, *(name for name in fleet.names() if name != COORDINATOR)], [], odds=0.15)
    return replace(
        case,
        plan=replace(plan, faults=(*plan.faults, *upheavals)),
        timeouts=replace(case.timeouts, lease=chance.choice([0.3, 1.0, 3.0])),
        fleet=replace(fleet, standbys=standbys, by_name=chance.random() < 0.5),
    )


def _with_cache(case: Case, scenario: Scenario, chance: random.Random) -> Case:
    """Add slower tiers, shrink the device tier and add later requests, so that some hit in a slower tier."""
    host, disk = chance.choice([(12, None), (None, 20), (3, 20)])
    caching = [name for name, group in scenario.workers().items() if group.role in ("prefill", "union")]
    groups = (group.changed(blocks=8) if group.role in ("prefill", "union") else group for group in scenario.groups())
    scenario = replace(scenario.with_groups(groups), cache=Cache(host_blocks=host, disk_blocks=disk))
    later = (replace(arrival, time_s=arrival.time_s + BUSY_S) for arrival in _arrivals(chance))
    plan = _with_tier_faults(case.plan, chance, caching)
    return replace(case, plan=plan, workload=(*case.workload, *later), scenario=scenario)


def _with_tier_faults(plan: FaultPlan, chance: random.Random, names: Sequence[str]) -> FaultPlan:
    """Add faults of the tiers. They begin later than the other faults, once the tiers have filled."""
    kinds = [partial(DamageDisk, share=0.5), DamageDisk, partial(SlowWrites, by_s=2), FailWrites]
    faults = [
        kind(nodes=(chance.choice(names),), at_s=round(chance.uniform(BUSY_S, 3 * BUSY_S), 3), for_s=2)
        for kind in kinds
        if chance.random() < 0.6
    ]
    return replace(plan, faults=(*plan.faults, *faults))


def _with_unnoticed_death(plan: FaultPlan, visits: Sequence[Visit]) -> FaultPlan:
    """Cut the power of the first member to arrive, just before the last one arrives."""
    arrivals = sorted((visit.at_s + visit.steps * visit.step_s, visit.node) for visit in visits)
    cut = Crash(nodes=(arrivals[0][1],), at_s=round(max(0.1, arrivals[-1][0] - 0.05), 3), for_s=2, lose_log_tail=True)
    return replace(plan, faults=(*plan.faults, cut))


def _with_echoes(case: Case, chance: random.Random) -> Case:
    """Give all transfers one id, and repeat and delay messages, so that they reach later rooms with that id."""
    transfers = tuple(replace(item, id=0, request=None) for item in case.workload if isinstance(item, Transfer))
    plan = FaultPlan(duplicate=0.9, delay=0.4, max_delay_s=chance.choice([0.5, 1.5]))
    return replace(case, plan=plan, workload=transfers, room_tombstones=0)


def _with_ranks(case: Case, chance: random.Random) -> Case:
    """Split the first two nodes into ranks, and draw new faults for those ranks."""
    shapes = [Ranks(), Ranks(2), Ranks(2), Ranks(2, stages=2), Ranks(2, stages=2), Ranks(4, stages=2)]
    ranks, heads = {name: chance.choice(shapes) for name in case.nodes[:2]}, chance.choice([1, 2])
    if chance.random() < 0.3:  # Each rank has a partner of its own, and may finish long before the other.
        ranks = dict.fromkeys(ranks, Ranks(2))
    elif chance.random() < 0.5:  # One rank's heads are split between two.
        ranks, heads = dict(zip(ranks, [Ranks(), Ranks(2)], strict=True)), 2
    everyone = [rank_name(name, r, shape.world_size) for name, shape in ranks.items() for r in range(shape.world_size)]
    transfers = tuple(
        replace(
            transfer,
            by_layer=chance.random() < 0.3,
            with_state=chance.random() < 0.3,
            aborting_rank=chance.randrange(2),
            rank_lag_s=chance.choice([0, 0, 0.2, 4]),
        )
        for transfer in case.workload
        if isinstance(transfer, Transfer)
    )
    plan = _plan(chance, [*everyone, *case.nodes[2:]], [])
    return replace(case, plan=plan, workload=transfers, ranks=ranks, heads=heads, agrees=chance.random() < 0.5)


def _scenario(chance: random.Random) -> Scenario:
    def pool(step_ms: float) -> WorkerPool:
        return WorkerPool(
            workers=chance.randint(1, 2),
            blocks=chance.choice([8, 12, 40]),
            max_batch_tokens=chance.choice([32, 256]),
            max_sequences=chance.choice([1, 8]),
            timing=Timing(step_ms=step_ms),
        )

    roles = chance.choice([*["prefill decode"] * 3, "encode prefill decode", "union", "prefill decode union"]).split()
    return Scenario(
        model=Model(block_tokens=BLOCK_TOKENS, kv_bytes_per_token=1000, embedding_bytes_per_token=500),
        network=Network(gigabytes_per_second=chance.choice([1e-4, 1e-3, 1])),
        routing=Routing(policy=chance.choice(["round-robin", "least-load", "kv-affinity"])),
    ).with_groups(Group(role, pool(chance.choice(_STEPS_MS[role]))) for role in _STEPS_MS if role in roles)


def _arrivals(chance: random.Random) -> tuple[Arrival, ...]:
    def arrival() -> Arrival:
        tokens, family = chance.randint(0, 110), chance.randrange(3)
        hashes = tuple(100 * family + block for block in range(tokens // BLOCK_TOKENS))
        at_s = round(chance.uniform(0, BUSY_S), 2)
        return Arrival(at_s, tokens, chance.choice([1, 5, 30]), hashes, chance.choice([0, tokens // 2]))

    return tuple(arrival() for _ in range(chance.randint(2, 8)))


def _transfers(chance: random.Random, names: list[str]) -> tuple[Transfer, ...]:
    ids, aborts = chance.choice([1, 2, 100]), chance.choice([0, 0.3])
    labelled, one_way = chance.random() < 0.5, chance.random() < 0.6

    def maybe(share: float, low: float, high: float) -> float | None:
        return round(chance.uniform(low, high), 3) if chance.random() < share else None

    def transfer(index: int) -> Transfer:
        source, target = names[:2] if one_way else chance.sample(names, 2)
        chunks = tuple(chance.randint(0, 2) for _ in range(chance.randint(1, 3)))
        start = chance.randint(0, sum(chunks)) if chance.random() < 0.3 else 0
        at_s = chance.uniform(0, BUSY_S)
        return Transfer(
            id=chance.randrange(ids),
            source=source,
            target=target,
            request=f"request-{index}" if labelled else None,
            chunks=chunks,
            start=start,
            count=max(0, sum(chunks) - start + chance.choice([0] * 8 + [-1, 1])),
            sender_at_s=maybe(0.93, at_s, at_s + 0.4),
            receiver_at_s=maybe(0.93, at_s, at_s + 0.4),
            pause_s=chance.choice([0, 0, 0.1, 0.5]),
            queues=chance.random() < 0.3,
            pins_source=chance.random() < 0.6,
            sender_aborts_after_s=maybe(aborts / 2, 0, 0.5),
            receiver_aborts_after_s=maybe(aborts, 0, 0.5),
        )

    return tuple(transfer(index) for index in range(chance.randint(3, 14)))


def _plan(chance: random.Random, mortal: list[str], immortal: list[str], odds: float = 0.3) -> FaultPlan:
    """Draw a fault plan that has each kind of fault with the probability `odds`.

    The nodes in `kept_up` never crash, shut down or hang, and their writes have no faults.
    """

    def span(names: list[str]) -> dict[str, object]:
        nodes = tuple(chance.sample(names, min(len(names), chance.choice([1, 1, 1, 2]))))
        return {
            "nodes": nodes,
            "at_s": round(chance.uniform(0.01, BUSY_S), 3),
            "for_s": chance.choice([0.2, 2, 8, 20]),
        }

    everyone = mortal + immortal
    kinds: list[tuple[Callable[..., Fault], list[str], Callable[[], dict[str, object]]]] = [
        (Crash, mortal, lambda: {"lose_log_tail": chance.random() < 0.5}),
        (Shutdown, mortal, dict),
        (Pause, everyone, dict),
        (Partition, everyone, lambda: {"direction": chance.choice(["both", "in", "out"])}),
        (Skew, everyone, lambda: {"at_s": 0.0, "by_s": chance.uniform(-20_000, 20_000)}),
        (SlowWrites, mortal, lambda: {"by_s": chance.choice([0.3, 3, 8])}),
        (FailWrites, mortal, lambda: {"land_after_s": chance.choice([None, 0.5, 7])}),
        (FailLog, everyone, dict),
        (Cancel, everyone, lambda: {"share": chance.choice([0.5, 1])}),
        (FailWrites, mortal, lambda: {"at_s": 0.0, "for_s": BUSY_S / 2, "land_after_s": 7}),
        (Hang, mortal, dict),
    ]
    faults = [
        kind(**span(names) | options())
        for kind, names, options in kinds
        if chance.random() < odds
        for _ in range(chance.randint(1, 2))
    ]
    return FaultPlan(
        drop=chance.choice([0, 0, 0.05, 0.25]),
        duplicate=chance.choice([0, 0.1, 0.6]),
        delay=chance.choice([0, 0.2, 0.6]),
        max_delay_s=chance.choice([0.3, 3, 8]),
        faults=tuple(faults),
    )
