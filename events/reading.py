"""Batches back into records."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.msgpack import Decoder

from .codec import UNREADABLE
from .log import Batch, DamagedLogError, LogStore
from .record import Record
from .sqlite_log import SqliteLog

T = TypeVar("T")

UNDECODED_EVENTS = Decoder(list[Record[Raw]])
EVENTS_AS_DICTS = Decoder(list[Record[dict[str, Any]]])


def read_stream(
    store: LogStore, stream: str, decoder: Decoder[list[Record[T]]]
) -> Iterator[tuple[Batch, list[Record[T]]]]:
    """A stream from its first record on. Raises `DamagedLogError` at a gap or an unreadable batch."""
    next_seq = 1
    for batch in store.batches(stream):
        if batch.first_seq != next_seq:
            raise DamagedLogError(f"{store.name}: {stream} goes on at record {batch.first_seq} where {next_seq} is due")
        try:
            records = decoder.decode(batch.payload)
        except UNREADABLE as error:
            raise DamagedLogError(
                f"{store.name}: the batch of {stream} that starts at record {next_seq} is unreadable: {error}"
            ) from None
        next_seq += len(records)
        yield batch, records


def read_store(store: LogStore) -> Iterator[Record[dict[str, Any]]]:
    for stream in store.streams():
        for _, records in read_stream(store, stream, EVENTS_AS_DICTS):
            yield from records


def read_log(path: str | os.PathLike[str]) -> Iterator[Record[dict[str, Any]]]:
    """Every record of a log, node by node. An event comes as a dict, with its tag under `"@"`."""
    with closing(SqliteLog(path, "read")) as store:
        yield from read_store(store)
