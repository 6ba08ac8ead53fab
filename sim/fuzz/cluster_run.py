"""Runs modelled engines on a short trace."""

from ..planning.cluster import Cluster
from ..planning.scenario import COORDINATOR
from ..traces.trace import Arrival, Trace
from ..world import World
from .cases import Case
from .cluster_cases import BLOCK_TOKENS
from .runs import PROMPT_S, CaseRun


class ClusterRun(CaseRun):
    """A run of modelled engines. It checks that their requests end promptly, and that new ones succeed."""

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        assert case.scenario is not None
        trace = Trace.of([item for item in case.workload if isinstance(item, Arrival)], BLOCK_TOKENS)
        self._report = self._simulation.checker.report
        self._cluster = Cluster(case.scenario, trace, world)
        self._cluster.start(timeouts=case.timeouts, durable=case.durable)

    def check(self) -> None:
        cluster, healed_at = self._cluster, self._world.now()
        cluster.finish()
        # A long deadline would hide a hang. Only blocks lost to quarantine may make a request wait for one.
        if not any(node.quarantined() for node in self._simulation.nodes.values()):
            for index, ended_at in enumerate(cluster.clients.served.ended_at.tolist()):
                if (late_s := ended_at - healed_at) > PROMPT_S:
                    why = f"request {index} went on for {late_s:.0f} s after all was healed"
                    self._report("blocking", COORDINATOR, str(index), why)
        elif not all(worker.serving for worker in cluster.coordinator.workers()):
            return
        for number in range(2):  # With idle workers, every policy takes each in turn.
            self._probe(f"probe-{number}")

    def _probe(self, id: str) -> None:
        request = self._cluster.coordinator.submit(id, prompt_tokens=0, output_tokens=0)
        self._simulation.run_until(lambda: request.ended_at is not None)
        if request.failure or request.attempts > 1:
            self._report("stale_peer", COORDINATOR, request.id, "a request failed after all was healed")
