"""Tests of reading scenario files."""

import pytest
from helpers import ROOT

from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import InputError, read_scenario

MODELS = ROOT / "examples/models"
LLAMA = f"[model]\nblock_tokens = 16\nconfig = '{MODELS / 'llama-3.1-8b.json'}'\n"
FAULT = '[[faults]]\nkind = "pause"\nnodes = ["{}"]\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "file").write_bytes(text.encode())
        return read_scenario(tmp_path / "file")

    return read


def test_a_scenario_as_saved_on_windows_reads_and_a_timing_table_leaves_out_zeros(read):
    scenario = read("\ufeff[prefill.timing]\r\nstep_ms = 3\r\n[decode]\r\nworkers = 5.0")
    assert (scenario.prefill.timing, scenario.decode.workers) == (Timing(step_ms=3), 5)


def test_workers_are_numbered_across_the_pools_of_a_role(read):
    workers = read("[[union]]\nworkers = 1\nblocks = 7\n[[union]]\nblocks = 9").workers()
    assert {name: group.pool.blocks for name, group in workers.items()} == {"union-0": 7, "union-1": 9, "union-2": 9}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[prefill]\nworkers = 1\n[decode]\nworker = 2", ":4: unknown key decode.worker; did you mean workers?"),
        ("\n[Union]", ":2: unknown key Union; did you mean union?"),
        ("[[union]]\nblocks = 1\n[[union]]\ntiming = { stepms = 1 }", ":4: .*did you mean step_ms?"),
        (FAULT.format("decode-0") + "at = 1", ":4: .*did you mean at_s?"),
        (FAULT.replace("pause", "crsh"), ":2: .*did you mean crash?"),
        ("[prefill]\nworkers = 1\n[decode]\nworkers = 0", ":4: decode.workers: Expected `int` >= 1"),
        ("[union]\ntiming = { step_ms = nan }", ":2: union.timing.step_ms"),
        ("\n[prefill]", r":2: .*add \[decode\]"),
        ("[cache]\nhost_gb = 9\ndisk_gb = 0.01", r":3: \[cache\]: disk_gb=0.01 comes to 0 blocks"),
        ("\n[cache]", ":2: .*needs a tier"),
        ("\n[model\n", ":2: not valid TOML"),
        ('[routing]\npolicy = "kv_affinity"', ":2: routing.policy: .*did you mean kv-affinity?"),
        (FAULT.format("coordinator"), ":3: a pause or hang of the coordinator needs for_s"),
        (FAULT.format("decode-0") + FAULT.format("decode-9"), ":6: there is no node 'decode-9'"),
        ('[union]\ngpu = "H100"', ":2: gpu: it needs config"),
        (LLAMA + '[union]\ngpu = "H900"', ":5: no GPU is called 'H900': there is A100"),
        (LLAMA.replace("llama-3.1-8b", "qwen3-32b") + '[union]\ngpu = "rtx 4090"', ":5: the weights take 66 GB"),
        (LLAMA + '[union]\ngpu = "H100"\ngpus = 3', ":5: the model's 32 heads cannot be split evenly among 3 GPUs"),
        (LLAMA + '[union]\ngpu = "H100"\ngpus = 2\nexpert_parallel = 2', ":5: .*the model has 0 experts"),
        (LLAMA + '[union]\ngpu = "H100"\nattention_dp = 2', ":5: attention_dp = 2 does not divide gpus = 1"),
    ],
)
def test_a_bad_scenario_is_named_by_line(read, text, message):
    with pytest.raises(InputError, match=f"file{message}"):
        read(text)
