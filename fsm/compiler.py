"""Checks a machine's table, and fills it in so that every state has a verdict for every event."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..events.errors import KvratchetError
from ..events.event import Event, Failure, Message
from .table import (
    FAILED,
    NEW,
    STAY,
    Crashed,
    Expired,
    Fail,
    Restarted,
    Row,
    State,
    WorkFailed,
    edge,
    ignore,
    reject,
)

BUILT_IN_EVENTS: tuple[type[Event], ...] = (Fail, Expired, WorkFailed, Crashed, Restarted)
"""The events that every machine takes, without rows of its own."""
UNKNOWN_KEY = "no such entity: never opened, or evicted"
"""The reason with which an event for a key that has no entity is ignored."""

Table = dict[str, dict[type[Event], tuple[Row[Any], ...]]]
"""The rows to try in order, by state and then by event type. The last row of each tuple has no guard."""


class DefinitionError(KvratchetError, ValueError):
    """A machine's definition breaks a rule. The message names the machine and the rule."""


def index_states(states: Sequence[State[Any]], can_fail: bool) -> dict[str, State[Any]]:
    """Check the states and return them by name, with `FAILED` last if the machine can fail."""
    by_name: dict[str, State[Any]] = {}
    for state in states:
        if state.name in by_name or state.name in (NEW, STAY, ""):
            raise DefinitionError(f"the state name {state.name!r} is taken")
        _check_state(state)
        by_name[state.name] = state
    if can_fail:
        by_name[FAILED] = by_name.pop(FAILED, State(FAILED, final=True))
    elif FAILED in by_name:
        raise DefinitionError("it has a failed state, but can_fail=False")
    return by_name


def _check_state(state: State[Any]) -> None:
    if state.name == FAILED and not state.final:
        raise DefinitionError("the failed state must be final")
    if state.final and state.rank is not None:
        raise DefinitionError(f"state {state.name} is final, so it ranks above the rest: drop its rank")
    if not state.final and state.rank is None:
        raise DefinitionError(f"state {state.name} needs a rank")
    if not state.final and state.deadline is None:
        raise DefinitionError(f"state {state.name} needs a deadline: seconds, a function, or NO_DEADLINE")
    if not (state.deadline is None or callable(state.deadline) or state.deadline >= 0):
        raise DefinitionError(f"state {state.name} has a deadline of {state.deadline} s")


def rank_states(states: dict[str, State[Any]]) -> dict[str, int]:
    """Return the rank of every state. `NEW` ranks lowest, final states above the others, and `FAILED` highest."""
    ranks = {name: state.rank for name, state in states.items() if state.rank is not None}
    lowest, highest = min(ranks.values(), default=0), max(ranks.values(), default=0)
    finals = {name: highest + 1 + (name == FAILED) for name, state in states.items() if state.final}
    return {NEW: lowest - 1, **ranks, **finals}


def compile_table(states: dict[str, State[Any]], ranks: dict[str, int], rows: Sequence[Row[Any]]) -> Table:
    """Check the rows and return them as a table, with a default row wherever an event could find none."""
    written: dict[tuple[str, type[Event]], list[Row[Any]]] = {}
    for row in rows:
        _check_row(row, states, ranks)
        for source in row.sources:
            earlier = written.setdefault((source, row.event), [])
            if earlier and earlier[-1].when in (None, row.when):
                raise DefinitionError(
                    f"{row.event.__name__} in {source} is ambiguous: an earlier row always takes it."
                    " Give that row a guard of its own"
                )
            earlier.append(row)

    events = list(dict.fromkeys([*(row.event for row in rows), *BUILT_IN_EVENTS]))
    table: Table = {}
    for source in ranks:
        table[source] = {}
        for event in events:
            own = written.get((source, event), [])
            if not own or own[-1].when is not None:
                own = [*own, _default_row(source, event, bool(own), states, ranks, rows)]
            table[source][event] = tuple(own)
    _check_reachable(states, table)
    return table


def _check_row(row: Row[Any], states: dict[str, State[Any]], ranks: dict[str, int]) -> None:
    event: Any = row.event
    if not (isinstance(event, type) and issubclass(event, Event)) or event in (Event, Message):
        raise DefinitionError(f"{event!r} is not a subclass of Event")
    name = row.event.__name__
    if row.event in (Crashed, Restarted):
        raise DefinitionError(f"{name} belongs to the engine and takes no row")
    if row.reason is None and not row.targets:
        raise DefinitionError(f"the edge for {name} has no target")
    if (len(row.targets) > 1) != (row.choose is not None):
        raise DefinitionError(f"the edge for {name} needs choose= if, and only if, it has several targets")
    for state in (*(s for s in row.sources if s != NEW), *(t for t in row.targets if t != STAY)):
        if state not in states:
            raise DefinitionError(f"{name} names the unknown state {state!r}; there are {', '.join(states)}")
    for source in row.sources:
        for target in row.targets:
            if target == STAY:
                if source == NEW:
                    raise DefinitionError(f"the opening edge for {name} needs a state to go to")
                if row.event is Expired and not states[source].final:
                    raise DefinitionError(
                        f"after Expired with STAY, {source} would wait for ever; name {source} to enter it afresh"
                    )
            elif ranks[target] < ranks[source]:
                raise DefinitionError(f"{name} goes backward, from {source} to {target}")
            elif source != NEW and states[source].final and target not in (source, FAILED):
                raise DefinitionError(f"{name} leaves the final state {source} for {target}")


def _default_row(
    source: str,
    event: type[Event],
    guarded: bool,
    states: dict[str, State[Any]],
    ranks: dict[str, int],
    rows: Sequence[Row[Any]],
) -> Row[Any]:
    """Return the row for an event that none of the machine's own rows takes in this state.

    `guarded` says that the machine does have rows for this state and event, but that each has a guard.
    """
    can_fail = FAILED in states
    if event is Crashed and can_fail and source != FAILED:
        return edge(source, Crashed, FAILED)
    if source == NEW:
        return reject(NEW, event, "no guard allows it") if guarded else ignore(NEW, event, UNKNOWN_KEY)
    state = states[source]
    if event is Restarted:
        restarted = Failure("restarted", "the node restarted")
        target = FAILED if can_fail and not state.final else STAY
        return edge(source, Restarted, target, failure=lambda data, event: restarted)
    if state.final:
        return ignore(source, event, f"already {source}")
    if event is Expired and state.deadline != math.inf:
        if not can_fail:
            raise DefinitionError(f"state {source} has a deadline but cannot fail: add an edge for Expired")
        awaited = f"for {state.waits_for}" if state.waits_for else f"in {source}"
        return edge(
            source,
            Expired,
            FAILED,
            failure=lambda _, e: Failure("deadline", f"waited {e.after_s:g} s {awaited}"),
        )
    if event in (Fail, WorkFailed) and can_fail:
        return edge(source, event, FAILED)
    if guarded:
        return reject(source, event, "no guard allows it")
    # The entity is past the event if an edge takes that event from a state of the same or a lower rank.
    edges = [row for row in rows if row.event is event and row.targets]
    if any(ranks[other] <= ranks[source] for row in edges for other in row.sources):
        return ignore(source, event, "late or repeated")
    return reject(source, event, f"not allowed in {source}")


def moves(table: Table) -> Iterator[tuple[str, Row[Any], str]]:
    """Yield every edge of a compiled table, as its source, its row and one of its targets."""
    for source, by_event in table.items():
        for rows in by_event.values():
            for row in rows:
                for target in row.targets:
                    yield source, row, target


def _check_reachable(states: dict[str, State[Any]], table: Table) -> None:
    steps = {(source, target) for source, _, target in moves(table)}
    reached = {NEW}
    while further := {target for source, target in steps if source in reached} - reached:
        reached |= further
    if unreached := [name for name in states if name not in reached]:
        raise DefinitionError(f"nothing leads from NEW to {', '.join(unreached)}")
