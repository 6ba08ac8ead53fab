"""One line of the log: an event, and what a machine made of it."""

from typing import Final, Generic, Literal, TypeVar

from msgspec import Struct

Verdict = Literal["applied", "ignored", "rejected"]
APPLIED: Final = "applied"
IGNORED: Final = "ignored"
REJECTED: Final = "rejected"

Cause = tuple[str, int]
"""The `node` and `seq` of another record."""

E = TypeVar("E", covariant=True)


class Record(Struct, Generic[E], frozen=True, array_like=True, gc=False):
    """Stored by position: only ever append fields, and give them defaults."""

    node: str
    """The incarnation that wrote it, as `name#number`."""
    seq: int
    time: float
    machine: str
    key: str
    event: E
    before: str
    after: str
    verdict: Verdict
    reason: str | None = None
    """Why the event was ignored or rejected."""
    cause: Cause | None = None
    """The record that led to this one, on this node or another."""
