"""The fuzzer: random clusters under random faults. A seed decides everything, so it is enough to repeat a failure.

- `cases`: draws the case of a seed. Its faults come from `fault_draws`, and its nodes and work from `transfer_cases`,
  `cluster_cases`, `serving_cases`, `leader_cases` or `saga_cases`.
- `runner`: runs a case and shrinks it. `log_checks` then replays its logs.
- `transfers`: the loop of a node that only has rooms.
- `runs`: the base classes of `serving_run`, `barrier_run`, `group_run` and `tier_run`.
- `saga_run`, `saga_machines`: users' own machines.
- `serving_loops`, `schedule`: the loops of workers and routers, and their timed actions.

This package may import the rest of `sim`, and the layers below it.
"""
