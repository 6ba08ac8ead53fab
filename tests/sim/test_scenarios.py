"""Tests of reading scenario files, and of the roofline estimate."""

import json

import pytest
from helpers import ROOT
from msgspec.structs import asdict

from kvratchet.sim.engines import Timing
from kvratchet.sim.planning import InputError, read_scenario
from kvratchet.sim.planning.roofline import read_architecture
from kvratchet.sim.planning.summary import timing_warnings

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
    ],
)
def test_a_bad_scenario_is_named_by_line(read, text, message):
    with pytest.raises(InputError, match=f"file{message}"):
        read(text)


MIXTRAL = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
MIXTRAL |= {"num_key_value_heads": 8, "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "billions", "kv_bytes"),
    [
        (json.loads((MODELS / "llama-3.1-8b.json").read_text()), 8.03, 131_072),
        (json.loads((MODELS / "qwen3-32b.json").read_text()), 32.76, 262_144),
        (MIXTRAL, 46.7, 131_072),
        (MIXTRAL | {"hidden_size": 4096.0}, 46.7, 131_072),
        ({"text_config": MIXTRAL, "vision_config": {"hidden_size": 1}}, 46.7, 131_072),
    ],
)
def test_a_config_gives_the_models_published_size(tmp_path, config, billions, kv_bytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = read_architecture(tmp_path / "config.json")
    assert (model.weight_bytes / 2e9, model.kv_bytes_per_token) == (pytest.approx(billions, abs=0.01), kv_bytes)


def test_a_roofline_warns_and_is_overridden_by_values_in_the_file(read):
    scenario = read(LLAMA + '[prefill]\ngpu = "RTX-4090"\n[decode]\ngpu = "H100"\nblocks = 9\ntiming = {step_ms = 1}')
    prefill, decode = (group.pool for group in scenario.groups())
    assert prefill.blocks == pytest.approx(2588, rel=0.1)  # vLLM allocated this many on that card.
    assert prefill.timing.step_ms == pytest.approx(15.01 / (1008 * 0.8) * 1000, rel=0.001)
    assert (decode.blocks, decode.timing) == (9, Timing(step_ms=1))
    [warning] = timing_warnings(scenario)
    assert warning.startswith("[prefill] runs on a roofline estimate")


def test_a_roofline_matches_a_calculation_by_hand(read, tmp_path):
    """The model has two layers of width 100, 8-bit weights and latent attention. Its GPUs have round speeds."""
    config = {"hidden_size": 100, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"vocab_size": 1000, "kv_lora_rank": 30, "qk_rope_head_dim": 10, "quantization_config": {"bits": 8}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    gpu = f"teraflops = {1 / 0.7}, memory_gigabytes_per_second = 1.25, memory_gib = 8, link_gigabytes_per_second = 2"
    scenario = read(f"[model]\nconfig = 'config.json'\n[union]\ngpus = 2\ngpu = {{ {gpu} }}")
    parameters, head, kv_bytes = 2 * (100 * (200 + 40) + 3 * 100 * 200), 100 * 1000, 2 * 40 * 2
    operation_ms, byte_ms = 1e-9 / 2, 1e-6
    token_ms = 2 * parameters * operation_ms + 2 * 2 * 100 * 2 * byte_ms
    assert asdict(scenario.groups()[0].timing) == pytest.approx(
        {
            "step_ms": (parameters + 2 * head) / 2 * byte_ms,
            "prefill_token_ms": token_ms,
            "sequence_ms": token_ms + 2 * head * operation_ms,
            "context_token_ms": kv_bytes * byte_ms,  # Each GPU holds the whole latent KV.
            "attention_pair_ms": 2 * 4 * 100 * operation_ms,
            "image_token_ms": 0,
        }
    )
