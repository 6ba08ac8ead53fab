"""Writes the sentences that end a story: where each request went and how it ended, or how each side of a room did."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..events.event import TAG_FIELD
from ..events.log.reading import StoredRecord
from ..events.peers import name_of
from ..events.record import APPLIED
from ..fsm.room.protocol import SUCCESS, Closed, failure_from_close
from ..fsm.room.sender_data import PARKED
from ..fsm.serving.request import REQUEST, RUNNING, STREAMING
from ..fsm.serving.resumption import RESUMED
from ..fsm.table import FAILED
from ..runtime.services import BUILT_IN

WAITS_FOR = {m.name: {s.name: s.waits_for for s in m.states.values() if not s.final} for m in BUILT_IN}
"""What each built-in state that is not final waits for, by machine and state."""
REQUEST_MACHINES = ("request", "router_booking")
MAX_VALUE_CHARS = 160

_SIDES = ("sender", "receiver")
_SEPARATIONS = ("Restarted", "RouterLost", "Detach")
"""The events that end a request because its router and its coordinator have lost each other."""
_MAY_BE_WHOLE = (
    "An answer does not pass through the coordinator, so this one may have reached its client whole."
    " A gateway's access log says whether it did."
)


@dataclass
class _Request:
    """What the records show of a request, or of a remote router's copy of one."""

    task: dict[str, Any] = field(default_factory=dict[str, Any])
    router: str = ""
    """The peer id of its remote router, or empty if it was submitted on the coordinator's own node."""
    attempts: dict[str, str] = field(default_factory=dict[str, str])
    """The workers of each attempt, in words."""
    continuation_tokens: int | None = None
    """How many tokens its client had when it was resumed, or None if it was not."""


def ending_lines(records: list[StoredRecord]) -> list[str]:
    """Return the sentences on each request or, if the story has no requests, on each side of each room."""
    if any(record.machine in REQUEST_MACHINES for record in records):
        return list(_request_lines(records))
    sides = _last_transitions(records, _SIDES)
    ended = [side for side in sorted(sides, key=_side_order) if side.after not in WAITS_FOR[side.machine]]
    return [*_attempt_lines(sides, records), *(f"{_subject(side)} {_end_text(side, records)}." for side in ended)]


def _request_lines(records: list[StoredRecord]) -> Iterator[str]:
    requests = _requests_in(records)
    for last in _last_transitions(records, REQUEST_MACHINES):
        request, subject = requests[last.machine, last.key], _subject(last)
        is_copy = last.machine != REQUEST.name and (REQUEST.name, last.key) in requests
        if request.attempts and not is_copy:
            yield f"{subject} went to {', and then to '.join(request.attempts.values())}."
        if (tokens := request.continuation_tokens) is not None:
            how = f"resumed after {tokens:,} token{'s' * (tokens > 1)}" if tokens else "started again"
            # A request that its router replaces has no cause of its own on record.
            cause = "" if last.event.get("failure", {}).get("code") == RESUMED.code else _failure_text(last, records)
            yield f"{subject} was {how}{cause and ', because it was cut off'}{cause}."
        elif _may_have_gone_on(request, last):
            yield f"{subject} has no known outcome{_failure_text(last, records)}."
            if not is_copy:
                yield _MAY_BE_WHOLE
        elif last.after not in WAITS_FOR[last.machine]:
            yield f"{subject} {_end_text(last, records)}."


def _requests_in(records: list[StoredRecord]) -> defaultdict[tuple[str, str], _Request]:
    """Return the requests by machine and key."""
    requests = defaultdict[tuple[str, str], _Request](_Request)
    latest_with_id: dict[tuple[str, str, str], _Request] = {}
    for r in records:
        if r.machine not in REQUEST_MACHINES or r.verdict != APPLIED:
            continue
        request = requests[r.machine, r.key]
        if task := r.event.get("task"):
            request.task, request.router = task, r.event.get("router", "") if r.machine == REQUEST.name else r.node
            id = r.machine, request.router, task["id"]
            if task.get("resumptions") and id in latest_with_id:
                latest_with_id[id].continuation_tokens = task.get("resumed_tokens", 0)
            latest_with_id[id] = request
        if endpoints := r.event.get("endpoints"):
            request.attempts[r.event["attempt"]] = " and ".join(f"{e['name']} ({e['role']})" for e in endpoints)
    return requests


def _may_have_gone_on(request: _Request, last: StoredRecord) -> bool:
    """Return whether a request has failed only because of the coordinator, which its answer does not pass through."""
    is_dispatched_by_router = bool(request.router) and request.task.get("assign") is False
    has_router_restarted = last.machine != REQUEST.name and last.event[TAG_FIELD] == "Restarted"
    was_separated = last.before in (RUNNING, STREAMING) and last.event[TAG_FIELD] in _SEPARATIONS
    return is_dispatched_by_router and was_separated and not has_router_restarted


def _subject(record: StoredRecord) -> str:
    return f"{record.machine} {record.key} on {name_of(record.node)}"


def _end_text(record: StoredRecord, records: list[StoredRecord]) -> str:
    return f"ended as {record.after}{_failure_text(record, records)}"


def _last_transitions(records: list[StoredRecord], machines: Sequence[str]) -> list[StoredRecord]:
    """Return the last change of state of each entity of these machines, in the order of `records`."""
    latest: dict[tuple[str, str, str], StoredRecord] = {}
    writers: dict[tuple[str, str, str], str] = {}
    for r in records:
        if r.machine in machines and r.before != r.after:
            entity = (name_of(r.node), r.machine, r.key)
            if r.event[TAG_FIELD] == "Restarted":  # It ends the entity of an earlier incarnation.
                latest.pop((writers.get(entity, r.node), r.machine, r.key), None)
            latest.pop((r.node, r.machine, r.key), None)
            latest[r.node, r.machine, r.key], writers[entity] = r, r.node
    return list(latest.values())


def _side_order(side: StoredRecord) -> tuple[str, int, int, str, int]:
    """Return the key that sorts the sides of rooms by id, attempt, side, node and rank."""
    id, _, attempt = side.key.rpartition("@")
    name, _, rank = name_of(side.node).partition(":")
    return id, int(attempt) if attempt.isdecimal() else 0, _SIDES.index(side.machine), name, int(rank or 0)


def _attempt_lines(sides: list[StoredRecord], records: list[StoredRecord]) -> Iterator[str]:
    """Yield a sentence on each attempt of each room that has more than two sides in some attempt.

    Args:
        sides: The last change of state of each side, in causal order.
    """
    rooms: defaultdict[str, defaultdict[int, list[StoredRecord]]] = defaultdict(lambda: defaultdict(list))
    for side in sides:
        id, attempt, *_ = _side_order(side)
        rooms[id][attempt].append(side)
    for id, attempts in sorted(rooms.items()):
        if max(map(len, attempts.values())) > 2:
            of_room = f" of room {id}" if len(rooms) > 1 else ""
            for attempt, its_sides in sorted(attempts.items()):
                yield f"attempt {attempt}{of_room} {_attempt_text(its_sides, records)}."


def _attempt_text(sides: list[StoredRecord], records: list[StoredRecord]) -> str:
    """Return on how many sides an attempt failed, succeeded or has not ended, and where it failed first."""

    def share(count: int) -> str:
        return f"{count} of {len(sides)} {'side' if len(sides) == 1 else 'sides'}"

    if failed := [side for side in sides if side.after == FAILED]:
        return f"failed on {share(len(failed))}; first on {name_of(failed[0].node)}{_failure_text(failed[0], records)}"
    if unfinished := sum(side.after != SUCCESS for side in sides):
        return f"has not ended on {share(unfinished)}"
    return f"succeeded on {share(len(sides))}"


def _failure_text(record: StoredRecord, records: list[StoredRecord]) -> str:
    """Return the end of an outcome's sentence, which says why the entity failed. It is empty if it did not fail."""
    event = record.event
    if record.after != FAILED:
        return ""
    if event[TAG_FIELD] == "Expired":
        waited_for = WAITS_FOR[record.machine][record.before]
        if (record.machine, record.before) == ("sender", PARKED):
            waited_for = f"node {name_of(record.node)} to open the room that a receiver had asked for"
        return f": waited {event['after_s']:g} s for {waited_for} (deadline)"
    if event[TAG_FIELD] == Closed.__name__ and record.machine in _SIDES:
        closed, waited_for = failure_from_close(None, Closed()), WAITS_FOR[record.machine][record.before]
        return f": {closed.message}, while it waited for {waited_for} ({closed.code})"
    if event[TAG_FIELD] == "Restarted":
        return f": {name_of(record.node)} restarted (restarted)"
    # A failure that the machine itself detected is not in its own event, only in the abort that its peer received.
    caused_by_node = (r.event for r in records if r.key == record.key and r.cause and r.cause[0] == record.node)
    if failure := next(filter(None, (each.get("failure") for each in (event, *caused_by_node))), None):
        return f": {failure['message'][:MAX_VALUE_CHARS]} ({failure['code']})"
    return f", because of the event {event[TAG_FIELD]}"
