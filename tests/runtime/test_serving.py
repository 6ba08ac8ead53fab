"""The coordinator with real sockets and processes, and what users pass to it."""

import signal
import subprocess
import sys

import anyio
import pytest
from helpers import eventually, filled, free_address, kvratchet

from kvratchet.runtime import Coordinator, Device, Node, Router, Worker, kv_affinity

DOOMED_ROUTER = """
import sys, time
from kvratchet.runtime import Node, Router
router = Router(Node("doomed"), coordinator=sys.argv[1])
router.submit(1, prompt_tokens=100, output_tokens=10, assign=False)
time.sleep(60)
"""


@pytest.fixture
def served(tmp_path):
    (tmp_path / "mine.py").write_text("def last(workers, demand):\n    return max(workers, key=lambda w: w.name)\n")
    command = [sys.executable, "-m", "kvratchet.cli", "coordinator", "--listen", "tcp://127.0.0.1:0"]
    options = ["--policy", "mine:last", "--kv-weight", "union=1", "--suspect", "2", "--log", "coordinator.db"]
    with subprocess.Popen(command + options, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and kvratchet("replay", tmp_path / "coordinator.db").returncode == 0


def test_a_killed_routers_reservations_go_and_anothers_stay(served, tmp_path):
    with Node("engines") as engines, Node("front") as front, Router(front, coordinator=served) as router:
        for name in ("a", "b"):
            Worker(engines, "union", coordinator=served, instance=name).wait_registered(10)
        router.submit(1, prompt_tokens=7, output_tokens=1, assign=False).next_attempt(10)
        with subprocess.Popen([sys.executable, "-c", DOOMED_ROUTER, served]) as doomed:
            try:
                eventually(lambda: [worker.score for worker in router.workers()] == [0, 15 + 210])
            finally:
                doomed.kill()
        eventually(lambda: [worker.score for worker in router.workers()] == [0, 15])
    eventually(lambda: "its router doomed is gone" in kvratchet("story", "1", tmp_path / "coordinator.db").stdout)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("remote", [False, True], ids=["embedded", "remote"])
def test_cancelled_tasks_leave_no_load_wherever_they_were(backend, remote):
    async def client(router, id, reached):
        async with router.submit(id, prompt_tokens=10, output_tokens=5, assign=False) as request:
            attempt = await request.next_attempt_async()
            if id % 2:
                assert await attempt.first_token().wait_async() == "applied"
                await request.wait_first_token_async()
            reached.append(request)
            await request.wait_async()

    async def main():
        async with Node("r") as r, Node("f") as f, Worker(f, "union", coordinator=r.address) as worker:
            coordinator, reached = Coordinator(r), []
            router = Router(f, coordinator=r.address) if remote else coordinator
            await worker.wait_registered_async(10)
            async with anyio.create_task_group() as clients:
                for id in range(6):
                    clients.start_soon(client, router, id, reached)
                while len(reached) < 6:
                    await anyio.sleep(0.01)
                assert [(w.tokens, w.kv) for w in coordinator.workers()] == [(30, 90)]
                clients.cancel_scope.cancel()
            assert {request.failure.code for request in reached} == {"cancelled"}
            eventually(lambda: [(w.tokens, w.kv, w.requests) for w in coordinator.workers()] == [(0, 0, 0)])

    anyio.run(main, backend=backend)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--listen", "7100"], "tcp://"),
        (["--listen", "tcp://0.0.0.0:0"], "advertise|secret"),
        (["--policy", "best"], "no policy 'best'"),
        (["--kv-weight", "prefill"], "ROLE=WEIGHT"),
        (["--listen", "tcp://127.0.0.1:0", "--kv-weight", "both=1"], "a role is one of"),
        (["--listen", "tcp://127.0.0.1:0", "--queue-timeout", "nan"], "queue_timeout"),
    ],
)
def test_the_command_refuses_a_bad_setting_in_one_line(arguments, said):
    result = kvratchet("coordinator", *arguments, timeout=30)
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert any(words in result.stderr for words in said.split("|"))


def submitting(id="a", **options):
    return lambda node: Coordinator(node).submit(id, **{"prompt_tokens": 1, "output_tokens": 1} | options)


def working(role="union", **options):
    return lambda node: Worker(node, role, coordinator=node.address, **options)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (submitting("x" * 513), "1 to 512 characters"),
        (submitting("\udc80"), "valid text"),
        (submitting(prompt_tokens=-1), "prompt_tokens must be at least 0"),
        (submitting(block_hashes=[2**64]), "64 bits"),
        (submitting(block_hashes=["a"]), "block_hashes is a sequence of whole numbers"),
        (submitting(images=(640, 480)), "pairs"),
        (submitting(images=[(0, 480)]), "a height must be at least 1"),
        (working("both"), "a role is one of encode, prefill, decode, union"),
        (working(port=70_000), "port must be from 1 to 65535"),
        (working(max_requests=0), "max_requests must be at least 1"),
        (working(devices=[0]), r"a device is a Device\(id"),
        (working(devices=[Device("gpu")]), "a field of the wrong type"),
        (working(instance=3), "an instance's name is"),
        (lambda node: [working()(node) for _ in range(2)], "set instance= or endpoint_id="),
        (lambda node: Coordinator(node.address), "node must be a Node"),
        (lambda node: Worker("prefill", node, coordinator=node.address), "node must be a Node"),
        (lambda node: Coordinator(node, policy=kv_affinity), "call it"),
        (lambda node: working()(node).report_cache(stored=[1]), "needs block_tokens="),
        (lambda node: Coordinator(node, kv_weights={"prefill": -1}), "from 0 up"),
        (lambda node: kv_affinity(cache_credit=float("nan")), "from 0 up"),
    ],
)
def test_bad_input_is_named(call, said):
    with Node("n") as node, pytest.raises((TypeError, ValueError), match=said):
        call(node)


def test_a_timeout_says_what_is_waited_for():
    with Node("n") as node:
        with pytest.raises(TimeoutError, match="waits for a prefill and a decode worker"):
            Coordinator(node).submit(1, prompt_tokens=1, output_tokens=1).wait(0)
        silent = free_address()  # An answer from the source would change the message.
        with pytest.raises(TimeoutError, match=f"for the sender to open the room; its source is {silent}"):
            node.receiver(1, node.register("kv", filled()), [0], source=silent).wait(0)
