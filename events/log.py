"""What every log store has in common: streams of checksummed batches, one writer each."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from .codec import encode
from .record import Record

_ARRAY_16, _ARRAY_32 = b"\xdc", b"\xdd"
_HEADER_BYTES = {_ARRAY_16: 3, _ARRAY_32: 5}


class LogError(Exception):
    """A log could not be opened, read or written."""


class DamagedLogError(LogError):
    """A log opens, but what it holds does not verify."""


class Batch(Struct, frozen=True, gc=False):
    """Consecutive records of one stream, stored all or not at all."""

    stream: str
    first_seq: int
    count: int
    payload: bytes

    @staticmethod
    def of(stream: str, records: Sequence[Record[Any]]) -> "Batch":
        return Batch(stream, records[0].seq, len(records), encode(records))

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch":
        count = sum(batch.count for batch in batches)
        payload = b"".join([_ARRAY_32, count.to_bytes(4), *(batch.body() for batch in batches)])
        return Batch(batches[0].stream, batches[0].first_seq, count, payload)

    def body(self) -> memoryview:
        """The records, without the header of their MessagePack array."""
        return memoryview(self.payload)[_HEADER_BYTES.get(self.payload[:1], 1) :]

    @property
    def last_seq(self) -> int:
        return self.first_seq + self.count - 1

    def checksum(self) -> int:
        return zlib.crc32(self.payload, zlib.crc32(encode((self.stream, self.first_seq, self.count))))


class LogStore(Protocol):
    name: str
    """What to call it in an error."""

    def append(self, batches: Sequence[Batch]) -> None:
        """Stores all of them or, raising `LogError`, none."""

    def streams(self) -> list[str]: ...

    def batches(self, stream: str) -> Iterator[Batch]: ...

    def close(self) -> None: ...


class Digest:
    """A hash of records that does not depend on how they were batched or how streams interleave."""

    def __init__(self) -> None:
        self._streams: dict[str, Any] = {}

    def add(self, batch: Batch) -> None:
        if batch.stream not in self._streams:
            self._streams[batch.stream] = hashlib.sha256()
        self._streams[batch.stream].update(batch.body())

    def hex(self) -> str:
        return hashlib.sha256(b"".join(sorted(s.digest() for s in self._streams.values()))).hexdigest()
