"""Plugins that LLM engines load in order to use kvratchet.

    common/  What any engine's connector needs.
    sglang/  The transfer backend for SGLang.
    vllm/    The KV connector for vLLM.

Connectors import only the public names of `runtime`, `transports` and `events`.
"""
