"""Writes a worker's settings as the command-line flags of vLLM or SGLang."""

import json
import shlex

from ..estimates.checkpoint import Kv
from ..estimates.constants import Engine
from .candidates import Shape


def engine_flags(shape: Shape, engine: Engine, kv: Kv) -> str | None:
    """Return the flags that start such a worker, or None for an engine that takes these settings from a file."""
    write = {"vllm": _vllm_flags, "sglang": _sglang_flags}.get(engine)
    return write and shlex.join(map(str, write(shape) + ["--kv-cache-dtype", "fp8_e4m3"] * (kv == "fp8")))


def _vllm_flags(shape: Shape) -> list[object]:
    """Return the flags of `vllm serve`, whose batch limits apply to each data-parallel rank."""
    dp = shape.attention_dp
    flags: list[object] = ["--tensor-parallel-size", shape.gpus // dp]
    flags += ["--data-parallel-size", dp] * (dp > 1) + ["--enable-expert-parallel"] * (shape.expert_parallel > 1)
    flags += ["--max-num-batched-tokens", shape.max_batch_tokens // dp, "--max-num-seqs", shape.max_sequences // dp]
    if shape.role != "union":
        role = "kv_producer" if shape.role == "prefill" else "kv_consumer"
        flags += ["--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector", "kv_role": role})]
    return flags


def _sglang_flags(shape: Shape) -> list[object]:
    """Return the flags of `sglang serve`, which itself divides the GPUs and the batch limits among attention groups."""
    flags: list[object] = ["--tp-size", shape.gpus]
    flags += ["--dp-size", shape.attention_dp, "--enable-dp-attention"] * (shape.attention_dp > 1)
    flags += ["--ep-size", shape.expert_parallel] * (shape.expert_parallel > 1)
    flags += ["--chunked-prefill-size", shape.max_batch_tokens, "--max-running-requests", shape.max_sequences]
    # The simulated union worker decodes in the steps that compute prompts.
    return flags + (["--enable-mixed-chunk"] if shape.role == "union" else ["--disaggregation-mode", shape.role])
