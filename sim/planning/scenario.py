"""A scenario: the cluster to simulate, and what goes wrong in it. Every key has a default."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...fsm.cache.sizing import RankPool, Sizes
from ...fsm.serving.load_tracker import KV_WEIGHTS
from ...fsm.serving.policies import CACHE_CREDIT, CONTENTION, DISK_SHARE, HOST_SHARE
from ...fsm.serving.worker_protocol import ROLES, Role
from ...transports.plugin import Fences
from ..engines.timing import DEFAULT_TIMING, Timing
from ..faults import Fault, FaultPlan
from ..tiers import DISK_BYTES_PER_S, HOST_BYTES_PER_S

COORDINATOR = "coordinator"
MAX_WORKERS = 10_000
MAX_BLOCKS = 10_000_000
MAX_TOTAL_WORKERS = 100_000
MAX_TOTAL_BLOCKS = 2_000_000_000

_Count = Annotated[int, Meta(ge=1, le=100_000_000)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Model(_Table, frozen=True, kw_only=True):
    block_tokens: _Count = 512
    kv_bytes_per_token: _Count = 131_072
    embedding_bytes_per_token: _Count = 8192
    config: str | None = None

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.kv_bytes_per_token


class Network(_Table, frozen=True, kw_only=True):
    gigabytes_per_second: Annotated[float, Meta(gt=0)] = 50
    latency_us: _Amount = 20
    fences: Fences = True
    drop: _Share = 0
    duplicate: _Share = 0
    delay: _Share = 0
    max_delay_s: Annotated[float, Meta(ge=0, le=1e6)] = 1


class Routing(_Table, frozen=True, kw_only=True):
    policy: Literal["round-robin", "least-load", "kv-affinity"] = "least-load"
    cache_credit: _Amount = CACHE_CREDIT
    host_share: _Share = HOST_SHARE
    disk_share: _Share = DISK_SHARE
    contention: _Amount = CONTENTION
    prefill_kv_weight: _Amount = KV_WEIGHTS["prefill"]
    decode_kv_weight: _Amount = KV_WEIGHTS["decode"]
    union_kv_weight: _Amount = KV_WEIGHTS["union"]


class Gpu(_Table, frozen=True, kw_only=True):
    """As its maker gives them."""

    teraflops: _Positive
    """Dense, at 16 bits."""
    memory_gigabytes_per_second: _Positive
    memory_gib: _Positive
    link_gigabytes_per_second: _Positive = 32
    """To another of the same worker, in one direction."""


class Estimate(Timing, frozen=True, kw_only=True):
    """From a roofline."""


class WorkerPool(_Table, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 2
    blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)] = 2000
    max_batch_tokens: _Count = 8192
    max_sequences: _Count = 256
    gigabytes_per_second: _Positive | None = None
    gpu: str | Gpu | None = None
    gpus: Annotated[int, Meta(ge=1, le=1024)] = 1
    cost: _Positive | None = None
    timing: Timing | None = None


_Pools = WorkerPool | Annotated[tuple[WorkerPool, ...], Meta(min_length=1)] | None


class Cache(_Table, frozen=True, kw_only=True):
    """The slower tiers of each prefill and union worker."""

    host_gb: float | None = None
    host_blocks: int | None = None
    disk_gb: float | None = None
    disk_blocks: int | None = None
    host_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = HOST_BYTES_PER_S / 1e9
    disk_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = DISK_BYTES_PER_S / 1e9

    def sizes(self) -> Sizes:
        return Sizes(self.host_gb, self.host_blocks, self.disk_gb, self.disk_blocks)


class Group(NamedTuple):
    """Like workers."""

    role: Role
    pool: WorkerPool

    def changed(self, **changes: object) -> "Group":
        return Group(self.role, replace(self.pool, **changes))

    @property
    def timing(self) -> Timing:
        return self.pool.timing or DEFAULT_TIMING

    @property
    def cost(self) -> float:
        return self.pool.workers * (self.pool.cost or self.pool.gpus)


class Scenario(_Table, frozen=True, kw_only=True):
    model: Model = Model()
    network: Network = Network()
    routing: Routing = Routing()
    encode: _Pools = None
    prefill: _Pools = None
    decode: _Pools = None
    union: _Pools = None
    cache: Cache | None = None
    faults: tuple[Fault, ...] = ()

    def groups(self) -> list[Group]:
        named: dict[Role, _Pools] = {role: getattr(self, role) for role in ROLES}
        return [
            Group(role, pool)
            for role, pools in named.items()
            for pool in (pools if isinstance(pools, tuple) else filter(None, [pools]))
        ] or [Group("prefill", WorkerPool()), Group("decode", WorkerPool())]

    def with_groups(self, groups: Iterable[Group]) -> "Scenario":
        """A fault on a worker that is no longer there falls on another of its role, so that no cluster is spared."""
        groups = list(groups)
        pools = {role: tuple(group.pool for group in groups if group.role == role) or None for role in ROLES}
        counts = Counter[str](group.role for group in replace(self, **pools).workers().values())
        stand_ins = {COORDINATOR: COORDINATOR} | {
            name: f"{role}-{int(name.removeprefix(f'{role}-')) % counts[role]}"
            for name, (role, _) in self.workers().items()
            if counts[role]
        }
        kept = ((f, tuple(dict.fromkeys(filter(None, map(stand_ins.get, f.nodes))))) for f in self.faults)
        return replace(self, **pools, faults=tuple(replace(fault, nodes=nodes) for fault, nodes in kept if nodes))

    def workers(self) -> dict[str, Group]:
        """By name."""
        counts, named = Counter[str](), dict[str, Group]()
        for group in self.groups():
            for _ in range(group.pool.workers):
                named[f"{group.role}-{counts[group.role]}"] = group
                counts[group.role] += 1
        return named

    def total_workers(self) -> int:
        return sum(pool.workers for _, pool in self.groups())

    def total_blocks(self) -> int:
        """Counts the blocks of all workers: of KV, of cache tiers, and those in which prefill receives embeddings."""
        groups, tiers = self.groups(), 0
        if self.cache is not None:
            blocks = self.cache.sizes().plan([RankPool(1, self.model.block_bytes)]).blocks
            tiers = blocks.get("host", 0) + blocks.get("disk", 0)
        embeddings = max((pool.blocks for role, pool in groups if role == "encode"), default=0)
        beside_kv = {"prefill": tiers + embeddings, "union": tiers}
        return sum(pool.workers * (pool.blocks + beside_kv.get(role, 0)) for role, pool in groups)

    def excess(self) -> str | None:
        """Returns which limit on the whole cluster it exceeds, if any."""
        if (workers := self.total_workers()) > MAX_TOTAL_WORKERS:
            return f"its pools have {workers:,} workers in all, and the limit is {MAX_TOTAL_WORKERS:,}"
        if (blocks := self.total_blocks()) > MAX_TOTAL_BLOCKS:
            return (
                f"its {workers:,} workers have {blocks:,} blocks in all, and the limit is {MAX_TOTAL_BLOCKS:,}:"
                " use fewer workers, smaller tiers or a larger block_tokens"
            )
        return None

    def fault_plan(self) -> FaultPlan:
        n = self.network
        return FaultPlan(
            drop=n.drop, duplicate=n.duplicate, delay=n.delay, max_delay_s=n.max_delay_s, faults=self.faults
        )
