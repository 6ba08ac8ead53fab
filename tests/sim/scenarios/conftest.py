"""Fixtures for the scenarios. Each scenario ends with the world's own check of all invariants."""

import pytest
from sim_helpers import Side

from kvratchet.sim import World


@pytest.fixture
def world(request):
    with World(fences=getattr(request, "param", True)) as world:
        yield world


@pytest.fixture
def p(world):
    return Side(world, "p")


@pytest.fixture
def d(world):
    return Side(world, "d")
