"""The parts from which a machine is written: states, rows, and the events that every machine knows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final, Generic, TypeVar

from msgspec import Struct

from ..events.event import Event, Failure, Value
from ..events.record import APPLIED, IGNORED, REJECTED, Verdict

NEW: Final = "(new)"
"""The source of an opening edge, which is the only way to create an entity. It means that the key has no entity yet."""
STAY: Final = "(stay)"
"""The target of an edge that changes only the data. Naming the state itself would enter it afresh, and restart its
deadline.
"""
FAILED: Final = "failed"
"""The name of the final state of an entity that has failed.

Every machine has this state, unless `can_fail=False`. It ranks highest, so nothing leaves it, and the entity keeps its
first `Failure`.
"""
NO_DEADLINE: Final = math.inf
"""The `deadline` of a state in which an entity may wait for ever."""


class Data(Value, omit_defaults=False):
    """The base class of an entity's data. Subclass it, give each field a default, and change it with `replace`.

    It is a frozen msgspec struct. Its lists, dicts and sets raise `TypeError` on a change in place, so build a new one:
    `replace(cart, items=[*cart.items, item])`. Other mutable types are refused, such as a `Counter`, a `bytearray` or a
    dataclass that is not frozen. Give `heapq` a copy of a list, because it bypasses that protection.

    The data is stored after each event, so it must fit its annotations. A float in an `int` field fails the entity.
    The entity holds each value as a restart would read it. So a `datetime` with a time zone becomes one in UTC.
    """


class Effect(Value):
    """The base class of the actions that a machine can ask for: `Submit`, `Send` and the subclasses of `Work`."""


D = TypeVar("D", bound=Data)
E = TypeVar("E", bound=Event)


# A snapshot stores these fields by position, so their order must not change.
class Entity(Struct, Generic[D], frozen=True, array_like=True, gc=False):
    """One instance of a machine, at one moment. It is immutable: each applied event makes a new one."""

    key: str
    """The text that identifies the entity among those of its machine."""
    state: str
    """The name of the entity's state."""
    data: D
    """The entity's read-only data, an instance of its machine's `data` class."""
    failure: Failure | None = None
    """The first cause of failure if the state is `FAILED`, and otherwise None."""
    since: float = 0.0
    """The time at which the entity entered this state, in seconds on its node's clock."""
    seq: int = 0
    """The sequence number of the record by which the entity entered this state."""
    version: int = 1
    """How many events have been applied to the entity. Pass it to `Node.submit` as `expect`."""
    created_seq: int = 0
    """The sequence number of the record that created the entity. It tells apart entities that use one key in turn."""
    parents: tuple[tuple[str, float, int], ...] = ()
    """The name, `since` and `seq` of each state that encloses this one, with the outermost first."""


class Fail(Event):
    """An event that fails any unfinished entity. A machine needs no row for it."""

    failure: Failure
    """The cause, which the entity keeps as its `failure`."""


class Expired(Event, omit_defaults=True):
    """The event that an entity gets when the deadline of its state passes.

    It fails the entity with the code `deadline`, unless the machine has an edge for it. An edge back to the same state
    starts the deadline again.
    """

    after_s: float
    """The length of the deadline that passed, in seconds."""
    parent: str = ""
    """The enclosing state whose deadline passed. It is empty if the deadline was that of the entity's own state."""


class WorkFailed(Event):
    """The event that an entity gets when the handler of its `Work` raises.

    It fails the entity, unless the machine has an edge for it.
    """

    failure: Failure
    """A description of the exception."""


class Crashed(Event):
    """The event that fails an entity when one of its machine's own functions raises."""

    failure: Failure


class Restarted(Event):
    """The event that ends an entity after a restart, if its machine does not survive restarts."""


@dataclass(frozen=True)
class State(Generic[D]):
    """One state of a machine. An unfinished state needs a `rank` and a `deadline`, and a final state needs
    `final=True`. A state with `children` groups other states.
    """

    name: str
    """The name by which edges refer to the state. It is unique within the machine."""
    _: KW_ONLY
    rank: int | None = None
    """The state's place in the machine's order. No edge leads to a lower rank, but states of one rank may alternate.

    A final state takes no rank, because it ranks above all unfinished states.
    """
    final: bool = False
    """Whether an entity in this state has finished. The only other state that it can reach is `FAILED`.

    `FAILED` is added by itself. List `State(FAILED, final=True, ...)` only to give it options.
    """
    deadline: float | Callable[[Entity[D]], float] | None = None
    """The seconds from entering the state until the entity gets `Expired`, a function `f(entity)` that returns them, or
    `NO_DEADLINE`.

    Less than 1 ms counts as 1 ms, and so does a negative result. The time counts across restarts, also while the node
    is down. A function is called only on entry. An edge back to the same state starts it afresh.

    A child may leave it out if a parent has one.
    """
    waits_for: str = ""
    """What an entity in this state waits for, in words. It completes "waited 30 s for ..." in the failure when the
    deadline passes, and "waits for ..." in a story.
    """
    owes: Callable[[Entity[D]], Iterable[Effect]] | None = None
    """A function `f(entity)` that yields the effects to which the entity awaits an answer.

    They are emitted on entry, after a restart, and again for as long as the function yields any: by default after 1, 2
    and 4 s, and then every 8 s. Each thus happens at least once, so make repeats harmless. Once the function yields
    nothing, it is called again after the next event that is applied.
    """
    entered: Callable[[Entity[D]], Iterable[Effect]] | None = None
    """A function `f(entity)` that yields effects. It runs once, on arrival from another state.

    Its effects are lost if the process is killed before they are carried out. Use `owes` for those that must happen.
    """
    tombstone: bool = True
    """Whether an entity stays as a tombstone in this final state. With False, its key is free at once."""
    children: "Sequence[State[D]]" = ()
    """The states that are nested in this one, which then takes no `rank`. An entity is always in an innermost state.

    An edge to this state leads to its first child. A row from this state applies in each child that is not final,
    unless a row of the child takes the event first. Its `deadline` and `owes` run on while an entity moves between
    them.
    """


@dataclass(frozen=True, slots=True)
class Row(Generic[D]):
    """One row of a machine's table, as `edge`, `ignore` or `reject` makes it. Only an edge has targets."""

    sources: tuple[str, ...]
    event: type[Event]
    verdict: Verdict
    reason: str | None = None
    targets: tuple[str, ...] = ()
    when: Callable[[D, Any], bool] | None = None
    apply: Callable[[D, Any], D] | None = None
    choose: Callable[[D], str] | None = None
    failure: Callable[[D, Any], Failure] | None = None
    react: Callable[[Entity[D], Any], Iterable[Effect]] | None = None


def _names(states: str | Sequence[str]) -> tuple[str, ...]:
    return (states,) if isinstance(states, str) else tuple(states)


def edge(
    source: str | Sequence[str],
    event: type[E],
    target: str | Sequence[str],
    *,
    when: Callable[[D, E], bool] | None = None,
    apply: Callable[[D, E], D] | None = None,
    choose: Callable[[D], str] | None = None,
    failure: Callable[[D, E], Failure] | None = None,
    react: Callable[[Entity[D], E], Iterable[Effect]] | None = None,
) -> Row[D]:
    """Return a row by which an event moves an entity from one state to another.

    `when`, `apply`, `choose` and `failure` must be pure, because a replay or a rebuild runs them again. Neither runs
    `react`, so make choices there, and put them in the events that it yields. All of them run under the node's lock:
    keep them quick, and do not call the node from them. None may be `async`. If one raises, the entity fails with the
    code `exception`.

    Args:
        source: The state that the entity must be in, or several. `NEW` makes this an opening edge, which is the only
            way to create an entity.
        event: The subclass of `Event` that the row takes.
        target: A state, which is entered afresh even if it is the source; or `STAY`, to change only the data; or
            several of these, with `choose`.
        when: A guard, `when(data, event)`. Of several rows for one state and event, the first whose guard holds is
            taken.
        apply: `apply(data, event)` returns the new data. By default the data stays the same.
        choose: `choose(new_data)` returns one of the targets. It is needed if, and only if, there are several.
        failure: `failure(data, event)` returns the cause, on an edge into `FAILED`. It gets the new data. By default
            the cause is the event's field `failure`.
        react: `react(entity, event)` yields the effects that follow. It gets the entity as the event has left it.
    """
    return Row(_names(source), event, APPLIED, None, _names(target), when, apply, choose, failure, react)


def ignore(
    source: str | Sequence[str],
    event: type[E],
    why: str,
    *,
    when: Callable[[D, E], bool] | None = None,
    react: Callable[[Entity[D], E], Iterable[Effect]] | None = None,
) -> Row[D]:
    """Return a row for an event that is late or repeated. The event changes nothing, and its verdict is `ignored`.

    Args:
        source: The state that the entity must be in, or several. It may be `NEW`.
        event: The subclass of `Event` that the row takes.
        why: The `reason` in the event's record.
        when: A guard, `when(data, event)`, as for `edge`.
        react: `react(entity, event)` yields effects, so that a repeat can be answered.
    """
    return Row(_names(source), event, IGNORED, why, when=when, react=react)


def reject(
    source: str | Sequence[str],
    event: type[E],
    why: str,
    *,
    when: Callable[[D, E], bool] | None = None,
    react: Callable[[Entity[D], E], Iterable[Effect]] | None = None,
) -> Row[D]:
    """Return a row for an event that the protocol forbids. The event changes nothing, and its verdict is `rejected`.

    Args:
        source: The state that the entity must be in, or several. It may be `NEW`.
        event: The subclass of `Event` that the row takes.
        why: The `reason` in the event's record.
        when: A guard, `when(data, event)`, as for `edge`.
        react: `react(entity, event)` yields effects, so that the sender can be answered.
    """
    return Row(_names(source), event, REJECTED, why, when=when, react=react)
