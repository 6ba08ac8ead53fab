"""Checks a machine's table, and fills it in so that every state has a verdict for every event."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any

from ..events.errors import KvratchetError
from ..events.event import Event, Failure, Message
from ..events.real_numbers import is_number
from .state_tree import StateTree, has_deadline, walk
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
_Written = dict[tuple[str, type[Event]], list[Row[Any]]]
"""A machine's own rows, by the source that they name and by event type."""


class DefinitionError(KvratchetError, ValueError):
    """A machine's definition breaks a rule. The message names the machine and the rule."""


def index_states(states: Sequence[State[Any]], can_fail: bool) -> StateTree:
    """Check the states and return them as a tree, with `FAILED` last if the machine can fail."""
    failed = [state for state in states if state.name == FAILED]
    if failed and not can_fail:
        raise DefinitionError("it has a failed state, but can_fail=False")
    if can_fail:
        states = [*(state for state in states if state.name != FAILED), *(failed or [State[Any](FAILED, final=True)])]
    taken = {NEW, STAY, ""}
    for *parents, state in walk(states):
        if (name := state.name) in taken or (name == FAILED and parents):
            raise DefinitionError(f"the state name {name!r} is taken")
        taken.add(name)
        _check_state(state, parents)
    return StateTree(states)


def _check_state(state: State[Any], parents: Sequence[State[Any]]) -> None:
    check_text("a state's name", state.name)
    check_text(f"waits_for= of state {state.name}", state.waits_for)
    if state.name == FAILED and not state.final:
        raise DefinitionError("the failed state must be final")
    if state.children and (state.final or state.rank is not None):
        raise DefinitionError(f"state {state.name} has children, so give them the rank or final=True instead")
    if state.final and state.rank is not None:
        raise DefinitionError(f"state {state.name} is final, so it ranks above the rest: drop its rank")
    if not (state.final or state.children):
        if state.rank is None:
            raise DefinitionError(f"state {state.name} needs a rank")
        if all(each.deadline is None for each in (*parents, state)):
            raise DefinitionError(f"state {state.name} needs a deadline: seconds, a function, or NO_DEADLINE")
    if not (state.deadline is None or callable(state.deadline) or is_number(state.deadline)):
        raise DefinitionError(f"the deadline of {state.name} is a number of seconds, not {state.deadline!r}")
    if not (state.deadline is None or callable(state.deadline) or float(state.deadline) >= 0):
        raise DefinitionError(f"state {state.name} has a deadline of {state.deadline} s")
    check_functions(f"state {state.name}", deadline=state.deadline, owes=state.owes, entered=state.entered)


def check_text(what: str, value: object) -> None:
    """Raise `DefinitionError` unless `value` is text. Other values can make a log unreadable."""
    if not isinstance(value, str):
        raise DefinitionError(f"{what} must be a str, not {value!r}")


def check_functions(owner: str, **functions: object) -> None:
    """Raise `DefinitionError` unless each of these is None or a function that is not `async`."""
    for name, function in functions.items():
        if not (function is None or callable(function) or name == "deadline"):
            raise DefinitionError(f"{name}= of {owner} must be a function, not {function!r}")
        if iscoroutinefunction(function) or isasyncgenfunction(function):
            raise DefinitionError(
                f"{name}= of {owner} is async, but a machine's functions cannot wait."
                " Wait in an effect handler, and return the result as an event"
            )


def rank_states(states: dict[str, State[Any]]) -> dict[str, int]:
    """Return the rank of every state. `NEW` ranks lowest, final states above the others, and `FAILED` highest."""
    ranks = {name: state.rank for name, state in states.items() if state.rank is not None}
    lowest, highest = min(ranks.values(), default=0), max(ranks.values(), default=0)
    finals = {name: highest + 1 + (name == FAILED) for name, state in states.items() if state.final}
    return {NEW: lowest - 1, **ranks, **finals}


def compile_table(tree: StateTree, ranks: dict[str, int], rows: Sequence[Row[Any]]) -> Table:
    """Check the rows and return them as a table, with a default row wherever an event could find none."""
    written: _Written = {}
    for row in rows:
        _check_row(row, tree)
        for source in row.sources:
            earlier = written.setdefault((source, row.event), [])
            if earlier and earlier[-1].when in (None, row.when):
                raise DefinitionError(
                    f"{row.event.__name__} in {source} is ambiguous: an earlier row always takes it."
                    " Give that row a guard of its own"
                )
            earlier.append(row)

    table: Table = {source: {} for source in ranks}
    for event in dict.fromkeys([*(row.event for row in rows), *BUILT_IN_EVENTS]):
        by_source = {source: list(_rows_in(source, event, written, tree)) for source in ranks}
        first_rank = min((ranks[s] for s, own in by_source.items() if any(r.targets for r in own)), default=math.inf)
        for source, own in by_source.items():
            for row in own:
                _check_moves(source, row, tree, ranks)
            if not own or own[-1].when is not None:
                own.append(_default_row(source, event, bool(own), first_rank <= ranks[source], tree, written))
            table[source][event] = tuple(own)
    _check_reachable(tree, table)
    return table


def _rows_in(source: str, event: type[Event], written: _Written, tree: StateTree) -> Iterator[Row[Any]]:
    """Yield the rows to try for an event in a state: its own, and then those of each state that encloses it."""
    if source == NEW:
        yield from written.get((NEW, event), ())
        return
    covering = tree.covering[source]
    for depth, state in reversed(list(enumerate(covering))):
        outer = {parent.name for parent in covering[:depth] if has_deadline(parent)}
        for row in written.get((state.name, event), ()):
            # A state's edge for its own deadline, such as a retry, must not swallow the deadline of a parent.
            if event is Expired and outer and has_deadline(state):
                row = replace(row, when=partial(_holds_within, outer, row))
            yield row
            if row.when is None:
                return


def written_row(row: Row[Any]) -> Row[Any]:
    """Return the user's own row for a row of the table. They differ where `_rows_in` has narrowed the guard."""
    guard: Any = row.when
    return guard.args[1] if getattr(guard, "func", None) is _holds_within else row


def _holds_within(outer: set[str], row: Row[Any], data: object, event: Expired) -> bool:
    return event.parent not in outer and (row.when is None or row.when(data, event))


def _check_row(row: Row[Any], tree: StateTree) -> None:
    event: Any = row.event
    if not (isinstance(event, type) and issubclass(event, Event)) or event in (Event, Message):
        raise DefinitionError(f"{event!r} is not a subclass of Event")
    name = row.event.__name__
    if row.event in (Crashed, Restarted):
        raise DefinitionError(f"{name} belongs to the engine and takes no row")
    if row.reason is None and not row.targets:
        raise DefinitionError(f"the edge for {name} has no target")
    if not row.targets:
        check_text(f"the argument why= of the row for {name}", row.reason)
    if (len(row.targets) > 1) != (row.choose is not None):
        raise DefinitionError(f"the edge for {name} needs choose= if, and only if, it has several targets")
    for state in (*(s for s in row.sources if s != NEW), *(t for t in row.targets if t != STAY)):
        if state not in tree.by_name:
            raise DefinitionError(f"{name} names the unknown state {state!r}; there are {', '.join(tree.by_name)}")
    check_functions(
        f"the row for {name}", when=row.when, apply=row.apply, choose=row.choose, failure=row.failure, react=row.react
    )


def _check_moves(source: str, row: Row[Any], tree: StateTree, ranks: dict[str, int]) -> None:
    """Check where a row may lead from one innermost state."""
    name, is_final = row.event.__name__, source != NEW and tree.leaves[source].final
    for target in map(tree.entry, row.targets):
        if target == STAY:
            if source == NEW:
                raise DefinitionError(f"the opening edge for {name} needs a state to go to")
            if row.event is Expired and not is_final:
                raise DefinitionError(
                    f"after Expired with STAY, {source} would wait for ever; name {source} to enter it afresh"
                )
        elif ranks[target] < ranks[source]:
            raise DefinitionError(f"{name} goes backward, from {source} to {target}; to allow that, give both one rank")
        elif is_final and target not in (source, FAILED):
            raise DefinitionError(f"{name} leaves the final state {source} for {target}")


def _default_row(
    source: str, event: type[Event], guarded: bool, is_past: bool, tree: StateTree, written: _Written
) -> Row[Any]:
    """Return the row for an event that none of the machine's own rows takes in this state.

    Args:
        guarded: Whether the machine does have rows for this state and event, but each has a guard.
        is_past: Whether an edge takes the event from a state of the same or a lower rank.
    """
    can_fail = FAILED in tree.leaves
    if event is Crashed and can_fail and source != FAILED:
        return edge(source, Crashed, FAILED)
    if source == NEW:
        return reject(NEW, event, "no guard allows it") if guarded else ignore(NEW, event, UNKNOWN_KEY)
    state = tree.leaves[source]
    if event is Restarted:
        restarted = Failure("restarted", "the node restarted")
        target = FAILED if can_fail and not state.final else STAY
        return edge(source, Restarted, target, failure=lambda data, event: restarted)
    if state.final:
        return ignore(source, event, f"already {source}")
    if event is Expired and (timed := list(_unanswered_deadlines(source, tree, written))):
        if not can_fail:
            raise DefinitionError(f"state {timed[0]} has a deadline but cannot fail: add an edge for Expired")
        return edge(timed, Expired, FAILED, failure=lambda _, e: _missed(tree.by_name.get(e.parent, state), e))
    if event in (Fail, WorkFailed) and can_fail:
        return edge(source, event, FAILED)
    if guarded:
        return reject(source, event, "no guard allows it")
    return ignore(source, event, "late or repeated") if is_past else reject(source, event, f"not allowed in {source}")


def _unanswered_deadlines(source: str, tree: StateTree, written: _Written) -> Iterator[str]:
    """Yield the states around an entity in `source` whose `Expired` no unguarded row of the machine takes."""
    for state in tree.covering[source]:
        if any(row.when is None for row in written.get((state.name, Expired), ())):
            return
        if has_deadline(state):
            yield state.name


def _missed(state: State[Any], event: Expired) -> Failure:
    awaited = f"for {state.waits_for}" if state.waits_for else f"in {state.name}"
    return Failure("deadline", f"waited {event.after_s:g} s {awaited}")


def moves(table: Table) -> Iterator[tuple[str, Row[Any], str]]:
    """Yield every edge of a compiled table, as its source, its row and one of its targets."""
    for source, by_event in table.items():
        for rows in by_event.values():
            for row in rows:
                for target in row.targets:
                    yield source, row, target


def _check_reachable(tree: StateTree, table: Table) -> None:
    steps = {(source, tree.entry(target)) for source, _, target in moves(table)}
    reached = {NEW}
    while further := {target for source, target in steps if source in reached} - reached:
        reached |= further
    if unreached := [name for name in tree.leaves if name not in reached]:
        raise DefinitionError(f"nothing leads from NEW to {', '.join(unreached)}")
