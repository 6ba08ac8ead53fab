"""Describes the model that an SGLang server runs, and labels its requests, as far as their KV depends on them."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

from array import array
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_server_args
from xxhash import xxh3_64_hexdigest

from ..common.facts import Facts, digest
from ..common.models import adapter_label, as_facts, config_facts, weights_identity


def model_facts(model: Any, weights: str | None) -> Facts:
    """Return the facts of SGLang's `ModelConfig`. `weights` is a label in place of their digest."""
    given = get_server_args().resolved_dict()
    source, scales = getattr(model, "model_weights", None) or model.model_path, given["quantization_param_path"]
    facts = {
        "weights": weights or weights_identity(source, given["revision"], given["download_dir"], given["load_format"]),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_scales": scales and digest(Path(scales).read_bytes()),
        **config_facts(model.hf_config, model.hf_text_config, model.context_len),
    }
    # SGLang renames a checkpoint's method after the kernel that this GPU has, as from gptq to gptq_marlin.
    return as_facts(facts | {"quantization": facts["quantization"] or model.quantization})


def label_of(req: Any, model_runner: Any) -> str:
    """Return a label for a request's room, so that a room between two different prompts fails."""
    # In the padded prompt, the tokens of an image are made from a hash that may differ between two servers.
    tokens = xxh3_64_hexdigest(array("q", req.origin_input_ids_unpadded).tobytes())
    label = f"{len(req.origin_input_ids)}-tokens-{tokens}"
    if req.lora_id is not None and (adapter := model_runner.lora_manager.lora_refs.get(req.lora_id)):
        label += adapter_label(adapter.lora_name, adapter.lora_path)
    return label
