"""Reads the batches of a log back into records."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Protocol, TypeVar

from msgspec import Raw, msgpack
from msgspec.msgpack import Decoder

from ..codec import UNREADABLE
from ..record import Record, VersionedRecord
from .key_index import index_hash
from .locations import open_log
from .snapshot import newest_snapshot
from .sql_log import PAGE_BYTES, SqlLog
from .store import DamagedLogError, DroppedError, LogError, LogStore, RecordBatch

R = TypeVar("R", bound=Record[Any])

StoredRecord = Record[dict[str, Any]]
"""A record as read without its machine's code: its event is a dict."""

UNDECODED_EVENTS = Decoder(list[Record[Raw]])
EVENTS_AS_DICTS = Decoder(list[StoredRecord])
_VERSIONED = Decoder(list[VersionedRecord[Raw]])

_logger = logging.getLogger("kvratchet")


class EventReader(Protocol):
    """What a reader needs of a `Machine`, which belongs to a higher layer."""

    name: str

    def read_event(self, stored: Raw, upgrades: int) -> Any: ...

    def check_events(self, meanings: Mapping[str, str], upgrades: int) -> None: ...


class UnfitEventError(LogError):
    """A stored event no longer fits its class."""


def read_stream(
    store: LogStore, stream: str, decoder: Decoder[list[R]], after: int = 0, *, may_skip: bool = False
) -> Iterator[tuple[RecordBatch, list[R]]]:
    """Yield each batch of a stream with its decoded records.

    Args:
        decoder: Decodes a list of records, as `UNDECODED_EVENTS` and `EVENTS_AS_DICTS` do.
        after: The record to start after. The batch that has the next record is yielded whole.
        may_skip: Whether to warn and continue, instead of raising, if retention drops records that are still unread.

    Raises:
        DamagedLogError: A batch is missing or unreadable.
        LogError: Retention dropped unread records, or the log cannot be read.
    """
    for batch in _consecutive_batches(store, stream, after, may_skip):
        yield batch, decode_batch(store, batch, decoder)


def read_page(store: LogStore, stream: str, after: int) -> list[RecordBatch]:
    """Return the next batches of a stream, from the one that has record `after + 1`. Raises as `read_stream` does."""
    page, remaining_bytes = list[RecordBatch](), PAGE_BYTES
    try:
        for batch in _consecutive_batches(store, stream, after, may_skip=False):
            page.append(batch)
            if (remaining_bytes := remaining_bytes - batch.stored_bytes) < 0:
                break
    except LogError:
        if not page:  # Otherwise the next page begins with the error.
            raise
    if not page:
        _check_kept(store, stream, after)
    return page


def _check_kept(store: LogStore, stream: str, after: int) -> None:
    if (dropped := store.truncated_through(stream)) > after:
        raise DroppedError(f"{store.name}: records {after + 1} to {dropped} of {stream} are no longer kept")


def _consecutive_batches(store: LogStore, stream: str, after: int, may_skip: bool) -> Iterator[RecordBatch]:
    for number, batch in enumerate(store.batches(stream, after)):
        if batch.first_seq > after + 1 or (number and batch.first_seq <= after):
            gap = f"{store.name}: {stream} goes on at record {batch.first_seq} where {after + 1} is due"
            if store.truncated_through(stream) < batch.first_seq - 1:
                raise DamagedLogError(gap)
            if not may_skip:
                raise DroppedError(f"{gap}, since its writer has dropped those meanwhile")
            _logger.warning("%s, since its writer has dropped those meanwhile", gap)
        after = batch.last_seq
        yield batch


def read_store(
    store: LogStore, names: Collection[str] | None = None, *, after: Mapping[str, int] | None = None
) -> Iterator[StoredRecord]:
    """Yield the records of every stream. With `names`, skip batches that the index shows to mention none of them.

    Records that retention drops meanwhile are skipped. If `after` gives, in place of `names`, the record after which
    each truncated stream is to begin, such a loss raises `LogError` instead.

    Damage ends only its own stream. `DamagedLogError` is raised after the other streams have been read.
    """

    def records_of(stream: str) -> Iterator[StoredRecord]:
        if names is None:
            start = store.truncated_through(stream) if after is None else after.get(stream, 0)
            batches = _consecutive_batches(store, stream, start, may_skip=after is None)
        else:
            batches = store.batches(stream, topics=set(map(index_hash, names)))
        for batch in batches:
            yield from decode_batch(store, batch, EVENTS_AS_DICTS)

    yield from _past_damage(map(records_of, store.streams()))


def _past_damage(streams: Iterable[Iterator[R]]) -> Iterator[R]:
    """Yield each stream's records up to any damage, and then raise one `DamagedLogError` for all of the damage."""
    damage: list[str] = []
    for records in streams:
        try:
            yield from records
        except DamagedLogError as error:
            damage.append(str(error))
    if damage:
        raise DamagedLogError("; ".join(damage))


def last_writer(log: SqlLog, stream: str) -> str | None:
    """Return the incarnation that wrote a stream's last record, or None if the stream has no records."""
    batches = read_stream(log, stream, UNDECODED_EVENTS, log.before_last_batch(stream))
    return next((records[-1].node for _, records in batches), None)


def read_log(
    path: str | os.PathLike[str],
    *,
    after: int | Mapping[str, int] | None = None,
    machines: Iterable[EventReader] | None = None,
) -> Iterator[Record[Any]]:
    """Read the records that a log still keeps, node by node.

    Reading changes nothing, and works while the log is being written. Without `after`, records that retention drops
    before they are read are skipped with a warning.

    Args:
        path: A log file, or a `postgresql://` URL.
        after: The `seq` of the record to start after. Each node numbers its own records, so for a log of several nodes
            give a dict by node name. A node that the dict lacks is read from its first record.
        machines: The machines whose events are to be instances of their classes, after any upgrades.

    Yields:
        Each `Record`, in order within its node. The `event` of any other machine is a dict, with its tag under `"@"`.

    Raises:
        LogError: The log cannot be opened, has a newer format, or is damaged. Or retention has dropped records
            that `after` asks for, or an event does not fit its class, or a machine needs an `Upgrade` to read the log.
            It is raised during iteration. A damaged batch ends its node's records, and the error that names it comes
            after the other nodes' records.
        ValueError: `after` is a number although the log has several nodes, or it names a node that the log lacks.
    """
    readers = {machine.name: machine for machine in machines or ()}

    def records_of(stream: str, start: int | None) -> Iterator[Record[Any]]:
        if start is not None:
            _check_kept(store, stream, start)
        if readers:
            _check_events(store, stream, readers)
        first = store.truncated_through(stream) if start is None else start
        for batch in _consecutive_batches(store, stream, first, may_skip=start is None):
            yield from decode_typed(store, batch, readers, first)

    with closing(open_log(path, "read")) as store:
        yield from _past_damage(records_of(stream, start) for stream, start in _starts(store, after).items())


def _check_events(store: LogStore, stream: str, machines: Mapping[str, EventReader]) -> None:
    """Raise `UnfitEventError` if a machine would misread stored events, as it does once an enum is renumbered."""
    snapshot = newest_snapshot(store, stream)
    for name, section in snapshot.machines.items() if snapshot else ():
        try:
            if name in machines:
                machines[name].check_events(section.meanings, section.upgrades or 0)
        except ValueError as error:
            raise UnfitEventError(f"{store.name}: {stream} does not fit machine {name}: {error}") from None


def _starts(store: LogStore, after: int | Mapping[str, int] | None) -> Mapping[str, int | None]:
    """Return the record after which to read each stream, or None to read all that it keeps."""
    streams = store.streams()
    if after is None:
        return dict.fromkeys(streams)
    if not isinstance(after, Mapping) and len(streams) > 1:
        raise ValueError(f"{store.name} has the nodes {', '.join(streams)}; give after= as a dict by node name")
    if isinstance(after, Mapping) and (unknown := after.keys() - {*streams}):
        raise ValueError(f"{store.name} has no node {min(unknown)}; it has {', '.join(streams)}")
    starts = {stream: after.get(stream, 0) if isinstance(after, Mapping) else after for stream in streams}
    if not all(type(start) is int and start >= 0 for start in starts.values()):
        raise ValueError(f"after is a record's seq, or 0, not {after!r}")
    return starts


def decode_typed(
    store: LogStore, batch: RecordBatch, machines: Mapping[str, EventReader], after: int
) -> Iterator[Record[Any]]:
    """Yield a batch's records after `after`. The events of `machines` have their classes, and the rest are dicts."""
    if not machines:
        yield from decode_batch(store, batch, EVENTS_AS_DICTS)[max(0, after + 1 - batch.first_seq) :]
        return
    for r in decode_batch(store, batch, _VERSIONED)[max(0, after + 1 - batch.first_seq) :]:
        try:
            machine = machines.get(r.machine)
            event = msgpack.decode(r.event) if machine is None else machine.read_event(r.event, r.upgrades)
        except (*UNREADABLE, ValueError) as error:
            where = f"{store.name}: record {r.seq} of {batch.stream} does not fit machine {r.machine}"
            raise UnfitEventError(f"{where}: {error}") from error.__cause__
        yield Record(r.node, r.seq, r.time, r.machine, r.key, event, r.before, r.after, r.verdict, r.reason, r.cause)


def decode_batch(store: LogStore, batch: RecordBatch, decoder: Decoder[list[R]]) -> list[R]:
    """Return a batch's records, or raise `DamagedLogError` if they cannot be decoded."""
    try:
        return decoder.decode(batch.payload)
    except UNREADABLE as error:
        raise DamagedLogError(
            f"{store.name}: the batch of {batch.stream} that starts at record {batch.first_seq} is unreadable: {error}"
        ) from None
