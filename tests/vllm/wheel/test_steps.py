"""No step goes by between a prompt's end and its send, or between a load's landing and its decoding."""

import pytest
from driving import PROMPT, SEND, abort, load_from, prefilled, run, run_a_while
from fake_model import expected_tokens
from helpers import eventually
from vllm.v1.request import RequestStatus

from kvratchet.runtime import Status
from kvratchet.transports.tcp import TcpTransport

SCHEDULING = {"sync": {"async_scheduling": False}, "async": {}, "pipeline": {"stages": 2}}


def status(engine, rank=0):
    return engine.ranks[rank].connector._rank.node.status("room")


def steps_with(engine, id):
    """Return the numbers of the steps that compute some of a request. Steps that compute nothing do not count."""
    computing = [step for step in engine.executor.steps if step.num_scheduled_tokens]
    return [number for number, step in enumerate(computing, 1) if id in step.num_scheduled_tokens]


@pytest.mark.parametrize("scheduling", SCHEDULING)
@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_a_send_waits_for_its_prompts_last_step_and_for_no_later_one(start, scheduling, family):
    p, d = start("p", family=family, **SCHEDULING[scheduling]), start("d", family=family)
    d.add("r", PROMPT, 2, load_from(p))
    p.add("first", PROMPT, 1, SEND)
    for number in range(3):
        p.add(f"later-{number}", [300 + number] * 200, 1)
    run(p, until=lambda: "first" in p.ends)
    last_step = steps_with(p, "first")[-1]
    assert {event.after_steps - last_step for rank in p.ranks for event in rank.stream.events} == {0}
    run(d, until=lambda: d.ends)  # The producer takes no further turn, and its later steps never run.
    assert d.tokens["r"] == expected_tokens(PROMPT, 2) and len(p.ends) == 1


def test_no_byte_is_read_before_that_step_has_run(start):
    p, d = start("p"), start("d")
    d.add("r", PROMPT[:40], 2, load_from(p))
    p.add("first", PROMPT[:40], 1, SEND)
    p.step()
    run_a_while(d)
    assert d.used_blocks and not d.ranks[0].memory.any()
    run(p, d, until=lambda: d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[:40], 2)


@pytest.mark.parametrize("scheduling", ["sync", "async"])
def test_a_request_decodes_in_the_first_step_that_is_scheduled_after_its_load_has_landed(start, scheduling):
    p, d = start("p"), start("d", **SCHEDULING[scheduling])
    d.add("busy", PROMPT[:5], 200)
    p.add("first", PROMPT[:40], 1, SEND)
    p.step()  # This only queues its step, so no byte moves yet.
    request = d.add("r", PROMPT[:40], 2, load_from(p))
    run(d, until=lambda: request.status is RequestStatus.WAITING_FOR_REMOTE_KVS)
    d.step(), d.step()

    def land():
        p.step()
        eventually(lambda: status(d) is Status.SUCCESS)

    d.executor.during_step = land
    d.step()
    d.executor.during_step, scheduled_before = lambda: None, len(d.executor.steps)
    run(d, until=lambda: "r" in d.ends)
    first = next(index for index, step in enumerate(d.executor.steps) if "r" in step.num_scheduled_tokens)
    assert first - scheduled_before == 0 and d.tokens["r"] == expected_tokens(PROMPT[:40], 2)


def test_a_send_that_ends_during_a_step_frees_its_blocks_with_that_steps_result(start):
    p, d = start("p"), start("d")
    p.add("busy", PROMPT[::-1][:5], 200)
    p.add("first", PROMPT, 1, SEND)
    run(p, until=lambda: "first" in p.ends)
    p.step(), p.step()
    d.add("r", PROMPT, 2, load_from(p))
    p.executor.during_step = lambda: run(d, until=lambda: status(p) is Status.SUCCESS)
    p.step()
    assert p.reports == {"first": 1}


def test_the_models_thread_never_waits_for_the_gpu_on_a_transport_that_writes_directly(start, monkeypatch):
    """The stand-in for CUDA's events fails the test if a hook waits for one."""
    monkeypatch.setattr(TcpTransport, "awaits_kernels", False)
    p, d = start("p"), start("d")
    d.add("busy", PROMPT[:5], 100)
    d.add("r", PROMPT[::-1], 2, prefilled(p, prompt=PROMPT[::-1]))
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[::-1], 2) and d.ranks[0].stream.events


def test_a_request_is_not_preempted_while_its_last_step_is_under_way(start):
    p, d = start("p", blocks=18), start("d")
    p.add("growing", [7] * 200, 50)
    run(p, until=lambda: p.computed["growing"] == 207)  # Its next step but one needs another block.
    request = p.add("first", PROMPT[:60], 1, SEND)
    d.add("r", PROMPT[:60], 2, load_from(p))
    run(p, d, until=lambda: d.ends and "first" in p.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[:60], 2) and not request.num_preemptions


def test_an_abort_during_the_last_step_fails_the_room(start):
    p, d = start("p"), start("d")
    p.add("first", PROMPT[:40], 1, SEND)
    p.step()
    abort(p, "first")
    assert p.used_blocks == 3
    run(p, until=lambda: not p.is_busy)
    d.add("r", PROMPT[:40], 2, load_from(p))
    run(d, until=lambda: d.ends)
    assert str(d.ends["r"].finish_reason) == "error"


def test_a_forced_preemption_during_the_last_step_leads_to_a_new_room(start):
    p, d = start("p"), start("d")
    p.add("first", PROMPT[:40], 1, {"do_remote_decode": True})
    p.step()
    with pytest.raises(RuntimeError, match="Failed to reset"):  # The offered blocks are pinned.
        p.core.reset_prefix_cache(reset_running_requests=True)
    run(p, until=lambda: p.ends)
    d.add("r", PROMPT[:40], 2, p.ends["first"].kv_transfer_params)
    run(p, d, until=lambda: d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[:40], 2) and d.computed["r"] == 2
