"""The one writer of a node's state. Given an event and the time, it yields records and effects.

It reads no clock and does no I/O. Its driver takes `records` to the log, carries out `effects`, and
calls `fire_timers` at `timers.earliest`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from msgspec import Raw

from ..events.event import Event
from ..events.record import APPLIED, REJECTED, Cause, Record
from ..events.text import failure_from, loggable
from .effects import Effect, Submit
from .machine import Machine
from .population import Population
from .table import NEW, Crashed, D, Entity, Expired, Restarted, State
from .timers import MIN_DEADLINE_S, Timers

MAX_CASCADE = 1_000_000
"""Events that one event may lead to. It stops reactions that feed each other for ever."""

_REFUSED = "refused: "
_RAISED = "raised: "

Q = TypeVar("Q", bound=Effect)

Asked = tuple[Effect, str, str, int]
"""An effect, then the machine, the key and the record that asked for it."""


class Engine:
    def __init__(self, node: str, machines: Iterable[Machine[Any]], *, resend_s: float = 1.0) -> None:
        self.node = node
        self.seq = 0
        self.whole_seq = 0
        """The last record of the last cascade that ran to its end. `seq` differs only inside one."""
        self.records: list[Record[Event]] = []
        self.effects: deque[Asked] = deque()
        self.populations: dict[str, Population[Any]] = {}
        for machine in machines:
            if self.populations.setdefault(machine.name, Population(machine)).machine is not machine:
                raise ValueError(f"there already is a machine named {machine.name!r}")
        self._by_machine: dict[object, Population[Any]] = {p.machine: p for p in self.populations.values()}
        self._by_machine.update(self.populations.items())
        self.timers = Timers(self.populations, resend_s)
        self._advisors: dict[type[Effect], Callable[[Any], Iterable[Effect]]] = {}
        self._cascade: deque[tuple[Population[Any], str, Event, Cause]] = deque()
        self._deferred_types: set[type[Effect]] = set()
        self._deferred: deque[tuple[Effect, Population[Any], str, int]] = deque()
        self._cascade_end = math.inf
        self._last_writer = node

    def population(self, machine: Machine[D] | str) -> Population[D]:
        name = machine if isinstance(machine, str) else machine.name
        try:
            return self.populations[name]
        except KeyError:
            raise ValueError(f"this node has no machine {name!r}: pass it in machines=") from None

    def get(self, machine: Machine[D], key: str) -> Entity[D] | None:
        return self.population(machine).get(key)

    def watch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Calls `watcher(before, after)` for each applied event, so that an index can follow the state."""
        self.population(machine).watchers.append(watcher)

    def unwatch(self, machine: Machine[D], watcher: Callable[[Entity[D], Entity[D]], None]) -> None:
        """Between cascades only."""
        self.population(machine).watchers.remove(watcher)

    def advise(self, question: type[Q], advisor: Callable[[Q], Iterable[Effect]], *, deferred: bool = False) -> None:
        """Answers an effect within the cascade. This is how a choice looks beyond one entity.

        A deferred question waits until every event before it has been stepped.
        """
        self._advisors[question] = advisor
        if deferred:
            self._deferred_types.add(question)

    def defer(self, question: Effect, machine: Machine[Any], key: str) -> None:
        """Lets a watcher or an advisor ask a deferred question, on behalf of that entity."""
        self._deferred.append((question, self._by_machine[machine], key, self.seq))

    def submit(
        self, machine: Machine[Any] | str, key: str, event: Event, now: float, cause: Cause | None = None
    ) -> Record[Event]:
        """Steps an event and all that follows from it. Raises `ValueError` if a log could not hold it."""
        population = self._by_machine.get(machine) or self.population(machine)
        if not getattr(event, "_plain", False):
            event = _checked(population, key, event)
        record = self._step(population, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.whole_seq = self.seq
        return record

    def deliver(
        self, population: Population[Any], key: str, event: Event, now: float, cause: Cause | None = None
    ) -> Record[Event]:
        """As `submit`, for an event that the machine's codec has just decoded."""
        record = self._step(population, key, event, now, cause)
        if self._cascade or self._deferred:
            self._run_cascade(now)
        self.whole_seq = self.seq
        return record

    def refuse(self, machine: str, key: str, event: Event, why: str, now: float, cause: Cause | None) -> None:
        """Records that an event was kept from its machine, for a reason that lies outside the entity."""
        self.seq += 1
        self.populations[machine].evict(now)
        self._record_rejection(self.populations[machine], key, event, _REFUSED + why, now, cause)
        self.whole_seq = self.seq

    def fire_timers(self, now: float) -> None:
        while due := self.timers.pop_due(now):
            wait, expired = due
            population = self.populations[wait.machine]
            entity = population.open[wait.key]
            if expired and population.time_left and (left_s := population.time_left(entity, wait.deadline_s)) > 0:
                wait.deadline_at = now + max(left_s, MIN_DEADLINE_S)
            elif expired:
                self._step(population, wait.key, Expired(float(wait.deadline_s)), now, (self.node, entity.seq))
            else:
                try:
                    owes = population.machine.states[entity.state].owes
                    if not (owes and self._emit(owes(entity), population, entity.key, entity.seq)):
                        wait.resend_at = math.inf
                except Exception as error:
                    self._crash(population, entity.key, error, entity.seq)
            self._run_cascade(now)

    def replay(self, records: Iterable[Record[Raw]]) -> Iterator[tuple[Record[Raw], str | None]]:
        """Folds stored records into the state, without reactions.

        Yields each that disagrees, with how, and each of a machine that is not here, with None.
        """
        populations, seq = self.populations, self.seq
        try:
            for record in records:
                if record.seq != (seq := seq + 1):
                    expected, seq = seq, record.seq
                    yield record, f"it stands where record {expected} is due"
                    continue
                if record.node != self._last_writer:
                    self._begin_incarnation(record.node)
                if (population := populations.get(record.machine)) is None:
                    yield record, None
                    continue
                if record.reason and record.reason.startswith((_REFUSED, _RAISED)):
                    population.evict(record.time)
                    continue
                event = None
                try:
                    event = population.decode(record.event)
                    row, before, after = population.step(record.key, event, record.time, seq)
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
            self.seq = self.whole_seq = seq

    def go_on_from(self, writer: str, seq: int) -> None:
        """Once the populations hold a snapshot."""
        self.seq = self.whole_seq = seq
        self._last_writer = writer

    def resume(self, now: float, *, may_lie_dormant: bool = False) -> None:
        """After a replay: ends what does not survive a restart, and re-arms and re-emits for the rest."""
        self._begin_incarnation(self.node)
        for population in self.populations.values():
            survives = population.machine.survives_restart
            if isinstance(survives, str) and may_lie_dormant:
                population.is_dormant = True
            elif survives is True:
                self._await_all(population, now)
            else:
                for key in list(population.open):
                    self._step(population, key, Restarted(), now, None)
        self._run_cascade(now)

    def wake_dormant(self, now: float) -> None:
        for population in self.populations.values():
            if population.is_dormant:
                population.is_dormant = False
                self._await_all(population, now)
        self._run_cascade(now)

    def _await_all(self, population: Population[Any], now: float) -> None:
        for entity in list(population.open.values()):
            try:
                self._await(population, entity, population.states[entity.state], now)
            except Exception as error:
                self._crash(population, entity.key, error, entity.seq)

    def _begin_incarnation(self, node: str) -> None:
        self._last_writer = node
        for population in self.populations.values():
            survives = population.machine.survives_restart
            if isinstance(survives, str):
                survives = survives in self.populations and self.populations[survives].open
            if not survives:
                population.drop_tombstones()

    def _run_cascade(self, now: float) -> None:
        cascade = self._cascade
        self._cascade_end = self.seq + MAX_CASCADE
        while cascade or self._deferred:
            if cascade:
                population, key, event, cause = cascade.popleft()
                self._step(population, key, event, now, cause)
                continue
            question, population, key, seq = self._deferred.popleft()
            try:
                self._emit(self._advisors[type(question)](question), population, key, seq)
            except Exception as error:
                self._crash(population, key, error, seq)
        self._cascade_end = math.inf
        self.whole_seq = self.seq

    def _step(
        self, population: Population[Any], key: str, event: Event, now: float, cause: Cause | None
    ) -> Record[Event]:
        original = event
        if (for_log := population.for_log.get(type(event))) is not None:
            event = for_log(key, event)
        seq = self.seq = self.seq + 1
        try:
            row, before, after = population.step(key, event, now, seq)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(population, key, error, seq)
            return self._record_rejection(population, key, event, _RAISED + repr(error), now, cause)
        name, verdict = population.name, row.verdict
        record = Record(self.node, seq, now, name, key, event, before.state, after.state, verdict, row.reason, cause)
        self.records.append(record)
        try:
            if verdict is APPLIED:
                for watcher in population.watchers:
                    watcher(before, after)
                is_open = key in population.open
                if not is_open:
                    self.timers.cancel(name, key)
                if after.seq == seq and type(event) is not Restarted:
                    state = population.states[after.state]
                    if is_open:
                        self._await(population, after, state, now)
                    if state.entered is not None and before.state != after.state:
                        self._emit(state.entered(after), population, key, seq)
            if row.react is not None and (effects := row.react(after, original)) != ():
                self._emit(effects, population, key, seq)
        except Exception as error:
            if type(event) is not Crashed:
                self._crash(population, key, error, seq)
        return record

    def _await(self, population: Population[Any], entity: Entity[D], state: State[D], now: float) -> None:
        deadline, owes, owed = state.deadline, state.owes, False
        if deadline is None:
            deadline = math.inf
        elif callable(deadline) and not (deadline := deadline(entity)) >= 0:
            raise ValueError(f"the deadline of {state.name} must be seconds from now, not {deadline}")
        if owes is not None and (effects := owes(entity)) != ():
            owed = self._emit(effects, population, entity.key, entity.seq)
        if owed or deadline != math.inf:
            self.timers.arm(population.name, entity.key, entity.seq, now, deadline, owed)
        else:
            self.timers.cancel(population.name, entity.key)

    def _emit(self, effects: Iterable[Effect], origin: Population[Any], key: str, seq: int) -> bool:
        emitted = False
        for effect in effects:
            emitted = True
            if type(effect) is Submit:
                if self.seq + len(self._cascade) > self._cascade_end:
                    raise RecursionError(f"one event led to more than {MAX_CASCADE:,} others")
                target, event = self._by_machine.get(effect.machine) or self.population(effect.machine), effect.event
                if not getattr(event, "_plain", False):
                    event = _checked(target, effect.key, event)
                self._cascade.append((target, effect.key, event, (self.node, seq)))
            elif type(effect) not in self._advisors:
                self.effects.append((effect, origin.name, key, seq))
            elif type(effect) in self._deferred_types:
                self._deferred.append((effect, origin, key, seq))
            else:
                self._emit(self._advisors[type(effect)](effect), origin, key, seq)
        return emitted

    def _crash(self, population: Population[Any], key: str, error: Exception, seq: int) -> None:
        self._cascade.appendleft((population, key, Crashed(failure_from(error)), (self.node, seq)))

    def _record_rejection(
        self, population: Population[Any], key: str, event: Event, why: str, now: float, cause: Cause | None
    ) -> Record[Event]:
        entity = population.get(key)
        state = entity.state if entity else NEW
        name = population.machine.name
        record = Record(self.node, self.seq, now, name, key, event, state, state, REJECTED, loggable(why), cause)
        self.records.append(record)
        return record


def _checked(population: Population[Any], key: object, event: Event) -> Event:
    machine = population.machine
    if type(event) not in machine.table[NEW]:
        raise ValueError(f"machine {machine.name} has no row for {event!r}")
    if type(key) is not str or not (key.isascii() or key == key.encode(errors="replace").decode()):
        raise ValueError(f"a key is valid text, not {key!r}")
    return machine.codec.read_back(event)
