"""Two real engines on the CPU, behind the coordinator and the example front end, started as the manual says."""

import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest
from helpers import ROOT, eventually, kvratchet
from manual import run_shell, samples, with_our_programs

from kvratchet.events import read_log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = {"front": 8000, "prefill": 8100, "decode": 8200}
PAGE = ROOT / "docs/vllm.md"
STARTING, ASKING = samples(PAGE, "sh")
ON_A_CPU = re.search("On a CPU, add `(.*?)`", PAGE.read_text())[1]
LONG = " ".join(f"Room {number} holds {number * 7 % 13} chairs." for number in range(60))
COUNTING = "1, 2, 3, 4, 5, 6,"


class Cluster:
    def __init__(self, stack, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "vLLM listens widely: use `make test-vllm`"
        self.stack, self.folder, self.processes = stack, folder, {}
        (folder / "examples").symlink_to(ROOT / "examples")
        self.start("coordinator", "kvratchet coordinator")
        self.start("front", "python examples/")
        self.start_engine("prefill")
        self.start_engine("decode")
        eventually(self.is_serving, timeout=400)

    def start(self, name, beginning, more="", **variables):
        """Runs the page's line with that beginning."""
        definition, _, lines = STARTING.rpartition("\n}\n")
        [line] = [line.removesuffix("&") for line in lines.splitlines() if line.startswith(beginning)]
        with open(self.folder / f"{name}.txt", "a") as output:
            self.processes[name] = process = subprocess.Popen(
                ["bash", "-c", f"{definition}\n}}\n{line} {more}"], cwd=self.folder,
                env=with_our_programs() | variables, stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip
        self.stack.callback(lambda: (signal_all(process, signal.SIGKILL), process.wait()))

    def start_engine(self, name):
        self.start(
            name, f"serve {name}-0", f"{ON_A_CPU} --block-size 32",
            VLLM_CPU_OMP_THREADS_BIND=str(sorted(os.sched_getaffinity(0))[-(name == "decode")]),
            VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
        )  # fmt: skip

    def is_serving(self):
        time.sleep(1)
        for name, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{name}.txt").read_text()[-6000:]
        with suppress(httpx.TransportError):
            return sum(worker["serving"] for worker in workers()) == 2

    def signal(self, name, number):
        signal_all(self.processes[name], number)

    def moved(self, id):
        """By the decode engine's log: the first block and the count of the one successful load with that id."""
        records = [record for record in read_log(self.folder / "decode-0.db") if record.machine == "receiver"]
        rooms = {record.key for record in records if id in record.event.get("aliases", ())}
        rooms &= {record.key for record in records if record.after == "success"}
        named = [r.event["destination"] for r in records if r.key in rooms and r.event.get("destination")]
        return [tuple(destination["wants"][0][:2]) for destination in named]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("engines"))


def signal_all(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def client(name):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{PORTS[name]}/v1", api_key="none", max_retries=0)


def complete(name, prompt, *, id="", max_tokens=16, stream=False, **more):
    return client(name).completions.create(
        model=MODEL, prompt=prompt, max_tokens=max_tokens, temperature=0, stream=stream,
        extra_body={"return_token_ids": True, "ignore_eos": True, **more}, extra_headers={"X-Request-Id": id},
    )  # fmt: skip


def from_one_engine(prompt):
    """The salt keeps it out of the prefix cache that the other requests use."""
    return complete("prefill", prompt, cache_salt=os.urandom(8).hex()).choices[0].token_ids


def workers():
    answer = httpx.get(f"http://127.0.0.1:{PORTS['front']}/workers", timeout=30)
    return answer.json() if answer.is_success else []


def metric(name, what):
    return float(
        re.search(rf"^vllm:{what}{{.*}} (.*)$", httpx.get(f"http://127.0.0.1:{PORTS[name]}/metrics").text, re.M)[1]
    )


def is_idle(name):
    return not any(
        metric(name, what) for what in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    )


def has_no_load():
    return not any(worker["requests"] for worker in workers())


@pytest.mark.parametrize(
    ("id", "prompt", "cached_blocks"),
    [("short", "The capital of France is", 0), ("long", LONG, 0), ("cached", LONG + " The last room holds", None)],
    ids=["short", "long", "prefix-cached"],
)
def test_greedy_tokens_equal_one_engines_and_the_blocks_moved(cluster, id, prompt, cached_blocks):
    if cached_blocks is None:
        cached_blocks = complete("front", LONG, max_tokens=1).usage.prompt_tokens // 32
    loaded_before = metric("decode", "external_prefix_cache_hits_total")
    answer = complete("front", prompt, id=id)
    assert answer.choices[0].token_ids == from_one_engine(prompt)
    tokens = answer.usage.prompt_tokens
    assert eventually(lambda: cluster.moved(id)) == [(cached_blocks, -(-tokens // 32) - cached_blocks)]
    assert metric("decode", "external_prefix_cache_hits_total") - loaded_before == tokens - 32 * cached_blocks
    story = kvratchet("story", answer.id, "prefill-0.db", "decode-0.db", cwd=cluster.folder).stdout
    assert story.count("-> success") == 2


def test_the_pages_first_request_and_its_story(cluster):
    output = run_shell(ASKING, cluster.folder)
    assert "data: [DONE]" in output and "ended as success" in output


def test_chat_streams_the_same_answer(cluster):
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Name a river."}], "temperature": 0}
    asked |= {"max_completion_tokens": 12}
    chunks = list(client("front").chat.completions.create(**asked, stream=True))
    alone = client("prefill").chat.completions.create(**asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == alone.choices[0].message.content
    assert len(chunks) > 2 and eventually(lambda: cluster.moved(chunks[0].id))
    assert [model.id for model in client("front").models.list()] == [MODEL]


def test_several_samples_and_clients_at_once(cluster):
    prompts = [f"{LONG[: 40 * size]} That makes" for size in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda prompt: complete("front", prompt).choices[0].token_ids, prompts))
    assert answers == list(map(from_one_engine, prompts))
    assert len(client("front").completions.create(model=MODEL, prompt=LONG[::-1][:200], n=3).choices) == 3


def test_an_engines_refusal_reaches_the_client(cluster):
    with pytest.raises(openai.BadRequestError, match="1024"):
        complete("front", LONG * 3)
    eventually(lambda: has_no_load() and is_idle("prefill") and is_idle("decode"))


def test_a_client_that_disconnects_frees_all_blocks(cluster):
    with complete("front", COUNTING, max_tokens=900, stream=True) as chunks:
        next(chunks)
        assert metric("decode", "kv_cache_usage_perc") > 0
    eventually(lambda: has_no_load() and is_idle("decode"), timeout=10)  # its answer would take far longer

    cluster.signal("prefill", signal.SIGSTOP)
    with pytest.raises(openai.APITimeoutError):
        client("front").completions.create(model=MODEL, prompt=COUNTING, timeout=1)
    eventually(lambda: has_no_load() and is_idle("decode"), timeout=2)
    cluster.signal("prefill", signal.SIGCONT)
    assert complete("front", COUNTING).choices[0].token_ids == from_one_engine(COUNTING)
    eventually(lambda: is_idle("prefill") and is_idle("decode"))


def test_the_decode_engine_outlives_a_killed_prefill_engine_and_the_front_end_retries(cluster):
    prompt = f"In the annex: {LONG}"
    wanted = from_one_engine(prompt)
    params = complete("prefill", prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}).kv_transfer_params
    cluster.signal("prefill", signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        loading = pool.submit(complete, "decode", prompt, kv_transfer_params=params)
        routed = pool.submit(complete, "front", prompt, id="retried")
        eventually(lambda: metric("decode", "kv_cache_usage_perc") > 0 and not has_no_load())
        cluster.signal("prefill", signal.SIGKILL)
        with pytest.raises(openai.InternalServerError):
            loading.result()
        eventually(lambda: is_idle("decode"))
        assert complete("decode", prompt, cache_salt="alone").choices[0].token_ids == wanted
        cluster.start_engine("prefill")
        assert routed.result().choices[0].token_ids == wanted
    eventually(lambda: cluster.moved("retried") and has_no_load() and is_idle("prefill") and is_idle("decode"))
