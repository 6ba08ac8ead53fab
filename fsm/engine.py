"""The engine, which is the only writer of a node's state. It turns an event and the time into records and effects."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from msgspec import Raw, Struct

from ..events.event import Event
from ..events.record import APPLIED, REJECTED, Cause, Record
from ..events.text import failure_from, loggable
from .effects import Submit
from .entity_store import EntityStore
from .machine import Machine
from .table import NEW, Crashed, D, Effect, Entity, Expired, Restarted, State
from .timers import MIN_DEADLINE_S, Timers

MAX_CASCADE = 1_000_000
"""How many events one event may lead to. The limit stops reactions that feed each other for ever."""

_REFUSED = "refused: "
_RAISED = "raised: "
"""A record whose reason has one of these prefixes changed no entity, so a replay does not step its event."""

Q = TypeVar("Q", bound=Effect)


class PendingEffect(Struct, gc=False):
    """An effect that waits to be carried out, with the entity and the record that asked for it."""

    effect: Effect
    machine: str
    key: str
    seq: int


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
        self.effects: deque[PendingEffect] = deque()
        self.stores: dict[str, EntityStore[Any]] = {}
        for machine in machines:
            if self.stores.setdefault(machine.name, EntityStore(machine)).machine is not machine:
                raise ValueError(f"there already is a machine named {machine.name!r}")
        self._by_machine: dict[object, EntityStore[Any]] = {
            key: store for store in self.stores.values() for key in (store.machine, store.name)
        }
        """The stores by machine and also by name, so that either takes one lookup."""
        self.timers = Timers(self.stores, resend_s)
        self._resolvers: dict[type[Effect], Callable[[Any], Iterable[Effect]]] = {}
        self._cascade: deque[tuple[EntityStore[Any], str, Event, Cause]] = deque()
        self._deferred_types: set[type[Effect]] = set()
        self._deferred: deque[tuple[Effect, EntityStore[Any], str, int]] = deque()
        self._cascade_end = math.inf
        """The sequence number past which the running cascade may submit no more events."""
        self._last_writer = node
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
            ValueError: The machine is unknown or has no row for the event, or a log could not hold the key or event.
        """
        store = self._by_machine.get(machine) or self.store(machine)
        if not (is_decoded or getattr(event, "_skip_validation", False)):
            event = _validated(store, key, event)
        record = self._step(store, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.completed_seq = self.seq
        return record

    def refuse(self, machine: str, key: str, event: Event, why: str, now: float, cause: Cause | None) -> None:
        """Record an event as rejected without stepping it, for a reason that lies outside its entity."""
        self.seq += 1
        self.stores[machine].evict(now)
        self._record_rejection(self.stores[machine], key, event, _REFUSED + why, now, cause)
        self.completed_seq = self.seq

    def fire_timers(self, now: float) -> None:
        """Step `Expired` for each deadline that has passed, and emit again the owed effects whose re-send is due."""
        for timer, expired in self.timers.due(now):
            store = self.stores[timer.machine]
            entity = store.open[timer.key]
            if expired and store.time_left and (left_s := store.time_left(entity, timer.deadline_s)) > 0:
                timer.deadline_at = now + max(left_s, MIN_DEADLINE_S)
            elif expired:
                self._step(store, timer.key, Expired(float(timer.deadline_s)), now, (self.node, entity.seq))
            else:
                try:
                    owes = store.machine.states[entity.state].owes
                    if not (owes and self._emit(owes(entity), store, entity.key, entity.seq)):
                        timer.resend_at = math.inf
                except Exception as error:
                    self._crash(store, entity.key, error, entity.seq)
            self._run_cascade(now)

    def replay(self, records: Iterable[Record[Raw]]) -> Iterator[tuple[Record[Raw], str | None]]:
        """Apply stored records to the state, without running reactions.

        Yields:
            Each record that disagrees with its machine, with a description of how. Also each record of a machine that
                the engine lacks, with None.
        """
        stores, seq = self.stores, self.seq
        try:
            for record in records:
                if record.seq != (seq := seq + 1):
                    expected, seq = seq, record.seq
                    yield record, f"it stands where record {expected} is due"
                    continue
                if record.node != self._last_writer:
                    self._begin_incarnation(record.node)
                if (store := stores.get(record.machine)) is None:
                    yield record, None
                    continue
                if record.reason and record.reason.startswith((_REFUSED, _RAISED)):
                    store.evict(record.time)
                    continue
                event = None
                try:
                    event = store.decode(record.event)
                    row, before, after = store.step(record.key, event, record.time, seq)
                except Exception as error:
                    yield (
                        record,
                        f"its event is unreadable: {error}" if event is None else f"the machine raises {error!r}",
                    )
                    continue
                if after.state != record.after or before.state != record.before or row.verdict != record.verdict:
                    logged = f"the log says {record.verdict}, {record.before} -> {record.after}"
                    yield record, f"{logged}; the machine says {row.verdict}, {before.state} -> {after.state}"
        finally:
            self.seq = self.completed_seq = seq

    def restore_position(self, writer: str, seq: int) -> None:
        """Continue after record `seq`, which `writer` wrote. Call this once the stores hold that record's snapshot."""
        self.seq = self.completed_seq = seq
        self._last_writer = writer

    def resume(self, now: float) -> None:
        """Go live after a replay.

        Entities that do not survive a restart are ended. The others start their deadlines and emit what they owe,
        unless their store is dormant.
        """
        self._begin_incarnation(self.node)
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
        for entity in list(store.open.values()):
            try:
                self._arm_state(store, entity, store.states[entity.state], now)
            except Exception as error:
                self._crash(store, entity.key, error, entity.seq)

    def _begin_incarnation(self, node: str) -> None:
        """Note that a new incarnation writes from here on, and drop the tombstones that do not survive a restart."""
        self._last_writer = node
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
        """Apply one event, record it, and queue what follows. An exception in the machine's code fails the entity."""
        original = event
        if (for_log := store.for_log.get(type(event))) is not None:
            event = for_log(key, event)
        seq = self.seq = self.seq + 1
        try:
            row, before, after = store.step(key, event, now, seq)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(store, key, error, seq)
            return self._record_rejection(store, key, event, _RAISED + repr(error), now, cause)
        name, verdict = store.name, row.verdict
        record = Record(self.node, seq, now, name, key, event, before.state, after.state, verdict, row.reason, cause)
        self.records.append(record)
        try:
            if verdict is APPLIED:
                for watcher in store.watchers:
                    watcher(before, after)
                is_open = key in store.open
                if not is_open:
                    self.timers.cancel(name, key)
                if after.seq == seq and type(event) is not Restarted:
                    state = store.states[after.state]
                    if is_open:
                        self._arm_state(store, after, state, now)
                    if state.entered is not None and before.state != after.state:
                        self._emit(state.entered(after), store, key, seq)
            if row.react is not None and (effects := row.react(after, original)) != ():
                self._emit(effects, store, key, seq)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(store, key, error, seq)
        return record

    def _arm_state(self, store: EntityStore[Any], entity: Entity[D], state: State[D], now: float) -> None:
        """Emit what the entity owes in its state, and set its timers for the deadline and the first re-send."""
        deadline, owes, owed = state.deadline, state.owes, False
        if deadline is None:
            deadline = math.inf
        elif callable(deadline) and not (deadline := deadline(entity)) >= 0:
            raise ValueError(f"the deadline of {state.name} must be seconds from now, not {deadline}")
        if owes is not None and (effects := owes(entity)) != ():
            owed = self._emit(effects, store, entity.key, entity.seq)
        if owed or deadline != math.inf:
            self.timers.arm(store.name, entity.key, entity.seq, now, deadline, owed)
        else:
            self.timers.cancel(store.name, entity.key)

    def _emit(self, effects: Iterable[Effect], origin: EntityStore[Any], key: str, seq: int) -> bool:
        """Queue or resolve each effect that an entity asks for. Return whether there was any."""
        emitted = False
        for effect in effects:
            emitted = True
            if type(effect) is Submit:
                if self.seq + len(self._cascade) > self._cascade_end:
                    raise RecursionError(f"one event led to more than {MAX_CASCADE:,} others")
                target, event = self._by_machine.get(effect.machine) or self.store(effect.machine), effect.event
                if not getattr(event, "_skip_validation", False):
                    event = _validated(target, effect.key, event)
                self._cascade.append((target, effect.key, event, (self.node, seq)))
            elif type(effect) not in self._resolvers:
                self.effects.append(PendingEffect(effect, origin.name, key, seq))
            elif type(effect) in self._deferred_types:
                self._deferred.append((effect, origin, key, seq))
            else:
                self._emit(self._resolvers[type(effect)](effect), origin, key, seq)
        return emitted

    def _crash(self, store: EntityStore[Any], key: str, error: Exception, seq: int) -> None:
        """Make `Crashed` the next event of the cascade, so that the entity fails before anything else happens."""
        self._cascade.appendleft((store, key, Crashed(failure_from(error)), (self.node, seq)))

    def _record_rejection(
        self, store: EntityStore[Any], key: str, event: Event, why: str, now: float, cause: Cause | None
    ) -> Record[Event]:
        entity = store.get(key)
        state = entity.state if entity else NEW
        record = Record(self.node, self.seq, now, store.name, key, event, state, state, REJECTED, loggable(why), cause)
        self.records.append(record)
        return record


def _validated(store: EntityStore[Any], key: object, event: Event) -> Event:
    """Return the event as a log would give it back. Raises `ValueError` if the event or the key cannot be used."""
    machine = store.machine
    if type(event) not in machine.table[NEW]:
        raise ValueError(f"machine {machine.name} has no row for {event!r}")
    if type(key) is not str or not (key.isascii() or key == key.encode(errors="replace").decode()):
        raise ValueError(f"a key is valid text, not {key!r}")
    return machine.codec.read_back(event)
