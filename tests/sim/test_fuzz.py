"""The fuzzer catches every planted bug, and finds none in the real code."""

import json

import edges
import pytest
from helpers import ROOT, kvratchet
from mutations import BUGS, a_second_receiver_replaces_the_first
from sim_helpers import Side

from kvratchet.cli import main
from kvratchet.sim import InvariantError, World
from kvratchet.sim.fuzz.cases import case_of
from kvratchet.sim.fuzz.runner import run_case


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_within_200_seeds(name, monkeypatch):
    plant, kinds, likely = BUGS[name]
    plant(monkeypatch)
    seeds = sorted(range(200), key=lambda seed: seed != likely)
    assert any(v.kind in kinds for seed in seeds for v in run_case(case_of(seed)).violations)


def test_a_second_receiver_that_gets_bytes_is_caught(monkeypatch):
    a_second_receiver_replaces_the_first(monkeypatch)
    with pytest.raises(InvariantError, match="id_clash"), World() as world:
        p = Side(world, "p")
        sending = p.sends("a", [1], last=False)
        for name in ("first", "second"):
            Side(world, name).receives("a", [5, 6], p)
            world.run(1)
        sending.send([2])


def test_a_failure_prints_a_command_that_repeats_it_a_smaller_case_and_a_story(monkeypatch, capsys):
    BUGS["success_before_the_last_byte"][0](monkeypatch)
    seed = next(seed for seed in range(200) if case_of(seed).nodes and run_case(case_of(seed)).violations)
    assert main(["fuzz", "--seeds", f"{seed}:{seed + 6}"]) == 1
    first = capsys.readouterr().out
    assert main(first.splitlines()[0].split()[1:]) == 1
    report = capsys.readouterr().out.rsplit("\n", 2)[0]
    assert first.startswith(report) and "Writing from" in report
    assert report.count("Transfer(") + report.count("Arrival(") == 1


@pytest.mark.timeout(400)
def test_300_seeds_find_no_violation_and_say_what_they_did_not_reach():
    result = kvratchet("fuzz", "--seeds", "0:300", "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["seeds"], summary["violations"]) == (0, 300, 0), result.stderr
    assert "draining -Expired-> quarantined" not in summary["unreached"]["hold"]
    assert "parked -Join-> parked" not in summary["unreached"]["sender"] and summary["unreached"]["sender"]
    unreached = {f"{machine} {edge}" for machine, some in summary["unreached"].items() for edge in some}
    assert not unreached - set().union(*edges.listed().values()), "name a test for each in tests/edges.txt"


def test_the_seeds_and_tests_that_are_named_for_the_other_edges_exist():
    for taker, wanted in edges.listed().items():
        if taker.startswith("seed "):
            outcome = run_case(case_of(int(taker.removeprefix("seed "))))
            assert not outcome.violations and wanted <= {edges.text_of(*edge) for edge in outcome.edges}, taker
        else:
            file, _, name = taker.partition("[")[0].partition("::")
            assert f"def {name}(" in (ROOT / file).read_text(), taker
