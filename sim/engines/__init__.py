"""Modelled engines. They add batching and timing to the node, worker and cache that users embed.

- `timing`: how long a step takes.
- `batch`: which sequences a step computes.
- `modelled`: the loop of every engine, and the engine for whole requests.
- `roles`: the encode, prefill and decode engines.

This package may import the modules at the top of `sim`, and the layers below it.
"""

from .batch import Limits
from .modelled import EngineConfig, EngineObserver, ModelledEngine
from .roles import ENGINES
from .timing import StepWork, Timing

__all__ = ["ENGINES", "EngineConfig", "EngineObserver", "Limits", "ModelledEngine", "StepWork", "Timing"]
