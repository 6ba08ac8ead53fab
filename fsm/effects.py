"""The effects that a machine's `react`, `entered` and `owes` functions can yield."""

from typing import Any

from ..events.event import Event, Message
from .machine import Machine
from .table import Effect

NODE = "node"
"""Stands in place of a machine's name in a message that is for the node itself."""


class Submit(Effect):
    """An effect that gives an event to an entity on this node.

    The event is stepped at once, and is stored in the same batch as its cause. One event may lead to 1,000,000 others;
    past that, the entity that asks for more fails.
    """

    machine: Machine[Any] | str
    """The machine of the entity that gets the event, or that machine's name."""
    key: str
    """The key of the entity that gets the event."""
    event: Event
    """The event to step."""


class Send(Effect):
    """An effect that sends a message to an entity on another node. The message may be lost, repeated or late."""

    to: str
    """The node to send to. An address or a name reaches whichever incarnation has it. A peer id, such as a message's
    `sender`, reaches only that incarnation.
    """
    machine: Machine[Any] | str
    """The machine of the entity that gets the message, or that machine's name."""
    key: str
    """The key of the entity that gets the message."""
    message: Message
    """The message. The other node accepts only subclasses of `Message`."""


class Work(Effect, kw_only=True):
    """An effect that runs one of the node's effect handlers. Subclass it and annotate its fields.

    The handler is given in `Node(effects={WorkType: handler})`, and runs on one of 32 threads. An event that it returns
    is submitted to the entity that asked for the work. An exception becomes `WorkFailed`, which fails the entity unless
    the machine has an edge for it. A repeat of the work never starts while the first is running.
    """

    id: str = ""
    """An id that the node fills in. It is the same on a re-send and after a restart, so a handler can recognize a
    repeat.
    """
