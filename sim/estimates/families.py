"""Reads the architecture from the fields of a Hugging Face `config.json`, for each family of models that we know."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .architecture import Architecture, Attention, Experts, Recurrence

_Size = Annotated[int, msgspec.Meta(ge=1, le=10**7)]
_Layers = Annotated[int, msgspec.Meta(ge=1, le=10**4)]
_MaybeSize = Annotated[int, msgspec.Meta(ge=0, le=10**7)] | None
_STATE_BYTES, _CONVOLUTION_BYTES = 4, 2
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


class _Config(Struct, kw_only=True):
    """The fields that most families share."""

    model_type: str = ""
    hidden_size: _Size
    num_hidden_layers: _Layers
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _MaybeSize = None
    num_key_value_heads: _MaybeSize = None
    head_dim: _MaybeSize = None
    tie_word_embeddings: bool | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=0)] | None = None
    layer_types: list[str] | None = None
    sliding_window: _MaybeSize = None
    use_sliding_window: bool = True
    max_window_layers: _MaybeSize = None
    # Each family with experts has its own names for these.
    num_local_experts: _MaybeSize = None
    num_experts: _MaybeSize = None
    n_routed_experts: _MaybeSize = None
    num_experts_per_tok: _MaybeSize = None
    top_k_experts: _MaybeSize = None
    moe_intermediate_size: _MaybeSize = None
    n_shared_experts: _MaybeSize = None
    shared_expert_intermediate_size: _MaybeSize = None
    first_k_dense_replace: _MaybeSize = None
    decoder_sparse_step: _MaybeSize = None
    interleave_moe_layer_step: _MaybeSize = None
    mlp_only_layers: list[int] | None = None
    # Only models with latent attention have these.
    kv_lora_rank: _MaybeSize = None
    q_lora_rank: _MaybeSize = None
    qk_rope_head_dim: _MaybeSize = None
    qk_nope_head_dim: _MaybeSize = None
    v_head_dim: _MaybeSize = None
    index_topk: _MaybeSize = None
    index_head_dim: _MaybeSize = None
    index_n_heads: _MaybeSize = None

    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def gated(self, width: int | None) -> int:
        """Return the parameters of a gated feed-forward layer of this width, which has three matrices."""
        return 3 * self.hidden_size * (width or 0)

    def count_layer_types(self, default: Callable[[int], str], *known: str) -> Counter[str]:
        types = self.layer_types or [default(layer) for layer in range(self.num_hidden_layers)]
        if unknown := sorted(set(types) - set(known)):
            raise ValueError(f"its layer_types has {unknown[0]!r}")
        return Counter(types)


def _grouped_attention(c: _Config, layers: int, kv_heads: int | None = None, size: int | None = None) -> Attention:
    heads, size = c.num_attention_heads, size or c.head_size()
    kv_heads = kv_heads or c.num_key_value_heads or heads
    return Attention(
        layers=layers,
        parameters=2 * c.hidden_size * (heads + kv_heads) * size,
        heads=heads,
        kv_heads=kv_heads,
        kv_values=2 * kv_heads * size,
        prefill_width=2 * size,
        decode_width=2 * size,
    )


def _sliding_attention(c: _Config, layers: int) -> Attention:
    if layers and not c.sliding_window:
        raise ValueError("it has sliding layers, and no sliding_window")
    return replace(_grouped_attention(c, layers), reach=c.sliding_window, is_sliding=True)


def _latent_attention(c: _Config, latent: int) -> Attention:
    hidden, heads, rope = c.hidden_size, c.num_attention_heads, c.qk_rope_head_dim or 0
    plain = c.qk_nope_head_dim or c.head_size()
    value, query_input, index_heads = c.v_head_dim or plain, c.q_lora_rank or hidden, c.index_n_heads or 0
    query = hidden * (c.q_lora_rank or 0) + query_input * heads * (plain + rope)
    index = (query_input * index_heads + hidden) * (c.index_head_dim or 0)
    return Attention(
        layers=c.num_hidden_layers,
        parameters=query + hidden * (latent + rope) + latent * heads * (plain + value) + heads * value * hidden + index,
        heads=heads,
        kv_heads=1,
        kv_values=latent + rope,
        prefill_width=plain + rope + value,
        decode_width=2 * latent + rope,
        reach=c.index_topk,
        index_values=c.index_head_dim or 0,
        index_heads=index_heads,
        is_latent=True,
    )


def _with_feed_forward(c: _Config, *attention: Attention, dense_width: int | None = None) -> Architecture:
    """Return a model that has a gated feed-forward layer, with or without experts, in each of its layers."""
    layers, count = c.num_hidden_layers, c.num_local_experts or c.num_experts or c.n_routed_experts or 0
    step, dense_only = c.decoder_sparse_step or c.interleave_moe_layer_step or 1, set(c.mlp_only_layers or ())
    later_layers = range(c.first_k_dense_replace or 0, layers) if count else ()
    sparse = sum((layer + 1) % step == 0 and layer not in dense_only for layer in later_layers)
    dense, expert = c.gated(dense_width or c.intermediate_size), c.gated(c.moe_intermediate_size or c.intermediate_size)
    active = c.num_experts_per_tok or c.top_k_experts or 0
    if (sparse < layers and not dense) or (sparse and not expert):
        raise ValueError("it has no intermediate_size")
    if sparse and not 0 < active <= count:
        raise ValueError(f"its num_experts_per_tok is not from 1 to {count}")
    shared = (c.n_shared_experts or 0) * expert + c.gated(c.shared_expert_intermediate_size)
    experts = Experts(layers=sparse, count=count, active=active, parameters=expert, has_shared=shared > 0)
    return Architecture(
        model_type=c.model_type,
        hidden=c.hidden_size,
        vocabulary=c.vocab_size,
        ties_embeddings=c.model_type.startswith("gemma") if c.tie_word_embeddings is None else c.tie_word_embeddings,
        attention=tuple(kind for kind in attention if kind.layers),
        feed_forward_layers=layers,
        dense_parameters=(layers - sparse) * dense + sparse * (shared + count * c.hidden_size),
        experts=experts if sparse else Experts(),
    )


def _transformer(c: _Config) -> Architecture:
    """Read a model like Llama, Mixtral or DeepSeek-V3."""
    if c.kv_lora_rank:
        return _with_feed_forward(c, _latent_attention(c, c.kv_lora_rank))
    first_sliding = (c.max_window_layers or 0) if c.sliding_window and c.use_sliding_window else c.num_hidden_layers
    types = c.count_layer_types(lambda layer: _FULL if layer < first_sliding else _SLIDING, _FULL, _SLIDING)
    return _with_feed_forward(c, _grouped_attention(c, types[_FULL]), _sliding_attention(c, types[_SLIDING]))


class _Gemma(_Config, kw_only=True):
    sliding_window_pattern: _MaybeSize = None
    global_head_dim: _MaybeSize = None
    num_global_key_value_heads: _MaybeSize = None
    attention_k_eq_v: bool = False
    hidden_size_per_layer_input: _MaybeSize = None
    num_kv_shared_layers: _MaybeSize = None


def _gemma(c: _Gemma) -> Architecture:
    for field in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(c, field):
            raise ValueError(f"it uses {field}")
    period = c.sliding_window_pattern or (2 if c.model_type == "gemma2" else 6)
    types = c.count_layer_types(lambda layer: _SLIDING if (layer + 1) % period else _FULL, _FULL, _SLIDING)
    full = _grouped_attention(c, types[_FULL], c.num_global_key_value_heads, c.global_head_dim)
    if c.attention_k_eq_v:  # One matrix gives the keys and the values, but both are cached.
        full = replace(full, parameters=full.parameters - c.hidden_size * full.kv_values // 2)
    # A layer with experts keeps its dense feed-forward layer beside them.
    c = replace(c, shared_expert_intermediate_size=c.intermediate_size)
    return _with_feed_forward(c, full, _sliding_attention(c, types[_SLIDING]))


class _Llama4(_Config, kw_only=True):
    intermediate_size_mlp: _Size
    attention_chunk_size: _MaybeSize = None


def _llama4(c: _Llama4) -> Architecture:
    """Read Llama 4. Three layers in four attend within a chunk, but engines keep all of their KV by default."""
    full = _grouped_attention(c, c.num_hidden_layers // 4)
    chunked = replace(full, layers=c.num_hidden_layers - full.layers, reach=c.attention_chunk_size)
    return _with_feed_forward(replace(c, n_shared_experts=1), full, chunked, dense_width=c.intermediate_size_mlp)


class _DeltaNet(_Config, kw_only=True):
    full_attention_interval: _Size = 4
    linear_num_key_heads: _Size
    linear_num_value_heads: _Size
    linear_key_head_dim: _Size
    linear_value_head_dim: _Size
    linear_conv_kernel_dim: _Size = 4


def _delta_net(c: _DeltaNet) -> Architecture:
    """Read a model like Qwen3.5, most of whose layers have linear attention."""
    period = c.full_attention_interval
    types = c.count_layer_types(lambda layer: _LINEAR if (layer + 1) % period else _FULL, _FULL, _LINEAR)
    full = _grouped_attention(c, types[_FULL])
    gate = c.hidden_size * c.num_attention_heads * c.head_size()
    keys, values = c.linear_num_key_heads * c.linear_key_head_dim, c.linear_num_value_heads * c.linear_value_head_dim
    convolved = (2 * keys + values) * (c.linear_conv_kernel_dim - 1)
    recurrence = Recurrence(
        layers=types[_LINEAR],
        parameters=c.hidden_size * (2 * keys + 3 * values + 2 * c.linear_num_value_heads),
        heads=c.linear_num_key_heads,
        state_bytes=values * c.linear_key_head_dim * _STATE_BYTES + convolved * _CONVOLUTION_BYTES,
    )
    return replace(_with_feed_forward(c, replace(full, parameters=full.parameters + gate)), recurrence=recurrence)


class _NemotronH(_Config, kw_only=True):
    hybrid_override_pattern: Annotated[str, msgspec.Meta(max_length=10**4)]
    mamba_num_heads: _Size
    mamba_head_dim: _Size
    ssm_state_size: _Size
    n_groups: _Size = 8
    conv_kernel: _Size = 4
    attention_head_dim: _MaybeSize = None
    moe_latent_size: _MaybeSize = None
    moe_shared_expert_intermediate_size: _MaybeSize = None


def _nemotron_h(c: _NemotronH) -> Architecture:
    """Read a hybrid with Mamba. Each letter of its pattern is one layer, and its feed-forward layers have no gate."""
    layers, hidden = Counter(c.hybrid_override_pattern), c.hidden_size
    if unknown := sorted(layers.keys() - set("M*-E")):
        raise ValueError(f"its hybrid_override_pattern has {unknown[0]!r}")
    inner, projections = c.mamba_num_heads * c.mamba_head_dim, 2 * c.n_groups * c.ssm_state_size
    convolved, count = (inner + projections) * (c.conv_kernel - 1), c.n_routed_experts or 0
    if layers["E"] and not 0 < (c.num_experts_per_tok or 0) <= count:
        raise ValueError(f"its num_experts_per_tok is not from 1 to {count}")
    shared = hidden * (2 * (c.moe_shared_expert_intermediate_size or 0) + 2 * (c.moe_latent_size or 0) + count)
    expert = 2 * (c.moe_latent_size or hidden) * (c.moe_intermediate_size or 0)
    return Architecture(
        model_type=c.model_type,
        hidden=hidden,
        vocabulary=c.vocab_size,
        ties_embeddings=bool(c.tie_word_embeddings),
        attention=(_grouped_attention(c, layers["*"], size=c.attention_head_dim),) if layers["*"] else (),
        recurrence=Recurrence(
            layers=layers["M"],
            parameters=hidden * (3 * inner + projections + c.mamba_num_heads),
            heads=c.mamba_num_heads,
            state_bytes=inner * c.ssm_state_size * _STATE_BYTES + convolved * _CONVOLUTION_BYTES,
        ),
        feed_forward_layers=layers["-"] + layers["E"],
        dense_parameters=layers["-"] * 2 * hidden * (c.intermediate_size or 0) + layers["E"] * shared,
        experts=Experts(
            layers=layers["E"], count=count, active=c.num_experts_per_tok or 0, parameters=expert, has_shared=True
        ),
    )


class _Part(Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: _MaybeSize = None
    ffn_mult: Annotated[float, msgspec.Meta(ge=0, le=1000)] | None = None


class _Block(Struct):
    attention: _Part
    ffn: _Part


class _NemotronNas(_Config, kw_only=True):
    block_configs: list[_Block]


def _nemotron_nas(c: _NemotronNas) -> Architecture:
    """Read a Llama whose layers each have their own sizes, and may lack attention."""
    if any(part.replace_with_linear for block in c.block_configs for part in (block.attention, block.ffn)):
        raise ValueError("it uses replace_with_linear")
    groups = Counter(block.attention.n_heads_in_group or 1 for block in c.block_configs if not block.attention.no_op)
    widths = [2 * (block.ffn.ffn_mult or 0) * c.hidden_size / 3 for block in c.block_configs if not block.ffn.no_op]
    attention = (_grouped_attention(c, layers, c.num_attention_heads // group) for group, layers in groups.items())
    model = _with_feed_forward(c, *attention, dense_width=1)
    return replace(model, feed_forward_layers=len(widths), dense_parameters=c.gated(round(sum(widths))))


_TRANSFORMERS = """llama mistral mixtral phi3 gemma mimo gpt_oss qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe
qwen3_vl qwen3_vl_moe glm4_moe deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm_moe_dsa""".split()  # noqa: SIM905
_FAMILIES: dict[str, tuple[type[Any], Callable[[Any], Architecture]]] = {
    **dict.fromkeys(_TRANSFORMERS, (_Config, _transformer)),
    **dict.fromkeys(("gemma2", "gemma3", "gemma4"), (_Gemma, _gemma)),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), (_DeltaNet, _delta_net)),
    "llama4": (_Llama4, _llama4),
    "nemotron_h": (_NemotronH, _nemotron_h),
    "nemotron-nas": (_NemotronNas, _nemotron_nas),
}


def architecture_of(fields: dict[str, Any]) -> Architecture:
    """Return the architecture that a config's fields describe. Those of its `text_config` must be among them.

    A config without a `model_type` is read as a plain transformer, if it has no field that one lacks.

    Raises:
        ValueError: Something is not understood. The message names it.
    """
    if (model_type := str(fields.get("model_type", "")).removesuffix("_text")) in _FAMILIES:
        kind, read = _FAMILIES[model_type]
    elif model_type:
        raise ValueError(f"its model_type {model_type[:60]!r} is not known")
    elif others := [name for name in fields if name not in _OTHER_FIELDS and not name.startswith("_")]:
        raise ValueError(f"it has no model_type, and its field {others[0][:60]!r} is not known")
    else:
        kind, read = _Config, _transformer
    config = msgspec.convert(fields | {"model_type": model_type}, kind, strict=False)  # So 4.0 is read as 4.
    model = replace(read(config), context_tokens=config.max_position_embeddings)
    if not model.attention:
        raise ValueError("it has no attention layer")
    return replace(model, vision_parameters=_vision_parameters(fields.get("vision_config")))


_OTHER_FIELDS = {*_Config.__struct_fields__, "text_config", "quantization_config", "torch_dtype", "dtype"}


class _Vision(Struct):
    hidden_size: _MaybeSize = None
    intermediate_size: _MaybeSize = None
    num_hidden_layers: _MaybeSize = None
    depth: _MaybeSize = None


def _vision_parameters(fields: object) -> int:
    """Return about how many parameters a vision tower has. It is a few percent of a model at most."""
    tower = msgspec.convert(fields or {}, _Vision, strict=False)
    hidden = tower.hidden_size or 0
    return (tower.num_hidden_layers or tower.depth or 0) * hidden * (4 * hidden + 2 * (tower.intermediate_size or 0))
