"""Replays a trace on the direct path: modelled engines and routing, with no nodes, rooms or log."""

from collections import Counter
from hashlib import sha256
from typing import NoReturn

from ...fsm.serving.policies import Policy
from ..audit.safety import Violation
from ..blocking_calls import Clock, in_virtual_time
from ..direct import DirectCoordinator, DirectPlatform, NeedsProtocolError, Network
from ..engines import ENGINES, ModelledEngine
from ..scheduler import Process, Scheduler
from ..traces.trace import Trace
from .clients import Clients, Served
from .deployment import WAIT_FOR_WORKERS_S, Deployment, check_can_simulate, leaks
from .runs import Run
from .scenario import Scenario

HAS_FAULTS = "the scenario has faults"


class DirectCluster:
    """A scenario's coordinator and engines, with the clients that submit a trace. The arguments are `simulate`'s.

    The constructor and `run` raise `NeedsProtocolError` if the full protocol might give another result.
    """

    def __init__(
        self, scenario: Scenario, trace: Trace, policy: Policy | None, concurrency: int | None, seed: int
    ) -> None:
        if scenario.has_faults():
            raise NeedsProtocolError(HAS_FAULTS)
        check_can_simulate(scenario, trace)
        self._deployment = deployment = Deployment(scenario, policy)
        if deployment.start_s > WAIT_FOR_WORKERS_S:
            raise NeedsProtocolError("the network's latency is so long that the trace may start before the workers")
        self._scenario, self._trace, self._seed = scenario, trace, deployment.routing_seed(seed)
        self._scheduler = scheduler = Scheduler(seed)
        self._network = Network(
            scheduler,
            scenario.network.latency_s,
            scenario.network.gigabytes_per_second * 1e9,
            scenario.tier_bytes_per_s(),
        )
        self._network.links.bytes_per_s.update(scenario.link_bytes_per_s())
        self.now = self._network.clock
        self.clients = Clients(trace, deployment, concurrency, self.now)
        self.engines: dict[str, ModelledEngine] = {}

    def run(self) -> Run:
        """Serve the whole trace, and check that all blocks and load have come back."""
        scheduler, clients, process = self._scheduler, self.clients, Process("cluster")
        try:
            scheduler.spawn(process, self._serve)
            scheduler.run_all()
            if not clients.is_done:
                raise NeedsProtocolError("a request would wait until its deadline")
            found = list(leaks(self.engines, self._coordinator.workers()))
        finally:
            scheduler.kill(process)
            scheduler.unwind_killed()
        violations = [Violation(kind, scheduler.now, *where_and_what) for kind, *where_and_what in found]
        served, states = clients.served, Counter("failed" if failure else "done" for failure in clients.served.failure)
        outcomes = {"request": dict(sorted(states.items()))}
        return Run(
            self._scenario,
            self._trace,
            served,
            clients.gaps,
            clients.started_at,
            violations,
            _digest(served),
            outcomes,
            "direct",
        )

    def _serve(self) -> None:
        """Start the coordinator and then the workers, in the full path's order, and submit the trace."""
        deployment, network, groups = self._deployment, self._network, self._scenario.workers()
        self._coordinator = coordinator = DirectCoordinator(
            network,
            deployment.policy,
            deployment.kv_weights,
            self._scenario.routing.local_prefill_tokens or 0,
            self._seed,
        )
        for name, config in deployment.configs(self.clients).items():
            platform = DirectPlatform(name, network, coordinator, deployment.stall_s)
            engine = self.engines[name] = ENGINES[groups[name].role](platform, config)
            platform.start(engine.loop())
        coordinator.sleep(deployment.start_s)
        # A user's policy may read `time.monotonic()`, which is virtual on a node too.
        with in_virtual_time(Clock(network.clock, _refuse_to_wait, _refuse_to_wait, lambda: True)):
            self.clients.run(coordinator)


def _refuse_to_wait(*_: object) -> NoReturn:
    raise NeedsProtocolError("it sleeps")


def _digest(served: Served) -> str:
    """Return a hash of every request's times, counts, workers and failure."""
    digest = sha256()
    for name in served.dtype.names or ():
        column = served[name]
        digest.update(repr(column.tolist()).encode() if column.dtype.hasobject else column.tobytes())
    return digest.hexdigest()
