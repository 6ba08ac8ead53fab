"""Replays a trace on a scenario's cluster: the real coordinator and workers, around modelled engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from ...analysis.replay import Outcomes, outcomes_of
from ...fsm.serving.policies import POLICIES, Candidate, Demand, Policy
from ...runtime import Coordinator, Node, kv_affinity
from ...runtime.handles import host_of, impl_of
from ...transports.memory import SizeOnlyPool
from ..audit.safety import Violation
from ..engines import ENGINES, EngineConfig, Limits, ModelledEngine, StepWork
from ..faults import Crash, Shutdown
from ..inputs import File
from ..traces.reader import simulation_errors
from ..traces.trace import Trace
from ..world import World
from .clients import Clients, Served
from .memory import check_memory
from .scenario import COORDINATOR, Cache, Group, Scenario

_WAIT_FOR_WORKERS_S = 5
_STALL_S = 120
_OVERTIME_S = 7 * 86_400
"""How long a run may go on after the last arrival of its trace."""


@dataclass
class Run:
    """The result of replaying a trace on a cluster."""

    scenario: Scenario
    trace: Trace
    served: Served
    started_at: float
    """When the trace began, on the world's clock, which faults use too."""
    violations: list[Violation]
    digest: str
    """A hash of all the records of the run."""
    outcomes: Outcomes


def make_world(scenario: Scenario, trace: Trace, seed: int = 0, log: File | None = None) -> World:
    """Return an empty world with the scenario's network and faults.

    Raises:
        InputError: The trace cannot be simulated.
        ValueError: The cluster is too large for this machine's memory.
    """
    for error in simulation_errors(trace):
        raise error
    check_memory(scenario, len(trace))
    network, cache, plan = scenario.network, scenario.cache or Cache(), scenario.fault_plan()
    world = World(
        seed=seed,
        faults=plan,
        fences=network.fences,
        latency_s=network.latency_us / 1e6,
        bytes_per_s=network.gigabytes_per_second * 1e9,
        host_bytes_per_s=cache.host_gigabytes_per_second * 1e9,
        disk_bytes_per_s=cache.disk_gigabytes_per_second * 1e9,
        log=log,
        limit_s=trace.duration_s + _OVERTIME_S,
    )
    # Only a node that will restart needs its whole log. The others keep a ring, so that memory does not grow.
    crashing = {node for fault in plan.faults if isinstance(fault, Crash | Shutdown) for node in fault.nodes}
    impl_of(world).disks.ring_only = {COORDINATOR, *scenario.workers()} - crashing
    # A run without faults is for planning, so it skips the checks of each step. Writes are still checked.
    impl_of(world).checks_steps = bool(plan.faults or plan.drop or plan.duplicate or plan.delay)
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
        if concurrency is not None and concurrency < 1:
            raise ValueError(f"a concurrency is at least 1, not {concurrency}")
        self.world = world = world or make_world(scenario, trace)
        self.simulation = impl_of(world)
        self.clients = Clients(trace, scenario.model.block_tokens, concurrency, world.now)
        self.engines: dict[str, ModelledEngine] = {}
        """By worker, the engine of its latest incarnation."""
        self.scenario, self._trace, self._policy = scenario, trace, policy
        self._configs = {name: self._config_of(group) for name, group in scenario.workers().items()}
        if concurrency is not None:  # The trace's times then say nothing of how long the run takes.
            self.simulation.limit_s += _OVERTIME_S * len(trace)

    def run(self) -> Run:
        """Serve the whole trace, shut the world down, and return the result."""
        simulation, clients = self.simulation, self.clients
        try:
            self.start()
            self.finish()
            outcomes = outcomes_of(host_of(node).engine for node in simulation.nodes.values())
        finally:
            simulation.shut_down()
        digest = simulation.disks.digest.hex()
        return Run(
            self.scenario, self._trace, clients.served, clients.started_at, self.world.violations, digest, outcomes
        )

    def start(self, **node_options: Any) -> None:
        """Spawn the coordinator and the workers, with these options for each node."""
        self.world.spawn(COORDINATOR, self._coordinate, **node_options)
        for name, (role, pool) in self.scenario.workers().items():
            self.world.spawn(name, partial(self._work, ENGINES[role]), **node_options)
            if pool.gigabytes_per_second is not None:
                self.simulation.data_plane.links.bytes_per_s[name] = pool.gigabytes_per_second * 1e9

    def finish(self) -> None:
        """Serve the rest of the trace, heal all faults, and check that all blocks and load have come back."""
        self.simulation.run_until(lambda: self.clients.is_done)
        self.simulation.drain()
        self._check_leaks()

    def _config_of(self, group: Group) -> EngineConfig:
        scenario, model, pool = self.scenario, self.scenario.model, group.pool
        embedding_blocks = max((other.pool.blocks for other in scenario.groups() if other.role == "encode"), default=0)
        embedding_bytes = model.block_tokens * model.embedding_bytes_per_token
        return EngineConfig(
            self.world.address(COORDINATOR),
            Limits(pool.blocks, model.block_tokens, pool.max_batch_tokens, pool.max_sequences),
            group.timing,
            model.kv_bytes_per_token,
            SizeOnlyPool(embedding_blocks, embedding_bytes) if embedding_blocks else None,
            scenario.cache and scenario.cache.sizes(),
            self.clients,
        )

    def _work(self, kind: type[ModelledEngine], node: Node) -> None:
        engine = self.engines[node.name] = kind(node, self._configs[node.name])
        engine.run()

    def _coordinate(self, node: Node) -> None:
        """Run the coordinator's loop: wait briefly for the workers, and then submit the trace."""
        routing, configs = self.scenario.routing, self._configs
        self.coordinator = coordinator = Coordinator(
            node,
            policy=self._among_those_that_fit(self._policy or self._policy_of_scenario()),
            kv_weights={role: getattr(routing, f"{role}_kv_weight") for role in ("prefill", "decode", "union")},
            seed=self.simulation.seed % 2**53,
            max_queue=len(self._trace) + 1,
            stall_timeout=_STALL_S + 2 * max(map(_longest_step_s, configs.values())),
        )
        give_up = node.now() + _WAIT_FOR_WORKERS_S
        while sum(worker.serving for worker in coordinator.workers()) < len(configs) and node.now() < give_up:
            node.sleep(0.001)
        self.clients.run(node, coordinator)

    def _policy_of_scenario(self) -> Policy:
        r = self.scenario.routing
        affinity = kv_affinity(
            cache_credit=r.cache_credit, host_share=r.host_share, disk_share=r.disk_share, contention=r.contention
        )
        return affinity if r.policy == "kv-affinity" else POLICIES[r.policy]

    def _among_those_that_fit(self, policy: Policy) -> Policy:
        """Return the policy, limited to the workers that are large enough for each request.

        If none is, the policy chooses among the largest, and that worker refuses the request.
        """
        sizes = {(role, pool.blocks) for role, pool in self.scenario.groups()}
        if len(sizes) == len(dict(sizes)):
            return policy
        capacity = {name: config.limits.blocks * config.limits.block_tokens for name, config in self._configs.items()}

        @wraps(policy)
        def choose(workers: Sequence[Candidate], demand: Demand) -> Candidate:
            tokens = min(
                ENGINES[demand.role].tokens_held(demand.task), max(capacity[worker.name] for worker in workers)
            )
            return policy([worker for worker in workers if tokens <= capacity[worker.name]], demand)

        return choose

    def _check_leaks(self) -> None:
        simulation = self.simulation
        # An engine in the middle of a step has yet to see its last changes.
        simulation.run_with_deadline(lambda: not simulation.scheduler.timed, simulation.limit_s)
        for name, engine in self.engines.items():
            if lost := engine.blocks_unaccounted():
                simulation.checker.report("leak", name, name, f"{lost} blocks are neither free nor quarantined")
        for load in self.coordinator.workers():
            if load.tokens or load.kv or load.requests:
                simulation.checker.report("load_drift", COORDINATOR, load.name, f"it is idle, but has {load}")


def _longest_step_s(config: EngineConfig) -> float:
    """Return an upper bound on the seconds that one step of this engine takes."""
    limits = config.limits
    batch, context = limits.max_batch_tokens, limits.blocks * limits.block_tokens
    return config.timing.seconds(StepWork(batch, batch * context, batch, limits.max_sequences, context))
