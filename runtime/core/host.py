"""The host, which makes an engine safe for threads and joins it to a driver, a log and its services."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

from ...events.event import Event
from ...events.log.store import DeposedError, LogError
from ...events.peers import incarnation_of, peer_id
from ...events.record import Cause, Record
from ...events.text import failure_from
from ...fsm.effects import NODE, Work
from ...fsm.engine import Engine, PendingEffect
from ...fsm.entity_store import EntityStore
from ...fsm.machine import Machine
from ...fsm.peer.liveness import Liveness, Timeouts
from ...fsm.peer.machine import PEER
from ...fsm.table import Crashed, D, Effect
from .driver import Driver
from .fingerprint import fingerprint
from .log_writer import LogWriter
from .service import EffectHandler, Service
from .step import Step
from .waits import Until, Waits

_BATCH_RECORDS = 512
"""A node that is not durable passes its records to the log at once when it has this many."""
_STALL_S = 1.0
"""If a tick is this late, the process was frozen."""
_RETRY_LOG_S = 0.5

S = TypeVar("S", bound=Service)

_logger = logging.getLogger("kvratchet")


class Host:
    """One node's engine, with its lock, its driver, its log and its services. Live and simulated nodes both use it."""

    def __init__(
        self,
        stream: str,
        driver: Driver,
        machines: Iterable[Machine[Any]],
        timeouts: Timeouts,
        *,
        durable: bool,
        standby: bool,
    ) -> None:
        machines = (PEER, *machines)
        for machine in machines:
            if machine.name == NODE:
                raise ValueError(f"the machine name {NODE!r} is taken")
            fingerprint(machine)  # It is cached now, while the source on disk is still the code that runs.
        self.driver = driver
        self.timeouts = timeouts
        self.durable = durable
        self.peer = peer_id(stream, driver.incarnation, driver.address)
        self.engine = Engine(incarnation_of(self.peer), machines, resend_s=timeouts.resend)
        self.liveness = Liveness(self.engine, timeouts)
        self.lock = threading.RLock()
        self.waits = Waits(driver, self.lock, self._has_stopped)
        self.services: dict[type[Service], Service] = {}
        self.serials = count(1)
        """Numbers for keys that must be unique within this incarnation."""

        self.is_closing = self.is_closed = False
        self.is_forked_copy = False
        """Whether this process was forked from the one that owns the node."""
        self.is_standby = standby
        """Whether the node only replays a leader's records, and waits for that leader's lease to run out."""
        self.is_active = not standby
        """Whether the node may take steps. It is false for a standby, and for a durable node that is deposed."""
        self.deposed: LogError | None = None
        """Why the node has lost its log to another node, if it has."""
        self.epoch = 0
        """The number of the node's lease on a shared log, or 0. Each new holder of the lease has a higher one."""
        self.log_failing_since = math.inf
        """When the writes to the log began to fail, or infinity while they succeed."""

        self.to_refresh: dict[Callable[[], None], None] = {}
        """Functions to call once when the step ends. A handle adds one when its entity changes, so that users see
        only the state that a whole step has arrived at."""
        self.subscribers: dict[object, Callable[[list[Record[Event]], int], None]] = {}
        """These get new records and their size in bytes, under the lock. On a durable node, that is once they are
        stored."""
        self.stored_listeners: dict[object, Callable[[], None]] = {}
        """These are called under the lock after each write to the log."""
        self.max_flush_s = math.inf
        """The longest that a record may wait in memory, whatever the driver allows."""
        self.inline_listeners: list[Callable[[list[Record[Event]]], None]] = []
        """These get new records under the lock, as the records leave for the log."""

        self._effect_handlers: dict[type[Effect], EffectHandler] = {}
        self._skipped: set[type[Effect]] = set()
        """The types of work whose missing handler has been reported."""
        self._awaiting_log: deque[tuple[int, list[PendingEffect], list[Record[Event]], int]] = deque()
        """On a durable node, the last `seq`, the effects, the records and the size of each batch not yet stored."""
        self._ready_effects: deque[PendingEffect] = deque() if durable else self.engine.effects
        """The effects to carry out now. Unless they have to wait for the log, this is the engine's own queue."""
        self._is_running_effects = False
        self._tick_at = self._flush_at = self._log_job_at = math.inf
        """When the driver will next call `tick`, when records must go to the log, and when `_log_job` is due."""
        self._log_job: Callable[[], None] = lambda: None
        self.log_writer = LogWriter(driver.open_log(stream, durable), stream)

    # Services

    def add_service(self, service: Service) -> None:
        self.services[type(service)] = service
        self._effect_handlers.update(service.effect_handlers)

    def service(self, kind: type[S]) -> S:
        return cast(S, self.services[kind])

    def abort_services(self) -> None:
        for service in reversed(self.services.values()):
            service.abort()

    # Steps

    def step(self) -> Step:
        """Begin a step. The caller holds the lock."""
        return Step(self.engine, self.now(), self.finish_step)

    def submit(self, machine: Machine[Any] | str, key: str, event: Event, cause: Cause | None = None) -> Record[Event]:
        """Take a step of one event. Most steps are of this kind, so it saves the cost of making a `Step`."""
        with self.lock:
            now = self.now()
            record = self.engine.submit(machine, key, event, now, cause)
            self.finish_step(now)
            return record

    def submit_if_running(self, machine: Machine[Any], key: str, event: Event) -> Record[Event] | None:
        """As `submit`, but do nothing and return None unless the node `is_running`."""
        with self.lock:
            if not self.is_running():
                return None
            now = self.now()
            record = self.engine.submit(machine, key, event, now)
            self.finish_step(now)
            return record

    def submit_new_work(
        self, machine: Machine[Any], key: str, event: Event, expect: int | None = None
    ) -> Record[Event]:
        """Call `check_usable`, then do as `submit` does. It takes the lock only once, to keep `Node.submit` fast."""
        with self.lock:
            if self.is_closing or not self.is_active or self.deposed or self.log_writer.error:
                self.check_usable()
            engine, now = self.engine, self.now()
            if engine.timers.earliest <= now:  # A deadline that has passed comes first, even if the timer is late.
                engine.fire_timers(now)
                self.finish_step(now)
            if expect is not None:
                engine.check_version(machine, key, expect, now)
            record = engine.submit(machine, key, event, now)
            self.finish_step(now)
            return record

    def current_store(self, machine: Machine[D]) -> EntityStore[D]:
        """Return a machine's store for a user to read. The caller holds the lock.

        Only an event evicts tombstones otherwise, so an idle machine would show them for longer than `tombstone_s`.
        """
        store = self.engine.store(machine)
        if store.tombstones and not store.is_built_in and self.engine.seq == self.engine.completed_seq:
            store.evict(self.driver.now())
        return store

    def now(self) -> float:
        """Return the time for a step. The caller holds the lock."""
        if self.engine.seq != self.engine.completed_seq or self.is_forked_copy:
            self.check_open()
        now = self.driver.now()
        if now > self._tick_at + _STALL_S:
            # This process was frozen. Its peers are not to blame for that time, so deadlines do not count it.
            self.engine.postpone_deadlines(now - self._tick_at)
            self._tick_at = now
        return now

    def tick(self) -> None:
        """Do whatever is due: deadlines, re-sends, the heartbeat, and work on the log. The driver calls this."""
        with self.lock:
            if self._log_job_at < math.inf and self._log_job_at <= self.driver.now() and not self.is_closed:
                self._log_job_at = math.inf
                self.driver.run_log_write(self._log_job)
            if not self.is_running():
                if not self.is_standby:
                    self.waits.wake_all()
                self._tick_at = math.inf if self.is_closed else self._log_job_at
                self.driver.wake_at(self._tick_at)
                return
            with self.step() as step:
                self._tick_at = math.inf
                self.engine.fire_timers(step.now)
                if step.now >= self.liveness.next_beat:
                    self._heartbeat(step.now)
                if step.now >= self._flush_at:
                    self.flush()
            if self._tick_at == math.inf:
                self.driver.wake_at(math.inf)

    def until(self, topic: object, ready: Callable[[], object], timeout: float | None) -> Until:
        """Describe a wait, for a `blocking` function to yield. The arguments are those of `Waits.wait`."""
        return self.waits, topic, ready, timeout

    def _heartbeat(self, now: float) -> None:
        self.liveness.beat(now)
        for service in self.services.values():
            service.heartbeat()

    def finish_step(self, now: float, *, may_flush: bool = True) -> None:
        """Carry out all that a step has led to: run its effects, pass its records to the log, and set the timer.

        If `may_flush` is false, records that should go to the log at once stay here. Call this again soon to pass them.
        """
        if self._is_running_effects:
            return  # This step is nested in an effect or a refresh. The outer step finishes it.
        engine = self.engine
        if self._ready_effects or self.to_refresh:
            self._run_effects()
        self.driver.flush_sends()
        if self.durable or self.subscribers:
            if may_flush and (engine.records or engine.effects):
                self.flush()
        elif len(engine.records) >= _BATCH_RECORDS:
            self.flush()
        elif self._flush_at == math.inf and engine.records:
            self._flush_at = now + min(self.driver.flush_s, self.max_flush_s)
        tick_at = self._tick_at
        if (
            engine.timers.earliest < tick_at
            or self._flush_at < tick_at
            or self.liveness.next_beat < tick_at
            or self._log_job_at < tick_at
        ):
            # A tick in the past would look as if the process had been frozen.
            due_at = min(engine.timers.earliest, self._flush_at, self.liveness.next_beat, self._log_job_at)
            self._tick_at = max(now, due_at)
            self.driver.wake_at(self._tick_at)

    def _run_effects(self) -> None:
        """Carry out the effects and then refresh the handles, until neither leads to more."""
        effects, to_refresh = self._ready_effects, self.to_refresh
        self._is_running_effects = True
        try:
            while effects or to_refresh:
                while effects:
                    pending = effects.popleft()
                    try:
                        self._effect_handlers.get(type(pending.effect), self._skip)(pending.effect, pending)
                    except Exception as error:
                        crashed, cause = Crashed(failure_from(error)), (self.engine.node, pending.seq)
                        self.engine.submit(pending.machine, pending.key, crashed, self.now(), cause)
                if to_refresh:
                    refreshes = list(to_refresh)
                    to_refresh.clear()
                    for refresh in refreshes:
                        refresh()
        finally:
            self._is_running_effects = False

    def _skip(self, effect: Effect, pending: PendingEffect) -> None:
        """Leave owed work that has no handler to a later node, and raise for any other such effect."""
        problem = f"no handler for {type(effect).__name__}: pass one in effects="
        if not (pending.is_owed and isinstance(effect, Work)):
            raise LookupError(problem)
        if type(effect) not in self._skipped:
            self._skipped.add(type(effect))
            line = partial(_logger.error, "%s has %s. That work stays owed", self.engine.node, problem)
            self.driver.run_logging(line)

    # The life cycle

    def activate(self) -> None:
        """Begin to take steps, from where the last writer of the node's stream left off."""
        with self.lock:
            if self.is_closing:
                return
            with self.step() as step:
                self.is_standby, self.is_active = False, True
                for service in self.services.values():
                    service.start()
                self.engine.resume(step.now)
                self.engine.fire_timers(step.now)  # No event may overtake a deadline that passed meanwhile.
                self._heartbeat(step.now)
                if self.log_writer.wants_snapshot():
                    self.flush()
            self.waits.wake(self)

    def depose(self, why: LogError) -> None:
        """Note that another node has taken over the log.

        A durable node stops, since its effects wait for the log. Any other node goes on without a log.
        """
        with self.lock:
            if self.deposed is None and not self.is_closed:
                _logger.error("%s is deposed: %s", self.engine.node, why)
                self.deposed = why
                for service in self.services.values():
                    service.step_down()
                if self.durable and self.is_running():
                    self.abort_services()
                self.is_active = not self.durable
                self.waits.wake_all()

    def disown(self) -> None:
        """Mark this as a forked child's copy, on which every call either does nothing or raises."""
        self.is_forked_copy = self.is_closing = self.is_closed = True
        cast(Any, self.lock)._at_fork_reinit()  # A thread that the child lacks may have held the lock.

    def stop(self, timeout: float) -> None:
        """Write the last records, stop the driver and close the log. Subscribers get `timeout` seconds to catch up.

        Raises:
            LogError: The log would not take some of the records.
        """
        with self.lock:
            self.is_closing = self.is_closed = True
            self.waits.wake_all()
            self.log_writer.expect_close()
            if self.is_active:
                self.flush()
        self.driver.stop(timeout)
        self.log_writer.log.close()
        if self.log_writer.error is not None and self.is_active:
            raise LogError(f"{self.log_writer.error}; records after {self.log_writer.stored_seq} are lost")

    def is_running(self) -> bool:
        """Return whether the node can take a step.

        If Ctrl-C has cut a step short, it cannot: the node stops as if it had crashed just before that step.
        """
        return self.is_active and not self.is_closed and self.engine.seq == self.engine.completed_seq

    def check_open(self) -> None:
        """Raise `RuntimeError`, with the reason, unless users may call the node."""
        if self.is_forked_copy:
            raise RuntimeError(
                f"node {self.engine.node} belongs to the process that this one was forked from; make a new Node here"
            )
        if self.is_closing:
            raise RuntimeError(f"node {self.engine.node} is closed")
        if not self.is_active:
            why = f"is deposed: {self.deposed}" if self.deposed else "is a standby: call wait_leading() first"
            raise RuntimeError(f"node {self.engine.node} {why}")
        if self.engine.seq != self.engine.completed_seq:
            raise RuntimeError(
                f"node {self.engine.node} is in the middle of a step: either a machine's function called it,"
                " which none may, or an interrupt cut the step short, and the node can only be closed"
            )

    def check_usable(self) -> None:
        """As `check_open`, and also raise `LogError` while the log fails.

        Call it before new work. Work that is under way, and calls that only set things up, go on without a log.
        """
        self.check_open()
        if error := self.deposed or self.log_writer.error:
            raise LogError(*error.args)

    def _has_stopped(self) -> bool:
        """Return whether nothing that a caller waits for can happen any more."""
        if self.is_forked_copy:
            self.check_open()
        return self.is_closed or not (self.is_closing or self.is_running() or (self.is_standby and not self.deposed))

    # The log

    def flush(self) -> None:
        """Pass the engine's new records to the log's thread. The caller holds the lock."""
        engine = self.engine
        records = engine.records
        while records and records[-1].seq > engine.completed_seq:  # These belong to a step that was cut short.
            records.pop()
        full = engine.full_records
        size = self.log_writer.add([full.get(record.seq, record) for record in records] if full else records)
        if engine.seq == engine.completed_seq and self.log_writer.wants_snapshot(is_closing=self.is_closed):
            self.log_writer.take_snapshot(engine, self.driver.now())
        for listener in self.inline_listeners:
            listener(records)
        engine.records, engine.full_records = [], {}
        self._flush_at = math.inf
        if self.durable:
            self._awaiting_log.append((engine.seq, list(engine.effects), records, size))
            engine.effects.clear()
        else:
            self._notify_subscribers(records, size)
        self.driver.run_log_write(self._store)

    def effects_awaiting_log(self) -> Iterator[PendingEffect]:
        """Yield the effects of a durable node whose records are not stored yet. The caller holds the lock."""
        for _, effects, _, _ in self._awaiting_log:
            yield from effects
        if self.durable:
            yield from self.engine.effects

    def schedule_on_log_thread(self, job: Callable[[], None], seconds: float) -> None:
        """Run `job` after that time on the thread that writes the log. It replaces any job that still waits."""
        with self.lock:
            self._log_job, self._log_job_at = job, self.driver.now() + seconds
            if self._log_job_at < self._tick_at and not self.is_closed:
                self._tick_at = self._log_job_at
                self.driver.wake_at(self._tick_at)

    def _store(self) -> None:
        """Write the waiting records, on the log's thread."""
        self.log_writer.store()
        if isinstance(self.log_writer.error, DeposedError):
            self.depose(self.log_writer.error)
            return
        with self.lock:
            if self.durable or self.log_writer.error:
                self._after_store()
            else:
                self.waits.wake(self.log_writer)
            for listener in self.stored_listeners.values():
                listener()
        self.log_writer.store_snapshot()

    def _after_store(self) -> None:
        """Release the effects whose records are now stored, and plan another try if the write has failed."""
        if self.engine.seq != self.engine.completed_seq or not self.is_active:
            return
        now = self.now()
        self.log_failing_since = min(self.log_failing_since, now) if self.log_writer.error else math.inf
        while self._awaiting_log and self._awaiting_log[0][0] <= self.log_writer.stored_seq:
            _, effects, records, size = self._awaiting_log.popleft()
            self._ready_effects.extend(effects)
            self._notify_subscribers(records, size)
        if self.log_writer.error is not None:
            self._flush_at = min(self._flush_at, now + _RETRY_LOG_S)
        self.waits.wake(self.log_writer)
        if not self.is_closed:
            self.finish_step(now)

    def _notify_subscribers(self, records: list[Record[Event]], size: int) -> None:
        if records and self.subscribers:
            for subscriber in list(self.subscribers.values()):  # One that is too far behind removes itself.
                subscriber(records, size)
