"""The interface of a log store, its errors, and the batch in which it stores records."""

import hashlib
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from ..codec import encode, encode_leniently
from ..errors import KvratchetError
from ..record import Record
from .key_index import index_hashes

SNAPSHOT_EVERY_BYTES = 8 * 2**20

Mode = Literal["read", "write", "durable"]
"""How a log is opened. In `"durable"` mode, each write is synced before it returns."""

_ROW_BYTES = 64
"""About how many bytes a store spends on a batch, in addition to its contents."""
_ARRAY_16, _ARRAY_32 = b"\xdc", b"\xdd"
_HEADER_BYTES = {_ARRAY_16: 3, _ARRAY_32: 5}
"""The length of a MessagePack array's header, by its first byte. A short array's header is one byte."""


class LogError(KvratchetError):
    """A log could not be opened, read or written.

    While a node's log cannot be written, calls that would start new work raise this error with the cause. The node
    keeps its records in memory and retries, and `Node.dump_log` can save them to a new log.

    Opening a node raises it too if another running node has the same name in that log, if the log does not fit the
    node's machines, or if the node seems to have been renamed.
    """


class DamagedLogError(LogError):
    """A log opens, but a batch or a snapshot in it is missing, unreadable or fails its checksum."""


class DeposedError(LogError):
    """Another node has taken the stream over, so this one will never write to it again."""


class DroppedError(LogError):
    """Retention has dropped records that a reader had yet to read."""


class Position(Struct, frozen=True):
    """How far a follower has read a stream."""

    seq: int
    keep_bytes: float
    """How much more than usual retention may keep for this follower."""


class RecordBatch(Struct, frozen=True, gc=False):
    """Consecutive records of one stream, which are stored together or not at all."""

    stream: str
    first_seq: int
    count: int
    payload: bytes
    """The records, as a MessagePack array."""
    topics: bytes = b""
    """The batch's hashes from `key_index`. If it is empty, the batch is not indexed and may mention any key."""

    @staticmethod
    def of(stream: str, records: Sequence[Record[Any]], *, indexed: bool = False) -> "RecordBatch":
        """Encode records as a batch, with topics if `indexed` is true."""
        topics = index_hashes(records) if indexed else b""
        return RecordBatch(stream, records[0].seq, len(records), encode_leniently(records), topics)

    @staticmethod
    def joined(batches: Sequence["RecordBatch"]) -> "RecordBatch":
        """Merge consecutive batches into one, without decoding their records."""
        count = sum(batch.count for batch in batches)
        payload = b"".join([_ARRAY_32, count.to_bytes(4), *(batch.body() for batch in batches)])
        return RecordBatch(
            batches[0].stream, batches[0].first_seq, count, payload, b"".join([batch.topics for batch in batches])
        )

    def body(self) -> memoryview:
        """Return the encoded records, without the header of their MessagePack array."""
        return memoryview(self.payload)[_HEADER_BYTES.get(self.payload[:1], 1) :]

    @property
    def last_seq(self) -> int:
        return self.first_seq + self.count - 1

    @property
    def stored_bytes(self) -> int:
        """About how many bytes the batch takes in a store."""
        return len(self.payload) + len(self.topics) + _ROW_BYTES

    def checksum(self) -> int:
        return checksum_of(self.payload, self.stream, self.first_seq, self.count, self.topics)


def checksum_of(payload: bytes, *other_columns: object) -> int:
    """Return the CRC-32 of a row's payload and its other columns."""
    return zlib.crc32(payload, zlib.crc32(encode(other_columns)))


class LogStore(Protocol):
    """The interface of every log: streams of record batches and snapshots, with one writer for each stream."""

    name: str
    """What to call the log in an error message."""
    is_indexed: bool
    """Whether the store uses batches' topics, so that a writer should compute them."""
    snapshot_every_bytes: float
    """How many bytes of records a writer should store between two snapshots, at least."""

    @abstractmethod
    def append(self, batches: Sequence[RecordBatch]) -> None:
        """Store all of the batches or none of them.

        An append that raises `LogError` may still have committed, so a retry must pass exactly the same batches.
        """

    @abstractmethod
    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        """Store the state after record `seq`. The store may then drop whatever precedes any of its snapshots.

        `span_bytes` is the size of the batches that were stored since the previous snapshot.
        """

    @abstractmethod
    def streams(self) -> list[str]:
        """Return the names of the streams."""

    @abstractmethod
    def truncated_through(self, stream: str) -> int:
        """Return the `seq` of the last record that retention has dropped, or 0."""

    @abstractmethod
    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        """Yield the batches that end after record `after`. With `topics`, those with none of them may be left out."""

    @abstractmethod
    def snapshots(self, stream: str) -> list[int]:
        """Return the `seq` of each snapshot, in ascending order."""

    @abstractmethod
    def snapshot(self, stream: str, seq: int) -> bytes:
        """Return the encoded snapshot that was taken after record `seq`."""

    @abstractmethod
    def positions(self, stream: str) -> dict[str, Position]:
        """Return the position of each of the stream's followers, by name."""

    @abstractmethod
    def save_position(self, stream: str, follower: str, position: Position | None) -> None:
        """Store a follower's position, or delete it with None. Retention keeps the records after a position."""

    @abstractmethod
    def close(self) -> None:
        """Release whatever the store has open."""


@runtime_checkable
class Leased(Protocol):
    """A log that several hosts share, in which a lease decides who may write a stream.

    Time only decides when a lease may be taken over. Safety comes from the epoch, which rises with each new lease: the
    store rejects writes that carry an older one.
    """

    epoch: int
    """The epoch of our lease, or 0 before we have one."""

    def acquire(self, stream: str, holder: str, lease_s: float) -> float:
        """Take the lease and return 0, or return the seconds that it has left if another node holds it."""
        ...

    def renew(self) -> None:
        """Extend our lease. Like any write, this raises `DeposedError` once another node has taken the lease."""


class Digest:
    """A hash of records that does not depend on how they were batched or how streams interleave."""

    def __init__(self) -> None:
        self._streams: defaultdict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, batch: RecordBatch) -> None:
        self._streams[batch.stream].update(batch.body())

    def hex(self) -> str:
        return hashlib.sha256(b"".join(sorted(s.digest() for s in self._streams.values()))).hexdigest()
