"""Describes every struct that a log can hold, so that tests notice a change to the stored format."""

import msgspec
from msgspec import inspect

from kvratchet.events import Record
from kvratchet.events.log.snapshot import Snapshot
from kvratchet.fsm.outcome import FullRecord
from kvratchet.fsm.table import Entity
from kvratchet.runtime.services import BUILT_IN

REQUIRED, SENDER = "(required)", ["sender", ""]


def stored_shapes():
    """Return each stored struct's fields and their defaults, in order, by the path that leads to the struct."""
    roots = {"record": Record, "snapshot": Snapshot, "entity": Entity, "full record": FullRecord}
    for machine in BUILT_IN:
        roots[f"{machine.name} data"] = type(machine.initial_data)
        roots |= {f"{machine.name} {event.__struct_config__.tag}": event for event in machine.events}
    return dict(shape for name, root in sorted(roots.items()) for shape in _shapes(name, inspect.type_info(root)))


def _shapes(path, kind):
    if isinstance(kind, inspect.StructType):
        path += f" {kind.tag}" if kind.tag and not path.endswith(f" {kind.tag}") else ""
        yield path, [[field.encode_name, _default(field)] for field in kind.fields]
        for field in kind.fields:
            yield from _shapes(f"{path}.{field.encode_name}", field.type)
    for attribute in ("types", "item_types", "item_type", "value_type"):
        inner = getattr(kind, attribute, ())
        for each in inner if isinstance(inner, tuple) else [inner]:
            yield from _shapes(path, each)


def _default(field):
    if field.required:
        return REQUIRED
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return msgspec.json.decode(msgspec.json.encode(default))
