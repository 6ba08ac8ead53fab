"""Cases of rooms alone, between nodes that have no coordinator."""

import random

from msgspec import Struct

from .serving_cases import BUSY_S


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


def draw_transfers(rng: random.Random, names: list[str]) -> tuple[Transfer, ...]:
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
