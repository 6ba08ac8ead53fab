"""Answers that are cut off, and go on in a new request."""

import pytest
from clusters import add_worker, assigned, cluster, loads, manual_cluster, submit_request

from kvratchet.runtime import RequestError, Router
from kvratchet.sim import Crash, Partition


def streaming(submitter, world, id="a", **options):
    request = submit_request(submitter, id, prompt=100, output=20, assign=False, resumable=True, **options)
    world.run(0.01)
    request.attempt.first_token()
    world.run(0.01)
    return request


def test_an_answer_goes_on_from_its_last_token_on_another_worker():
    with cluster(decodes=2, blocks=2000) as (world, coordinator):
        request = submit_request(coordinator, prompt=8, output=1000, payload=b"prompt", resumable=True)
        lost = request.wait_first_token(5).workers["decode"].name
        world.inject(Crash(nodes=[lost]))
        with pytest.raises(RequestError):
            request.wait(20)
        rest = request.resume(990)
        assert assigned(rest, "decode") != lost and loads(coordinator)[assigned(rest, "decode")] == 2 * 1008
        rest.wait(0.5)  # Only ten tokens are left.
        assert (rest.id, request.state, rest.state) == ("a", "failed", "done")


def test_the_workers_get_the_longer_prompt_and_the_new_payload():
    with manual_cluster("u0", "u1") as (world, coordinator, workers):
        request = submit_request(coordinator, prompt=8, output=10, payload=b"ab", resumable=True)
        for tokens, payload, expected in ((3, b"abc", (11, 7, 3, b"abc")), (5, None, (13, 5, 5, b"abc"))):
            earlier, request = request, request.resume(tokens, payload=payload)
            world.run(0.01)
            job = [job for job in workers[assigned(request, "union")].changes() if job.active][-1]
            assert (job.prompt_tokens, job.output_tokens, job.resumed_tokens, job.payload) == expected
            assert earlier.failure.code == "resumed" and sum(w.requests for w in coordinator.workers()) == 1


def test_only_a_resumable_request_is_resumed_and_only_once_and_never_backward():
    with manual_cluster("u") as (world, coordinator, _):
        with pytest.raises(ValueError, match="resumable=True"):
            submit_request(coordinator, "plain").resume(1)
        rest = (request := streaming(coordinator, world)).resume(5)
        with pytest.raises(ValueError, match="resumed already"):
            request.resume(5)
        with pytest.raises(ValueError, match="at least 5"):
            rest.resume(4)


@pytest.mark.parametrize("ending", ["cancelled", "refused", "worker_error"])
def test_a_request_that_failed_for_good_is_not_resumed(ending):
    with manual_cluster("u", retries=0) as (world, coordinator, _):
        if ending == "worker_error":
            (request := submit_request(coordinator, assign=False, resumable=True)).attempt.fail("before any token")
        else:
            request = streaming(coordinator, world)
            request.cancel() if ending == "cancelled" else request.attempt.fail("a bad prompt", retry=False)
        with pytest.raises(RequestError, match=ending):
            request.resume(0)


def test_a_request_that_gets_no_further_is_given_up_but_progress_earns_more_tries():
    with manual_cluster("u") as (world, coordinator, _):
        request = streaming(coordinator, world)
        for tokens in [1] * 5 + [2] * 5:
            request = request.resume(tokens)
        with pytest.raises(RequestError, match="too often"):
            request.resume(2)
        assert loads(coordinator) == {"u": 0}


def test_a_continuation_is_not_refused_and_goes_before_the_queue():
    with manual_cluster(max_queue=1) as (world, coordinator, _):
        add_worker(world, "u0", max_requests=1)
        request = streaming(coordinator, world)
        lost = add_worker(world, "u1", max_requests=1)
        other, waiting = streaming(coordinator, world, "other"), submit_request(coordinator, "waiting")
        lost.close()
        world.run(0.01)
        rest = other.resume(3)
        assert rest.state == "queued"
        request.attempt.finish()
        assert rest.state == "running" and waiting.state == "queued"


def test_a_router_whose_own_queue_is_full_does_not_refuse_a_continuation():
    with manual_cluster("u0", "u1") as (world, _, _):
        router = Router(world.node("front"), coordinator=world.address("r"), max_queue=1)
        router.wait_registered(5)
        request = streaming(router, world)
        with submit_request(router, "unanswered", assign=False):
            assert submit_request(router, "new").failure.code == "queue_full"
            assert request.resume(3).next_attempt(5).finish().wait(5) == "applied"


def test_a_continuation_waits_long_for_a_busy_worker_but_only_its_max_wait_for_none():
    with manual_cluster() as (world, coordinator, _):
        busy = add_worker(world, "u0", max_requests=1)
        streaming(coordinator, world, "other")
        lost = add_worker(world, "u1")
        request = streaming(coordinator, world, max_wait=10)
        lost.close()
        world.run(0.01)
        rest = request.resume(3)
        world.run(30)
        busy.pause()
        world.run(9)
        assert rest.state == "queued"
        world.run(3)
        assert rest.failure.code == "deadline"


@pytest.mark.parametrize("fault", ["the worker is lost", "the router is cut off"])
def test_a_router_can_tell_a_lost_coordinator_from_a_lost_worker_and_resumes_after_either(fault):
    with manual_cluster("u0", "u1") as (world, coordinator, workers):
        request = streaming(Router(world.node("front"), coordinator=world.address("r")), world)
        if fault == "the worker is lost":
            workers[assigned(request, "union")].close()
        else:
            world.inject(Partition(nodes=["front"], for_s=10))
        world.run(20)
        assert request.state == "failed" and request.orphaned == (fault == "the router is cut off")
        request.resume(4).next_attempt(5).finish().wait(5)
        assert not any(loads(coordinator).values())
