"""Plugins that LLM engines load in order to use kvratchet.

    vllm/  The KV connector for vLLM.

Connectors import only the public names of `runtime` and `events`.
"""
