"""Calls that drive engines as a proxy would."""

import time

from fake_model import expected_tokens
from vllm.v1.request import RequestStatus

PROMPT = list(range(1, 101))
SEND = {"do_remote_decode": True, "room": {"id": "room"}}


def run(*engines, until):
    deadline = time.monotonic() + 20
    while not until():
        assert time.monotonic() < deadline, "it did not happen in time"
        for engine in engines:
            engine.step()
        time.sleep(0.001)


def run_a_while(*engines):
    end = time.monotonic() + 0.3
    run(*engines, until=lambda: time.monotonic() > end)


def load_from(producer, room="room", **more):
    return {"do_remote_prefill": True, "room": {"id": room, "source": producer.source}, **more}


def prefilled(producer, id="first", prompt=PROMPT, **fields):
    """Prefill a prompt as vLLM's own proxy would, and return the consumer's `kv_transfer_params`."""
    producer.add(id, prompt, 1, {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}, **fields)
    run(producer, until=lambda: id in producer.ends)
    return producer.ends[id].kv_transfer_params


def assert_moves(producer, consumer, prompt=PROMPT, *, left_to_consumer=1):
    """Check that the consumer decodes from the right bytes, and computes only the prompt's last tokens."""
    id = f"request-{len(consumer.ends)}"
    consumer.add(id, prompt, 3, prefilled(producer, f"prefill-{len(producer.ends)}", prompt))
    run(producer, consumer, until=lambda: id in consumer.ends)
    assert (consumer.tokens[id], consumer.computed[id]) == (expected_tokens(prompt, 3), left_to_consumer + 2)


def abort(engine, id):
    engine.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)


def fails(producer, consumer, params):
    id = f"refused-{len(consumer.ends)}"
    consumer.add(id, PROMPT, 1, params)
    run(producer, consumer, until=lambda: id in consumer.ends)
    return str(consumer.ends[id].finish_reason) == "error"
