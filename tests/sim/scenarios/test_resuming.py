"""A durable coordinator on R restarts. F is a remote router, and U a worker that does only what the test says."""

from contextlib import contextmanager

import pytest
from clusters import add_worker, assigned, loads, states, submit_request

from kvratchet.runtime import Coordinator, Router
from kvratchet.sim import Crash, FailLog, Partition, Shutdown, World


@contextmanager
def resumable(*names, durable=True, **options):
    with World(latency_s=0.001) as world:
        Coordinator(world.node("r", durable=durable))
        workers = [add_worker(world, name, **options) for name in names]
        router = Router(world.node("f"), coordinator=world.address("r"))
        world.run(0.1)
        yield world, router, *workers
        router.close()


def restart(world, kind=Crash, down_s=3, **options):
    world.inject(kind(nodes=("r",), for_s=down_s))
    world.run(down_s + 2)  # The node is up for a while before its coordinator is.
    return Coordinator(world.node("r"), **options)


@pytest.mark.parametrize("kind", [Crash, Shutdown])
def test_a_request_goes_on_through_a_restart_with_its_load(kind):
    with resumable("u") as (world, router, worker):
        request = submit_request(router, prompt=100, output=20)
        [job] = worker.changes(1)
        job.first_token()
        world.run(0.1)
        coordinator = restart(world, kind)
        assert loads(coordinator) == {"u": 120} and job.active
        job.finish(b"answer")
        assert (request.wait(1), request.attempts, loads(coordinator)) == (b"answer", 1, {"u": 0})


def test_without_durability_a_request_fails_and_the_worker_registers_anew():
    with resumable("u", durable=False) as (world, router, worker):
        request = submit_request(router)
        [job] = worker.changes(1)
        coordinator = restart(world)
        world.run(10)
        assert (request.state, job.active, states(coordinator)) == ("failed", False, {"u": "normal"})


def test_what_happened_meanwhile_is_reconciled_and_the_queue_keeps_its_order():
    with resumable("u", max_requests=1) as (world, router, worker):
        first, second, third = (submit_request(router, id) for id in "abc")
        [job] = worker.changes(1)
        world.run(0.1)
        world.inject(Crash(nodes=("r",), for_s=3))
        job.finish(b"done meanwhile")
        second.cancel()
        late = submit_request(router, "d")
        world.run(3.1)
        Coordinator(world.node("r"))
        assert first.wait(10) == b"done meanwhile"
        world.run(10)
        assert [r.state for r in (second, third, late)] == ["failed", "running", "queued"]


def test_a_worker_that_died_meanwhile_loses_its_attempt_to_another():
    with resumable("u0", "u1") as (world, router, *_):
        request = submit_request(router)
        world.run(0.1)
        world.inject(Crash(nodes=(dead := assigned(request, "union"),)))
        restart(world)
        world.run(7)
        assert request.attempts == 2 and assigned(request, "union") != dead


def test_a_worker_that_was_silent_gets_no_work_until_it_is_heard():
    with resumable("u") as (world, *_):
        world.inject(Partition(nodes=("u",), for_s=20))
        world.run(7)
        coordinator = restart(world)
        world.run(1)
        assert states(coordinator) == {"u": "abnormal"}
        world.run(10)
        assert states(coordinator) == {"u": "normal"}


def test_a_request_of_the_coordinators_own_process_ends_with_it():
    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r", durable=True))
        worker = add_worker(world, "u")
        submit_request(coordinator)
        [job] = worker.changes(1)
        coordinator = restart(world)
        world.run(0.1)
        assert not job.active and loads(coordinator) == {"u": 0} and "restarted" in world.story("a")


@pytest.mark.parametrize("replaced_after_s", [1, 8], ids=["before it is missed", "after"])
def test_a_follower_that_was_replaced_takes_nothing_with_it_when_it_retires(replaced_after_s):
    with resumable("u", followers=1) as (world, router, leader):
        follower = {"instance": "u", "endpoint_id": 1, "headless": True}
        add_worker(world, "u-old", **follower)
        world.inject(Crash(nodes=("u-old",)))
        world.run(replaced_after_s)
        add_worker(world, "u-new", **follower)
        request = submit_request(router)
        [job] = leader.changes(1)
        job.first_token()
        world.run(0.1)
        restart(world, down_s=1)
        world.run(70)
        assert request.state == "streaming"


def test_work_that_a_failing_log_holds_back_is_no_workers_stall():
    with World(latency_s=0.001) as world:
        coordinator = Coordinator(world.node("r", durable=True), stall_timeout=4)
        worker = add_worker(world, "u")
        world.inject(FailLog(nodes=("r",), for_s=20))
        request = submit_request(coordinator)
        [job] = worker.changes(30)
        job.finish()
        assert (request.wait(1), request.attempts) == (b"", 1)
