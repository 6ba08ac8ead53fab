"""Checks that a step never moves an entity backwards, and that a failed entity keeps its first cause."""

from typing import Any

from ...fsm import FAILED, Entity, Machine


def broken_rule(machine: Machine[Any], before: Entity[Any], after: Entity[Any]) -> str | None:
    """Return how a step from `before` to `after` breaks those rules, or None if it does not."""
    subject = f"{machine.name} {after.key}"
    if machine.ranks[after.state] < machine.ranks[before.state]:
        return f"{subject} fell from {before.state} to {after.state}"
    if before.state == FAILED and (after.state, after.failure) != (FAILED, before.failure):
        return f"{subject} had failed with {before.failure}, and is now {after.state} with {after.failure}"
    if (after.state == FAILED) != (after.failure is not None):
        return f"{subject} is {after.state} with the cause {after.failure}"
    return None
