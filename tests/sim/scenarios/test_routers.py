"""The calls that reserve and release load, from an embedded router and from a remote one, F."""

from contextlib import contextmanager

import pytest
from clusters import add_worker, assigned, cluster, loads, manual_cluster, submit_request
from sim_helpers import MessageInterceptor

from kvratchet.fsm.serving.attempt import ATTEMPT
from kvratchet.fsm.serving.request import REQUEST
from kvratchet.fsm.serving.router_protocol import Book
from kvratchet.fsm.serving.worker_protocol import Task
from kvratchet.runtime import Coordinator, RequestError, Router
from kvratchet.runtime.core.messaging import Messenger
from kvratchet.sim import Crash, FailLog, Partition, Pause, Shutdown, World

each_transport = pytest.mark.parametrize("remote", [False, True], ids=["embedded", "remote"])


def router_on(world, name="f", **options):
    router = Router(world.node(name), coordinator=world.address("r"), **options)
    world.run(0.01)
    return router


@contextmanager
def dispatching(remote=True, names=("p", "d"), **options):
    with manual_cluster(*names, **options) as (world, coordinator, _):
        router = router_on(world) if remote else coordinator
        yield world, coordinator, router, submit_request(router, prompt=100, output=20, assign=False)


def reserved_load(coordinator):
    return {worker.name: (worker.tokens, worker.kv) for worker in coordinator.workers()}


@each_transport
@pytest.mark.parametrize(("first", "left"), [({"kv": False}, (0, 100)), ({"tokens": False}, (100, 0))])
def test_tokens_and_kv_are_released_separately_and_each_call_says_what_it_was(remote, first, left):
    with dispatching(remote) as (_, coordinator, _, request):
        attempt = request.next_attempt(1)
        assert reserved_load(coordinator) == {"p": (100, 100), "d": (120, 120)}
        assert [attempt.release("prefill", **first).wait(1) for _ in range(2)] == ["applied", "repeat"]
        assert attempt.release("encode").wait(1) == "unknown"
        assert reserved_load(coordinator) == {"p": left, "d": (120, 120)}
        assert attempt.release("prefill").wait(1) == "applied"
        assert [attempt.finish(b"ok").wait(1) for _ in range(2)] == ["applied", "repeat"]
        assert attempt.release("decode").wait(1) == "repeat"
        assert request.next_attempt(1) is None and request.wait() == b"ok" and not any(loads(coordinator).values())


@each_transport
def test_a_late_release_never_touches_the_next_attempt_even_once_its_own_is_forgotten(remote, monkeypatch):
    monkeypatch.setattr(ATTEMPT, "max_tombstones", 0)
    with dispatching(remote) as (_, coordinator, _, request):
        first = request.next_attempt(1)
        first.fail("no answer")
        second = request.next_attempt(1)
        assert (first.number, first.active, second.number, second.active) == (0, False, 1, True)
        assert first.release("prefill").wait(1) == "unknown" and reserved_load(coordinator)["p"] == (100, 100)
        request.cancel()


@each_transport
@pytest.mark.parametrize("calls", range(4))
def test_leaving_the_with_block_by_an_exception_at_each_point_frees_everything(remote, calls):
    with dispatching(remote) as (world, coordinator, _, request):
        with pytest.raises(KeyError), request:
            steps = [lambda: request.next_attempt(1), lambda: request.attempt.release("prefill", kv=False)]
            for step in [*steps, lambda: request.attempt.first_token()][:calls]:
                step()
            raise KeyError
        world.run(0.01)
        assert "KeyError" in request.failure.message and not any(loads(coordinator).values())


def test_leaving_the_with_block_does_not_cancel_a_finish_that_is_still_on_its_way():
    with dispatching() as (world, _, _, request):
        MessageInterceptor(world).lose("Complete")
        with request:
            request.next_attempt(1).finish(b"ok")
        assert request.wait(3) == b"ok"


@pytest.mark.parametrize("lost", ["Book", "Standing", "StandingSeen", "Release", "Answer", "Delivered", "Complete"])
def test_each_message_is_lost_in_turn_and_nothing_is_booked_or_released_twice(lost):
    with manual_cluster("p", "d") as (world, coordinator, _):
        router, interceptor = router_on(world), MessageInterceptor(world)
        submit_request(coordinator, "bystander", assign=False)
        interceptor.lose(lost, times=2)
        request = submit_request(router, assign=False)
        attempt = request.next_attempt(10)
        for call in (lambda: attempt.release("prefill"), attempt.first_token, attempt.finish):
            assert call().wait(10) in ("applied", "repeat")
        request.wait(10)
        assert interceptor.caught == [lost] * 2 and reserved_load(coordinator) == {"p": (8, 8), "d": (18, 18)}


def test_a_release_is_applied_its_answer_is_lost_and_a_copy_comes_much_later():
    with dispatching(stall_timeout=1e6) as (world, coordinator, router, request):
        attempt, interceptor = request.next_attempt(1), MessageInterceptor(world)
        interceptor.delay("Release", 0, 2000)
        interceptor.lose("Answer")
        receipt = attempt.release("prefill")
        world.run(0.5)
        assert receipt.outcome is None and reserved_load(coordinator)["p"] == (0, 0)
        assert receipt.wait(1) == "repeat"
        attempt.finish()
        with submit_request(router, prompt=7, id="b", assign=False):
            world.run(2001)
            assert reserved_load(coordinator)["p"] == (7, 7)


@pytest.mark.parametrize("fault", [Crash, Shutdown, Pause, Partition])
def test_f_books_load_and_goes_and_a_delayed_booking_from_it_is_ignored(fault):
    with dispatching() as (world, coordinator, router, request):
        request.next_attempt(1)
        MessageInterceptor(world).delay("Book", 20)
        submit_request(router, "late", assign=False)
        world.inject(fault(nodes=["f"]))
        world.run(7)
        assert not any(loads(coordinator).values())
        assert ("the router closed" if fault is Shutdown else "f has been silent") in world.story("a")
        world.run(15)
        assert not any(loads(coordinator).values()) and "this registration has ended" in world.story("late")


def test_a_router_that_wakes_is_told_that_its_requests_are_gone_and_serves_again():
    with dispatching() as (world, _, router, request):
        attempt = request.next_attempt(1)
        world.inject(Partition(nodes=["f"], for_s=10))
        receipt = attempt.release("prefill")
        with pytest.raises(RequestError, match="f has been silent"):
            request.wait(30)
        assert receipt.outcome == attempt.finish().outcome == "unknown"
        assert submit_request(router, assign=False).next_attempt(1).finish().wait(1) == "applied"


def test_a_coordinator_restarts_and_its_routers_requests_fail_and_new_ones_run():
    with World() as world:
        Coordinator(world.node("r"))
        router = router_on(world)
        request = submit_request(router)
        world.inject(Crash(nodes=["r"], at_s=1, for_s=0.1))
        with pytest.raises(RequestError, match="replaced"):
            request.wait(5)
        later = submit_request(router)
        Coordinator(world.node("r"), max_queue=0)
        with pytest.raises(RequestError, match="queue_full"):
            later.wait(5)


def test_a_router_without_a_coordinator_bounds_what_waits_and_says_what_it_waited_for():
    with World() as world:
        router = router_on(world, max_queue=1, connect_timeout=5)
        waiting, refused = submit_request(router), submit_request(router, "b")
        assert (waiting.state, refused.failure.code) == ("queued", "queue_full")
        with pytest.raises(RequestError, match="waited 5 s for a coordinator"):
            waiting.wait()
        with pytest.raises(TimeoutError, match="no coordinator has answered"):
            router.workers(timeout=3)


def test_a_withdrawal_overtakes_its_booking_and_nothing_is_reserved():
    with manual_cluster("p", "d") as (world, _, _):
        router = router_on(world)
        MessageInterceptor(world).delay("Book", 0.5)
        submit_request(router).cancel()
        world.run(2)
        assert "Withdraw from f" in world.story("a") and "Begin" not in world.story("a")


def test_a_copy_of_a_booking_that_outlives_its_tombstone_holds_load_for_one_round_trip(monkeypatch):
    monkeypatch.setattr(REQUEST, "max_tombstones", 0)
    with manual_cluster("p", "d") as (world, coordinator, _):
        router = router_on(world)
        MessageInterceptor(world).delay("Book", 0, 1)
        submit_request(router, assign=False).next_attempt(1).finish()
        world.run(1.01)
        assert world.story("a").count("Begin") == 2 and not any(loads(coordinator).values())


def test_routers_that_use_the_same_id_each_get_their_own_request_and_room():
    with cluster() as (world, coordinator):
        routers = [coordinator, router_on(world, "f"), router_on(world, "g")]
        requests = [submit_request(router, 7) for router in routers]
        with pytest.raises(ValueError, match="under way"):
            submit_request(routers[1], 7)
        assert [request.wait(5) for request in requests] == [b""] * 3
        assert len({request.attempt.sender_args("prefill")["id"] for request in requests}) == 3
        assert routers[1].workers() == coordinator.workers()


@each_transport
@pytest.mark.parametrize("call", ["first_token", "finish"])
def test_no_retry_follows_output_even_if_the_coordinator_had_begun_one(remote, call):
    with dispatching(remote, ("u0", "u1")) as (world, coordinator, _, request):
        attempt = request.next_attempt(1)
        MessageInterceptor(world).lose("Standing", times=2)
        world.inject(Shutdown(nodes=assigned(request)))
        world.run(0.5)
        assert any(loads(coordinator).values())
        getattr(attempt, call)()
        with pytest.raises(RequestError, match="output_began"):
            request.next_attempt(5)
        world.run(0.01)
        assert not any(loads(coordinator).values())


def test_a_failure_that_overtakes_the_first_token_is_not_retried():
    with dispatching() as (world, _, _, request):
        MessageInterceptor(world).lose("Delivered")
        attempt = request.next_attempt(1)
        attempt.first_token()
        attempt.fail("the stream broke")
        with pytest.raises(RequestError, match="the stream broke"):
            request.next_attempt(5)


def test_a_call_that_is_made_again_before_its_answer_shares_its_fate():
    with dispatching() as (world, _, _, request):
        attempt = request.next_attempt(1)
        twice = [attempt.first_token(), attempt.first_token()]
        assert twice[1].outcome is None and [receipt.wait(1) for receipt in twice] == ["applied", "repeat"]
        world.inject(Partition(nodes=["f"], for_s=10))
        twice = [attempt.finish(), attempt.finish()]
        assert [receipt.wait(30) for receipt in twice] == ["unknown", "unknown"]


def test_a_silent_coordinator_bounds_what_waits_as_a_missing_one_does():
    with manual_cluster("u") as (world, coordinator, _):
        router = router_on(world, max_queue=1, connect_timeout=5)
        world.inject(Pause(nodes=["r"], for_s=20))
        waiting, refused = submit_request(router, assign=False), submit_request(router, "b")
        world.run(6)
        assert (waiting.failure.code, refused.failure.code) == ("deadline", "queue_full")
        world.run(15)
        assert not any(loads(coordinator).values())


def test_a_coordinator_whose_log_fails_takes_no_new_remote_requests_and_says_why():
    with dispatching() as (world, _, router, earlier):
        attempt = earlier.next_attempt(1)
        world.inject(FailLog(nodes=["r"], for_s=5))
        world.run(0.1)
        with pytest.raises(RequestError, match="log_failed"):
            submit_request(router, "b").wait(1)
        assert attempt.finish().wait(1) == "applied"


def test_closing_a_router_ends_the_waits_on_it():
    with World() as world:
        router, ended = router_on(world), []
        world.spawn("a", lambda _: ended.append(router.changes(None)))
        world.spawn("b", lambda node: (node.sleep(1), router.close()))
        with pytest.raises(RuntimeError, match="this router is closed"):
            router.workers(None)
        world.run(1)
        assert ended == [[]]


def test_an_id_is_free_again_after_ten_minutes():
    with manual_cluster("u") as (world, coordinator, _):
        submit_request(coordinator).cancel()
        with pytest.raises(ValueError, match="ended lately"):
            submit_request(coordinator)
        world.run(3000)
        assert submit_request(coordinator).state == "running"


def test_a_booking_with_counts_that_no_log_could_hold_is_dropped():
    with manual_cluster("u") as (world, coordinator, _):
        router = router_on(world)
        book = Book("key", Task("a", prompt_tokens=2**63, output_tokens=2**63))
        router._host.service(Messenger).send(world.address("r"), "router", router._registration.key, book)
        world.run(1)
        assert world.node("r").dropped() == {"unreadable": 1} and loads(coordinator) == {"u": 0}


def test_a_request_that_is_submitted_while_the_coordinator_is_down_goes_to_its_successor():
    with World() as world:
        Coordinator(world.node("r"))
        router = router_on(world)
        world.inject(Crash(nodes=["r"], for_s=5))
        request = submit_request(router, assign=False)
        world.run(6)
        Coordinator(world.node("r"))
        add_worker(world, "u")
        assert request.next_attempt(5).finish().wait(1) == "applied"


def test_a_routers_timeout_says_that_its_coordinator_is_silent(world):
    Coordinator(world.node("r"))
    request = Router(world.node("f"), coordinator=world.address("r")).submit(1, prompt_tokens=1, output_tokens=1)
    with pytest.raises(TimeoutError, match=r"not full$"):
        request.wait(5)
    world.inject(Crash(nodes=["r"]))
    with pytest.raises(TimeoutError, match=r"the coordinator is silent$"):
        request.wait(5)
