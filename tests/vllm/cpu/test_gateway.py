"""The gateway in front of real engines that it is given by their URLs, aggregated and disaggregated."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count, groupby

import httpx
import openai
import pytest
from engines import LONG_PROMPT, MODEL, ON_A_CPU, PORTS, metric, signal_all
from gateways import Gateway
from helpers import eventually
from manual import with_our_programs

CONNECTOR = {"kv_connector": "KvratchetConnector", "kv_connector_module_path": "kvratchet.connectors.vllm"}
CHAT = [{"role": "user", "content": f"{LONG_PROMPT[:1100]} Describe each room."}]
GREEDY = {"model": MODEL, "temperature": 0}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Engine:
    """One real engine. A union engine is a stock one."""

    def __init__(self, folder, role, port, *flags):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "vLLM listens widely: use `make test-vllm`"
        self.folder, self.role, self.name, self.url = folder, role, f"127.0.0.1:{port}", f"http://127.0.0.1:{port}"
        PORTS[self.name] = port
        self.command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.openai.api_server",
            "--model",
            MODEL,
            "--port",
            str(port),
        ]
        self.command += [*ON_A_CPU.split(), "--block-size", "32", "--enable-prompt-tokens-details", *flags]
        if role == "union":
            self.command += ["--shutdown-timeout", "50"]
        else:
            kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
            self.command += ["--kv-transfer-config", json.dumps(CONNECTOR | {"kv_role": kv_role})]
        cores = sorted(os.sched_getaffinity(0))
        self.variables = {"VLLM_CPU_OMP_THREADS_BIND": str(cores[port // 100 % len(cores)]), "VLLM_NO_USAGE_STATS": "1"}
        self.variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        self.start()

    def start(self):
        with open(self.folder / f"{self.name}.txt", "a") as output:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=os.environ | self.variables,
                stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip

    def kill(self):
        signal_all(self.process, signal.SIGKILL)
        self.process.wait()

    def terminate(self):
        self.process.terminate()
        self.process.wait(60)
        self.kill()


@pytest.fixture(scope="module", params=[["union", "union"], ["prefill", "decode", "decode"]], ids="+".join)
def engines(request, tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("engines"), []
    try:
        started += (Engine(folder, role, 8100 + 100 * index) for index, role in enumerate(request.param))
        yield started
    finally:
        for engine in started:
            engine.kill()


def gateway_before(engines, folder, *flags, **options):
    roles = {role: [each for each in engines if each.role == role] for role in ("union", "prefill", "decode")}
    return Gateway(folder, *flags, **options, **roles)


@pytest.fixture
def gateway(engines, tmp_path):
    with gateway_before(engines, tmp_path) as started:
        yield started.wait_for(len(engines), 400)


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def plain(answer):
    """Return an answer without what differs between any two calls."""
    if isinstance(answer, dict):
        varies = ("id", "created", "created_at", "prompt_tokens_details", "input_tokens_details")
        return {key: plain(value) for key, value in answer.items() if key not in varies}
    return [plain(each) for each in answer] if isinstance(answer, list) else answer


def joined(chunks, on_chunk=lambda count: None):
    """Return a stream's text, finish reasons, usage, and number of different ids."""
    text, reasons, usage, ids = "", [], None, set()
    for number, chunk in enumerate(chunks):
        on_chunk(number)
        for choice in chunk.choices:
            text += choice.text if hasattr(choice, "text") else choice.delta.content or ""
            reasons += [choice.finish_reason] * bool(choice.finish_reason)
        usage = chunk.usage and plain(chunk.usage.model_dump(exclude_none=True))
        ids.add((chunk.id, chunk.object, chunk.created))
    return text, reasons, usage, len(ids)


def with_deltas_joined(events):
    """Return each event's type, or the text of each run of deltas. vLLM merges deltas when its server falls behind."""
    result = []
    for kind, run in groupby(events, lambda event: event.type):
        same = list(run)
        result += ["".join(event.delta for event in same)] if kind.endswith(".delta") else [kind] * len(same)
    return result


CALLS = {
    "completion": lambda c: c.completions.create(**GREEDY, prompt=LONG_PROMPT).model_dump(),
    "prompts": lambda c: c.completions.create(**GREEDY, prompt=["One, two,", "A river"], max_tokens=5).model_dump(),
    "token ids": lambda c: c.completions.create(**GREEDY, prompt=list(range(500, 900)), max_tokens=5).model_dump(),
    "echo": lambda c: joined(c.completions.create(**GREEDY, **USAGE, prompt="One, two,", echo=True, max_tokens=5)),
    "chat": lambda c: c.chat.completions.create(**GREEDY, messages=CHAT, max_tokens=12).model_dump(),
    "streamed chat": lambda c: joined(c.chat.completions.create(**GREEDY, **USAGE, messages=CHAT, max_tokens=12)),
    "response": lambda c: c.responses.create(**GREEDY, input="Name a river.", max_output_tokens=8).output_text,
    "streamed response": lambda c: with_deltas_joined(
        c.responses.create(**GREEDY, input="Name a river.", max_output_tokens=3, stream=True)
    ),
    "message": lambda c: c.post("/messages", body=GREEDY | {"messages": CHAT, "max_tokens": 8}, cast_to=object)[
        "content"
    ],
    "tokenize": lambda c: c.post(str(c.base_url.join("/tokenize")), body={"prompt": "A river"}, cast_to=object),
    "models": lambda c: [model.id for model in c.models.list()],
}


def test_the_sdk_gets_what_one_engine_gives(engines, gateway):
    for name, call in CALLS.items():
        assert plain(call(sdk(gateway))) == plain(call(sdk(engines[-1]))), name
    with pytest.raises(openai.BadRequestError, match="1024"):
        sdk(gateway).completions.create(**GREEDY, prompt=LONG_PROMPT * 3, stream=True)
    asked = GREEDY | {"prompt": f"Unseen: {LONG_PROMPT}", "max_tokens": 1}
    first, again = (sdk(gateway).completions.create(**asked).usage for _ in range(2))
    assert (first.prompt_tokens_details.cached_tokens, again.prompt_tokens_details.cached_tokens // 32) == (
        0, (first.prompt_tokens - 1) // 32,
    )  # fmt: skip
    if engines[0].role == "prefill":
        assert metric(engines[0].name, "kvratchet_transfers_total") >= 3


def test_follow_up_turns_hit_the_cache_at_least_as_often_as_behind_vllm_router(engines, gateway):
    def hits(url, seed):
        client, total = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), computed()
        chats = [[{"role": "system", "content": f"{seed}{chat}: {LONG_PROMPT[:900]}"}] for chat in range(5)]
        for turn in range(3):
            for chat in chats[turn:] + chats[:turn]:
                chat.append({"role": "user", "content": f"How many chairs are in room {turn}? Answer at length."})
                answer = client.chat.completions.create(**GREEDY, messages=chat, max_tokens=12)
                chat.append({"role": "assistant", "content": answer.choices[0].message.content})
                total += answer.usage.prompt_tokens
        time.sleep(1)
        return total - computed()

    def computed():
        """Return the prompt tokens that the engines have computed, and neither had nor loaded."""
        kinds = {"prefix_cache_queries_total": 1, "prefix_cache_hits_total": -1, "external_prefix_cache_hits_total": -1}
        return sum(sign * metric(engine.name, kind) for engine in engines for kind, sign in kinds.items())

    flags = [part for engine in engines for part in (f"--{engine.role}", engine.url)]
    flags = ["--worker-urls", *flags[1::2]] if engines[0].role == "union" else ["--vllm-pd-disaggregation", *flags]
    command = ["vllm-router", "--host", "127.0.0.1", "--port", "8001", "--policy", "cache_aware", *flags]
    with subprocess.Popen(command, env=with_our_programs(), stdout=subprocess.DEVNULL) as router:
        try:
            eventually(lambda: is_answering("http://127.0.0.1:8001/v1/models"), 60)
            ours, theirs = hits(gateway.url, 1), hits("http://127.0.0.1:8001", 2)
        finally:
            router.kill()
    print(f"prompt tokens that were not computed: {ours:g} behind the gateway, {theirs:g} behind vllm-router")
    assert ours >= theirs and ours > 10 * 256


def is_answering(url):
    with suppress(httpx.TransportError):
        return httpx.get(url).is_success


@pytest.mark.parametrize("kind", ["completion", "chat"])
def test_greedy_text_is_the_same_when_the_answering_engine_is_killed_in_the_middle(engines, gateway, kind):
    def stream(server):
        client, options = sdk(server), GREEDY | USAGE | {"extra_headers": {"X-Request-Id": kind}}
        if kind == "chat":  # It sets no limit, and its prompt leaves room for about a hundred tokens.
            chat = [
                {"role": "user", "content": f"{LONG_PROMPT} {LONG_PROMPT[:700]} List all rooms, with their chairs."}
            ]
            return client.chat.completions.create(**options, messages=chat, stop=["no such text"])
        return client.completions.create(**options, prompt=LONG_PROMPT, max_tokens=80)

    def kill(chunks):
        if chunks == 15:
            busy = eventually(lambda: [w["name"] for w in gateway.workers().values() if w["requests"]])
            killed.append(next(engine for engine in engines[::-1] if engine.name in busy))
            killed[0].kill()

    expected, killed = joined(stream(engines[-1])), []
    assert expected[2]["completion_tokens"] > 40
    try:
        assert joined(stream(gateway), kill) == expected and gateway.line_of(kind)["resumptions"] == 1
    finally:
        killed[0].start()


def test_an_engine_with_a_shutdown_timeout_finishes_a_stream_that_cannot_be_resumed(engines, gateway):
    def stream(server):
        return sdk(server).completions.create(**GREEDY, **USAGE, prompt="1, 2, 3,", max_tokens=120, logprobs=1)

    def terminate(chunks):
        if chunks == 5:
            busy = eventually(lambda: [w["name"] for w in gateway.workers().values() if w["requests"]])
            stopped.append(next(engine for engine in engines if engine.name in busy))
            stopped[0].process.terminate()

    if engines[0].role != "union":
        pytest.skip("only the union engines have a shutdown timeout")
    expected, stopped = joined(stream(engines[-1])), []
    try:
        assert joined(stream(gateway), terminate) == expected
    finally:
        stopped[0].terminate(), stopped[0].start()


def test_a_rolling_restart_of_every_engine_and_gateway_fails_no_request(engines, tmp_path):
    def ask(server, index):
        asked = GREEDY | {"prompt": prompts[index % 3], "max_tokens": 40}
        if index % 2:
            return joined(sdk(server).completions.create(**asked, **USAGE))[0]
        return sdk(server).completions.create(**asked).choices[0].text

    def keep_asking():
        """Ask the gateways that are ready, in turn, as a load balancer does."""
        while not stop.is_set():
            index, ready = next(turns), [each for each in list(gateways) if is_answering(f"{each.url}/ready")]
            assert ask(ready[index % len(ready)], index) == expected[index % 3]

    def start_gateway():
        gateways.append(stack.enter_context(gateway_before(engines, tmp_path, "--coordinator", address)))
        gateways[-1].wait_for(len(engines), 400)
        return gateways[-1]

    address, gateways, stop, turns = "tcp://127.0.0.1:7100", [], threading.Event(), count()
    prompts = ["The capital of France is", LONG_PROMPT[:1000], LONG_PROMPT[500:1500]]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        coordinator = stack.enter_context(subprocess.Popen(["kvratchet", "coordinator"], env=with_our_programs()))
        stack.callback(coordinator.kill)
        all_gateways = [start_gateway(), start_gateway()]
        expected = [ask(engines[-1], index) for index in range(3)]
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for engine in engines:
                time.sleep(3)
                engine.terminate()
                engine.start()
                eventually(lambda engine=engine: is_answering(f"{engine.url}/health") or time.sleep(1), 400)
                gateways[-1].wait_for(len(engines), 60)
            for gateway in list(gateways):
                gateway.process.terminate()
                assert gateway.process.wait(120) == 0
                gateways.remove(gateway)
                all_gateways.append(start_gateway())
        finally:
            stop.set()
        for client in clients:
            client.result()
    lines = [line for gateway in all_gateways for line in gateway.lines if line["route"] == "/v1/completions"]
    retried = sum(line["attempts"] > 1 for line in lines)
    print(f"{len(lines)} requests, {retried} tried again, {sum(line['resumptions'] for line in lines)} resumed")
    assert {line["status"] for line in lines} == {200} and retried
