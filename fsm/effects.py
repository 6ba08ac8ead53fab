"""The effects that a machine's `react`, `entered` and `owes` functions can yield."""

import hashlib
from functools import cache
from inspect import get_annotations
from typing import Any

from msgspec import NODEFAULT, UNSET, Struct, structs

from ..events.codec import encode
from ..events.event import Event, Message
from .compiler import DefinitionError
from .machine import Machine
from .table import Data, Effect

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
    """An instance of a subclass of `Message`. If a value does not fit its annotation, the sending entity fails."""


class Work(Effect, kw_only=True):
    """An effect that runs one of the node's effect handlers. Subclass it and annotate its fields.

    The handler is given in `Node(effects={WorkType: handler})`. An event that it returns is submitted to the entity
    that asked for the work, and never to a later one under the same key. An exception becomes `WorkFailed`, unless the
    entity has left the state in which it asked. That event fails the entity, unless the machine has an edge for it.

    One entity's work runs one piece at a time, in the order in which it was yielded. `owes` does not repeat a piece
    that is still waiting or running.
    """

    id: str = ""
    """An id that the node fills in. It is the same on a re-send and after a restart, so a handler can recognize a
    repeat. A subclass cannot have a field of this name.
    """

    def __init_subclass__(cls) -> None:
        if "id" in get_annotations(cls):
            raise DefinitionError(f"{cls.__name__}.id would be overwritten with the work's own id; rename that field")


def work_digest(work: Work) -> str:
    """Return the part of a work's id that stands for its content. Handlers store ids, so it must never change."""
    return hashlib.sha256(encode((type(work).__name__, _without_defaults(work)))).hexdigest()[:12]


def _without_defaults(value: Any) -> Any:
    """Leave out the fields that have their default, so that a new field does not change the id of work under way."""
    kind = value.__class__
    if issubclass(kind, Struct) and not (config := kind.__struct_config__).array_like:
        omits = config.omit_defaults or issubclass(kind, Data | Event)
        kept = {
            name: _without_defaults(field)
            for (name, default), field in zip(_defaults_of(kind), structs.astuple(value), strict=True)
            if not (field is UNSET or (omits and _is_default(field, default)))
        }
        return kept if config.tag is None else {config.tag_field: config.tag, **kept}
    if issubclass(kind, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    if issubclass(kind, set | frozenset):  # The order of a set differs between processes.
        return sorted(value, key=encode)
    return [*map(_without_defaults, value)] if issubclass(kind, list | tuple) else value


@cache
def _defaults_of(kind: Any) -> list[tuple[str, object]]:
    """Return the stored name and the default of each field of a struct.

    `structs.fields` would evaluate the annotations, which may name types that are imported only for a type checker.
    """
    names, defaults = kind.__struct_encode_fields__, kind.__struct_defaults__
    return list(zip(names, [NODEFAULT] * (len(names) - len(defaults)) + list(defaults), strict=True))


def _is_default(value: Any, default: object) -> bool:
    is_empty = value.__class__ in (list, dict, set) and not value
    return value is default or (is_empty and value.__class__ is getattr(default, "factory", None))
