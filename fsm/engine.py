"""The one writer of a node's state. Given an event and the time, it yields records and effects.

It reads no clock and does no I/O. Its driver takes `records` to the log, carries out `effects`, and
calls `fire_timers` at `timers.earliest`.
"""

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
"""Events that one event may lead to. It stops reactions that feed each other for ever."""

_REFUSED = "refused: "
_RAISED = "raised: "

Q = TypeVar("Q", bound=Effect)


class PendingEffect(Struct, gc=False):
    """An effect that waits to be carried out, with the entity and the record that asked for it."""

    effect: Effect
    machine: str
    key: str
    seq: int


class Engine:
    def __init__(self, node: str, machines: Iterable[Machine[Any]], *, resend_s: float = 1.0) -> None:
        self.node = node
        self.seq = 0
        self.completed_seq = 0
        """The last record of the last cascade that ran to its end. `seq` differs only inside one."""
        self.records: list[Record[Event]] = []
        self.effects: deque[PendingEffect] = deque()
        self.stores: dict[str, EntityStore[Any]] = {}
        for machine in machines:
            if self.stores.setdefault(machine.name, EntityStore(machine)).machine is not machine:
                raise ValueError(f"there already is a machine named {machine.name!r}")
        self._by_machine: dict[object, EntityStore[Any]] = {p.machine: p for p in self.stores.values()}
        self._by_machine.update(self.stores.items())
        self.timers = Timers(self.stores, resend_s)
        self._resolvers: dict[type[Effect], Callable[[Any], Iterable[Effect]]] = {}
        self._cascade: deque[tuple[EntityStore[Any], str, Event, Cause]] = deque()
        self._deferred_types: set[type[Effect]] = set()
        self._deferred: deque[tuple[Effect, EntityStore[Any], str, int]] = deque()
        self._cascade_end = math.inf
        self._last_writer = node

    def store(self, machine: Machine[D] | str) -> EntityStore[D]:
        name = machine if isinstance(machine, str) else machine.name
        try:
            return self.stores[name]
        except KeyError:
            raise ValueError(f"this node has no machine {name!r}: pass it in machines=") from None

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        return self.store(machine).get(key)

    def watch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Calls `watcher(before, after)` for each applied event, so that an index can follow the state."""
        self.store(machine).watchers.append(watcher)

    def unwatch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Between cascades only."""
        self.store(machine).watchers.remove(watcher)

    def add_resolver(
        self, question: type[Q], advisor: Callable[[Q], Iterable[Effect]], *, deferred: bool = False
    ) -> None:
        """Answers an effect within the cascade. This is how a choice looks beyond one entity.

        A deferred question waits until every event before it has been stepped.
        """
        self._resolvers[question] = advisor
        if deferred:
            self._deferred_types.add(question)

    def defer(self, question: Effect, machine: Machine[Any], key: str) -> None:
        """Lets a watcher or an advisor ask a deferred question, on behalf of that entity."""
        self._deferred.append((question, self._by_machine[machine], key, self.seq))

    def submit(
        self, machine: Machine[Any] | str, key: str, event: Event, now: float, cause: Cause | None = None
    ) -> Record[Event]:
        """Steps an event and all that follows from it. Raises `ValueError` if a log could not hold it."""
        store = self._by_machine.get(machine) or self.store(machine)
        if not getattr(event, "_skip_validation", False):
            event = _checked(store, key, event)
        record = self._step(store, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.completed_seq = self.seq
        return record

    def deliver(
        self, store: EntityStore[Any], key: str, event: Event, now: float, cause: Cause | None = None
    ) -> Record[Event]:
        """As `submit`, for an event that the machine's codec has just decoded."""
        record = self._step(store, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.completed_seq = self.seq
        return record

    def refuse(self, machine: str, key: str, event: Event, why: str, now: float, cause: Cause | None) -> None:
        """Records that an event was kept from its machine, for a reason that lies outside the entity."""
        self.seq += 1
        self.stores[machine].evict(now)
        self._record_rejection(self.stores[machine], key, event, _REFUSED + why, now, cause)
        self.completed_seq = self.seq

    def fire_timers(self, now: float) -> None:
        while due := self.timers.pop_due(now):
            wait, expired = due
            store = self.stores[wait.machine]
            entity = store.open[wait.key]
            if expired and store.time_left and (left_s := store.time_left(entity, wait.deadline_s)) > 0:
                wait.deadline_at = now + max(left_s, MIN_DEADLINE_S)
            elif expired:
                self._step(store, wait.key, Expired(float(wait.deadline_s)), now, (self.node, entity.seq))
            else:
                try:
                    owes = store.machine.states[entity.state].owes
                    if not (owes and self._emit(owes(entity), store, entity.key, entity.seq)):
                        wait.resend_at = math.inf
                except Exception as error:
                    self._crash(store, entity.key, error, entity.seq)
            self._run_cascade(now)

    def replay(self, records: Iterable[Record[Raw]]) -> Iterator[tuple[Record[Raw], str | None]]:
        """Folds stored records into the state, without reactions.

        Yields each that disagrees, with how, and each of a machine that is not here, with None.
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
                    said = f"the log says {record.verdict}, {record.before} -> {record.after}"
                    yield record, f"{said}; the machine says {row.verdict}, {before.state} -> {after.state}"
        finally:
            self.seq = self.completed_seq = seq

    def restore_position(self, writer: str, seq: int) -> None:
        """Once the populations hold a snapshot."""
        self.seq = self.completed_seq = seq
        self._last_writer = writer

    def resume(self, now: float) -> None:
        """After a replay: ends what does not survive a restart, and re-arms and re-emits for the rest."""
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
        self._last_writer = node
        for store in self.stores.values():
            survives = store.machine.survives_restart
            if isinstance(survives, str):
                survives = survives in self.stores and self.stores[survives].open
            if not survives:
                store.drop_tombstones()

    def _run_cascade(self, now: float) -> None:
        cascade = self._cascade
        self._cascade_end = self.seq + MAX_CASCADE
        while cascade or self._deferred:
            if cascade:
                store, key, event, cause = cascade.popleft()
                self._step(store, key, event, now, cause)
                continue
            question, store, key, seq = self._deferred.popleft()
            try:
                self._emit(self._resolvers[type(question)](question), store, key, seq)
            except Exception as error:
                self._crash(store, key, error, seq)
        self._cascade_end = math.inf
        self.completed_seq = self.seq

    def _step(self, store: EntityStore[Any], key: str, event: Event, now: float, cause: Cause | None) -> Record[Event]:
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
        emitted = False
        for effect in effects:
            emitted = True
            if type(effect) is Submit:
                if self.seq + len(self._cascade) > self._cascade_end:
                    raise RecursionError(f"one event led to more than {MAX_CASCADE:,} others")
                target, event = self._by_machine.get(effect.machine) or self.store(effect.machine), effect.event
                if not getattr(event, "_skip_validation", False):
                    event = _checked(target, effect.key, event)
                self._cascade.append((target, effect.key, event, (self.node, seq)))
            elif type(effect) not in self._resolvers:
                self.effects.append(PendingEffect(effect, origin.name, key, seq))
            elif type(effect) in self._deferred_types:
                self._deferred.append((effect, origin, key, seq))
            else:
                self._emit(self._resolvers[type(effect)](effect), origin, key, seq)
        return emitted

    def _crash(self, store: EntityStore[Any], key: str, error: Exception, seq: int) -> None:
        self._cascade.appendleft((store, key, Crashed(failure_from(error)), (self.node, seq)))

    def _record_rejection(
        self, store: EntityStore[Any], key: str, event: Event, why: str, now: float, cause: Cause | None
    ) -> Record[Event]:
        entity = store.get(key)
        state = entity.state if entity else NEW
        name = store.machine.name
        record = Record(self.node, self.seq, now, name, key, event, state, state, REJECTED, loggable(why), cause)
        self.records.append(record)
        return record


def _checked(store: EntityStore[Any], key: object, event: Event) -> Event:
    machine = store.machine
    if type(event) not in machine.table[NEW]:
        raise ValueError(f"machine {machine.name} has no row for {event!r}")
    if type(key) is not str or not (key.isascii() or key == key.encode(errors="replace").decode()):
        raise ValueError(f"a key is valid text, not {key!r}")
    return machine.codec.read_back(event)
