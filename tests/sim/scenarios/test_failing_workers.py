"""Workers that fail what they get, requests that fail wherever they go, and workers that share a name."""

from collections import Counter
from contextlib import contextmanager

import pytest
from clusters import add_worker, assigned, manual_cluster, states, submit_request
from helpers import filled

from kvratchet.runtime import Coordinator, Status, Worker
from kvratchet.sim import Crash, World


@contextmanager
def serving(names, broken, answer_s=3, after_first_token=False, **options):
    """Union workers. Those in `broken` fail all requests at once, and every worker fails the payload `poison`."""
    first_attempts = Counter()

    def loop(node):
        worker, due = Worker(node, "union", coordinator=world.address("r")), {}
        while True:
            for job in worker.changes(0.05 if due else None):
                first_attempts[node.name] += job.active and not job.attempt
                if node.name in broken or job.payload == b"poison":
                    if after_first_token:
                        job.first_token()
                    job.fail("out of memory")
                elif job.active:
                    due[job] = node.now() + answer_s
            for job in [job for job, time in due.items() if time <= node.now()]:
                job.finish(b"fine")
                del due[job]

    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r"), **options)
        for name in names:
            world.spawn(name, loop)
        world.run(0.1)
        yield world, coordinator, first_attempts


def traffic(world, coordinator, count, gap_s, prefix="r", **options):
    requests = []
    for number in range(count):
        requests.append(submit_request(coordinator, f"{prefix}{number}", **options))
        world.run(gap_s)
    return requests


@pytest.mark.parametrize("gap_s", [0.01, 0.5])
@pytest.mark.parametrize("broken", [{"u0"}, {"u0", "u1"}], ids=["one", "two"])
def test_a_worker_that_fails_every_request_is_taken_out(broken, gap_s):
    with serving(["u0", "u1", "u2"], broken) as (world, coordinator, first_attempts):
        requests = traffic(world, coordinator, 60, gap_s)
        assert [request.wait() for request in requests] == [b"fine"] * 60
        assert sum(first_attempts[name] for name in broken) <= 15 and "3 requests in a row" in world.story("u0")


def test_a_worker_that_fails_every_request_after_its_first_token_is_taken_out():
    with serving(["u0", "u1"], {"u0"}, after_first_token=True) as (world, coordinator, first_attempts):
        traffic(world, coordinator, 60, 0.05)
        assert first_attempts["u0"] == 3 and states(coordinator)["u0"] == "abnormal"


def test_a_failing_worker_is_tried_again_ever_more_seldom_and_is_back_once_it_is_well():
    with serving(["u0", "u1"], broken := {"u0"}) as (world, coordinator, first_attempts):
        traffic(world, coordinator, 400, 0.5)
        assert first_attempts["u0"] == 3 + 6  # After pauses of 5, 10, 20, 40, 60 and 60 s.
        assert "the last with worker_error: out of memory" in coordinator.workers()[0].reason
        broken.clear()
        traffic(world, coordinator, 130, 0.5, "later")
        first_attempts.clear()
        traffic(world, coordinator, 20, 0.5, "last")
        assert first_attempts["u0"] >= 9 and states(coordinator)["u0"] == "normal"


@pytest.mark.parametrize(("count", "gap_s"), [(1, 0), (12, 1)], ids=["once", "again and again"])
def test_a_poisonous_request_takes_out_nobody(count, gap_s):
    with serving(["u0", "u1", "u2"], ()) as (world, coordinator, _):
        requests = traffic(world, coordinator, count, gap_s, payload=b"poison")
        world.run(10)
        assert {request.attempts for request in requests} == {6}
        assert not any("Failing" in world.story(name) for name in ("u0", "u1", "u2"))


@pytest.mark.parametrize("options", [{"after_first_token": True}, {"retries": 0}])
def test_a_poisonous_request_that_its_client_submits_again_and_again_takes_out_nobody(options):
    with serving([f"u{number}" for number in range(8)], (), **options) as (world, coordinator, _):
        traffic(world, coordinator, 60, 0.05, payload=b"poison")
        assert set(states(coordinator).values()) == {"normal"}


def test_retries_find_a_healthy_worker_among_more_broken_ones_than_there_are_retries():
    names = [f"u{number}" for number in range(16)]
    with serving(names, set(names[:8]), answer_s=10) as (world, coordinator, _):
        requests = traffic(world, coordinator, 200, 0.2)
        world.run(30)
        assert sum(request.state != "done" for request in requests) <= 2


def test_after_a_burst_of_poisonous_requests_all_are_back_with_the_first_retries():
    with serving(["u0", "u1", "u2"], ()) as (world, coordinator, _):
        traffic(world, coordinator, 30, 0, payload=b"poison")
        world.run(0.1)
        assert "normal" in states(coordinator).values()
        world.run(0.2)
        assert set(states(coordinator).values()) == {"normal"}


def test_the_last_worker_stays_in_or_comes_back_so_that_requests_fail_with_their_cause():
    with serving(["u0", "u1"], {"u0"}, answer_s=0.1) as (world, coordinator, _):
        traffic(world, coordinator, 100, 0.5)
        assert states(coordinator)["u0"] == "abnormal"
        world.inject(Crash(nodes=["u1"]))
        world.run(7)
        requests = traffic(world, coordinator, 5, 0.1, "later")
        world.run(7)
        assert {request.failure.message for request in requests} == {"out of memory (attempt 6)"}


def test_of_the_two_sides_of_failing_rooms_it_is_the_one_that_fails_them_all():
    def loop(node):
        kv = node.register("kv", filled(width=64 if node.name == "d0" else 32))
        worker = Worker(node, "prefill" if node.name[0] == "p" else "decode", coordinator=world.address("r"))
        while True:
            for job in worker.changes(None):
                if job.active and not (room := job.outgoing or job.incoming):
                    job.sender(kv).send([]) if job.sender_args else job.receiver(kv, [])
                elif job.active and room.poll() is Status.SUCCESS:
                    job.finish()

    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r"))
        for name in ("p0", "p1", "d0", "d1", "d2"):
            world.spawn(name, loop)
        requests = traffic(world, coordinator, 20, 0.1)
        assert [name for name, state in states(coordinator).items() if state != "normal"] == ["d0"]
        assert all(request.wait() == b"" for request in requests)


# Names


def test_of_two_live_workers_with_one_name_only_the_newer_gets_work_and_both_nodes_say_so(caplog):
    with manual_cluster() as (world, coordinator, _):
        older, newer = (add_worker(world, name, instance="twin") for name in ("u0", "u1"))
        for number in range(4):
            submit_request(coordinator, number)
        world.run(3)
        assert (len(older.changes()), len(newer.changes())) == (0, 4)
        assert [info.reason for info in coordinator.workers()] == [
            f"a newer worker has the same name, on {world.node('u1').peer}",
            None,
        ]
        assert caplog.text.count("two live union workers are named twin") == 2
        newer.close()
        world.run(1)
        assert len(older.changes()) == 4


def test_a_worker_that_restarts_at_another_address_gets_all_the_work_at_once_and_nobody_complains(caplog):
    with manual_cluster() as (world, coordinator, _):
        add_worker(world, "u0", instance="same")
        world.inject(Crash(nodes=["u0"]))
        restarted = add_worker(world, "u1", instance="same")
        requests = [submit_request(coordinator, number) for number in range(4)]
        world.run(10)
        assert len(restarted.changes()) == 4 and assigned(requests[0]) == ["same"]
        assert {request.attempts for request in requests} == {1} and "two live" not in caplog.text
