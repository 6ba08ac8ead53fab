"""The service for serving requests. Its machines are in `fsm/serving/`.

- `service.py` is the part that every node has. `leader_tracker.py` follows a durable coordinator through failovers.
- `coordinator.py` is the coordinator. `failover.py` resumes it from its log, and `name_clashes.py` finds two workers
  with one name.
- `router.py` is a router in another process. `submitter.py` has what it shares with the coordinator.
- `request.py`, `attempt.py` and `receipt.py` are the handles that both return. `request_impl.py` is their state.
- `worker.py` is a worker, and `assignment.py` its part in one attempt. `client.py` has what it shares with a router.
- `cache_reports.py` tells the coordinator what the workers have cached.

It may import `runtime/rooms/` and what that may import, `fsm/serving/` and `fsm/cache/`.
"""
