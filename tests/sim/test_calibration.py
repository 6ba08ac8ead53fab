"""Tests of fitting a scenario's timings to a measured run."""

import json
import runpy
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, kvratchet

from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import read_scenario, read_trace, simulate
from kvratchet.sim.planning.calibration import calibrate
from kvratchet.sim.planning.cluster import Cluster
from kvratchet.sim.planning.scenario import Scenario, WorkerPool
from kvratchet.sim.traces.trace import Arrival, Trace

ACCURACY = runpy.run_path(ROOT / "benchmarks/accuracy.py")
TRUE_TIMING = Timing(step_ms=21, prefill_token_ms=0.11, sequence_ms=0.4, context_token_ms=0.0002)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("run", ACCURACY["RUNS"])
def test_the_first_half_of_a_measured_run_predicts_the_second(data, tmp_path, run):
    errors = ACCURACY["measure"](run, data, tmp_path)["calibrated"]
    assert abs(errors["ttft_ms"]) < 0.05 and abs(errors["tpot_ms"]) < 0.03 and abs(errors["e2e_ms"]) < 0.03


def measured_run(workers):
    """Return a trace whose token times were simulated with `TRUE_TIMING` on that many workers."""
    rng = np.random.default_rng(0)
    columns = rng.exponential(0.4, 40).cumsum(), rng.integers(50, 3000, 40), rng.integers(20, 300, 40)
    trace = Trace.of(map(Arrival, *columns), 16)
    served = Cluster(Scenario(union=WorkerPool(workers=workers, timing=TRUE_TIMING)), trace).run().served
    return replace(trace, ttft_s=served.ttft_s, e2e_s=served.e2e_s)


def test_known_timings_are_found_again_on_two_replicas():
    with ProcessPoolExecutor(2) as executor:
        found = calibrate(measured_run(2), Scenario(union=WorkerPool(workers=2)), executor)
    # The step's time is less exact, because it absorbs the undetermined terms.
    assert found["timing"]["step_ms"] == pytest.approx(TRUE_TIMING.step_ms, rel=0.1)
    assert found["timing"]["prefill_token_ms"] == pytest.approx(TRUE_TIMING.prefill_token_ms, rel=0.05)
    assert abs(found["e2e_ms"]["error"]) < 0.01
    [warning] = found["warnings"]  # The run's batches are all small.
    assert "does not pin down" in warning and "context_token_ms" in warning and "prefill_token_ms" not in warning


def test_prefill_and_decode_each_get_their_own_timing():
    prefill, decode = Timing(step_ms=30, prefill_token_ms=0.12), Timing(step_ms=4, sequence_ms=0.3)
    trace = measured_run(1)
    pools = {"prefill": WorkerPool(workers=1, timing=prefill), "decode": WorkerPool(workers=1, timing=decode)}
    served = Cluster(Scenario(**pools), trace).run().served
    run, unknown = replace(trace, ttft_s=served.ttft_s, e2e_s=served.e2e_s), WorkerPool(workers=1)
    with ProcessPoolExecutor(2) as executor:
        found = calibrate(run, Scenario(prefill=unknown, decode=unknown), executor)["timings"]
    assert found["prefill"]["prefill_token_ms"] == pytest.approx(0.12, rel=0.05)
    assert found["prefill"]["step_ms"] == pytest.approx(30, rel=0.2)
    assert found["decode"]["step_ms"] == pytest.approx(4, rel=0.1)


def test_a_result_of_vllm_bench_gives_a_scenario_that_keeps_its_comments(tmp_path):
    run = measured_run(1)
    lists = {"start_times": run.time_s + 9, "input_lens": run.prompt_tokens, "output_lens": run.output_tokens}
    lists |= {"ttfts": run.ttft_s, "itls": (run.e2e_s - run.ttft_s)[:, None], "errors": np.full(len(run), "")}
    (tmp_path / "run.json").write_text(json.dumps({name: column.tolist() for name, column in lists.items()}))
    (tmp_path / "in.toml").write_text(
        "[union]\nworkers = 1\n[union.timing]\nstep_ms = 5  # a guess\nimage_token_ms = 0.5\n"
    )
    result = kvratchet("calibrate", "run.json", "--config", "in.toml", "--out", "out.toml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "# a guess\nimage_token_ms = 0.5\n" in (tmp_path / "out.toml").read_text()
    summary = simulate(read_trace(tmp_path / "run.json"), read_scenario(tmp_path / "out.toml"))
    assert summary["e2e_ms"]["mean"] == pytest.approx(1000 * run.e2e_s.mean(), rel=0.01) and not summary["warnings"]


def test_an_export_of_aiperf_gives_the_timings_of_its_server():
    """aiperf 0.13 wrote the file. Its server took 100 ms for a prompt and 20 ms a token, and refused one request."""
    run = read_trace(ROOT / "tests/sim/aiperf_export.jsonl")
    assert (run.format, len(run), run.prompt_tokens.sum(), run.output_tokens.sum()) == ("aiperf", 9, 1890, 80)
    with ProcessPoolExecutor(1) as executor:
        found = calibrate(run, Scenario(union=WorkerPool(workers=2)), executor)
    assert found["measured_requests"] == 7 and found["ttft_ms"]["measured"] == pytest.approx(105, abs=5)
    assert found["tpot_ms"]["simulated"] == pytest.approx(20, rel=0.1)


def test_a_run_that_the_scenario_cannot_hold_or_that_has_no_token_times_is_refused():
    run = measured_run(1)
    with ProcessPoolExecutor(1) as executor:
        with pytest.raises(ValueError, match="it was measured, but in the scenario it needs"):
            calibrate(run, Scenario(union=WorkerPool(blocks=2)), executor)
        with pytest.raises(ValueError, match="0 requests have token times"):
            calibrate(replace(run, e2e_s=run.e2e_s * np.nan), Scenario(union=WorkerPool()), executor)


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (WorkerPool(workers=1, max_sequences=4), "20 requests were being answered at once, .* take 4"),
        (WorkerPool(workers=1, blocks=4), "prompts of 10,000 tokens .* hold 2,048"),
    ],
)
def test_a_scenario_that_could_not_have_served_the_run_is_refused(pool, message):
    run = Trace.of([Arrival(at / 100, 500, 50, ttft_s=0.1, e2e_s=2) for at in range(20)], 16)
    with ProcessPoolExecutor(1) as executor, pytest.raises(ValueError, match=message):
        calibrate(run, Scenario(union=pool), executor)
