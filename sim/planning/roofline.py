"""Estimates timings and KV capacity from a Hugging Face `config.json` and a GPU's published specifications."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct

from ..inputs import File, InputError, read_settings
from .scenario import MAX_BLOCKS, Estimate, Gpu, Model

_GPU_SPECS = {
    "A100": (312, 2039, 80, 300),
    "H100": (989, 3350, 80, 450),
    "H200": (989, 4800, 141, 450),
    "L40S": (362, 864, 48, 32),
    "MI300X": (1307, 5300, 192, 448),
    "RTX-4090": (165, 1008, 24, 32),
    "RTX-PRO-6000": (504, 1792, 96, 64),
}
"""The specifications of the known GPUs, in the order of the fields of `Gpu`."""
GPUS = {name: Gpu(**dict(zip(Gpu.__struct_fields__, figures, strict=True))) for name, figures in _GPU_SPECS.items()}

# Good kernels reach these shares of the peak speeds. They are rules of thumb, not fitted to measurements.
_COMPUTE_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.7, 0.8, 0.5
_USABLE_MEMORY_SHARE, _WORKING_BYTES = 0.9, 2e9
_VALUE_BYTES = 2
"""The size of one value of KV or of activations."""

_Size = Annotated[int, msgspec.Meta(ge=1, le=10**7)]
_MaybeSize = Annotated[int, msgspec.Meta(ge=0, le=10**7)] | None


class _Quantization(Struct):
    bits: _Size | None = None
    quant_method: str = ""


class _Config(Struct):
    """The fields of a Hugging Face `config.json` that the estimate uses."""

    hidden_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _MaybeSize = None
    num_key_value_heads: _MaybeSize = None
    head_dim: _MaybeSize = None
    tie_word_embeddings: bool = False
    quantization_config: _Quantization | None = None
    # Each family of mixture-of-experts models has its own names for these.
    num_local_experts: _MaybeSize = None
    num_experts: _MaybeSize = None
    n_routed_experts: _MaybeSize = None
    n_shared_experts: _MaybeSize = None
    num_experts_per_tok: _MaybeSize = None
    moe_intermediate_size: _MaybeSize = None
    first_k_dense_replace: _MaybeSize = None
    # Only models with latent attention have these.
    kv_lora_rank: _MaybeSize = None
    qk_rope_head_dim: _MaybeSize = None


class Architecture(NamedTuple):
    """The sizes of a model that decide its speed and its use of memory."""

    layers: int
    hidden: int
    attention_width: int
    """The number of attention heads times the size of one."""
    kv_heads: int
    kv_bytes_per_token: int
    weight_bytes: float
    read_bytes: float
    """The bytes of weights that a step reads, if its batch reaches every expert."""
    active_parameters: int
    """The parameters that each token passes through, without the output head."""
    head_parameters: int
    """The parameters of the output head."""


def read_architecture(path: File) -> Architecture:
    """Read a model's `config.json`. Raises `InputError` unless the model is Llama-like."""
    text = read_settings(path)
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        fields |= msgspec.convert(fields.get("text_config", {}), dict[str, Any])
        config = msgspec.convert(fields, _Config, strict=False)  # Not strict, so that 4.0 is read as 4.
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(path, None, f"not the config.json of a Llama-like model: {error}") from None
    bits = 16
    if quantization := config.quantization_config:
        bits = quantization.bits or {"fp8": 8, "mxfp4": 4}.get(quantization.quant_method)
    if bits is None:
        raise InputError(path, None, 'its weights are quantized in an unknown way: add "bits" to quantization_config')
    return _architecture(config, bits / 8)


def _architecture(c: _Config, bytes_per_weight: float) -> Architecture:
    layers, hidden, heads = c.num_hidden_layers, c.hidden_size, c.num_attention_heads
    head_size, kv_heads = c.head_dim or hidden // heads, c.num_key_value_heads or heads
    kv_width = 2 * kv_heads * head_size
    if c.kv_lora_rank:
        kv_heads, kv_width = 1, c.kv_lora_rank + (c.qk_rope_head_dim or 0)
    experts = c.num_local_experts or c.num_experts or c.n_routed_experts or 0
    dense_layers = min(layers, c.first_k_dense_replace or 0) if experts else layers
    dense = 3 * hidden * (c.intermediate_size or 4 * hidden)
    expert = 3 * hidden * c.moe_intermediate_size if c.moe_intermediate_size else dense

    def parameters(routed: int) -> int:
        """Count the parameters of all layers, with this many routed experts in each layer that has experts."""
        mixtures = (layers - dense_layers) * (routed + (c.n_shared_experts or 0)) * expert
        return layers * hidden * (2 * heads * head_size + kv_width) + dense_layers * dense + mixtures

    head = c.vocab_size * hidden
    read_bytes = parameters(experts) * bytes_per_weight + head * _VALUE_BYTES
    weight_bytes = read_bytes + (0 if c.tie_word_embeddings else head * _VALUE_BYTES)
    kv_bytes, active = layers * kv_width * _VALUE_BYTES, parameters(c.num_experts_per_tok or 1)
    return Architecture(layers, hidden, heads * head_size, kv_heads, kv_bytes, weight_bytes, read_bytes, active, head)


def estimate_timing(model: Architecture, gpu: Gpu, gpus: int) -> Estimate:
    """Estimate the timing of a worker that splits the model over `gpus` GPUs by tensor parallelism.

    A step reads the weights and its sequences' KV once, and does two operations for each token and parameter.
    """
    operation_ms = 1000 / (gpus * gpu.teraflops * 1e12 * _COMPUTE_SHARE)
    byte_ms = 1000 / (gpu.memory_gigabytes_per_second * 1e9 * _MEMORY_SHARE)
    # Each layer has two all-reduces, and each of those sends all but one GPU's part twice.
    reduced_bytes = model.layers * 4 * model.hidden * _VALUE_BYTES * (gpus - 1) / gpus
    link_ms = reduced_bytes * 1000 / (gpu.link_gigabytes_per_second * 1e9 * _LINK_SHARE)
    token_ms = 2 * model.active_parameters * operation_ms + link_ms
    return Estimate(
        step_ms=model.read_bytes / gpus * byte_ms,
        prefill_token_ms=token_ms,
        sequence_ms=token_ms + 2 * model.head_parameters * operation_ms,
        context_token_ms=model.kv_bytes_per_token / min(gpus, model.kv_heads) * byte_ms,
        attention_pair_ms=4 * model.layers * model.attention_width * operation_ms,
    )


def blocks_that_fit(model: Architecture, gpu: Gpu, gpus: int, kv: Model) -> int:
    """Return how many KV blocks fit in a worker beside the weights. Raises `ValueError` if none does."""
    usable = gpu.memory_gib * 2**30 * _USABLE_MEMORY_SHARE - _WORKING_BYTES
    blocks = (usable - model.weight_bytes / gpus) * min(gpus, model.kv_heads) // kv.block_bytes
    if blocks < 1:
        room = f"{gpus} of these GPUs can use {gpus * usable / 1e9:.0f} GB"
        raise ValueError(f"the weights take {model.weight_bytes / 1e9:.0f} GB, and {room}: raise gpus")
    return min(int(blocks), MAX_BLOCKS)
