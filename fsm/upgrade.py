"""`Upgrade`, and the decoding of events and data that earlier code has stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from msgspec import Raw, msgpack

from ..events.codec import UNREADABLE, encode
from ..events.event import TAG_FIELD
from .compiler import refuse_async

T = TypeVar("T")

Converter = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Upgrade:
    """One change to the shape of what a machine has stored. Add it to the end of `Machine(upgrades=[...])`.

    It converts what was stored before it was added, and never what was stored afterwards.
    """

    data: Converter | None = None
    """A function that takes an entity's stored data as a dict, and returns the dict in the new shape."""
    event: Converter | None = None
    """A function that does the same for every stored event of the machine. The event's tag is under `"@"`."""
    states: Mapping[str, str] = field(default_factory=dict[str, str])
    """For each state that is renamed or retired, the state that its entities are in from now on."""
    retired_events: Sequence[str] = ()
    """The tags of the events that the machine no longer has. Followers and `read_log` give them as dicts."""

    def __post_init__(self) -> None:
        refuse_async("an upgrade", data=self.data, event=self.event)
        if isinstance(self.retired_events, str):
            object.__setattr__(self, "retired_events", (self.retired_events,))


def pending_upgrades(upgrades: Sequence[Upgrade], done: int) -> Sequence[Upgrade]:
    """Return the upgrades for what was stored after `done` of them. Raises `ValueError` if there are too few."""
    if done > len(upgrades):
        raise ValueError(f"it was stored with {done} upgrades=, but the machine has {len(upgrades)}; restore the rest")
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


def decode_stored(stored: bytes | Raw, decode: Callable[[Any], T], kind: str) -> tuple[T, bool]:
    """Decode stored data or a stored event. Return it, and whether it has gained or lost a field.

    Args:
        kind: `"data"` or `"event"`, for the error.

    Raises:
        ValueError: The value does not fit its class. Or it both gains and loses a field, as it would after a renaming.
    """
    remedy = f"add Upgrade({kind}=...) to the machine's upgrades="
    try:
        value = decode(stored)
    except (*UNREADABLE, TypeError) as error:
        or_retire = ", or Upgrade(retired_events=...)" * (kind == "event")
        raise ValueError(f"its {kind} no longer fits its class ({error}); {remedy}{or_retire}") from None
    if (again := encode(value)) == bytes(stored):
        return value, False
    before, after = _field_paths(stored), _field_paths(again)
    if (lost := before - after) and (gained := after - before):
        raise ValueError(
            f"its {kind} has the field {min(lost)}, but {type(value).__name__} has {min(gained)} instead;"
            f" to rename or drop the field, {remedy}"
        )
    return value, before != after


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
    return decode_stored(encoded, decode, "event")[0]


def _field_paths(encoded: bytes | Raw) -> set[str]:
    """Return the dotted path of each field in an encoded value, at any depth."""

    def paths(value: Raw | bytes, prefix: str) -> Iterator[str]:
        try:
            parts = _decode_container(value)
        except UNREADABLE:  # It is a scalar, or a dict whose keys are structs.
            return
        if isinstance(parts, list):
            for item in parts:
                yield from paths(item, prefix)
        else:
            for name, item in parts.items():
                yield (path := f"{prefix}{name}")
                yield from paths(item, f"{path}.")

    return set(paths(encoded, ""))


_decode_container: Callable[[Any], list[Raw] | dict[Any, Raw]] = msgpack.Decoder(list[Raw] | dict[Any, Raw]).decode
