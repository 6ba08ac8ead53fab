"""The example front end, over HTTP, before servers that answer as vLLM does and fail on demand."""

import asyncio
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from helpers import ROOT

from kvratchet.runtime import Attempt, Coordinator, Node, Timeouts, Worker

QUICK = Timeouts(heartbeat=0.1, suspect=1)
TOKEN, ERROR, DONE = b'data: {"text": "a"}\n\n', b'data: {"error": {"message": "no KV"}}\n\n', b"data: [DONE]\n\n"
ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'


@pytest.fixture
def converse(monkeypatch):
    """`scripts` has what each role does with its next requests; after those it answers well."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    from serve_http import make_app, open_session
    from serve_vllm import Engines

    async def serve(stack, app):
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner.addresses[0][1]

    async def run(conversation, scripts):
        async with AsyncExitStack() as stack, asyncio.timeout(30):
            node = await stack.enter_async_context(Node("front-end", timeouts=QUICK))
            coordinator, cluster = Coordinator(node, backoff=0.01), SimpleNamespace(heard=[], hanging=set(), workers={})
            for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
                (app := web.Application()).router.add_post("/{path:.*}", engine(name, scripts, cluster))
                port = await serve(stack, app)
                cluster.workers[name] = Worker(node, name[:-2], coordinator=node.address, instance=name, port=port)
            port = await serve(
                stack, make_app(coordinator, Engines(coordinator, await stack.enter_async_context(open_session())))
            )
            await conversation(
                await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}")), cluster
            )
            await until(lambda: not cluster.hanging and not any(worker.requests for worker in coordinator.workers()))

    return lambda conversation, **scripts: asyncio.run(run(conversation, scripts))


def engine(name, scripts, cluster):
    async def answer(http):
        body, script = await http.json(), scripts.get(name[:-2])
        cluster.heard.append(SimpleNamespace(name=name, body=body, headers=http.headers))
        steps = script.pop(0) if script else [TOKEN, DONE] if body.get("stream") else 200
        if isinstance(steps, int):
            return web.json_response({"from": name}, status=steps)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        for step in steps:
            if step == "hang":
                cluster.hanging.add(name)
                try:
                    await asyncio.Future()
                finally:
                    cluster.hanging.remove(name)
            await response.prepare(http)
            await response.write(step)
        return response

    return answer


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def ask(session, **body):
    return session.post("/v1/completions", json={"prompt": "hello", **body})


def test_both_engines_get_one_room_and_never_the_clients_own_params(converse):
    async def conversation(session, cluster):
        body = {"messages": [{}], "n": 2, "max_completion_tokens": 9, "kv_transfer_params": {"room": {"source": "x"}}}
        headers = {"Authorization": "Bearer key", "X-Request-Id": "mine"}
        answer = await session.post("/v1/chat/completions", json=body, headers=headers)
        assert (await answer.json())["from"].startswith("decode")
        decode, prefill = sorted(cluster.heard, key=lambda heard: heard.name)
        sent, loaded = (heard.body.pop("kv_transfer_params")["room"] for heard in (prefill, decode))
        assert sent.items() < loaded.items() and loaded["source"].startswith("front-end#")
        assert prefill.body == {"messages": [{}], "max_tokens": 1} and decode.body["n"] == 2
        assert all(heard.headers[key] == value for heard in cluster.heard for key, value in headers.items())

    converse(conversation)


@pytest.mark.parametrize(
    "scripts",
    [{"prefill": [500], "decode": [["hang"]]}, {"decode": [500]}, {"decode": [[ERROR, DONE]]}, {"decode": [[b"\n"]]}],
    ids=["prefill fails", "decode fails", "an error event", "a stream that ends early"],
)
def test_a_failure_before_the_first_token_is_retried_unseen(converse, scripts):
    async def conversation(session, cluster):
        assert await (await ask(session, stream=True)).read() == TOKEN + DONE
        assert cluster.heard[-1].body["kv_transfer_params"]["room"]["attempt"] == 1

    converse(conversation, **scripts)


def test_a_chat_is_retried_after_its_role_which_the_client_gets_once(converse):
    async def conversation(session, cluster):
        answer = await session.post("/v1/chat/completions", json={"messages": [{}], "stream": True})
        assert await answer.read() == ROLE + TOKEN + DONE

    converse(conversation, decode=[[ROLE, ERROR, DONE], [ROLE, TOKEN, DONE]])


@pytest.mark.parametrize("content", ["Once upon", [{"type": "text", "text": "Once upon"}]], ids=["text", "parts"])
def test_a_chat_is_retried_after_the_echo_of_its_last_message(converse, content):
    echo = b'data: {"choices": [{"delta": {"content": "Once upon"}, "finish_reason": null}]}\n\n'
    body = {"messages": [{"role": "assistant", "content": content}], "echo": True, "stream": True}

    async def conversation(session, cluster):
        assert await (await session.post("/v1/chat/completions", json=body)).read() == ROLE + echo + TOKEN + DONE

    converse(conversation, decode=[[ROLE, echo, ERROR, DONE], [ROLE, echo, TOKEN, DONE]])


def test_a_completion_may_carry_a_chats_fields(converse):
    async def conversation(session, cluster):
        assert await (await ask(session, stream=True, echo=True, messages=None)).read() == TOKEN + DONE

    converse(conversation)


def test_an_answer_does_not_wait_for_the_coordinator(converse, monkeypatch):
    async def conversation(session, cluster):
        assert (await ask(session)).ok

    monkeypatch.setattr(Attempt, "finish", lambda attempt: None)
    converse(conversation)


def test_an_engine_that_only_the_coordinator_knows_to_be_lost_is_left(converse):
    async def conversation(session, cluster):
        answer = asyncio.ensure_future(ask(session))
        await until(lambda: cluster.hanging)
        [lost] = cluster.hanging
        cluster.workers[lost].close()
        assert (await (await answer).json())["from"] not in (lost, "prefill-0", "prefill-1")

    converse(conversation, decode=[["hang"]])


@pytest.mark.parametrize(("rest", "why"), [([], "ended early"), ([ERROR, DONE], "worker_error")])
def test_a_failure_after_the_first_token_fails_the_request_with_an_error_event(converse, rest, why):
    async def conversation(session, cluster):
        first, error, done = (await (await ask(session, stream=True)).read()).split(b"\n\n")[:-1]
        assert first + b"\n\n" == TOKEN and why in json.loads(error[6:])["error"]["message"]
        assert done + b"\n\n" == DONE and len(cluster.heard) == 2

    converse(conversation, decode=[[TOKEN, *rest]])


def test_a_client_that_leaves_hangs_up_on_both_engines(converse):
    async def conversation(session, cluster):
        answer = asyncio.ensure_future(ask(session))
        await until(lambda: len(cluster.hanging) == 2)
        answer.cancel()

    converse(conversation, prefill=[["hang"]], decode=[["hang"]])


def test_refusals_reach_the_client_and_are_not_retried(converse):
    async def conversation(session, cluster):
        answers = [
            await ask(session),
            await ask(session, prompt=["a", "b"], messages=None),
            await session.post("/v1/completions", data="["),
        ]
        assert [answer.status for answer in answers] == [404, 400, 400] and len(cluster.heard) <= 2

    converse(conversation, prefill=[404], decode=[["hang"]])
