"""Cases for a worker group: calls from several loops at once, which raise, are slow, or miss their deadlines."""

import random

from msgspec import Struct

from .fleets import BUSY_S


class Call(Struct, frozen=True, repr_omit_defaults=True):
    """One command, from a loop of its own. Its time counts from each group's start."""

    id: int
    at_s: float
    timeout_s: float
    takes_s: tuple[float, ...]
    """By rank."""
    raising_ranks: tuple[int, ...] = ()


class GroupSetup(Struct, frozen=True):
    nodes: tuple[str, ...]
    """By rank."""
    grace_s: float
    closes_at_s: float | None


def draw_group(chance: random.Random) -> tuple[GroupSetup, tuple[Call, ...]]:
    ranks, raising = range(chance.randint(1, 3)), chance.choice([0, 0.25])

    def call(id: int) -> Call:
        at_s = chance.choice([0, 1, round(chance.uniform(0, BUSY_S), 2), round(chance.uniform(0, 3 * BUSY_S), 2)])
        takes_s = tuple(chance.choice([0, 0, 0, 0.05, 0.3, 2]) for _ in ranks)
        raising_ranks = tuple(rank for rank in ranks if chance.random() < raising)
        return Call(id, at_s, chance.choice([0.2, 1, 5, 30]), takes_s, raising_ranks)

    closes_at_s = round(chance.uniform(0, BUSY_S), 2) if chance.random() < 0.2 else None
    setup = GroupSetup(tuple(f"rank-{rank}" for rank in ranks), chance.choice([0.1, 5]), closes_at_s)
    return setup, tuple(call(id) for id in range(chance.randint(3, 10)))
