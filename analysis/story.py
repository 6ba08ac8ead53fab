"""What happened to one request, room or worker, told from the records of every node."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..events.event import TAG_FIELD
from ..events.log.reading import Stored, read_store
from ..events.log.snapshot import described
from ..events.log.store import DamagedLogError, LogStore
from ..events.peers import incarnation_of, name_of, node_name_of
from ..events.record import APPLIED
from ..events.text import printable
from ..fsm.table import FAILED
from ..runtime.services import BUILT_IN

_MACHINES = {machine.name: machine for machine in BUILT_IN}
_WAITS = {m.name: {s.name: s.waits_for for s in m.states.values() if not s.final} for m in BUILT_IN}
_ROOM_MACHINES = ("sender", "receiver", "hold", "attempt", "assignment", "router_call")
_REQUEST_MACHINES = ("request", "router_booking")
_NODE_MACHINES = ("worker", "registration", "router", "peer")
_NAMED_MACHINES = ("barrier_leader", "barrier_member", "worker_group", "group_command", "group_rank")
"""Their keys begin with a name and a generation."""
_PEER = re.compile(r"[\w.:-]+#\d+@tcp://[\w.:\[\]-]+")
_NOISE = {
    *(TAG_FIELD, "sender", "terms", "grant", "ticket", "drain_s", "patience", "block_hashes", "abort", "endpoints"),
    *("seat", "due_at", "grace_s", "traceback"),
}
_LONGEST_VALUE = 160


@dataclass
class Story:
    key: str
    records: list[Stored]
    """In causal order: after each record's cause, and after earlier records of its node."""
    waiting: list[str]
    missing_logs: list[str]
    gaps: list[str]
    damage: list[str]

    def __str__(self) -> str:
        if not self.records:
            return f"No record mentions {self.key!r}."
        start = min(record.time for record in self.records)
        keys = dict.fromkeys((r.machine, r.key) for r in self.records)
        repeated = {machine for machine, _ in keys if sum(m == machine for m, _ in keys) > 1}
        rows: list[tuple[str, str, str, str, str]] = []
        told: set[object] = set()
        for r in self.records:
            row = (
                f"+{(r.time - start) * 1000:.3f} ms",
                name_of(r.node),
                _subject(r, repeated),
                change_text(r),
                event_text(r),
            )
            # Re-sent messages would bury the rest. On a user's machine, a second copy may well count.
            echo = r.before == r.after and "sender" in r.event and (r.machine in _MACHINES or r.verdict != APPLIED)
            if not echo or (r.node, r.key, row[2:]) not in told:
                told.add((r.node, r.key, row[2:]))
                rows.append(row)
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = [
            f"{time:>{widths[0]}}  {node:{widths[1]}}  {subject:{widths[2]}}  {change:{widths[3]}}  {event}"
            for time, node, subject, change, event in rows
        ]
        if len(rows) < len(self.records):
            lines.append(f"{len(self.records) - len(rows)} repeats of messages above are left out.")
        lines += [*_endings(self.records), *self.waiting, *self.gaps]
        if self.missing_logs:
            lines.append(f"Logs that are lacking: {', '.join(self.missing_logs)}")
        return "\n".join(map(printable, lines))


def tell(key: str, stores: Sequence[LogStore]) -> Story:
    """Reads twice: to learn which rooms and requests `key` stands for, then to collect their records."""
    damage: dict[str, None] = {}

    def read(*names: str) -> Iterator[Stored]:
        for store in stores:
            try:
                yield from read_store(store, names)
            except DamagedLogError as error:
                damage[str(error)] = None

    rooms, requests, workers = _meanings(key, read(key))
    records = [
        r for r in read(key, *rooms, *requests, *workers) if r.key in workers or _belongs(r, key, rooms, requests)
    ]
    streams = {stream: store for store in stores for stream in store.streams()}
    mentioned = {name_of(record.cause[0]) for record in records if record.cause}
    mentioned.update(name_of(peer) for record in records for peer in _PEER.findall(str(record.event)))
    waits = dict(_WAITS)
    for stream in {name_of(record.node) for record in records if record.machine not in _MACHINES}:
        waits |= {name: section.waits_for for name, section in described(streams[stream], stream).items()}
    gaps = [
        f"{stream} no longer keeps its records up to {forgotten}."
        for stream in sorted({name_of(record.node) for record in records} or streams)
        if (forgotten := streams[stream].truncated_through(stream))
    ]
    waiting, missing = list(_still_waiting(records, waits)), sorted(mentioned - streams.keys())
    return Story(key, list(_in_causal_order(records)), waiting, missing, gaps, list(damage))


def _meanings(key: str, records: Iterable[Stored]) -> tuple[set[str], set[str], set[str]]:
    """The keys of the rooms, requests and workers that it stands for."""
    rooms, requests, workers = set[str](), {key}, set[str]()
    for record in records:
        if record.machine in _REQUEST_MACHINES and key == _label(record.event):
            requests.add(record.key)  # a remote router's requests have longer keys than their ids
        elif record.machine in _NODE_MACHINES and (endpoint := record.event.get("endpoint")):
            workers.update([record.key] * (key in (endpoint["name"], endpoint["instance"])))
        elif record.machine == "group_command" and key == record.event.get("request"):
            requests.add(record.key)
        elif record.machine in _ROOM_MACHINES:
            room = _room_of(record)
            if key in (
                record.key,
                room,
                room.rpartition("@")[0],
                _label(record.event),
                *record.event.get("aliases", ()),
            ):
                rooms.add(room)
    return rooms, requests, workers


def _room_of(record: Stored) -> str:
    if record.machine == "hold":
        return record.key.rpartition("#")[0]
    return record.key.rpartition("/")[0] if record.machine in ("assignment", "router_call") else record.key


def _label(event: dict[str, Any]) -> str | None:
    return event.get("task", {}).get("id") or event.get("terms", {}).get("request")


def _belongs(record: Stored, key: str, rooms: set[str], requests: set[str]) -> bool:
    if record.machine in _ROOM_MACHINES:
        return _room_of(record) in rooms
    if record.machine == "router" and record.event.get("request") in requests:
        return True
    if record.machine in _NODE_MACHINES:
        return key in (record.key, name_of(record.key), node_name_of(record.key))
    if record.machine in _REQUEST_MACHINES:
        return record.key in requests or record.event.get("attempt") in rooms
    if record.machine in _NAMED_MACHINES:
        id = record.key.partition("/")[0]
        return key in (id, id.partition("@")[0]) or not requests.isdisjoint((record.key, record.event.get("command")))
    return record.key == key


def _in_causal_order(records: list[Stored]) -> Iterator[Stored]:
    """Clocks only break ties, since two nodes' clocks may be hours apart."""
    queues: defaultdict[str, deque[Stored]] = defaultdict(deque)
    for record in sorted(records, key=lambda record: record.seq):
        queues[record.node].append(record)

    def awaits_cause(record: Stored) -> bool:
        if record.cause is None or record.cause[0] == record.node:
            return False
        untold = queues.get(record.cause[0])
        return bool(untold) and untold[0].seq <= record.cause[1]

    while heads := [queue[0] for queue in queues.values() if queue]:
        yield queues[min(heads, key=lambda r: (awaits_cause(r), r.time, r.node)).node].popleft()


def _still_waiting(records: list[Stored], waits: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    own = (r for r in records if r.verdict == APPLIED and (r.machine, r.event[TAG_FIELD]) != ("router", "Book"))
    latest = {(name_of(r.node), r.machine, r.key): r for r in own}
    for (node, machine, key), record in latest.items():
        if record.after in waits.get(machine, ()) and record.event[TAG_FIELD] != "Restarted":
            what = waits[machine][record.after] or "its next event"
            yield f"{machine} {key} on {node} is still {record.after}, and waits for {what}."


def _endings(records: list[Stored]) -> list[str]:
    """How its requests ended, or if it has none, its rooms."""
    has_requests = any(record.machine in _REQUEST_MACHINES for record in records)
    machines = _REQUEST_MACHINES if has_requests else ("sender", "receiver")
    moves = (r for r in records if r.machine in machines and r.before != r.after)
    latest = {(record.node, record.machine, record.key): record for record in moves}
    return [
        f"{r.machine} {r.key} on {name_of(r.node)} ended as {r.after}{_why(r, records)}."
        for r in latest.values()
        if r.after not in _WAITS[r.machine]
    ]


def _why(record: Stored, records: list[Stored]) -> str:
    event = record.event
    if record.after != FAILED:
        return ""
    if event[TAG_FIELD] == "Expired":
        return f": waited {event['after_s']:g} s for {_WAITS[record.machine][record.before]} (deadline)"
    # A cause that the machine worked out is in no event of its own, but in the abort that its peer heard.
    heard = (r.event for r in records if r.key == record.key and r.cause and r.cause[0] == record.node)
    if failure := next(filter(None, (each.get("failure") for each in (event, *heard))), None):
        return f": {failure['message'][:_LONGEST_VALUE]} ({failure['code']})"
    return f", on {event[TAG_FIELD]}"


def _subject(record: Stored, repeated: set[str]) -> str:
    if record.machine not in repeated:
        return record.machine
    if record.machine in _ROOM_MACHINES:
        return f"{record.machine}@{_room_of(record).rpartition('@')[2]}"
    if record.machine in _NAMED_MACHINES:
        return f"{record.machine}/{record.key.rpartition('/')[2]}"
    return f"{record.machine} {incarnation_of(record.key)}"


def change_text(record: Stored) -> str:
    if record.verdict != APPLIED:
        return f"({record.verdict})"
    return record.after if record.before == record.after else f"-> {record.after}"


def event_text(record: Stored) -> str:
    event = record.event
    sender = f" from {name_of(event['sender'])}" if event.get("sender") else ""
    hidden = _NOISE if record.machine in _MACHINES else {TAG_FIELD, "sender"}
    fields = "".join(f" {name}={_brief(value, hidden)}" for name, value in event.items() if name not in hidden)
    return f"{event[TAG_FIELD]}{sender}{fields}{f' [{record.reason}]' if record.reason else ''}"


def _brief(value: object, hidden: set[str]) -> str:
    if isinstance(value, dict):
        fields = cast(dict[str, object], value)
        return f"({' '.join(f'{k}={_brief(v, hidden)}' for k, v in fields.items() if k not in hidden)})"
    if isinstance(value, list):
        items = cast(list[object], value)
        more = f", ... {len(items)} in all" if len(items) > 4 else ""
        return f"[{', '.join(_brief(item, hidden) for item in items[:4])}{more}]"
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    text = incarnation_of(value) if isinstance(value, str) and _PEER.fullmatch(value) else str(value)
    text = text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
    return f'"{text}"' if " " in text else text
