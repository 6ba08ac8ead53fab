"""The stored form of a record of a user's machine, which also holds what the event made of the entity."""

import math

from msgspec import Raw, Struct, msgpack

from ..events.event import Failure
from ..events.record import E, VersionedRecord
from .stored_data import Changes

AT_ONCE = -math.inf


# The log stores these fields by position, so new fields must go last and have defaults.
class Outcome(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An entity after an applied event. A restart takes the entity from here, and runs none of the machine's code.

    Its key and its state are in the record. The fields that it shares with `Entity` mean the same.
    """

    data: Raw
    """The entity's whole data. It is nil if there are `changes`, or if the entity is not kept."""
    since: float
    seq: int
    version: int
    created_seq: int
    evict_at: float | None = None
    """When the entity is forgotten. It is None while the entity is open, and `AT_ONCE` if it leaves no tombstone."""
    failure: Failure | None = None
    parents: tuple[tuple[str, float, int], ...] = ()
    changes: Changes | None = None
    deadlines: dict[str, float] | None = None
    """By state, the length of each deadline that a function computed when the entity entered that state."""
    removed: bytes | None = None
    """The values of the fields that the data's class no longer has. They are stored only with the whole data."""


class FullRecord(VersionedRecord[E], frozen=True, array_like=True, gc=False):
    """A record with the fields that only a user's machine stores. A reader of plain records skips them."""

    outcome: Outcome | None = None
    """It is None if the event was not applied, and in every record of log format 1."""


FULL_RECORDS = msgpack.Decoder(list[FullRecord[Raw]])
