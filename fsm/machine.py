"""`Machine`, which holds the rules that all entities of one kind follow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from msgspec import Raw

from ..events.codec import EventCodec
from ..events.real_numbers import is_number
from .compiler import DefinitionError, check_functions, check_text, compile_table, index_states, rank_states
from .frozen import check_can_freeze, frozen, may_be_mutable
from .graph import to_mermaid, to_transitions
from .stored_meanings import check_meanings, of_events
from .table import NEW, D, Data, Entity, Row, State
from .upgrade import Upgrade, pending_upgrades, read_event

if TYPE_CHECKING:
    import transitions


class Machine(Generic[D]):
    """A state machine: the states and the rows that all entities of one kind follow. Pass it in `Node(machines=...)`.

    Every event gets a verdict. Where no row applies, the event is ignored if the entity is past it or does not exist,
    and rejected if it comes early or no guard allows it.

    An entity closes when it reaches a final state. It then stays as a tombstone, which can be read and can answer
    repeats, until `tombstone_s` or `max_tombstones` is exceeded. After that its key is free.

    Args:
        name: The machine's name in logs and messages. It must differ from those of the node's other machines, the
            built-in ones included, and from `node`.
        data: The subclass of `Data` that each entity holds. Every field needs a default.
        states: The machine's `State` objects. `FAILED` is added to them.
        edges: The rows that `edge`, `ignore` and `reject` have made, in the order in which they are tried.
        can_fail: With False there is no `FAILED` state, and each state with a deadline needs an edge for `Expired`.
        keep_open: While `keep_open(entity)` is true, an entity in a final state does not close, so that its state's
            `owes` and `deadline` still run.
        shed: `shed(data)` is called when an entity closes. It returns the smaller data to keep in the tombstone.
        survives_restart: True restores the entities after a restart. False fails and forgets them. The built-in
            protocols may give another machine's name, to survive only while that machine has an open entity.
        tombstone_s: How many seconds a tombstone stays.
        max_tombstones: How many tombstones stay. The oldest go first.
        upgrades: One `Upgrade` for each change to the shape of what the machine has stored, with the oldest first. Only
            ever add to the end of this list, because the log counts how many of them it has had.
        accepts: For a log of format 1, the fingerprints of earlier code of this machine. A log that such code wrote
            then opens with today's code. The error about such a log gives the fingerprint.

    Raises:
        DefinitionError: The table has an unknown or unreachable state, a backward edge, two rows that are ambiguous, or
            an unfinished state without a rank or a deadline. Or `data` or an event has a type that cannot be used.
            Or one of its functions is `async`.
    """

    watched_peers: Callable[[Entity[D]], Iterable[str]] | None = None
    has_exact_deadlines = False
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
        upgrades: Sequence[Upgrade] = (),
        accepts: Sequence[str] = (),
    ) -> None:
        self.name = name
        """The machine's name in logs and messages."""
        self.edges = tuple(edges)
        self.keep_open = keep_open
        self.shed = shed
        self.survives_restart = survives_restart
        self.max_tombstones = max_tombstones
        self.accepts = (accepts,) if isinstance(accepts, str) else tuple(accepts)
        self.upgrades = tuple(upgrades)
        try:
            check_text("its name", name)
            if not is_number(tombstone_s):
                raise DefinitionError(f"tombstone_s is a number of seconds, not {tombstone_s!r}")
            self.tombstone_s = float(tombstone_s)
            check_functions("the machine", keep_open=keep_open, shed=shed)
            # Inspecting types is slow, and would be most of the time that importing the built-in machines takes.
            self.initial_data = data() if self.is_built_in else _initial_data(data)
            self.has_mutable_types = not self.is_built_in and may_be_mutable(data)
            self.tree = index_states(states, can_fail)
            self.states: dict[str, State[D]] = self.tree.leaves
            if keep_open is None and (idle := [s.name for s in self.states.values() if s.final and s.owes]):
                raise DefinitionError(
                    f"state {idle[0]} is final, so its owes would never run; give that work an unfinished state"
                    " before it"
                )
            self.ranks = rank_states(self.states)
            self.table = compile_table(self.tree, self.ranks, self.edges)
            self.events = tuple(self.table[NEW])
            self.codec = EventCodec(self.events)
            self.mutable_events = () if self.is_built_in else tuple(filter(may_be_mutable, self.events))
        except (DefinitionError, TypeError, NameError, NotImplementedError) as error:
            raise DefinitionError(f"machine {name}: {error}") from None

    @cached_property
    def graph(self) -> "transitions.Machine":
        """The table as a `transitions.Machine` without models, to inspect or to draw. It has no nesting."""
        return to_transitions(self.tree, self.table)

    def diagram(self) -> str:
        """Return the machine as a Mermaid state diagram.

        It leaves out the edges that change only data, and the built-in ways to fail from any state.
        """
        return to_mermaid(self.tree, self.table)

    def read_event(self, stored: Raw, upgrades: int) -> Any:
        """Internal: decode an event that was stored after that many upgrades. Raises `ValueError` if it is unfit."""
        decode = self.codec.decode
        return decode(stored) if self.is_built_in else read_event(self.upgrades, decode, stored, upgrades)

    def check_events(self, meanings: Mapping[str, str], upgrades: int) -> None:
        """Internal: raise `ValueError` if stored events would be misread. The arguments come from a snapshot."""
        check_meanings(self, of_events(meanings), pending_upgrades(self.upgrades, upgrades))

    def __repr__(self) -> str:
        return f"<Machine {self.name}>"


class BuiltInMachine(Machine[D]):
    """A machine of one of the library's own protocols.

    Its data and its events must be immutable already, so they are not frozen. Its snapshots are part of the log's
    format, so every later release loads them whatever has changed in its code.

    Args:
        watched_peers: Returns the peers that an entity depends on. The entity gets `PeerSilent`, `PeerGone` and the
            other events of `peer/machine.py` about those peers, if its table has rows for them.
        has_exact_deadlines: Whether a state may expire in less than `MIN_DEADLINE_S`. Set it if successive states
            share one deadline. Each `Expired` edge must then lead to a final state, or the entity could expire in an
            endless loop.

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
        has_exact_deadlines: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(name, data=data, states=states, edges=edges, keep_open=keep_open, shed=shed, **options)
        self.watched_peers = watched_peers
        self.has_exact_deadlines = has_exact_deadlines


def _initial_data(data: type[D]) -> D:
    """Return the data that a new entity starts with, after checking its class."""
    if Data not in getattr(data, "__mro__", ()):
        raise DefinitionError(f"data= must be a subclass of Data, not {data!r}")
    try:
        defaults = data()
    except TypeError as error:
        raise DefinitionError(f"every field of {data.__name__} needs a default ({error})") from None
    check_can_freeze(data)
    return frozen(defaults)
