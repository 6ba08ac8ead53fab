"""The example HTTP front end, with fake engines that answer as vLLM does and fail on demand."""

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
def run_client(monkeypatch):
    """Return a function that runs a client against a fresh cluster, and checks that no work is left after it.

    Its keyword arguments script each role's next answers: an HTTP status, or a list of chunks in which "hang" blocks.
    After its script, a role answers normally.
    """
    monkeypatch.syspath_prepend(ROOT / "examples")
    from serve_http import make_app, open_session
    from serve_vllm import Engines

    async def serve(stack, app):
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner.addresses[0][1]

    async def run(client, scripts):
        async with AsyncExitStack() as stack, asyncio.timeout(30):
            node = await stack.enter_async_context(Node("front-end", timeouts=QUICK))
            coordinator, cluster = (
                Coordinator(node, backoff=0.01),
                SimpleNamespace(received=[], hanging=set(), workers={}),
            )
            for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
                (app := web.Application()).router.add_post("/{path:.*}", engine(name, scripts, cluster))
                port = await serve(stack, app)
                cluster.workers[name] = Worker(node, name[:-2], coordinator=node.address, instance=name, port=port)
            port = await serve(
                stack, make_app(coordinator, Engines(coordinator, await stack.enter_async_context(open_session())))
            )
            await client(await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}")), cluster)
            await until(lambda: not cluster.hanging and not any(worker.requests for worker in coordinator.workers()))

    return lambda client, **scripts: asyncio.run(run(client, scripts))


def engine(name, scripts, cluster):
    """Return the HTTP handler of a fake engine."""

    async def answer(http):
        body, script = await http.json(), scripts.get(name[:-2])
        cluster.received.append(SimpleNamespace(name=name, body=body, headers=http.headers))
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


def test_both_engines_get_one_room_and_never_the_clients_own_params(run_client):
    async def client(session, cluster):
        body = {"messages": [{}], "n": 2, "max_completion_tokens": 9, "kv_transfer_params": {"room": {"source": "x"}}}
        headers = {"Authorization": "Bearer key", "X-Request-Id": "mine"}
        answer = await session.post("/v1/chat/completions", json=body, headers=headers)
        assert (await answer.json())["from"].startswith("decode")
        decode, prefill = sorted(cluster.received, key=lambda received: received.name)
        sent, loaded = (received.body.pop("kv_transfer_params")["room"] for received in (prefill, decode))
        assert sent.items() < loaded.items() and loaded["source"].startswith("front-end#")
        assert prefill.body == {"messages": [{}], "max_tokens": 1} and decode.body["n"] == 2
        assert all(received.headers[key] == value for received in cluster.received for key, value in headers.items())

    run_client(client)


@pytest.mark.parametrize(
    "scripts",
    [{"prefill": [500], "decode": [["hang"]]}, {"decode": [500]}, {"decode": [[ERROR, DONE]]}, {"decode": [[b"\n"]]}],
    ids=["prefill fails", "decode fails", "an error event", "a stream that ends early"],
)
def test_a_failure_before_the_first_token_is_retried_unseen(run_client, scripts):
    async def client(session, cluster):
        assert await (await ask(session, stream=True)).read() == TOKEN + DONE
        assert cluster.received[-1].body["kv_transfer_params"]["room"]["attempt"] == 1

    run_client(client, **scripts)


def test_a_chat_is_retried_after_its_role_which_the_client_gets_once(run_client):
    async def client(session, cluster):
        answer = await session.post("/v1/chat/completions", json={"messages": [{}], "stream": True})
        assert await answer.read() == ROLE + TOKEN + DONE

    run_client(client, decode=[[ROLE, ERROR, DONE], [ROLE, TOKEN, DONE]])


@pytest.mark.parametrize("content", ["Once upon", [{"type": "text", "text": "Once upon"}]], ids=["text", "parts"])
def test_a_chat_is_retried_after_the_echo_of_its_last_message(run_client, content):
    echo = b'data: {"choices": [{"delta": {"content": "Once upon"}, "finish_reason": null}]}\n\n'
    body = {"messages": [{"role": "assistant", "content": content}], "echo": True, "stream": True}

    async def client(session, cluster):
        assert await (await session.post("/v1/chat/completions", json=body)).read() == ROLE + echo + TOKEN + DONE

    run_client(client, decode=[[ROLE, echo, ERROR, DONE], [ROLE, echo, TOKEN, DONE]])


def test_a_completion_may_carry_a_chats_fields(run_client):
    async def client(session, cluster):
        assert await (await ask(session, stream=True, echo=True, messages=None)).read() == TOKEN + DONE

    run_client(client)


def test_an_answer_does_not_wait_for_the_coordinator(run_client, monkeypatch):
    async def client(session, cluster):
        assert (await ask(session)).ok

    monkeypatch.setattr(Attempt, "finish", lambda attempt: None)
    run_client(client)


def test_an_engine_that_only_the_coordinator_knows_to_be_lost_is_left(run_client):
    async def client(session, cluster):
        answer = asyncio.ensure_future(ask(session))
        await until(lambda: cluster.hanging)
        [lost] = cluster.hanging
        cluster.workers[lost].close()
        assert (await (await answer).json())["from"] not in (lost, "prefill-0", "prefill-1")

    run_client(client, decode=[["hang"]])


@pytest.mark.parametrize(("rest", "why"), [([], "ended early"), ([ERROR, DONE], "worker_error")])
def test_a_failure_after_the_first_token_fails_the_request_with_an_error_event(run_client, rest, why):
    async def client(session, cluster):
        first, error, done = (await (await ask(session, stream=True)).read()).split(b"\n\n")[:-1]
        assert first + b"\n\n" == TOKEN and why in json.loads(error[6:])["error"]["message"]
        assert done + b"\n\n" == DONE and len(cluster.received) == 2

    run_client(client, decode=[[TOKEN, *rest]])


def test_a_client_that_leaves_hangs_up_on_both_engines(run_client):
    async def client(session, cluster):
        answer = asyncio.ensure_future(ask(session))
        await until(lambda: len(cluster.hanging) == 2)
        answer.cancel()

    run_client(client, prefill=[["hang"]], decode=[["hang"]])


def test_refusals_reach_the_client_and_are_not_retried(run_client):
    async def client(session, cluster):
        answers = [
            await ask(session),
            await ask(session, prompt=["a", "b"], messages=None),
            await session.post("/v1/completions", data="["),
        ]
        assert [answer.status for answer in answers] == [404, 400, 400] and len(cluster.received) <= 2

    run_client(client, prefill=[404], decode=[["hang"]])
