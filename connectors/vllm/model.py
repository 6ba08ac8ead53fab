"""Describes the model that an engine runs, as far as its KV depends on it. Paths and sizes of caches are left out."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, cast

from .checkpoints import find_checkpoint, weights_digest
from .facts import Facts, digest

_IRRELEVANT = re.compile(
    r"_.*|name_or_path|auto_map|transformers(_\w+)?_version|(torch_)?dtype|max_model_len|use_cache"
    r"|return_dict|output_attentions|output_hidden_states|(bos|eos|pad)_token_id"
    r"|id2label|label2id|initializer_range|\w*dropout\w*|\w*pdrop"
)
"""Keys of a model's config that tell where it came from, or how to train or stop it.

`dtype` is compared as it was loaded, and some models copy the engine's `max_model_len` into their config.
"""
_SHOWN = ("model_type", "num_hidden_layers", "num_key_value_heads", "rms_norm_eps", "sliding_window")
"""Keys whose values a refusal quotes. The others only enter a digest."""
_PER_RANK_FORMATS = ("sharded_state", "runai_streamer_sharded")
"""Load formats whose files depend on the number of ranks, so that their digests cannot be compared."""


def model_facts(model: Any, load: Any, weights: str | None = None) -> Facts:
    """Return the facts of vLLM's `ModelConfig` and `LoadConfig`. `weights` is a label in place of their digest."""
    config, text = _plain(model.hf_config), _plain(model.hf_text_config)
    rope = dict(text.get("rope_parameters") or text.get("rope_scaling") or {})
    facts = {
        "weights": weights or _weights(model, load),
        "dtype": str(model.dtype).removeprefix("torch."),
        # vLLM renames a checkpoint's method after the kernel that this GPU has, as from gptq to gptq_marlin.
        "quantization": config.get("quantization_config", {}).get("quant_method") or model.quantization,
        "quantization_config": _plain(getattr(model, "quantization_config", None)),
        **{key: text.get(key) for key in _SHOWN},
        "rope_theta": rope.pop("rope_theta", text.get("rope_theta")),
        "rope_scaling": None if rope in ({}, {"rope_type": "default"}) else rope,
        "long_rope": _long_rope(rope, text, model.max_model_len),
        "config": digest(json.dumps(config, sort_keys=True).encode()),
    }
    return {field: _text(value) for field, value in facts.items() if value is not None}


def adapter_identity(path: str) -> str:
    """Return text that identifies a LoRA adapter: its weights' digest and its scaling, or else its path."""
    folder = find_checkpoint(path)
    if folder is None or (weights := weights_digest(folder)) is None:
        return path
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        return f"{weights} {_plain([config.get('r'), config.get('lora_alpha')])} {bool(config.get('use_rslora'))}"
    except (OSError, ValueError, AttributeError):
        return weights


def _weights(model: Any, load: Any) -> str:
    """Return a digest of the model's weights or, if they cannot be read, their origin and revision."""
    if load.load_format == "dummy":
        return "dummy"
    source = model.model_weights or model.model
    checkpoint = find_checkpoint(source, model.revision, load.download_dir)
    if checkpoint and load.load_format not in _PER_RANK_FORMATS and (found := weights_digest(checkpoint)):
        return found
    # A local path says nothing about its contents, but a URL or a model's name does.
    origin = "unread" if os.path.exists(source) else source
    return f"{origin}@{getattr(model.revision, 'resolved', None) or model.revision or 'main'}"


def _long_rope(rope: Mapping[str, Any], config: Mapping[str, Any], max_model_len: int) -> str | None:
    """Return which of LongRoPE's two sets of factors rotates the keys, or None without LongRoPE.

    vLLM picks the set by `max_model_len`, which otherwise does not affect the KV.
    """
    original = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
    if "long_factor" not in rope or original is None:
        return None
    return f"max_model_len_{'above' if max_model_len > original else 'up_to'}_{original}"


def _plain(value: Any) -> Any:
    """Return a config as JSON values, without irrelevant or unset keys, so that equal configs are written alike."""
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        items = cast(Mapping[Any, Any], value).items()
        return {str(k): _plain(v) for k, v in items if v is not None and not _IRRELEVANT.fullmatch(str(k))}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in cast(list[Any], value)]
    if isinstance(value, set | frozenset):
        return sorted(map(str, cast(set[Any], value)))
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | int | float | None):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, separators=(",", ":")).replace('"', "")
