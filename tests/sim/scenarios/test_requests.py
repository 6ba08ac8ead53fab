"""What must never happen to requests and workers. R, the router, is where the coordinator lives."""

import pytest
from clusters import assigned, cluster, loads, states, submit_request
from helpers import filled
from lamp import LAMP, Installed
from sim_helpers import MessageInterceptor, Side

from kvratchet.runtime import Coordinator, RequestError, Worker
from kvratchet.sim import Crash, FailLog, Partition, Pause, Shutdown, World


def test_the_dispatch_to_d_fails_so_ps_room_is_cancelled_and_a_new_attempt_starts_elsewhere():
    with cluster(decodes=2, backoff=1) as (world, coordinator):
        request = submit_request(coordinator)
        world.inject(Crash(nodes=[dead := assigned(request, "decode")]))
        while request.state == "running":
            world.run(0.1)
        assert request.state == "backing_off" and not any(loads(coordinator).values())
        request.wait()
        assert request.attempts == 2 and assigned(request, "decode") != dead and "OwnerAborted" in world.story("a")


@pytest.mark.parametrize("after_ms", [0, 0.5, 1.5, 2.5, 50, 102.5, 103.5, 104.5, 105.5, 110, 116.5, 150, 205.5])
def test_the_client_leaves_at_each_point_in_turn(after_ms):
    with cluster() as (world, coordinator):
        request = submit_request(coordinator)
        world.run(after_ms / 1000)
        assert any(loads(coordinator).values())
        request.cancel()
        assert request.failure.code == "cancelled" and not any(loads(coordinator).values())


def test_p_carries_no_load_once_the_first_token_has_arrived_even_if_its_own_report_is_lost():
    with cluster() as (world, coordinator):
        MessageInterceptor(world).lose("Finished", sender="p0")
        request = submit_request(coordinator, output=50)
        assert loads(coordinator) == {"p0": 16, "d0": 116}
        assert coordinator.changes(1) == [request] and request.state == "streaming"
        assert loads(coordinator) == {"p0": 0, "d0": 116}


def test_a_report_whose_answer_is_lost_is_sent_again_much_later_and_releases_once():
    with cluster(prefill_ms=10_000) as (world, coordinator):
        interceptor = MessageInterceptor(world)
        interceptor.lose("Noted", times=3)
        interceptor.delay("Finished", 0, 5, sender="d0")
        submit_request(coordinator).wait()
        submit_request(coordinator, "b")
        world.run(8)
        assert loads(coordinator) == {"p0": 16, "d0": 36}


@pytest.mark.parametrize("tag", ["Assign", "Producing", "Finished", "Noted"])
def test_one_message_is_lost_and_the_first_attempt_still_finishes(tag):
    with cluster() as (world, coordinator):
        interceptor = MessageInterceptor(world)
        interceptor.lose(tag)
        request = submit_request(coordinator)
        request.wait(3)
        assert request.attempts == 1 and interceptor.caught == [tag]


def test_a_cancellation_overtakes_its_assignment_and_no_work_starts():
    with cluster() as (world, coordinator):
        MessageInterceptor(world).delay("Assign", 0.5, times=2)
        submit_request(coordinator).cancel()
        world.run(2)
        assert "Assign from r" in world.story("a") and "Open" not in world.story("a")


def test_a_request_is_not_retried_once_its_output_has_begun():
    with cluster(decodes=2) as (world, coordinator):
        request = submit_request(coordinator, output=90)
        coordinator.changes(1)
        world.inject(Crash(nodes=[assigned(request, "decode")]))
        with pytest.raises(RequestError, match=r"d\d has been silent"):
            request.wait()
        assert request.attempts == 1


def test_retries_back_off_and_end_with_the_last_cause():
    with World() as world:
        coordinator = Coordinator(world.node("r"), retries=2, backoff=1)
        Worker(world.node("p"), "prefill", coordinator=world.address("r"))
        decode = Worker(world.node("d"), "decode", coordinator=world.address("r"))
        request, times = submit_request(coordinator), []
        while request.ended_at is None:
            for job in decode.changes(0.5):
                times += [round(world.now())] * job.active
                job.fail("out of memory")
        assert times == [0, 1, 3] and request.failure.message == "out of memory (attempt 3)"


def test_three_samples_and_a_retry_each_have_a_room_of_their_own():
    with cluster(prefills=2, policy="round-robin") as (world, coordinator):
        samples = [submit_request(coordinator, f"a/{sample}") for sample in range(3)]
        world.run(0.05)
        world.inject(Crash(nodes=[assigned(samples[1], "prefill")], for_s=0.1))
        for sample in samples:
            sample.wait()
        rooms = {key for node in world._impl.nodes.values() for key in node._host.engine.store("receiver").tombstones}
        assert [sample.attempts for sample in samples] == [1, 2, 1] and len(rooms) == 4


@pytest.mark.parametrize("fault", [Pause, Partition, Crash, Shutdown])
@pytest.mark.parametrize("for_s", [10, 100])
def test_a_worker_gets_no_work_while_it_is_away_and_gets_work_again_when_it_is_back(fault, for_s):
    with cluster(prefills=2, policy="round-robin") as (world, coordinator):
        world.inject(fault(nodes=["p0"], for_s=for_s))
        world.run(8)
        assert states(coordinator).get("p0") == (None if fault is Shutdown else "abnormal")
        for request in [submit_request(coordinator, id) for id in "ab"]:
            request.wait(1)
        world.run(for_s + 2)
        assert [w.state for w in coordinator.workers()] == ["normal"] * 3
        requests = [submit_request(coordinator, id) for id in "cd"]
        assert loads(coordinator)["p0"] and [request.wait(1) for request in requests]


def test_a_worker_that_restarts_onto_a_failing_disk_sets_up_and_serves_once_the_disk_is_back():
    with cluster() as (world, coordinator):
        world.inject(FailLog(nodes=["p0"], for_s=10))
        world.inject(Crash(nodes=["p0"], for_s=1))
        world.inject(Pause(nodes=["p0"], for_s=2))
        world.run(3)
        world.node("p0").register("more", filled())
        world.run(10)
        submit_request(coordinator).wait(1)


def test_a_paused_router_blames_no_worker():
    with cluster() as (world, coordinator):
        request = submit_request(coordinator)
        world.inject(Pause(nodes=["r"], for_s=20))
        request.wait()
        assert request.attempts == 1 and "abnormal" not in world.story("p0") + world.story("d0")


def test_r_books_load_and_dies_and_its_delayed_assignment_starts_nothing_that_lasts():
    with cluster() as (world, coordinator):
        MessageInterceptor(world).delay("Assign", 10)
        request = submit_request(coordinator)
        world.run(0.5)
        world.inject(Crash(nodes=["r"], for_s=0.1))
        world.run(0.2)
        successor = Coordinator(world.node("r"))
        world.run(15)
        assert "Restarted" in world.story("a") and "not_registered" in world.story("a")
        submit_request(successor).wait(1)
        assert not any(loads(successor).values())
        request.cancel()  # This clears the dead coordinator's load, which `cluster` checks.


def test_p_and_d_see_requests_in_opposite_orders_with_full_pools_and_a_ten_minute_queue():
    with cluster(blocks=10, prefill_ms=600_000, stall_timeout=700) as (world, coordinator):
        interceptor = MessageInterceptor(world)
        interceptor.delay("Assign", 0.5)  # Request a reaches P last.
        interceptor.delay("Assign", 0, times=2)
        interceptor.delay("Assign", 0.5)  # Request b reaches D last.
        requests = [submit_request(coordinator, id, prompt=8, output=1) for id in "ab"]
        for request in requests:
            request.wait()
        assert [request.attempts for request in requests] == [1, 1]
        assert requests[1].ended_at > 1200 and "Expired" not in world.story("a") + world.story("b")


def test_of_two_requests_for_8_of_10_blocks_one_runs_while_the_other_holds_nothing_and_one_for_11_is_refused():
    with cluster(blocks=10) as (world, coordinator):
        a, b, c = (
            submit_request(coordinator, "a", 8, 1),
            submit_request(coordinator, "b", 8, 1),
            submit_request(coordinator, "c", 4, 8),
        )
        world.run(0.01)
        assert c.failure.code == "refused" and "destination=(" not in world.story("b")
        b.wait()
        assert a.ended_at < b.first_token_at


def test_a_worker_that_leaves_hands_its_work_to_another():
    with cluster(decodes=1) as (world, coordinator):
        leaving = Worker(Side(world, "a-decoder").node, "decode", coordinator=world.address("r"))
        world.run(0.01)
        request = submit_request(coordinator)
        [job] = leaving.changes(1)
        leaving.close()
        request.wait(1)
        assert not job.active and request.attempts == 2 and "a-decoder" not in states(coordinator)


def test_a_request_with_no_worker_fails_in_time_and_says_so():
    with cluster(decodes=0, queue_timeout=30) as (_, coordinator):  # noqa: SIM117
        with pytest.raises(RequestError, match="waited 30 s for a prefill and a decode worker"):
            submit_request(coordinator).wait()


@pytest.mark.parametrize(("durable", "survives"), [(True, True), (False, False)])
def test_a_power_cut_loses_only_what_was_not_acknowledged_as_stored(durable, survives):
    with World() as world:
        world.node("n", machines=[LAMP], durable=durable).submit(LAMP, "k", Installed())
        world.inject(Crash(nodes=["n"], for_s=1, lose_log_tail=True))
        world.run(2)
        assert (world.node("n").get(LAMP, "k") is not None) == survives


def test_nothing_keeps_a_payload_once_its_request_has_ended():
    with cluster() as (world, coordinator):
        (request := submit_request(coordinator, payload=b"the prompt")).wait()
        world.run(1)
        stores = [p for node in world._impl.nodes.values() for p in node._host.engine.stores.values()]
        kept = repr([(store.open, store.tombstones) for store in stores]) + repr(vars(request))
        assert "'a'" in kept and "the prompt" not in kept
