"""Tests of the search for the cheapest deployment, and of `kvratchet plan`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from operator import le
from types import SimpleNamespace

import pytest
from helpers import ROOT, kvratchet

from kvratchet.cli.main import main
from kvratchet.sim.planning import read_scenario, read_trace, simulate
from kvratchet.sim.planning.descriptions import plan_conclusions
from kvratchet.sim.planning.direct_cluster import DirectCluster
from kvratchet.sim.planning.paths import replay
from kvratchet.sim.search import Choices, plan
from kvratchet.sim.search.candidates import Candidate, Shape, Space
from kvratchet.sim.search.flags import engine_flags
from kvratchet.sim.search.pruning import Outcomes
from kvratchet.sim.search.trials import Trial
from kvratchet.sim.traces.trace import Arrival, Trace

MODEL = ROOT / "examples/models/qwen3-32b.json"
CHOICES = Choices(MODEL, {"H200": 2, "B200": 3}, 5)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    chance, path = random.Random(0), tmp_path_factory.mktemp("plan") / "traffic.csv"
    rows = (f"{(n + chance.random()) / 5},{chance.randint(200, 5000)},{chance.randint(20, 200)}\n" for n in range(120))
    path.write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def trace(traffic):
    return read_trace(traffic)


RUNS = {}
"""The results of `once`. A run does not depend on the targets, so searches for other targets can share it."""


def once(function, scenario, trace, *arguments, **options):
    pools = [(role, pool.workers, pool.gpu, pool.gpus, pool.max_batch_tokens) for role, pool in scenario.groups()]
    if (key := (function, trace, *options.items(), *pools)) not in RUNS:
        RUNS[key] = function(scenario, trace, *arguments, **options)
    return RUNS[key]


def record(*arguments):
    """Simulate to the end. Return the run, and all that a trial could have seen each time it might have stopped."""
    cluster, moments = DirectCluster(*arguments), []
    clients = cluster.clients
    clients.on_progress = lambda: moments.append(
        (cluster.now(), clients.started_at, clients.served.copy(), dict(clients.gaps))
    )
    return cluster.run(), moments


class RecordedCluster:
    """Stands in for a `DirectCluster`, and plays its recording to the trial."""

    def __init__(self, *arguments):
        self._run, self._moments = once(record, *arguments)
        self.clients = SimpleNamespace(on_progress=lambda: None)

    def now(self):
        return self._now

    def run(self):
        for moment in self._moments:
            self._now, self.clients.started_at, self.clients.served, self.clients.gaps = moment
            self.clients.on_progress()
        return self._run


@pytest.fixture
def search(monkeypatch):
    """Return `plan` without its executor. Each deployment is simulated only once in this module."""
    monkeypatch.setattr("kvratchet.sim.search.trials.DirectCluster", RecordedCluster)
    monkeypatch.setattr("kvratchet.sim.planning.simulating.replay", partial(once, replay))
    with ThreadPoolExecutor(1) as executor:
        yield partial(plan, executor=executor)


def run_to_the_end(space, candidate, trace, targets):
    return Trial(space.scenario(candidate), targets, stops_early=False).run(trace, 0)


def every_deployment(trace, choices=CHOICES):
    space = Space(choices, trace)
    of = {role: [shape for shape in space.groups if shape.role == role] for role in ("union", "prefill", "decode")}
    kinds = [*zip(of["union"]), *(pair for pair in product(of["prefill"], of["decode"]) if pair[0].gpu == pair[1].gpu)]
    sized = (Candidate(shapes, counts) for shapes in kinds for counts in product(range(1, 6), repeat=len(shapes)))
    return space, [candidate for candidate in sized if candidate.gpus <= choices.max_gpus]


@pytest.mark.slow
@pytest.mark.parametrize(("has_sessions", "gap", "name"), [(False, "tpot_ms", "p99"), (True, "itl_ms", "p50")])
def test_no_deployment_is_ruled_out_because_a_faster_pool_would_crowd_the_other(search, has_sessions, gap, name):
    """A slow prefill pool spreads out a burst, and a slow decode pool spreads out the turns of sessions."""
    choices, sessions = Choices(MODEL, {"H200": None}, 4), (1 + n % 20 if has_sessions else 0 for n in range(80))
    trace = Trace.of(
        [Arrival(0, 2000 + 30 * n, 200, turn=id, after=id, think_s=0) for n, id in enumerate(sessions)], 16
    )
    space, everything = every_deployment(trace, choices)
    figures = {each: run_to_the_end(space, each, trace, {}).summary for each in everything}
    for summary in (summary for each, summary in figures.items() if each.kind == "disaggregated"):
        limits = {latency: 1.05 * summary[latency][name] for latency in ("ttft_ms", gap)}
        meeting = (each for each in everything if all(figures[each][n][name] <= ms for n, ms in limits.items()))
        best = search(trace, choices, {n: {name: ms} for n, ms in limits.items()})["best"]
        assert best["gpus"] == min(each.gpus for each in meeting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "kind"),
    [
        ({"ttft_ms": {"p99": 3000}, "tpot_ms": {"p99": 100}}, "aggregated"),
        ({"ttft_ms": {"p90": 350}, "tpot_ms": {"mean": 18}}, "aggregated"),
        ({"ttft_ms": {"p99": 1500}, "itl_ms": {"p99": 19}}, "disaggregated"),
        ({"e2e_ms": {"p50": 300}}, None),
    ],
)
def test_the_search_finds_what_trying_everything_finds(search, trace, targets, kind):
    space, everything = every_deployment(trace)
    costs = [space.cost(each) for each in everything if not run_to_the_end(space, each, trace, targets).missed]
    result = search(trace, CHOICES, targets)
    best = result["best"] or {"cost": None, "kind": None}
    assert (best["cost"], best["kind"]) == (min(costs, default=None), kind)
    assert result["runs"] < len(everything) and bool(result["closest"]) == (kind is None)


def test_the_frontier_leaves_out_a_deployment_only_if_another_is_as_cheap_and_as_fast(search, trace):
    targets = {"ttft_ms": {"p99": 1500}, "itl_ms": {"p99": 19}}
    result, (space, everything) = search(trace, CHOICES, targets), every_deployment(trace)

    def figures(cost, summary):
        return cost, *(summary[latency]["p99"] for latency in ("ttft_ms", "tpot_ms", "e2e_ms", "itl_ms"))

    listed = [figures(entry["cost"], entry) for entry in result["frontier"] if entry["kind"] == "disaggregated"]
    assert result["frontier"][0] == result["best"]
    assert all(sum(all(map(le, other, each)) for other in listed) == 1 for each in listed)
    # The answer has one worker in each pool. One more in either pool buys a different latency.
    [best] = [each for each in everything if space.toml(each) == result["best"]["scenario"]]
    for larger in (best._replace(counts=(2, 1)), best._replace(counts=(1, 2))):
        point = figures(space.cost(larger), run_to_the_end(space, larger, trace, targets).summary)
        assert any(all(map(le, each, point)) for each in listed)


def test_a_worker_that_splits_its_experts_can_be_doubled():
    assert Shape("decode", "B200", 2, 2, 2, 1024, 512).doubled() == Shape("decode", "B200", 4, 4, 4, 2048, 1024)
    assert Shape("decode", "B200", 2, 1, 2, 1024, 512).doubled() == Shape("decode", "B200", 4, 1, 4, 1024, 512)


@pytest.mark.parametrize(
    ("gap_s", "ttft_ms", "sentence"),
    [
        (0.3, 250, "It still meets the targets with"),
        (0.3, 9000, "more traffic, the most that was tried."),
        (0, 9000, "The trace is too short to try more traffic."),
    ],
)
def test_a_plan_says_how_much_more_traffic_its_answer_takes(search, tmp_path, gap_s, ttft_ms, sentence):
    trace, targets = Trace.of([Arrival(n * gap_s, 1500, 2) for n in range(25)], 16), {"ttft_ms": {"p90": ttft_ms}}
    result = search(trace, Choices(MODEL, {"H200": None}, 1), targets)
    printed = " ".join(plan_conclusions(result))
    assert sentence in printed and f"{result['best']['ttft_ms']['p90'] / ttft_ms:.0%} of the limit" in printed
    (tmp_path / "best.toml").write_text(result["best"]["scenario"])
    check = partial(simulate, trace, read_scenario(tmp_path / "best.toml"), targets=targets)
    meets_at, misses_at = result["headroom"].values()
    assert not check(rate=meets_at)["misses"] and (misses_at is not None) == (ttft_ms == 250)
    assert misses_at is None or check(rate=misses_at)["misses"]


@pytest.mark.parametrize(("missed", "is_tried"), [("tpot_ms", True), ("ttft_ms", False)])
def test_fewer_prefill_workers_are_still_tried_after_a_miss_between_tokens(traffic, missed, is_tried):
    space = Space(Choices(MODEL, {"H200": None}, 3), read_trace(traffic))
    pair = tuple(shape for shape in space.groups if shape.gpus == 1 and shape.role != "union")
    outcomes = Outcomes(space, has_sessions=False)
    outcomes.record(Candidate(pair, (2, 1)), [missed])
    assert (next(outcomes.cheapest([pair], 2), None) == [Candidate(pair, (1, 1))]) == is_tried


def test_each_deployment_of_a_plan_is_a_scenario_that_gives_its_figures(traffic, tmp_path):
    options = ["--model", MODEL, "--gpu", "h200", "--max-gpus", "6", "--ttft-ms", "p99=1500", "--tpot-ms", "p99=40"]
    printed = kvratchet(
        "plan", traffic, *options, "--json", "--report", "plan.html", "--out", "best.toml", cwd=tmp_path
    )
    result, page = json.loads(printed.stdout), (tmp_path / "plan.html").read_text()
    assert (
        result["best"]["path"] == "full"
        and (tmp_path / "best.toml").read_text().split("\n", 1)[1] == result["best"]["scenario"]
    )
    assert {entry["kind"] for entry in result["frontier"]} == {"aggregated", "disaggregated"}
    assert "Model: qwen3-32b" in page and "H200" in page and "data:image/svg" in page
    for entry in result["frontier"]:
        (tmp_path / "entry.toml").write_text(entry["scenario"])
        summary = simulate(read_trace(traffic), read_scenario(tmp_path / "entry.toml"))
        assert [summary[name] for name in ("ttft_ms", "itl_ms")] == [entry[name] for name in ("ttft_ms", "itl_ms")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu H200", "a plan needs a target"),
        ("--gpu H900 --ttft-ms p99=9", "no GPU is called 'H900'"),
        ("--gpu H200=2,B200 --ttft-ms p99=9", "a price for every kind of GPU, or for none"),
        ("--gpu H200=nan --ttft-ms p99=9", "--gpu takes a price"),
        ("--gpu L40S --max-gpus 1 --ttft-ms p99=9", "with 1 L40S, the weights take 66 GB"),
    ],
)
def test_bad_options_are_named(traffic, capsys, options, message):
    assert main(["plan", str(traffic), "--model", str(MODEL), *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_vllm_takes_batch_limits_for_each_attention_group_and_sglang_for_all():
    shape = Shape("decode", "B200", 8, 8, 8, 65_536, 2048)
    assert engine_flags(shape, "vllm", "bf16").startswith(
        "--tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel"
        " --max-num-batched-tokens 8192 --max-num-seqs 256 --kv-transfer-config '{"
    )
    assert engine_flags(shape, "sglang", "fp8") == (
        "--tp-size 8 --dp-size 8 --enable-dp-attention --ep-size 8 --chunked-prefill-size 65536"
        " --max-running-requests 2048 --disaggregation-mode decode --kv-cache-dtype fp8_e4m3"
    )


def test_a_plan_says_what_its_traffic_prices_errors_and_settings_mean(tmp_path, capsys):
    config, page = tmp_path / "config.json", tmp_path / "plan.html"
    config.write_text(json.dumps(json.loads(MODEL.read_text()) | {"max_position_embeddings": 512}))
    options = "--gpu H200=3.5 --max-gpus 1 --ttft-ms p99=9000 --window :3 --jobs 1"
    assert main(["plan", "--model", str(config), "--report", str(page), *options.split()]) == 0
    out, err = capsys.readouterr()
    assert "generated chat traffic" in out and ", in the currency of your prices." in out
    assert "errors of mean latencies" in err and "the plan counts them as served in full" in err
    assert f"Model: {tmp_path.name}/config.json" in page.read_text() and "Each union worker: 1 H200" in page.read_text()
