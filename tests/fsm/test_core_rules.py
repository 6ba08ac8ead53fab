"""The framework's rules, checked on every machine in the library and its examples."""

import itertools
import runpy

import pytest
from helpers import ROOT
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from lamp import LAMP, Installed, Lamp

from kvratchet.fsm import FAILED, NEW, STAY, Expired, Machine, State, edge
from kvratchet.runtime.services import BUILT_IN
from kvratchet.sim.testing import core_rules_test

EXAMPLE = runpy.run_path(str(ROOT / "examples/job_runner.py"))
USERS = [LAMP, EXAMPLE["JOB"], EXAMPLE["RUN"]]
QUICK = settings(max_examples=25, stateful_step_count=20)


@pytest.mark.parametrize(
    "machine", [*USERS, *(pytest.param(each, marks=pytest.mark.slow) for each in BUILT_IN)], ids=lambda m: m.name
)
def test_under_any_events_rank_never_falls_failed_never_lifts_and_replay_equals_the_live_state(machine):
    # Made-up events include nonsense, such as an attempt with no reservations, that may fail its entity.
    run_state_machine_as_test(core_rules_test(machine, allow_exceptions=True), settings=QUICK)


@pytest.mark.parametrize("machine", [*USERS, *BUILT_IN], ids=lambda m: m.name)
def test_every_pair_has_a_verdict_and_no_edge_leads_down(machine):
    for state, event in itertools.product([NEW, *machine.states], machine.events):
        rows = machine.table[state][event]
        assert rows[-1].when is None
        for row in rows:
            assert (row.verdict == "applied") == bool(row.targets) != bool(row.reason)
            for target in set(row.targets) - {STAY}:
                assert machine.ranks[state] <= machine.ranks[target]
                assert state != FAILED or target == FAILED


@pytest.mark.parametrize("machine", [each for each in BUILT_IN if each.has_exact_deadlines], ids=lambda m: m.name)
def test_a_machine_with_exact_deadlines_expires_only_into_final_states(machine):
    targets = {target for state in machine.states for row in machine.table[state][Expired] for target in row.targets}
    assert targets and targets <= {name for name, state in machine.states.items() if state.final}


def test_the_kit_catches_a_function_that_raises():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_state_machine_as_test(core_rules_test(LAMP), settings=settings(max_examples=300, phases=[Phase.generate]))


def test_the_kit_catches_an_impure_apply():
    calls = itertools.count()
    rows = [edge(NEW, Installed, "on", apply=lambda *_: Lamp(next(calls)))]
    machine = Machine("impure", data=Lamp, states=[State("on", rank=0, deadline=1)], edges=rows)
    with pytest.raises(AssertionError, match="is an apply impure"):
        run_state_machine_as_test(core_rules_test(machine), settings=QUICK)


@pytest.mark.parametrize("machine", BUILT_IN, ids=lambda machine: machine.name)
def test_built_in_events_and_data_omit_their_defaults_to_stay_small(machine):
    for kind in (*machine.events, type(machine.initial_data)):
        assert kind.__struct_config__.omit_defaults or not kind.__struct_defaults__, kind
