"""Builds a machine from a graph that was written with the `transitions` library."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from ..events.event import Event
from .compiler import DefinitionError
from .machine import Machine
from .table import NEW, STAY, Data, Entity, Row, State, edge

if TYPE_CHECKING:
    import transitions

T = TypeVar("T")


def from_transitions(
    name: str,
    graph: "transitions.Machine",
    *,
    opening: type[Event],
    events: Mapping[str, type[Event]],
    ranks: Mapping[Any, int],
    deadlines: Mapping[Any, float | Callable[[Entity[Data]], float]],
) -> Machine[Data]:
    """Return a machine with the states and edges of a `transitions.Machine`.

    Callbacks belong to a `transitions` model, and are left behind. The children of a `HierarchicalMachine` become
    nested states under their full names, such as `"active_paid"`. An `Enum` state goes by its member's name.

    Args:
        name: The new machine's name.
        graph: The `transitions` machine to convert.
        opening: The event type that creates an entity, in the graph's initial state.
        events: The event type for each trigger. The automatic `to_<state>` triggers may be left out.
        ranks: The rank of each unfinished state that has no children, by name or by `Enum` member. One without a rank
            is final.
        deadlines: The deadline of each unfinished state, as for `State.deadline`.

    Raises:
        DefinitionError: A trigger has no event type, `ranks` or `deadlines` names an unknown state, or the result
            breaks a rule of `Machine`. A transition with a condition is refused too, because dropping the condition
            would change which moves are allowed. So are parallel states, and a move into a parent that has no initial
            child.
    """
    try:
        found = {state.name: state for state in _walk(graph, getattr(graph.state_cls, "separator", "_"))}
        ranks, deadlines = _by_name(ranks, found), _by_name(deadlines, found)
        rows = _rows(graph, found, opening, events)
        _check_parents(found, rows, ranks)
    except DefinitionError as error:
        raise DefinitionError(f"machine {name}: {error}") from None

    def converted(state: _Found) -> State[Data]:
        children = [converted(child) for child in found.values() if child.parent is state]
        children.sort(key=lambda child: child.name != state.initial)
        is_final = not children and state.name not in ranks
        rank, deadline = ranks.get(state.name), deadlines.get(state.name)
        return State(state.name, rank=rank, final=is_final, deadline=deadline, children=children)

    return Machine(name, states=[converted(state) for state in found.values() if state.parent is None], edges=rows)


@dataclass
class _Found:
    """One state of the graph, under its full name."""

    name: str
    original: Any
    parent: "_Found | None"
    prefix: str
    """What the full names of its children begin with."""
    initial: str | None
    """The full name of its initial child."""

    def ancestors(self) -> Iterator[str]:
        if self.parent is not None:
            yield self.parent.name
            yield from self.parent.ancestors()


def _walk(scope: Any, separator: str, parent: _Found | None = None) -> Iterator[_Found]:
    """Yield each state within the graph or within one of its states, with a parent before its children."""
    for local_name, state in getattr(scope, "states", {}).items():
        name = (parent.prefix if parent else "") + _name_of(local_name)
        initial = _only_one(getattr(state, "initial", None))
        prefix = name + separator
        yield (found := _Found(name, state, parent, prefix, initial and prefix + _name_of(initial)))
        yield from _walk(state, separator, found)


def _only_one(initial: Any) -> Any:
    if initial.__class__ is not list:
        return initial
    if len(initial) > 1:
        raise DefinitionError(f"{initial} are parallel states; make a machine for each")
    return _only_one(initial[0]) if initial else None


def _name_of(state: object) -> str:
    return str(getattr(state, "name", state))


def _full_name(state: object, found: Mapping[str, _Found]) -> str:
    matches = (each.name for each in found.values() if isinstance(state, Enum) and each.original.value is state)
    return next(matches, _name_of(state))


def _by_name(values: Mapping[Any, T], found: Mapping[str, _Found]) -> dict[str, T]:
    named = {_full_name(state, found): value for state, value in values.items()}
    if unknown := sorted(named.keys() - found.keys()):
        raise DefinitionError(f"the graph has no state {', '.join(unknown)}; there are {', '.join(found)}")
    return named


def _rows(
    graph: Any, found: Mapping[str, _Found], opening: type[Event], events: Mapping[str, type[Event]]
) -> list[Row[Data]]:
    """Return the opening edge and an edge for each transition, whether the graph or one of its states holds it."""
    rows: list[Row[Data]] = [edge(NEW, opening, _full_name(_only_one(graph.initial), found))]
    taken: set[tuple[str, str]] = set()
    # The `transitions` library tries the transitions of an inner state first, whatever their source is.
    for scope, prefix in reversed([(graph, ""), *((state.original, state.prefix) for state in found.values())]):
        inner = set(taken)
        for trigger, event in getattr(scope, "events", {}).items():
            for transition in chain.from_iterable(event.transitions.values()):
                if graph.auto_transitions and trigger == f"to_{transition.dest}" and trigger not in events:
                    continue
                if trigger not in events:
                    raise DefinitionError(f"events= has no type for the trigger {trigger!r}")
                if transition.conditions:
                    raise DefinitionError(f"{trigger!r} has a condition; write it as edge(when=...)")
                source = prefix + transition.source
                covering = (source, *(found[source].ancestors() if source in found else ()))
                if not any((state, trigger) in inner for state in covering):
                    taken.add((source, trigger))
                    rows.append(edge(source, events[trigger], prefix + transition.dest if transition.dest else STAY))
    return rows


def _check_parents(found: Mapping[str, _Found], rows: list[Row[Data]], ranks: Mapping[str, int]) -> None:
    """Refuse the nesting that would behave differently here, where an entity is always in an innermost state."""
    parents = {state.parent.name for state in found.values() if state.parent}
    sources = {row.sources[0] for row in rows}
    for target in (row.targets[0] for row in rows):
        while target in parents:
            if (child := found[target].initial) is None:
                raise DefinitionError(f"{target} is entered, but has no initial child; give it one with 'initial'")
            target = child
    for state in found.values():
        if state.name not in parents and state.name not in ranks and not sources.isdisjoint(state.ancestors()):
            raise DefinitionError(f"{state.name} needs a rank, because a transition of its parent can leave it")
