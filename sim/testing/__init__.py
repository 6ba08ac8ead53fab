"""Hypothesis strategies and a ready-made stateful test, for users' own suites."""

try:
    import hypothesis as _hypothesis  # noqa: F401  # pyright: ignore[reportUnusedImport]
except ImportError as error:
    raise ImportError("kvratchet.sim.testing needs Hypothesis: install kvratchet's `testing` extra") from error

from .core_rules import core_rules_test
from .event_strategies import events
from .world_strategies import fault_plans, workloads

__all__ = ["core_rules_test", "events", "fault_plans", "workloads"]
