"""Starts the coordinator, routers and workers of a case, and checks them once the faults have healed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

from ...runtime import Coordinator, Node, WorkerInfo
from ...runtime.handles import host_of
from ...runtime.serving.service import ServingService
from ..audit.liveness import running_node
from ..planning.scenario import COORDINATOR
from ..world import World
from .cases import Case
from .runs import PROMPT_S, CaseRun
from .serving_cases import RequestSpec, ServingCase, WorkerSpec
from .serving_loops import RouterLoop, Streams, WorkerLoop


class ServingRun(CaseRun):
    """A run of a coordinator with its standbys, routers and workers."""

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        serving = self._serving = cast(ServingCase, case.serving)
        self._requests = cast(Sequence[RequestSpec], case.workload)
        self._report = self._simulation.checker.report
        self._streams: Streams = {}
        self._routers: dict[str, RouterLoop] = {}
        self._workers: dict[str, WorkerLoop] = {}
        for name in serving.standbys:
            self._spawn(name, self._route, standby_for=COORDINATOR)
        for name in serving.routers:
            if not (name == COORDINATOR and serving.standbys):
                self._spawn(name, self._route)
        addresses = ",".join(map(world.address, serving.standbys or [COORDINATOR]))
        self._target = COORDINATOR if serving.by_name else addresses
        for spec in serving.workers:
            self._spawn(spec.name, partial(self._work, spec))

    def check(self) -> None:
        if not self._await(self._has_one_leader):
            self._report("stale_peer", COORDINATOR, COORDINATOR, "all is healed, and there is not just one leader")
        loops = [*self._routers.values(), *self._workers.values()]
        self._await(lambda: not any(loop.schedule for loop in loops) and not self._under_way())
        for name, request in self._under_way():
            self._report("blocking", name, request, f"it is unfinished {PROMPT_S} s after all was healed")
        self._check_load()
        self._simulation.drain()
        self._declare_dead_writers()
        if not any(node.quarantined() for node in self._simulation.nodes.values()):
            self._check_workers()
            self._check_routers()

    def _route(self, node: Node) -> None:
        node.wait_leading()
        requests = [spec for spec in self._requests if spec.router == node.name]
        loop = RouterLoop(node, self._serving, self._target, requests, self._streams, self._report)
        if node is self._world.node(node.name):  # A leader may be deposed and replaced before its loop gets here.
            self._routers[node.name] = loop
        loop.run()

    def _work(self, spec: WorkerSpec, node: Node) -> None:
        loop = self._workers[node.name] = WorkerLoop(node, spec, self._target, self._requests, self._streams)
        loop.run()

    def _has_one_leader(self) -> bool:
        nodes = [self._simulation.nodes[name] for name in self._serving.standbys or [COORDINATOR]]
        leading = [node for node in nodes if host_of(node).is_running()]
        return COORDINATOR in self._routers and leading == [self._routers[COORDINATOR].node]

    def _under_way(self) -> list[tuple[str, str]]:
        return [(name, request.id) for name, loop in self._routers.items() for request in loop.under_way]

    def _coordinator(self) -> Coordinator:
        return cast(Coordinator, self._routers[COORDINATOR].submitter)

    def _check_load(self) -> None:
        def loaded() -> list[WorkerInfo]:
            return [w for w in self._coordinator().workers() if w.tokens or w.kv or w.requests]

        self._await(lambda: not loaded())
        for worker in loaded():
            self._report("load_drift", COORDINATOR, worker.name, f"no router has a request, but there is {worker}")

    def _declare_dead_writers(self) -> None:
        """Declare the dead writers of quarantined blocks dead, as an operator would."""
        nodes = self._simulation.nodes
        for node in nodes.values():
            for writer in dict.fromkeys(writer for held in node.quarantined() for writer in held.writers):
                if running_node(writer, nodes) is None:
                    node.declare_dead(writer)

    def _check_workers(self) -> None:
        """Check that the coordinator has every worker as normal, and knows what each has cached."""
        coordinator, service = self._coordinator(), host_of(self._routers[COORDINATOR].node).service(ServingService)
        index, loads = service.prefix_index, service.load_tracker.loads if service.load_tracker else {}

        def problems() -> Iterator[tuple[str, str]]:
            listed = {worker.endpoint: worker for worker in coordinator.workers()}
            for name, loop in self._workers.items():
                worker = listed.get(loop.worker.endpoint)
                if worker is None or worker.state != "normal" or worker.serving == worker.endpoint.headless:
                    yield name, f"all is healed, but the coordinator has it as {worker}"
                elif index is not None:
                    keys = (key for key, load in loads.items() if load.endpoint == worker.endpoint)
                    indexed = index.blocks_of(next(keys))
                    if indexed != frozenset(loop.cached):
                        yield name, f"it has {loop.cached} cached, and the index says {indexed}"

        self._await(lambda: not any(problems()))
        for name, message in problems():
            self._report("stale_peer", COORDINATOR, name, message)

    def _check_routers(self) -> None:
        """Check that every call of a router was answered, and that each router can still get a request served."""
        for name, loop in self._routers.items():
            if any(receipt.outcome is None for receipt in loop.receipts):
                self._report("leak", name, name, "a call was never answered")
            request = loop.submitter.submit("probe", prompt_tokens=0, output_tokens=0, images=[(1, 1)])
            self._await(lambda request=request: request.ended_at is not None)
            if request.state != "done" or request.attempts > 1:
                self._report("stale_peer", name, request.id, "a request failed after all was healed")
