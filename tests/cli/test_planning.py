"""The capacity planning commands.

A request comes every 50 ms and takes a worker 120 ms, so three workers keep up and two do not.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html.parser import HTMLParser

import pytest
from helpers import kvratchet

from kvratchet.cli.main import main
from kvratchet.runtime import kv_affinity
from kvratchet.sim.planning import read_scenario, read_trace, sweep

NAME = "<script>alert(1)<img src=x>.csv"
RUN = (NAME, "--config", "cluster.toml")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in this process and returns its output, or its stderr if it should fail."""
    rows = "".join(f"{at / 20},100,1\n" for at in range(40))
    (tmp_path / NAME).write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n" + rows)
    (tmp_path / "cluster.toml").write_text("[union]\nworkers = 3\nmax_sequences = 1\ntiming = { step_ms = 120 }\n")
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return command


def smallest(result):
    """Return the size of the smallest cluster that meets the targets at each rate, or None where there is none."""
    return [each["cluster"] and each["cluster"]["workers"]["union"] for each in result["smallest"]]


def test_a_sweep_names_the_smallest_cluster_for_each_rate_or_says_that_there_is_none(command):
    targets = ("--ttft-ms", "p99=130", "--union", "1-5")
    assert smallest(command("sweep", *RUN, *targets, "--rate", "0.5,1,2,3", "--json")) == [2, 3, 5, None]
    printed = kvratchet("sweep", *RUN, *targets, "--rate", "1,3", "--policy", "round-robin").stdout
    assert "meets the targets is 3 union, under round-robin" in printed and "rate, no cluster meets" in printed


def test_with_one_worker_down_a_cluster_needs_one_more(command):
    result = command("sweep", *RUN, "--ttft-ms", "p99=130", "--union", "3,4", "--one-down", "--json")
    assert smallest(result) == [4] and result["clusters"][0]["misses"][0]["down"] == "union"


def test_a_sweep_says_when_its_trace_is_too_short_to_trust(command):
    def warnings(*more):
        return " ".join(command("sweep", *RUN, "--union", "3", *more, "--json")["warnings"])

    assert warnings("--ttft-ms", "p90=130") == ""
    assert "were not checked" in warnings("--tpot-ms", "p90=1")
    assert "too few for a p99" in warnings("--ttft-ms", "p99=130")
    assert "a growing queue may not show" in warnings("--ttft-ms", "p50=130", "--window", ":1")
    for rates in ("0.5,2", "2,0.5"):
        assert warnings("--ttft-ms", "p50=900", "--rate", rates).startswith("at rate 2 the trace is shorter")


def test_a_sweep_shows_each_statistic_that_has_a_target(command, tmp_path):
    printed = command("sweep", *RUN, "--union", "3", "--ttft-ms", "p50=5000,p90=150", "--report", "page.html")
    assert re.findall(r"\w+ p\d+", printed.splitlines()[0]) == ["ttft p50", "ttft p90", "tpot p99", "e2e p99"]
    assert re.findall(r"<br>(p\d+)", (tmp_path / "page.html").read_text()) == ["p50", "p90", "p99", "p99"]


def test_settings_that_can_have_no_effect_are_reported(command, tmp_path):
    (tmp_path / "cluster.toml").write_text("[union]\ntiming = { prefill_token_ms = 1 }")
    no_hashes, no_time = command("sim", *RUN, "--policy", "kv-affinity", "--json")["warnings"]
    assert "no prefix data" in no_hashes and "decodes in no time" in no_time


def test_the_weights_of_kv_affinity_can_be_swept(command):
    policies = [kv_affinity(cache_credit=credit) for credit in (1, 8)]
    result = sweep(read_trace(NAME), read_scenario("cluster.toml"), workers={"union": [3]}, policies=policies)
    assert [row["policy"][:14] for row in result["clusters"]] == ["kv-affinity(1,", "kv-affinity(8,"]


def nth(workers, demand, *, n):
    return workers[n]


def test_a_policy_without_a_name_is_called_the_same_in_every_run(command):
    options = {"workers": {"union": [3]}, "policies": [partial(nth, n=0)], "executor": ThreadPoolExecutor(1)}
    [row] = sweep(read_trace(NAME), read_scenario("cluster.toml"), **options)["clusters"]
    assert row["policy"] == "functools.partial(<function nth>, n=0)"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"trace": NAME}, "what read_trace"),
        ({"policies": "kv-affinity"}, "policies takes a list"),
        ({"workers": {"union": 1}}, "union takes a list"),
        ({"workers": {"decode": [1]}}, "add that table"),
        ({"targets": {"ttft_ms": 500}}, "names its statistic"),
    ],
)
def test_a_mistake_in_a_call_says_what_to_pass(command, options, expected):
    with pytest.raises((TypeError, ValueError), match=expected):
        sweep(**{"trace": read_trace(NAME), "scenario": read_scenario("cluster.toml")} | options)


def test_any_executor_gives_the_same_result(command):
    with ThreadPoolExecutor(3) as executor:
        result = sweep(read_trace(NAME), read_scenario("cluster.toml"), executor=executor)
    assert len(result["clusters"]) == 6 and result == command("sweep", *RUN, "--json")
    assert result == command("sweep", *RUN, "--json", "--executor", "concurrent.futures:ThreadPoolExecutor")


def test_a_failed_request_misses_every_target(command, tmp_path):
    with open(tmp_path / NAME, "a") as trace:
        trace.write("3,9000000,1\n")
    result = command("sim", *RUN, "--ttft-ms", "p50=130,p99=130", "--json")
    [miss] = result["misses"]
    assert (miss["statistic"], miss["value"], miss["limit"]) == ("p99", None, 130)
    assert re.fullmatch(r"ttft_ms p99 misses its target of \d+, because 1 request failed", miss["message"])
    assert result["warnings"][0].startswith("1 request failed with refused; on line 42, it needs")
    assert command("sweep", *RUN, "--union", "3", "--json")["warnings"] == result["warnings"]


def test_no_cluster_escapes_a_fault_and_one_that_comes_too_late_is_reported(command, tmp_path):
    with open(tmp_path / "cluster.toml", "a") as scenario:
        scenario.writelines(
            f'[[faults]]\nkind = "pause"\nnodes = ["union-2"]\nat_s = {at}\nfor_s = 2\n' for at in (1, 600)
        )
    result = command("sweep", *RUN, "--rate", "0.2", "--ttft-ms", "p99=1000", "--union", "1-3", "--json")
    assert smallest(result) == [None] and "the faults from 600 s on touch none" in result["warnings"][0]


def test_with_one_down_each_role_needs_a_spare(command, tmp_path):
    (tmp_path / "cluster.toml").write_text("[prefill]\n[decode]\n")
    result = command(
        "sweep", *RUN, "--ttft-ms", "p99=900", "--prefill", "1,2", "--decode", "1,2", "--one-down", "--json"
    )
    assert result["smallest"][0]["cluster"]["workers"] == {"prefill": 2, "decode": 2}


def test_a_policy_of_ones_own_reaches_the_other_processes(command, tmp_path):
    (tmp_path / "own_policy.py").write_text("always = lambda workers, demand: min(workers, key=lambda w: w.name)")
    [row] = command("sweep", *RUN, "--union", "3", "--policy", "own_policy:always", "--json")["clusters"]
    assert row["policy"] == "own_policy:always" and row["ttft_ms"]["p99"] > 2000


def test_a_trace_is_described_within_a_window(command):
    assert command("trace", NAME, "--window", "1:", "--rate", "2", "--json")["duration_s"] == 0.475
    assert command("trace", NAME).startswith("vidur: 40 requests in 1.950 s")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sim", ["crash union-0 at 1", "Where the time went", "Request 39, on line 41"]), ("sweep", ["no cluster meets"])],
)
def test_a_report_stands_alone_and_a_traces_text_stays_text(command, tmp_path, name, expected):
    with open(tmp_path / "cluster.toml", "a") as scenario:
        scenario.write('[[faults]]\nkind = "crash"\nnodes = ["union-0"]\nat_s = 1\nfor_s = 0.2\n')
    arguments = (name, *RUN, "--ttft-ms", "p99=100", "--json")
    assert command(*arguments, "--report", "page.html") == command(*arguments)
    page = Page(tmp_path / "page.html")
    assert page.sources and all(source.startswith("data:") for source in page.sources) and "script" not in page.tags
    assert [
        text for text in (NAME, "A request counts as good if it completed within", *expected) if text not in page.text
    ] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sim", *RUN, "--ttft-ms", "500"), "takes p99=500"),
        (("sim", *RUN, "--rate", "0"), "above 0"),
        (("sweep", *RUN, "--rate", "1,2", "--concurrency", "2"), "takes no rate"),
        (("sweep", *RUN, "--executor", "os:getenv"), "TypeError"),
        (("sim", *RUN, "--window", "5"), "FROM:TO"),
        (("sim", *RUN, "--report", NAME), "must be different files"),
        (("sim", *RUN, "--report", "missing/page.html"), "its folder is missing"),
        (("sweep", *RUN, "--union", "4-1"), "as in 1-4"),
        (("sweep", *RUN, "--prefill", "2"), "no [prefill] to sweep: give counts for its workers with --union"),
        (("sim", "--map", "time=a:s,input=b,output=c"), "no trace was given"),
        (("sweep", "--map", "time=a:s,input=b,output=c"), "no trace was given"),
        (("sweep", *RUN, "--executor", "builtins:dict"), "not a concurrent.futures.Executor"),
        (("calibrate", *RUN, "--out", "out.toml"), "0 requests have token times"),
        (("trace", "missing.csv"), "missing.csv: No such file"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, arguments, message):
    [line] = command(*arguments, status=2).splitlines()
    assert message in line


def test_without_the_extra_a_report_says_what_to_install(command, monkeypatch):
    for module in [name for name in sys.modules if name.startswith("kvratchet.sim.report")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "--report needs jinja2" in command("sim", *RUN, "--report", "page.html", status=2)


def test_a_trace_whose_rate_rounds_to_zero_is_described(command):
    assert command("trace", NAME, "--rate", "1e-9").startswith("vidur: 40 requests")


def test_a_sweep_compares_union_workers_with_split_ones_and_bills_none_that_is_idle(command, tmp_path):
    pool = "max_sequences = 1\ntiming = { step_ms = 120 }\n"
    (tmp_path / "cluster.toml").write_text(f"[union]\n{pool}[prefill]\n{pool}[decode]\n{pool}")
    result = command("sweep", *RUN, "--union", "0,3", "--prefill", "0-1", "--decode", "2", "--json")
    assert sorted((row["cost"], *row["workers"].items()) for row in result["clusters"]) == [
        (3, ("prefill", 1), ("decode", 2)),
        (3, ("union", 3)),
    ]
    assert "none of those clusters" in command("sweep", *RUN, "--union", "0", "--prefill", "0", status=2)


def test_a_prompt_delays_one_token_on_a_union_worker_and_none_on_a_decode_worker(command, tmp_path):
    """A prompt of 500 ms arrives during an answer of 51 tokens, whose steps take 10 ms."""
    (tmp_path / NAME).write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n0,1,51\n0.1,1000,1\n")
    pool, run = "workers = 1\ngpus = 2\ncost = 3.6\ntiming = { step_ms = 10, prefill_token_ms = 0.5 }\n", ("sim", *RUN)
    (tmp_path / "cluster.toml").write_text(f"[union]\n{pool}")
    union = command(*run, "--itl-ms", "p99=100,p90=11", "--json")
    assert union["itl_ms"] == {"mean": 20, "p50": 10, "p90": 10, "p99": 510}
    assert [(miss["statistic"], miss["value"]) for miss in union["misses"]] == [("p99", 510)]
    assert union["output_tokens_per_gpu_s"] == pytest.approx(52 / union["duration_s"] / 2, rel=1e-3)
    assert union["cost_per_million_tokens"] == pytest.approx(1e6 * 0.001 * union["duration_s"] / 52)
    (tmp_path / "cluster.toml").write_text(f"[prefill]\n{pool}[decode]\n{pool}")
    assert command(*run, "--json")["itl_ms"]["p99"] == 10


def test_a_cluster_without_a_role_does_not_escape_that_roles_fault(command, tmp_path):
    pool, fault = (
        "workers = 1\ntiming = { step_ms = 1 }\n",
        'kind = "pause"\nnodes = ["decode-0"]\nfor_s = 1\nat_s = 0.5',
    )
    (tmp_path / "cluster.toml").write_text(f"[union]\n{pool}[prefill]\n{pool}[decode]\n{pool}[[faults]]\n{fault}")
    [row] = command("sweep", *RUN, "--prefill", "0", "--ttft-ms", "p95=500", "--json")["clusters"]
    assert row["workers"] == {"union": 1} and row["ttft_ms"]["p95"] > 500


@pytest.mark.parametrize("arguments", [("sim",), ("sweep", "--union", "1", "--jobs", "1")])
def test_the_output_says_when_the_traffic_is_generated(command, arguments):
    assert "generated chat traffic" in command(*arguments, "--config", "cluster.toml", "--window", ":1")
    assert "generated" not in command(arguments[0], *RUN, *arguments[1:])


def test_calibrate_says_to_remove_a_scenarios_faults(command, tmp_path):
    rows = "".join(f"{at},100,5,{at}.1,{at}.5\n" for at in range(5))
    (tmp_path / "run.csv").write_text("queued_ts,input_toks,output_toks,first_token_ts,last_token_ts\n" + rows)
    with open(tmp_path / "cluster.toml", "a") as scenario:
        scenario.write('[[faults]]\nkind = "crash"\nnodes = ["union-0"]\nat_s = 1\nfor_s = 0.2\n')
    assert "remove its [[faults]]" in command("calibrate", "run.csv", *RUN[1:], "--out", "out.toml", status=2)
