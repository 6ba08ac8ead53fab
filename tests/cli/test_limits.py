"""Input that is too large is refused with an error that names the limit."""

import gzip
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import kvratchet

from kvratchet.sim.planning import InputError, read_scenario, read_trace, sweep
from kvratchet.sim.planning.memory import needed_bytes
from kvratchet.sim.planning.scenario import Scenario, WorkerPool
from kvratchet.sim.traces.trace import Arrival, Trace

CAP_BYTES = 1_200_000_000
HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens,note\n"
ROW = '{"timestamp": 0, "input_length": 5, "output_length": 5, "text": '
TIERS = "[union]\nworkers = {}\n[cache]\ndisk_blocks = 50_000_000"


@pytest.fixture
def capped(tmp_path):
    """Return a function that runs a command under a memory limit that the input far exceeds, and returns its stderr."""

    def capped(*arguments, status=2):
        result = kvratchet(
            *arguments,
            cwd=tmp_path,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES)),
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stderr

    return capped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "repeated", "limit"),
    [
        ("", "a", ":1: a row has at most 64,000,000 characters"),
        (ROW + '"', "a", ":1: a row has at most 64,000,000 characters"),
        (ROW + "[", "[],", ":1: a row has at most 5,000,000 values"),
        (HEADER + "0,1,1", ",", ":2: a row has at most 5,000,000 values"),
        (HEADER + '0,1,1,"', "a" * 999 + "\n", ":2: a row has at most 64,000,000 characters"),
        ("", "a" * 30_000_000 + "\n", ":1: it is not CSV with a header"),
        ("[\n", "{}," * 999 + "\n", ":1: JSON that is read whole has at most 50,000,000 values"),
        ('{"input_lens": [1], "texts": ["', "a", "at most 500,000,000 characters"),
    ],
    ids=["line", "text", "lists", "cells", "open quote", "long title lines", "array", "vllm bench"],
)
def test_three_gigabytes_in_a_gzipped_trace(capped, tmp_path, start, repeated, limit):
    member = gzip.compress((repeated * (1 + 10_000_000 // len(repeated))).encode())
    (tmp_path / "trace.gz").write_bytes(gzip.compress(start.encode()) + member * 300)
    assert limit in capped("trace", "trace.gz")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "scenario", "limit"),
    [
        ("sim /dev/zero", "", "a row has at most 64,000,000 characters"),
        ("sim --config /dev/zero", "", "has at most 16,000,000 characters"),
        ("sim --config s.toml", "[model]\nconfig = '/dev/zero'", "has at most 16,000,000 characters"),
        ("sim --config s.toml", TIERS.format(100), "s.toml:3: its 100 workers have 5,000,200,000 blocks in all"),
        ("sim --config s.toml", TIERS.format(10), "takes 24.0 GB of memory, and the limit here is 1.2 GB"),
        ("sim --config s.toml", "[union]\nworkers = 1000\nblocks = 10_000_000", "the limit is 2,000,000,000"),
        ("sim --config s.toml", "[encode]\nblocks = 4_000_000\n[prefill]\nworkers = 99\n[decode]", "limit here"),
        ("sim --config s.toml", "[[union]]\nworkers = 10_000\n" * 5000, "the limit is 100,000"),
        ("sweep --config s.toml --union 1,9000", "[union]\nblocks = 100_000", "limit here"),
        ("sweep --prefill " + ",".join(["1-99999"] * 2000), "", "a pool has 0 to 10,000 workers"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_or_a_cluster_that_is_too_large(capped, tmp_path, line, scenario, limit):
    (tmp_path / "s.toml").write_text(scenario)
    assert limit in capped(*line.split())


def test_a_prompt_of_too_many_blocks_fails_before_its_hashes_are_computed(capped, tmp_path):
    row = {"timestamp": 0, "input_length": 10**8, "output_length": 1, "hash_ids": [1]}
    (tmp_path / "t.jsonl").write_text(json.dumps(row))
    (tmp_path / "s.toml").write_text("[model]\nblock_tokens = 1")
    assert "over 500,000 blocks" in capped("sim", "t.jsonl", "--config=s.toml", "--trace-block-tokens", 10**8, status=0)


def test_jobs_beyond_the_cores_start_no_more_processes(capped):
    capped("sweep", "--window", ":1", "--prefill", 1, "--jobs", 10**12, status=0)


def test_long_rows_and_large_clusters_that_users_have_still_read(tmp_path):
    (tmp_path / "t.csv").write_text(HEADER + f'0,1,1,"{"word, " * 500_000}"\n' * 3)
    (tmp_path / "t.json").write_text(f'[{ROW}"{"a" * 70_000_000}"}}]')
    (tmp_path / "s.toml").write_text("[model]\nblock_tokens = 16\n[union]\nworkers = 512\n[cache]\ndisk_gb = 4000")
    assert [len(read_trace(tmp_path / name)) for name in ("t.csv", "t.json")] == [3, 1]
    assert read_scenario(tmp_path / "s.toml").total_blocks() == 512 * (2000 + 1_907_348)


def test_a_trace_has_a_limit_on_its_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("kvratchet.sim.traces.trace.MAX_REQUESTS", 2)
    (tmp_path / "t.csv").write_text(HEADER + "0,1,1,\n" * 3)
    with pytest.raises(InputError, match=":4: a trace has at most 2 requests"):
        read_trace(tmp_path / "t.csv")


def test_a_sweep_takes_no_more_values_than_its_limit_from_an_iterator():
    counts = iter(range(1, 200_001))
    with pytest.raises(ValueError, match="limit of 100,000 runs"):
        sweep(Trace.of([Arrival(0, 1, 1)], 16), Scenario(), workers={"prefill": counts})
    assert next(counts) == 100_002


def test_a_sweep_runs_only_as_many_at_once_as_fit_in_memory(monkeypatch):
    class Counting(ThreadPoolExecutor):
        def submit(self, *arguments):
            unfinished.append(sum(not future.done() for future in futures))
            futures.append(super().submit(*arguments))
            return futures[-1]

    futures, unfinished, scenario = [], [], Scenario(union=WorkerPool(workers=4))
    monkeypatch.setattr("kvratchet.sim.planning.sweeping.machine_bytes", lambda: needed_bytes(scenario, 1))
    with Counting(1) as executor:
        sweep(Trace.of([Arrival(0, 1, 1)], 16), scenario, workers={"union": range(1, 5)}, executor=executor)
    assert unfinished == [0] * 4
