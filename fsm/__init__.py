"""What decides: machines, and the engine that steps them. Nothing here touches the outside world."""

from msgspec.structs import replace

from .compiler import DefinitionError
from .effects import Send, Submit, Work
from .from_graph import from_transitions
from .machine import Machine
from .table import (
    FAILED,
    NEW,
    NO_DEADLINE,
    STAY,
    Data,
    Effect,
    Entity,
    Expired,
    Fail,
    State,
    WorkFailed,
    edge,
    ignore,
    reject,
)

__all__ = [
    "FAILED",
    "NEW",
    "NO_DEADLINE",
    "STAY",
    "Data",
    "DefinitionError",
    "Effect",
    "Entity",
    "Expired",
    "Fail",
    "Machine",
    "Send",
    "State",
    "Submit",
    "Work",
    "WorkFailed",
    "edge",
    "from_transitions",
    "ignore",
    "reject",
    "replace",
]
