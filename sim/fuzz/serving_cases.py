"""Cases for the coordinator: workers of every role that come and go, and several routers."""

import random
from typing import Literal

from msgspec import Struct

from ...fsm.serving.policies import POLICIES
from ...fsm.serving.worker_protocol import Role
from ..planning.scenario import COORDINATOR

BUSY_S = 3.0
"""The seconds at the start of a case in which most work and most faults begin."""

Disruption = Literal["pause", "trouble", "drain", "close", "device"]

_MIXES: list[list[Role]] = [
    ["prefill", "decode"],
    ["union"],
    ["prefill", "decode", "union"],
    ["encode", "prefill", "decode"],
    ["encode", "prefill", "decode", "union"],
]


class WorkerSpec(Struct, frozen=True, repr_omit_defaults=True):
    """One worker of a case. Times count from the start of each incarnation."""

    name: str
    role: Role
    step_s: float
    max_requests: int | None = None
    starts_at_s: float = 0.0
    followers: int = 0
    follows: str | None = None
    """The worker whose headless follower this is, if any."""
    disruptions: tuple[tuple[Disruption, float, float], ...] = ()
    """What the worker does to its own status, each with when and for how long."""
    finishes_early: bool = False
    """Whether the worker tries to finish a request before its KV has arrived."""
    fails_for_s: float = 0.0
    """For how long after its start the worker fails every request at once."""
    can_prefill: bool = False


class RequestSpec(Struct, frozen=True, repr_omit_defaults=True):
    """One request of a case. Each incarnation of its router submits it."""

    id: int
    router: str
    at_s: float
    prompt_tokens: int
    block_hashes: tuple[int, ...]
    has_image: bool = False
    assign: bool = True
    fails_at: int | None = None
    """The step of its first attempt at which the router, or else a worker, gives up."""
    leaves_after_s: float | None = None
    resumable: bool = False
    priority: int = 0
    max_wait_s: float | None = None


class ServingCase(Struct, frozen=True):
    """The coordinator's settings, routers and workers in one case."""

    policy: str
    max_queue: int
    stall_s: float
    routers: tuple[str, ...]
    """The nodes that submit requests. The coordinator's own node is one of them."""
    workers: tuple[WorkerSpec, ...]
    standbys: tuple[str, ...] = ()
    """The nodes that stand by for the coordinator. If there are any, it has no node of its own."""
    by_name: bool = False
    """Whether workers and routers find the coordinator through discovery, and not by address."""

    def names(self) -> list[str]:
        return [*self.routers, *(worker.name for worker in self.workers)]


def draw_serving(rng: random.Random) -> ServingCase:
    kinds: list[Disruption] = ["pause", "trouble", "drain", "close", "device"]
    churn = rng.choice([0, 0.3, 0.7])

    def worker(name: str, role: Role, followers: int = 0, follows: str | None = None) -> WorkerSpec:
        disruptions: list[tuple[Disruption, float, float]] = [
            (rng.choice(kinds), round(rng.uniform(0, BUSY_S), 2), rng.choice([0.1, 2, 9]))
            for _ in range(2)
            if rng.random() < churn
        ]
        limits = rng.choice([None, None, 1, 2]), rng.choice([0, 0, 0, 1, 8])
        return WorkerSpec(name, role, rng.choice([0.02, 0.4]), *limits, followers, follows, tuple(disruptions))

    workers: list[WorkerSpec] = []
    for role in rng.choice(_MIXES):
        for index in range(rng.choice([1, 1, 2])):
            name, has_follower = f"{role}-{index}", rng.random() < 0.15
            workers.append(worker(name, role, followers=int(has_follower)))
            workers += [worker(f"{name}-follower", role, follows=name)] if has_follower else []
    routers = (COORDINATOR, *(f"router-{index}" for index in range(rng.randint(1, 3))))
    return ServingCase(rng.choice(list(POLICIES)), rng.choice([2, 100]), rng.choice([4, 12]), routers, tuple(workers))


def draw_requests(rng: random.Random, serving: ServingCase) -> tuple[RequestSpec, ...]:
    assigned, leaving, failing = rng.choice([0, 0.5, 1]), rng.choice([0, 0.4]), rng.choice([0, 0.4])

    def request(id: int, router: str) -> RequestSpec:
        blocks, family = rng.randint(0, 4), rng.randrange(3)
        return RequestSpec(
            id,
            router,
            at_s=round(rng.uniform(0, BUSY_S), 2),
            prompt_tokens=16 * blocks + rng.choice([0, 5]),
            block_hashes=tuple(100 * family + block for block in range(blocks)),
            has_image=rng.random() < 0.4,
            assign=rng.random() < assigned,
            fails_at=rng.randrange(4) if rng.random() < failing else None,
            leaves_after_s=round(rng.uniform(0, 1), 2) if rng.random() < leaving else None,
        )

    # Every router counts from 0, so their ids clash.
    return tuple(request(id, router) for router in serving.routers for id in range(rng.randint(1, 3)))
