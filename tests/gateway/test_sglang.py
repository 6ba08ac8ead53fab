"""What the gateway asks of SGLang's servers. tests/sglang/servers/test_gateway.py has real ones."""

import pytest
from aiohttp import web
from gateways import Gateway, streamed
from helpers import eventually
from mock_sglang import MockSglang

CHAT = {"messages": [{"role": "user", "content": "Tell me of the cat."}], "max_tokens": 10}


def server(role, **info):
    backend = {"kvratchet": {"kv_format": "one", "bootstrap_host": "10.0.0.7", "chat_repetition_penalty": 1}}
    info |= {"disaggregation_mode": role, "disaggregation_bootstrap_port": 8998, "internal_states": [backend]}
    return MockSglang("m", adapters=["poet"], info=info)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    prefill, decode = server("prefill", dp_size=2), server("decode", enable_priority_scheduling=True)
    with Gateway(tmp_path_factory.mktemp("gateway"), "--backoff", 0.01, prefill=[prefill], decode=[decode]) as gateway:
        yield gateway.wait_for(3), prefill, decode
    prefill.stop(), decode.stop()


@pytest.fixture
def pair(running):
    running[1].reset(), running[2].reset()
    return running


def test_both_servers_get_the_whole_request_with_one_room(pair):
    gateway, prefill, decode = pair
    forged = {"rid": "", "bootstrap_host": "10.9.9.9", "routed_dp_rank": 1}
    answer = streamed(gateway.client, CHAT | forged | {"min_tokens": 3, "priority": 2}, {"X-Request-Id": "mine"})
    assert {event["id"] for event in answer.events} == {"mine"} and len(answer.usage) == 1
    [first], [second] = eventually(lambda: prefill.requests), decode.requests
    assert (
        first.pop("routed_dp_rank")
        == first["disagg_prefill_dp_rank"]
        == int(first.pop("headers")["X-data-parallel-rank"])
    )
    assert first == {name: value for name, value in second.items() if not name.startswith(("stream", "headers"))}
    assert (first["bootstrap_host"], first["bootstrap_port"], first["priority"]) == ("10.0.0.7", 8998, -2)
    assert first["rid"].startswith("mine_") and "routed_dp_rank" not in second


def test_a_retry_has_a_new_room_and_a_new_id(pair):
    gateway, _, decode = pair
    decode.answer = lambda body: web.json_response({}, status=500) if len(decode.requests) == 1 else None
    assert gateway.client.post("/v1/completions", json={"prompt": ["9999", "12"]}).is_success
    for field in ("bootstrap_room", "rid"):
        assert len({request[field] for request in decode.requests}) == 2


def test_an_adapter_is_named_as_sglang_wants_it(pair):
    gateway, _, decode = pair
    assert gateway.client.post("/v1/completions", json={"prompt": "a", "model": "poet"}).is_success
    assert decode.requests[0]["model"] == "m:poet"


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/embeddings", {"input": "a"}, "the route /v1/embeddings needs a union engine"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}, "both echo and logprobs"),
        ("/v1/completions", {"prompt": [5, 10_000_000]}, "not in the model's vocabulary"),
        ("/v1/completions", {"prompt": [[5], [], ["7", -1]]}, "not in the model's vocabulary"),
        ("/v1/chat/completions", CHAT | {"input_ids": ["9999"]}, "not in the model's vocabulary"),
        ("/v1/embeddings", {"input": [{"image": "/etc/hostname"}]}, "data: URL"),
        ("/classify", {"text": "a", "image_data": [["http://127.0.0.1:9/a.png"]]}, "data: URL"),
    ],
)
def test_what_no_server_may_do_is_refused_at_once(pair, path, body, named):
    answer = pair[0].client.post(path, json=body)
    assert answer.status_code == 400 and named in answer.text and not pair[2].requests


def test_a_penalty_that_would_forget_the_answer_so_far_keeps_a_stream_from_resuming(pair):
    gateway, _, decode = pair
    decode.fault = lambda body, tokens: tokens == 5 and "abort"
    assert "it sets repetition_penalty" in streamed(gateway.client, CHAT | {"repetition_penalty": 1.2}).error["message"]


@pytest.mark.parametrize(
    ("models_penalty", "own", "obstacle"),
    [(1, {}, None), (1.1, {}, "its model sets"), (None, {}, "does not say"), (None, {"repetition_penalty": 1}, None)],
)
def test_a_chat_resumes_only_if_its_model_is_known_to_add_no_penalty(tmp_path, models_penalty, own, obstacle):
    backend = {"kv_format": "one", "bootstrap_host": "10.0.0.7", "chat_repetition_penalty": models_penalty}
    states = [{"kvratchet": backend} if models_penalty else {}]
    engine = MockSglang("m", info={"sampling_defaults": "model", "internal_states": states})
    engine.fault = lambda body, tokens: tokens == 4 and "input_ids" not in body and "abort"
    with Gateway(tmp_path, "--backoff", 0.01, union=[engine]) as gateway:
        answer = streamed(gateway.wait_for(1).client, CHAT | own)
    engine.stop()
    assert obstacle in answer.error["message"] if obstacle else answer.error is None


@pytest.mark.parametrize(("template", "resumes"), [("mine.jinja", True), ("chatml", False)])
def test_a_chat_resumes_unless_its_template_has_stop_strings(tmp_path, template, resumes):
    union = MockSglang("m", info={"chat_template": template})
    union.fault = lambda body, tokens: tokens == 4 and "input_ids" not in body and "abort"
    with Gateway(tmp_path, "--backoff", 0.01, union=[union]) as gateway:
        answer = streamed(gateway.wait_for(1).client, CHAT | {"rid": "mine", "separate_reasoning": True})
    union.stop()
    assert answer.error is None if resumes else "--chat-template" in answer.error["message"]


def test_a_server_that_was_given_in_another_role_gets_no_requests(tmp_path):
    decode = server("decode")
    with Gateway(tmp_path, union=[decode]) as gateway:
        eventually(lambda: "it is a decode server, and was given with --union" in str(gateway.workers()))
    decode.stop()
