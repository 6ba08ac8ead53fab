"""Labels a room with everything that a request's KV depends on, so that a room between two different requests fails."""

import hashlib
import os
from functools import lru_cache
from typing import Any

import msgspec

from .facts import digest
from .model import adapter_identity

_LONGEST_NAME = 200


def label_of(request: Any, model: str) -> str:
    """Return the label of a vLLM `Request`. The model's and adapter's names are in clear, for a failure to quote."""
    media = [feature.identifier for feature in request.mm_features]
    prompt = hashlib.sha256(msgspec.msgpack.encode([model, media, list(request.prompt_token_ids or ())]))
    if (embeddings := request.prompt_embeds) is not None:
        prompt.update(msgspec.msgpack.encode(getattr(request, "prompt_is_token_ids", None)))
        prompt.update(embeddings.detach().cpu().float().contiguous().numpy())
    label = f"{request.num_prompt_tokens}-tokens-{prompt.hexdigest()[:16]} of {model[-_LONGEST_NAME:]}"
    if lora := request.lora_request:
        adapter = _adapter_digest(lora.lora_path, _last_change(lora.lora_path))
        label += f" with adapter {lora.lora_name[:_LONGEST_NAME]} {adapter}"
    return label


def _last_change(folder: str) -> int:
    """Return when a file in the folder last changed, in nanoseconds, or 0 if the folder cannot be read."""
    try:
        with os.scandir(folder) as entries:
            return max((entry.stat().st_ctime_ns for entry in entries), default=0)
    except (OSError, ValueError):
        return 0


@lru_cache(maxsize=4096)
def _adapter_digest(path: str, last_change: int) -> str:
    """Return a digest of an adapter. `last_change` only keys the cache, since vLLM can reload the same path."""
    return digest(adapter_identity(path).encode(errors="backslashreplace"))
