"""What happened to one request, room or worker, told from the records of every node."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from ..events.event import TAG_FIELD
from ..events.peers import incarnation_of, name_of, node_name_of
from ..events.record import APPLIED, Record
from ..fsm.builtin import BUILT_IN

Stored = Record[dict[str, Any]]

_MACHINES = {machine.name: machine for machine in BUILT_IN}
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

    def __str__(self) -> str:
        if not self.records:
            return f"No record mentions {self.key!r}."
        start = min(record.time for record in self.records)
        keys = dict.fromkeys((r.machine, r.key) for r in self.records)
        repeated = {machine for machine, _ in keys if sum(m == machine for m, _ in keys) > 1}
        rows: list[tuple[str, str, str, str, str]] = []
        told: set[object] = set()
        for r in self.records:
            row = (f"+{(r.time - start) * 1000:.3f} ms", name_of(r.node), _subject(r, repeated), _change(r), _event(r))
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
        lines += self.waiting
        if self.missing_logs:
            lines.append(f"Logs that are lacking: {', '.join(self.missing_logs)}")
        return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Users' text must not reach a terminal as control codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(key: str, read: Callable[[], Iterable[Stored]]) -> Story:
    """Reads twice: to learn which rooms and requests `key` stands for, then to collect their records."""
    nodes: set[str] = set()
    rooms: set[str] = set()
    requests, workers = {key}, set[str]()
    for record in read():
        nodes.add(record.node)
        if record.machine in _REQUEST_MACHINES and key == _label(record.event):
            requests.add(record.key)  # a remote router's requests have longer keys than their ids
        elif record.machine in _NODE_MACHINES and (endpoint := record.event.get("endpoint")):
            workers.update([record.key] * (key in (endpoint["name"], endpoint["instance"])))
        elif record.machine == "group_command" and key == record.event.get("request"):
            requests.add(record.key)
        elif record.machine in _ROOM_MACHINES:
            room = _room_of(record)
            if key in (record.key, room, room.rpartition("@")[0]) or key == _label(record.event):
                rooms.add(room)
    records = [record for record in read() if record.key in workers or _belongs(record, key, rooms, requests)]
    mentioned = {record.cause[0] for record in records if record.cause}
    mentioned.update(incarnation_of(peer) for record in records for peer in _PEER.findall(str(record.event)))
    missing = sorted({name_of(node) for node in mentioned - nodes})
    return Story(key, list(_in_causal_order(records)), list(_still_waiting(records)), missing)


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


def _still_waiting(records: list[Stored]) -> Iterator[str]:
    own = (r for r in records if r.verdict == APPLIED and (r.machine, r.event[TAG_FIELD]) != ("router", "Book"))
    latest = {(name_of(r.node), r.machine, r.key): r for r in own}
    for (node, machine, key), record in latest.items():
        state = _MACHINES[machine].states.get(record.after) if machine in _MACHINES else None
        if state is not None and not state.final and record.event[TAG_FIELD] != "Restarted":
            yield f"{machine} {key} on {node} is still {state.name}, and waits for {state.waits_for}."


def _subject(record: Stored, repeated: set[str]) -> str:
    if record.machine not in repeated:
        return record.machine
    if record.machine in _ROOM_MACHINES:
        return f"{record.machine}@{_room_of(record).rpartition('@')[2]}"
    if record.machine in _NAMED_MACHINES:
        return f"{record.machine}/{record.key.rpartition('/')[2]}"
    return f"{record.machine} {incarnation_of(record.key)}"


def _change(record: Stored) -> str:
    if record.verdict != APPLIED:
        return f"({record.verdict})"
    return record.after if record.before == record.after else f"-> {record.after}"


def _event(record: Stored) -> str:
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
