"""The tables of a scenario, which describes the cluster to simulate and its faults."""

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
from ..estimates.checkpoint import Kv, Weights
from ..estimates.constants import Engine
from ..estimates.gpus import Gpu
from ..faults import Fault, FaultPlan
from ..tiers import DISK_BYTES_PER_S, HOST_BYTES_PER_S

COORDINATOR = "coordinator"
"""The name of the coordinator's node."""
MAX_WORKERS = 10_000
MAX_BLOCKS = 10_000_000
MAX_TOTAL_WORKERS = 100_000
MAX_TOTAL_BLOCKS = 2_000_000_000

_Count = Annotated[int, Meta(ge=1, le=100_000_000)]
_Bytes = Annotated[int, Meta(ge=0, le=10**12)]
_Groups = Annotated[int, Meta(ge=1, le=1024)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of every table of a scenario file. Unknown keys are refused."""


class Model(_Table, frozen=True, kw_only=True):
    """The `[model]` table: the sizes of the model's KV and embeddings."""

    block_tokens: _Count = 512
    """The tokens in one KV block."""
    kv_bytes_per_token: _Count = 131_072
    """The bytes of KV for one token, over the layers that keep all. If left out, it is computed from `config` where
    that is given.
    """
    embedding_bytes_per_token: _Count = 8192
    """The bytes that an encode worker sends for each token of an image."""
    config: str | None = None
    """A model's `config.json`, its folder, or its name on Hugging Face. A pool's `gpu` needs it.

    A path is relative to the scenario's folder.
    """
    weights: Weights | None = None
    """The precision of the weights. By default, what the checkpoint says."""
    kv: Kv = "bf16"
    """The precision of KV."""
    state_bytes: _Bytes = 0
    """The state that recurrent layers keep for each sequence. It comes from `config` if `kv_bytes_per_token` does."""
    window_tokens: _Bytes = 0
    """How many of the last tokens the sliding layers keep. It comes from `config` in the same case."""
    window_bytes_per_token: _Bytes = 0
    """The bytes of KV for one token in those layers, beside `kv_bytes_per_token`. It too may come from `config`."""
    constants: str | None = None
    """A file of constants for the estimates, as `kvratchet fit` writes it. By default, the library's own."""

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.kv_bytes_per_token


class Network(_Table, frozen=True, kw_only=True):
    """The `[network]` table: the speed of the links, and the faults of control messages."""

    gigabytes_per_second: Annotated[float, Meta(gt=0)] = 50
    """The bandwidth of each worker's link, in each direction."""
    latency_us: _Amount = 20
    """The one-way latency, in microseconds."""
    fences: Fences = True
    """How writes can be stopped: `true` as over `tcp`, `"peer"` as over `rdma`, and `false` as over `mooncake`."""
    drop: _Share = 0
    """The share of control messages that is lost."""
    duplicate: _Share = 0
    """The share of control messages that is delivered twice."""
    delay: _Share = 0
    """The share of control messages that is delayed, and so reordered."""
    max_delay_s: Annotated[float, Meta(ge=0, le=1e6)] = 1
    """The longest time by which a message is delayed, up to 1,000,000 s."""

    @property
    def latency_s(self) -> float:
        return self.latency_us / 1e6


class Routing(_Table, frozen=True, kw_only=True):
    """The `[routing]` table: how the coordinator chooses workers, and what it does when none can serve."""

    policy: Literal["round-robin", "least-load", "kv-affinity"] = "least-load"
    """The built-in routing policy."""
    cache_credit: _Amount = CACHE_CREDIT
    """Under `kv-affinity`, how much each cached token of the prompt lowers a worker's cost."""
    host_share: _Share = HOST_SHARE
    """Under `kv-affinity`, the share of `cache_credit` for a token that is only in the host tier."""
    disk_share: _Share = DISK_SHARE
    """Under `kv-affinity`, the share of `cache_credit` for a token that is only in the disk tier."""
    contention: _Amount = CONTENTION
    """Under `kv-affinity`, a worker's cost for each token that other prefill workers have yet to send to it."""
    prefill_kv_weight: _Amount = KV_WEIGHTS["prefill"]
    """The weight of KV in a prefill worker's load score."""
    decode_kv_weight: _Amount = KV_WEIGHTS["decode"]
    """The weight of KV in a decode worker's load score."""
    union_kv_weight: _Amount = KV_WEIGHTS["union"]
    """The weight of KV in a union worker's load score."""
    resume: bool = False
    """Whether an answer that is cut off goes on from its last token on other workers, as it does behind a gateway."""
    local_prefill_tokens: _Bytes | None = None
    """If given, decode workers compute the prompts of up to this many tokens, and all while no prefill worker serves.

    Their `timing` must then say what a prompt costs.
    """
    max_wait_s: _Positive | None = None
    """If given, a request that would wait longer than this for a worker is refused, as it is by a gateway."""


class WorkerPool(_Table, frozen=True, kw_only=True):
    """A pool of identical workers: an `[encode]`, `[prefill]`, `[decode]` or `[union]` table."""

    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 2
    """The number of workers, up to 10,000. They are named `ROLE-INDEX`, counting from 0 across the role's pools."""
    blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)] = 2000
    """The KV capacity of each worker in blocks, up to 10,000,000. If left out, it is estimated from any `gpu`."""
    max_batch_tokens: _Count = 8192
    """The most tokens that a worker computes in one step. Longer prompts are split into chunks."""
    max_sequences: _Count = 256
    """The most sequences in a worker's batch."""
    gigabytes_per_second: _Positive | None = None
    """The bandwidth of each worker's link. By default, that of `[network]`."""
    gpu: str | Gpu | None = None
    """The GPU from which `blocks` and `timing` are estimated, if they are left out.

    Either a table of specifications, or a name such as `H100` or `B200`. It needs `config` in `[model]`, and an encode
    pool cannot have one.
    """
    gpus: _Groups = 1
    """All the GPUs of one worker, up to 1,024. By default they split the model by tensor parallelism."""
    attention_dp: _Groups = 1
    """Into how many groups the GPUs are split for attention. Each group has its own sequences."""
    expert_parallel: _Groups = 1
    """Into how many groups the GPUs are split for the experts. Each group has its own experts."""
    engine: Engine = "vllm"
    """The engine whose constants the estimate uses."""
    cost: _Positive | None = None
    """The cost of each worker for an hour, which a sweep minimises. By default, `gpus`."""
    timing: Timing | None = None
    """How long a step takes. A key that the table leaves out is 0.

    With neither this table nor a `gpu`, the pool runs on guessed timings, and the run warns of it.
    """


_Pools = WorkerPool | Annotated[tuple[WorkerPool, ...], Meta(min_length=1)] | None


class Cache(_Table, frozen=True, kw_only=True):
    """The `[cache]` table, which gives each prefill and union worker host and disk tiers.

    It needs at least one size. A tier may have up to 50,000,000 blocks.
    """

    host_gb: float | None = None
    """The size of each worker's host tier, in gigabytes."""
    host_blocks: int | None = None
    """The size of each worker's host tier in blocks, in place of `host_gb`."""
    disk_gb: float | None = None
    """The size of each worker's disk tier, in gigabytes."""
    disk_blocks: int | None = None
    """The size of each worker's disk tier in blocks, in place of `disk_gb`."""
    host_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = HOST_BYTES_PER_S / 1e9
    """The speed of copies between device and host. The default is a guess."""
    disk_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = DISK_BYTES_PER_S / 1e9
    """The speed of copies to or from disk. The default is a guess."""

    def sizes(self) -> Sizes:
        return Sizes(self.host_gb, self.host_blocks, self.disk_gb, self.disk_blocks)


class Group(NamedTuple):
    """A pool of workers together with its role."""

    role: Role
    pool: WorkerPool

    def changed(self, **changes: object) -> "Group":
        """Return a copy with those fields of the pool replaced."""
        return Group(self.role, replace(self.pool, **changes))

    @property
    def timing(self) -> Timing:
        return self.pool.timing or DEFAULT_TIMING

    @property
    def gpus(self) -> int:
        """The GPUs of all the group's workers."""
        return self.pool.workers * self.pool.gpus

    @property
    def cost(self) -> float:
        """The cost of all the group's workers."""
        return self.pool.workers * (self.pool.cost or self.pool.gpus)


class Scenario(_Table, frozen=True, kw_only=True):
    """A cluster to simulate, and its faults.

    A scenario that names no pool has two prefill and two decode workers. Otherwise it has only the pools that it names.
    A role may have several pools of different workers, written as `[[prefill]]`; a request then goes only to workers
    that it fits.
    """

    model: Model = Model()
    """The sizes of the model's KV and embeddings."""
    network: Network = Network()
    """The speed of the links, and the faults of control messages."""
    routing: Routing = Routing()
    """The routing policy and its weights."""
    encode: _Pools = None
    """The workers that encode images and send the embeddings to prefill. They need a `prefill` pool."""
    prefill: _Pools = None
    """The workers that compute prompts. They need a `decode` pool."""
    decode: _Pools = None
    """The workers that generate answers. They need a `prefill` pool."""
    union: _Pools = None
    """The workers that serve whole requests. Beside other pools, they serve only while a role has no worker."""
    cache: Cache | None = None
    """The host and disk tiers of each prefill and union worker. By default there are none."""
    faults: tuple[Fault, ...] = ()
    """The `[[faults]]` tables. Each has a fault's fields, and its name as `kind`, such as `hold_gil`.

    A fault may name workers and `coordinator`. The coordinator cannot crash or shut down, because the simulated clients
    run in it. `at_s` counts from the start of the run, and a fault without `for_s` lasts until the trace has been
    served.
    """

    def groups(self) -> list[Group]:
        """Return every pool with its role, or the default pools if the scenario names none."""
        named: dict[Role, _Pools] = {role: getattr(self, role) for role in ROLES}
        return [
            Group(role, pool)
            for role, pools in named.items()
            for pool in (pools if isinstance(pools, tuple) else filter(None, [pools]))
        ] or [Group("prefill", WorkerPool()), Group("decode", WorkerPool())]

    def with_groups(self, groups: Iterable[Group]) -> "Scenario":
        """Return a copy with these groups in place of its own.

        A fault on a worker that no longer exists moves to another worker, of the same role if there is one, so that
        small clusters do not escape it.
        """
        groups = list(groups)
        pools = {role: tuple(group.pool for group in groups if group.role == role) or None for role in ROLES}
        counts = Counter[str](group.role for group in replace(self, **pools).workers().values())
        replacements = {COORDINATOR: COORDINATOR}
        for name, (role, _) in self.workers().items():
            new_role = role if counts[role] else next(iter(counts))
            replacements[name] = f"{new_role}-{int(name.removeprefix(f'{role}-')) % counts[new_role]}"
        kept = ((f, tuple(dict.fromkeys(filter(None, map(replacements.get, f.nodes))))) for f in self.faults)
        return replace(self, **pools, faults=tuple(replace(fault, nodes=nodes) for fault, nodes in kept if nodes))

    def workers(self) -> dict[str, Group]:
        """Return the group of each worker, by the worker's name."""
        counts, named = Counter[str](), dict[str, Group]()
        for group in self.groups():
            for _ in range(group.pool.workers):
                named[f"{group.role}-{counts[group.role]}"] = group
                counts[group.role] += 1
        return named

    def total_workers(self) -> int:
        return sum(pool.workers for _, pool in self.groups())

    def total_blocks(self) -> int:
        """Count the blocks of all workers: of KV, of cache tiers, and those in which prefill receives embeddings."""
        groups, tiers = self.groups(), 0
        if self.cache is not None:
            blocks = self.cache.sizes().plan([RankPool(1, self.model.block_bytes)]).blocks
            tiers = blocks.get("host", 0) + blocks.get("disk", 0)
        embeddings = max((pool.blocks for role, pool in groups if role == "encode"), default=0)
        beside_kv = {"prefill": tiers + embeddings, "union": tiers}
        return sum(pool.workers * (pool.blocks + beside_kv.get(role, 0)) for role, pool in groups)

    def size_error(self) -> str | None:
        """Return an error message if the whole cluster has too many workers or blocks, or else None."""
        if (workers := self.total_workers()) > MAX_TOTAL_WORKERS:
            return f"its pools have {workers:,} workers in all, and the limit is {MAX_TOTAL_WORKERS:,}"
        if (blocks := self.total_blocks()) > MAX_TOTAL_BLOCKS:
            return (
                f"its {workers:,} workers have {blocks:,} blocks in all, and the limit is {MAX_TOTAL_BLOCKS:,}:"
                " use fewer workers, smaller tiers or a larger block_tokens"
            )
        return None

    def link_bytes_per_s(self) -> dict[str, float]:
        """Return the speed of each worker's link, for the workers whose pool sets one."""
        speeds = {name: pool.gigabytes_per_second for name, (_, pool) in self.workers().items()}
        return {name: gigabytes * 1e9 for name, gigabytes in speeds.items() if gigabytes is not None}

    def tier_bytes_per_s(self) -> dict[str, float]:
        cache = self.cache or Cache()
        return {"host": cache.host_gigabytes_per_second * 1e9, "disk": cache.disk_gigabytes_per_second * 1e9}

    def has_faults(self) -> bool:
        return bool(self.faults or self.network.drop or self.network.duplicate or self.network.delay)

    def fault_plan(self) -> FaultPlan:
        """Return the faults of the network and of the nodes as one plan."""
        n = self.network
        return FaultPlan(
            drop=n.drop, duplicate=n.duplicate, delay=n.delay, max_delay_s=n.max_delay_s, faults=self.faults
        )
