"""A command replaces its own earlier results, and no other file."""

import json
import os
from pathlib import Path

import pytest
from helpers import ROOT

from kvratchet.cli.main import main
from kvratchet.cli.output import UsageError
from kvratchet.cli.result_files import CONSTANTS, SCENARIO
from kvratchet.sim.estimates.constants import read_fit

THREADS = "--executor concurrent.futures:ThreadPoolExecutor"
PLAN = f"plan run.csv --model model --gpu H200 --max-gpus 1 --ttft-ms p99=900 {THREADS}"
WRITERS = [
    f"{PLAN} --out",
    f"{PLAN} --report",
    "sim run.csv --config cluster.toml --requests",
    "sim run.csv --config cluster.toml --report",
    "sim run.csv --config cluster.toml --log",
    "sweep run.csv --config cluster.toml --report",
    "calibrate run.csv --config cluster.toml --out",
    "fit run.csv --out",
    "report run.db --out",
]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.csv").write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n1,100,2\n0,100,2\n2,100,2\n")
    Path("cluster.toml").write_text('[model]\nconfig = "model"\n[union]\nworkers = 1\ngpu = "H200"\n')
    Path("model").mkdir()
    Path("model/config.json").write_bytes((ROOT / "examples/models/qwen3-32b.json").read_bytes())


def run(command):
    return main(command.split())


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("file", ["run.csv", "link.csv", "cluster.toml", "model/config.json"])
def test_no_output_replaces_an_input_or_any_other_file_of_the_users(command, file, capsys):
    os.link("run.csv", "link.csv")
    before = Path(file).read_bytes()
    assert run(f"{command} {file}") == 2 and Path(file).read_bytes() == before
    error = capsys.readouterr().err
    assert "must be different files" in error or "is not replaced" in error or command.endswith("--log")


def test_a_plan_replaces_its_scenario_until_that_is_edited(capsys):
    Path("best.toml").touch()
    assert run(f"{PLAN} --out best.toml") == run(f"{PLAN} --kv fp8 --out best.toml") == 0
    Path("best.toml").write_text(edited := Path("best.toml").read_text().replace("workers = 1", "workers = 2"))
    assert run(f"{PLAN} --out best.toml") == 2 and "has been edited" in capsys.readouterr().err
    assert Path("best.toml").read_text() == edited and 'kv = "fp8"' in edited


def test_a_result_is_not_replaced_while_it_is_an_input_under_another_name(capsys):
    assert run(f"{PLAN} --out best.toml") == 0
    os.link("best.toml", "link.toml")
    assert run("calibrate run.csv --config best.toml --out link.toml") == 2
    assert "--config and --out must be different files" in capsys.readouterr().err


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows[1:],
        lambda rows: rows[::-1],
        lambda rows: [*rows, "# slow\n"],
        lambda rows: [json.dumps(json.loads(rows[0]) | {"note": "slow"}) + "\n", *rows[1:]],
    ],
)
def test_requests_are_replaced_until_they_are_edited(edit):
    command = "sim run.csv --requests rows.jsonl"
    assert run(command) == run(f"{command} --rate 2") == 0
    Path("rows.jsonl").write_text(edited := "".join(edit(Path("rows.jsonl").read_text().splitlines(keepends=True))))
    assert run(command) == 2 and Path("rows.jsonl").read_text() == edited


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (SCENARIO, "[union]\nworkers = 1\n"),
        (CONSTANTS, '{\n "workers": 1\n}\n'),
    ],
)
def test_a_file_that_is_edited_during_a_run_is_kept(kind, text):
    kind.write("result", text)
    kind.write("result", written := Path("result").read_text())
    assert Path("result").read_text() == written
    Path("result").write_text(written + "\n")
    with pytest.raises(UsageError, match="has been edited"):
        kind.write("result", text)


def test_constants_with_a_checksum_can_be_read():
    CONSTANTS.write("fitted.json", (ROOT / "sim/estimates/constants.json").read_text())
    assert read_fit("fitted.json") == read_fit(None)


def test_a_report_replaces_a_report_but_no_other_page():
    command = "sim run.csv --report run.html"
    assert run(command) == run(f"{command} --rate 2") == 0
    Path("run.html").write_text(other := "<!doctype html>\n<title>Notes</title>\n")
    assert run(command) == 2 and Path("run.html").read_text() == other
