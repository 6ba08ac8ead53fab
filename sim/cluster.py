"""Replays a trace on a scenario's cluster: the real coordinator and workers, around modelled engines."""

# pyright: reportPrivateUsage=false

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct

from ..events.event import Failure
from ..events.log import LogError
from ..events.tiers import Tier
from ..fsm.request.policies import Policy
from ..runtime import Assignment, Coordinator, Node, Request, kv_affinity
from .auditor import Violation
from .decode import DecodeEngine
from .faults import Crash, Shutdown
from .modelled import ModelledEngine, Setup
from .prefill import PrefillEngine
from .replay import Outcomes, outcomes_of
from .scenario import COORDINATOR, Cache, Scenario
from .trace import Trace
from .world import World

_WAIT_FOR_WORKERS_S = 5
_STALL_S = 120
_OVERTIME_S = 7 * 86_400


class Served(Struct, gc=False):
    """How one request of the trace fared."""

    ttft_s: float | None = None
    e2e_s: float | None = None
    ended_at: float = 0.0
    """In the world's time."""
    attempts: int = 0
    cached: dict[Tier, int] = {}
    """Prompt tokens, by the tier that they came from."""
    workers: tuple[str, ...] = ()
    """Those that served it."""
    failure: Failure | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached.values())


@dataclass
class Run:
    served: list[Served]
    """In the trace's order."""
    violations: list[Violation]
    digest: str
    outcomes: Outcomes


def make_world(scenario: Scenario, trace: Trace, seed: int, log: str | os.PathLike[str] | None = None) -> World:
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
        limit_s=max(arrival.time_s for arrival in trace.arrivals) + _OVERTIME_S,
    )
    # Memory stays flat: only a node that will restart needs its whole log.
    crashing = {node for fault in plan.faults if isinstance(fault, Crash | Shutdown) for node in fault.nodes}
    world._disks.forgetful = {COORDINATOR, *scenario.worker_names()} - crashing
    # Without faults a run is for planning. The wire's audit and the checks at its end remain.
    world._inspects_steps = bool(plan.faults or plan.drop or plan.duplicate or plan.delay)
    return world


class Cluster:
    def __init__(self, scenario: Scenario, trace: Trace, world: World, policy: Policy | None = None) -> None:
        self.world = world
        self._policy = policy
        self.served = [Served() for _ in trace.arrivals]
        self._engines: dict[str, ModelledEngine] = {}
        self._scenario = scenario
        self._trace = trace
        self._cached_tokens: dict[str, dict[Tier, int]] = {}
        self._clients_done = False

    def run(self) -> Run:
        world = self.world
        try:
            self.start()
            self.finish()
            outcomes = outcomes_of(node._host.engine for node in world._nodes.values())
        finally:
            world._shut_down()
        return Run(self.served, world.violations, world._disks.digest.hex(), outcomes)

    def start(self, **node_options: Any) -> None:
        world = self.world
        world.spawn(COORDINATOR, self._serve_clients, **node_options)
        for role, pool in self._scenario.pools().items():
            setup = Setup(self._scenario.model, pool, world.address(COORDINATOR), world.freed, self._scenario.cache)
            for index in range(pool.workers):
                world.spawn(f"{role}-{index}", partial(self._work, role, setup), **node_options)

    def finish(self) -> None:
        """Serves the rest of the trace, heals, and checks that all blocks and load have come back."""
        self.world._run_until(lambda: self._clients_done)
        self.world._drain()
        self._check_returns()

    def _work(self, role: str, setup: Setup, node: Node) -> None:
        engine = PrefillEngine(node, setup, self._note_cached) if role == "prefill" else DecodeEngine(node, setup)
        self._engines[node.name] = engine
        engine.run()

    def _note_cached(self, job: Assignment, tokens: dict[Tier, int]) -> None:
        self._cached_tokens[job.request] = tokens

    def _serve_clients(self, node: Node) -> None:
        scenario, trace = self._scenario, self._trace
        routing = scenario.routing
        affinity = kv_affinity(
            credit=routing.cache_credit, host=routing.host_share, disk=routing.disk_share, contention=routing.contention
        )
        named = affinity if routing.policy == "kv-affinity" else routing.policy
        self.coordinator = coordinator = Coordinator(
            node,
            policy=self._policy or named,
            kv_weights={"prefill": routing.prefill_kv_weight, "decode": routing.decode_kv_weight},
            seed=self.world._seed % 2**53,
            max_queue=len(trace.arrivals) + 1,
            stall_timeout=_STALL_S + 2 * scenario.longest_step_s(),
        )
        workers, give_up = len(scenario.worker_names()), node.now() + _WAIT_FOR_WORKERS_S
        while sum(worker.serving for worker in coordinator.workers()) < workers and node.now() < give_up:
            node.sleep(0.001)
        start = node.now()
        under_way: set[Request] = set()
        for index, arrival in sorted(enumerate(trace.arrivals), key=lambda pair: pair[1].time_s):
            if (early := start + arrival.time_s - node.now()) > 1e-9:
                node.sleep(early)
                self._collect(coordinator.changes(), under_way, start)
            try:
                request = coordinator.submit(
                    index,
                    prompt_tokens=arrival.prompt_tokens,
                    output_tokens=arrival.output_tokens,
                    block_hashes=trace.hashes_for(arrival, scenario.model.block_tokens),
                )
                under_way.add(request)
            except LogError as error:
                self.served[index].failure = Failure("log_failed", str(error))
        while under_way:
            self._collect(coordinator.changes(None), under_way, start)
        self._clients_done = True

    def _collect(self, changed: list[Request], under_way: set[Request], start: float) -> None:
        for request in changed:
            if request.ended_at is not None:
                under_way.discard(request)
                index = int(request.id)
                served, arrived = self.served[index], start + self._trace.arrivals[index].time_s
                served.ended_at, served.attempts, served.failure = self.world.now, request.attempts, request.failure
                served.cached = self._cached_tokens.pop(request.id, {})
                if (attempt := request.attempt) and request.first_token_at is not None:
                    served.workers = tuple([endpoint.name for endpoint in attempt.workers.values()])
                    served.ttft_s, served.e2e_s = request.first_token_at - arrived, request.ended_at - arrived

    def _check_returns(self) -> None:
        world = self.world
        while world._scheduler.timed_waits and world.now < world._limit_s:
            world.run(1)  # an engine in mid-step has yet to see its last changes
        for name, engine in self._engines.items():
            if lost := engine.blocks_unaccounted():
                world._auditor.report("leak", name, name, f"{lost} blocks are neither free nor quarantined")
        for load in self.coordinator.workers():
            if load.tokens or load.kv or load.requests:
                world._auditor.report("load_drift", COORDINATOR, load.name, f"it is idle, but has {load}")
