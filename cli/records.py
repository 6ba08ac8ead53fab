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
from ..events.log.reading import EVENTS_AS_DICTS, Stored, read_stream
from ..events.log.sql_log import SqlLog
from ..events.log.store import DamagedLogError
from ..events.peers import name_of
from ..events.text import printable
from ..runtime.services import BUILT_IN
from ..sim.inputs import suggestion
from .logs import as_json, is_of, opened, status_after, streams_of
from .output import complain

_LOOK_EVERY_S = 0.1
_FIRST_LIVE_TIME = 1e9
"""A simulation's clock begins at 0."""

Kind = tuple[str, str, str]
"""Of a record: its machine, its event and the state after."""


def run(arguments: Namespace) -> int:
    read_up_to: dict[tuple[str, str], int] = {}
    damage: dict[tuple[str, str], str] = {}
    follows = arguments.follow or arguments.new
    seen = _built_in_kinds() if follows else set[Kind]()

    def news(store: SqlLog, stream: str) -> Iterator[Stored]:
        after = read_up_to.get(place := (store.identity, stream), store.truncated_through(stream))
        try:
            for batch, records in read_stream(store, stream, EVENTS_AS_DICTS, after, may_skip=True):
                read_up_to[place] = batch.last_seq
                seen.update((record.machine, record.event[TAG_FIELD], record.after) for record in records)
                yield from (record for record in records if _is_wanted(record, arguments))
        except DamagedLogError as error:
            damage[place] = str(error)

    with opened(arguments.logs) as stores:
        chosen = streams_of(stores, arguments.node)  # which refuses a name that no log has
        if arguments.new:
            read_up_to.update({(store.identity, stream): store.end(stream) for store, stream in chosen})
        else:
            for store, stream in chosen:
                if forgotten := store.truncated_through(stream):
                    complain(f"warning: retention has dropped the first {forgotten:,} records of {stream}")
    for look in count():
        with opened(arguments.logs) as stores:  # anew, since a folder gains files
            streams = (
                news(store, stream) for store, stream in streams_of(stores, None) if is_of(stream, arguments.node)
            )
            for record in heapq.merge(*streams, key=lambda record: record.time):
                print(json.dumps(as_json(record)) if arguments.json else _line(record))
        if look == 0:
            _warn_of_unknown(arguments, seen)
        if damage or not follows:
            break
        sys.stdout.flush()
        time.sleep(_LOOK_EVERY_S)
    return status_after(damage.values())


def _built_in_kinds() -> set[Kind]:
    """Records that may yet come."""
    return {(m.name, event.__name__, state) for m in BUILT_IN for event in m.events for state in m.states}


def _warn_of_unknown(wanted: Namespace, seen: set[Kind]) -> None:
    """Or a misspelt filter would read as "nothing failed"."""
    for column, flag in enumerate(("machine", "event", "state")):
        known, given = sorted({kind[column] for kind in seen}), getattr(wanted, flag)
        if given is not None and given not in known:
            complain(f"warning: no record so far has the {flag} {given!r}{suggestion(given, known)}")


def _is_wanted(record: Stored, wanted: Namespace) -> bool:
    return (
        wanted.machine in (None, record.machine)
        and wanted.event in (None, record.event[TAG_FIELD])
        and wanted.state in (None, record.after)
        and wanted.verdict in (None, record.verdict)
        and (wanted.key is None or wanted.key == record.key or fnmatchcase(record.key, wanted.key))
    )


def _line(record: Stored) -> str:
    is_live = record.time >= _FIRST_LIVE_TIME
    when = datetime.fromtimestamp(record.time, UTC).strftime("%FT%T.%fZ") if is_live else f"{record.time:.6f}"
    what = f"{record.machine} {record.key}  {change_text(record)}  {event_text(record)}"
    return printable(f"{when}  {name_of(record.node)} {record.seq}  {what}")
