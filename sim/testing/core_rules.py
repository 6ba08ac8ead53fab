"""A stateful test of the rules that hold for every machine."""

import random
import warnings
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, cast

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from ...events.event import Event
from ...fsm.machine import Machine
from ...fsm.table import Crashed, Entity, Expired, Fail, Restarted, WorkFailed
from ...runtime.services import BUILT_IN
from . import event_strategies
from .checked_engine import BrokenRuleError, CheckedEngine, Restart, Step, Submit, Wait, WaitForDeadline, shortened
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
    events' fields. At its end, `TestCase` warns of the edges that it could not reach. A failure states the broken
    rule, and then lists the steps that break it, without those that make no difference.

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
    any_event = event_strategies.events(machine) if events is None else events
    steering, reached = Steering(machine), set[Edge]()
    new_engine = partial(CheckedEngine, machine, machines, steering, list(invariants), allow_exceptions)
    failures: list[BrokenRuleError] = []

    # Old versions of Hypothesis parse the source of a lambda at every step, which takes most of the time.
    def draws_own_events(_: Any) -> bool:
        return events is None

    def may_restart(self: Any) -> bool:
        return self.engine.restarts < 2 and bool(self.engine.log)

    class CoreRules(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.engine = new_engine()
            self.walks = 0

        def take(self, step: Step) -> set[Edge]:
            """Take a step, and return the edges that the latest walk's entity has taken in it."""
            try:
                taken = self.engine.take(step)
            except BrokenRuleError as failure:
                failures[:] = [failure]
                raise
            reached.update(edge for _, edge in taken)
            return {edge for key, edge in taken if key == f"walk-{self.walks}"}

        @rule(key=_KEYS, event=any_event)
        def submit(self, key: str, event: Event) -> None:
            self.take(Submit(key, event))

        @precondition(draws_own_events)
        @rule(key=_KEYS, data=st.data())
        def submit_what_the_state_expects(self, key: str, data: st.DataObject) -> None:
            """Submit events that the current state has edges for. Otherwise few runs would pass the first states."""
            for _ in range(3):
                table = machine.table[self.engine.state_and_data(key)[0]]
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
                state, held = self.engine.state_and_data(key)
                if not (towards := steering.first_towards(goal, state)):
                    return
                detours = [edge for edge in steering.available(state) if steering.keeps_in_reach(goal, state, edge)]
                edge = rng.choice(detours if is_blocked and detours else towards)
                if (kind := machine.edges[edge.row].event) is Expired:
                    walked = self.take(WaitForDeadline(key))
                else:
                    event = data.draw(event_strategies.events_of_type(kind))
                    walked = self.take(Submit(key, steering.fitted(event, edge, state, held, rng)))
                if goal in walked:
                    return
                is_blocked = walked.isdisjoint(towards) and (not is_blocked or rng.random() < 0.5)

        @rule(seconds=st.sampled_from([0.5, 5.0, 500.0, 100_000.0]))
        def wait(self, seconds: float) -> None:
            self.take(Wait(seconds))

        @precondition(may_restart)
        @rule()
        def restart(self) -> None:
            self.take(Restart())

    def search(chosen: settings) -> None:
        """Run the random steps, and then walk to each edge that they have missed."""
        # `shortened` takes a moment where Hypothesis's shrinking takes minutes.
        phases = [phase for phase in chosen.phases if phase not in (Phase.shrink, Phase.explain)]
        chosen = settings(chosen, phases=phases, report_multiple_bugs=False)
        run_state_machine_as_test(CoreRules, settings=chosen)
        for goal in steering.edges if events is None else ():
            if goal not in reached:
                search_for(goal, chosen)

    def search_for(goal: Edge, chosen: settings) -> None:
        @settings(
            chosen, max_examples=_EXAMPLES_FOR_AN_EDGE, deadline=None, suppress_health_check=[HealthCheck.too_slow]
        )
        @given(st.data())
        def walk(data: st.DataObject) -> None:
            CoreRules().walk_to_an_edge(goal, data)

        walk()

    def run_test(case: Any) -> None:
        __tracebackhide__ = True  # pytest would print this function above the report.
        failures.clear()
        try:
            search(case.settings)
        except (BrokenRuleError, Flaky):  # An impure machine need not fail in the same way twice.
            if not failures:
                raise
        if failures:
            _fail(str(shortened(failures[0], new_engine)))
        if unreached := [steering.describe(edge) for edge in steering.edges if edge not in reached]:
            warnings.warn(f"the test of machine {machine.name} never took: {'; '.join(unreached)}", stacklevel=1)

    CoreRules.__name__ = CoreRules.__qualname__ = f"CoreRules_{machine.name}"
    test_case: Any = CoreRules.TestCase
    test_case.runTest = wraps(test_case.runTest)(run_test)
    cast(Any, CoreRules).TestCase = test_case
    return CoreRules


def _fail(report: str) -> None:
    raise AssertionError(report)
