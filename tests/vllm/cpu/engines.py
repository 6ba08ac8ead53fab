"""Two real engines on the CPU, behind the coordinator and the gateway, started as the manual says."""

import os
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import openai
from helpers import ROOT, eventually
from manual import samples, with_our_programs

from kvratchet.events import read_log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = {"front": 8000, "prefill": 8100, "decode": 8200, "router": 8001}
PAGE = ROOT / "docs/guides/vllm.md"
START_SAMPLE, REQUEST_SAMPLE, ROUTER_SAMPLE = samples(PAGE, "sh")
ON_A_CPU = re.search(r"On a CPU, add .*\s+```text\n(.*)", PAGE.read_text())[1]
LONG_PROMPT = " ".join(f"Room {number} holds {number * 7 % 13} chairs." for number in range(60))


class Cluster:
    """The processes of the manual's example: a coordinator, a gateway and two engines."""

    def __init__(self, stack, folder, flags="", ranks=(1, 1), split="tensor", own_flags=()):
        """`ranks` are those of the `split` kind of parallelism. `own_flags` has more flags for an engine, by name."""
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "vLLM listens widely: use `make test-vllm`"
        self.stack, self.folder, self.processes = stack, folder, {}
        self.flags, self.ranks = flags, dict(zip(("prefill", "decode"), ranks, strict=True))
        self.split, self.own_flags = split, dict(own_flags)
        self.start("coordinator", "kvratchet coordinator", "--local-prefill-tokens 0")  # Short prompts move too.
        self.start("front", "kvratchet gateway")
        self.start_engine("prefill")
        self.start_engine("decode")
        eventually(self.is_serving, timeout=400)

    def start(self, name, beginning, more="", **variables):
        """Run the line of the manual's sample that starts with `beginning`."""
        definition, _, lines = START_SAMPLE.rpartition("\n}\n")
        [line] = [line.removesuffix("&") for line in lines.splitlines() if line.startswith(beginning)]
        self.run(name, f"{definition}\n}}\n{line} {more}", **variables)

    def run(self, name, script, **variables):
        with open(self.folder / f"{name}.txt", "a") as output:
            self.processes[name] = process = subprocess.Popen(
                ["bash", "-c", script], cwd=self.folder,
                env=with_our_programs() | variables, stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip
        self.stack.callback(lambda: (signal_all(process, signal.SIGKILL), process.wait()))

    def start_engine(self, name):
        cores, ranks = sorted(os.sched_getaffinity(0), reverse=name == "decode"), self.ranks[name]
        flags = f"--{self.split}-parallel-size {ranks} {self.flags} {self.own_flags.get(name, '')}"
        self.start(
            name, f"serve {name}-0", f"{ON_A_CPU} --block-size 32 {flags}",
            VLLM_CPU_OMP_THREADS_BIND="|".join(map(str, cores[:ranks])),
            VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
        )  # fmt: skip

    def is_serving(self):
        time.sleep(1)
        for name, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{name}.txt").read_text()[-6000:]
        with suppress(httpx.TransportError):
            count = sum(self.ranks.values()) if self.split == "data" else 2
            is_ready = httpx.get(f"http://127.0.0.1:{PORTS['front']}/ready").is_success
            return is_ready and sum(worker["serving"] for worker in workers()) == count

    def signal(self, name, number):
        signal_all(self.processes[name], number)

    def moved(self, id):
        """Return the first block and the block count of each successful load with that id, from the decode log."""
        records = [record for record in read_log(self.folder / "decode-0.db") if record.machine == "receiver"]
        rooms = {record.key for record in records if id in record.event.get("aliases", ())}
        rooms &= {record.key for record in records if record.after == "success"}
        named = [r.event["destination"] for r in records if r.key in rooms and r.event.get("destination")]
        return [tuple(destination["wants"][0][:2]) for destination in named]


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
    """Return the tokens that the prefill engine generates alone. A salt keeps them out of its prefix cache."""
    return complete("prefill", prompt, cache_salt=os.urandom(8).hex()).choices[0].token_ids


def is_up(name):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{PORTS[name]}/v1/models").is_success


def workers():
    answer = httpx.get(f"http://127.0.0.1:{PORTS['front']}/workers", timeout=30)
    return answer.json() if answer.is_success else []


def metric(name, what):
    """Return the sum of a metric's series."""
    text = httpx.get(f"http://127.0.0.1:{PORTS[name]}/metrics").text
    values = re.findall(rf"^vllm:{what}{{.*}} (.*)$", text, re.M)
    assert values, f"{name} has no metric {what}"
    return sum(map(float, values))


def is_idle(name):
    return not any(
        metric(name, what) for what in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    )


def has_no_load():
    return not any(worker["requests"] for worker in workers())


def assert_answers_equal_one_engines(prompts, *, left_to_decode=0, tokens=16):
    """Check the tokens that come through the front end, and that the decode engine loaded or had the prompts."""
    answers = [complete("front", prompt, max_tokens=tokens) for prompt in prompts]
    assert [answer.choices[0].token_ids for answer in answers] == [from_one_engine(p)[:tokens] for p in prompts]
    not_computed = metric("decode", "external_prefix_cache_hits_total") + metric("decode", "prefix_cache_hits_total")
    assert not_computed == sum(answer.usage.prompt_tokens - left_to_decode for answer in answers)
    eventually(lambda: has_no_load() and is_idle("prefill") and is_idle("decode"))
