"""A stateful test of the rules that hold for every machine."""

import math
import random
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, cast

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ...events.event import Event
from ...events.log.store import RecordBatch
from ...events.record import APPLIED
from ...fsm.engine import Engine
from ...fsm.machine import Machine
from ...fsm.outcome import FULL_RECORDS
from ...fsm.replay import replay
from ...fsm.table import NEW, Crashed, Entity, Expired, Fail, Restarted, WorkFailed
from ...runtime.services import BUILT_IN
from ..audit.monotonicity import broken_rule
from . import event_strategies
from .steering import Edge, Steering

_KEYS = st.sampled_from(["a", "b"])
_NOT_PROGRESS = (Crashed, Expired, Fail, Restarted, WorkFailed)
"""The events that fail or restart an entity instead of advancing it."""
_WALK_STEPS = 30
_EXAMPLES_FOR_AN_EDGE = 30


def core_rules_test(
    machine: Machine[Any],
    *,
    others: Iterable[Machine[Any]] = (),
    events: st.SearchStrategy[Event] | None = None,
    invariants: Iterable[Callable[[Entity[Any]], object]] = (),
    allow_exceptions: bool = False,
) -> type[RuleBasedStateMachine]:
    """Build a Hypothesis stateful test of the rules that every machine must follow.

    In a test module, write `TestJob = core_rules_test(JOB).TestCase`. The test submits events in any order, lets
    deadlines pass and restarts the node. It fails if a state's rank falls, an entity leaves Failed or changes its
    cause, an event gets no verdict, a replay of the log differs from the live state, data is changed in place, or one
    of the machine's functions raises.

    It also walks to each edge, and tries the constants of the machine's functions and the entity's own values in the
    events' fields. At its end, `TestCase` warns of the edges that it could not reach.

    Args:
        machine: The machine to test.
        others: The machines that its reactions submit to. The built-in machines are always present.
        events: A strategy to use in place of `events(machine)`. The test then submits only those events, and does not
            walk.
        invariants: Functions that take the entity after each applied event. The test fails if one raises, or returns a
            false value other than None.
        allow_exceptions: Whether the machine's functions may raise. An exception then only fails its entity.

    Returns:
        A subclass of `RuleBasedStateMachine`.
    """
    machines = list({m.name: m for m in (*BUILT_IN, *others, machine)}.values())
    initial = machine.initial_data, repr(machine.initial_data)
    any_event = event_strategies.events(machine) if events is None else events
    steering, reached, invariants = Steering(machine), set[Edge](), list(invariants)

    # Old versions of Hypothesis parse the source of a lambda at every step, which takes most of the time.
    def draws_own_events(_: Any) -> bool:
        return events is None

    def may_restart(self: Any) -> bool:
        return self.restarts < 2 and bool(self.log)

    class CoreRules(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.now = 0.0
            self.restarts = self.walks = 0
            self.walked: set[Edge] = set()
            """The edges that the walk's latest event or deadline has led to."""
            self.log: list[RecordBatch] = []
            self.live = self._with_checks(Engine("node#0", machines))
            self.replayed = Engine("replay", machines)
            self.broken: list[str] = []

        @rule(key=_KEYS, event=any_event)
        def submit(self, key: str, event: Event) -> None:
            self.live.submit(machine, key, event, self.now)

        @precondition(draws_own_events)
        @rule(key=_KEYS, data=st.data())
        def submit_what_the_state_expects(self, key: str, data: st.DataObject) -> None:
            """Submit events that the current state has edges for. Otherwise few runs would pass the first states."""
            for _ in range(3):
                entity = self.live.get(machine, key)
                table = machine.table[entity.state if entity else NEW]
                if kinds := [k for k, rows in table.items() if k not in _NOT_PROGRESS and any(r.targets for r in rows)]:
                    self.submit(key, data.draw(st.one_of([event_strategies.events_of_type(kind) for kind in kinds])))

        @precondition(draws_own_events)
        @rule(goal=st.sampled_from(steering.edges), data=st.data())
        def walk_to_an_edge(self, goal: Edge, data: st.DataObject) -> None:
            """Lead a new entity towards an edge. Where a guard is in the way, take another edge and try again."""
            self.walks += 1
            key, rng = f"walk-{self.walks}", random.Random(data.draw(st.integers(0, 2**16), label="seed"))
            is_blocked = False
            for _ in range(_WALK_STEPS):
                entity = self.live.get(machine, key)
                state = entity.state if entity else NEW
                if not (towards := steering.first_towards(goal, state)):
                    return
                detours = [edge for edge in steering.available(state) if steering.keeps_in_reach(goal, state, edge)]
                edge = rng.choice(detours if is_blocked and detours else towards)
                self.walked.clear()
                if (kind := machine.edges[edge.row].event) is Expired:
                    self._wait_for_deadline(key)
                else:
                    event = data.draw(event_strategies.events_of_type(kind))
                    held = entity.data if entity else initial[0]
                    self.submit(key, steering.fitted(event, edge, state, held, rng))
                if goal in self.walked:
                    return
                is_blocked = self.walked.isdisjoint(towards) and (not is_blocked or rng.random() < 0.5)

        def _wait_for_deadline(self, key: str) -> None:
            if (due := self.live.deadline_at(machine, key)) < math.inf:
                self.now = max(self.now, due)
                self.live.fire_timers(self.now)

        @rule(seconds=st.sampled_from([0.5, 5.0, 500.0, 100_000.0]))
        def wait(self, seconds: float) -> None:
            self.now += seconds
            if self.live.timers.earliest < math.inf:
                self.live.fire_timers(self.now)

        @precondition(may_restart)
        @rule()
        def restart(self) -> None:
            self.restarts += 1
            self.live = Engine(f"node#{self.restarts}", machines)
            for batch in self.log:
                self._replay(batch, self.live)
            self._with_checks(self.live).resume(self.now)

        @invariant()
        def rules_hold(self) -> None:
            """Check the records of the last step, then log them and compare their replay with the live state."""
            records, self.live.records = self.live.records, []
            self.live.effects.clear()
            self.live.full_records.clear()
            for record in records:
                note(f"  {record.machine} {record.key}: {record.event} {record.verdict}, now {record.after}")
                assert (record.verdict == APPLIED) != bool(record.reason), f"{record} does not explain itself"
                assert record.verdict == APPLIED or record.before == record.after, f"{record} moved the entity"
                assert allow_exceptions or not isinstance(record.event, Crashed), (
                    f"a function of machine {record.machine} raised: {record.event}"
                )
            assert not self.broken, self.broken[0]
            if records:
                self.log.append(RecordBatch.of("node", records))
                self._replay(self.log[-1], self.replayed)
                for name, live in self.live.stores.items():
                    again = self.replayed.stores[name]
                    assert (live.open, live.tombstones) == (again.open, again.tombstones), (
                        f"replaying {name} gives {again.open | again.tombstones}, not the live"
                        f" {live.open | live.tombstones}: is an apply impure?"
                    )

        def _with_checks(self, engine: Engine) -> Engine:
            """Make the engine report broken rules and data changed in place to `broken`, and return it."""
            last_seen: dict[str, tuple[object, str]] = {}

            def check(before: Entity[Any], after: Entity[Any]) -> None:
                data, old_repr = initial if before.state == NEW else last_seen.get(before.key, initial)
                if repr(data) != old_repr:
                    self.broken.append(f"{old_repr} was changed in place; an apply must return new data")
                last_seen[after.key] = after.data, repr(after.data)
                if broken := broken_rule(machine, before, after):
                    self.broken.append(broken)
                for holds in invariants:
                    name = getattr(holds, "__name__", holds)
                    try:
                        if (result := holds(after)) is not None and not result:
                            self.broken.append(f"the invariant {name} does not hold for {after}")
                    except Exception as error:
                        self.broken.append(f"the invariant {name} raises {error!r} for {after}")

            def step(key: str, event: Event, now: float, seq: int) -> Any:
                row, _, after = result = real_step(key, event, now, seq)
                if edge := steering.taken(row, after.state, after.seq != seq):
                    reached.add(edge)
                    self.walked.update([edge] if key == f"walk-{self.walks}" else ())
                return result

            engine.watch(machine, check)
            real_step, vars(engine.store(machine))["step"] = engine.store(machine).step, step
            return engine

        def _replay(self, batch: RecordBatch, engine: Engine) -> None:
            for record, mismatch in replay(engine, FULL_RECORDS.decode(batch.payload), "check"):
                assert mismatch is None, f"record {record.seq} does not replay: {mismatch}; is a guard impure?"

    def search_for(goal: Edge) -> None:
        @settings(max_examples=_EXAMPLES_FOR_AN_EDGE, deadline=None, suppress_health_check=[HealthCheck.too_slow])
        @given(st.data())
        def search(data: st.DataObject) -> None:
            (rules := CoreRules()).walk_to_an_edge(goal, data)
            rules.rules_hold()

        search()

    def run_test(case: Any) -> None:
        run_rules(case)
        for goal in steering.edges if events is None else ():
            if goal not in reached:
                search_for(goal)
        if unreached := [steering.describe(edge) for edge in steering.edges if edge not in reached]:
            warnings.warn(f"the test of machine {machine.name} never took: {'; '.join(unreached)}", stacklevel=1)

    CoreRules.__name__ = CoreRules.__qualname__ = f"CoreRules_{machine.name}"
    test_case: Any = CoreRules.TestCase
    run_rules, test_case.runTest = test_case.runTest, wraps(test_case.runTest)(run_test)
    cast(Any, CoreRules).TestCase = test_case
    return CoreRules
