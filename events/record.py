"""The record, which is the unit of a log."""

from typing import Final, Generic, Literal, TypeVar

from msgspec import Struct

Verdict = Literal["applied", "ignored", "rejected"]
"""What a machine did with an event."""
APPLIED: Final = "applied"
IGNORED: Final = "ignored"
REJECTED: Final = "rejected"

Cause = tuple[str, int]
"""The `node` and `seq` of another record."""

E = TypeVar("E", covariant=True)


# A record is stored by position, so new fields must go last and have defaults.
class Record(Struct, Generic[E], frozen=True, array_like=True, gc=False):
    """One entry of a log: an event, the entity that received it, and what the entity's machine did with it.

    Records are immutable. Heartbeats and model steps are not recorded, but the changes that they cause are.
    """

    node: str
    """The incarnation of the node that wrote the record, as `name#number`."""
    seq: int
    """The record's number in its node's stream. It counts from 1, and continues across restarts on the same log."""
    time: float
    """When the event was handled, in seconds on the writer's clock."""
    machine: str
    """The name of the entity's machine."""
    key: str
    """The key of the entity."""
    event: E
    """The event. Where its class is not known, as in `read_log`, it is a dict with its tag under `"@"`."""
    before: str
    """The entity's state before the event."""
    after: str
    """The entity's state after the event."""
    verdict: Verdict
    """What the machine did with the event: `"applied"`, `"ignored"` or `"rejected"`."""
    reason: str | None = None
    """Why the event was ignored or rejected. It is None for an applied event."""
    cause: Cause | None = None
    """The `node` and `seq` of the record that led to this one, on this node or another. It is None if there is none."""


class VersionedRecord(Record[E], frozen=True, array_like=True, gc=False):
    """A record as it is stored, with what a reader needs to decode an event of a user's machine."""

    upgrades: int = 0
    """How many upgrades the machine had when the record was written."""
