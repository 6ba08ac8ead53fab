"""`Upgrade`, and the decoding of events and data that earlier code has stored."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from msgspec import Raw, msgpack

from ..events.codec import UNREADABLE, encode
from ..events.event import TAG_FIELD
from .compiler import DefinitionError, check_functions
from .encoded_fields import fields_of
from .frozen import set_dataclass_defaults

T = TypeVar("T")

Converter = Callable[[dict[str, Any]], dict[str, Any]]

ROLLBACK_ADVICE = "If you are going back to older code, copy what it lacks from the newer code"

_NO_PATHS = frozenset[str]()


@dataclass(frozen=True, slots=True, kw_only=True)
class Upgrade:
    """One change to the shape of what a machine has stored. Add it to the end of `Machine(upgrades=[...])`.

    It converts what was stored before it was added, and never what was stored afterwards.
    """

    data: Converter | None = None
    """A function that takes an entity's stored data as a dict, and returns the dict in the new shape.

    The dict also has the values of fields that were removed from the class. Leave one out to erase it.
    """
    event: Converter | None = None
    """A function that does the same for every stored event of the machine. The event's tag is under `"@"`."""
    states: Mapping[str, str] = field(default_factory=dict[str, str])
    """For each state that is renamed or retired, the state that its entities are in from now on."""
    retired_events: Sequence[str] = ()
    """The tags of the events that the machine no longer has. Followers and `read_log` give them as dicts."""
    changed_fields: Sequence[str] = ()
    """The fields whose enum you have renumbered, or whose named tuple you have reordered.

    Also name a field after you give a removed enum member's number to a new member, or change a default in a class with
    `omit_defaults=True`. Write `"data.size"` for a field of the data, and `"Placed.size"` for a field of an event. Your
    `data` or `event` function must convert these fields. If no stored value needs to change, pass `data=dict` or
    `event=dict` as that function.
    """

    def __post_init__(self) -> None:
        check_functions("an upgrade", data=self.data, event=self.event)
        for name in ("retired_events", "changed_fields"):
            if isinstance(single := getattr(self, name), str):
                object.__setattr__(self, name, (single,))
        for name in self.changed_fields:
            if type(name) is not str or "." not in name.strip("."):
                raise DefinitionError(f"changed_fields takes names such as 'data.size' or 'Placed.size', not {name!r}")
            if getattr(self, function := converter_name(name)) is None:
                raise DefinitionError(f"an upgrade with {name!r} in changed_fields needs {function}= to convert it")


def converter_name(changed_field: str) -> str:
    """Return which of an upgrade's functions converts a field such as `data.size` or `Placed.size`."""
    return "data" if changed_field.startswith("data.") else "event"


def pending_upgrades(upgrades: Sequence[Upgrade], done: int) -> Sequence[Upgrade]:
    """Return the upgrades for what was stored after `done` of them. Raises `ValueError` if there are too few."""
    if done > len(upgrades):
        raise ValueError(
            f"the machine lacks upgrade number {len(upgrades) + 1}, which has been applied to the log. An upgrade"
            " cannot be undone, so copy it from the newer code, with the classes that it converts to and the functions"
            " that use them"
        )
    return upgrades[done:]


def upgraded_state(upgrades: Sequence[Upgrade], state: str) -> str:
    for upgrade in upgrades:
        state = upgrade.states.get(state, state)
    return state


def converted(stored: bytes | Raw, converters: Sequence[Converter | None]) -> bytes | Raw:
    """Pass an encoded value through the functions of some upgrades. Raises `ValueError` if one of them fails."""
    for convert in filter(None, converters):
        try:
            if not isinstance(value := cast(object, convert(msgpack.decode(stored))), dict):
                raise TypeError(f"it must return a dict, not {value!r}")
            stored = encode(value)
        except Exception as error:
            raise ValueError(f"its upgrade raises {error!r}") from error
    return stored


def decode_stored(
    stored: bytes | Raw, original: bytes | Raw, decode: Callable[[Any], T], kind: str, removed: Set[str] = _NO_PATHS
) -> tuple[T, Set[str], Set[str]]:
    """Decode stored data or a stored event. Return it, with the paths of the fields that it has lost and gained.

    Args:
        stored: The value after any upgrades.
        original: The value before them. It is the same object if none has converted it.
        kind: `"data"` or `"event"`, for the error.
        removed: The paths of the fields that an earlier change has removed. They are not taken for renamed ones.

    Raises:
        ValueError: The value does not fit its class, or would not read as it was stored.
    """
    try:
        value = decode(stored)
    except (*UNREADABLE, TypeError) as error:
        remedy = _remedy(kind) + ", or Upgrade(retired_events=...)" * (kind == "event")
        raise ValueError(
            f"its {kind} no longer fits its class ({error}). {ROLLBACK_ADVICE}. Otherwise, {remedy}"
        ) from None
    set_dataclass_defaults(value)
    if (again := encode(value)) == bytes(stored):
        return value, _NO_PATHS, _NO_PATHS
    before, after = fields_of(stored), fields_of(again)
    lost, gained = before.keys() - after.keys(), after.keys() - before.keys()
    if gained and (renamed := lost - removed):
        raise ValueError(
            f"its {kind} has the field {min(renamed)}, but {type(value).__name__} has {min(gained)} instead."
            f" {ROLLBACK_ADVICE}. Otherwise, to rename or drop the field, {_remedy(kind)}"
        )
    unconverted = before.keys() - lost
    if stored is not original:
        earlier = fields_of(original)
        if dropped := (gained - removed) & earlier.keys():
            raise ValueError(
                f"its upgrade leaves out the field {min(dropped)}, which would fall back to its default; return the"
                " field from the upgrade's function"
            )
        unconverted = {path for path in unconverted if earlier.get(path) == before[path]}
    if altered := [path for path in unconverted if not _is_kept(before[path], after[path])]:
        raise ValueError(f"the field {min(altered)} of its {kind} would not read as it was stored; {_remedy(kind)}")
    return value, lost, gained


def _remedy(kind: str) -> str:
    return f"add Upgrade({kind}=...) to the machine's upgrades="


def decode_if_unchanged(stored: list[Raw], kind: type[T]) -> list[T] | None:
    """Decode many values at once. Return None unless each of them would be stored again exactly as it is."""
    encoded = encode(stored)
    try:
        values: list[T] = msgpack.decode(encoded, type=cast(Any, list)[kind])
    except Exception:  # A class's `__post_init__` may raise anything for a value that a later record replaces.
        return None
    for value in values:
        set_dataclass_defaults(value)
    return values if encode(values) == encoded else None


def _is_kept(before: Counter[object], after: Counter[object]) -> bool:
    """Return whether a field reads as it was stored.

    It may gain values, as when one member of a union gains a field that another already has.
    """
    if before <= after:
        return True
    return sorted(map(str, before.elements())) == sorted(map(str, after.elements()))  # A `Decimal` is stored as text.


def read_event(upgrades: Sequence[Upgrade], decode: Callable[[Any], T], stored: Raw, done: int) -> T | dict[str, Any]:
    """Decode an event that was stored after `done` upgrades. A retired event is returned as a dict.

    Raises:
        ValueError: The event does not fit its class.
    """
    encoded: bytes | Raw = stored
    for upgrade in pending_upgrades(upgrades, done):
        if upgrade.retired_events and (fields := msgpack.decode(encoded)).get(TAG_FIELD) in upgrade.retired_events:
            return fields
        encoded = converted(encoded, [upgrade.event])
    return decode_stored(encoded, stored, decode, "event")[0]
