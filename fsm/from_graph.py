"""Builds a machine from a graph that was written with the `transitions` library."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING

from ..events.event import Event
from .compiler import DefinitionError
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
    """Return a machine with the states and edges of a `transitions.Machine`.

    Callbacks belong to a `transitions` model, and are left behind.

    Args:
        name: The new machine's name.
        graph: The `transitions` machine to convert.
        opening: The event type that creates an entity, in the graph's initial state.
        events: The event type for each trigger. The automatic `to_<state>` triggers may be left out.
        ranks: The rank of each unfinished state. A state without a rank is final.
        deadlines: The deadline of each unfinished state, as for `State.deadline`.

    Raises:
        DefinitionError: A trigger has no event type, `ranks` or `deadlines` names an unknown state, or the result
            breaks a rule of `Machine`. A transition with a condition is refused too, because dropping the condition
            would change which moves are allowed.
    """
    rows: list[Row[Data]] = [edge(NEW, opening, str(graph.initial))]
    for trigger, event in graph.events.items():
        for transition in chain.from_iterable(event.transitions.values()):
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
