"""Real servers behind SGLang's router and behind the gateway, as in docs/guides/sglang.md."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest
from gateways import client_of, streamed
from helpers import eventually
from manual import run_shell
from sglang_servers import (
    GATEWAY_SAMPLE,
    LONG_PROMPT,
    MODEL,
    PORTS,
    REQUEST_SAMPLES,
    ROUTER_SAMPLE,
    Servers,
    get,
    has_every_page_back,
    post,
)

GREEDY = {"model": MODEL, "temperature": 0}
CHAT = [{"role": "user", "content": "Describe a river, and say its name in Japanese."}]
CALLS = {
    "completion": lambda c: c.completions.create(**GREEDY, prompt=LONG_PROMPT, max_tokens=5),
    "prompts": lambda c: c.completions.create(**GREEDY, prompt=["One, two,", "A river"], max_tokens=5),
    "echo": lambda c: c.completions.create(**GREEDY, prompt="One, two,", echo=True, max_tokens=5),
    "one token": lambda c: c.completions.create(**GREEDY, prompt=list(range(500, 600)), max_tokens=1),
    "samples": lambda c: c.chat.completions.create(**GREEDY, messages=CHAT, n=3, max_tokens=4),
    "streamed chat": lambda c: "".join(
        chunk.choices[0].delta.content or ""
        for chunk in c.chat.completions.create(**GREEDY, messages=CHAT, max_tokens=8, stream=True)
        if chunk.usage is None
    ),
    "response": lambda c: c.responses.create(**GREEDY, input="Name a river.", max_output_tokens=8).output_text,
    "message": lambda c: c.post("/messages", body=GREEDY | {"messages": CHAT, "max_tokens": 8}, cast_to=object)[
        "content"
    ],
    "models": lambda c: [model.id for model in c.models.list()],
}


def sdk(name):
    http = httpx.Client(trust_env=False, timeout=100)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{PORTS[name]}/v1", api_key="none", max_retries=0, http_client=http)


def essence(answer):
    is_completion = hasattr(answer, "choices")
    return (answer.choices, answer.usage.prompt_tokens, answer.usage.completion_tokens) if is_completion else answer


def serving():
    return sorted(worker["role"] for worker in get("gateway", "/workers").json() if worker["serving"])


def cut_off(body, then):
    """Stream a request through the gateway, call `then` after eight events, and compare it with one server's."""
    with client_of(f"http://127.0.0.1:{PORTS['gateway']}") as front, client_of("http://127.0.0.1:8300") as union:
        expected = streamed(union, body)
        front.timeout = 200
        got = streamed(front, body, on_event=lambda count: count == 8 and then())
    assert (got.text, got.reasons, got.usage, got.error) == (expected.text, expected.reasons, expected.usage, None)
    assert {event["id"] for event in got.events} == {got.id}


@pytest.fixture(scope="module")
def union(tmp_path_factory):
    with ExitStack() as stack:
        servers = Servers(stack, tmp_path_factory.mktemp("union"))
        servers.serve(
            "union", """--enable-cache-report --kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557"}'"""
        )
        yield servers


def test_the_guide(servers, union):
    servers.serve("prefill")
    servers.serve("decode")
    servers.run("router", ROUTER_SAMPLE)
    servers.run("gateway", GATEWAY_SAMPLE)
    servers.wait(), union.wait()
    for sample, id in zip(REQUEST_SAMPLES, ("first", "second"), strict=True):
        output = run_shell(sample, servers.folder)
        assert f'"id":"{id}"' in output and output.count("-> success") == 2, output

    for name, call in CALLS.items():
        assert essence(call(sdk("gateway"))) == essence(call(sdk("union"))), name
    for name in ("completion", "prompts", "streamed chat"):
        assert essence(CALLS[name](sdk("router"))) == essence(CALLS[name](sdk("union"))), name
    with pytest.raises(openai.BadRequestError, match="exceeds the maximum"):
        sdk("gateway").completions.create(**GREEDY, prompt=LONG_PROMPT * 4, stream=True)
    assert post("gateway", "/v1/completions", {"prompt": [10_000_000]}).status_code == 400
    for body in ({"prompt": ["A", "B"]}, {"prompt": "A", "n": 2}):
        assert post("gateway", "/v1/completions", body, headers={"X-Request-Id": 'a"b'}).json()["id"] == 'a"b'

    def leave_or_finish(index):
        body = GREEDY | {"prompt": f"{index} {LONG_PROMPT[:300]}", "max_tokens": 4}
        if index % 2:
            texts = [post(name, "/v1/completions", body).json()["choices"][0]["text"] for name in ("gateway", "union")]
            assert texts[0] == texts[1]
        else:
            with client_of("http://127.0.0.1:8000") as client, pytest.raises(httpx.TimeoutException):
                client.post(
                    "/v1/completions", json=body | {"max_tokens": 500, "ignore_eos": True}, timeout=0.1 + index / 4
                )

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(leave_or_finish, range(12)))
    eventually(lambda: has_every_page_back("prefill") and has_every_page_back("decode"), timeout=30)


def test_servers_that_register_themselves_and_a_stream_whose_decode_server_dies(servers, union):
    settings = {"coordinator": "tcp://127.0.0.1:7100"}
    servers.run("coordinator", "kvratchet coordinator --listen tcp://127.0.0.1:7100")
    servers.run("gateway", "kvratchet gateway --coordinator tcp://127.0.0.1:7100")
    for name in ("prefill", "decode", "decode-2"):
        servers.serve(name, "--admin-api-key admin", settings=settings)
    servers.wait(), union.wait()
    eventually(lambda: serving() == ["decode", "decode", "prefill"])

    def answering():
        [worker] = [w for w in get("gateway", "/workers").json() if w["role"] == "decode" and w["requests"]]
        return next(name for name, port in PORTS.items() if port == worker["endpoint"]["port"])

    def pause():
        name, key = answering(), {"Authorization": "Bearer admin"}
        assert post(name, "/pause_generation", {"mode": "retract"}, headers=key).is_success
        assert post(name, "/continue_generation", {}, headers=key).is_success

    cut_off(
        GREEDY | {"prompt": "😀 😀 A river", "max_tokens": 30},
        pause,
    )
    cut_off(GREEDY | {"messages": CHAT, "max_tokens": 40}, lambda: servers.kill(answering()))
    eventually(lambda: servers.output("gateway").count("completions") == 2)
    lines = [json.loads(line) for line in servers.output("gateway").splitlines() if "completions" in line]
    assert [line["resumptions"] for line in lines] == [1, 1]


def test_stock_servers_are_routed_by_their_kv_events(servers, union):
    servers.serve(
        "union-2", """--enable-cache-report --kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5567"}'"""
    )
    servers.run("gateway", "kvratchet gateway --union http://127.0.0.1:8300 --union http://127.0.0.1:8310")
    servers.wait(), union.wait()
    eventually(lambda: serving() == ["union", "union"])
    time.sleep(1)  # A subscriber misses what is published while it connects.
    for index, name in enumerate(("union", "union-2", "union-2", "union")):
        body = {"prompt": f"{index} {LONG_PROMPT}", "max_tokens": 1}
        post(name, "/v1/completions", body)  # Only the server's events can tell the gateway of this.
        time.sleep(1)
        assert post("gateway", "/v1/completions", body).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 300
