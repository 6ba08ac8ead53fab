"""Describes the model that a vLLM engine runs, as far as its KV depends on it."""

from typing import Any

from ..common.facts import Facts
from ..common.models import as_facts, config_facts, weights_identity


def model_facts(model: Any, load: Any, weights: str | None = None) -> Facts:
    """Return the facts of vLLM's `ModelConfig` and `LoadConfig`. `weights` is a label in place of their digest."""
    source = model.model_weights or model.model
    facts = {
        "weights": weights or weights_identity(source, model.revision, load.download_dir, load.load_format),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": getattr(model, "quantization_config", None),
        **config_facts(model.hf_config, model.hf_text_config, model.max_model_len),
    }
    # vLLM renames a checkpoint's method after the kernel that this GPU has, as from gptq to gptq_marlin.
    return as_facts(facts | {"quantization": facts["quantization"] or model.quantization})
