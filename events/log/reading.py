"""Batches back into records."""

import logging
import os
from collections.abc import Collection, Iterator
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

T = TypeVar("T")

Stored = Record[dict[str, Any]]

UNDECODED_EVENTS = Decoder(list[Record[Raw]])
EVENTS_AS_DICTS = Decoder(list[Stored])

_logger = logging.getLogger("kvratchet")


def read_stream(
    store: LogStore, stream: str, decoder: Decoder[list[Record[T]]], after: int = 0, *, may_skip: bool = False
) -> Iterator[tuple[RecordBatch, list[Record[T]]]]:
    """From the end of one batch on. Raises `DamagedLogError` at a gap or an unreadable batch."""
    for batch in store.batches(stream, after):
        if batch.first_seq != after + 1:
            gap = f"{store.name}: {stream} goes on at record {batch.first_seq} where {after + 1} is due"
            if store.truncated_through(stream) < batch.first_seq - 1:
                raise DamagedLogError(gap)
            if not may_skip:
                raise LogError(f"{gap}, since its writer has dropped those meanwhile; try again")
            _logger.warning("%s, since its writer has dropped those meanwhile", gap)
        after = batch.last_seq
        yield batch, decoded(store, batch, decoder)


def read_store(store: LogStore, names: Collection[str] | None = None) -> Iterator[Stored]:
    """All that is kept, or at least the records that have to do with those names. Damage ends only its own stream."""
    damage: list[str] = []
    for stream in store.streams():
        try:
            if names is None:
                for _, records in read_stream(
                    store, stream, EVENTS_AS_DICTS, store.truncated_through(stream), may_skip=True
                ):
                    yield from records
            else:
                for batch in store.batches(stream, topics=set(map(index_hash, names))):
                    yield from decoded(store, batch, EVENTS_AS_DICTS)
        except DamagedLogError as error:
            damage.append(str(error))
    if damage:
        raise DamagedLogError("; ".join(damage))


def last_writer(log: SqlLog, stream: str) -> str | None:
    """The incarnation that wrote a stream's last record, if it has one."""
    batches = read_stream(log, stream, UNDECODED_EVENTS, log.before_last_batch(stream))
    return next((records[-1].node for _, records in batches), None)


def read_log(path: str | os.PathLike[str]) -> Iterator[Stored]:
    """Every record that a log keeps, node by node. An event comes as a dict, with its tag under `"@"`."""
    with closing(open_log(path, "read")) as store:
        yield from read_store(store)


def decoded(store: LogStore, batch: RecordBatch, decoder: Decoder[list[Record[T]]]) -> list[Record[T]]:
    try:
        return decoder.decode(batch.payload)
    except UNREADABLE as error:
        raise DamagedLogError(
            f"{store.name}: the batch of {batch.stream} that starts at record {batch.first_seq} is unreadable: {error}"
        ) from None
