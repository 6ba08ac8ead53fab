"""Reads the batches of a log back into records."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.msgpack import Decoder

from ..codec import UNREADABLE
from ..record import Record
from .key_index import index_hash
from .locations import open_log
from .sql_log import SqlLog
from .store import DamagedLogError, LogError, LogStore, RecordBatch

R = TypeVar("R", bound=Record[Any])

StoredRecord = Record[dict[str, Any]]
"""A record as read without its machine's code: its event is a dict."""

UNDECODED_EVENTS = Decoder(list[Record[Raw]])
EVENTS_AS_DICTS = Decoder(list[StoredRecord])

_logger = logging.getLogger("kvratchet")


def read_stream(
    store: LogStore, stream: str, decoder: Decoder[list[R]], after: int = 0, *, may_skip: bool = False
) -> Iterator[tuple[RecordBatch, list[R]]]:
    """Yield each batch of a stream with its decoded records.

    Args:
        decoder: Decodes a list of records, as `UNDECODED_EVENTS` and `EVENTS_AS_DICTS` do.
        after: The record to start after. It must be the last of a batch, or 0.
        may_skip: Whether to warn and continue, instead of raising, if retention drops records that are still unread.

    Raises:
        DamagedLogError: A batch is missing or unreadable.
        LogError: Retention dropped unread records, or the log cannot be read.
    """
    for batch in store.batches(stream, after):
        if batch.first_seq != after + 1:
            gap = f"{store.name}: {stream} goes on at record {batch.first_seq} where {after + 1} is due"
            if store.truncated_through(stream) < batch.first_seq - 1:
                raise DamagedLogError(gap)
            if not may_skip:
                raise LogError(f"{gap}, since its writer has dropped those meanwhile; try again")
            _logger.warning("%s, since its writer has dropped those meanwhile", gap)
        after = batch.last_seq
        yield batch, decode_batch(store, batch, decoder)


def read_store(
    store: LogStore, names: Collection[str] | None = None, *, after: Mapping[str, int] | None = None
) -> Iterator[StoredRecord]:
    """Yield the records of every stream. With `names`, skip batches that the index shows to mention none of them.

    Records that retention drops meanwhile are skipped. If `after` gives, in place of `names`, the record after which
    each truncated stream is to begin, such a loss raises `LogError` instead.

    Damage ends only its own stream. `DamagedLogError` is raised after the other streams have been read.
    """
    damage: list[str] = []
    for stream in store.streams():
        try:
            if names is None:
                start = store.truncated_through(stream) if after is None else after.get(stream, 0)
                for _, records in read_stream(store, stream, EVENTS_AS_DICTS, start, may_skip=after is None):
                    yield from records
            else:
                for batch in store.batches(stream, topics=set(map(index_hash, names))):
                    yield from decode_batch(store, batch, EVENTS_AS_DICTS)
        except DamagedLogError as error:
            damage.append(str(error))
    if damage:
        raise DamagedLogError("; ".join(damage))


def last_writer(log: SqlLog, stream: str) -> str | None:
    """Return the incarnation that wrote a stream's last record, or None if the stream has no records."""
    batches = read_stream(log, stream, UNDECODED_EVENTS, log.before_last_batch(stream))
    return next((records[-1].node for _, records in batches), None)


def read_log(path: str | os.PathLike[str]) -> Iterator[StoredRecord]:
    """Read every record that a log still keeps, node by node.

    Reading changes nothing, needs none of the machines' code, and works while the log is being written. If retention
    drops records before they are read, the reader logs a warning and continues.

    Args:
        path: A log file, or a `postgresql://` URL.

    Yields:
        Each `Record`, in order within its node. Its `event` is a dict, with the event's tag under `"@"`.

    Raises:
        LogError: The log cannot be opened, has a newer format, or is damaged. It is raised during iteration. A damaged
            batch ends its node's records, and the error that names it comes after the other nodes' records.
    """
    with closing(open_log(path, "read")) as store:
        yield from read_store(store)


def decode_batch(store: LogStore, batch: RecordBatch, decoder: Decoder[list[R]]) -> list[R]:
    """Return a batch's records, or raise `DamagedLogError` if they cannot be decoded."""
    try:
        return decoder.decode(batch.payload)
    except UNREADABLE as error:
        raise DamagedLogError(
            f"{store.name}: the batch of {batch.stream} that starts at record {batch.first_seq} is unreadable: {error}"
        ) from None
