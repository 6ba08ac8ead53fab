"""The generic runtime, which runs an engine for any protocol.

- `host.py` puts a lock around the engine, and runs each step, which `step.py` defines.
- `service.py` is the interface by which a protocol plugs in.
- `driver.py` is the interface to the outside world. `local_driver.py` implements it with `threads.py`, `waiters.py` and
  `event_loops.py`, and `live_driver.py` adds the network. The simulator has its own.
- `messaging.py` sends and receives control messages. `names.py` finds a node by name, and `connection_log.py` reports
  trouble with connections.
- `log_writer.py` stores records, where `log_config.py` says. `recovery.py` reads them back after a restart, from
  a snapshot that `snapshots.py` has made. `fingerprint.py` shows whether a machine's code has changed, and
  `code_changes.py` compares that code with a snapshot.
  `log_lease.py` holds the lease on a log that standbys share.
- `waits.py` has all waiting, blocking or awaitable, and `log_waits.py` the waits for the log.
- `lifetime.py` closes a node, and `process.py` does so at exit.
- `subscription.py`, `followers.py` and `failure_log.py` pass records on to users. The first two share `delivery.py`.
- `user_calls.py` calls a user's function, which may be `async`.

It exports what a service needs. It may import `events/`, `transports/`, the top of `fsm/` and `fsm/peer/`,
but no protocol.
"""

from .host import Host
from .messaging import Messenger, check_peer
from .service import Service
from .waits import Waiting, awaitable, blocking, check_timeout

__all__ = ["Host", "Messenger", "Service", "Waiting", "awaitable", "blocking", "check_peer", "check_timeout"]
