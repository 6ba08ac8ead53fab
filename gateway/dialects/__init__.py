"""What differs between the engines' HTTP APIs.

    dialect.py  What the gateway needs of any engine.
    vllm.py     vLLM, whose API the gateway also assumes of an engine that it does not know.
    sglang.py   SGLang.

This package may import the gateway's `bodies`, `engine_client`, `errors` and `options`.
"""

from .dialect import CHAT, COMPLETION, Continuation, Description, Dialect, EngineRequest, Handoff
from .sglang import Sglang
from .vllm import Vllm

__all__ = ["CHAT", "COMPLETION", "Continuation", "Description", "Dialect", "EngineRequest", "Handoff", "Sglang", "Vllm"]
