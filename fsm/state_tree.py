"""A machine's states as a tree, in which a parent's rows, deadline and `owes` cover its children."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..events.event import Event
from .table import Entity, Expired, State

Path = tuple[State[Any], ...]
"""A state together with the states that enclose it, from the outermost to the state itself."""
Parents = tuple[tuple[str, float, int], ...]
"""The type of `Entity.parents`."""


def walk(states: Sequence[State[Any]], parents: Path = ()) -> Iterator[Path]:
    """Yield the path of each state, with a parent before its children."""
    for state in states:
        yield (path := (*parents, state))
        yield from walk(state.children, path)


def has_deadline(state: State[Any]) -> bool:
    return state.deadline is not None and state.deadline != math.inf


def entry_into(state: str, entity: Entity[Any]) -> tuple[float, int]:
    """Return the time and the record at which an entity entered its state, or one that encloses it."""
    for name, since, seq in entity.parents:
        if name == state:
            return since, seq
    return entity.since, entity.seq


class StateTree:
    """The states of one machine. A leaf is a state without children, and an entity is always in a leaf."""

    def __init__(self, roots: Sequence[State[Any]]) -> None:
        self.roots = tuple(roots)
        self.paths = {path[-1].name: path for path in walk(roots)}
        self.by_name = {name: path[-1] for name, path in self.paths.items()}
        self.leaves = {name: state for name, state in self.by_name.items() if not state.children}
        self.covering = {name: (leaf,) if leaf.final else self.paths[name] for name, leaf in self.leaves.items()}
        """By leaf, the states whose rows, deadline and `owes` hold in it. A parent does not cover a final state."""
        self.is_nested = len(self.leaves) < len(self.by_name)

    def entry(self, target: str) -> str:
        """Return the leaf to which an edge to `target` leads."""
        while (state := self.by_name.get(target)) is not None and state.children:
            target = state.children[0].name
        return target

    def leaves_in(self, name: str) -> list[str]:
        """Return the leaves that lie in a state, or the state itself if it is a leaf."""
        return [path[-1].name for path in walk([self.by_name[name]]) if not path[-1].children]

    def encloses(self, name: str, leaf: str) -> bool:
        """Return whether an entity in `leaf` is in the state `name`."""
        return any(state.name == name for state in self.paths.get(leaf, ()))

    def can_expire(self, leaf: str) -> bool:
        """Return whether any deadline runs in a leaf."""
        return any(map(has_deadline, self.covering[leaf]))

    def can_change(self, leaf: str) -> bool:
        """Return whether an entity in a leaf may get an event with nobody's help: from a deadline or from `owes`."""
        return any(state.owes is not None or has_deadline(state) for state in self.covering[leaf])

    def parents_after(self, before: Entity[Any], event: Event, target: str, now: float, seq: int) -> Parents:
        """Return an entity's `parents` after an edge to `target`.

        A parent keeps its entry, unless the target is that parent or encloses it, or its own deadline caused the edge.
        """
        expired = event.parent if type(event) is Expired else None
        kept = {parent[0]: parent for parent in before.parents if parent[0] != expired}
        named = len(self.paths[target]) - 1
        return tuple(
            kept[state.name] if depth < named and state.name in kept else (state.name, now, seq)
            for depth, state in enumerate(self.paths[self.entry(target)][:-1])
        )

    def parents_now(self, entity: Entity[Any], stored: Parents) -> Parents:
        """Return a stored entity's `parents` in this tree.

        A new name in the place of one that is gone is a renaming. Any other new parent counts from the entity's entry.
        """
        known = {parent[0]: parent for parent in stored}
        for (name, since, seq), state in zip(stored, self.paths[entity.state][:-1], strict=False):
            if name not in self.by_name:
                known.setdefault(state.name, (state.name, since, seq))
        names = (state.name for state in self.paths[entity.state][:-1])
        return tuple(known.get(name) or (name, entity.since, entity.seq) for name in names)
