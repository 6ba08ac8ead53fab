"""What every log store has in common: streams of checksummed batches, one writer each."""

import hashlib
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from ..codec import encode
from ..errors import KvratchetError
from ..record import Record
from .key_index import index_hashes

SNAPSHOT_EVERY_BYTES = 8 * 2**20

Mode = Literal["read", "write", "durable"]

_ROW_BYTES = 64
"""About what a store spends on a batch, beside its contents."""
_ARRAY_16, _ARRAY_32 = b"\xdc", b"\xdd"
_HEADER_BYTES = {_ARRAY_16: 3, _ARRAY_32: 5}


class LogError(KvratchetError):
    """A log could not be opened, read or written."""


class DamagedLogError(LogError):
    """A log opens, but what it holds does not verify."""


class DeposedError(LogError):
    """Another node has taken the stream over, so this one will never write to it again."""


class RecordBatch(Struct, frozen=True, gc=False):
    """Consecutive records of one stream, stored all or not at all."""

    stream: str
    first_seq: int
    count: int
    payload: bytes
    topics: bytes = b""
    """Empty if it is not indexed, and so may be about anything."""

    @staticmethod
    def of(stream: str, records: Sequence[Record[Any]], *, indexed: bool = False) -> "RecordBatch":
        return RecordBatch(
            stream, records[0].seq, len(records), encode(records), index_hashes(records) if indexed else b""
        )

    @staticmethod
    def joined(batches: Sequence["RecordBatch"]) -> "RecordBatch":
        count = sum(batch.count for batch in batches)
        payload = b"".join([_ARRAY_32, count.to_bytes(4), *(batch.body() for batch in batches)])
        return RecordBatch(
            batches[0].stream, batches[0].first_seq, count, payload, b"".join([batch.topics for batch in batches])
        )

    def body(self) -> memoryview:
        """The records, without the header of their MessagePack array."""
        return memoryview(self.payload)[_HEADER_BYTES.get(self.payload[:1], 1) :]

    @property
    def last_seq(self) -> int:
        return self.first_seq + self.count - 1

    @property
    def stored_bytes(self) -> int:
        return len(self.payload) + len(self.topics) + _ROW_BYTES

    def checksum(self) -> int:
        return checksum_of(self.payload, self.stream, self.first_seq, self.count, self.topics)


def checksum_of(payload: bytes, *other_columns: object) -> int:
    return zlib.crc32(payload, zlib.crc32(encode(other_columns)))


class LogStore(Protocol):
    name: str
    """What to call it in an error."""
    is_indexed: bool
    """Whether it has a use for a batch's topics."""
    snapshot_every_bytes: float

    def append(self, batches: Sequence[RecordBatch]) -> None:
        """Stores all of them or none. After a `LogError` it may be either, so the same ones are offered again."""

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        """`span_bytes` were stored since the one before. It may then drop what lies before any snapshot."""

    def streams(self) -> list[str]: ...

    def truncated_through(self, stream: str) -> int:
        """The last record that it no longer keeps, or 0."""
        ...

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        """Those that begin after that record; with topics, at least those that have one of them."""
        ...

    def snapshots(self, stream: str) -> list[int]:
        """The records after which there is one, in order."""
        ...

    def snapshot(self, stream: str, seq: int) -> bytes: ...

    def close(self) -> None: ...


@runtime_checkable
class Leased(Protocol):
    """A log that several hosts reach. Time only elects a stream's writer; it is the epoch that fences the last one."""

    epoch: int
    """Of our lease, or 0 before we have it."""

    def acquire(self, stream: str, holder: str, lease_s: float) -> float:
        """Takes the lease if it is free, and returns 0. Or else returns the seconds that it has left."""
        ...

    def renew(self) -> None:
        """Raises `DeposedError`, as any write does, once another has the lease."""


class Digest:
    """A hash of records that does not depend on how they were batched or how streams interleave."""

    def __init__(self) -> None:
        self._streams: dict[str, Any] = {}

    def add(self, batch: RecordBatch) -> None:
        if batch.stream not in self._streams:
            self._streams[batch.stream] = hashlib.sha256()
        self._streams[batch.stream].update(batch.body())

    def hex(self) -> str:
        return hashlib.sha256(b"".join(sorted(s.digest() for s in self._streams.values()))).hexdigest()
