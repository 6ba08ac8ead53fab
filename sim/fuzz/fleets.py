"""Cases for the coordinator: workers of every role that come and go, and several routers."""

import random
from typing import Literal

from msgspec import Struct

from ...fsm.serving.policies import POLICIES
from ...fsm.serving.worker_protocol import Role
from ..planning.scenario import COORDINATOR

BUSY_S = 3.0
"""The seconds at the start of a case in which most work and most faults begin."""

Upset = Literal["pause", "trouble", "drain", "close", "device"]

_MIXES: list[list[Role]] = [
    ["prefill", "decode"],
    ["union"],
    ["prefill", "decode", "union"],
    ["encode", "prefill", "decode"],
    ["encode", "prefill", "decode", "union"],
]


class Post(Struct, frozen=True, repr_omit_defaults=True):
    """One worker of a case. Times count from the start of each incarnation."""

    name: str
    role: Role
    step_s: float
    max_requests: int | None = None
    starts_at_s: float = 0.0
    followers: int = 0
    follows: str | None = None
    """The worker whose headless follower this is, if any."""
    upsets: tuple[tuple[Upset, float, float], ...] = ()
    """What the worker does to its own status, each with when and for how long."""
    finishes_early: bool = False
    """Whether the worker tries to finish a request before its KV has arrived."""
    fails_for_s: float = 0.0
    """For how long after its start the worker fails every request at once."""


class Order(Struct, frozen=True, repr_omit_defaults=True):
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


class Fleet(Struct, frozen=True):
    """The coordinator's settings, routers and workers in one case."""

    policy: str
    max_queue: int
    stall_s: float
    routers: tuple[str, ...]
    """The nodes that submit requests. The coordinator's own node is one of them."""
    posts: tuple[Post, ...]
    standbys: tuple[str, ...] = ()
    """The nodes that stand by for the coordinator. If there are any, it has no node of its own."""
    by_name: bool = False
    """Whether workers and routers find the coordinator through discovery, and not by address."""

    def names(self) -> list[str]:
        return [*self.routers, *(post.name for post in self.posts)]


def draw_fleet(chance: random.Random) -> Fleet:
    kinds: list[Upset] = ["pause", "trouble", "drain", "close", "device"]
    churn = chance.choice([0, 0.3, 0.7])

    def post(name: str, role: Role, followers: int = 0, follows: str | None = None) -> Post:
        upsets: list[tuple[Upset, float, float]] = [
            (chance.choice(kinds), round(chance.uniform(0, BUSY_S), 2), chance.choice([0.1, 2, 9]))
            for _ in range(2)
            if chance.random() < churn
        ]
        limits = chance.choice([None, None, 1, 2]), chance.choice([0, 0, 0, 1, 8])
        return Post(name, role, chance.choice([0.02, 0.4]), *limits, followers, follows, tuple(upsets))

    posts: list[Post] = []
    for role in chance.choice(_MIXES):
        for index in range(chance.choice([1, 1, 2])):
            name, has_follower = f"{role}-{index}", chance.random() < 0.15
            posts.append(post(name, role, followers=int(has_follower)))
            posts += [post(f"{name}-follower", role, follows=name)] if has_follower else []
    routers = (COORDINATOR, *(f"router-{index}" for index in range(chance.randint(1, 3))))
    return Fleet(chance.choice(list(POLICIES)), chance.choice([2, 100]), chance.choice([4, 12]), routers, tuple(posts))


def draw_orders(chance: random.Random, fleet: Fleet) -> tuple[Order, ...]:
    assigned, leaving, failing = chance.choice([0, 0.5, 1]), chance.choice([0, 0.4]), chance.choice([0, 0.4])

    def order(id: int, router: str) -> Order:
        blocks, family = chance.randint(0, 4), chance.randrange(3)
        return Order(
            id,
            router,
            at_s=round(chance.uniform(0, BUSY_S), 2),
            prompt_tokens=16 * blocks + chance.choice([0, 5]),
            block_hashes=tuple(100 * family + block for block in range(blocks)),
            has_image=chance.random() < 0.4,
            assign=chance.random() < assigned,
            fails_at=chance.randrange(4) if chance.random() < failing else None,
            leaves_after_s=round(chance.uniform(0, 1), 2) if chance.random() < leaving else None,
        )

    # Every router counts from 0, so their ids clash.
    return tuple(order(id, router) for router in fleet.routers for id in range(chance.randint(1, 3)))
