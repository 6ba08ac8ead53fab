"""Caches that vLLM's own code lays out move bit for bit, whatever the model, the layout, the KV type and the ranks."""

import json
import re
import sys
from itertools import permutations
from typing import get_args
from unittest.mock import MagicMock

import pytest
import torch
from driving import PROMPT, assert_moves, fails, prefilled, run
from fake_gpu import import_flashinfer_backend
from fake_model import expected_tokens
from families import FAMILIES, WINDOW, family
from stepped import BLOCK
from vllm.config.cache import CacheDType
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvratchet.connectors.vllm.tables import BlockTables

LAYOUTS = [layout.name for layout in KVCacheLayout]
WITH_WHOLE_PAGES = [layout.name for layout in KVCacheLayout if layout.is_block_compact]
"""vLLM allows no other layouts for a model whose layers differ in shape."""


def assert_moves_between_ranks(start, left_to_consumer=1, **options):
    """Move a different prompt between each two engines of 1, 2 and 4 ranks."""
    engines = [start(f"tp{ranks}", ranks=ranks, **options) for ranks in (1, 2, 4)]
    for number, (producer, consumer) in enumerate(permutations(engines, 2)):
        prompt = [500 + number, *PROMPT][: 81 + 3 * number]
        assert_moves(producer, consumer, prompt, left_to_consumer=left_to_consumer)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(start, family):
    assert_moves_between_ranks(start, family=family)


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, layout) for family in ("llama", "gpt-oss") for layout in LAYOUTS if layout != "LBHNC"]
    + [("qwen3-next", layout) for layout in WITH_WHOLE_PAGES if layout != "LBHNC"]
    + [("gemma-4", "LBNHC"), ("deepseek", "BLHNC"), ("kimi-linear", "BLHNC")],
)
def test_each_layout(start, family, layout):
    assert_moves_between_ranks(start, family=family, layout=layout)


@pytest.mark.parametrize("layout", ["BLHNC", "BLNHC"])
def test_engines_that_group_their_layers_differently_exchange_nothing(start, layout, caplog):
    """With blocks outermost, vLLM packs unequal pages into groups that depend on the ranks."""
    options = {"family": "gemma-4", "layout": layout, "blocks": 200}
    p, d, other = start("p", **options), start("d", ranks=2, **options), start("other", ranks=4, **options)
    assert_moves(p, d)
    assert fails(p, other, prefilled(p)) and "cache_groups is 7 on the producer and 4 on the consumer" in caplog.text


def test_windows_whose_blocks_differ_need_a_larger_block_size_on_one_engine(start, caplog):
    p, d = start("p", family="gemma-4"), start("d", family="gemma-4", ranks=8)
    assert fails(p, d, prefilled(p)) and "window_block_size is 16 on the producer and 32 on" in caplog.text
    assert_moves(start("larger", family="gemma-4", block_size=32), d)


BACKENDS = {
    r"float16|bfloat16|fp8(_e\dm\d|_inc)?|\w+_per_token_head": "TRITON_ATTN",
    r"turboquant_\w+": "TURBOQUANT",
    r"ultraquant_\w+": "ULTRAQUANT",
    r"octave_\w+": "ROCM_OCTAVE",
    r"nvfp4(_4over6)?": "FLASHINFER",
    r"\w+_mla": "TRITON_MLA",
}


def backend_of(dtype):
    [backend] = [backend for pattern, backend in BACKENDS.items() if re.fullmatch(pattern, dtype)]
    return backend


@pytest.fixture
def without_kernels(monkeypatch):
    """Return a function that keeps a backend from preparing its kernels, which needs a GPU."""
    import_flashinfer_backend()
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops.turboquant_soa.triton_turboquant_decode_v2", MagicMock())
    kernels = MagicMock(return_value=MagicMock(num_heads=8, dcp_world_size=1, get_fp8_ds_mla_row_bytes=lambda: 656))
    return lambda name: monkeypatch.setattr(AttentionBackendEnum[name].get_class(), "get_impl_cls", lambda: kernels)


@pytest.mark.parametrize(
    ("dtype", "backend", "layout"),
    [(dtype, backend_of(dtype), None) for dtype in get_args(CacheDType) if dtype != "auto"]
    + [("nvfp4", "FLASHINFER", "LBNHC"), ("auto", "ROCM_ATTN", "LHBNC"), ("fp8", "ROCM_ATTN", "LBHNC")],
)
def test_each_kv_type_and_page(start, without_kernels, dtype, backend, layout):
    without_kernels(backend)
    options = {"kv_cache_dtype": dtype, "attention_backend": backend, "layout": layout}
    options["dtype"] = "float16" if dtype == "float16" else "bfloat16"
    if backend.endswith("MLA"):
        options |= {"family": "deepseek", "edits": {"kv_lora_rank": 512, "qk_rope_head_dim": 64}}
    elif backend in ("TURBOQUANT", "ULTRAQUANT", "ROCM_OCTAVE"):  # The first and the last two layers stay as they are.
        options["edits"] = {"num_hidden_layers": 6, "head_dim": 256}
    assert_moves_between_ranks(start, **options)


def test_a_page_that_is_not_known_moves_only_between_ranks_with_the_same_heads(start, without_kernels, caplog):
    without_kernels("B12X")
    p, d, other = (
        start(name, ranks=ranks, attention_backend="B12X", block_size=64)
        for name, ranks in (("p", 2), ("d", 2), ("other", 1))
    )
    assert_moves(p, d)
    assert fails(p, other, prefilled(p))
    assert "unsplittable_heads_per_rank is 2 on the producer and 4 on" in caplog.text


@pytest.mark.parametrize("family", ["nemotron-h", "qwen3-next"])
def test_a_state_whose_channels_come_first(start, family, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout", lambda: "DS")
    assert_moves_between_ranks(start, family=family, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("family", "draft", "left_to_consumer"),
    [
        ("llama", "eagle", 1),
        ("deepseek", "eagle", 1),
        ("deepseek", "mtp", 1),
        ("qwen3-next", "mtp", 1),
        ("deepseek", "three modules", 2),
    ],
)
def test_a_drafts_layers_move_too(start, tmp_path, family, draft, left_to_consumer):
    options = {"family": family, "speculative_config": drafter(draft, tmp_path)}
    if draft == "three modules":
        options["edits"] = {"num_nextn_predict_layers": 3}
    assert_moves_between_ranks(start, left_to_consumer, **options)
    if family != "llama":
        assert_moves(start("p", stages=2, **options), start("d", ranks=2, **options), left_to_consumer=left_to_consumer)


def drafter(kind, folder):
    """Return a `speculative_config`. The EAGLE draft has two KV heads, whatever its target has."""
    if kind != "eagle":
        return {"method": "mtp", "num_speculative_tokens": 3}
    (folder / "draft").mkdir()
    draft = family("LlamaForCausalLM", "llama", num_hidden_layers=1, num_key_value_heads=2)
    (folder / "draft/config.json").write_text(json.dumps(draft))
    return {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 2}


@pytest.mark.parametrize("family", ["llama", "gemma-4", "qwen3-next"])
def test_pipeline_stages_even_if_some_lack_a_kind_of_layer(start, family):
    shapes = {"one": {}, "two": {"stages": 2, "ranks": 2}, "four": {"stages": 4}}
    engines = [start(name, family=family, **shape) for name, shape in shapes.items()]
    for number, (producer, consumer) in enumerate(permutations(engines, 2)):
        assert_moves(producer, consumer, [500 + number, *PROMPT])


@pytest.mark.parametrize("family", ["mistral", "llama-4", "nemotron-h"])
def test_prompts_that_end_near_the_edge_of_a_block_a_window_or_a_chunk(start, family):
    p, d = start("p", family=family), start("d", family=family, ranks=4)
    for edge in (2, BLOCK, WINDOW, 48, WINDOW + BLOCK - 1, 80, 96):
        for length in (edge, edge + 1, edge + 2):
            assert_moves(p, d, [200 + len(d.ends), *PROMPT][:length])


def loaded_bytes(engine):
    return sum(size for stats in engine.stats for _, _, size, _ in stats["ended"])


def test_only_the_window_and_one_state_are_sent(start):
    prompt, token_bytes = (PROMPT * 3)[:225], 4 * 2 * 32 * 2
    p, d = start("p", family="gpt-oss"), start("d", family="gpt-oss")
    assert_moves(p, d, prompt)
    assert loaded_bytes(d) == 2 * (224 + 48) * token_bytes

    p, d = start("mamba-p", family="nemotron-h"), start("mamba-d", family="nemotron-h")
    assert_moves(p, d, prompt)
    state = sum(tensor[0].nbytes for tensor in d.ranks[0].modules["model.layers.0.mixer"].kv_cache)
    assert loaded_bytes(d) == 2 * 224 * token_bytes // 2 + 4 * state


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next"])
def test_a_later_turn_loads_only_what_the_consumer_lacks(start, family):
    p, d = start("p", family=family), start("d", family=family)
    first = (PROMPT * 2)[:161]
    assert_moves(p, d, first)
    before = loaded_bytes(d)
    assert_moves(p, d, first + expected_tokens(first, 3) + PROMPT[:20])
    assert 0 < loaded_bytes(d) - before < before


def test_a_windows_first_block_is_loaded_whole_since_a_shorter_prompt_may_hit_it(start):
    p, d = (start(name, family="gpt-oss", block_size=64) for name in "pd")
    prompt = (PROMPT * 2)[:158]  # The window starts at token 118, near the end of the second block.
    assert_moves(p, d, prompt)
    d.add("shorter", prompt[:130], 3)
    run(d, until=lambda: "shorter" in d.ends)
    assert d.tokens["shorter"] == expected_tokens(prompt[:130], 3) and d.computed["shorter"] == 4


@pytest.mark.parametrize("family", ["gemma-4", "nemotron-h", "qwen3-next"])
def test_many_loads_at_once_into_pools_that_number_the_same_memory_differently(start, family):
    p, d = (start(name, family=family, blocks=250) for name in "pd")
    prompts = {f"r{number}": [500 + number, *PROMPT] for number in range(6)}
    for id, params in [(id, prefilled(p, id, prompt)) for id, prompt in prompts.items()]:
        d.add(id, prompts[id], 2, params)
    run(p, d, until=lambda: len(d.ends) == len(prompts))
    assert d.tokens == {id: expected_tokens(prompt, 2) for id, prompt in prompts.items()}


def test_what_a_load_leaves_of_its_last_block_is_zeroed(start):
    """A block may have held a recurrent state before, whose bytes could read as NaN."""
    p, d = start("p", family="qwen3-next"), start("d", family="qwen3-next")
    d.ranks[0].memory.fill_(-1)
    d.add("r", PROMPT[:20], 9, prefilled(p, prompt=PROMPT[:20]))
    run(p, d, until=lambda: d.tokens["r"])
    [block] = d.scheduler.kv_cache_manager.get_block_ids("r")[-1]
    page = d.ranks[0].caches["model.layers.3.self_attn.attn"][block].view(torch.uint8)
    assert page.shape[1] > 32 and page[:, :19].all() and not page[:, 32:].any()


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [(PROMPT[:1], {}), (PROMPT, {"sampling": {"prompt_logprobs": 1}})],
    ids=["one token", "scored"],
)
def test_a_prompt_that_cannot_be_shortened_is_computed_by_the_consumer(start, prompt, fields):
    p, d = start("p", family="gpt-oss"), start("d", family="gpt-oss")
    assert prefilled(p, prompt=prompt, **fields) is None and p.computed["first"] == len(prompt)
    d.add("r", prompt, 3, {"do_remote_prefill": True, "room": {"id": 1, "source": p.source}}, **fields)
    run(d, until=lambda: d.ends)
    assert d.tokens["r"] == expected_tokens(prompt, 3)


def test_a_kind_of_cache_that_is_not_known_is_refused(start):
    manager = start("d").scheduler.kv_cache_manager
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="CrossAttentionManager"):
        patch.setattr(manager.coordinator, "single_type_managers", [object.__new__(CrossAttentionManager)])
        BlockTables(manager, 0)
