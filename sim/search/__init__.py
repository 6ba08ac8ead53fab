"""Searches for the cheapest deployment of a model that meets latency targets. This package needs the `plan` extra.

- `candidates.py`: the deployments that there are to try, and each as a scenario.
- `trials.py`: simulates one, and stops as soon as it is sure to miss.
- `pruning.py`: finds the cheapest of many while simulating few.
- `headroom.py`: how much more traffic the answer can take.
- `planner.py`: the whole search, and its result.
- `flags.py`: a deployment as the flags of an engine.

This package may import the top of `sim`, its `direct`, `engines`, `estimates`, `planning` and `traces`.
"""

from .candidates import Choices
from .planner import plan

__all__ = ["Choices", "plan"]
