"""Fixtures for the scenarios. Each scenario ends with the world's own check of all invariants."""

import pytest
from sim_helpers import Side

from kvratchet.sim import World


@pytest.fixture
def world(request):
    allowed = ["block_leak"] if request.node.get_closest_marker("keeps_blocks") else []
    with World(fences=getattr(request, "param", True), allow=allowed) as world:
        yield world


@pytest.fixture
def p(world):
    return Side(world, "p")


@pytest.fixture
def d(world):
    return Side(world, "d")
