"""Modelled engines. They add batching and timing to the node, worker and cache that users embed."""

from .batch import Limits
from .modelled import ModelledEngine, Setup, Witness
from .roles import ENGINES
from .timing import StepWork, Timing

__all__ = ["ENGINES", "Limits", "ModelledEngine", "Setup", "StepWork", "Timing", "Witness"]
