"""The settings of a node that its services need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..events.event import Event
from ..fsm.room.sharding import RankLayout
from ..transports.plugin import Transport
from .core.failure_log import FailureLog

WorkHandlers = Mapping[type[Any], Callable[[Any], Event | None]]


@dataclass(frozen=True)
class NodeOptions:
    """The checked arguments of a `Node`, as each service gets them."""

    layout: RankLayout
    leader: str | None
    """The address or the name of rank 0, on every other rank."""
    transport: Transport
    effects: WorkHandlers
    failure_log: FailureLog | None
    """Reports failed entities to Python's `logging`. A simulated node has none."""
