"""Exports a machine's table as a `transitions` graph or as a Mermaid diagram."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from .compiler import Table, moves
from .state_tree import StateTree
from .table import FAILED, NEW, STAY, Crashed, Fail, Restarted, Row, State, WorkFailed

if TYPE_CHECKING:
    import transitions

_APPLY_EVERYWHERE = (Crashed, Fail, Restarted, WorkFailed)


def to_transitions(tree: StateTree, table: Table) -> "transitions.Machine":
    """Return a flat `transitions` machine without models. An edge to `STAY` becomes an internal transition."""
    import transitions

    nodes = [transitions.State(name, final=state.final) for name, state in tree.leaves.items()]
    graph = transitions.Machine(model=None, states=[NEW, *nodes], initial=NEW, auto_transitions=False)
    for source, row, target in _shown_moves(table):
        graph.add_transition(row.event.__name__, source, None if target == STAY else tree.entry(target))
    return graph


def to_mermaid(tree: StateTree, table: Table) -> str:
    """Return a Mermaid state diagram, without the edges that change only data. A parent's edges are drawn once."""
    ids = {NEW: "[*]"} | {name: f"s{index}" for index, name in enumerate(tree.by_name)}
    order = list(ids)
    arrows = sorted(
        {
            (order.index(origin), order.index(target), row.event.__name__)
            for source, row, target in _shown_moves(table)
            for origin in ([NEW] if source == NEW else [state.name for state in tree.covering[source]])
            if target != STAY and origin in row.sources
        }
    )
    lines = ["stateDiagram-v2", *_state_lines(tree.roots, ids, "    ")]
    for (source, target), group in groupby(arrows, key=lambda arrow: arrow[:2]):
        triggers = ", ".join(_escaped(arrow[2]) for arrow in group)
        lines.append(f"    {ids[order[source]]} --> {ids[order[target]]}: {triggers}")
    lines += [f"    {ids[name]} --> [*]" for name, state in tree.leaves.items() if state.final]
    return "\n".join(lines)


def _state_lines(states: Sequence[State[Any]], ids: Mapping[str, str], indent: str) -> Iterator[str]:
    for state in states:
        yield f'{indent}state "{_escaped(state.name)}" as {ids[state.name]}' + " {" * bool(state.children)
        if state.children:
            yield from _state_lines(state.children, ids, indent + "    ")
            yield f"{indent}    [*] --> {ids[state.children[0].name]}"
            yield indent + "}"


def _shown_moves(table: Table) -> list[tuple[str, Row[Any], str]]:
    """Return each edge's source, row and target, but not the built-in ways to fail from any state."""
    return [
        (source, row, target)
        for source, row, target in moves(table)
        if row.event not in _APPLY_EVERYWHERE or target not in (FAILED, STAY)
    ]


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text)
