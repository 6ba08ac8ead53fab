"""Looks at a cluster at even intervals while it runs, which changes nothing in it."""

from collections import defaultdict
from typing import NamedTuple

from ...runtime.handles import impl_of
from ..driver import driver_of
from .cluster import Cluster

_MAX_SAMPLES = 2000


class Sample(NamedTuple):
    """Of the living workers of one role, together."""

    time_s: float
    waiting: int
    running: int
    used_blocks: int
    blocks: int


class Timeline:
    def __init__(self, cluster: Cluster) -> None:
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)
        """By role. The coordinator's count the requests that have no worker."""
        self._cluster = cluster
        self._roles = {name: group.role for name, group in cluster.scenario.workers().items()}
        self._every_s = 0.01
        impl_of(cluster.world).scheduler.at(0, None, self._sample)

    def _sample(self, _: None) -> None:
        cluster, world = self._cluster, self._cluster.world
        if cluster.clients.is_done:
            return
        unrouted = sum(request.state in ("queued", "backing_off") for request in cluster.clients.in_progress)
        totals = {role: [0, 0, 0, 0] for role in self._roles.values()} | {"coordinator": [unrouted, 0, 0, 0]}
        for name, engine in cluster.engines.items():
            if not driver_of(impl_of(world).nodes[name]).dead:
                total = totals[self._roles[name]]
                total[:] = map(sum, zip(total, (*engine.gauges(), engine.limits.blocks), strict=True))
        for role, total in totals.items():
            self.samples[role].append(Sample(world.now(), *total))
        if len(self.samples["coordinator"]) > _MAX_SAMPLES:
            self._every_s *= 2
            for samples in self.samples.values():
                del samples[1::2]
        impl_of(world).scheduler.at(world.now() + self._every_s, None, self._sample)
