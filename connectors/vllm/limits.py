"""Refuses, at start-up, an engine whose settings the connector cannot serve."""

from typing import Any

from ..common.settings import Settings


def check_engine(config: Any, settings: Settings) -> None:
    """Raise `ValueError`, naming the setting, if vLLM's `VllmConfig` is not supported."""
    for kind in ("prefill_context", "decode_context"):
        if getattr(config.parallel_config, f"{kind}_parallel_size") > 1:
            raise ValueError(f"kvratchet's connector needs {kind}_parallel_size to be 1")
    # vLLM 0.32 does not ask a connector whether it supports this.
    if config.model_config.enable_sleep_mode:
        raise ValueError("kvratchet's connector needs enable_sleep_mode to be off, since sleep unmaps the KV cache")
    if config.attention_config.hisparse_config is not None:
        raise ValueError("kvratchet's connector needs hisparse_config to be unset, since it keeps KV on the host")
    if config.cache_config.use_replayssm:
        raise ValueError("kvratchet's connector needs use_replayssm to be off, since it keeps state outside the cache")
    if settings.coordinator and config.kv_transfer_config.kv_role == "kv_both":
        raise ValueError('with a "coordinator", kv_role must be kv_producer or kv_consumer')
