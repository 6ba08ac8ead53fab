"""Labels a room with everything that a request's KV depends on, so that a room between two different requests fails."""

import hashlib
from collections.abc import Iterator
from typing import Any, cast

import msgspec
import torch
import xxhash

from ..common.models import LONGEST_NAME, adapter_label


def label_of(request: Any, config: Any, resets: int = 0) -> str:
    """Return the label of a vLLM `Request`. The model's and adapter's names are in clear, for a failure to quote.

    Args:
        config: vLLM's `VllmConfig`.
        resets: How often vLLM has reset the connector's cache, as it does for new weights.
    """
    model = config.model_config.served_model_name
    media = [[item.mm_position.offset, _media_identity(item, config)] for item in request.mm_features]
    embeddings = None if request.prompt_embeds is None else _tensor_digest(request.prompt_embeds)
    tokens = [list(request.prompt_token_ids or ()), request.prompt_is_token_ids]
    prompt = hashlib.sha256(msgspec.msgpack.encode([model, media, embeddings, tokens]))
    label = f"{request.num_prompt_tokens}-tokens-{prompt.hexdigest()[:16]} of {model[-LONGEST_NAME:]}"
    if resets:
        label += f" after cache reset {resets}"
    if lora := request.lora_request:
        label += adapter_label(lora.lora_name, lora.lora_path)
    return label


def _media_identity(item: Any, config: Any) -> str:
    """Return text that stands for an image, a video or a sound, which is a `MultiModalFeatureSpec`.

    vLLM's own hash depends on the model's path, and is only a counter if both of its caches are off. So the model's
    inputs are digested, where the scheduler has them.
    """
    inputs: dict[str, Any] = item.data.get_data() if item.data else {}
    # An item that one renderer has prepared has the same hash on both engines, and the consumer may lack its inputs.
    if not inputs or "address" in inputs or getattr(item, "skip_mm_cache", False):
        return item.mm_hash or item.identifier
    # A sound's spectrum may differ in its last bits between two processors.
    if item.modality == "audio" and _hashes_media(config):
        return item.mm_hash or item.identifier
    return " ".join(f"{name} {' '.join(_digests(value))}" for name, value in sorted(inputs.items()))


def _hashes_media(config: Any) -> bool:
    has_processor_cache = config.model_config.multimodal_config.mm_processor_cache_gb > 0
    return has_processor_cache or config.cache_config.enable_prefix_caching


def _digests(value: Any) -> Iterator[str]:
    """Yield a digest of each tensor in nested lists."""
    if isinstance(value, list | tuple):
        for each in cast(list[Any], value):
            yield from _digests(each)
    else:
        yield _tensor_digest(value) if hasattr(value, "detach") else repr(value)


def _tensor_digest(tensor: Any) -> str:
    contents = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(contents.data)}"
