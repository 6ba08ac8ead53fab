"""Streams that are cut off: they go on exactly, or end with an error."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from gateways import Gateway, client_of, streamed
from helpers import eventually
from mock_engine import MockEngine, text_of
from mock_sglang import MockSglang

CHAT = {"messages": [{"role": "user", "content": "Tell me of the cat."}]}
in_each_dialect = pytest.mark.parametrize("fleet", [MockEngine, MockSglang], indirect=True)


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    """Three engines that fail a request where its `user` says, and one outside the gateway that never does."""
    kind = getattr(request, "param", MockEngine)
    engines, reference = [kind("m") for _ in range(3)], kind("m")
    flags = ["--stall-timeout", 4, "--backoff", 0.01, "--log", "gateway.db"]
    with Gateway(tmp_path_factory.mktemp("gateway"), *flags, union=engines) as gateway:
        yield gateway.wait_for(3), engines, reference
    for engine in (*engines, reference):
        engine.stop()


@pytest.fixture
def run(fleet):
    """Return a function that streams a request, with a fault after so many tokens of each attempt in turn."""
    gateway, engines, reference = fleet
    planned = {}

    def fault(body, tokens):
        faults = planned.get(body.get("user"))
        is_due = faults and (
            tokens == faults[0][0] or (int is type(tokens) is type(faults[0][0]) and tokens > faults[0][0])
        )
        return faults.pop(0)[1] if is_due else None

    def run(body, *faults):
        planned[user := str(random.random())] = list(faults)
        with client_of(reference.url) as client:
            return streamed(gateway.client, {"user": user, **body}), streamed(client, body)

    for engine in (*engines, reference):
        engine.reset()
    for engine in engines:
        engine.fault = fault
    return run


def is_unbroken(got, expected):
    alike = {(event["id"], event["object"], event["created"]) for event in got.events if "id" in event}
    ours, theirs = ((each.text, each.reasons, each.usage, each.error, each.is_done) for each in (got, expected))
    assert ours == theirs and len(alike) == 1
    return True


@in_each_dialect
@pytest.mark.parametrize("fault", ["die", "abort", 500, "hang"])
@pytest.mark.parametrize(
    "body", [{"prompt": "Once", "max_tokens": 30}, {"prompt": "Twice", "max_tokens": None}, CHAT], ids=str
)
def test_a_stream_goes_on_from_its_last_token(run, fleet, body, fault):
    got, expected = run(body, (7, fault))
    assert is_unbroken(got, expected) and fleet[0].line_of(got.id)["resumptions"] == 1
    assert not any(choice.get("token_ids") for event in got.events for choice in event["choices"])


@pytest.mark.slow
@in_each_dialect
@pytest.mark.parametrize("tokens_per_event", [1, 3])
@pytest.mark.parametrize("specials", [False, True])
def test_wherever_it_is_cut_no_text_is_lost_wrong_or_repeated(run, fleet, tokens_per_event, specials):
    def case(seed):
        chance = random.Random(seed)
        stop = chance.choice([None, None, "\n\n", [" cat sat", "t.", "é ran"], " on the mat"])
        body = {"prompt": f"Story {seed}"} if seed % 2 else {"messages": [{"role": "user", "content": str(seed)}]}
        body |= {"max_tokens": 60, "stop": stop}
        got, expected = run(body | {"session_id": seed}, *[(chance.randint(0, 20), "abort") for _ in "ab"])
        if is_tokenized := is_sglang and "messages" in body:
            assert got.error or got.text == text_around_the_last_seam(seed)
        elif got.error:  # SGLang may have sent only the space with which a token begins.
            assert expected.text.startswith(got.text) and got.is_done, got.error
            assert specials or (is_sglang and got.text.endswith(" ")), got.error
        return not got.error and (got.text == expected.text if is_tokenized else is_unbroken(got, expected))

    def text_around_the_last_seam(seed):
        """Return the text of a chat's last prompt and its answer. A cut inside a character may change that answer."""
        asked = [request for engine in fleet[1] for request in engine.requests if request["session_id"] == seed]
        last = max(asked, key=lambda request: len(request.get("input_ids", ())))
        before = text_of(last.get("input_ids", ())).partition("assistant:")[2]
        with client_of(fleet[2].url) as client:
            return (
                before
                + streamed(
                    client, {name: last[name] for name in last if name not in ("headers", "stream_options")}
                ).text
            )

    is_sglang = type(fleet[2]) is MockSglang
    for engine in (*fleet[1], fleet[2]):
        engine.tokens_per_event, engine.specials = tokens_per_event, specials
    with ThreadPoolExecutor(40) as pool:
        exact = sum(pool.map(case, range(40)))
    assert exact >= (15 if specials else 32 if is_sglang else 40)


@pytest.mark.parametrize(
    ("setting", "body"), [("default_limit", CHAT), ("highest_limit", {"prompt": "Once", "max_tokens": 30})]
)
def test_a_limit_from_the_models_generation_config_counts_the_whole_answer(run, fleet, setting, body):
    for engine in (*fleet[1], fleet[2]):
        setattr(engine, setting, 12)
    got, expected = run(body, (7, "abort"))
    assert is_unbroken(got, expected) and got.usage[0][1] == 12


def test_a_stream_needs_a_limit_of_its_own_if_its_engine_does_not_tell_one(run, fleet, monkeypatch):
    monkeypatch.setattr(MockEngine, "_refusal", lambda *_: web.json_response({}, status=400))
    assert is_unbroken(*run(CHAT | {"max_tokens": 20}, (7, "abort")))
    got, expected = run(CHAT, (7, "abort"))
    assert "does not say how long" in got.error["message"] and expected.text.startswith(got.text)


@pytest.mark.parametrize("fault", ["die", "hang"])
def test_a_stream_that_lacks_only_its_end_is_ended_and_not_continued(run, fleet, fault):
    assert is_unbroken(*run({"prompt": "Once", "stop": "a", "max_tokens": 50}, ("end", fault)))
    assert sum(len(engine.requests) for engine in fleet[1]) == 1


@pytest.mark.parametrize("status", [429, 500])
def test_an_engine_that_is_too_busy_to_tell_its_limit_is_passed_over(run, fleet, monkeypatch, status):
    for engine in (*fleet[1], fleet[2]):
        engine.highest_limit = 12
    answers, refusal = [web.json_response({}, status=status)], MockEngine._refusal
    monkeypatch.setattr(MockEngine, "_refusal", lambda *both: answers.pop() if answers else refusal(*both))
    got, expected = run({"prompt": "Once", "max_tokens": 30}, (7, "abort"))
    assert is_unbroken(got, expected) and got.usage[0][1] == 12 and not answers


def test_a_prompt_of_one_short_token_id_resumes(run):
    assert is_unbroken(*run({"prompt": [7]}, (5, "abort")))


def test_a_client_that_asks_for_token_ids_gets_each_once(run):
    def ids(answer):
        return [id for event in answer.events for choice in event["choices"] for id in choice.get("token_ids") or ()]

    got, expected = run({"prompt": "Once", "max_tokens": 30, "return_token_ids": True}, (2, "abort"))
    assert is_unbroken(got, expected) and ids(got) == ids(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 1},
        {"presence_penalty": 0.5},
        {"logprobs": 0},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function"}]},
        {"a_field_of_the_future": 1},
        {"prompt": ["one", "two"]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_stream_that_cannot_go_on_exactly_ends_with_an_error_but_is_retried_before_its_output(run, fields):
    body = ({} if "messages" in fields else {"prompt": "Once"}) | fields
    got, expected = run(body, (0, 500), (5, "abort"))
    assert "cannot be resumed" in got.error["message"] and got.is_done
    assert got.text and expected.text.startswith(got.text) and not got.reasons


def test_a_chat_that_is_cut_before_any_text_starts_again_since_its_tokens_may_be_its_parsers(run, fleet):
    marker = {"choices": [{"index": 0, "delta": {}, "token_ids": [5], "finish_reason": None}], "prompt_token_ids": [1]}
    answers = [web.Response(text=f"data: {json.dumps(marker)}\n\n", content_type="text/event-stream")]
    for engine in fleet[1]:
        engine.answer = lambda _: answers.pop() if answers else None
    assert is_unbroken(*run(CHAT))
    assert [request["path"] for engine in fleet[1] for request in engine.requests] == ["/v1/chat/completions"] * 2


def test_fields_that_are_set_to_no_effect_do_not_prevent_resuming(run):
    off = {"seed": 1, "temperature": 0, "n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "echo": False}
    assert is_unbroken(*run(CHAT | off, (5, "abort")))


def test_an_answer_that_is_not_streamed_is_tried_again_from_its_start(run, fleet):
    gateway, engines, reference = fleet
    body, faults = {"prompt": "Once", "max_tokens": 40}, ["die"]

    def fault(_, tokens):
        time.sleep(0.05 * bool(faults))  # By then the gateway has told the coordinator that the request has begun.
        return tokens == 35 and faults and faults.pop()

    for engine in engines:
        engine.fault = fault
    with client_of(reference.url) as client:
        got, expected = (each.post("/v1/completions", json=body).json() for each in (gateway.client, client))
    assert (got["choices"], faults) == (expected["choices"], [])


def test_a_request_that_breaks_every_engine_is_given_up_and_leaves_no_load(run, fleet):
    got, _ = run({"prompt": "Once"}, (3, 500), *[(0, 500)] * 100)
    assert got.error["code"] == 503 and sum(len(engine.requests) for engine in fleet[1]) == 7
    eventually(lambda: not any(worker["requests"] or worker["kv"] for worker in fleet[0].workers().values()))
