"""A policy picks one worker for one role of a request. It is a pure function."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import attrgetter

from msgspec import Struct

from ...events.tiers import Tier
from ..cache.index import Match
from .worker_protocol import Endpoint, Role, Task

CACHE_CREDIT = 4.0
CONTENTION = 4.0
HOST_SHARE, DISK_SHARE = 0.75, 0.25


class Candidate(Struct, frozen=True, order=True, gc=False):
    """A worker that can take the request. A policy gets them in this order: by score, and then by turn."""

    score: float
    turn: int
    """When it was last chosen. Those that never were come first, in an order that the seed decides."""
    key: str
    tokens: int
    kv: int
    requests: int
    endpoint: Endpoint
    _arriving: Mapping[str, int]

    @property
    def name(self) -> str:
        return self.endpoint.name


class Demand(Struct, frozen=True, gc=False):
    """What a worker is wanted for."""

    role: Role
    task: Task
    source: Candidate | None
    """The worker that was chosen for the role before this one."""
    _match: Match

    def cached(self, worker: Candidate, *, tier: Tier = "device", common: bool = True) -> int:
        """How many of the prompt's leading tokens that worker has reported as cached in that tier.

        `common=False` leaves out a prefix that at least 4 of the last 16 prompts had too.
        """
        blocks = self._match.blocks_on(worker.key, tier) - (0 if common else self._match.common_blocks)
        return min(blocks * (worker.endpoint.block_tokens or 0), self.task.prompt_tokens) if blocks > 0 else 0

    def holders(self, workers: Sequence[Candidate]) -> list[Candidate]:
        """Those that have more of the prompt than a common prefix. It is quicker than asking of each."""
        holders = self._match.holders
        return [worker for worker in workers if worker.key in holders] if holders else []

    def contending(self, worker: Candidate) -> int:
        """Tokens of KV that other prefill workers are yet to send to that decode worker, over the same link."""
        arriving = worker._arriving  # pyright: ignore[reportPrivateUsage]
        return sum(arriving.values()) - arriving.get(self.source.key, 0) if arriving and self.source else 0


Policy = Callable[[Sequence[Candidate], Demand], Candidate]


def round_robin(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    return min(workers, key=attrgetter("turn"))


def least_load(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    return workers[0]


def kv_affinity(
    *,
    cache_credit: float = CACHE_CREDIT,
    host_share: float = HOST_SHARE,
    disk_share: float = DISK_SHARE,
    contention: float = CONTENTION,
) -> Policy:
    """Takes the lowest score less `cache_credit` for each cached token, of which a slower tier earns its share.

    A common prefix earns nothing: it is worth computing once on every worker, or the first to have it would get it all.
    A decode worker also costs `contention` for each token that this request's KV may have to wait behind.
    """
    if not (0 <= cache_credit < math.inf and 0 <= contention < math.inf):
        raise ValueError(f"cache_credit and contention must be numbers from 0 up, not {cache_credit} and {contention}")
    if not (0 <= host_share <= 1 and 0 <= disk_share <= 1):
        raise ValueError(f"host_share and disk_share must be from 0 to 1, not {host_share} and {disk_share}")
    return _KvAffinity(cache_credit, host_share, disk_share, contention)


@dataclass(frozen=True)
class _KvAffinity:
    """Not a closure, since a sweep sends it to other processes."""

    cache_credit: float
    host_share: float
    disk_share: float
    contention: float

    def __str__(self) -> str:
        return f"kv-affinity({', '.join(f'{weight:g}' for weight in astuple(self))})"

    def __call__(self, workers: Sequence[Candidate], demand: Demand) -> Candidate:
        shares: dict[Tier, float] = {"device": 1, "host": self.host_share, "disk": self.disk_share}
        tiers: list[Tier] = [tier for tier, bits in demand._match.bits.items() if bits]  # pyright: ignore[reportPrivateUsage]

        def cost(worker: Candidate) -> float:
            saved = reach = 0
            for tier in tiers:
                if (tokens := demand.cached(worker, tier=tier, common=False)) > reach:
                    saved, reach = saved + shares[tier] * (tokens - reach), tokens
            return worker.score + self.contention * demand.contending(worker) - self.cache_credit * saved

        best = min([workers[0], *demand.holders(workers)], key=cost)
        lowest = cost(best)
        for worker in workers:  # the rest cost at least their score, and come in that order
            if worker.score >= lowest:
                break
            if (own := cost(worker)) < lowest:
                best, lowest = worker, own
        return best


POLICIES: dict[str, Policy] = {"round-robin": round_robin, "least-load": least_load, "kv-affinity": kv_affinity()}
BLIND_TO_CACHES = (round_robin, least_load)
