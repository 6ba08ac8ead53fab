"""Describes the model that a vLLM engine runs, as far as its KV depends on it."""

import os
from typing import Any

from ..common.checkpoints import find_checkpoint, weights_digest
from ..common.facts import Facts
from ..common.models import as_facts, config_facts

_PER_RANK_FORMATS = ("sharded_state", "runai_streamer_sharded")
"""Load formats whose files depend on the number of ranks, so that their digests cannot be compared."""


def model_facts(model: Any, load: Any, weights: str | None = None) -> Facts:
    """Return the facts of vLLM's `ModelConfig` and `LoadConfig`. `weights` is a label in place of their digest."""
    facts = {
        "weights": weights or _weights(model, load),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": getattr(model, "quantization_config", None),
        **config_facts(model.hf_config, model.hf_text_config, model.max_model_len),
    }
    # vLLM renames a checkpoint's method after the kernel that this GPU has, as from gptq to gptq_marlin.
    return as_facts(facts | {"quantization": facts["quantization"] or model.quantization})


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
