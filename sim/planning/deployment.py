"""What a scenario means for its coordinator and its engines, on either path."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import wraps

from ...fsm.serving.load_tracker import KV_WEIGHTS
from ...fsm.serving.policies import POLICIES, Candidate, Demand, Policy, kv_affinity, routes_by_cache
from ...fsm.serving.routes import SPLIT, UNION, WITH_ENCODE
from ...fsm.serving.unlogged_messages import WorkerInfo
from ...fsm.serving.worker_protocol import Role, Task
from ...transports.memory import SizeOnlyPool
from ..engines import ENGINES, EngineConfig, EngineObserver, Limits, ModelledEngine, StepWork
from ..traces.reader import simulation_errors
from ..traces.trace import Trace
from .memory import check_memory
from .scenario import COORDINATOR, Group, Scenario

WAIT_FOR_WORKERS_S = 5
_START_LATENCIES = 25
"""A worker has registered, and has started its cache, within this many one-way latencies."""
_STALL_S = 120


class Deployment:
    """The settings of a scenario's coordinator and engines.

    Args:
        policy: Replaces the scenario's routing policy.
    """

    def __init__(self, scenario: Scenario, policy: Policy | None) -> None:
        self.scenario, routing, groups = scenario, scenario.routing, scenario.groups()
        self.start_s = max(0.001, _START_LATENCIES * scenario.network.latency_s)
        """When every worker is ready, if there are no faults."""
        self.stall_s = _STALL_S + 2 * max(map(self._longest_step_s, groups))
        self.kv_weights: dict[Role, float] = {**KV_WEIGHTS}
        self.kv_weights |= {role: float(getattr(routing, f"{role}_kv_weight")) for role in (*SPLIT, *UNION)}
        self.policy = self._among_those_that_fit(policy or self._policy_of_scenario())
        by_size = sorted(groups, key=lambda group: group.pool.blocks)
        self._largest: dict[Role, Limits] = {group.role: self._limits_of(group) for group in by_size}
        self._tokens_that_always_fit = min(
            limits.blocks * limits.block_tokens - limits.state_tokens - limits.window_tokens * limits.window_share - 1
            for limits in self._largest.values()
        )
        self.request_s = {name: group.timing.request_ms / 1000 for name, group in scenario.workers().items()}
        """By worker, the time that it adds to each request outside of its steps."""

    @staticmethod
    def routing_seed(seed: int) -> int:
        return seed % 2**53

    def configs(self, observer: EngineObserver) -> dict[str, EngineConfig]:
        """Return the settings of each worker's engine, by the worker's name."""
        scenario, model, encode = self.scenario, self.scenario.model, self._largest.get("encode")
        embeddings = encode and SizeOnlyPool(encode.blocks, model.block_tokens * model.embedding_bytes_per_token)
        common = (model.kv_bytes_per_token, embeddings, scenario.cache and scenario.cache.sizes())
        reports, can_prefill = routes_by_cache(self.policy), scenario.routing.local_prefill_tokens is not None
        return {
            name: EngineConfig(self._limits_of(group), group.timing, *common, reports, observer, can_prefill)
            for name, group in scenario.workers().items()
        }

    def refusal(self, task: Task) -> str | None:
        """Return why a request is too large for every way to serve it, or None if there is a way that it fits."""
        if task.prompt_tokens + task.output_tokens + task.image_tokens <= self._tokens_that_always_fit:
            return None
        largest = self._largest
        split = WITH_ENCODE if task.image_tokens and "encode" in largest else SPLIT
        refusals = [
            next(filter(None, (ENGINES[role].refusal(task, largest[role]) for role in path)), None)
            for path in (split, UNION)
            if path[-1] in largest
        ]
        return refusals[0] if all(refusals) else None

    def _limits_of(self, group: Group) -> Limits:
        pool, model = group.pool, self.scenario.model
        state, window = (size / model.kv_bytes_per_token for size in (model.state_bytes, model.window_bytes_per_token))
        return Limits(
            pool.blocks,
            model.block_tokens,
            pool.max_batch_tokens,
            pool.max_sequences,
            state,
            model.window_tokens,
            window,
        )

    def _longest_step_s(self, group: Group) -> float:
        """Return an upper bound on the seconds that one step of this group's engines takes."""
        limits = self._limits_of(group)
        batch, context = limits.max_batch_tokens, limits.blocks * limits.block_tokens
        return group.timing.pace(StepWork(batch, batch * context, batch, limits.max_sequences, context), 1).first_s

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
        scenario = self.scenario
        sizes = {(role, pool.blocks) for role, pool in scenario.groups()}
        if len(sizes) == len(dict(sizes)):
            return policy
        capacity = {name: pool.blocks * scenario.model.block_tokens for name, (_, pool) in scenario.workers().items()}
        limits = self._limits_of(scenario.groups()[0])

        @wraps(policy)
        def choose(workers: Sequence[Candidate], demand: Demand) -> Candidate:
            engine, largest = ENGINES[demand.role], max(capacity[worker.name] for worker in workers)
            tokens = min(engine.tokens_held(demand.task) + engine.extra_tokens(demand.task, limits), largest)
            return policy([worker for worker in workers if tokens <= capacity[worker.name]], demand)

        return choose


def check_can_simulate(scenario: Scenario, trace: Trace) -> None:
    """Raise `InputError` if the trace cannot be simulated, or `ValueError` if the cluster would not fit in memory."""
    for error in simulation_errors(trace):
        raise error
    check_memory(scenario, len(trace))


def leaks(engines: Mapping[str, ModelledEngine], workers: Iterable[WorkerInfo]) -> Iterator[tuple[str, str, str, str]]:
    """Yield the kind, node, key and message of a violation for all blocks and load that an idle cluster still has."""
    for name, engine in engines.items():
        if lost := engine.blocks_unaccounted():
            yield "leak", name, name, f"{lost} blocks are neither free nor quarantined"
    for worker in workers:
        if worker.tokens or worker.kv or worker.requests:
            yield "load_drift", COORDINATOR, worker.name, f"it is idle, but has {worker}"
