"""The stored form of a snapshot, which can be read without the code of its machines."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder

from ..codec import UNREADABLE
from .store import DamagedLogError, LogError, LogStore


class Section(Struct, frozen=True):
    """The part of a snapshot that holds one machine's entities and describes its states."""

    fingerprint: str
    """The fingerprint of the machine's code when the snapshot was taken."""
    waits_for: dict[str, str]
    """What each state that is not final waits for, by the state's name."""
    unhurried: list[str]
    """The names of the states that have no deadline."""
    open: list[Raw]
    """The open entities, as encoded arrays of up to a few thousand each."""
    tombstones: list[Raw]
    """The closed entities that are still remembered, in the same form."""
    evicted_at: list[float]
    """When each tombstone is due to be evicted."""
    gone: dict[str, int]
    """How many tombstones have been evicted, by state."""
    upgrades: int | None = None
    """How many upgrades a user's machine had. It is None for a built-in machine, and in log format 1."""
    deadlines: dict[str, dict[str, float]] = {}
    """By key and state, the deadlines that a user's functions have computed."""
    meanings: dict[str, str] = {}
    """The enum values, tuple orders and unstored defaults with which a user's machine has stored its values."""
    removed: dict[str, bytes] = {}
    """By key, the encoded values of the fields that a user's data class no longer has."""
    rebuilds: int = 0
    """How often the entities of a user's machine have been rebuilt. A rebuild changes them without any record."""
    is_retired: bool = False
    """Whether the node no longer had the machine. The section then only describes the machine's old events."""


class Snapshot(Struct, frozen=True):
    """A node's whole state after the record `seq`, with one section for each machine's name."""

    node: str
    seq: int
    time: float
    machines: dict[str, Section]


_DECODER = Decoder(Snapshot)


def read_snapshot(store: LogStore, stream: str, seq: int) -> Snapshot:
    """Return the snapshot taken after record `seq`, or raise `DamagedLogError` if it does not verify."""
    try:
        return _DECODER.decode(store.snapshot(stream, seq))
    except UNREADABLE as error:
        where = f"{store.name}: the snapshot of {stream} at record {seq}"
        raise DamagedLogError(f"{where} is unreadable: {error}") from None


def first_readable(
    store: LogStore, stream: str, seqs: Iterable[int], skipping: type[LogError] = DamagedLogError
) -> Snapshot | None:
    """Return the first of the snapshots at `seqs` that can be read without the error `skipping`, if any can."""
    for seq in seqs:
        with suppress(skipping):
            return read_snapshot(store, stream, seq)
    return None


def newest_snapshot(store: LogStore, stream: str) -> Snapshot | None:
    """Return the stream's newest undamaged snapshot, if it has one."""
    while True:
        seqs = store.snapshots(stream)
        try:
            return first_readable(store, stream, reversed(seqs))
        except LogError:
            if store.snapshots(stream) == seqs:  # Otherwise its writer may have just dropped it for a newer one.
                raise


def latest_sections(store: LogStore, stream: str) -> dict[str, Section]:
    """Return the sections of the stream's newest readable snapshot, by machine. They are empty if there is none."""
    snapshot = first_readable(store, stream, reversed(store.snapshots(stream)), skipping=LogError)
    return snapshot.machines if snapshot else {}
