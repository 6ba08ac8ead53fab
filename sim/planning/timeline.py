"""Samples a cluster's queues and blocks at even intervals while it runs, without affecting the run."""

from collections import defaultdict
from typing import NamedTuple

from ..driver import driver_of
from .cluster import Cluster

_MAX_SAMPLES = 2000


class Sample(NamedTuple):
    """The totals over the living workers of one role, at one time."""

    time_s: float
    waiting: int
    running: int
    used_blocks: int
    blocks: int


class Timeline:
    """The samples of one run. Whenever there are too many, it drops every second one and doubles the interval."""

    def __init__(self, cluster: Cluster) -> None:
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)
        """By role, the samples. Under `coordinator`, `waiting` counts the requests that have no worker."""
        self._cluster = cluster
        self._roles = dict.fromkeys(group.role for group in cluster.scenario.workers().values())
        self._every_s = 0.01
        cluster.simulation.scheduler.at(0, None, self._sample)

    def _sample(self, _: None) -> None:
        cluster, simulation = self._cluster, self._cluster.simulation
        if cluster.clients.is_done:
            return
        unrouted = sum(request.state in ("queued", "backing_off") for request in cluster.in_progress)
        totals = {role: [0, 0, 0, 0] for role in self._roles} | {"coordinator": [unrouted, 0, 0, 0]}
        for name, engine in cluster.engines.items():
            if not driver_of(simulation.nodes[name]).dead:
                total = totals[engine.role]
                total[:] = map(sum, zip(total, (*engine.gauges(), engine.limits.blocks), strict=True))
        for role, total in totals.items():
            self.samples[role].append(Sample(simulation.scheduler.now, *total))
        if len(self.samples["coordinator"]) > _MAX_SAMPLES:
            self._every_s *= 2
            for samples in self.samples.values():
                del samples[1::2]
        simulation.scheduler.at(simulation.scheduler.now + self._every_s, None, self._sample)
