"""`kvratchet records`: filters, exports or follows the records of logs."""

import heapq
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import count

from ..analysis.story import change_text, event_text
from ..events.event import TAG_FIELD
from ..events.log.reading import EVENTS_AS_DICTS, StoredRecord, read_stream
from ..events.log.sql_log import SqlLog
from ..events.log.store import DamagedLogError
from ..events.peers import name_of
from ..events.text import printable
from ..runtime.services import BUILT_IN
from ..sim.inputs import suggestion
from .logs import as_json, matches_node, open_logs, report_damage, select_streams
from .output import print_error

_POLL_S = 0.1
_FIRST_LIVE_TIME = 1e9
"""Times from here on are shown as dates. Earlier ones come from a simulation, whose clock begins at 0."""

_RecordKind = tuple[str, str, str]
"""A record's machine, its event's tag, and the state after it."""


def run(arguments: Namespace) -> int:
    read_up_to: dict[tuple[str, str], int] = {}
    damage: dict[tuple[str, str], str] = {}
    follows = arguments.follow or arguments.new
    seen = _built_in_kinds() if follows else set[_RecordKind]()

    def unread_records(store: SqlLog, stream: str) -> Iterator[StoredRecord]:
        """Yield the stream's records that pass the filters, from where the previous call stopped."""
        after = read_up_to.get(stream_id := (store.identity, stream), store.truncated_through(stream))
        try:
            for batch, records in read_stream(store, stream, EVENTS_AS_DICTS, after, may_skip=True):
                read_up_to[stream_id] = batch.last_seq
                seen.update((record.machine, record.event[TAG_FIELD], record.after) for record in records)
                yield from (record for record in records if _is_wanted(record, arguments))
        except DamagedLogError as error:
            damage[stream_id] = str(error)

    with open_logs(arguments.logs) as stores:
        chosen = select_streams(stores, arguments.node)  # This also rejects an unknown node name.
        if arguments.new:
            read_up_to.update({(store.identity, stream): store.end(stream) for store, stream in chosen})
        else:
            for store, stream in chosen:
                if truncated_through := store.truncated_through(stream):
                    print_error(f"warning: retention has dropped the first {truncated_through:,} records of {stream}")
    for poll in count():
        with open_logs(arguments.logs) as stores:  # Reopen them, since a folder may have gained files.
            streams = (
                unread_records(store, stream)
                for store, stream in select_streams(stores, None)
                if matches_node(stream, arguments.node)
            )
            for record in heapq.merge(*streams, key=lambda record: record.time):
                print(json.dumps(as_json(record)) if arguments.json else _record_line(record))
        if poll == 0:
            _warn_of_unknown_filters(arguments, seen)
        if damage or not follows:
            break
        sys.stdout.flush()
        time.sleep(_POLL_S)
    return report_damage(damage.values())


def _built_in_kinds() -> set[_RecordKind]:
    """Return every combination of a built-in machine with its events and states, which a followed log may gain."""
    return {(m.name, event.__name__, state) for m in BUILT_IN for event in m.events for state in m.states}


def _warn_of_unknown_filters(wanted: Namespace, seen: set[_RecordKind]) -> None:
    """Warn of a filter value that no record has. Otherwise a misspelt filter would read as "nothing failed"."""
    for column, flag in enumerate(("machine", "event", "state")):
        known, given = sorted({kind[column] for kind in seen}), getattr(wanted, flag)
        if given is not None and given not in known:
            print_error(f"warning: no record so far has the {flag} {given!r}{suggestion(given, known)}")


def _is_wanted(record: StoredRecord, wanted: Namespace) -> bool:
    return (
        wanted.machine in (None, record.machine)
        and wanted.event in (None, record.event[TAG_FIELD])
        and wanted.state in (None, record.after)
        and wanted.verdict in (None, record.verdict)
        and (wanted.key is None or wanted.key == record.key or fnmatchcase(record.key, wanted.key))
    )


def _record_line(record: StoredRecord) -> str:
    is_live = record.time >= _FIRST_LIVE_TIME
    when = datetime.fromtimestamp(record.time, UTC).strftime("%FT%T.%fZ") if is_live else f"{record.time:.6f}"
    what = f"{record.machine} {record.key}  {change_text(record)}  {event_text(record)}"
    return printable(f"{when}  {name_of(record.node)} {record.seq}  {what}")
