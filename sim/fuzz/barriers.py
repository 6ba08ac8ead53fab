"""Cases for a barrier: members that are late, slow, stuck or out of place, and a leader that opens it again."""

import random
from typing import Literal

from msgspec import Struct

from .fleets import BUSY_S

GENERATION = 1

Conduct = Literal["arrives", "sticks", "fails", "arrives and fails"]


class Visit(Struct, frozen=True, repr_omit_defaults=True):
    """One loop on each incarnation of `node`, which joins once for each opening."""

    node: str
    member: str
    at_s: float
    steps: int
    """How often it reports progress."""
    step_s: float
    first_conduct: Conduct = "arrives"
    generation: int = GENERATION


class Opening(Struct, frozen=True, repr_omit_defaults=True):
    after_s: float
    releases_after_s: float | None
    """From the last arrival. With None, it releases before any."""
    lingers_s: float
    gives_up_after_s: float | None = None


class BarrierSetup(Struct, frozen=True):
    nodes: tuple[str, ...]
    """Each is a member too."""
    timeout_s: float
    openings: tuple[Opening, ...]


def draw_barrier(chance: random.Random) -> tuple[BarrierSetup, tuple[Visit, ...]]:
    names = tuple(f"member-{index}" for index in range(chance.choice([1, 2, 2, 3])))
    upsets: list[Conduct] = ["sticks", "fails", "arrives and fails"]

    def opening() -> Opening:
        times = chance.choice([0, 0.5, 2]), chance.choice([None, None, 0, 0.5, 3]), chance.choice([0, 0, 1])
        return Opening(*times, gives_up_after_s=chance.choice([None] * 5 + [1.5]))

    def visit(node: str, member: str, generation: int = GENERATION) -> Visit:
        at_s = chance.choice([0, round(chance.uniform(0, BUSY_S), 2)])
        conduct = chance.choice(upsets) if chance.random() < 0.2 else "arrives"
        return Visit(node, member, at_s, chance.choice([0, 0, 1, 3]), chance.choice([0.1, 1]), conduct, generation)

    visits = [visit(name, name) for name in names]
    for member, generation in ((names[0], GENERATION), ("stranger", GENERATION), (names[-1], GENERATION - 1)):
        if chance.random() < 0.3:
            visits.append(visit(chance.choice(names), member, generation))
    openings = tuple(opening() for _ in range(chance.randint(1, 3)))
    return BarrierSetup(names, chance.choice([2.5, 8]), openings), tuple(visits)
