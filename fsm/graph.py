"""Exports a machine's table as a `transitions` graph or as a Mermaid diagram."""

from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from .compiler import Table, moves
from .table import FAILED, NEW, STAY, Crashed, Fail, Restarted, State, WorkFailed

if TYPE_CHECKING:
    import transitions

_APPLY_EVERYWHERE = (Crashed, Fail, Restarted, WorkFailed)


def to_transitions(states: Mapping[str, State[Any]], table: Table) -> "transitions.Machine":
    """Return a `transitions` machine without models. An edge to `STAY` becomes an internal transition."""
    import transitions

    nodes = [transitions.State(name, final=state.final) for name, state in states.items()]
    graph = transitions.Machine(model=None, states=[NEW, *nodes], initial=NEW, auto_transitions=False)
    for source, trigger, target in _shown_moves(table):
        graph.add_transition(trigger, source, None if target == STAY else target)
    return graph


def to_mermaid(states: Mapping[str, State[Any]], table: Table) -> str:
    """Return a Mermaid state diagram, without the edges that change only data."""
    ids = {NEW: "[*]"} | {name: f"s{index}" for index, name in enumerate(states)}
    order = list(ids)
    arrows = sorted(
        {
            (order.index(source), order.index(target), trigger)
            for source, trigger, target in _shown_moves(table)
            if target != STAY
        }
    )
    lines = ["stateDiagram-v2"]
    lines += [f'    state "{_escaped(name)}" as {ids[name]}' for name in states]
    for (source, target), group in groupby(arrows, key=lambda arrow: arrow[:2]):
        triggers = ", ".join(_escaped(arrow[2]) for arrow in group)
        lines.append(f"    {ids[order[source]]} --> {ids[order[target]]}: {triggers}")
    lines += [f"    {ids[name]} --> [*]" for name, state in states.items() if state.final]
    return "\n".join(lines)


def _shown_moves(table: Table) -> list[tuple[str, str, str]]:
    """Return each edge's source, event name and target, but not the built-in ways to fail from any state."""
    return [
        (source, row.event.__name__, target)
        for source, row, target in moves(table)
        if row.event not in _APPLY_EVERYWHERE or target not in (FAILED, STAY)
    ]


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text)
