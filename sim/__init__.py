"""The simulated world: users' own nodes and loops in virtual time, under faults, with invariants checked."""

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
