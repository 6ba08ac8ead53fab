"""Modelled engines. They add batching and timing to a worker and a cache.

- `timing`: how long a step takes.
- `batch`, `decoding`: which sequences a step computes.
- `cache`: their prefix cache.
- `modelled`: the loop of every engine, and the engine for whole requests.
- `roles`: the encode, prefill and decode engines.
- `platform`: what an engine needs of its surroundings. `on_node` provides that on a node, and `sim.direct` without one.

This package may import the modules at the top of `sim`, and the layers below it.
"""

from .batch import Limits
from .modelled import EngineConfig, EngineObserver, ModelledEngine
from .on_node import OnNode
from .roles import ENGINES
from .timing import StepWork, Timing

__all__ = ["ENGINES", "EngineConfig", "EngineObserver", "Limits", "ModelledEngine", "OnNode", "StepWork", "Timing"]
