"""A policy picks one worker for one role of a request. It is a pure function."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from ..cache.index import Match
from ..worker.protocol import Endpoint, Role, Task

CACHE_CREDIT = 4.0
CONTENTION = 4.0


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

    def cached(self, worker: Candidate) -> int:
        """How many of the prompt's leading tokens that worker has reported as cached."""
        blocks = self._match.blocks_on(worker.key)
        return blocks and min(blocks * (worker.endpoint.block_tokens or 0), self.task.prompt_tokens)

    def contending(self, worker: Candidate) -> int:
        """Tokens of KV that other prefill workers are yet to send to that decode worker, over the same link."""
        arriving = worker._arriving  # pyright: ignore[reportPrivateUsage]
        return sum(arriving.values()) - arriving.get(self.source.key, 0) if arriving and self.source else 0

    @property
    def most_cached(self) -> int:
        """No worker has more."""
        return min(self._match.most_tokens, self.task.prompt_tokens)

    @property
    def common(self) -> int:
        """How many of those are a prefix that at least 4 of the last 16 prompts had too."""
        return min(self._match.common_tokens, self.task.prompt_tokens)


Policy = Callable[[Sequence[Candidate], Demand], Candidate]


def round_robin(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    return min(workers, key=attrgetter("turn"))


def least_load(workers: Sequence[Candidate], demand: Demand) -> Candidate:
    return workers[0]


def kv_affinity(*, credit: float = CACHE_CREDIT, contention: float = CONTENTION) -> Policy:
    """Takes the lowest score less `credit` for each cached token.

    A common prefix earns nothing: it is worth computing once on every worker, or the first to have it would get it all.
    A decode worker also costs `contention` for each token that this request's KV may have to wait behind.
    """
    if not (0 <= credit < math.inf and 0 <= contention < math.inf):
        raise ValueError(f"credit and contention must be numbers from 0 up, not {credit} and {contention}")

    def choose(workers: Sequence[Candidate], demand: Demand) -> Candidate:
        best, lowest, common = workers[0], math.inf, demand.common
        most_credit = credit * (demand.most_cached - common)
        for worker in workers:
            if worker.score - most_credit >= lowest:
                break
            cost = worker.score + contention * demand.contending(worker)
            if most_credit:
                cost -= credit * max(0, demand.cached(worker) - common)
            if cost < lowest:
                best, lowest = worker, cost
        return best

    return choose


POLICIES: dict[str, Policy] = {"round-robin": round_robin, "least-load": least_load, "kv-affinity": kv_affinity()}
BLIND_TO_CACHES = (round_robin, least_load)
