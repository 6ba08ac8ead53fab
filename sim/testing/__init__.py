"""Hypothesis strategies and a ready-made stateful test, for users' own suites. They need the `testing` extra.

- `core_rules.py`: the stateful test of a machine. `steering.py` leads it to each edge.
- `checked_engine.py`: runs that test's steps, checks the rules, and shortens a failure.
- `event_strategies.py`: strategies for a machine's events.
- `world_strategies.py`: strategies for faults and workloads.

This package may import the top of `sim`, its `audit` and `traces`, and every layer below `sim`.
"""

from ...events.extras import from_extra

with from_extra("testing", __name__):
    from .core_rules import core_rules_test
    from .event_strategies import events
    from .world_strategies import fault_plans, workloads

__all__ = ["core_rules_test", "events", "fault_plans", "workloads"]
