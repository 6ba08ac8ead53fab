"""Steers a test of a machine towards its edges, by finding paths to them and values that their guards accept."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import msgspec
from msgspec import Struct, structs

from ...events.event import Event
from ...fsm.compiler import moves, written_row
from ...fsm.machine import Machine
from ...fsm.table import STAY, Row
from ..blocking_calls import is_library_file

_MAX_VALUES = 200
_MAX_CALL_DEPTH = 3
_TRIES = 200
_MIN_TRIES = 20
"""It goes on this long after an event fits, in case another makes a function raise."""
_CONTAINERS = (tuple, list, set, frozenset, dict)


class Edge(NamedTuple):
    """One target of one of a machine's own edges."""

    row: int
    """The row's place in the machine's `edges`."""
    target: str


class Steering:
    """Knows one machine's edges, and the constants that its functions mention."""

    def __init__(self, machine: Machine[Any]) -> None:
        self._machine = machine
        self._index_of = {id(row): index for index, row in enumerate(machine.edges)}
        self.edges = [Edge(index, target) for index, row in enumerate(machine.edges) for target in row.targets]
        self._moves = [
            (source, Edge(index, target))
            for source, row, target in moves(machine.table)
            if (index := self._index_of.get(id(written_row(row)))) is not None
        ]
        rows, states = machine.edges, machine.tree.by_name.values()
        functions = [
            *(each for row in rows for each in (row.when, row.apply, row.choose, row.failure, row.react)),
            *(each for state in states for each in (state.deadline, state.owes, state.entered)),
        ]
        self._constants = _distinct(value for function in functions for value in _values_in(function, 0))
        self.first_towards = cache(self._first_towards)
        self._fitting_constants = cache(partial(_fitting, self._constants))

    def describe(self, edge: Edge) -> str:
        row = self._machine.edges[edge.row]
        return f"edges[{edge.row}], {' or '.join(row.sources)} --{row.event.__name__}--> {edge.target}"

    def taken(self, row: Row[Any], state: str, has_stayed: bool) -> Edge | None:
        """Return the edge by which a row has led to `state`, if the row is one of the machine's own edges."""
        if (index := self._index_of.get(id(written_row(row)))) is None or not row.targets:
            return None
        return Edge(index, STAY if has_stayed else next(t for t in row.targets if self._machine.tree.entry(t) == state))

    def available(self, state: str) -> list[Edge]:
        return [edge for source, edge in self._moves if source == state]

    def _first_towards(self, goal: Edge, state: str) -> list[Edge]:
        """Return the edges from `state` that begin a shortest path to taking `goal`."""
        distance = {source: 0 for source, edge in self._moves if edge == goal}
        if state in distance:
            return [goal]
        pending = deque(distance)
        while pending:
            reached = pending.popleft()
            for source, edge in self._moves:
                if source not in distance and self._machine.tree.entry(edge.target) == reached:
                    distance[source] = distance[reached] + 1
                    pending.append(source)
        nearer = distance.get(state, 0) - 1
        return [edge for edge in self.available(state) if distance.get(self._machine.tree.entry(edge.target)) == nearer]

    def keeps_in_reach(self, goal: Edge, state: str, edge: Edge) -> bool:
        return bool(self.first_towards(goal, state if edge.target == STAY else self._machine.tree.entry(edge.target)))

    def fitted(self, event: Event, edge: Edge, state: str, data: Any, rng: random.Random) -> Event:
        """Return the event with fields changed to the machine's constants and the data's values.

        It prefers a change that makes one of the machine's functions raise, and then one that takes the edge.
        """
        own_values = cache(partial(_fitting, _distinct(_values_in(data, 0))))
        fitting: Event | None = None
        for tries in range(_TRIES):
            try:
                candidate = self._machine.codec.read_back(self._varied(event, own_values, rng))
            except (ValueError, TypeError):  # The event's class refuses these values.
                continue
            try:
                if self._takes(candidate, edge, state, data):
                    fitting = fitting or candidate
            except Exception:
                return candidate
            if fitting is not None and tries >= _MIN_TRIES:
                break
        return fitting or event

    def _varied(self, struct: Any, own_values: Any, rng: random.Random) -> Any:
        changes: dict[str, Any] = {}
        for field in _fields(struct.__class__):
            if isinstance(value := getattr(struct, field.name), Struct):
                changes[field.name] = self._varied(value, own_values, rng)
            elif values := rng.choice([(), own_values(field.type), *[self._fitting_constants(field.type)] * 2]):
                changes[field.name] = rng.choice(values)
        return structs.replace(struct, **changes)

    def _takes(self, event: Event, edge: Edge, state: str, data: Any) -> bool:
        rows = self._machine.table[state][type(event)]
        row = next(row for row in rows if row.when is None or row.when(data, event))
        if self._index_of.get(id(written_row(row))) != edge.row:
            return False
        after = data if row.apply is None else row.apply(data, event)
        chosen = row.choose and row.choose(after)
        return chosen is None or edge.target == (chosen if chosen in row.targets else STAY)


_fields = cache(structs.fields)


def _values_in(thing: Any, depth: int) -> Iterator[object]:
    """Yield the values that a thing holds. A function holds its constants, and the globals that it uses."""
    kind = thing.__class__
    if kind in (int, float):
        yield from (thing, thing + 1, thing - 1) if thing > 0 else (thing, thing + 1)
    elif issubclass(kind, _CONTAINERS):
        for item in sorted(thing, key=repr) if issubclass(kind, set | frozenset) else list(thing)[:_MAX_VALUES]:
            yield from _values_in(item, depth)
    elif issubclass(kind, Struct):
        yield from _values_in(structs.astuple(thing), depth)
    elif kind is partial:
        yield from _values_in((thing.func, thing.args, [*thing.keywords.values()]), depth)
    elif kind is MethodType:
        yield from _values_in(thing.__func__, depth)
    elif kind is FunctionType:
        if depth < _MAX_CALL_DEPTH and (depth == 0 or not is_library_file(thing.__code__.co_filename)):
            yield from _values_in([*_mentioned(thing, thing.__code__), thing.__defaults__], depth + 1)
            for cell in thing.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    yield from _values_in(cell.cell_contents, depth + 1)
    elif issubclass(kind, str | bytes | Enum) or kind.__module__ in ("decimal", "datetime", "uuid"):
        yield thing


def _mentioned(function: Any, code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentioned(function, constant)
        elif constant is not function.__doc__:
            yield constant
    yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)


def _distinct(values: Iterable[object]) -> list[object]:
    return list({(type(value), repr(value)): value for value in values}.values())[:_MAX_VALUES]


def _fitting(values: list[object], kind: Any) -> list[object]:
    """Return those of the values that a field of this type can hold, alone or as the one item of a collection."""
    fitting: list[object] = []
    for value in values:
        if kind in (timedelta, timedelta | None) and type(value) is int and value < 10**6:
            # A function that makes a timedelta has only the number among its constants.
            fitting += [timedelta(**{unit: value}) for unit in ("days", "hours", "minutes", "seconds")]
        for form in (value, [value]):
            with suppress(msgspec.ValidationError, TypeError, ArithmeticError):
                fitting.append(cast(object, msgspec.convert(form, kind)))
                break
    return fitting
