"""What a reaction or a state asks for."""

from typing import Any

from ..events.event import Event, Message
from .machine import Machine
from .table import Effect

NODE = "node"
"""In place of a machine's name: the message is for the node itself."""


class Submit(Effect):
    """An event for an entity on this node. It is stepped at once, in the same batch."""

    machine: Machine[Any] | str
    key: str
    event: Event


class Send(Effect):
    """A message for an entity on another node. It may be lost, repeated or late."""

    to: str
    """A peer; or an address or a name, to reach whichever incarnation has it."""
    machine: Machine[Any] | str
    key: str
    message: Message


class Work(Effect, kw_only=True):
    """A job for one of the node's effect handlers. Subclass it and annotate its fields."""

    id: str = ""
    """Filled in by the node: the same on a re-send and after a restart, so a handler can tell a repeat."""
