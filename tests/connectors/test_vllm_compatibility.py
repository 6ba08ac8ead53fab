"""Which engines the vLLM connector lets exchange KV. Plain objects stand for vLLM's configs, specs and layers."""

import json
from types import SimpleNamespace as Plain

import pytest
import torch

from kvratchet.connectors.common.commands import Span
from kvratchet.connectors.common.facts import explain
from kvratchet.connectors.common.pools import RankPools
from kvratchet.connectors.vllm.formats import Platform
from kvratchet.connectors.vllm.labels import label_of
from kvratchet.connectors.vllm.layers import read_layers
from kvratchet.connectors.vllm.model import model_facts
from kvratchet.runtime import Status
from kvratchet.sim import World

BLOCKS, TOKENS, WIDTH = 2, 4, 3
CONFIG = {"model_type": "llama", "hidden_act": "silu", "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}
SIZES = {"layers.0.weight": 40_000, "layers.1.k_scale": 4, "layers.1.weight": 8_000}


def write_checkpoint(folder, *, files=1, changed=None):
    """Write the same tensors as that many safetensors files. The one named `changed` gets other values."""
    folder.mkdir(parents=True, exist_ok=True)
    places = {name: f"model-{number % files}.safetensors" for number, name in enumerate(SIZES)}
    for file in set(places.values()):
        header, data = {"__metadata__": {"saved": str(folder)}}, b""
        for name in (name for name in SIZES if places[name] == file):
            header[name] = {"dtype": "U8", "shape": [SIZES[name]], "data_offsets": [len(data), len(data) + SIZES[name]]}
            data += bytes((index + (name == changed)) % 251 for index in range(SIZES[name]))
        text = json.dumps(header).encode()
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def plain_page(heads):
    return heads.reshape(BLOCKS, -1, TOKENS, 2 * WIDTH)


def nvfp4_page(heads):
    """Lay out a page as all heads' K, and then all heads' V."""
    return heads.transpose(1, 2).reshape(BLOCKS, -1, TOKENS, WIDTH)


def rocm_page(heads):
    return heads.transpose(1, 2).reshape(BLOCKS, 2, TOKENS, -1)


def head_major_page(heads):
    return heads.reshape(BLOCKS, -1, TOKENS, WIDTH)


def model_config(folder="/nowhere/model", *, heads=8, config=None, **fields):
    config = Plain(**CONFIG | (config or {}))
    config.to_dict = lambda: {key: value for key, value in vars(config).items() if key != "to_dict"}
    defaults = {"model_weights": "", "revision": None, "quantization": None, "max_model_len": 4096, "use_mla": False}
    architecture = Plain(total_num_kv_heads=heads, per_layer_overrides=None)
    return Plain(
        model=str(folder), hf_config=config, hf_text_config=config, model_arch_config=architecture,
        **defaults | {"dtype": torch.bfloat16} | fields,
    )  # fmt: skip


def engine(
    ranks=1, *, page=plain_page, heads=8, model=None, draft=None, dtypes=("auto",), backend="FLASH_ATTN", mode="NONE",
    scales=(1.0,), platform=None, shards=None, weights=None, load_format="auto", **module,
):  # fmt: skip
    """Return a function that registers the engine's ranks, and returns each one's node, pools and expected tensors."""
    model, own = model or model_config(heads=heads), max(1, heads // ranks)
    # Each number of the whole layer, as [block, head, K or V, the rest], is different.
    whole = torch.arange(1, 1 + BLOCKS * heads * 2 * TOKENS * WIDTH).view(BLOCKS, heads, 2, -1)
    modules = {
        f"layer.{number}": Plain(
            kv_cache_dtype=dtype, _k_scale=torch.tensor(scales), _v_scale=torch.tensor(scales),
            get_attn_backend=lambda: Plain(get_name=lambda: backend), **module,
        )
        for number, dtype in enumerate(dtypes)
    }  # fmt: skip
    config = Plain(
        model_config=model,
        speculative_config=draft and Plain(draft_model_config=draft),
        cache_config=Plain(kv_cache_layout="LBHNC"),
        compilation_config=Plain(static_forward_context=modules),
    )
    spec = Plain(
        block_size=TOKENS,
        tokens_per_state=1,
        num_kv_heads=own,
        num_head_slots={plain_page: None, rocm_page: 2}.get(page, 2 * own),
        kv_head_major_slots=page is head_major_page,
        kv_quant_mode=Plain(name=mode),
        max_tp_shards=shards,
    )
    groups = Plain(num_blocks=BLOCKS, kv_cache_groups=[Plain(kv_cache_specs=dict.fromkeys(modules, spec))])

    def start(world, name, *, filled):
        facts = model_facts(model, Plain(load_format=load_format, download_dir=None), weights)
        started = []
        world.node(name, world_size=ranks)
        for rank in range(ranks):
            node = world.node(f"{name}:{rank}" if ranks > 1 else name)
            expected = page(whole[:, rank * heads // ranks :][:, :own]).contiguous()
            caches = {layer: expected.clone() * filled for layer in modules}
            layers = read_layers(config, groups, caches, platform or Platform(), ranks)
            pools = RankPools(node, layers, blocks=BLOCKS, facts=facts)
            blocks = pools.blocks_of([Span(list(range(BLOCKS)), TOKENS, 0, 0, BLOCKS * TOKENS)])
            started.append(Plain(node=node, pools=pools.pools, blocks=blocks, caches=caches, expected=expected))
        return started

    return start


def mismatch_between(producer, consumer):
    """Move all blocks. Return None if the right bytes arrived, or the reason if nothing was written."""
    with World() as world:
        sending, loading = producer(world, "p", filled=True), consumer(world, "d", filled=False)
        for rank in sending:
            rank.node.sender(1, rank.pools).send(rank.blocks)
        source = sending[0].node.address
        rooms = [r.node.receiver(1, r.pools, r.blocks, source=source) for r in loading]
        world.run(10)
        if all(room.poll() is Status.SUCCESS for room in rooms):
            assert all(torch.equal(cache, rank.expected) for rank in loading for cache in rank.caches.values())
            return None
        assert not any(cache.any() for rank in loading for cache in rank.caches.values())
        assert {room.failure.code for room in rooms} == {"layout_mismatch"}
        return explain(rooms[0].failure.message)


def differs(field, produced, consumed):
    return f"{field} is {produced} on the producer and {consumed} on the consumer"


# Pages


@pytest.mark.parametrize("ranks", [(1, 2), (4, 1), (2, 16), (16, 8)], ids=str)
@pytest.mark.parametrize("options", [{}, {"page": head_major_page, "mode": "NVFP4"}], ids=["plain", "head-major"])
def test_pages_whose_heads_lie_apart_move_between_any_ranks(ranks, options):
    assert mismatch_between(engine(ranks[0], **options), engine(ranks[1], **options)) is None


UNSPLITTABLE = {
    "nvfp4": {"page": nvfp4_page, "mode": "NVFP4", "dtypes": ["nvfp4"]},
    "rocm": {"page": rocm_page, "backend": "B12X"},
    "plugin": {"mode": "CUSTOM"},
}


@pytest.mark.parametrize("kind", UNSPLITTABLE)
@pytest.mark.parametrize("ranks", [(1, 2), (4, 2), (2, 8)], ids=str)
def test_other_pages_are_not_split(kind, ranks):
    reason = mismatch_between(*(engine(count, **UNSPLITTABLE[kind]) for count in ranks))
    assert reason == differs("unsplittable_heads_per_rank", 8 // ranks[0], 8 // ranks[1])


@pytest.mark.parametrize("kind", UNSPLITTABLE)
@pytest.mark.parametrize("ranks", [(1, 1), (4, 4), (8, 16), (16, 8)], ids=str)
def test_other_pages_move_whole_between_ranks_with_the_same_heads(kind, ranks):
    assert mismatch_between(*(engine(count, **UNSPLITTABLE[kind]) for count in ranks)) is None


@pytest.mark.parametrize("marks", [{"is_draft_layer": True}, {}], ids=["marked", "unmarked"])
@pytest.mark.parametrize("target", [model_config(heads=2), model_config(use_mla=True)], ids=["gqa", "mla"])
def test_a_draft_layer_with_more_heads_than_its_target(target, marks):
    options = {"model": target, "heads": 4, "draft": model_config(heads=4), **marks}
    assert mismatch_between(engine(8, **options), engine(4, **options)) is None
    assert mismatch_between(engine(1, **options), engine(4, **options)) is None


@pytest.mark.parametrize(
    "options", [{"model": model_config(use_mla=True)}, {"model": model_config(), "shards": 1}], ids=["mla", "indexer"]
)
def test_a_layer_that_every_rank_copies(options):
    assert mismatch_between(engine(2, heads=1, **options), engine(4, heads=1, **options)) is None


# What the bytes mean


@pytest.mark.parametrize(
    ("produced", "consumed", "reason"),
    [
        ({"dtypes": ["fp8_e4m3"]}, {"dtypes": ["fp8_e5m2"]}, differs("kv_cache_dtype", "fp8_e4m3", "fp8_e5m2")),
        (
            {"dtypes": ["fp8"], "platform": Platform(is_fnuz=True)},
            {"dtypes": ["fp8"]},
            "kv_cache_dtype is fp8_e4m3_fnuz on",
        ),
        ({"dtypes": ["nvfp4"], "platform": Platform(generation=10)}, {"dtypes": ["nvfp4"]}, "is nvfp4_sm100 on"),
        ({"dtypes": ["fp8", "auto", "fp8"]}, {"dtypes": ["fp8", "fp8", "auto"]}, differs("layers", "0,2", "0,1")),
        ({"dtypes": ["fp8", "auto"]}, {"dtypes": ["fp8", "fp8"]}, "the producer has 2 kinds of KV layer"),
        ({"scales": [0.5]}, {}, differs("kv_scales", "0.5,0.5", "unset")),
        ({}, {"backend": "TRITON_ATTN"}, differs("attention_backend", "FLASH_ATTN", "TRITON_ATTN")),
        ({"isa": "amx"}, {"isa": "vec"}, differs("attention_backend", "FLASH_ATTN:amx", "FLASH_ATTN:vec")),
        ({"weights": "v1"}, {"weights": "v2"}, differs("weights", "v1", "v2")),
        ({"load_format": "dummy"}, {}, "weights is dummy on"),
    ],
)
def test_a_difference_in_format_is_named(produced, consumed, reason):
    assert reason in mismatch_between(engine(2, **produced), engine(1, **consumed))


@pytest.mark.parametrize(
    ("produced", "consumed"),
    [(["fp8"], ["fp8_e4m3"]), (["auto"], ["bfloat16"]), (["fp8", "auto"], ["fp8", "auto"])],
    ids=str,
)
def test_two_names_for_one_dtype(produced, consumed):
    assert mismatch_between(engine(2, dtypes=produced), engine(1, dtypes=consumed)) is None


def test_scales_for_each_head_do_not_keep_ranks_apart():
    model = model_config(config={"quantization_config": {"kv_cache_scheme": {"strategy": "attn_head"}}})
    assert mismatch_between(engine(4, model=model, scales=[0.5, 0.25]), engine(8, model=model, scales=[0.5])) is None


# The model

LONG_ROPE = {"rope_parameters": {"long_factor": [2.0] * 64}, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("produced", "consumed", "reason"),
    [
        ({}, {"config": {"rope_parameters": {"rope_theta": 5e5}}}, differs("rope_theta", 10000, 500000)),
        ({}, {"config": {"rope_parameters": {"rope_theta": 1e4, "factor": 4}}}, "{factor:4} on the consumer"),
        ({}, {"config": {"sliding_window": 128}}, differs("sliding_window", "unset", 128)),
        ({}, {"config": {"hidden_act": "gelu"}}, "config is "),
        ({}, {"quantization": "fp8"}, differs("quantization", "unset", "fp8")),
        ({"quantization_config": {"ignore": ["a"]}}, {"quantization_config": {}}, "quantization_config is {ignore:"),
        ({}, {"dtype": torch.float16}, differs("dtype", "bfloat16", "float16")),
        ({"folder": "a/b", "revision": "v1"}, {"folder": "a/b"}, differs("weights", "a/b@v1", "a/b@main")),
        ({"model_weights": "s3://a"}, {"model_weights": "s3://b's"}, "weights is s3://a@main on"),
        ({"config": LONG_ROPE}, {"config": LONG_ROPE, "max_model_len": 8192}, "long_rope is max_model_len_up_to_4096"),
    ],
)
def test_a_difference_in_the_model_is_named(produced, consumed, reason):
    assert reason in mismatch_between(engine(model=model_config(**produced)), engine(model=model_config(**consumed)))


def test_one_checkpoint_from_other_paths_files_and_settings(tmp_path):
    gptq = {"quantization_config": {"quant_method": "gptq"}}
    one = model_config(write_checkpoint(tmp_path / "a"), config=gptq | {"_name_or_path": "a"}, quantization="gptq")
    other = model_config(
        write_checkpoint(tmp_path / "b", files=2),
        config=gptq | {"_name_or_path": "b", "transformers_version": "9", "eos_token_id": 3, "max_model_len": 99},
        quantization="gptq_marlin",
        max_model_len=99,
        revision="v1",
    )
    (tmp_path / "b" / "left-over.safetensors").write_bytes(b"The index does not list this.")
    assert mismatch_between(engine(2, model=one), engine(4, model=other)) is None


@pytest.mark.parametrize("changed", ["layers.0.weight", "layers.1.k_scale"])
def test_other_weights_under_one_config(tmp_path, changed):
    one, other = write_checkpoint(tmp_path / "a"), write_checkpoint(tmp_path / "b", changed=changed)
    assert mismatch_between(engine(model=model_config(one)), engine(model=model_config(other))).startswith(
        "weights is "
    )


def test_weights_in_another_format_or_damaged(tmp_path):
    def weights(name, file, data):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_bytes(data)
        return model_facts(model_config(tmp_path / name), Plain(load_format="auto", download_dir=None))["weights"]

    first = weights("a", "pytorch_model.bin", bytes(2**21))
    assert first == weights("b", "pytorch_model.bin", bytes(2**21)) != weights("c", "pytorch_model.bin", b"1" * 2**21)
    assert weights("d", "model.safetensors", b"damaged") == "unread@main"


def test_a_revision_in_the_hugging_face_cache_equals_its_local_copy(tmp_path):
    def weights(model, revision=None):
        return model_facts(model_config(model, revision=revision), Plain(load_format="auto", download_dir=tmp_path))

    repository = tmp_path / "models--org--model"
    write_checkpoint(repository / "snapshots/aaa")
    write_checkpoint(repository / "snapshots/bbb", changed="layers.0.weight")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("aaa")
    assert weights(write_checkpoint(tmp_path / "copy")) == weights("org/model") == weights("org/model", "aaa")
    assert weights("org/model") != weights("org/model", "bbb")


# The request


def label(**fields):
    defaults = {
        "prompt_token_ids": None,
        "prompt_embeds": None,
        "lora_request": None,
        "mm_features": [],
        "prompt_is_token_ids": None,
    }
    return label_of(
        Plain(num_prompt_tokens=2, **defaults | fields), Plain(model_config=Plain(served_model_name="served"))
    )


def test_prompt_embeddings_enter_the_label():
    ones = torch.ones(2, 4, dtype=torch.bfloat16)
    assert label(prompt_embeds=ones) == label(prompt_embeds=ones.clone()) != label(prompt_embeds=ones * 2)


def test_an_adapter_is_known_by_its_weights_and_scaling_and_not_its_path(tmp_path):
    def with_adapter(name, alpha=16, **options):
        folder = write_checkpoint(tmp_path / name, **options)
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": alpha}))
        return label(lora_request=Plain(lora_name="sql", lora_path=str(folder)))

    first = with_adapter("a")
    assert first == with_adapter("b") and "of served with adapter sql" in first
    assert len({first, with_adapter("c", alpha=32), with_adapter("d", changed="layers.0.weight")}) == 3
