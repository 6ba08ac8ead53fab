"""A node's whole state after one record. It reads without the code of its machines."""

from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder

from ..codec import UNREADABLE
from .store import DamagedLogError, LogError, LogStore


class Section(Struct, frozen=True):
    """One machine's entities, as arrays of up to some thousands each."""

    fingerprint: str
    """Of the code that made them."""
    waits_for: dict[str, str]
    """By unfinished state."""
    unhurried: list[str]
    """The states that have no deadline."""
    open: list[Raw]
    tombstones: list[Raw]
    evicted_at: list[float]
    gone: dict[str, int]
    """By state, how many were evicted."""


class Snapshot(Struct, frozen=True):
    node: str
    seq: int
    time: float
    machines: dict[str, Section]


_DECODER = Decoder(Snapshot)


def read_snapshot(store: LogStore, stream: str, seq: int) -> Snapshot:
    try:
        return _DECODER.decode(store.snapshot(stream, seq))
    except UNREADABLE as error:
        where = f"{store.name}: the snapshot of {stream} at record {seq}"
        raise DamagedLogError(f"{where} is unreadable: {error}") from None


def described(store: LogStore, stream: str) -> dict[str, Section]:
    """The machines that its writer had, as its newest sound snapshot tells."""
    for seq in reversed(store.snapshots(stream)):
        with suppress(LogError):
            return read_snapshot(store, stream, seq).machines
    return {}
