"""Describes the model that an engine runs, as far as its KV depends on it. Paths and sizes of caches are left out."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, cast

from .checkpoints import find_checkpoint, weights_digest
from .facts import Facts, digest

LONGEST_NAME = 200
"""How much of a model's or an adapter's name goes into a room's label."""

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


def config_facts(whole: Any, text_model: Any, max_model_len: int) -> dict[str, Any]:
    """Return the facts of a model's config, and of the config of its text model. Pass them to `as_facts`."""
    config, text = _plain(whole), _plain(text_model)
    rope = dict(text.get("rope_parameters") or text.get("rope_scaling") or {})
    return {
        "quantization": config.get("quantization_config", {}).get("quant_method"),
        **{key: text.get(key) for key in _SHOWN},
        "rope_theta": rope.pop("rope_theta", text.get("rope_theta")),
        "rope_scaling": None if rope in ({}, {"rope_type": "default"}) else rope,
        "long_rope": _long_rope(rope, text, max_model_len),
        "config": digest(json.dumps(config, sort_keys=True).encode()),
    }


def as_facts(values: Mapping[str, Any]) -> Facts:
    """Return the values as text, without those that are None."""
    return {field: _text(_plain(value)) for field, value in values.items() if value is not None}


def weights_identity(source: str, revision: Any, cache: str | None, load_format: str) -> str:
    """Return a digest of a model's weights or, if they cannot be read, their origin and revision."""
    if load_format == "dummy":
        return "dummy"
    checkpoint = find_checkpoint(source, revision, cache)
    if checkpoint and load_format not in _PER_RANK_FORMATS and (found := weights_digest(checkpoint)):
        return found
    # A local path says nothing about its contents, but a URL or a model's name does.
    origin = "unread" if os.path.exists(source) else source
    return f"{origin}@{getattr(revision, 'resolved', None) or revision or 'main'}"


def adapter_label(name: str, path: str) -> str:
    """Return the end of the label of a room whose request uses this LoRA adapter."""
    return f" with adapter {name[:LONGEST_NAME]} {_adapter_digest(path, _last_change(path))}"


def _last_change(folder: str) -> int:
    """Return when a file in the folder last changed, in nanoseconds, or 0 if the folder cannot be read."""
    try:
        with os.scandir(folder) as entries:
            return max((entry.stat().st_ctime_ns for entry in entries), default=0)
    except (OSError, ValueError):
        return 0


@lru_cache(maxsize=4096)
def _adapter_digest(path: str, last_change: int) -> str:
    """Return a digest of an adapter. `last_change` only keys the cache, since an engine can reload the same path."""
    return digest(adapter_identity(path).encode(errors="backslashreplace"))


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


def _long_rope(rope: Mapping[str, Any], config: Mapping[str, Any], max_model_len: int) -> str | None:
    """Return which of LongRoPE's two sets of factors rotates the keys, or None without LongRoPE.

    An engine picks the set by `max_model_len`, which otherwise does not affect the KV.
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
