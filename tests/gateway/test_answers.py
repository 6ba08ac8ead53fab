"""Requests reach the right engines, and clients get what one engine would give them."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from aiohttp import web
from gateways import Gateway, client_of, streamed
from helpers import eventually, kvratchet
from mock_engine import MockEngine

from kvratchet.sim.planning import read_trace

LONG = "A long prompt. " * 40


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Model `a` on two union engines, `b` on one, and `split` on two pairs whose KV differs."""
    union = {
        "a0": MockEngine("a"),
        "a1": MockEngine("a", "alias", adapters=["lora"]),
        "b": MockEngine("b", api_key="e"),
    }
    prefill, decode = ({f"{role}{kv}": MockEngine("split", kv_format=kv) for kv in "xy"} for role in "pd")
    roles = {"union": union.values(), "prefill": prefill.values(), "decode": decode.values()}
    keys = {"KVRATCHET_API_KEY": "secret", "KVRATCHET_ENGINE_API_KEY": "e"}
    with Gateway(tmp_path_factory.mktemp("gateway"), "--backoff", 0.01, env=keys, key="secret", **roles) as gateway:
        yield gateway.wait_for(7), union | prefill | decode
    for engine in (union | prefill | decode).values():
        engine.stop()


@pytest.fixture
def gateway(running):
    return running[0].wait_for(7)


@pytest.fixture
def engines(running):
    for engine in running[1].values():
        engine.reset()
    return SimpleNamespace(**running[1])


def served(engines):
    return {name: len(engine.requests) for name, engine in vars(engines).items() if engine.requests}


def complete(gateway, model="a", prompt="Hi", headers=None, **fields):
    return gateway.client.post("/v1/completions", json={"model": model, "prompt": prompt, **fields}, headers=headers)


def test_a_request_goes_to_the_engines_of_its_model_alias_or_adapter(gateway, engines):
    assert {card["id"] for card in gateway.client.get("/v1/models").json()["data"]} == {
        "a",
        "alias",
        "lora",
        "b",
        "split",
    }
    for model in ("a", "b", "lora", "alias"):
        assert all(complete(gateway, model).is_success for _ in range(4))
    assert served(engines) == {"a0": 2, "a1": 10, "b": 4}
    assert [complete(gateway, model).status_code for model in ("c", None)] == [404, 400]
    engines.a0.adapters.append("new")
    eventually(lambda: complete(gateway, "new").is_success)
    assert engines.a0.requests[-1]["model"] == engines.a0.adapters.pop()


@pytest.mark.parametrize("prompt", ["Hi", [1, 2, 3], ["one", "two"], [[1], [2, 3]]], ids=str)
def test_each_event_is_the_one_that_the_engine_sends(gateway, engines, prompt):
    body, headers = {"model": "b", "prompt": prompt}, {"X-Request-Id": "same"}
    complete(gateway, **body)  # Both answers then have the same cached tokens.
    with client_of(engines.b.url, headers={"Authorization": "Bearer e"}) as client:
        ours, theirs = (
            [e | {"created": 0} for e in streamed(c, body, headers).events] for c in (gateway.client, client)
        )
    assert ours == theirs and len(ours) > 16


def test_long_prompts_are_disaggregated_between_compatible_engines_and_short_ones_are_not(gateway, engines):
    for index in range(8):
        assert streamed(gateway.client, {"model": "split", "prompt": f"{index}{LONG}", "n": 1}).is_done
    for kv in "xy":
        prefill, decode = getattr(engines, f"p{kv}"), getattr(engines, f"d{kv}")
        sent, loaded = ([each["kv_transfer_params"] for each in engine.requests] for engine in (prefill, decode))
        assert [each["room"]["id"] for each in sent] == [each["room"]["id"] for each in loaded] and len(sent) == 4
        assert {each["room"]["source"] for each in loaded} == {f"{prefill.name}#1"} and "ready" not in loaded[-1]
        assert all(each["max_tokens"] == 1 and not {"n", "stream"} & each.keys() for each in prefill.requests)
    for prompt in ("Short", [LONG, LONG], f"3{LONG} and a little more"):
        assert complete(gateway, "split", prompt).is_success
    assert sum(served(engines).values()) == 16 + 3


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_are_what_the_prefill_engine_had(gateway, engines, stream):
    def cached(prompt):
        body = {"model": "split", "prompt": prompt}
        answer = streamed(gateway.client, body).events[-1] if stream else complete(gateway, **body).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(first := f"{stream}{LONG}"), cached(first + LONG)] == [0, len(first)]


def test_a_prefill_engine_that_has_restarted_is_found_at_its_new_address(gateway, engines):
    for prefill in (engines.px, engines.py):
        prefill.starts += 1
    for decode in (engines.dx, engines.dy):  # Like a real one, it waits at the old address.
        decode.fault = lambda body, _: (
            "hang" * body.get("kv_transfer_params", {"room": {"source": ""}})["room"]["source"].endswith("#1")
        )
    assert all(complete(gateway, "split", f"new {index}{LONG}").is_success for index in range(4))
    for prefill in (engines.px, engines.py):
        prefill.starts -= 1


def test_the_turns_of_a_conversation_go_to_the_engine_that_has_it(gateway, engines):
    chats = [[{"role": "system", "content": LONG}] for _ in range(6)]
    for turn in range(5):
        for index in (0, 1, 3, 2, 5, 4) if turn % 2 else range(6):
            chats[index].append({"role": "user", "content": f"Turn {turn} of chat {index}. " * 5})
            assert streamed(gateway.client, {"model": "a", "messages": chats[index]}).is_done
    homes = [Counter(each["messages"][1]["content"] for each in engine.requests) for engine in (engines.a0, engines.a1)]
    assert all(homes) and [count for home in homes for count in home.values()] == [5] * 6


def test_the_load_is_the_prompts_real_length_and_a_likely_answer_and_goes_when_the_client_does(gateway, engines):
    engines.b.fault = lambda _, tokens: tokens == 1 and "hang"
    body = {"model": "b", "prompt": "é" * 500, "max_tokens": 10**6, "stream": True}
    with gateway.client.stream("POST", "/v1/completions", json=body) as response:
        eventually(lambda: 1000 < gateway.workers()[engines.b.name]["kv"] <= 1256)
    eventually(lambda: not (gateway.workers()[engines.b.name]["kv"] or engines.b.running))
    assert gateway.line_of(response.headers["X-Request-Id"])["status"] == 499


def test_clients_may_share_an_id_and_only_tracing_headers_reach_the_engine(gateway, engines):
    engines.b.step_s = 0.005
    headers = {"X-Request-Id": "twin", "traceparent": "00-ab-cd-01", "Cookie": "x", "X-data-parallel-rank": "7"}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: complete(gateway, "b", headers=headers), range(3)))
    assert {(each.headers["X-Request-Id"], each.json()["id"]) for each in answers} == {("twin", "cmpl-twin")}
    got = engines.b.requests[0]["headers"]
    assert (got["traceparent"], got["Authorization"]) == ("00-ab-cd-01", "Bearer e")
    assert "Cookie" not in got and "X-data-parallel-rank" not in got


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/messages/count_tokens"])
def test_other_routes_are_served_by_one_engine_of_the_model(gateway, engines, path):
    answer = gateway.client.post(
        path, json={"model": "split", "input": LONG * 9, "metadata": {"finish_reason": "error"}}
    ).json()
    assert answer["path"] == path and sum(served(engines).values()) == 1
    assert gateway.client.post("/tokenize", json={"model": "b", "prompt": "Hi"}).json() == {"tokens": [72, 105]}


def test_a_stored_response_is_found_and_continued_on_its_engine(gateway, engines):
    for _ in range(2):
        first = gateway.client.post("/v1/responses", json={"model": "a", "input": "Hi"}).json()
        later = {"model": "a", "input": "More", "previous_response_id": first["id"]}
        answers = [gateway.client.post("/v1/responses", json=later) for _ in range(2)]
        answers += [gateway.client.get(f"/v1/responses/{first['id']}")]
        assert {answer.json()["engine"] for answer in answers} == {first["engine"]}
    assert gateway.client.get(f"/v1/responses/resp_{'0' * 40}").status_code == 404


@pytest.mark.parametrize("last", ["message_stop", None])
def test_a_stream_of_named_events_is_passed_on_and_says_so_if_it_breaks(gateway, engines, last):
    events = "".join(
        f"event: {name}\ndata: {{}}\n\n" for name in ("message_start", "content_block_delta", last) if name
    )
    engines.b.answer = lambda _: web.Response(text=events, content_type="text/event-stream")
    text = gateway.client.post("/v1/messages", json={"model": "b", "stream": True}).text
    assert text.startswith(events) and (text == events if last else text[len(events) :].startswith("event: error\n"))


@pytest.mark.parametrize("how", ["status", "event"])
def test_an_engines_400_goes_to_the_client_once_and_its_text_is_not_logged(gateway, engines, how):
    for engine in (engines.a0, engines.a1):
        engine.fault = lambda *_: 400
        if how == "status":
            engine.answer = lambda _: web.json_response({"error": {"message": "failed on Private"}}, status=400)
    got = streamed(gateway.client, {"model": "a", "prompt": "Private"})
    assert (got.response.status_code, got.response.json()["error"]["message"]) == (400, "failed on Private")
    assert sum(served(engines).values()) == 1 and "Private" not in json.dumps(gateway.line_of(got.id))


def test_a_429_is_tried_on_another_engine_and_then_passed_on(gateway, engines):
    def busy(_):
        return web.json_response({"error": "busy"}, status=429, headers={"Retry-After": "7"})

    engines.a0.answer = busy
    assert all(complete(gateway, prompt=str(index)).is_success for index in range(12)) and len(engines.a0.requests) > 3
    engines.a0.reset(), engines.a1.reset()
    engines.a0.answer = engines.a1.answer = busy
    answer = complete(gateway)
    assert (answer.status_code, answer.headers["Retry-After"], sum(served(engines).values())) == (429, "7", 2)


def test_a_request_that_makes_an_engine_hang_up_does_not_take_the_engine_out(gateway, engines):
    engines.b.fault = lambda body, _: body["prompt"] == "poison" and "die"
    assert complete(gateway, "b", "poison").status_code == 503
    assert not any(f"{engines.b.name} (union) is abnormal" in line for line in gateway.errors)


def test_a_key_guards_all_but_the_probes(gateway):
    with client_of(gateway.url) as client:
        for headers, status in [({}, 401), ({"Authorization": "Bearer e"}, 401), ({"x-api-key": "secret"}, 200)]:
            assert {client.get(path, headers=headers).status_code for path in ("/v1/models", "/workers")} == {status}
        assert client.post("/tokenize", json={}).status_code == 401
        assert all(client.get(path).is_success for path in ("/health", "/ready", "/metrics"))


def test_administrative_routes_are_not_passed_on(gateway, engines):
    for path in ("/v1/load_lora_adapter", "/sleep", "/v1/completions/render", "/v1/responses/..%2f..%2fpause/cancel"):
        assert gateway.client.post(path, json={"model": "b"}).status_code == 404
    assert not served(engines)


def test_a_client_cannot_give_an_engine_an_address(gateway, engines):
    where = f"{engines.a0.url}/picture"
    named = {"kv_transfer_params": {"room": {"source": where}}, "bootstrap_host": where}
    assert complete(gateway, "b", **named, vllm_xargs=named | {"kept": 1}).is_success
    assert where not in str(engines.b.requests) and engines.b.requests[0]["vllm_xargs"] == {"kept": 1}
    parts = [{"image_url": {"url": where}}, {"video_url": where}, {"source": {"type": "url", "url": where}}]
    for part in [*parts, {"type": "tool_use", "audio_url": where}]:
        body = json.dumps({"model": "b", "messages": [{"role": "user", "content": [part]}]})
        for path, text in (("/v1/chat/completions", body), ("/tokenize", body.replace("url", "\\u0075rl"))):
            assert gateway.client.post(path, content=text).status_code == 400
    harmless = [{"type": "tool_use", "input": parts[0]}, {"image_url": {"url": "data:,"}}, {"text": where}]
    assert gateway.client.post("/v1/messages", json={"model": "b", "messages": [{"content": harmless}]}).is_success


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"model": "\xff"}', 400),
        (b'{"model": ["b"]}', 400),
        (b'{"model": "b", "prompt": "x", "priority": "high"}', 400),
        (b'{"model": "b", "url": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", 400),
        (b'{"model": "b", "prompt": [' + b"1," * 4_000_001 + b"1]}", 413),
        (b'{"url": {' + b'"a": 1,' * 500_000 + b'"b": 1}}', 413),
        (json.dumps(dict.fromkeys(range(1001))).encode(), 413),
    ],
    ids=range(9),
)
def test_a_bad_body_gets_a_clear_error(gateway, engines, body, status):
    answer = gateway.client.post("/v1/completions", content=body)
    assert (answer.status_code, answer.json()["error"]["code"], served(engines)) == (status, status, {})


def test_a_body_from_a_file_that_windows_has_saved_is_read(gateway, engines):
    body = '{\r\n"model": "b",\r\n"prompt": "é"\r\n}\r\n'.encode("utf-8-sig")
    assert gateway.client.post("/v1/completions", content=body).is_success and engines.b.requests[0]["prompt"] == "é"


def test_the_metrics_and_the_access_log_count_a_stream(gateway, engines):
    def metrics():
        lines = gateway.client.get("/metrics").text.splitlines()
        return Counter({name: float(value) for name, value in (x.rsplit(" ", 1) for x in lines if x[0] != "#")})

    engines.b.step_s, before = 0.01, metrics()
    line = gateway.line_of(streamed(gateway.client, {"model": "b", "prompt": "Hello", "max_tokens": 9}).id)
    assert [line[key] for key in ("status", "workers", "prompt_tokens", "output_tokens")] == [
        200,
        [engines.b.name],
        5,
        9,
    ]
    added, labels = metrics() - before, f'{{model="b",role="union",worker="{engines.b.name}"}}'
    assert added[f"kvratchet_gateway_time_to_first_token_seconds_count{labels}"] == 1
    assert added[f"kvratchet_gateway_inter_token_latency_seconds_count{labels}"] >= 1
    assert added[f"kvratchet_gateway_output_tokens_total{labels}"] == 9
    assert added['kvratchet_gateway_requests_total{model="b",route="/v1/completions",status="200"}'] == 1


def test_the_log_tells_a_requests_story_and_replays_with_real_lengths_but_has_no_text(engine, tmp_path):
    faults, engines = ["abort"], [engine(), engine()]
    with Gateway(tmp_path, union=engines) as gateway:
        gateway.wait_for(2)
        for each in engines:
            each.fault = lambda _, tokens: tokens == 4 and faults and faults.pop()
        body = {"prompt": "Private words. " * 20, "max_tokens": 5000, "stop": "mat"}
        answers = [streamed(gateway.client, body, {"X-Request-Id": f"mine{index}"}) for index in range(2)]
    for id in ("mine0", answers[0].events[0]["id"]):
        story = kvratchet("story", id, tmp_path / "gateway.db")
        story = story.stdout + story.stderr
        assert "was resumed after" in story and "ended as done" in story and "mine1" not in story
        assert all(f"went to {each.name} (union)." in story for each in engines)
    assert not any(b"Private" in file.read_bytes() for file in tmp_path.iterdir())
    trace = read_trace(tmp_path / "gateway.db")
    assert list(map(list, zip(trace.prompt_tokens, trace.output_tokens, strict=True))) == [
        a.usage[0][:2] for a in answers
    ]
    (tmp_path / "other.toml").write_text("model = { block_tokens = 16 }\nunion = { workers = 1 }")
    replayed = kvratchet("sim", tmp_path / "gateway.db", "--config", tmp_path / "other.toml", "--json")
    assert json.loads(replayed.stdout)["prefix_hit_ratio"] == 288 / 600
    assert answers[0].usage[0][1] > 4 and not faults
