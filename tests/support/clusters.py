"""Clusters for simulated scenarios about requests. The coordinator is on R; P and D are prefill and decode workers."""

from contextlib import contextmanager

from kvratchet.runtime import Coordinator, Worker
from kvratchet.sim import World
from kvratchet.sim.engines import ENGINES, EngineConfig, Limits, OnNode, Timing


@contextmanager
def cluster(prefills=1, decodes=1, blocks=100, prefill_ms=100, **options):
    """Yield a world with modelled engines, and its coordinator.

    A block is one token. Prefill takes a step of 100 ms, and decode takes 10 ms a token.
    """
    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r"), **options)

        def run(role, step_ms, node):
            config = EngineConfig(Limits(blocks, 1, 8192, 256), Timing(step_ms=step_ms), 1)
            ENGINES[role](OnNode(node, world.address("r")), config).run()

        for index in range(prefills):
            world.spawn(f"p{index}", lambda node: run("prefill", prefill_ms, node))
        for index in range(decodes):
            world.spawn(f"d{index}", lambda node: run("decode", 10, node))
        world.run(0.01)
        yield world, coordinator
    assert not any(loads(coordinator).values())


@contextmanager
def manual_cluster(*names, **options):
    """Yield a world, its coordinator, and workers that do only what the test tells them to."""
    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r"), **options)
        workers = {name: add_worker(world, name) for name in names}
        yield world, coordinator, workers
        for request in list(coordinator._requests.values()):
            request.cancel()
    assert not any(worker.tokens or worker.kv or worker.requests for worker in coordinator.workers())


def add_worker(world, name, **options):
    """Register a worker on a new node. The first letter of its name gives its role."""
    role = {"e": "encode", "p": "prefill", "d": "decode", "u": "union"}[name[0]]
    worker = Worker(world.node(name), role, coordinator=world.address("r"), **options)
    world.run(0.01)
    return worker


def submit_request(coordinator, id="a", prompt=8, output=10, **options):
    return coordinator.submit(id, prompt_tokens=prompt, output_tokens=output, **options)


def assigned(request, role=None):
    """Return the name of the request's worker for that role, or the names of all its workers."""
    workers = request.attempt.workers
    return workers[role].name if role else [endpoint.name for endpoint in workers.values()]


def loads(coordinator):
    return {worker.name: worker.tokens + worker.kv for worker in coordinator.workers()}


def states(coordinator):
    return {worker.name: worker.state for worker in coordinator.workers()}
