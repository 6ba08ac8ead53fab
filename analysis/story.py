"""Collects and formats a *story*: what happened to one request, room or worker, from the records of every node."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..events.event import TAG_FIELD
from ..events.log.reading import StoredRecord, read_store
from ..events.log.snapshot import latest_sections
from ..events.log.store import DamagedLogError, LogStore
from ..events.peers import incarnation_of, name_of, node_name_of
from ..events.record import APPLIED
from ..events.text import printable
from ..runtime.services import BUILT_IN
from .endings import MAX_VALUE_CHARS, REQUEST_MACHINES, WAITS_FOR, ending_lines
from .lost_nodes import LostNodes
from .wording import wait_text

_MACHINES = {machine.name: machine for machine in BUILT_IN}
_ROOM_MACHINES = ("sender", "receiver", "hold", "attempt", "assignment", "router_call")
_NODE_MACHINES = ("worker", "registration", "router", "peer")
_GROUP_MACHINES = ("barrier_leader", "barrier_member", "worker_group", "group_command", "group_rank")
"""The machines of barriers and groups. Their keys begin with a name and a generation."""
_PEER = re.compile(r"[\w.:-]+#\d+@tcp://[\w.:\[\]-]+")
_HIDDEN_FIELDS = {
    *(TAG_FIELD, "sender", "terms", "grant", "ticket", "drain_s", "patience", "block_hashes", "abort", "endpoints"),
    *("seat", "due_at", "grace_s", "traceback", "closes_itself", "finds_every_rank"),
}
"""The fields of built-in events that are left out of the text, since they rarely explain anything."""


@dataclass
class Story:
    """The records about one key, with notes on what is unfinished or missing. `str(story)` formats it as a table."""

    key: str
    records: list[StoredRecord]
    """The records in causal order: each comes after its cause, and after the earlier records of its node."""
    waiting: list[str]
    """A line for each entity that has not ended. It also says if the logs show that the entity's node is gone."""
    missing_logs: list[str]
    """The names of the nodes that the records mention but whose logs were not given."""
    gaps: list[str]
    """A sentence for each relevant stream whose early records retention has dropped."""
    damage: list[str]
    """A message for each damaged log."""

    def __str__(self) -> str:
        if not self.records:
            return f"No record mentions {self.key!r}."
        start = min(record.time for record in self.records)
        keys = dict.fromkeys((r.machine, r.key) for r in self.records)
        ambiguous_machines = {machine for machine, _ in keys if sum(m == machine for m, _ in keys) > 1}
        rows: list[tuple[str, str, str, str, str]] = []
        seen_rows: set[object] = set()
        for r in self.records:
            row = (
                f"+{(r.time - start) * 1000:.3f} ms",
                name_of(r.node),
                _entity_label(r, ambiguous_machines),
                change_text(r),
                event_text(r),
            )
            # Re-sent messages would bury the rest, so each is shown once. A user's machine may act on a repeat
            # without changing state, so its applied records are always shown.
            may_be_resent = (
                r.before == r.after and "sender" in r.event and (r.machine in _MACHINES or r.verdict != APPLIED)
            )
            if not may_be_resent or (r.node, r.key, row[2:]) not in seen_rows:
                seen_rows.add((r.node, r.key, row[2:]))
                rows.append(row)
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = [
            f"{time:>{widths[0]}}  {node:{widths[1]}}  {subject:{widths[2]}}  {change:{widths[3]}}  {event}"
            for time, node, subject, change, event in rows
        ]
        if len(rows) < len(self.records):
            lines.append(f"{len(self.records) - len(rows)} repeats of messages above are left out.")
        lines += [*ending_lines(self.records), *self.waiting, *self.gaps]
        if self.missing_logs:
            lines.append(f"Logs that are lacking: {', '.join(self.missing_logs)}")
        return "\n".join(map(printable, lines))


def build_story(key: str, stores: Sequence[LogStore]) -> Story:
    """Collect the story of a key from some logs.

    The logs are read twice: first to learn which rooms, requests and workers `key` refers to, then to collect their
    records.

    Args:
        key: The id or alias of a request or a room, the name of a worker, barrier or group, or any entity's key.
    """
    damage: dict[str, None] = {}
    log_of: dict[str, LogStore] = {}

    def read(*names: str) -> Iterator[StoredRecord]:
        for store in stores:
            try:
                for record in read_store(store, names):
                    log_of[record.node] = store
                    yield record
            except DamagedLogError as error:
                damage[str(error)] = None

    rooms, requests, workers = _resolve_key(key, read(key))
    records = [
        r for r in read(key, *rooms, *requests, *workers) if r.key in workers or _is_relevant(r, key, rooms, requests)
    ]
    streams = {stream: store for store in stores for stream in store.streams()}
    mentioned = {name_of(record.cause[0]) for record in records if record.cause}
    mentioned.update(name_of(peer) for record in records for peer in _PEER.findall(str(record.event)))
    waits = dict(WAITS_FOR)
    for stream in {name_of(record.node) for record in records if record.machine not in _MACHINES}:
        waits |= {name: section.waits_for for name, section in latest_sections(streams[stream], stream).items()}
    gaps = [
        f"{stream} no longer keeps its records up to {truncated_through}."
        for stream in sorted({name_of(record.node) for record in records} or streams)
        if (truncated_through := streams[stream].truncated_through(stream))
    ]
    # The story of one attempt has only some of its request's records, so it cannot tell whether the request waits.
    whole = [r for r in records if r.machine not in REQUEST_MACHINES or r.key in requests]
    waiting, missing = list(_waiting_lines(whole, waits, log_of, LostNodes(stores))), sorted(mentioned - streams.keys())
    return Story(key, list(_in_causal_order(records)), waiting, missing, gaps, list(damage))


def _resolve_key(key: str, records: Iterable[StoredRecord]) -> tuple[set[str], set[str], set[str]]:
    """Return the keys of the rooms, of the requests and of the workers that `key` refers to."""
    rooms, requests, workers = set[str](), {key}, set[str]()
    for record in records:
        if record.machine in REQUEST_MACHINES and key in _request_names(record.event):
            requests.add(record.key)  # The key of a remote router's request is longer than its id.
        elif record.machine in _NODE_MACHINES and (endpoint := record.event.get("endpoint")):
            workers.update([record.key] if key in (endpoint["name"], endpoint["instance"]) else [])
        elif record.machine == "group_command" and key == record.event.get("request"):
            requests.add(record.key)
        elif record.machine in _ROOM_MACHINES:
            room = _room_of(record)
            aliases = record.event.get("aliases", ())
            if key in (record.key, room, room.rpartition("@")[0], *_request_names(record.event), *aliases):
                rooms.add(room)
    return rooms, requests, workers


def _room_of(record: StoredRecord) -> str:
    """Return the key of the room that a record of one of `_ROOM_MACHINES` is about."""
    if record.machine == "hold":
        return record.key.rpartition("#")[0]
    return record.key.rpartition("/")[0] if record.machine in ("assignment", "router_call") else record.key


def _request_names(event: dict[str, Any]) -> list[str | None]:
    """Return the id and the aliases of the request that an event submits, or the label with which it opens a room."""
    task = event.get("task", {})
    return [task.get("id") or event.get("terms", {}).get("request"), *task.get("aliases", ())]


def _is_relevant(record: StoredRecord, key: str, rooms: set[str], requests: set[str]) -> bool:
    """Return whether a record is about `key`, or about one of the rooms or requests that `key` refers to."""
    if record.machine in _ROOM_MACHINES:
        return _room_of(record) in rooms
    if record.machine == "router" and record.event.get("request") in requests:
        return True
    if record.machine in _NODE_MACHINES:
        return key in (record.key, name_of(record.key), node_name_of(record.key))
    if record.machine in REQUEST_MACHINES:
        return record.key in requests or record.event.get("attempt") in rooms
    if record.machine in _GROUP_MACHINES:
        id = record.key.partition("/")[0]
        return key in (id, id.partition("@")[0]) or not requests.isdisjoint((record.key, record.event.get("command")))
    return record.key == key


def _in_causal_order(records: list[StoredRecord]) -> Iterator[StoredRecord]:
    """Yield the records so that each follows its cause. Times only break ties, since clocks may be hours apart."""
    queues: defaultdict[str, deque[StoredRecord]] = defaultdict(deque)
    for record in sorted(records, key=lambda record: record.seq):
        queues[record.node].append(record)

    def awaits_cause(record: StoredRecord) -> bool:
        if record.cause is None or record.cause[0] == record.node:
            return False
        pending = queues.get(record.cause[0])
        return bool(pending) and pending[0].seq <= record.cause[1]

    while heads := [queue[0] for queue in queues.values() if queue]:
        yield queues[min(heads, key=lambda r: (awaits_cause(r), r.time, r.node)).node].popleft()


def _waiting_lines(
    records: list[StoredRecord], waits: Mapping[str, Mapping[str, str]], log_of: Mapping[str, LogStore], lost: LostNodes
) -> Iterator[str]:
    """Yield a line for each entity that its last applied record leaves in a state that is not final.

    Args:
        log_of: The log of each incarnation. Only a later incarnation on the same log continues an entity.
    """
    own = (r for r in records if r.verdict == APPLIED and (r.machine, r.event[TAG_FIELD]) != ("router", "Book"))
    latest = {(log_of[r.node], name_of(r.node), r.machine, r.key): r for r in own}
    for (store, node, machine, key), record in latest.items():
        if record.after in waits.get(machine, ()) and record.event[TAG_FIELD] != "Restarted":
            note = lost.note(store, node)
            wait = wait_text(machine, record.after, node, waits[machine][record.after], is_past=note is not None)
            if note is None:
                yield f"{machine} {key} on {node} is still {record.after}{wait}."
            else:
                yield f"{machine} {key} on {node} was last {record.after}{wait}. {note}"


def _entity_label(record: StoredRecord, ambiguous_machines: set[str]) -> str:
    """Return the record's machine, with part of its key if the story has several entities of that machine."""
    if record.machine not in ambiguous_machines:
        return record.machine
    if record.machine in _ROOM_MACHINES:
        return f"{record.machine}@{_room_of(record).rpartition('@')[2]}"
    if record.machine in _GROUP_MACHINES:
        return f"{record.machine}/{record.key.rpartition('/')[2]}"
    return f"{record.machine} {incarnation_of(record.key)}"


def change_text(record: StoredRecord) -> str:
    """Return what a record did: its new state after an arrow, its unchanged state, or its verdict in brackets."""
    if record.verdict != APPLIED:
        return f"({record.verdict})"
    return record.after if record.before == record.after else f"-> {record.after}"


def event_text(record: StoredRecord) -> str:
    """Return a record's event on one line: its tag, its sender, its fields, and why it was not applied."""
    event = record.event
    sender = f" from {name_of(event['sender'])}" if event.get("sender") else ""
    hidden = _HIDDEN_FIELDS if record.machine in _MACHINES else {TAG_FIELD, "sender"}
    fields = "".join(f" {name}={_value_text(value, hidden)}" for name, value in event.items() if name not in hidden)
    return f"{event[TAG_FIELD]}{sender}{fields}{f' [{record.reason}]' if record.reason else ''}"


def _value_text(value: object, hidden: set[str]) -> str:
    """Return a short form of a field's value, without the inner fields in `hidden`."""
    if isinstance(value, dict):
        fields = cast(dict[str, object], value)
        return f"({' '.join(f'{k}={_value_text(v, hidden)}' for k, v in fields.items() if k not in hidden)})"
    if isinstance(value, list):
        items = cast(list[object], value)
        more = f", ... {len(items)} in all" if len(items) > 4 else ""
        return f"[{', '.join(_value_text(item, hidden) for item in items[:4])}{more}]"
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    text = incarnation_of(value) if isinstance(value, str) and _PEER.fullmatch(value) else str(value)
    text = text if len(text) <= MAX_VALUE_CHARS else f"{text[:MAX_VALUE_CHARS]}..."
    return f'"{text}"' if " " in text else text
