"""Tests of the estimates from a model's config and a GPU, and of fitting their constants."""

import json

import pytest
from helpers import ROOT, kvratchet

from kvratchet.sim.engines import StepWork, Timing
from kvratchet.sim.estimates.checkpoint import read_checkpoint
from kvratchet.sim.estimates.constants import read_fit
from kvratchet.sim.estimates.gpus import GPUS
from kvratchet.sim.estimates.placement import Placement, kv_sizes
from kvratchet.sim.planning import InputError, read_scenario, simulate
from kvratchet.sim.planning.summary import timing_warnings
from kvratchet.sim.traces.trace import Arrival, Trace

LLAMA = json.loads((ROOT / "examples/models/llama-3.1-8b.json").read_text())
MIXTRAL = LLAMA | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
PUBLISHED = {
    "Llama-3.1-8B": (8.0, None, 131_072),
    "Llama-3.1-70B": (70.6, None, 327_680),
    "Llama-3.1-405B": (405, None, 516_096),
    "Qwen3-0.6B": (0.6, None, 114_688),
    "Qwen3-32B": (32.8, None, 262_144),
    "Qwen3-32B-FP8-Static": (32.8, None, 262_144),
    "Qwen3-30B-A3B-FP8": (30.5, 3.3, 98_304),
    "Qwen3-235B-A22B": (235, 22, 192_512),
    "Qwen3-VL-8B": (8.8, None, 147_456),
    "MiMo-7B": (7.8, None, 147_456),
    "Mixtral-8x7B": (46.7, 12.9, 131_072),
    "Llama-3.3-Nemotron-Super-49B": (49.9, None, 200_704),
    "DeepSeek-R1": (671, 37, 70_272),
    "DeepSeek-V3.1-NVFP4": (671, 37, 70_272),
    "DeepSeek-V3.2": (671, 37, 70_272 + 61 * 256),
    "Kimi-K2.5": (1026, 32, 70_272),
    "Kimi-K2.5-NVFP4": (1026, 32, 70_272),
    "GLM-5": (744, 40, 89_856 + 78 * 256),
    "gpt-oss-120b": (117, 5.1, 36_864),
    "gpt-oss-20b": (21, 3.6, 24_576),
    "Gemma-4-26B-A4B": (25.2, 3.8, 20_480),
    "Gemma-4-31B-NVFP4": (30.7, None, 81_920),
    "Llama-4-Maverick": (400, 17, 196_608),
    "Qwen3.5-35B-A3B": (35, 3, 20_480),
    "Qwen3.5-397B-A17B": (397, 17, 30_720),
    "Nemotron-3-Nano-30B-A3B": (31.6, 3.2, 6144),
    "Nemotron-3-Super-120B-A12B-FP8": (120, 12, 8192),
}
"""The makers' billions of parameters and of active ones, and the bytes of 16-bit KV for each token."""


@pytest.fixture
def read(tmp_path):
    def read(config, pools='[union]\ngpu = "H200"', model=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "cluster.toml").write_text(f'[model]\nconfig = "config.json"\nblock_tokens = 16\n{model}\n{pools}')
        return read_scenario(tmp_path / "cluster.toml")

    return read


def step_ms(scenario, **work):
    return 1000 * scenario.groups()[0].timing.pace(StepWork(**work), 1).first_s


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_real_config_gives_the_published_sizes(data, name):
    model, (billions, active, kv_bytes) = read_checkpoint(data / "models" / name / "config.json")[0], PUBLISHED[name]
    assert model.parameters / 1e9 == pytest.approx(billions, rel=0.05)
    assert kv_sizes(model, "bf16").per_token == kv_bytes
    # Makers differ on whether the embeddings count as active.
    with_embeddings = (model.active_parameters + each * model.head_parameters for each in (0, 1))
    assert active is None or any(count / 1e9 == pytest.approx(active, rel=0.05) for count in with_embeddings)


@pytest.mark.parametrize(
    ("name", "gigabytes"), [("Llama-4-Maverick", 800), ("Nemotron-3-Nano-30B-A3B", 63), ("gpt-oss-120b", 65)]
)
def test_a_real_checkpoint_takes_its_published_bytes(data, name, gigabytes):
    placement = Placement(read_checkpoint(data / "models" / name / "config.json"), "bf16", GPUS["H200"], 1, 1, 1)
    assert sum(placement.weight_bytes()) / 1e9 == pytest.approx(gigabytes, rel=0.05)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "brand_new"}, "its model_type 'brand_new' is not known"),
        ({"model_type": "", "mamba_d_state": 16}, "its field 'mamba_d_state' is not known"),
        ({"layer_types": ["conv"] * 32}, "its layer_types has 'conv'"),
        ({"quantization_config": {"quant_method": "ternary"}}, "quantized as 'ternary'"),
    ],
)
def test_what_is_not_understood_is_refused_unless_its_values_are_given(read, change, cause):
    with pytest.raises(InputError, match=f"{cause}.*give kv_bytes_per_token in .model., and blocks and timing"):
        read(LLAMA | change)
    by_hand = read(
        LLAMA | change, '[union]\ngpu = "H200"\nblocks = 9\ntiming = {step_ms = 1}', "kv_bytes_per_token = 7"
    )
    assert (by_hand.model.kv_bytes_per_token, by_hand.groups()[0].timing) == (7, Timing(step_ms=1))


def test_capacity_follows_the_gpu_and_the_precision_of_weights_and_kv(read, tmp_path):
    def blocks(model=""):
        return read(LLAMA, '[union]\ngpu = "RTX-4090"', model).groups()[0].pool.blocks

    assert blocks() == pytest.approx(2588, rel=0.1)  # vLLM allocated this many on that card.
    assert blocks('kv = "fp8"') // 2 == blocks()
    quantized = blocks('weights = "fp8"')
    assert (quantized - blocks()) * 16 * 131_072 == pytest.approx(6.98e9, rel=0.01)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert blocks() == quantized


def test_sliding_layers_hold_only_their_window(read):
    layers = {"layer_types": ["sliding_attention"] * 31 + ["full_attention"], "sliding_window": 128}
    scenario = read(LLAMA | layers, '[union]\nworkers = 1\ngpu = "H200"\nblocks = 500')
    assert scenario.model.kv_bytes_per_token == 4096
    # The pool holds 8,000 tokens of the full layer, and a whole window takes 31 * 128 of those.
    result = simulate(Trace.of([Arrival(0, 3900, 10), Arrival(0, 4100, 10)], 16), scenario)
    assert (result["completed"], result["failures"]) == (1, {"refused": 1})


def test_a_small_batch_reads_few_experts_and_more_gpus_help_less_than_in_proportion(read):
    one, eight = (read(MIXTRAL, f'[union]\ngpu = "H200"\ngpus = {gpus}') for gpus in (1, 8))
    all_weights_ms = 93.4 / 4800 * 1000
    assert step_ms(one, sequences=1) < all_weights_ms < step_ms(one, sequences=32)
    assert 1.2 < step_ms(one, sequences=1) / step_ms(eight, sequences=1) < 4


def test_a_worker_that_outgrows_its_nvlink_pays_for_the_network(read):
    linked, networked = (read(LLAMA, f'[union]\ngpu = "{gpu}"\ngpus = 16') for gpu in ("GB200", "B200"))
    assert step_ms(networked, prompt_tokens=32_768, prompts=1) > 1.2 * step_ms(linked, prompt_tokens=32_768, prompts=1)


def test_an_estimate_states_its_error_and_what_was_never_measured(read):
    [measured], [other] = (timing_warnings(read(LLAMA, f'[union]\ngpu = "{gpu}"')) for gpu in ("H200", "A100"))
    assert f"off by {read_fit(None).errors['aggregated'].tpot_median:.0%} at the median" in measured
    assert other == f"{measured}. Expect larger errors, since no run had aggregated vllm on A100"


@pytest.mark.parametrize(("prompt", "shares"), [(9000, []), (20_000, ["50%"])])
def test_a_run_says_when_its_requests_are_longer_than_any_that_was_measured(read, prompt, shares):
    trace = Trace.of([Arrival(0, 100, 2), Arrival(1, prompt, 2)], 16)
    warnings = simulate(trace, read(LLAMA, '[union]\ngpu = "H200"'))["warnings"]
    assert [warning.split()[0] for warning in warnings if "have over 9,216 tokens" in warning] == shares


def test_constants_that_are_fitted_to_a_users_runs_predict_them(read, tmp_path):
    """The runs are simulated on an engine that needs 150 µs for each layer, which is far from where a fit starts."""
    constants = json.loads((ROOT / "sim/estimates/constants.json").read_text())
    constants["constants"]["vllm"]["hopper"]["layer_us"] = 150
    (tmp_path / "true.json").write_text(json.dumps(constants))

    def means(file, gpus, clients):
        scenario = read(LLAMA, f'[union]\nworkers = 1\ngpu = "H100"\ngpus = {gpus}', f'constants = "{file}"')
        result = simulate(Trace.of([Arrival(0, 1000, 50)] * 10 * clients, 16), scenario, concurrency=clients)
        return result["ttft_ms"]["mean"], result["tpot_ms"]["mean"]

    rows = ["model,gpu,engine,weights,input_tokens,output_tokens,union_gpus,concurrency,ttft_ms,tpot_ms"]
    for load in ((gpus, clients) for gpus in (1, 2, 4, 8) for clients in (1, 4, 16)):
        rows.append(",".join(map(str, ("config.json,H100,vllm,bf16,1000,50", *load, *means("true.json", *load)))))
    (tmp_path / "runs.csv").write_text("\n".join(rows))
    result = kvratchet("fit", "runs.csv", "--out", "fitted.json", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["errors"]["aggregated"]["tpot_median"] < 0.05, result.stderr
    assert means("fitted.json", 2, 8)[1] == pytest.approx(means("true.json", 2, 8)[1], rel=0.05)

    (tmp_path / "runs.csv").write_text("\n".join([*rows[:2], rows[2].replace("H100", "H900")]))
    assert "runs.csv:3: no GPU is called 'H900'" in kvratchet("fit", "runs.csv", "--out", "x.json", cwd=tmp_path).stderr
