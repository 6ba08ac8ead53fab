"""Cases in which a leader and its followers run a barrier, a worker group or a tiered cache."""

import random
from typing import Literal

from msgspec import Struct

from .serving_cases import BUSY_S

GENERATION = 1

Behaviour = Literal["arrives", "sticks", "fails", "arrives and fails"]


class MemberSpec(Struct, frozen=True, repr_omit_defaults=True):
    """One barrier member. It is a loop on each incarnation of `node`, and joins once for each opening."""

    node: str
    member: str
    at_s: float
    steps: int
    """How often it reports progress before it arrives."""
    step_s: float
    first_behaviour: Behaviour = "arrives"
    """What it does at the first opening. At the later ones, it arrives."""
    generation: int = GENERATION


class Opening(Struct, frozen=True, repr_omit_defaults=True):
    """What the leader does with one opening of the barrier."""

    after_s: float
    releases_after_s: float | None
    """The seconds from the last arrival to the release. With None, the leader releases before any arrival."""
    lingers_s: float
    """How long the leader keeps the barrier open after its end."""
    gives_up_after_s: float | None = None


class BarrierSetup(Struct, frozen=True):
    """The nodes of a barrier's case, and the openings that its leader makes one after another."""

    nodes: tuple[str, ...]
    """The followers. Each is also the name of a member that the leader expects."""
    timeout_s: float
    openings: tuple[Opening, ...]


def draw_barrier(rng: random.Random) -> tuple[BarrierSetup, tuple[MemberSpec, ...]]:
    """Draw a barrier with members that are late, slow, stuck, duplicated, unexpected or of an old generation."""
    names = tuple(f"member-{index}" for index in range(rng.choice([1, 2, 2, 3])))
    misbehaviours: list[Behaviour] = ["sticks", "fails", "arrives and fails"]

    def opening() -> Opening:
        times = rng.choice([0, 0.5, 2]), rng.choice([None, None, 0, 0.5, 3]), rng.choice([0, 0, 1])
        return Opening(*times, gives_up_after_s=rng.choice([None] * 5 + [1.5]))

    def spec(node: str, member: str, generation: int = GENERATION) -> MemberSpec:
        at_s = rng.choice([0, round(rng.uniform(0, BUSY_S), 2)])
        behaviour = rng.choice(misbehaviours) if rng.random() < 0.2 else "arrives"
        return MemberSpec(node, member, at_s, rng.choice([0, 0, 1, 3]), rng.choice([0.1, 1]), behaviour, generation)

    specs = [spec(name, name) for name in names]
    for member, generation in ((names[0], GENERATION), ("stranger", GENERATION), (names[-1], GENERATION - 1)):
        if rng.random() < 0.3:
            specs.append(spec(rng.choice(names), member, generation))
    openings = tuple(opening() for _ in range(rng.randint(1, 3)))
    return BarrierSetup(names, rng.choice([2.5, 8]), openings), tuple(specs)


class Call(Struct, frozen=True, repr_omit_defaults=True):
    """One command to a worker group, from a loop of its own. `at_s` counts from each start of the group."""

    id: int
    at_s: float
    timeout_s: float
    takes_s: tuple[float, ...]
    """How long the command takes on each rank."""
    raising_ranks: tuple[int, ...] = ()


class GroupSetup(Struct, frozen=True):
    """The settings of a worker group's case."""

    nodes: tuple[str, ...]
    """The node of each rank."""
    grace_s: float
    closes_at_s: float | None


def draw_group(rng: random.Random) -> tuple[GroupSetup, tuple[Call, ...]]:
    """Draw a group, with concurrent calls that may raise, be slow, or miss their deadlines."""
    ranks, raising = range(rng.randint(1, 3)), rng.choice([0, 0.25])

    def call(id: int) -> Call:
        at_s = rng.choice([0, 1, round(rng.uniform(0, BUSY_S), 2), round(rng.uniform(0, 3 * BUSY_S), 2)])
        takes_s = tuple(rng.choice([0, 0, 0, 0.05, 0.3, 2]) for _ in ranks)
        raising_ranks = tuple(rank for rank in ranks if rng.random() < raising)
        return Call(id, at_s, rng.choice([0.2, 1, 5, 30]), takes_s, raising_ranks)

    closes_at_s = round(rng.uniform(0, BUSY_S), 2) if rng.random() < 0.2 else None
    setup = GroupSetup(tuple(f"rank-{rank}" for rank in ranks), rng.choice([0.1, 5]), closes_at_s)
    return setup, tuple(call(id) for id in range(rng.randint(3, 10)))


class Prompt(Struct, frozen=True, repr_omit_defaults=True):
    """One lease on a tiered cache, held by a loop of its own. `at_s` counts from each start of the cache."""

    at_s: float
    hashes: tuple[int, ...]
    step_s: float = 0.0
    spare_blocks: int = 0
    grows: bool = False
    waits_s: float | None = None
    """How long the loop waits for the onboarding before it closes the lease."""


class TierSetup(Struct, frozen=True):
    """The settings of a tiered cache's case."""

    nodes: tuple[str, ...]
    """The node of each rank."""
    device_blocks: int
    host_blocks: int | None
    disk_blocks: int | None
    transfer_timeout_s: float


def draw_tiers(rng: random.Random) -> tuple[TierSetup, tuple[Prompt, ...]]:
    """Draw prompts that share prefixes, and tiers that are too small to hold them all."""
    host, disk = rng.choice([1, 3, 8, 16]), rng.choice([2, 8, 16, 24])
    setup = TierSetup(
        tuple(f"rank-{rank}" for rank in range(rng.randint(1, 3))),
        rng.choice([4, 5, 7]),
        *rng.choice([(host, None), (None, disk), (host, disk)]),
        transfer_timeout_s=rng.choice([1, 1, 30]),
    )

    def prompt() -> Prompt:
        family, branch = rng.randrange(4), rng.randrange(2)
        return Prompt(
            at_s=round(rng.uniform(0, 4 * BUSY_S), 2),
            hashes=(100 * family, 100 * family + 1, 100 * family + 2 + branch)[: rng.choice([1, 2, 3, 3])],
            step_s=rng.choice([0, 0.05, 0.3]),
            spare_blocks=rng.randrange(2),
            grows=rng.random() < 0.3,
            waits_s=rng.choice([None, None, None, 0, 0.05]),
        )

    return setup, tuple(prompt() for _ in range(rng.randint(12, 36)))
