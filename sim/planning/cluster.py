"""Replays a trace on the full path: the real coordinator, workers and rooms, around modelled engines."""

from functools import partial
from typing import Any

from ...analysis.replay import outcomes_of
from ...fsm.serving.policies import Policy
from ...runtime import Coordinator, Node, Request
from ...runtime.handles import host_of, impl_of
from ..engines import ENGINES, ModelledEngine, OnNode
from ..faults import Crash, Shutdown
from ..inputs import File
from ..traces.trace import Trace
from ..world import World
from .clients import Clients
from .deployment import WAIT_FOR_WORKERS_S, Deployment, check_can_simulate, leaks
from .embedded_router import EmbeddedRouter
from .runs import Run
from .scenario import COORDINATOR, Scenario

_OVERTIME_S = 7 * 86_400
"""How long a run may go on after the last arrival of its trace."""


def make_world(scenario: Scenario, trace: Trace, seed: int = 0, log: File | None = None) -> World:
    """Return an empty world with the scenario's network and faults.

    Raises:
        InputError: The trace cannot be simulated.
        ValueError: The cluster is too large for this machine's memory.
    """
    check_can_simulate(scenario, trace)
    network, plan, tier_bytes_per_s = scenario.network, scenario.fault_plan(), scenario.tier_bytes_per_s()
    world = World(
        seed=seed,
        faults=plan,
        fences=network.fences,
        latency_s=network.latency_s,
        bytes_per_s=network.gigabytes_per_second * 1e9,
        host_bytes_per_s=tier_bytes_per_s["host"],
        disk_bytes_per_s=tier_bytes_per_s["disk"],
        log=log,
        limit_s=trace.duration_s + _OVERTIME_S,
    )
    # Only a node that will restart needs its whole log. The others keep a ring, so that memory does not grow.
    crashing = {node for fault in plan.faults if isinstance(fault, Crash | Shutdown) for node in fault.nodes}
    impl_of(world).disks.ring_only = {COORDINATOR, *scenario.workers()} - crashing
    # A run without faults is for planning, so it skips the checks of each step. Writes are still checked.
    # Its loops keep one order, as on the direct path, so that the two break ties alike.
    impl_of(world).checks_steps = impl_of(world).scheduler.shuffles_loops = scenario.has_faults()
    return world


class Cluster:
    """A scenario's coordinator and workers in a world, with the clients that submit a trace.

    Args:
        world: By default, a new one from `make_world`.
        policy: Replaces the scenario's routing policy.
        concurrency: Keeps this many requests under way, and ignores the trace's times.
    """

    def __init__(
        self,
        scenario: Scenario,
        trace: Trace,
        world: World | None = None,
        *,
        policy: Policy | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.world = world = world or make_world(scenario, trace)
        self.simulation = impl_of(world)
        self.deployment = Deployment(scenario, policy)
        self.clients = Clients(trace, self.deployment, concurrency, world.now)
        self.in_progress: set[Request] = set()
        self.engines: dict[str, ModelledEngine] = {}
        """By worker, the engine of its latest incarnation."""
        self.scenario, self._trace = scenario, trace
        self._configs = self.deployment.configs(self.clients)
        if concurrency is not None:  # The trace's times then say nothing of how long the run takes.
            self.simulation.limit_s += _OVERTIME_S * len(trace)

    def run(self, why_full: str | None = None) -> Run:
        """Serve the whole trace, shut the world down, and return the result, which passes `why_full` on."""
        simulation, clients = self.simulation, self.clients
        try:
            self.start()
            self.finish()
            outcomes = outcomes_of(host_of(node).engine for node in simulation.nodes.values())
        finally:
            simulation.shut_down()
        digest = simulation.disks.digest.hex()
        violations = self.world.violations
        return Run(
            self.scenario,
            self._trace,
            clients.served,
            clients.gaps,
            clients.started_at,
            violations,
            digest,
            outcomes,
            "full",
            why_full,
        )

    def start(self, **node_options: Any) -> None:
        """Spawn the coordinator and the workers, with these options for each node."""
        self.world.spawn(COORDINATOR, self._coordinate, **node_options)
        for name, (role, _) in self.scenario.workers().items():
            self.world.spawn(name, partial(self._work, ENGINES[role]), **node_options)
        self.simulation.data_plane.links.bytes_per_s.update(self.scenario.link_bytes_per_s())

    def finish(self) -> None:
        """Serve the rest of the trace, heal all faults, and check that all blocks and load have come back."""
        self.simulation.run_until(lambda: self.clients.is_done)
        self.simulation.drain()
        self._check_leaks()

    def _work(self, kind: type[ModelledEngine], node: Node) -> None:
        engine = kind(OnNode(node, self.world.address(COORDINATOR)), self._configs[node.name])
        self.engines[node.name] = engine
        engine.run()

    def _coordinate(self, node: Node) -> None:
        """Run the coordinator's loop: wait briefly for the workers, and then submit the trace."""
        deployment = self.deployment
        self.coordinator = coordinator = Coordinator(
            node,
            policy=deployment.policy,
            kv_weights=deployment.kv_weights,
            seed=deployment.routing_seed(self.simulation.seed),
            max_queue=len(self._trace) + 1,
            stall_timeout=deployment.stall_s,
            local_prefill_tokens=self.scenario.routing.local_prefill_tokens or 0,
        )
        give_up = node.now() + WAIT_FOR_WORKERS_S
        node.sleep(min(deployment.start_s, WAIT_FOR_WORKERS_S))
        while sum(worker.serving for worker in coordinator.workers()) < len(self._configs) and node.now() < give_up:
            node.sleep(0.001)
        self.clients.run(
            EmbeddedRouter(node, coordinator, self.clients, self.in_progress, resumes=self.scenario.routing.resume)
        )

    def _check_leaks(self) -> None:
        simulation = self.simulation
        # An engine in the middle of a step has yet to see its last changes.
        simulation.run_with_deadline(lambda: not simulation.scheduler.timed, simulation.limit_s)
        for leak in leaks(self.engines, self.coordinator.workers()):
            simulation.checker.report(*leak)
