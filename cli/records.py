"""`kvratchet records`: filters, exports or follows the records of logs."""

import heapq
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import count
from typing import Any

from ..analysis.story import change_text, event_text
from ..analysis.wording import time_text
from ..events.event import TAG_FIELD
from ..events.log.reading import EVENTS_AS_DICTS, StoredRecord, read_stream
from ..events.log.sql_log import SqlLog
from ..events.log.store import DamagedLogError
from ..events.peers import name_of
from ..events.text import printable
from ..fsm.machine import Machine
from ..runtime.services import BUILT_IN
from ..sim.inputs import suggestion
from .logs import as_json, matches_node, open_logs, report_damage, select_streams, split_logs_and_machines
from .output import print_error

_POLL_S = 0.1

_RecordKind = tuple[str, str, str]
"""A record's machine, its event's tag, and the state after it."""


def run(arguments: Namespace) -> int:
    paths, own_machines = split_logs_and_machines(arguments.logs)
    machines = {machine.name: machine for machine in (*BUILT_IN, *own_machines)}
    skipped_files: set[str] = set()
    read_up_to: dict[tuple[str, str], int] = {}
    damage: dict[tuple[str, str], str] = {}
    follows = arguments.follow or arguments.new
    seen = _possible_kinds(machines.values()) if follows else set[_RecordKind]()

    def unread_records(store: SqlLog, stream: str) -> Iterator[StoredRecord]:
        """Yield the stream's records that pass the filters, from where the previous call stopped."""
        after = read_up_to.get(stream_id := (store.identity, stream), store.truncated_through(stream))
        try:
            for batch, records in read_stream(store, stream, EVENTS_AS_DICTS, after, may_skip=True):
                read_up_to[stream_id] = batch.last_seq
                seen.update((record.machine, record.event[TAG_FIELD], record.after) for record in records)
                yield from (record for record in records if _is_wanted(record, arguments, machines))
        except DamagedLogError as error:
            damage[stream_id] = str(error)

    with open_logs(paths, skipped_files) as stores:
        chosen = select_streams(stores, arguments.node)  # This also rejects an unknown node name.
        if arguments.new:
            read_up_to.update({(store.identity, stream): store.end(stream) for store, stream in chosen})
        else:
            for store, stream in chosen:
                if truncated_through := store.truncated_through(stream):
                    print_error(f"warning: retention has dropped the first {truncated_through:,} records of {stream}")
    for poll in count():
        with open_logs(paths, skipped_files) as stores:  # Reopen them, since a folder may have gained files.
            streams = (
                unread_records(store, stream)
                for store, stream in select_streams(stores, None)
                if matches_node(stream, arguments.node)
            )
            for record in heapq.merge(*streams, key=lambda record: record.time):
                print(json.dumps(as_json(record)) if arguments.json else _record_line(record))
        if poll == 0:
            _warn_of_unknown_filters(arguments, seen, machines)
        if damage or not follows:
            break
        sys.stdout.flush()
        time.sleep(_POLL_S)
    return report_damage(damage.values())


def _possible_kinds(machines: Iterable[Machine[Any]]) -> set[_RecordKind]:
    """Return every combination of a machine with its events and states, which a followed log may gain."""
    return {(m.name, event.__name__, state) for m in machines for event in m.events for state in m.states}


def _warn_of_unknown_filters(wanted: Namespace, seen: set[_RecordKind], machines: Mapping[str, Machine[Any]]) -> None:
    """Warn of a filter value that no record has. Otherwise a misspelt filter would read as "nothing failed"."""
    values = {
        "machine": {machine for machine, _, _ in seen},
        "event": {event for _, event, _ in seen},
        "state": {name for machine, _, state in seen for name in _state_and_parents(machine, state, machines)},
    }
    may_have_unknown_parents = wanted.new or not values["machine"] <= machines.keys()
    for flag, known in values.items():
        if (given := getattr(wanted, flag)) is not None and given not in known:
            print_error(f"warning: no record so far has the {flag} {given!r}{suggestion(given, sorted(known))}")
            if flag == "state" and may_have_unknown_parents:
                print_error(
                    f"records hold only innermost states: if {given!r} is a parent of nested states,"
                    " add its machine's module:name after the logs"
                )


def _state_and_parents(machine: str, state: str, machines: Mapping[str, Machine[Any]]) -> list[str]:
    """Return a state's name, with the names of the states that enclose it if its machine is known."""
    path = machines[machine].tree.paths.get(state) if machine in machines else None
    return [each.name for each in path] if path else [state]


def _is_wanted(record: StoredRecord, wanted: Namespace, machines: Mapping[str, Machine[Any]]) -> bool:
    return (
        wanted.machine in (None, record.machine)
        and wanted.event in (None, record.event[TAG_FIELD])
        and (wanted.state is None or wanted.state in _state_and_parents(record.machine, record.after, machines))
        and wanted.verdict in (None, record.verdict)
        and (wanted.key is None or wanted.key == record.key or fnmatchcase(record.key, wanted.key))
    )


def _record_line(record: StoredRecord) -> str:
    what = f"{record.machine} {record.key}  {change_text(record)}  {event_text(record)}"
    return printable(f"{time_text(record.time)}  {name_of(record.node)} {record.seq}  {what}")
