"""Routing policies, and the arguments that they get. A policy picks one worker for one role of a request."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from inspect import unwrap
from operator import attrgetter

from msgspec import Struct

from ...events.tiers import Tier
from ..cache.index import Match
from .worker_protocol import Endpoint, Role, Task

# The defaults of `kv_affinity`.
CACHE_CREDIT = 4.0
CONTENTION = 4.0
HOST_SHARE, DISK_SHARE = 0.75, 0.25

_turn = attrgetter("turn")


class Candidate(Struct, frozen=True, order=True, gc=False):
    """A worker that can take a request, as a routing policy sees it.

    A policy gets its candidates sorted by `score`, and then by `turn`. So `min` breaks ties in favour of the worker
    that has gone longest without a request.
    """

    score: float
    """The worker's load: `tokens`, plus `kv` times the coordinator's `kv_weights` entry for its role."""
    turn: int
    """A number that rises each time the worker is chosen.

    Workers that were never chosen have the lowest turns, in an order that the coordinator's `seed` decides.
    """
    key: str
    """Internal: the key of the worker's registration."""
    tokens: int
    """The tokens that the worker still has to compute, summed over its open reservations."""
    kv: int
    """The tokens of KV that the worker's open reservations hold."""
    requests: int
    """The number of attempts that hold a reservation on the worker."""
    endpoint: Endpoint
    """The worker's identity and address."""
    incoming_tokens: Mapping[str, int]
    """Internal: the tokens of KV that each prefill worker is yet to send. Use `Demand.contending`."""

    @property
    def name(self) -> str:
        """The worker's name, which is `endpoint.name`."""
        return self.endpoint.name


class Demand(Struct, frozen=True, gc=False):
    """What a routing policy is choosing a worker for: one role of one request."""

    role: Role
    """The role to fill."""
    task: Task
    """What the request asks for."""
    source: Candidate | None
    """The worker that was chosen for the role before this one, or None for the first role."""
    prefix_match: Match
    """Internal: which workers have how much of the prompt. Use `cached` and `holders`."""

    def cached(self, worker: Candidate, *, tier: Tier = "device", common: bool = True) -> int:
        """Return how many of the prompt's leading tokens a worker has cached, or is computing for another request.

        Args:
            worker: One of the candidates.
            tier: The cache tier to look in: `"device"`, `"host"` or `"disk"`.
            common: If false, leave out a common prefix, which is one that 4 of the last 16 other prompts had too.

        Returns:
            A number of tokens, at most the prompt's length. It is 0 if the request has no `block_hashes`.
        """
        blocks = self.prefix_match.blocks_on(worker.key, tier) - (0 if common else self.prefix_match.common_blocks)
        return min(blocks * (worker.endpoint.block_tokens or 0), self.task.prompt_tokens) if blocks > 0 else 0

    def holders(self, workers: Sequence[Candidate]) -> list[Candidate]:
        """Return the workers that have cached more of the prompt than a common prefix, in any tier.

        This is quicker than calling `cached` for each worker.

        Args:
            workers: The candidates to choose from. Their order is kept.
        """
        holders = self.prefix_match.holders
        return [worker for worker in workers if worker.key in holders] if holders else []

    def contending(self, worker: Candidate) -> int:
        """Return the tokens of KV that prefill workers other than `source` are yet to send to a decode worker.

        This request's KV would share the worker's link with those tokens.

        Args:
            worker: One of the candidates.
        """
        incoming_tokens = worker.incoming_tokens
        return (
            sum(incoming_tokens.values()) - incoming_tokens.get(self.source.key, 0)
            if incoming_tokens and self.source
            else 0
        )


Policy = Callable[[Sequence[Candidate], Demand], Candidate]
"""A pure function that returns one of the candidates. It runs under the node's lock."""


def round_robin(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    """Pick the worker that has gone longest without a request."""
    return min(workers, key=_turn)


def least_load(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    """Pick the worker with the lowest score."""
    return workers[0]


def kv_affinity(
    *,
    cache_credit: float = CACHE_CREDIT,
    host_share: float = HOST_SHARE,
    disk_share: float = DISK_SHARE,
    contention: float = CONTENTION,
) -> Policy:
    """Return a routing policy that weighs each worker's load against how much of the prompt it has cached.

    The policy picks the worker with the lowest cost. The cost is the worker's score, less a credit for cached tokens,
    plus a charge for contention on its link. `policy="kv-affinity"` is this policy with the defaults.

    A prefix that 4 of the last 16 other prompts had too earns no credit. Such a prefix is worth computing once on
    every worker, and otherwise the first worker to cache it would get every request.

    Args:
        cache_credit: The credit for each token of the prompt that the worker has cached on its device.
        host_share: The share of that credit for a token that is only in host memory. A good share is the part of a
            token's prefill time that onboarding it saves.
        disk_share: The share of that credit for a token that is only on disk.
        contention: The charge for each token of KV that other prefill workers are yet to send to the worker. It keeps
            transfers from queueing on one decode worker's link.

    Returns:
        A policy to pass as a coordinator's `policy`.

    Raises:
        ValueError: `cache_credit` or `contention` is negative or not finite, or a share is not from 0 to 1.
    """
    if not (0 <= cache_credit < math.inf and 0 <= contention < math.inf):
        raise ValueError(f"cache_credit and contention must be numbers from 0 up, not {cache_credit} and {contention}")
    if not (0 <= host_share <= 1 and 0 <= disk_share <= 1):
        raise ValueError(f"host_share and disk_share must be from 0 to 1, not {host_share} and {disk_share}")
    return _KvAffinity(cache_credit, host_share, disk_share, contention)


@dataclass(frozen=True)
class _KvAffinity:
    """The policy that `kv_affinity` returns. It is a class because a sweep pickles it for other processes."""

    cache_credit: float
    host_share: float
    disk_share: float
    contention: float

    def __str__(self) -> str:
        return f"kv-affinity({', '.join(f'{weight:g}' for weight in astuple(self))})"

    def __call__(self, workers: Sequence[Candidate], demand: Demand) -> Candidate:
        shares: dict[Tier, float] = {"device": 1, "host": self.host_share, "disk": self.disk_share}
        tiers: list[Tier] = [tier for tier, bits in demand.prefix_match.bits.items() if bits or tier == "device"]

        def cost(worker: Candidate) -> float:
            saved = reach = 0
            for tier in tiers:
                if (tokens := demand.cached(worker, tier=tier, common=False)) > reach:
                    saved, reach = saved + shares[tier] * (tokens - reach), tokens
            return worker.score + self.contention * demand.contending(worker) - self.cache_credit * saved

        best = min([workers[0], *demand.holders(workers)], key=cost)
        lowest = cost(best)
        # A worker that holds none of the prompt costs at least its score, and the workers are sorted by score.
        for worker in workers:
            if worker.score >= lowest:
                break
            if (own := cost(worker)) < lowest:
                best, lowest = worker, own
        return best


POLICIES: dict[str, Policy] = {"round-robin": round_robin, "least-load": least_load, "kv-affinity": kv_affinity()}
"""The built-in policies, by the names that users give."""


def routes_by_cache(policy: Policy) -> bool:
    """Return whether a policy may look at the workers' caches. Only then does the coordinator ask for reports."""
    return unwrap(policy) not in (round_robin, least_load)
