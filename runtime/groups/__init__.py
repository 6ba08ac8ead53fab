"""The service for barriers and worker groups. Their machines are in `fsm/group/`.

- `service.py` is the part that every node has. It matches members with the barriers that are open.
- `barrier.py` has the two sides of a barrier.
- `group.py` is the public `WorkerGroup`. `leader.py` issues its commands, and `rank.py` runs them on each rank.
- `launcher.py` starts ranks as processes, and `torch_stores.py` keeps their torch stores on loopback.

It may import `runtime/core/`, `runtime/handles/`, `fsm/group/` and the layers below. It makes nodes for the ranks that
it launches, so it also imports `Node`.
"""
