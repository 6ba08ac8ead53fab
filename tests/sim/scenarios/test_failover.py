"""A and B stand by for the coordinator R, and A leads first. F is a router, and U does only what the test says."""

from contextlib import contextmanager

import pytest
from clusters import loads, submit_request
from sim_helpers import MessageInterceptor

from kvratchet.runtime import Coordinator, Node, Router, Timeouts, Worker
from kvratchet.runtime.serving.service import ServingService
from kvratchet.sim import Crash, FailLog, Partition, Pause, Shutdown, World

LEASE_S = Timeouts().lease


@contextmanager
def cluster(*names, target="r", **options):
    def lead(node):
        node.wait_leading()
        world.coordinator = Coordinator(node)
        node.wait_deposed()

    with World(latency_s=0.001) as world:
        for name in "ab":
            world.spawn(name, lead, standby_for="r")
            world.run(0.01)
        workers = [Worker(world.node(name), "union", coordinator=target, **options) for name in names]
        router = Router(world.node("f"), coordinator=target)
        world.run(0.1)
        yield world, router, *workers
        router.close()


def leader(world):
    return world.node("r").address.removeprefix("tcp://")[0]


@pytest.mark.parametrize("target", ["r", "tcp://a:7000,tcp://b:7000"], ids=["by name", "by addresses"])
@pytest.mark.parametrize("kind", [Crash, Pause, Partition, FailLog])
def test_what_was_under_way_and_what_came_meanwhile_goes_on_within_the_lease(kind, target):
    with cluster("u", target=target) as (world, router, worker):
        streaming = submit_request(router, "streaming")
        [job] = worker.changes(1)
        job.first_token()
        world.run(0.1)
        world.inject(kind(nodes=("a",), for_s=20))
        began_at, late = world.now(), submit_request(router, "late")
        job.finish(b"answer")
        [job] = worker.changes(10) and worker.changes(10)
        job.finish()
        assert (streaming.wait(1), late.wait(1), leader(world)) == (b"answer", b"", "b")
        assert world.now() - began_at < LEASE_S + 0.3 and loads(world.coordinator) == {"u": 0}
        newcomer = Worker(world.node("new"), "union", coordinator=target)
        newcomer.wait_registered(0.1)


def test_a_leader_that_closes_hands_over_at_once():
    with cluster("u") as (world, router, worker):
        world.inject(Shutdown(nodes=("a",)))
        world.run(0.01)
        submit_request(router)
        assert worker.changes(0.3)


@pytest.mark.parametrize("direction", ["in", "out", "both"])
def test_a_call_applies_once_whether_or_not_the_last_leader_had_stored_it(direction):
    with cluster("u") as (world, router, _):
        attempt = submit_request(router, prompt=100, output=20, assign=False).next_attempt(1)
        receipt = attempt.release("union", kv=False)
        world.run(0.0012)  # The call has arrived, but is not yet stored.
        world.inject(Partition(nodes=("a",), direction=direction))
        assert receipt.wait(LEASE_S + 1) == ("repeat" if direction == "in" else "applied")
        assert [(worker.tokens, worker.kv) for worker in router.workers()] == [(0, 120)]


def test_a_worker_refuses_a_deposed_leader_and_that_steps_down():
    with cluster("u") as (world, router, worker):
        first = world.node("a")
        MessageInterceptor(world).delay("Assign", LEASE_S + 2)
        request = submit_request(router)
        world.run(0.1)
        world.inject(FailLog(nodes=("a",)))  # Only a worker can now tell A that it is deposed.
        world.run(LEASE_S + 3)
        assert world.node("u").dropped()["from a deposed leader"] and first.wait_deposed(0)
        [job] = worker.changes()
        job.finish()
        assert (request.wait(1), request.attempts) == (b"", 1)


def test_a_successor_routes_only_to_workers_that_have_answered():
    with cluster("u0", "u1", "dead") as (world, router, *workers):
        world.inject(Crash(nodes=("a", "dead")))
        requests = [submit_request(router, id) for id in "wxyz"]
        world.run(LEASE_S + 1.3)
        assert [len(worker.changes()) for worker in workers[:2]] == [2, 2]
        assert {request.attempts for request in requests} == {1}
        assert "has not answered" in router.workers()[0].reason


def test_a_successor_counts_every_silence_afresh():
    with cluster("u") as (world, router, worker):
        request = submit_request(router)
        [job] = worker.changes(1)
        world.inject(Crash(nodes=("a",)))
        world.inject(Pause(nodes=("u",), for_s=LEASE_S + 4))
        world.run(LEASE_S + 5)
        job.finish()
        assert (request.wait(1), request.attempts) == (b"", 1)


def test_a_deposed_leaders_own_requests_fail_and_its_calls_say_why():
    with cluster() as (world, _):
        request, first = submit_request(coordinator := world.coordinator), world.node("a")
        world.inject(Pause(nodes=("a",), for_s=LEASE_S + 1))
        world.run(LEASE_S + 1.01)
        assert first.wait_deposed(0) and "deposed" in request.failure.message
        with pytest.raises(RuntimeError):
            submit_request(coordinator, "b")


def test_another_node_at_the_dead_leaders_address_ends_no_registration():
    with cluster("u") as (world, router, worker):
        request = submit_request(router)
        [job] = worker.changes(1)
        world.inject(Crash(nodes=("a",), for_s=30))
        world._impl.control_plane.listening["tcp://a:7000"] = world.node("outsider")._host.driver
        job.finish(b"answer")
        assert request.wait(LEASE_S + 1) == b"answer"


def test_a_long_outage_of_the_database_refuses_requests_and_a_short_one_holds_them():
    with cluster("u") as (world, router, worker):
        world.inject(FailLog(nodes=("r",), for_s=4 * LEASE_S))
        held = submit_request(router, "held")
        world.run(3 * LEASE_S)
        refused = submit_request(router, "refused")
        [job] = worker.changes(2 * LEASE_S)
        job.finish()
        assert (held.wait(1), refused.failure.code) == (b"", "log_failed")


def test_a_message_for_a_name_is_taken_by_no_other():
    with World() as world:
        other_node = world.node("other")
        Coordinator(other_node)
        world.node("r")
        world._impl.control_plane.listening[world.address("r")] = other_node._host.driver
        Worker(world.node("u"), "union", coordinator="r")
        world.run(3)
        assert not other_node._host.service(ServingService).load_tracker.loads and other_node.dropped()


def test_a_name_needs_discovery():
    with Node("n") as node, pytest.raises(ValueError, match="pass discovery="):
        Worker(node, "union", coordinator="r")


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://127.0.0.1:1", "looks like etcd://"),
        ("etcd://127.0.0.1", "HOST:PORT"),
        ("etcd://127.0.0.1:1?ca=x", "only etcd.tls"),
        ("etcd+tls://127.0.0.1:1?ca=/no/such/file", "cannot load /no/such/file"),
    ],
)
def test_a_bad_url_for_discovery_is_refused_at_once(url, complaint):
    with pytest.raises(ValueError, match=complaint):
        Node("n", discovery=url)
