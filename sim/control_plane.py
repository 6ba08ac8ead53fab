"""The simulated control channel. It carries the same bytes as the live one."""

import random
from collections.abc import Callable, Sequence

from ..events.peers import address_of
from .node_process import NodeProcess
from .scheduler import Scheduler

_HANG_UP_S = 0.6
"""About what a live node takes to be sure of a closed connection."""

Interceptor = Callable[[bytes], Sequence[float] | None]
"""Given a message, the extra delay of each copy to deliver, or None to leave it to the network."""


class SimControlPlane:
    def __init__(self, scheduler: Scheduler, seed: int, latency_s: float) -> None:
        self.latency_s = latency_s
        self.listening: dict[str, NodeProcess] = {}
        self.drop = self.duplicate = self.delay = self.max_delay_s = 0.0
        self.cuts: list[Callable[[str, str], bool]] = []
        self.interceptor: Interceptor | None = None
        self.quiet_at = 0.0
        """When the last delayed message arrives."""
        self._scheduler = scheduler
        self._random = random.Random(f"{seed}/network").random

    def is_cut(self, source: str, target: str) -> bool:
        return any(cut(source, target) for cut in self.cuts)

    def send(self, source: str, to: str, message: bytes) -> None:
        scheduler, address = self._scheduler, address_of(to)
        target = self.listening.get(address)
        if target is None or (self.cuts and self.is_cut(source, target.name)):
            return
        unreliable = (self.drop or self.duplicate or self.delay) and source != target.name
        if not (unreliable or self.interceptor):
            scheduler.at(scheduler.now + self.latency_s, target, target.callbacks.receive, message)
            return
        delays = self.interceptor(message) if self.interceptor else None
        for delay in self._fate() if delays is None else delays:
            arrival = scheduler.now + self.latency_s + delay
            self.quiet_at = max(self.quiet_at, arrival) if delay else self.quiet_at
            scheduler.at(arrival, None, self._arrive, (address, message))

    def hang_up(self, source: str, peer: str) -> None:
        for target in self.listening.values():
            if not self.is_cut(source, target.name):
                self._scheduler.at(self._scheduler.now + _HANG_UP_S, target, target.callbacks.hung_up, [peer])

    def _fate(self) -> list[float]:
        chance = self._random
        copies = 0 if chance() < self.drop else 2 if chance() < self.duplicate else 1
        # Cubed, so that most delays only reorder and a few outlast everything that they were about.
        return [self.max_delay_s * chance() ** 3 if chance() < self.delay else 0.0 for _ in range(copies)]

    def _arrive(self, letter: tuple[str, bytes]) -> None:
        """At whoever listens there by now."""
        address, message = letter
        if target := self.listening.get(address):
            self._scheduler.at(self._scheduler.now, target, target.callbacks.receive, message)
