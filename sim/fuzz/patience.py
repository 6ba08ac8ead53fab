"""How long anything may take once all faults have healed."""

from collections.abc import Callable

from ..world import World

PROMPT_S = 100
"""A longer wait is a hang that one of the long deadlines would hide."""


def run_patiently(world: World, until: Callable[[], object]) -> None:
    end = world.now() + PROMPT_S
    while not until() and world.now() <= end:
        world.run(1)
