"""The bridge to `transitions`: a machine's graph out, for inspection and diagrams, and a user's graph in."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from .compiler import Table, moves
from .table import FAILED, NEW, STAY, Crashed, Fail, Restarted, State, WorkFailed

if TYPE_CHECKING:
    import transitions

_APPLY_EVERYWHERE = (Crashed, Fail, Restarted, WorkFailed)


def to_transitions(states: Mapping[str, State[Any]], table: Table) -> "transitions.Machine":
    import transitions

    nodes = [transitions.State(name, final=state.final) for name, state in states.items()]
    graph = transitions.Machine(model=None, states=[NEW, *nodes], initial=NEW, auto_transitions=False)
    for source, row, target in moves(table):
        if row.event not in _APPLY_EVERYWHERE or target not in (FAILED, STAY):
            graph.add_transition(row.event.__name__, source, None if target == STAY else target)
    return graph


def transitions_of(graph: "transitions.Machine") -> Iterator[tuple[str, Any]]:
    for trigger, event in graph.events.items():
        for leaving in event.transitions.values():
            for transition in leaving:
                yield trigger, transition


def to_mermaid(states: Mapping[str, State[Any]], graph: "transitions.Machine") -> str:
    """Edges that change data only are left out, as are the built-in ways to fail from anywhere."""
    ids = {NEW: "[*]"} | {name: f"s{index}" for index, name in enumerate(states)}
    order = list(ids)
    arrows = sorted(
        {(order.index(t.source), order.index(t.dest), trigger) for trigger, t in transitions_of(graph) if t.dest}
    )
    lines = ["stateDiagram-v2"]
    lines += [f'    state "{_escaped(name)}" as {ids[name]}' for name in states]
    for (source, target), group in groupby(arrows, key=lambda arrow: arrow[:2]):
        triggers = ", ".join(_escaped(arrow[2]) for arrow in group)
        lines.append(f"    {ids[order[source]]} --> {ids[order[target]]}: {triggers}")
    lines += [f"    {ids[name]} --> [*]" for name, state in states.items() if state.final]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text)
