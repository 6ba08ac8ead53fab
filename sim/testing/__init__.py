"""Hypothesis strategies and a ready-made stateful test, for users' own suites."""

from ...events.extras import from_extra

with from_extra("testing", __name__):
    from .core_rules import core_rules_test
    from .event_strategies import events
    from .world_strategies import fault_plans, workloads

__all__ = ["core_rules_test", "events", "fault_plans", "workloads"]
