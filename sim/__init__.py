"""The simulated world: users' own nodes and loops in virtual time, under faults, with invariants checked.

- `world`, `faults`: the public handle, and the faults that it can inject.
- `simulation`, `environment`, `nodes`, `injector`: what lies behind a `World`.
- `scheduler`, `node_process`, `driver`: virtual time, and how a real node runs in it.
- `event_loop`, `async_tasks`, `awaiting`: asyncio in virtual time.
- `blocking_calls`, `watchdog`: the standard library's waits.
- `control_plane`, `data_plane`, `bandwidth`, `collective`, `discovery`: the simulated networks.
- `disks`, `shared_log`, `tiers`: the simulated storage.
- `audit/`: the invariants. `fuzz/`: random clusters under random faults.
- `testing/`, `conformance/`: the test kits for users' machines and transports.
- `engines/`, `direct/`, `estimates/`: modelled engines, the path that calls them directly, and their timings.
- `traces/`, `planning/`, `search/`, `report/`, `inputs`, `figures`: capacity planning on those engines.

This package may import `analysis`, `runtime`, `fsm`, `transports` and `events`.
"""

from .faults import (
    Cancel,
    Crash,
    DamageDisk,
    FailLog,
    FailWrites,
    Fault,
    FaultPlan,
    Hang,
    HoldGil,
    Partition,
    Pause,
    Shutdown,
    Skew,
    SlowWrites,
)
from .scheduler import StalledError
from .world import InvariantError, World

__all__ = [
    "Cancel",
    "Crash",
    "DamageDisk",
    "FailLog",
    "FailWrites",
    "Fault",
    "FaultPlan",
    "Hang",
    "HoldGil",
    "InvariantError",
    "Partition",
    "Pause",
    "Shutdown",
    "Skew",
    "SlowWrites",
    "StalledError",
    "World",
]
