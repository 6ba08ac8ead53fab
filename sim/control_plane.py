"""The simulated control channel. It carries the same bytes as the live one."""

import random
from collections.abc import Callable, Sequence

from ..events.peers import address_of
from .faults import FaultPlan
from .node_process import NodeProcess
from .scheduler import Scheduler

_HANG_UP_S = 0.6
"""About how long a live node takes to be sure that a connection has closed."""

Interceptor = Callable[[bytes], Sequence[float] | None]
"""A test's hook. It returns the extra delay of each copy of a message, or None to leave that to the fault plan."""


class SimControlPlane:
    """The network for control messages, which can lose, repeat, delay and partition them."""

    def __init__(self, scheduler: Scheduler, seed: int, latency_s: float) -> None:
        self.latency_s = latency_s
        self.listening: dict[str, NodeProcess] = {}
        """By address, the process that listens there."""
        self.plan = FaultPlan()
        """The plan whose shares of lost, repeated and delayed messages apply."""
        self.cuts: list[Callable[[str, str], bool]] = []
        """For each partition, a function that says whether it separates a source from a target."""
        self.interceptor: Interceptor | None = None
        self.senders: set[str] = set()
        """The nodes that have sent a message."""
        self.unanswered: set[str] = set()
        """The addresses to which a message went while nobody listened there."""
        self.quiet_at = 0.0
        """When the last delayed message arrives."""
        self._scheduler = scheduler
        self._random = random.Random(f"{seed}/network").random

    def is_cut(self, source: str, target: str) -> bool:
        return any(cut(source, target) for cut in self.cuts)

    def send(self, source: str, to: str, message: bytes) -> None:
        """Send a message from the node named `source` to a peer or an address."""
        scheduler, plan, address = self._scheduler, self.plan, address_of(to)
        self.senders.add(source)
        target = self.listening.get(address)
        if target is None:
            self.unanswered.add(address)
            return
        if self.cuts and self.is_cut(source, target.name):
            return
        unreliable = (plan.drop or plan.duplicate or plan.delay) and source != target.name
        if not (unreliable or self.interceptor):
            scheduler.at(scheduler.now + self.latency_s, target, target.callbacks.receive, message)
            return
        delays = self.interceptor(message) if self.interceptor else None
        for delay in self._draw_delays() if delays is None else delays:
            arrival = scheduler.now + self.latency_s + delay
            self.quiet_at = max(self.quiet_at, arrival) if delay else self.quiet_at
            scheduler.at(arrival, None, self._arrive, (address, message))

    def hang_up(self, source: str, peer: str) -> None:
        """Let every node that can be reached see that the connections of `peer` have closed."""
        for target in self.listening.values():
            if not self.is_cut(source, target.name):
                self._scheduler.at(self._scheduler.now + _HANG_UP_S, target, target.callbacks.connections_lost, [peer])

    def _draw_delays(self) -> list[float]:
        """Draw the extra delay of each copy of a message. A lost message has no copies."""
        draw, plan = self._random, self.plan
        copies = 0 if draw() < plan.drop else 2 if draw() < plan.duplicate else 1
        # The cube makes most delays short enough only to reorder, while a few outlast the entity concerned.
        return [plan.max_delay_s * draw() ** 3 if draw() < plan.delay else 0.0 for _ in range(copies)]

    def _arrive(self, addressed: tuple[str, bytes]) -> None:
        """Deliver a message to the process that listens at its address by now, which may be a new incarnation."""
        address, message = addressed
        if target := self.listening.get(address):
            self._scheduler.at(self._scheduler.now, target, target.callbacks.receive, message)
