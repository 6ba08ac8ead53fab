"""Refuses, at start-up, an engine whose settings the connector cannot serve."""

from typing import Any

from .settings import Settings


def check_engine(config: Any, settings: Settings) -> None:
    """Raise `ValueError`, naming the setting, if vLLM's `VllmConfig` is not supported."""
    parallel = config.parallel_config
    for kind in ("pipeline", "prefill_context", "decode_context"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            raise ValueError(f"kvratchet's connector needs {kind}_parallel_size to be 1")
    # vLLM 0.32 does not ask a connector whether it supports this.
    if config.model_config.enable_sleep_mode:
        raise ValueError("kvratchet's connector needs enable_sleep_mode to be off, since sleep unmaps the KV cache")
    if settings.coordinator and config.kv_transfer_config.kv_role == "kv_both":
        raise ValueError('with a "coordinator", kv_role must be kv_producer or kv_consumer')
    # vLLM tells each replica of a model without experts that the size is 1, but leaves it its index.
    if settings.coordinator and (parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0):
        raise ValueError('with a "coordinator", start an engine for each replica, in place of data_parallel_size')
