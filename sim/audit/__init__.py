"""The invariants that a world checks.

- `safety`, `room_observer`: what must hold for rooms' blocks and bytes.
- `steps`, `monotonicity`: what must hold after each step of a node.
- `assertions`: the assertions in users' effect handlers and machines.
- `liveness`: what must end once all faults have healed.
- `service`: attaches these checks to a node.

This package may import the modules at the top of `sim`, and the layers below it.
"""
