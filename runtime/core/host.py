"""The engine, made safe for threads and joined to a driver and a log. Live and simulated nodes share it."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar, cast

from ...events.event import Event
from ...events.log.store import DeposedError, Leased, LogError
from ...events.peers import address_of, incarnation_of, peer_id
from ...events.record import Cause, Record
from ...events.text import failure_from
from ...fsm.effects import NODE
from ...fsm.engine import Asked, Engine
from ...fsm.machine import Machine
from ...fsm.peer.liveness import Liveness, Timeouts
from ...fsm.serving.assignment import add_assignment_resolvers
from ...fsm.serving.coordinator import COORDINATOR
from ...fsm.serving.load_tracker import LoadTracker
from ...fsm.serving.payloads import Payloads
from ...fsm.serving.router_request import add_router_resolvers
from ...fsm.table import Crashed, Effect
from ..services import BUILT_IN
from .driver import Driver
from .fingerprint import fingerprint
from .log_lease import Tenure
from .log_writer import LogWriter
from .waits import Waits

_BATCH_RECORDS = 512
_STALL_S = 1.0
_RETRY_LOG_S = 0.5
_WAIT_FOR_LOG_S = 5.0

E = TypeVar("E", bound=Effect)

_logger = logging.getLogger("kvratchet")


class Stale(Protocol):
    def _publish(self) -> None:
        """Shows the user the state that a whole cascade arrived at."""


class Host:
    def __init__(
        self,
        name: str,
        driver: Driver,
        machines: Iterable[Machine[Any]],
        durable: bool,
        timeouts: Timeouts,
        standby: bool = False,
    ) -> None:
        machines = tuple(machines)
        if any(machine.name == NODE for machine in machines):
            raise ValueError(f"the machine name {NODE!r} is taken")
        for machine in machines:
            fingerprint(machine)  # now, while its source on disk is still the one that runs
        self.driver = driver
        self.timeouts = timeouts
        self.durable = durable
        self.peer = peer_id(name, driver.incarnation, driver.address)
        self.engine = Engine(incarnation_of(self.peer), (*BUILT_IN, *machines), resend_s=timeouts.resend)
        self.liveness = Liveness(self.engine, timeouts)
        add_assignment_resolvers(self.engine)
        add_router_resolvers(self.engine)
        self.payloads = Payloads(self.engine, is_durable=durable)
        self.lock = threading.RLock()
        self.waits = Waits(driver, self.lock, self._has_stopped)
        self.closing = self.closed = False
        self.is_inherited = False
        """This process was forked from the one that owns the node."""
        self.is_standby = standby
        """It only folds another's records, until that one's lease runs out."""
        self.is_inert = standby
        """It takes no step: not yet, or, once deposed, no more."""
        self.deposed: LogError | None = None
        self.epoch = 0
        """Of its lease, where the log is shared."""
        self.log_failing_since = math.inf
        self.on_resume: list[Callable[[], object]] = []
        self.on_depose: list[Callable[[], object]] = []
        self.stale: dict[Stale, None] = {}
        self.subscribers: list[Callable[[list[Record[Event]]], None]] = []
        self.observers: list[Callable[[list[Record[Event]]], None]] = []
        """Like subscribers, but quick: they run under the lock, whenever records leave for the log."""
        self.on_beat: Callable[[list[str]], None] = lambda peers: None
        self.each_beat: dict[object, Callable[[], None]] = {}
        self.on_close: dict[object, Callable[[], None]] = {}
        self.serials = count(1)
        self.load_tracker: LoadTracker | None = None
        """If this node has a coordinator."""
        self.office = ""
        """The peer id under which that one works, if it is durable."""
        self._performers: dict[type[Effect], Callable[[Any, Asked], None]] = {}
        self._awaiting_log: deque[tuple[int, list[Asked], list[Record[Event]]]] = deque()
        self._cleared: deque[Asked] = deque() if durable else self.engine.effects
        self._settling = False
        self._tick_at = self._flush_at = self._chore_at = math.inf
        self._chore: Callable[[], None] = lambda: None
        self.log_writer = LogWriter(log := driver.open_log(name, durable), name)
        self._tenure = Tenure(self, log) if isinstance(log, Leased) else None
        try:
            if not standby:
                if self._tenure is not None:
                    self._tenure.claim()
                self.log_writer.recover(self.engine, self.lock)
            elif self._tenure is None:
                raise ValueError("standby=True needs a log that hosts can share: pass log='postgresql://...'")
        except BaseException:
            self.log_writer.log.close()
            raise

    def begin(self) -> None:
        if self._tenure is not None and self.is_standby:
            self.store_later(self._tenure.follow, 0)
        else:
            self.take_over()

    def take_over(self) -> None:
        """From whoever wrote its stream before."""
        with self.lock:
            if self.closing:
                return
            now, self.is_standby, self.is_inert = self.now(), False, False
            if self._tenure is not None:
                self.epoch = self._tenure.epoch
                self.store_later(self._tenure.keep, 0)
            # Only an epoch lets workers follow an office to another address.
            offices = self.engine.store(COORDINATOR).open if self.durable else ()
            self.office = next((key for key in offices if self.epoch or address_of(key) == self.driver.address), "")
            self.engine.resume(now, may_lie_dormant=bool(self.office))
            self.on_beat(self.liveness.beat(now))
            if self.log_writer.wants_snapshot():
                self.flush()
            self.settle(now)
            for callback in self.on_resume:
                callback()
            self.waits.wake(self)

    def depose(self, why: LogError) -> None:
        """A durable node can have no effect from now on, so it stops. Any other goes on without its log."""
        with self.lock:
            if self.deposed is None and not self.closed:
                _logger.error("%s is deposed: %s", self.engine.node, why)
                self.deposed = why
                for callback in self.on_depose:
                    callback()
                self.is_inert = self.durable
                self.waits.wake_all()

    def disown(self) -> None:
        """In a forked child: from now on every call either does nothing or raises."""
        self.is_inherited = self.closing = self.closed = True
        cast(Any, self.lock)._at_fork_reinit()  # A thread that the child lacks may have held it.

    def store_later(self, chore: Callable[[], None], seconds: float) -> None:
        """Runs it on the thread that writes the log, in place of any earlier one."""
        with self.lock:
            self._chore, self._chore_at = chore, self.driver.now() + seconds
            if self._chore_at < self._tick_at and not self.closed:
                self._tick_at = self._chore_at
                self.driver.wake_at(self._tick_at)

    def perform(self, kind: type[E], performer: Callable[[E, Asked], None]) -> None:
        """Performers run under the lock, so they only queue things."""
        self._performers[kind] = performer

    def now(self) -> float:
        """The time for a step, with the lock held."""
        if self.engine.seq != self.engine.completed_seq or self.is_inherited:
            self.check_open()
        now = self.driver.now()
        if now > self._tick_at + _STALL_S:
            # We were frozen. That time was not our peers', so it does not count towards deadlines.
            self.engine.timers.postpone_deadlines(now - self._tick_at)
            self._tick_at = now
        return now

    def is_running(self) -> bool:
        """If a KeyboardInterrupt cuts a cascade short, the node stops as if it had crashed just before it."""
        return not (self.closed or self.is_inert) and self.engine.seq == self.engine.completed_seq

    def check_open(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                f"node {self.engine.node} belongs to the process that this one was forked from; make a new Node here"
            )
        if self.closing:
            raise RuntimeError(f"node {self.engine.node} is closed")
        if self.is_inert:
            why = f"is deposed: {self.deposed}" if self.deposed else "is a standby: call wait_leading() first"
            raise RuntimeError(f"node {self.engine.node} {why}")
        if self.engine.seq != self.engine.completed_seq:
            raise RuntimeError(
                f"node {self.engine.node} is in the middle of a step: either a machine's function called it,"
                " which none may, or an interrupt cut the step short, and the node can only be closed"
            )

    def check_usable(self) -> None:
        """Before new work. Setting up, and what is under way, go on whatever becomes of the log."""
        self.check_open()
        if error := self.deposed or self.log_writer.error:
            raise LogError(*error.args)

    def submit(self, machine: Machine[Any] | str, key: str, event: Event, cause: Cause | None = None) -> Record[Event]:
        with self.lock:
            now = self.now()
            record = self.engine.submit(machine, key, event, now, cause)
            self.settle(now)
            return record

    def tick(self) -> None:
        with self.lock:
            if self._chore_at < math.inf and self._chore_at <= self.driver.now() and not self.closed:
                self._chore_at = math.inf
                self.driver.run_log_write(self._chore)
            if not self.is_running():
                if not self.is_standby:
                    self.waits.wake_all()
                self._tick_at = math.inf if self.closed else self._chore_at
                self.driver.wake_at(self._tick_at)
                return
            now = self.now()
            self._tick_at = math.inf
            self.engine.fire_timers(now)
            if now >= self.liveness.next_beat:
                self.on_beat(self.liveness.beat(now))
                for chore in list(self.each_beat.values()):
                    chore()
            if now >= self._flush_at:
                self.flush()
            self.settle(now)
            if self._tick_at == math.inf:
                self.driver.wake_at(math.inf)

    def settle(self, now: float) -> None:
        """After a step, with the lock held: carries out its effects, then logs, publishes and sets the timer."""
        if self._settling:
            return  # a plugin or a handle called back in; the outer call sees what it added
        engine = self.engine
        if self._cleared or self.stale:
            self._carry_out()
        self.driver.flush_sends()
        if self.durable or self.subscribers:
            if engine.records or engine.effects:
                self.flush()
        elif len(engine.records) >= _BATCH_RECORDS:
            self.flush()
        elif self._flush_at == math.inf and engine.records:
            self._flush_at = now + self.driver.flush_s
        tick_at = self._tick_at
        timer_at, beat_at = engine.timers.earliest, self.liveness.next_beat
        if timer_at < tick_at or self._flush_at < tick_at or beat_at < tick_at or self._chore_at < tick_at:
            # Never in the past, where it would look like a stall.
            self._tick_at = max(now, min(timer_at, self._flush_at, beat_at, self._chore_at))
            self.driver.wake_at(self._tick_at)

    def flush(self) -> None:
        engine = self.engine
        records = engine.records
        while records and records[-1].seq > engine.completed_seq:
            records.pop()
        self.log_writer.add(records)
        if engine.seq == engine.completed_seq and self.log_writer.wants_snapshot(is_closing=self.closed):
            self.log_writer.take_snapshot(engine, self.driver.now())
        for observe in self.observers:
            observe(records)
        engine.records = []
        self._flush_at = math.inf
        if self.durable:
            self._awaiting_log.append((engine.seq, list(engine.effects), records))
            engine.effects.clear()
        else:
            self._tell_subscribers(records)
        self.driver.run_log_write(self._store)

    def wait_for_log(self) -> None:
        """Slows a burst to the log's speed, so that it is not refused. Call it without the lock."""
        if not self.log_writer.is_keeping_up():
            self.waits.until(self.log_writer, self.log_writer.is_keeping_up, _WAIT_FOR_LOG_S)

    async def wait_for_log_async(self) -> None:
        if not self.log_writer.is_keeping_up():
            await self.waits.until_async(self.log_writer, self.log_writer.is_keeping_up, _WAIT_FOR_LOG_S)

    def wait_stored(self, seq: int, timeout: float | None = None) -> None:
        self.waits.until(self.log_writer, partial(self._is_stored_or_failing, seq), timeout)
        self._check_stored(seq)

    async def wait_stored_async(self, seq: int) -> None:
        await self.waits.until_async(self.log_writer, partial(self._is_stored_or_failing, seq), None)
        self._check_stored(seq)

    def stop(self, timeout: float) -> None:
        """`timeout` is for subscribers. Raises `LogError` if records are left that the log would not take."""
        with self.lock:
            self.closing = self.closed = True
            self.waits.wake_all()
            self.log_writer.expect_close()
            if not self.is_inert:
                self.flush()
        self.driver.stop(timeout)
        self.log_writer.log.close()
        if self.log_writer.error is not None and not self.is_inert:
            raise LogError(f"{self.log_writer.error}; records after {self.log_writer.stored_seq} are lost")

    def _has_stopped(self) -> bool:
        if self.is_inherited:
            self.check_open()
        return self.closed or not (self.closing or self.is_running() or (self.is_standby and not self.deposed))

    def _is_stored_or_failing(self, seq: int) -> bool:
        return self.log_writer.stored_seq >= seq or self.log_writer.error is not None

    def _check_stored(self, seq: int) -> None:
        if self.log_writer.stored_seq < seq:
            why = self.deposed or self.log_writer.error or "the log did not answer"
            raise LogError(f"{why}; record {seq} is not {'known to be stored' if self.deposed else 'stored yet'}")

    def _carry_out(self) -> None:
        effects, stale = self._cleared, self.stale
        self._settling = True
        try:
            while effects or stale:
                while effects:
                    asked = effects.popleft()
                    try:
                        self._performers.get(type(asked[0]), _no_handler)(asked[0], asked)
                    except Exception as error:
                        _, machine, key, seq = asked
                        self._crash(machine, key, error, seq)
                if stale:
                    handles = list(stale)
                    stale.clear()
                    for handle in handles:
                        handle._publish()  # pyright: ignore[reportPrivateUsage]
        finally:
            self._settling = False

    def _crash(self, machine: str, key: str, error: Exception, seq: int) -> None:
        self.engine.submit(machine, key, Crashed(failure_from(error)), self.now(), (self.engine.node, seq))

    def _store(self) -> None:
        self.log_writer.store()
        if isinstance(self.log_writer.error, DeposedError):
            self.depose(self.log_writer.error)
            return
        if self.durable or self.log_writer.error:
            self._go_on_from_stored()
        else:
            with self.lock:
                self.waits.wake(self.log_writer)
        self.log_writer.store_snapshot()

    def _go_on_from_stored(self) -> None:
        with self.lock:
            if self.engine.seq != self.engine.completed_seq or self.is_inert:
                return
            now = self.now()
            self.log_failing_since = min(self.log_failing_since, now) if self.log_writer.error else math.inf
            while self._awaiting_log and self._awaiting_log[0][0] <= self.log_writer.stored_seq:
                _, effects, records = self._awaiting_log.popleft()
                self._cleared.extend(effects)
                self._tell_subscribers(records)
            if self.log_writer.error is not None:
                self._flush_at = min(self._flush_at, now + _RETRY_LOG_S)
            self.waits.wake(self.log_writer)
            if not self.closed:
                self.settle(now)

    def _tell_subscribers(self, records: list[Record[Event]]) -> None:
        for subscriber in self.subscribers if records else ():
            self.driver.run_subscriber(partial(subscriber, records))


def _no_handler(effect: Effect, _: Asked) -> None:
    raise LookupError(f"no handler for {type(effect).__name__}: pass one in effects=")
