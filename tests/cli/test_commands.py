"""The commands run as real processes: the demo, simulations, replays, and bad input."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
from helpers import ROOT, kvratchet
from lamp import LAMP, Installed

from kvratchet.events import read_log
from kvratchet.events.log.store import RecordBatch
from kvratchet.runtime import Node
from kvratchet.runtime.services import BUILT_IN


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder and the JSON output of one simulation."""
    folder = tmp_path_factory.mktemp("run")
    files = ("--log", "run.db", "--requests", "rows.jsonl")
    result = kvratchet("sim", "--seed", 3, "--json", *files, cwd=folder, env=os.environ | {"PYTHONHASHSEED": "2"})
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


def test_the_demo_runs():
    result = kvratchet("demo")
    assert result.returncode == 0, result.stderr
    for expected in (
        "33,554,432 bytes are right",
        "still FAILED",
        "went to prefill-0, retried on prefill-1",
        "0 mismatches",
        "0 failed, 0 retries, 0 violations",
    ):
        assert expected in result.stdout


@pytest.mark.slow
def test_a_simulation_is_the_same_in_any_process_and_differs_by_seed(run):
    same, other = (
        json.loads(
            kvratchet("sim", "--seed", seed, "--full", "--json", env=os.environ | {"PYTHONHASHSEED": "1"}).stdout
        )
        for seed in (3, 4)
    )
    assert json.loads(run[1]) | {"why_full": "it was asked for"} == same != other


def test_a_simulation_without_a_log_takes_the_direct_path_to_the_same_rows(run, tmp_path):
    first, second = (
        kvratchet(
            "sim", "--seed", 3, "--json", "--requests", tmp_path / "rows.jsonl", env=os.environ | hash_seed
        ).stdout
        for hash_seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    )
    assert first == second and (json.loads(first)["path"], json.loads(run[1])["path"]) == ("direct", "full")
    assert (tmp_path / "rows.jsonl").read_text() == (run[0] / "rows.jsonl").read_text()


def test_request_rows_agree_with_the_summary_which_warns_of_default_timings(run):
    summary, rows = (
        json.loads(run[1]),
        list(map(json.loads, (run[0] / "rows.jsonl").read_text().splitlines())),
    )
    assert [row["id"] for row in rows] == list(range(summary["completed"]))
    assert sum(row["ttft_ms"] for row in rows) / len(rows) == pytest.approx(summary["ttft_ms"]["mean"], abs=0.001)
    assert "default timings" in summary["warnings"][0]


def test_replay_agrees_with_the_run(run):
    result = kvratchet("replay", run[0] / "run.db", "--json")
    replayed, summary = json.loads(result.stdout), json.loads(run[1])
    assert (result.returncode, replayed["mismatches"]) == (0, 0)
    assert (replayed["digest"], replayed["outcomes"]) == (summary["digest"], summary["outcomes"])
    assert replayed["outcomes"]["request"] == {"done": summary["requests"]}


@pytest.mark.parametrize(("fix_checksum", "message"), [(False, "checksum"), (True, "the machine says")])
def test_replay_exits_1_for_an_altered_batch(run, tmp_path, fix_checksum, message):
    path = shutil.copy(run[0] / "run.db", tmp_path)
    with closing(sqlite3.connect(path)) as db, db:
        row, *fields, checksum, topics, payload = db.execute("SELECT rowid, * FROM batches LIMIT 1 OFFSET 5").fetchone()
        records = msgspec.msgpack.decode(payload)
        records[0][7] = "elsewhere"
        altered = RecordBatch(*fields, msgspec.msgpack.encode(records), topics)
        checksum = altered.checksum() if fix_checksum else checksum
        db.execute("UPDATE batches SET payload = ?, checksum = ? WHERE rowid = ?", (altered.payload, checksum, row))
    result = kvratchet("replay", path, "--json")
    assert (result.returncode, json.loads(result.stdout)["mismatches"]) == (1, 1)
    assert message in result.stderr


def test_a_story_crosses_three_nodes_in_causal_order(run):
    story = json.loads(kvratchet("story", "17", run[0] / "run.db", "--json").stdout)
    order = [(record["node"], record["seq"]) for record in story["records"]]
    assert {node.split("-")[0].split("#")[0] for node, _ in order} == {"coordinator", "prefill", "decode"}
    for position, record in enumerate(story["records"]):
        assert record["key"].split("/")[0] == "17"
        assert record["cause"] is None or tuple(record["cause"]) in order[:position]
    assert story["waiting"] == story["missing_logs"] == []


@pytest.mark.parametrize("name", [*(machine.name for machine in BUILT_IN[:2]), "job_runner:JOB"])
def test_diagram_prints_mermaid(name):
    assert kvratchet("diagram", name, cwd=ROOT / "examples").stdout.startswith("stateDiagram-v2\n    state ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sim", "absent.jsonl"], "absent.jsonl: No such file"),
        (["sim", "notes.txt"], "notes.txt:1: it is not CSV"),
        (["sim", "--config", "notes.txt"], "notes.txt:1: not valid TOML"),
        (["sim", "--log", "notes.txt"], "notes.txt: cannot open the log"),
        (["sim", "--log", "live.db"], "the log of a live node"),
        (["sim", "notes.txt", "--requests", "notes.txt"], "different files"),
        (["replay", "absent.db"], "absent.db: no such file"),
        (["story", "nobody", "live.db"], "named 'nobody'"),
        (["fuzz", "--seeds", "9"], "FIRST:END"),
        (["diagram", "room"], "there are sender, receiver"),
        (["diagram", "os:sep"], "not a Machine"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_changes_no_file(tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with Node("n", machines=[LAMP], log=tmp_path / "live.db") as node:
        node.submit(LAMP, "k", Installed())
    before = [(tmp_path / name).read_bytes() for name in ("notes.txt", "live.db")]
    result = kvratchet(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert before == [(tmp_path / name).read_bytes() for name in ("notes.txt", "live.db")]


def test_the_mooncake_trace_agrees_with_aisimulate(data):
    trace = data / "mooncake/conversation_trace.jsonl"
    summary = json.loads(kvratchet("sim", trace, "--config", ROOT / "examples/4p4d.toml", "--json").stdout)
    assert (summary["completed"], summary["violations"]) == (12_031, 0)
    assert summary["ttft_ms"]["mean"] == pytest.approx(703.4, rel=0.05)
    assert summary["e2e_ms"]["mean"] == pytest.approx(7535.8, rel=0.01)
    assert summary["prefix_hit_ratio"] == pytest.approx(0.0832, abs=0.01)


def test_kv_affinity_matches_dynamos_router_on_the_mooncake_trace_and_spreads_its_requests(data):
    arguments = data / "mooncake/conversation_trace.jsonl", "--config", ROOT / "examples/4p4d.toml"
    summary = json.loads(kvratchet("sim", *arguments, "--policy", "kv-affinity", "--json").stdout)
    assert (summary["completed"], summary["violations"]) == (12_031, 0)
    assert summary["prefix_hit_ratio"] >= 0.166 and summary["ttft_ms"]["mean"] <= 572
    assert max(summary["served_by"].values()) < 0.3 * 12_031


def test_a_host_tier_raises_the_hit_ratio_of_the_mooncake_trace_towards_its_reusable_share(data, tmp_path):
    rows = (data / "mooncake/conversation_trace.jsonl").read_text().splitlines()[:1500]
    (tmp_path / "trace.jsonl").write_text("\n".join(rows))
    seen, reusable = set(), 0
    for row in map(json.loads, rows):
        full = row["hash_ids"][: row["input_length"] // 512]
        reusable += 512 * len(seen.intersection(full))
        seen.update(full)
    cached = []
    for cache in ("", "cache.host_gb = 250", "cache.host_gb = 5000"):
        (tmp_path / "tiers.toml").write_text((ROOT / "examples/4p4d.toml").read_text() + cache)
        arguments = tmp_path / "trace.jsonl", "--config", tmp_path / "tiers.toml", "--policy", "kv-affinity"
        summary = json.loads(kvratchet("sim", *arguments, "--json").stdout)
        assert (summary["completed"], summary["violations"]) == (1500, 0)
        cached.append(summary["cached_tokens"])
    assert cached[0] < cached[1] < cached[2] <= reusable < 1.05 * cached[2]


def test_the_mooncake_trace_survives_a_bad_day_and_each_worker_serves_again(data, tmp_path):
    trace, log = data / "mooncake/conversation_trace.jsonl", tmp_path / "run.db"
    result = kvratchet("sim", trace, "--config", ROOT / "examples/4p4d-faults.toml", "--json", "--log", log)
    summary = json.loads(result.stdout)
    assert summary["completed"] >= 0.995 * 12_031 and summary["retries"] > 0 and summary["violations"] == 0
    assert summary["completed"] + sum(summary["failures"].values()) == 12_031
    last_served = {r.node.split("#")[0]: r.time for r in read_log(log) if r.event["@"] == "Finish"}
    assert all(last_served[name] > 3000 for name in ("prefill-1", "decode-2", "prefill-0"))


EVERY_FAULT = """
network = { drop = 0.02, duplicate = 0.05, delay = 0.05, max_delay_s = 2, fences = false }
faults = [
  { kind = "crash", nodes = ["prefill-1"], at_s = 10, for_s = 10, lose_log_tail = true },
  { kind = "partition", nodes = ["decode-0"], at_s = 30, for_s = 10, direction = "in" },
  { kind = "pause", nodes = ["coordinator"], at_s = 50, for_s = 10 },
  { kind = "skew", nodes = ["decode-1", "coordinator"], by_s = -7200 },
  { kind = "slow_writes", nodes = ["prefill-0"], at_s = 70, for_s = 2, by_s = 40 },
  { kind = "fail_writes", nodes = ["prefill-0"], at_s = 80, for_s = 2, land_after_s = 5 },
  { kind = "fail_log", nodes = ["coordinator"], at_s = 90, for_s = 2 },
  { kind = "cancel", nodes = ["coordinator"], at_s = 100, share = 0.5 },
  { kind = "hang", nodes = ["decode-1"], at_s = 110, for_s = 5 },
]
routing = { policy = "kv-affinity" }
"""


@pytest.mark.slow
def test_a_scenario_with_every_kind_of_fault_is_repeatable_and_replays(tmp_path):
    (tmp_path / "faults.toml").write_text(EVERY_FAULT)
    first, second = (
        kvratchet(
            "sim", "--config", "faults.toml", "--json", *log, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, log in [("1", []), ("2", ["--log", "run.db"])]
    )
    summary, replayed = json.loads(first.stdout), json.loads(kvratchet("replay", tmp_path / "run.db", "--json").stdout)
    assert first.stdout == second.stdout and summary["violations"] == replayed["mismatches"] == 0
    assert (replayed["digest"], replayed["outcomes"]) == (summary["digest"], summary["outcomes"])
    assert {"cancelled", "log_failed"} <= summary["failures"].keys() and summary["retries"] > 0
