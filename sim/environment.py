"""Everything in a simulation that lies outside its nodes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..events.log.locations import Location
from ..transports.plugin import Fences
from .audit.safety import SafetyChecker
from .collective import Collectives
from .control_plane import SimControlPlane
from .data_plane import SimDataPlane
from .discovery import Registry
from .disks import Disks
from .scheduler import Scheduler
from .shared_log import LeaseRow
from .watchdog import Watchdog

if TYPE_CHECKING:
    from .event_loop import VirtualEventLoop


class Environment(ABC):
    """The clock, the networks, the disks and the servers that simulated drivers share."""

    def __init__(
        self,
        seed: int,
        fences: Fences,
        latency_s: float,
        bytes_per_s: float,
        tier_bytes_per_s: dict[str, float],
        log: Location | None,
    ) -> None:
        self.seed = seed
        self.scheduler = Scheduler(seed)
        self.watchdog = Watchdog(self.scheduler)
        self.checker = SafetyChecker(self.scheduler)
        self.control_plane = SimControlPlane(self.scheduler, seed, latency_s)
        self.data_plane = SimDataPlane(self.scheduler, self.control_plane, self.checker, bytes_per_s, fences)
        self.tier_bytes_per_s = tier_bytes_per_s
        self.disks = Disks(log)
        self.leases: dict[str, LeaseRow] = {}
        """By name, the lease on each log that standbys share."""
        self.registry = Registry(self.scheduler)
        self.collectives = Collectives()
        self.stopped: Counter[str] = Counter()
        """By node, the number of faults under which its whole process stands still."""
        self.quiet_since = 0.0
        """When the last fault that stops a node, its log or its messages ended. It is infinite during such a fault."""
        self.event_loops: list[VirtualEventLoop] = []
        self.checks_steps = True
        """Whether invariants are checked after every step. A run for planning turns this off, for speed."""

    @abstractmethod
    def has_quarantine(self) -> bool:
        """Return whether any node has blocks in quarantine. A worker that needs those blocks may wait for ever."""

    @abstractmethod
    def run_until(self, done: Callable[[], bool]) -> None:
        """Let virtual time pass until `done()` is true. The test's own code waits in this way."""
