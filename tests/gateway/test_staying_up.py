"""Engines, coordinators and gateways come and go, and clients misbehave."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml
from aiohttp import web
from gateways import Gateway, client_of, streamed
from helpers import ROOT, eventually, free_address, kvratchet

from kvratchet.cli.main import _parser
from kvratchet.connectors.common.settings import read_settings
from kvratchet.runtime import Node, Router, Worker

QUICK = ("--heartbeat", 0.1, "--suspect", 1, "--busy", 1, "--retire", 2)
STORY = {"prompt": "Once", "max_tokens": 30}


@contextmanager
def coordinator_at(address):
    command = [sys.executable, "-m", "kvratchet.cli", "coordinator", "--listen", address, *map(str, QUICK)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()
        assert "two live" not in process.stderr.read()


def text_from(engine, body=STORY):
    with client_of(engine.url) as client:
        return streamed(client, body).text


def listed_by(gateway):
    return [(each["serving"], each["reason"], each.get("requests")) for each in gateway.client.get("/workers").json()]


def held_at(tokens, gate):
    """Return a fault that makes a stream wait after that many tokens, until `gate` is set."""
    return lambda _, made: made == tokens and gate


def test_engines_may_be_down_at_the_start_and_decode_serves_alone_until_prefill_is_up(engine, tmp_path):
    prefill, decode, body = engine(start=False), engine(start=False), {"prompt": "A long prompt. " * 40}
    with Gateway(tmp_path, prefill=[prefill], decode=[decode]) as gateway:
        assert [gateway.client.get(path).status_code for path in ("/health", "/ready", "/v1/models")] == [200, 503, 200]
        assert streamed(gateway.client, body).response.headers["Retry-After"]
        eventually(lambda: "cannot be reached" in gateway.workers()[decode.name]["reason"])
        decode.start()
        assert streamed(gateway.wait_for(1).client, body).is_done
        prefill.start()
        assert streamed(gateway.wait_for(2).client, {"prompt": "Another. " * 80}).is_done and prefill.requests
        prefill.stop()
        assert streamed(gateway.client, {"prompt": "A third. " * 80}).is_done


def test_each_prefill_or_decode_engine_without_our_connector_gets_one_warning(engine, tmp_path):
    prefill, decode, union = (engine(has_connector=False) for _ in range(3))
    with Gateway(tmp_path, prefill=[prefill, engine()], decode=[decode, engine()], union=[union]) as gateway:
        gateway.wait_for(5)
        prefill.stop(), gateway.wait_for(4)
        prefill.start(), gateway.wait_for(5)
        assert streamed(gateway.client, {"prompt": "A long prompt. " * 40}).is_done
    warnings = [line.partition(",")[0] for line in gateway.errors if "without KvratchetConnector" in line]
    expected = [f"warning: {prefill.name} is given as --prefill", f"warning: {decode.name} is given as --decode"]
    assert sorted(warnings) == sorted(expected)


def test_an_engine_that_fails_its_requests_leaves_service_and_comes_back(engine, tmp_path):
    sick, well = engine(), engine()
    with Gateway(tmp_path, "--backoff", 0.01, union=[sick, well]) as gateway:
        gateway.wait_for(2)
        sick.answer = lambda _: web.Response(status=500)
        assert all(streamed(gateway.client, {"prompt": str(index)}).is_done for index in range(30))
        assert len(sick.requests) == 3
        sick.reset()
        eventually(lambda: streamed(gateway.client, STORY).is_done and sick.requests, 60)


def test_a_frozen_engine_holds_up_no_other_and_its_streams_go_on(engine, tmp_path):
    engines = [engine(), engine()]
    expected = text_from(engines[0])

    def freeze(events):
        if events == 3:
            next(each for each in engines if each.running).is_frozen = True
            started = time.monotonic()
            assert all(gateway.client.get(path).is_success for path in ("/v1/models", "/workers", "/metrics"))
            assert time.monotonic() - started < 4  # A call that waited for the engine would take 5 s.

    with Gateway(tmp_path, union=engines) as gateway:
        for each in engines:
            each.step_s = 0.02
        assert streamed(gateway.wait_for(2).client, STORY, on_event=freeze).text == expected
        assert streamed(gateway.wait_for(1).client, STORY).text == expected


def test_requests_move_from_an_engine_that_closes_its_port_and_leaves_them_hanging(engine, tmp_path):
    leaving, staying = engine(), engine(start=False)
    expected, leaving.fault = text_from(leaving), lambda _, made: made == 3 and "hang"
    with Gateway(tmp_path, union=[leaving, staying]) as gateway, ThreadPoolExecutor() as pool:
        client = gateway.wait_for(1).client
        stream, whole = pool.submit(streamed, client, STORY), pool.submit(client.post, "/v1/completions", json=STORY)
        eventually(lambda: leaving.running == 2)
        staying.start(), leaving.stop_listening()
        assert stream.result(20).text == whole.result(20).json()["choices"][0]["text"] == expected


@pytest.mark.parametrize("stop", [None, "needs the tokenizer"])
def test_a_stream_ends_after_max_wait_when_the_last_engine_dies(engine, tmp_path, stop):
    union = engine()
    union.fault = lambda _, made: made == 8 and "hang"
    with Gateway(tmp_path, "--max-wait", 0.2, *QUICK, union=[union]) as gateway:
        body = STORY | {"stop": stop, "stream_options": None}
        got = streamed(gateway.wait_for(1).client, body, on_event=lambda events: events == 8 and union.stop())
        assert got.error["code"] == 503  # The client would have timed out before --queue-timeout.


def test_the_only_engine_may_finish_an_unstreamed_answer_after_it_has_closed_its_port(engine, tmp_path):
    union, gate = engine(), threading.Event()
    union.fault = held_at(3, gate)
    with Gateway(tmp_path, union=[union]) as gateway, ThreadPoolExecutor() as pool:
        whole = pool.submit(gateway.wait_for(1).client.post, "/v1/completions", json=STORY)
        eventually(lambda: union.running)
        union.stop_listening(), time.sleep(3), gate.set()
        assert whole.result(20).is_success


def test_without_metrics_a_hung_engine_loses_its_unstreamed_request_and_a_slow_one_keeps_its(engine, tmp_path):
    hung, slow = engine(), engine(start=False)
    hung.has_metrics = slow.has_metrics = False
    hung.fault, slow.step_s = lambda *_: "hang", 0.2
    flags = ["--stall-timeout", 3, "--heartbeat", 0.25]
    with Gateway(tmp_path, *flags, union=[hung, slow]) as gateway, ThreadPoolExecutor() as pool:
        whole = pool.submit(gateway.wait_for(1).client.post, "/v1/completions", json=STORY)
        eventually(lambda: hung.running)
        slow.start()
        assert gateway.line_of(whole.result(40).headers["X-Request-Id"])["attempts"] == 2


def test_a_chat_that_is_silent_after_its_role_does_not_count_as_queued(engine, tmp_path):
    union, gate, chat = engine(), threading.Event(), {"messages": [{"role": "user", "content": "Think."}]}
    union.fault = held_at(0, gate)
    with Gateway(tmp_path, union=[union]) as gateway, ThreadPoolExecutor(40) as pool:
        streams = [pool.submit(streamed, gateway.wait_for(1).client, chat) for _ in range(40)]
        eventually(lambda: union.running == 40)
        gate.set()
        assert all(stream.result().is_done for stream in streams)


def test_the_kubernetes_manifests_have_flags_and_settings_that_exist():
    items = yaml.safe_load((ROOT / "examples/kubernetes.yaml").read_text())["items"]
    containers = [item["spec"]["template"]["spec"]["containers"][0] for item in items if item["kind"] == "Deployment"]
    coordinator, gateway = (_parser().parse_args([*each["command"][1:], *each["args"]]) for each in containers[:2])
    for engine in containers[2:]:
        settings = json.loads(engine["args"][-1].partition("=")[2])["kv_connector_extra_config"]
        assert read_settings(settings, "").coordinator == gateway.coordinator == coordinator.advertise


def test_sigterm_turns_ready_off_and_lets_streams_finish_and_a_second_signal_ends_them(engine, tmp_path):
    union, gate = engine(), threading.Event()
    expected, union.fault = text_from(union), lambda body, made: made == 3 and (body.get("user") or gate)
    with Gateway(tmp_path, "--drain-delay", 0, union=[union]) as gateway, ThreadPoolExecutor() as pool:
        client = gateway.wait_for(1).client
        finishing, endless = (pool.submit(streamed, client, STORY | {"user": user}) for user in (None, "hang"))
        eventually(lambda: union.running == 2 and union.generated == 36)
        gateway.process.terminate()
        eventually(lambda: client.get("/ready").status_code == client.get("/v1/models").status_code == 503)
        gate.set()
        assert finishing.result().text == expected and gateway.process.poll() is None
        gateway.process.terminate()
        assert "shut down" in endless.result().error["message"] and gateway.process.wait(10) == 0


@pytest.mark.slow
@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_outlive_the_coordinator_and_can_still_be_resumed_once_it_is_back(engine, tmp_path, outage):
    engines, gate, address, faults = [engine(), engine()], threading.Event(), free_address(), ["abort"]
    expected = text_from(engines[0])
    for each in engines:
        each.fault = lambda _, made: gate if made == 3 else made == 9 and faults and faults.pop()
    with (
        coordinator_at(address) as first,
        Gateway(tmp_path, "--coordinator", address, *QUICK, union=engines) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        client = gateway.wait_for(2).client
        streams = [pool.submit(streamed, client, STORY) for _ in range(2)]
        eventually(lambda: sum(each.generated for each in engines) == 30 + 6)
        first.send_signal(outage)
        eventually(lambda: "the coordinator is not answering\n" in gateway.errors)
        gate.set()
        eventually(lambda: any(stream.done() for stream in streams))
        first.kill(), first.wait()
        with coordinator_at(address):
            assert [stream.result().text for stream in streams] == [expected] * 2
        assert sum(len(each.requests) for each in engines) == 1 + 3


@pytest.mark.slow
def test_a_gateway_stays_ready_for_as_long_as_requests_wait_for_the_coordinator(engine, tmp_path):
    wait_s, address = 12, free_address()
    with_a_shorter_wait = (
        f"import sys, kvratchet.gateway.options as options; options.WAIT_FOR_COORDINATOR_S = {wait_s};"
        " from kvratchet.cli.main import main; sys.exit(main(sys.argv[4:]))"
    )
    flags, prefix = ["--coordinator", address, *QUICK], [sys.executable, "-c", with_a_shorter_wait]
    with Gateway(tmp_path, *flags, union=[engine()], prefix=prefix) as gateway:
        assert gateway.client.get("/ready").status_code == 503  # It has never had a coordinator.
        with coordinator_at(address):
            gateway.wait_for(1)
            lost_at = time.monotonic()
        eventually(lambda: gateway.client.get("/ready").status_code == 503, 25)
        assert time.monotonic() - lost_at > wait_s - 2
        with coordinator_at(address):
            assert streamed(gateway.wait_for(1).client, STORY).is_done


def test_gateways_share_a_coordinator_and_one_ledger_and_either_may_stop(engine, tmp_path):
    engines, gate, address = [engine(), engine()], threading.Event(), free_address()
    expected, flags = text_from(engines[0]), ["--coordinator", address, "--drain-delay", 0, *QUICK]
    for each in engines:
        each.reset()
        each.fault = held_at(3, gate)
    with coordinator_at(address), ThreadPoolExecutor() as pool, Gateway(tmp_path, *flags, union=engines) as older:
        older.wait_for(2)
        with Gateway(tmp_path, *flags, union=engines) as newer, Node("observer") as node:
            observer = Router(node, coordinator=address)
            eventually(lambda: [worker.state for worker in observer.workers()] == ["normal"] * 4)
            streams = []
            for gateway in (older, newer.wait_for(2)):
                streams.append(pool.submit(streamed, gateway.client, STORY))
                eventually(lambda: sum(each.running for each in engines) == len(streams))
            assert [each.running for each in engines] == [1, 1]
            eventually(lambda: listed_by(older) == listed_by(newer) == [(True, None, 1)] * 2)
            newer.process.terminate()
            eventually(lambda: newer.client.get("/ready").is_error)
            gate.set()
            assert [stream.result().text for stream in streams] == [expected] * 2 and newer.process.wait(10) == 0
        assert streamed(older.client, STORY).text == expected and sum(len(each.requests) for each in engines) == 3


def test_an_engine_may_register_itself_under_another_name_for_its_model_than_it_serves(engine, tmp_path):
    one, other, address = engine("a"), engine("b"), free_address()
    with Gateway(tmp_path, "--listen", address) as gateway, Node("engines") as node:
        for each in (one, other):
            model = each.models[0]
            Worker(node, "union", coordinator=address, instance=model, port=each.port, models=[f"/cache/{model}"])
        eventually(lambda: len(gateway.client.get("/v1/models").json()["data"]) == 2)
        assert all(streamed(gateway.wait_for(2).client, STORY | {"model": "b"}).is_done for _ in range(3))
    assert (len(one.requests), len(other.requests)) == (0, 3)


@pytest.mark.parametrize("stream", [True, False])
def test_under_overload_the_excess_gets_429_and_urgent_requests_go_first(engine, tmp_path, stream):
    def post(index):
        body = STORY | {"stream": stream, "priority": -(index == 119), "user": str(index)}
        return gateway.client.post("/v1/completions", json=body)

    union = engine()
    union.slots, union.step_s = 4, 0.01
    with Gateway(tmp_path, "--max-wait", 1.5, union=[union]) as gateway, ThreadPoolExecutor(120) as pool:
        gateway.wait_for(1)
        answers = list(pool.map(post, range(120)))
    refused = [answer for answer in answers if not answer.is_success]
    assert {(answer.status_code, answer.headers["Retry-After"]) for answer in refused} == {(429, "2")}
    assert answers[119].is_success and len(union.requests) == 120 - len(refused) < 90


def test_clients_that_stall_hold_up_nobody_and_an_oversized_body_is_refused_unread(engine, tmp_path):
    def raw(text):
        connection = socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])), timeout=20)
        connection.sendall(text.encode())
        return connection

    def head(length):
        return f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"

    union, limit = engine(), ["prlimit", "--nofile=400"]
    with Gateway(tmp_path, union=[union], prefix=limit) as gateway:
        gateway.wait_for(1)
        with raw(head(2**26 + 1)) as oversized, raw("\0 nonsense\r\n\r\n") as garbled:
            assert oversized.recv(12).endswith(b"413") and garbled.recv(12).endswith(b"400")
        stalled = [raw(text) for text in ["", "POST /v1", head(100) + "{"] * 60]
        assert stalled[0].recv(1) == b""  # There are too many, so the oldest are dropped.
        with client_of(gateway.url) as client:
            assert streamed(client, STORY).is_done
        for connection in stalled:
            connection.close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give engines"),
        ("--union https://engine/", "http://HOST:PORT"),
        ("--union 127.0.0.1:1 --decode 127.0.0.1:1", "given as both"),
        ("--union 127.0.0.1:1 --host 0.0.0.0", "needs KVRATCHET_API_KEY"),
        ("--coordinator tcp://127.0.0.1:1 --retries 2", "--retries is the coordinator's"),
    ],
)
def test_a_bad_command_says_what_is_wrong(tmp_path, flags, message):
    result = kvratchet("gateway", "--port", 0, *flags.split(), cwd=tmp_path, timeout=60)
    assert result.returncode == 2 and message in result.stderr and not list(tmp_path.iterdir())
