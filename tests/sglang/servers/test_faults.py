"""Faults in the middle of a transfer: each request ends with its cause, and every page comes back untouched."""

import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest
from helpers import eventually
from sglang_servers import (
    CHUNKED,
    LONG_PROMPT,
    Servers,
    cause_of,
    disaggregated,
    get,
    greedy,
    has_every_page_back,
    new_room,
    pages,
    post,
    start,
    start_on_both,
)

FROZEN_S = 35
"""Longer than the 30 s after which SGLang would free the pages of a failed request."""
RIGHT_TOKENS = [7042, 30, 7042, 314, 260, 3995, 2240, 281]
"""One server's greedy answer to "The capital of France is"."""


@contextmanager
def slow_link():
    """Limit this namespace's loopback, so that a chunk takes seconds to arrive."""
    subprocess.run(
        ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "24mbit", "burst", "128k", "latency", "100ms"],
        check=True,
    )
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def start_writing():
    """Start a request, and return its id and its answers' futures once some of its KV has reached decode."""
    id, before = uuid4().hex, pages("decode")["contents"]
    futures = start_on_both(greedy(f"{id} {LONG_PROMPT}", rid=id))
    eventually(lambda: pages("decode")["contents"] != before, timeout=60)
    return id, *futures


def assert_recovers(*names, then=lambda: time.sleep(2)):
    """Check that the pages come back, that nothing writes them afterwards, and that the next request works."""
    eventually(lambda: all(map(has_every_page_back, names)), timeout=30)
    contents = pages("decode")["contents"]
    then()
    assert pages("decode")["contents"] == contents
    assert disaggregated(greedy("The capital of France is"))["output_ids"] == RIGHT_TOKENS
    eventually(lambda: has_every_page_back("prefill") and has_every_page_back("decode"))


class TestOverTcp:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory):
        with ExitStack() as stack:
            servers = Servers(stack, tmp_path_factory.mktemp("tcp"))
            servers.serve("prefill", CHUNKED)
            servers.serve("decode")
            servers.wait()
            yield servers

    @pytest.mark.parametrize("side", ["prefill", "decode"])
    def test_an_abort(self, servers, side):
        with slow_link():
            id, prefill, decode = start_writing()
            post(side, "/abort_request", {"rid": id})
            assert f"aborted: the {side} server aborted the request" in cause_of(decode.result())
            assert "abort" in prefill.result().text.lower()
            assert_recovers("prefill", "decode")

    def test_a_killed_prefill_and_its_restart(self, servers):
        with slow_link():
            _, prefill, decode = start_writing()
            servers.kill("prefill")
            assert "peer_" in cause_of(decode.result()) and prefill.exception()
        assert_recovers("decode", then=lambda: (servers.restart("prefill"), servers.wait()))

    def test_a_request_that_waits_while_prefill_restarts(self, servers):
        servers.kill("prefill")
        servers.restart("prefill")
        body = greedy("The capital of France is") | new_room()
        decode = start("decode", body)
        servers.wait()
        assert post("prefill", "/generate", body).is_success
        assert decode.result().json()["output_ids"] == RIGHT_TOKENS

    def test_a_frozen_prefill(self, servers):
        with slow_link():
            _, prefill, decode = start_writing()
            servers.signal("prefill", signal.SIGSTOP)
            frozen_at = time.monotonic()
            assert "peer_silent" in cause_of(decode.result())

            def thaw():
                time.sleep(frozen_at + FROZEN_S - time.monotonic())
                servers.signal("prefill", signal.SIGCONT)
                assert cause_of(prefill.result())
                time.sleep(2)

            assert_recovers("decode", then=thaw)

    def test_a_frozen_decode_holds_up_no_other_request_on_prefill(self, servers):
        with slow_link():
            id, prefill, decode = start_writing()
            servers.signal("decode", signal.SIGSTOP)
            post("prefill", "/abort_request", {"rid": id})
            assert "abort" in prefill.result(4).text.lower()
            assert has_every_page_back("prefill") and get("prefill", "/health_generate").is_success
            servers.signal("decode", signal.SIGCONT)
            assert cause_of(decode.result())
        assert_recovers("prefill", "decode")

    @pytest.mark.parametrize(
        ("room", "cause"), [(0, "must be above 0"), (2**63, "and below 2**63"), (5, "was used before")]
    )
    def test_a_bad_room(self, servers, room, cause):
        if room == 5:
            disaggregated(greedy("A", bootstrap_room=room))
        assert all(cause in cause_of(answer.result()) for answer in start_on_both(greedy("A", bootstrap_room=room)))
        assert_recovers("prefill", "decode", then=lambda: None)

    def test_two_prompts_in_one_room(self, servers):
        room = new_room()
        decode = start("decode", greedy("One prompt", **room))
        assert "request_mismatch" in cause_of(post("prefill", "/generate", greedy("Another prompt", **room)))
        assert "request_mismatch" in cause_of(decode.result())
        assert_recovers("prefill", "decode", then=lambda: None)


def test_pages_that_a_frozen_writer_can_still_reach_are_held_past_sglangs_timer(servers):
    settings = {"transport": "one-sided", "transport_options": {"bytes_per_s": 3e6}}
    servers.serve("prefill", "--page-size 16", settings=settings)
    servers.serve("decode", "--page-size 16", settings=settings)
    servers.wait()
    _, prefill, decode = start_writing()
    servers.signal("prefill", signal.SIGSTOP)
    assert "peer_silent" in cause_of(decode.result())
    time.sleep(FROZEN_S)
    held = pages("decode")
    assert held["taken_tokens"] > 300 and held["taken_rows"] == 1
    servers.signal("prefill", signal.SIGCONT)
    assert cause_of(prefill.result())
    assert pages("decode")["contents"] != held["contents"], "the test has not caught a late write"
    assert_recovers("prefill", "decode")
