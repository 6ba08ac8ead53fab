"""The engine, which is the only writer of a node's state. It turns an event and the time into records and effects."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec import Struct

from ..events.errors import KvratchetError
from ..events.event import Event
from ..events.record import REJECTED, Cause, Record
from ..events.text import failure_from, loggable
from .effects import Submit
from .entity_store import EntityStore
from .machine import Machine
from .outcome import FullRecord
from .state_tree import entry_into
from .table import NEW, Crashed, D, Effect, Entity, Expired, Restarted, State
from .timers import MIN_DEADLINE_S, Timers
from .user_store import UserStore

MAX_CASCADE = 1_000_000
"""How many events one event may lead to. The limit stops reactions that feed each other for ever."""

REFUSED = "refused: "
RAISED = "raised: "
"""A record whose reason has one of these prefixes changed no entity, so a replay does not step its event."""

E = TypeVar("E", bound=Event)
Q = TypeVar("Q", bound=Effect)


class ConflictError(KvratchetError):
    """An entity has changed since the version that `Node.submit` was told to expect. The event was not submitted."""


class PendingEffect(Struct, gc=False):
    """An effect that waits to be carried out, with the entity and the record that asked for it."""

    effect: Effect
    machine: str
    key: str
    seq: int
    state: str = ""
    """The state in which the entity asked, or the enclosing state whose `entered` or `owes` did."""
    is_owed: bool = False
    """Whether it comes from `owes`, and so is emitted again for as long as it is needed."""


class Engine:
    """Holds the entities of a node's machines, and applies events to them.

    It reads no clock and does no I/O. Its owner takes `records` to the log, carries out `effects`, and calls
    `fire_timers` at `timers.earliest`.

    A cascade is an event together with all the events that it leads to through `Submit`. Each call runs its cascade to
    the end before it returns.
    """

    def __init__(self, node: str, machines: Iterable[Machine[Any]], *, resend_s: float = 1.0) -> None:
        self.node = node
        self.seq = 0
        """The sequence number of the last record."""
        self.completed_seq = 0
        """The last record of the last cascade that ran to its end. `seq` differs from it only during a cascade."""
        self.records: list[Record[Event]] = []
        self.full_records: dict[int, FullRecord[Event]] = {}
        """By `seq`, what the log stores in place of each of `records` that belongs to a user's machine."""
        self.effects: deque[PendingEffect] = deque()
        self.stores: dict[str, EntityStore[Any]] = {}
        for machine in machines:
            store = EntityStore(machine) if machine.is_built_in else UserStore(machine)
            if self.stores.setdefault(machine.name, store).machine is not machine:
                raise ValueError(f"there already is a machine named {machine.name!r}")
        self.user_stores = [store for store in self.stores.values() if isinstance(store, UserStore)]
        self._by_machine: dict[object, EntityStore[Any]] = {
            key: store for store in self.stores.values() for key in (store.machine, store.name)
        }
        """The stores by machine and also by name, so that either takes one lookup."""
        self._parent_timers = {
            store.timer_name(state): (store, state)
            for store in self.user_stores
            for state in store.machine.tree.by_name.values()
            if state.children
        }
        """Each enclosing state has timers of its own, under this name."""
        exact = [name for name, store in self.stores.items() if store.machine.has_exact_deadlines]
        self.timers = Timers([*self.stores, *self._parent_timers], resend_s, exact)
        self._resolvers: dict[type[Effect], Callable[[Any], Iterable[Effect]]] = {}
        self._cascade: deque[tuple[EntityStore[Any], str, Event, Cause]] = deque()
        """The events that wait to be stepped, each with its store, its key and its cause."""
        self._deferred_types: set[type[Effect]] = set()
        self._deferred: deque[tuple[Effect, EntityStore[Any], str, int]] = deque()
        """The deferred queries, each with the store, the key and the record that asked."""
        self._cascade_end = math.inf
        """The sequence number past which the running cascade may submit no more events."""
        self.last_error: BaseException | None = None
        """The latest exception from users' code, whose traceback no record holds."""
        self.last_writer = node
        """The incarnation that wrote the last record. A replay notices a restart when this changes."""

    def store(self, machine: Machine[D] | str) -> EntityStore[D]:
        """Return the store of a machine's entities. Raises `ValueError` if the engine lacks that machine."""
        name = machine if isinstance(machine, str) else machine.name
        try:
            return self.stores[name]
        except KeyError:
            raise ValueError(f"this node has no machine {name!r}: pass it in machines=") from None

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        return self.store(machine).get(key)

    def watch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Call `watcher(before, after)` for each applied event, so that an index can follow the state.

        A replay calls no watchers.
        """
        self.store(machine).watchers.append(watcher)

    def unwatch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Remove a watcher. Call this only between cascades."""
        self.store(machine).watchers.remove(watcher)

    def add_resolver(self, kind: type[Q], resolver: Callable[[Q], Iterable[Effect]], *, deferred: bool = False) -> None:
        """Have `resolver` turn each effect of this kind into other effects, within the cascade.

        Such an effect is called a query. It lets a choice depend on more than one entity. A deferred query is resolved
        only once the cascade has no events left to step.
        """
        self._resolvers[kind] = resolver
        if deferred:
            self._deferred_types.add(kind)

    def defer(self, query: Effect, machine: Machine[Any], key: str) -> None:
        """Queue a deferred query on behalf of an entity. This is for watchers and resolvers."""
        self._deferred.append((query, self._by_machine[machine], key, self.seq))

    def submit(
        self,
        machine: Machine[Any] | str,
        key: str,
        event: Event,
        now: float,
        cause: Cause | None = None,
        is_decoded: bool = False,
    ) -> Record[Event]:
        """Step an event and all that follows from it, and return the event's record.

        `is_decoded` says that the machine's codec has just decoded the event, which therefore needs no validation.

        Raises:
            ValueError: The machine is unknown or has no edge for the event, or a log could not hold the key or event.
        """
        store = self._by_machine.get(machine) or self.store(machine)
        if not (is_decoded or type(event) in store.trusted_events):
            event = store.validated(key, event)
        record = self._step(store, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.completed_seq = self.seq
        return record

    def decide(self, choose: Callable[..., E], *arguments: object) -> E:
        """Call a function that chooses an event, and return that event. The function must not raise.

        It runs as a resolver does: it may not call the node, and an interrupt leaves the engine in mid-step.
        """
        self.seq += 1  # The engine counts as in mid-step while `seq` differs from `completed_seq`.
        event = choose(*arguments)
        self.seq -= 1
        return event

    def check_version(self, machine: Machine[Any], key: str, expect: int, now: float) -> None:
        """Raise `ConflictError` unless the entity has this version. A key without an entity has version 0."""
        if type(expect) is not int:
            raise TypeError(f"expect is an entity's version, not {expect!r}")
        store = self.store(machine)
        store.evict(now)
        entity = store.get(key)
        if (version := entity.version if entity else 0) != expect:
            raise ConflictError(f"{store.name} {key} has version {version}, not {expect}; read it again")

    def refuse(self, machine: str, key: str, event: Event, why: str, now: float, cause: Cause | None) -> None:
        """Record an event as rejected without stepping it, for a reason that lies outside its entity."""
        self.seq += 1
        self.stores[machine].evict(now)
        self._record_rejection(self.stores[machine], key, event, REFUSED + why, now, cause)
        self.completed_seq = self.seq

    def fire_timers(self, now: float) -> None:
        """Step `Expired` for each deadline that has passed, and emit again the owed effects whose re-send is due."""
        for timer, expired in self.timers.due(now):
            store, parent = self._parent_timers.get(timer.machine) or (self.stores[timer.machine], None)
            entity = store.open[timer.key]
            state = parent or store.states[entity.state]
            seq = entry_into(parent.name, entity)[1] if parent else entity.seq
            if expired and store.time_left and (left_s := store.time_left(entity, timer.deadline_s)) > 0:
                timer.deadline_at = now + max(left_s, MIN_DEADLINE_S)
            elif expired:
                event = Expired(float(timer.deadline_s), parent.name) if parent else Expired(float(timer.deadline_s))
                self._step(store, timer.key, event, now, (self.node, seq))
            else:
                try:
                    if not self._emit_owed(store, entity, state, seq):
                        timer.resend_at = math.inf
                except Exception as error:
                    self._crash(store, entity.key, error, seq)
            self._run_cascade(now)

    def deadline_at(self, machine: Machine[Any], key: str) -> float:
        """Return when an entity's next deadline passes, or infinity."""
        store = self.store(machine)
        states = machine.tree.covering[entity.state] if (entity := store.open.get(key)) else ()
        return min((self.timers.deadline_at(store.timer_name(state), key) for state in states), default=math.inf)

    def postpone_deadlines(self, seconds: float) -> None:
        """Move the deadlines of the built-in machines later. Those of users' machines follow the clock alone."""
        built_in = (name for name, store in self.stores.items() if store.is_built_in)
        self.timers.postpone_deadlines(built_in, seconds)

    def restore_position(self, writer: str, seq: int) -> None:
        """Continue after record `seq`, which `writer` wrote. Call this once the stores hold that record's snapshot."""
        self.seq = self.completed_seq = seq
        self.last_writer = writer

    def resume(self, now: float) -> None:
        """Go live after a replay.

        Entities that do not survive a restart are ended. The others set their timers and emit what they owe,
        unless their store is dormant.
        """
        self.begin_incarnation(self.node)
        for store in self.stores.values():
            if store.is_dormant:
                continue
            if store.machine.survives_restart is True:
                self._arm_all(store, now)
            else:
                for key in list(store.open):
                    self._step(store, key, Restarted(), now, None)
        self._run_cascade(now)

    def wake_dormant(self, now: float) -> None:
        """Start the deadlines and emit the owed effects of the stores that `resume` left dormant."""
        for store in self.stores.values():
            if store.is_dormant:
                store.is_dormant = False
                self._arm_all(store, now)
        self._run_cascade(now)

    def _arm_all(self, store: EntityStore[Any], now: float) -> None:
        """Set the timers of restored entities. A built-in deadline starts afresh, as peers need time to come back."""
        for entity in list(store.open.values()):
            try:
                for state in store.machine.tree.covering[entity.state]:
                    since, seq = entry_into(state.name, entity)
                    since = now if store.is_built_in else min(since, now)
                    self._arm_state(store, entity, state, now, since, seq, is_restored=True)
            except Exception as error:
                self._crash(store, entity.key, error, entity.seq)

    def begin_incarnation(self, node: str) -> None:
        """Note that a new incarnation writes from here on, and drop the tombstones that do not survive a restart."""
        self.last_writer = node
        for store in self.stores.values():
            survives = store.machine.survives_restart
            if isinstance(survives, str):
                survives = survives in self.stores and self.stores[survives].open
            if not survives:
                store.drop_tombstones()

    def _run_cascade(self, now: float) -> None:
        """Step the queued events and resolve the deferred queries, until none of either is left."""
        cascade = self._cascade
        self._cascade_end = self.seq + MAX_CASCADE
        while cascade or self._deferred:
            if cascade:
                store, key, event, cause = cascade.popleft()
                self._step(store, key, event, now, cause)
                continue
            query, store, key, seq = self._deferred.popleft()
            try:
                self._emit(self._resolvers[type(query)](query), store, key, seq)
            except Exception as error:
                self._crash(store, key, error, seq)
        self._cascade_end = math.inf
        self.completed_seq = self.seq

    def _step(self, store: EntityStore[Any], key: str, event: Event, now: float, cause: Cause | None) -> Record[Event]:
        """Apply one event, record it, and queue what follows. An exception in the machine's code fails the entity.

        Every event passes through here, so the common cases are written out in place, to save calls.
        """
        original = event
        if type(event) in store.for_log:
            event = store.for_log[type(event)](key, event)
        seq = self.seq = self.seq + 1
        try:
            row, before, after = store.step(key, event, now, seq)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(store, key, error, seq)
            return self._record_rejection(store, key, event, RAISED + repr(error), now, cause)
        record = Record(
            self.node, seq, now, store.name, key, event, before.state, after.state, row.verdict, row.reason, cause
        )
        self.records.append(record)
        try:
            if after is not before:  # The event was applied.
                for watcher in store.watchers:
                    watcher(before, after)
                if not (is_open := key in store.open):
                    self.timers.cancel(store.name, key)
                if store.is_nested:
                    self._step_parents(store, before, after, now, is_open)
                if after.seq != seq:  # The edge led to `STAY`.
                    if not store.is_built_in and is_open:
                        self._owe_again(store, after, store.states[after.state], now)
                elif type(event) is not Restarted:  # The entity has entered a state, perhaps its own afresh.
                    state = store.states[after.state]
                    if is_open:
                        self._arm_state(store, after, state, now, now, seq)
                    if state.entered is not None and before.state != after.state:
                        self._emit(state.entered(after), store, key, seq, after.state)
            if row.react is not None and (effects := row.react(after, original)) != ():
                self._emit(effects, store, key, seq, after.state)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(store, key, error, seq)
        if store.full_record is not None:
            self.full_records[seq] = store.full_record(record, None if after is before else after)
        return record

    def _step_parents(
        self, store: EntityStore[Any], before: Entity[D], after: Entity[D], now: float, is_open: bool
    ) -> None:
        """Do for the enclosing states what an applied event does for the entity's own: set timers and emit effects."""
        tree, key = store.machine.tree, after.key
        were_in = [name for name, _, _ in before.parents]
        is_covered = is_open and not store.states[after.state].final
        for name in were_in:
            if not (is_covered and tree.encloses(name, after.state)):
                self.timers.cancel(store.timer_name(tree.by_name[name]), key)
        for name, _, seq in after.parents:
            state = tree.by_name[name]
            if is_covered and seq == self.seq:
                self._arm_state(store, after, state, now, now, seq)
            elif is_covered and state.owes is not None:
                self._owe_again(store, after, state, now)
            if state.entered is not None and name not in were_in:
                self._emit(state.entered(after), store, key, seq, name)

    def _arm_state(
        self,
        store: EntityStore[Any],
        entity: Entity[D],
        state: State[D],
        now: float,
        since: float,
        seq: int,
        is_restored: bool = False,
    ) -> None:
        """Emit what the entity owes in a state that it entered at `since` by record `seq`, and set the timers."""
        deadline, owes, owed = state.deadline, state.owes, False
        if deadline is None:
            deadline = math.inf
        elif callable(deadline):
            deadline = store.computed_deadline(entity, state.name, deadline, now - since if is_restored else None)
        else:  # Added to the clock, a 32-bit NumPy number would round it to minutes.
            deadline = float(deadline)
        if owes is not None:
            if since + deadline < now:  # It passed while the node was down, so `Expired` comes before any more work.
                owed = True
            elif (effects := owes(entity)) != ():
                owed = self._emit(effects, store, entity.key, seq, state.name, True)
        name = store.timer_name(state) if state.children else store.name  # Most states need no call.
        if owed or deadline != math.inf:
            self.timers.arm(name, entity.key, seq, now, since, deadline, owed)
        else:
            self.timers.cancel(name, entity.key)

    def _owe_again(self, store: EntityStore[Any], entity: Entity[D], state: State[D], now: float) -> None:
        """Ask a state's `owes` again if it last yielded nothing, because the entity has changed since."""
        if state.owes is None or self.timers.is_resending(name := store.timer_name(state), entity.key):
            return
        _, seq = entry_into(state.name, entity)
        if self._emit_owed(store, entity, state, seq):
            self.timers.start_resending(name, entity.key, seq, now)

    def _emit_owed(self, store: EntityStore[Any], entity: Entity[D], state: State[D], seq: int) -> bool:
        """Emit what the entity owes in a state that it entered by record `seq`. Return whether it owes anything."""
        return state.owes is not None and self._emit(state.owes(entity), store, entity.key, seq, state.name, True)

    def _emit(
        self,
        effects: Iterable[Effect],
        origin: EntityStore[Any],
        key: str,
        seq: int,
        state: str = "",
        is_owed: bool = False,
    ) -> bool:
        """Queue or resolve each effect that an entity asks for. Return whether there was any."""
        emitted = False
        for effect in effects:
            emitted = True
            if type(effect) is Submit:
                if self.seq + len(self._cascade) > self._cascade_end:
                    raise RecursionError(f"one event led to more than {MAX_CASCADE:,} others")
                target, event = self._by_machine.get(effect.machine) or self.store(effect.machine), effect.event
                if type(event) not in target.trusted_events:
                    event = target.validated(effect.key, event)
                self._cascade.append((target, effect.key, event, (self.node, seq)))
            elif type(effect) not in self._resolvers:
                self.effects.append(PendingEffect(effect, origin.name, key, seq, state, is_owed))
            elif type(effect) in self._deferred_types:
                self._deferred.append((effect, origin, key, seq))
            else:
                self._emit(self._resolvers[type(effect)](effect), origin, key, seq)
        return emitted

    def _crash(self, store: EntityStore[Any], key: str, error: Exception, seq: int) -> None:
        """Make `Crashed` the next event of the cascade, so that the entity fails before anything else happens."""
        self.last_error = error
        self._cascade.appendleft((store, key, Crashed(failure_from(error)), (self.node, seq)))

    def _record_rejection(
        self, store: EntityStore[Any], key: str, event: Event, why: str, now: float, cause: Cause | None
    ) -> Record[Event]:
        entity = store.get(key)
        state = entity.state if entity else NEW
        record = Record(self.node, self.seq, now, store.name, key, event, state, state, REJECTED, loggable(why), cause)
        self.records.append(record)
        if store.full_record is not None:
            self.full_records[record.seq] = store.full_record(record, None)
        return record
