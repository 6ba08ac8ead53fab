"""The fuzzer: random clusters under random faults. A seed decides everything, so it is enough to repeat a failure.

- `cases`: draws the case of a seed. Its faults come from `fault_draws`, and its nodes and work from `transfer_cases`,
  `cluster_cases`, `serving_cases`, `leader_cases` or `saga_cases`.
- `runner`: runs a case and shrinks it. `log_checks` then replays its logs.
- `transfer_run`, `cluster_run`, `serving_run`, `barrier_run`, `group_run`, `tier_run`, `saga_run`: each starts the
  nodes of one kind of case, and makes its final checks. `runs` has their base classes.
- `transfer_loop`, `serving_loops`: the loops of nodes that only have rooms, and of workers and routers. `schedule`
  keeps their timed actions.
- `saga_machines`: the users' own machines that `saga_run` runs.

This package may import the rest of `sim`, and the layers below it.
"""
