"""Prompts reach the workers and the policy, and are logged only where a restart can resume from them."""

from contextlib import ExitStack

import pytest
from clusters import add_worker, submit_request

from kvratchet.events import read_log
from kvratchet.runtime import Coordinator, Node, Router, Worker
from kvratchet.runtime.serving.service import ServingService
from kvratchet.sim import Crash, World

PROMPT = b"a secret prompt " * 100


@pytest.mark.parametrize("durable", [False, True], ids=["written behind", "durable"])
@pytest.mark.parametrize("remote", [False, True], ids=["embedded", "remote"])
def test_a_log_has_a_prompts_length_and_the_prompt_only_if_it_can_be_resumed(tmp_path, remote, durable):
    def policy(workers, demand):
        routed.append(demand.task.payload)
        return workers[0]

    routed = []
    with ExitStack() as stack:
        c, r, w = (stack.enter_context(Node(name, log=tmp_path / f"{name}.db", durable=durable)) for name in "crw")
        coordinator, worker = Coordinator(c, policy=policy, backoff=0), Worker(w, "union", coordinator=c.address)
        submitter = Router(r, coordinator=c.address) if remote else coordinator
        request, payloads = submitter.submit(1, prompt_tokens=1, output_tokens=1, payload=PROMPT), []
        while len(payloads) < 2:
            for job in [job for job in worker.changes(10) if job.active]:
                payloads.append(job.payload)
                job.finish() if job.attempt else job.fail("once")
        request.wait(10)
        assert payloads == routed == [PROMPT] * 2 and not any(
            node._host.service(ServingService).payloads._kept for node in (c, r)
        )
    tasks = {name: [r.event["task"] for r in read_log(tmp_path / f"{name}.db") if "task" in r.event] for name in "crw"}
    whole = {name: sum("payload" in task for task in some) for name, some in tasks.items()}
    assert whole == {"c": remote and durable, "r": 0, "w": 0}
    assert {task.get("payload_bytes") or len(task["payload"]) for some in tasks.values() for task in some} == {1600}
    assert not any(PROMPT in (tmp_path / f"{name}.db").read_bytes() for name in "rw")


def test_a_coordinator_that_resumes_sends_the_prompts_of_remote_requests_and_none_without_its_prompt():
    with World(latency_s=0.001) as world:
        coordinators = []
        world.spawn("r", lambda node: coordinators.append(Coordinator(node)), durable=True)
        worker, router = add_worker(world, "u"), Router(world.node("front"), coordinator=world.address("r"))
        world.run(1)
        world._impl.control_plane.interceptor = lambda message: [] if b"Assign" in message else None
        submit_request(coordinators[0], "embedded", payload=b"its caller dies")
        remote = submit_request(router, "remote", payload=PROMPT)
        world.run(0.5)
        world.inject(Crash(nodes=["r"], for_s=0.1))
        world._impl.control_plane.interceptor = None
        world.run(3)
        [job] = worker.changes()
        assert (job.request, job.payload) == ("remote", PROMPT)
        job.finish()
        remote.wait()
