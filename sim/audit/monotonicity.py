"""The rule that gives the project its name, as a check on one step."""

from typing import Any

from ...fsm import FAILED, Entity, Machine


def broken_rule(machine: Machine[Any], before: Entity[Any], after: Entity[Any]) -> str | None:
    subject = f"{machine.name} {after.key}"
    if machine.ranks[after.state] < machine.ranks[before.state]:
        return f"{subject} fell from {before.state} to {after.state}"
    if before.state == FAILED and (after.state, after.failure) != (FAILED, before.failure):
        return f"{subject} had failed with {before.failure}, and is now {after.state} with {after.failure}"
    if (after.state == FAILED) != (after.failure is not None):
        return f"{subject} is {after.state} with the cause {after.failure}"
    return None
