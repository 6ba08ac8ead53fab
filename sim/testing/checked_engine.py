"""Runs a machine step by step, checks the core rules after each step, and shortens a list of steps that breaks one."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from inspect import getfile
from pathlib import Path
from typing import Any, NamedTuple

from ...events.errors import KvratchetError
from ...events.event import Event
from ...events.log.store import RecordBatch
from ...events.record import APPLIED, Record
from ...fsm.engine import Engine
from ...fsm.machine import Machine
from ...fsm.outcome import FULL_RECORDS
from ...fsm.replay import replay
from ...fsm.table import NEW, Crashed, Entity
from ..audit.monotonicity import broken_rule
from .steering import Edge, Steering

_SHORT_RUN = 4
"""Runs of up to this many steps are left out at every position, and longer ones only at some."""
_FRAMEWORK = Path(getfile(Machine)).parent


class Submit(NamedTuple):
    key: str
    event: Event

    def __str__(self) -> str:
        return f"Submit {self.event!r} to {self.key!r}"


class Wait(NamedTuple):
    seconds: float

    def __str__(self) -> str:
        return f"Wait {self.seconds:g} s"


class WaitForDeadline(NamedTuple):
    key: str

    def __str__(self) -> str:
        return f"Wait for the deadline of {self.key!r}"


class Restart:
    def __str__(self) -> str:
        return "Restart the node"


Step = Submit | Wait | WaitForDeadline | Restart
History = list[tuple[Step, list[Record[Event]]]]
"""Steps in order, each with the records that it has made."""


class BrokenRuleError(KvratchetError, AssertionError):
    """A machine has broken a rule. `rule` identifies the rule, and `breach` says how it was broken."""

    def __init__(self, rule: object, breach: str, history: History) -> None:
        super().__init__(rule, breach, history)
        self.rule, self.breach, self.history = rule, breach, history

    def __str__(self) -> str:
        lines = [self.breach, "", "These steps break the rule:"]
        for number, (step, records) in enumerate(self.history, 1):
            lines += [f"{number:3}. {step}", *(f"       {_describe(record)}" for record in records)]
        return "\n".join(lines)


def _describe(record: Record[Event]) -> str:
    subject, event = f"{record.machine} {record.key}", type(record.event).__name__
    if record.verdict == APPLIED:
        return f"{subject}: {record.before} --{event}--> {record.after}"
    return f"{subject}: {event} is {record.verdict} in {record.before}: {record.reason}"


class CheckedEngine:
    """An engine that runs `machine` among `machines`, and a second engine that replays its log."""

    def __init__(
        self,
        machine: Machine[Any],
        machines: Sequence[Machine[Any]],
        steering: Steering,
        invariants: Sequence[Callable[[Entity[Any]], object]],
        allow_exceptions: bool,
    ) -> None:
        self.restarts = 0
        self.log: list[RecordBatch] = []
        self._machine, self._machines, self._steering = machine, machines, steering
        self._invariants, self._allow_exceptions = invariants, allow_exceptions
        self._now = 0.0
        self._history: History = []
        self._taken: list[tuple[str, Edge]] = []
        self._broken: list[tuple[object, str]] = []
        """Each rule that has been broken, with a description of the breach."""
        self._initial = machine.initial_data, repr(machine.initial_data)
        self._last_seen: dict[str, tuple[object, str]] = {}
        """By key, the entity's data and what that looked like when it was made."""
        self._replayed = Engine("replay", machines)
        self._start()

    def state_and_data(self, key: str) -> tuple[str, Any]:
        entity = self._live.get(self._machine, key)
        return (entity.state, entity.data) if entity else (NEW, self._machine.initial_data)

    def take(self, step: Step) -> list[tuple[str, Edge]]:
        """Take a step, and return the edges that were taken, each with its entity's key.

        Raises:
            BrokenRuleError: The step has broken a rule.
        """
        self._taken = []
        match step:
            case Submit(key, event):
                self._live.submit(self._machine, key, event, self._now)
            case Wait(seconds):
                self._wait_until(self._now + seconds)
            case WaitForDeadline(key):
                if (due := self._live.deadline_at(self._machine, key)) < math.inf:
                    self._wait_until(max(self._now, due))
            case Restart():
                self.restarts += 1
                self._start()
                self._live.resume(self._now)
        records, self._live.records = self._live.records, []
        self._live.effects.clear()
        self._live.full_records.clear()
        self._history.append((step, records))
        for record in records:
            self._check_record(record)
        if records and not self._broken:
            self.log.append(RecordBatch.of("node", records))
            self._check_replay()
        if self._broken:
            raise BrokenRuleError(*self._broken[0], self._history)
        return self._taken

    def _wait_until(self, time: float) -> None:
        self._now = time
        if self._live.timers.earliest < math.inf:
            self._live.fire_timers(time)

    def _start(self) -> None:
        """Make the live engine from the log, and watch its steps."""
        self._live = engine = Engine(f"node#{self.restarts}", self._machines)
        for batch in self.log:
            self._replay(batch, engine)
        self._last_seen.clear()

        def step(key: str, event: Event, now: float, seq: int) -> Any:
            row, _, after = result = real_step(key, event, now, seq)
            if edge := self._steering.taken(row, after.state, after.seq != seq):
                self._taken.append((key, edge))
            return result

        engine.watch(self._machine, self._check_change)
        store = engine.store(self._machine)
        real_step, vars(store)["step"] = store.step, step

    def _check_change(self, before: Entity[Any], after: Entity[Any]) -> None:
        data, old_repr = self._initial if before.state == NEW else self._last_seen.get(before.key, self._initial)
        if repr(data) != old_repr:
            self._broken.append(("in place", f"{old_repr} was changed in place; an apply must return new data"))
        self._last_seen[after.key] = after.data, repr(after.data)
        if broken := broken_rule(self._machine, before, after):
            self._broken.append(("monotonic", broken))
        for holds in self._invariants:
            try:
                how = "does not hold" if (result := holds(after)) is not None and not result else None
            except Exception as error:
                how = f"raises {error!r}"
            if how:
                entity = f"{self._machine.name} {after.key}, which is {after.state} with {after.data!r}"
                self._broken.append((holds, f"the invariant {getattr(holds, '__name__', holds)} {how} for {entity}"))

    def _check_record(self, record: Record[Event]) -> None:
        if (record.verdict == APPLIED) == bool(record.reason):
            self._broken.append(("verdict", f"{record} does not explain itself"))
        if record.verdict != APPLIED and record.before != record.after:
            self._broken.append(("verdict", f"{record} moved the entity"))
        if isinstance(record.event, Crashed) and not self._allow_exceptions:
            frames = traceback.extract_tb(getattr(self._live.last_error, "__traceback__", None))
            users = [frame for frame in frames if Path(frame.filename).parent != _FRAMEWORK] or frames
            place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in users[-1:])
            breach = f"a function of machine {record.machine} raised {record.event.failure.message}{place}"
            self._broken.append((place, breach))

    def _check_replay(self) -> None:
        self._replay(self.log[-1], self._replayed)
        for name, live in self._live.stores.items():
            again = self._replayed.stores[name]
            if (live.open, live.tombstones) != (again.open, again.tombstones):
                ours, theirs = live.open | live.tombstones, again.open | again.tombstones
                key = next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), "")
                breach = f"replaying {name} gives {theirs.get(key)}, not the live {ours.get(key)}: is an apply impure?"
                self._broken.append(("replay", breach))

    def _replay(self, batch: RecordBatch, engine: Engine) -> None:
        for record, mismatch in replay(engine, FULL_RECORDS.decode(batch.payload), "check"):
            if mismatch is not None:
                self._broken.append(("replay", f"record {record.seq} does not replay: {mismatch}; is a guard impure?"))


def shortened(failure: BrokenRuleError, new_engine: Callable[[], CheckedEngine]) -> BrokenRuleError:
    """Return a failure of the same rule from which no step can be left out."""
    while shorter := _shorter_failure(failure, new_engine):
        failure = shorter
    return failure


def _shorter_failure(failure: BrokenRuleError, new_engine: Callable[[], CheckedEngine]) -> BrokenRuleError | None:
    for steps in _shorter_lists([step for step, _ in failure.history]):
        engine = new_engine()
        try:
            for step in steps:
                engine.take(step)
        except BrokenRuleError as again:
            if again.rule == failure.rule:
                return again
    return None


def _shorter_lists(steps: list[Step]) -> Iterator[list[Step]]:
    """Yield lists with fewer steps: first those of a single entity, and then those that lack a run of steps."""
    keys = dict.fromkeys(step.key for step in steps if isinstance(step, Submit))
    for key in keys if len(keys) > 1 else ():
        # A wait for another entity's deadline may be what lets this entity's deadline pass.
        own = [step for step in steps if not isinstance(step, Submit) or step.key == key]
        yield [WaitForDeadline(key) if isinstance(step, WaitForDeadline) else step for step in own]
    length = len(steps)
    while length := length // 2 if length > _SHORT_RUN else length - 1:
        for start in range(0, len(steps), length if length > _SHORT_RUN else 1):
            yield steps[:start] + steps[start + length :]
