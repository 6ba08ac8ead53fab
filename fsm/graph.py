"""The bridge to `transitions`: a machine's graph out, for inspection and diagrams, and a user's graph in."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..events.event import Event
from .compiler import DefinitionError, moves
from .machine import Machine
from .table import FAILED, NEW, STAY, Crashed, Data, Entity, Fail, Restarted, Row, State, WorkFailed, edge

if TYPE_CHECKING:
    import transitions

_APPLY_EVERYWHERE = (Crashed, Fail, Restarted, WorkFailed)


def to_transitions(machine: Machine[Any]) -> "transitions.Machine":
    import transitions

    states = [transitions.State(name, final=state.final) for name, state in machine.states.items()]
    graph = transitions.Machine(model=None, states=[NEW, *states], initial=NEW, auto_transitions=False)
    for source, row, target in moves(machine.table):
        if row.event not in _APPLY_EVERYWHERE or target not in (FAILED, STAY):
            graph.add_transition(row.event.__name__, source, None if target == STAY else target)
    return graph


def _walk(graph: "transitions.Machine") -> Iterator[tuple[str, Any]]:
    for trigger, event in graph.events.items():
        for leaving in event.transitions.values():
            for transition in leaving:
                yield trigger, transition


def to_mermaid(machine: Machine[Any]) -> str:
    """Edges that change data only are left out, as are the built-in ways to fail from anywhere."""
    ids = {NEW: "[*]"} | {name: f"s{index}" for index, name in enumerate(machine.states)}
    order = list(ids)
    arrows = sorted(
        {(order.index(t.source), order.index(t.dest), trigger) for trigger, t in _walk(machine.graph) if t.dest}
    )
    lines = ["stateDiagram-v2"]
    lines += [f'    state "{_escaped(name)}" as {ids[name]}' for name in machine.states]
    for (source, target), group in groupby(arrows, key=lambda arrow: arrow[:2]):
        triggers = ", ".join(_escaped(arrow[2]) for arrow in group)
        lines.append(f"    {ids[order[source]]} --> {ids[order[target]]}: {triggers}")
    lines += [f"    {ids[name]} --> [*]" for name, state in machine.states.items() if state.final]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text)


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
    for trigger, transition in _walk(graph):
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
