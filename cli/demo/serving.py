"""A prefill process is killed under load, and its requests are retried. The "model" turns a prompt into capitals."""

import multiprocessing
from pathlib import Path

import numpy as np

from ...fsm.serving.worker_protocol import Role
from ...runtime import Assignment, BlockAllocator, Coordinator, Node, Request, Status, Timeouts, Worker
from .checking import TIMEOUT_S, check

_WORKERS: dict[str, Role] = {"prefill-0": "prefill", "prefill-1": "prefill", "decode-0": "decode"}
_TIMEOUTS = Timeouts(heartbeat=0.25, suspect=1.5)
_REQUESTS, _BLOCK_BYTES, _PREFILL_S = 8, 32, 0.2


def _run_worker(name: str, coordinator: str) -> None:
    """Run one worker's engine loop. The prompt's bytes stand in for its KV cache."""
    memory = np.zeros((4 * _REQUESTS, _BLOCK_BYTES), np.uint8)
    with Node(name, timeouts=_TIMEOUTS) as node, Worker(node, _WORKERS[name], coordinator=coordinator) as worker:
        kv = node.register("kv", memory)
        allocator, blocks = BlockAllocator(kv), dict[Assignment, list[int]]()
        while jobs := worker.changes(TIMEOUT_S):
            for job in jobs:
                if not job.active:
                    allocator.free(blocks.pop(job, []))
                elif job not in blocks:
                    blocks[job] = allocator.allocate(1) or []
                    _ = job.sender(kv) if job.sender_args else job.receiver(kv, blocks[job])
                elif job.outgoing and job.outgoing.poll() is Status.WAITING_FOR_INPUT:
                    node.sleep(_PREFILL_S)
                    memory[blocks[job]] = list(job.payload.ljust(_BLOCK_BYTES))
                    job.outgoing.send(blocks[job])
                elif (room := job.incoming or job.outgoing) and room.poll() is Status.SUCCESS:
                    job.finish(memory[blocks[job]].tobytes().rstrip().upper())


def _prefill_of(request: Request) -> str:
    """Return the name of the prefill worker of the request's current attempt."""
    return request.attempt.workers["prefill"].name if request.attempt else "nobody"


def _print_loads(coordinator: Coordinator) -> None:
    for worker in coordinator.workers():
        why = f"  ({worker.reason})" if worker.reason else ""
        print(f"  {worker.name:10} {worker.state:9} {worker.tokens:4} tokens {worker.kv:4} KV{why}")


def serve_through_a_kill(folder: Path) -> Path:
    """Serve requests while one prefill worker is killed, and return the path of the coordinator's log."""
    log, spawn = folder / "coordinator.db", multiprocessing.get_context("spawn")
    with Node("coordinator", log=log, timeouts=_TIMEOUTS) as node:
        coordinator = Coordinator(node)
        processes = {
            name: spawn.Process(target=_run_worker, args=(name, node.address), daemon=True) for name in _WORKERS
        }
        for process in processes.values():
            process.start()
        give_up = node.now() + TIMEOUT_S
        while sum(worker.serving for worker in coordinator.workers()) < len(_WORKERS):
            check(node.now() < give_up, "the workers did not register")
            node.sleep(0.01)
        prompts = [f"hello {number}".encode() for number in range(_REQUESTS)]
        requests = [
            coordinator.submit(i, prompt_tokens=100, output_tokens=10, payload=p) for i, p in enumerate(prompts)
        ]
        first_tried = [_prefill_of(request) for request in requests]
        print(f"{_REQUESTS} requests are submitted, and the workers' load is:")
        _print_loads(coordinator)
        node.sleep(_PREFILL_S / 2)
        processes["prefill-0"].kill()
        print("prefill-0 is killed", flush=True)
        for request, prompt, first in zip(requests, prompts, first_tried, strict=True):
            answer = request.wait(TIMEOUT_S)
            check(answer == prompt.upper(), f"request {request.id} got the answer {answer}")
            retry = f", retried on {_prefill_of(request)}" * (request.attempts > 1)
            print(f"  request {request.id} went to {first}{retry}: {answer.decode()}")
        print("every answer is right, and the workers' load is:")
        _print_loads(coordinator)
        check(not any(worker.tokens or worker.kv for worker in coordinator.workers()), "load was left over")
    for process in processes.values():
        process.kill()
        process.join()
    return log
