"""The words in which a machine is written: states, edges, and the events that every machine knows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final, Generic, TypeVar

from msgspec import Struct

from ..events.event import Event, Failure, Value
from ..events.record import APPLIED, IGNORED, REJECTED, Verdict

NEW: Final = "(new)"
"""The source of an opening edge: no entity has this key yet."""
STAY: Final = "(stay)"
"""The target of an edge that changes data only. Naming the state itself would enter it afresh."""
FAILED: Final = "failed"
NO_DEADLINE: Final = math.inf


class Data(Value):
    """What an entity remembers. Subclass it, give each field a default, and change it with `replace`."""


class Effect(Value):
    """Something to be done outside the entity that asks for it."""


D = TypeVar("D", bound=Data)
E = TypeVar("E", bound=Event)


class Entity(Struct, Generic[D], frozen=True, array_like=True, gc=False):
    """One instance of a machine at one moment. A snapshot stores it by position."""

    key: str
    state: str
    data: D
    failure: Failure | None = None
    """The first cause, once the state is `FAILED`."""
    since: float = 0.0
    """When it entered this state."""
    seq: int = 0
    """The record by which it did."""


class Fail(Event):
    """Fails an unfinished entity."""

    failure: Failure


class Expired(Event):
    """The state's deadline passed. Fails the entity, unless its machine has an edge for this."""

    after_s: float


class WorkFailed(Event):
    """An effect handler raised. Fails the entity, unless its machine has an edge for this."""

    failure: Failure


class Crashed(Event):
    """One of the machine's own functions raised."""

    failure: Failure


class Restarted(Event):
    """The node restarted, and this entity's machine does not survive that."""


@dataclass(frozen=True, slots=True)
class State(Generic[D]):
    name: str
    _: KW_ONLY
    rank: int | None = None
    """No edge leads to a lower rank. A final state needs none: it ranks above all unfinished ones."""
    final: bool = False
    deadline: float | Callable[[Entity[D]], float] | None = None
    """Seconds from entry to `Expired`, or `NO_DEADLINE`. An unfinished state has to say which."""
    waits_for: str = ""
    """Completes "waits for ..." in a story, and in the failure when the deadline passes."""
    owes: Callable[[Entity[D]], Iterable[Effect]] | None = None
    """What it awaits an answer to. Emitted on entry, on each re-send and after recovery."""
    entered: Callable[[Entity[D]], Iterable[Effect]] | None = None
    """Emitted once, on arrival from another state."""
    tombstone: bool = True
    """False for a final state that frees its key at once."""


@dataclass(frozen=True, slots=True)
class Row(Generic[D]):
    """One line of a machine's table, as `edge`, `ignore` and `reject` make it."""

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
    """`event` moves an entity from `source` to `target`.

    Of several rows for one state and event, the first whose guard `when` holds is taken. `apply` returns
    the new data. With several targets, `choose` picks one from that new data. `failure` gives the cause
    on an edge into `FAILED`; by default it is the event's field of that name. These four run again on
    replay, so they must be pure. `react` yields what follows, and is skipped on replay.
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
    """`event` is late or repeated here. It changes nothing, but `react` may answer it."""
    return Row(_names(source), event, IGNORED, why, when=when, react=react)


def reject(
    source: str | Sequence[str],
    event: type[E],
    why: str,
    *,
    when: Callable[[D, E], bool] | None = None,
    react: Callable[[Entity[D], E], Iterable[Effect]] | None = None,
) -> Row[D]:
    """The protocol forbids `event` here. It changes nothing, but `react` may answer it."""
    return Row(_names(source), event, REJECTED, why, when=when, react=react)
