"""Builds a machine from a graph that was written with the `transitions` library."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..events.event import Event
from .compiler import DefinitionError
from .graph import transitions_of
from .machine import Machine
from .table import NEW, STAY, Data, Entity, Row, State, edge

if TYPE_CHECKING:
    import transitions


def from_transitions(
    name: str,
    graph: "transitions.Machine",
    *,
    opening: type[Event],
    events: Mapping[str, type[Event]],
    ranks: Mapping[str, int],
    deadlines: Mapping[str, float | Callable[[Entity[Data]], float]],
) -> Machine[Data]:
    """A machine with the states and edges of `graph`, which `opening` starts in its initial state.

    `events` gives the event type for each trigger. A state without a rank is final. Callbacks belong to
    a `transitions` model and are not brought in; a condition is refused, since dropping it would change
    which moves are allowed.
    """
    rows: list[Row[Data]] = [edge(NEW, opening, str(graph.initial))]
    for trigger, transition in transitions_of(graph):
        if graph.auto_transitions and trigger == f"to_{transition.dest}" and trigger not in events:
            continue
        if trigger not in events:
            raise DefinitionError(f"machine {name}: events= has no type for the trigger {trigger!r}")
        if transition.conditions:
            raise DefinitionError(f"machine {name}: {trigger!r} has a condition; write it as edge(when=...)")
        rows.append(edge(transition.source, events[trigger], transition.dest or STAY))
    names = [str(state) for state in graph.states]
    if unknown := sorted({*ranks, *deadlines} - {*names}):
        raise DefinitionError(f"machine {name}: the graph has no state {', '.join(unknown)}")
    states = [State(n, rank=ranks.get(n), final=n not in ranks, deadline=deadlines.get(n)) for n in names]
    return Machine(name, states=states, edges=rows)
