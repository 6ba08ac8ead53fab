"""A machine: the rules that all entities of one kind follow."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from ..events.codec import EventCodec
from .compiler import DefinitionError, compile_table, index_states, rank_states
from .frozen import check_can_freeze, frozen, may_be_mutable
from .graph import to_mermaid, to_transitions
from .table import NEW, D, Data, Entity, Row, State

if TYPE_CHECKING:
    import transitions


class Machine(Generic[D]):
    """Checks and compiles a table. Raises `DefinitionError` if it breaks a rule.

    An entity closes when it is in a final state and `keep_open`, if given, is false. It then stays as a
    tombstone that answers repeats, for `tombstone_s` or until `max_tombstones` newer ones push it out.
    `shed` drops the data that a tombstone has no use for. `accepts` are the fingerprints of earlier code whose
    snapshots still hold. As a machine's name, `survives_restart` means while that one has an open entity.
    """

    watched_peers: Callable[[Entity[D]], Iterable[str]] | None = None
    is_built_in = False

    def __init__(
        self,
        name: str,
        *,
        data: type[D] = Data,
        states: Sequence[State[D]],
        edges: Sequence[Row[D]],
        can_fail: bool = True,
        keep_open: Callable[[Entity[D]], bool] | None = None,
        shed: Callable[[D], D] | None = None,
        survives_restart: bool | str = True,
        tombstone_s: float = 86_400,
        max_tombstones: int = 100_000,
        accepts: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.edges = tuple(edges)
        self.keep_open = keep_open
        self.shed = shed
        self.survives_restart = survives_restart
        self.tombstone_s = tombstone_s
        self.max_tombstones = max_tombstones
        self.accepts = (accepts,) if isinstance(accepts, str) else tuple(accepts)
        try:
            self.initial_data = _blank(data)
            self.has_mutable_types = may_be_mutable(data)
            self.states: dict[str, State[D]] = index_states(states, can_fail)
            self.ranks = rank_states(self.states)
            self.table = compile_table(self.states, self.ranks, self.edges)
            self.events = tuple(self.table[NEW])
            self.codec = EventCodec(self.events)
            self.mutable_events = tuple(filter(may_be_mutable, self.events))
        except (DefinitionError, TypeError, NameError) as error:
            raise DefinitionError(f"machine {name}: {error}") from None

    @cached_property
    def graph(self) -> "transitions.Machine":
        """The table as a `transitions` machine without models, to inspect or to draw."""
        return to_transitions(self.states, self.table)

    def diagram(self) -> str:
        """The graph as a Mermaid state diagram."""
        return to_mermaid(self.states, self.graph)

    def __repr__(self) -> str:
        return f"<Machine {self.name}>"


class BuiltInMachine(Machine[D]):
    """A machine of one of the library's own protocols.

    Its data must be immutable already, so it is not frozen after each event. Its snapshots are part of the log's
    format, so every later release loads them whatever has changed in its code.

    Args:
        watched_peers: Returns the peers that an entity depends on. The entity gets `PeerSilent`, `PeerGone` and the
            other events of `peer/machine.py` about those peers, if its table has rows for them.

    The other arguments are those of `Machine`.
    """

    is_built_in = True

    def __init__(
        self,
        name: str,
        *,
        data: type[D] = Data,
        states: Sequence[State[D]],
        edges: Sequence[Row[D]],
        keep_open: Callable[[Entity[D]], bool] | None = None,
        shed: Callable[[D], D] | None = None,
        watched_peers: Callable[[Entity[D]], Iterable[str]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, data=data, states=states, edges=edges, keep_open=keep_open, shed=shed, **options)
        self.watched_peers = watched_peers


def _blank(data: type[D]) -> D:
    if Data not in data.__mro__:
        raise DefinitionError(f"{data.__name__} must be a subclass of Data")
    try:
        blank = data()
    except TypeError as error:
        raise DefinitionError(f"every field of {data.__name__} needs a default ({error})") from None
    check_can_freeze(data)
    return frozen(blank)
