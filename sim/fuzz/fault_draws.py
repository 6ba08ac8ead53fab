"""Draws the faults of a case."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from ..faults import (
    Cancel,
    Crash,
    DamageDisk,
    FailLog,
    FailWrites,
    Fault,
    FaultPlan,
    Hang,
    Partition,
    Pause,
    Shutdown,
    Skew,
    SlowWrites,
)
from .leader_cases import MemberSpec
from .serving_cases import BUSY_S


def draw_plan(rng: random.Random, crashable: list[str], kept_up: list[str], odds: float = 0.3) -> FaultPlan:
    """Draw a fault plan that has each kind of fault with the probability `odds`.

    The nodes in `kept_up` never crash, shut down or hang, and their writes have no faults.
    """

    def span(names: list[str]) -> dict[str, object]:
        nodes = tuple(rng.sample(names, min(len(names), rng.choice([1, 1, 1, 2]))))
        return {
            "nodes": nodes,
            "at_s": round(rng.uniform(0.01, BUSY_S), 3),
            "for_s": rng.choice([0.2, 2, 8, 20]),
        }

    everyone = crashable + kept_up
    kinds: list[tuple[Callable[..., Fault], list[str], Callable[[], dict[str, object]]]] = [
        (Crash, crashable, lambda: {"lose_log_tail": rng.random() < 0.5}),
        (Shutdown, crashable, dict),
        (Pause, everyone, dict),
        (Partition, everyone, lambda: {"direction": rng.choice(["both", "in", "out"])}),
        (Skew, everyone, lambda: {"at_s": 0.0, "by_s": rng.uniform(-20_000, 20_000)}),
        (SlowWrites, crashable, lambda: {"by_s": rng.choice([0.3, 3, 8])}),
        (FailWrites, crashable, lambda: {"land_after_s": rng.choice([None, 0.5, 7])}),
        (FailLog, everyone, dict),
        (Cancel, everyone, lambda: {"share": rng.choice([0.5, 1])}),
        (FailWrites, crashable, lambda: {"at_s": 0.0, "for_s": BUSY_S / 2, "land_after_s": 7}),
        (Hang, crashable, dict),
    ]
    faults = [
        kind(**span(names) | options())
        for kind, names, options in kinds
        if rng.random() < odds
        for _ in range(rng.randint(1, 2))
    ]
    return FaultPlan(
        drop=rng.choice([0, 0, 0.05, 0.25]),
        duplicate=rng.choice([0, 0.1, 0.6]),
        delay=rng.choice([0, 0.2, 0.6]),
        max_delay_s=rng.choice([0.3, 3, 8]),
        faults=tuple(faults),
    )


def with_faults(plan: FaultPlan, *more: Fault) -> FaultPlan:
    return replace(plan, faults=(*plan.faults, *more))


def with_restarts(plan: FaultPlan, node: str, rng: random.Random) -> FaultPlan:
    """Restart a node up to three times."""

    def restart() -> Fault:
        kind = rng.choice([Shutdown, Crash, partial(Crash, lose_log_tail=True)])
        return kind(nodes=(node,), at_s=round(rng.uniform(0.3, BUSY_S), 3), for_s=rng.choice([0.01, 0.3, 3]))

    return with_faults(plan, *(restart() for _ in range(rng.randint(1, 3))))


def with_tier_faults(plan: FaultPlan, rng: random.Random, names: Sequence[str]) -> FaultPlan:
    """Add faults of the tiers. They begin later than the other faults, once the tiers have filled."""
    kinds = [partial(DamageDisk, share=0.5), DamageDisk, partial(SlowWrites, by_s=2), FailWrites]
    faults = [
        kind(nodes=(rng.choice(names),), at_s=round(rng.uniform(BUSY_S, 3 * BUSY_S), 3), for_s=2)
        for kind in kinds
        if rng.random() < 0.6
    ]
    return with_faults(plan, *faults)


def with_unnoticed_death(plan: FaultPlan, specs: Sequence[MemberSpec]) -> FaultPlan:
    """Cut the power of the first member to arrive, just before the last one arrives."""
    arrivals = sorted((spec.at_s + spec.steps * spec.step_s, spec.node) for spec in specs)
    cut = Crash(nodes=(arrivals[0][1],), at_s=round(max(0.1, arrivals[-1][0] - 0.05), 3), for_s=2, lose_log_tail=True)
    return with_faults(plan, cut)
