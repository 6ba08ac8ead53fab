"""Real SGLang servers on the CPU, started as the manual says."""

import json
import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import probe
import pytest
from helpers import ROOT, eventually
from manual import samples, with_our_programs

from kvratchet.events import read_log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = {
    "gateway": 8000,
    "router": 8001,
    "prefill": 8100,
    "decode": 8200,
    "decode-2": 8210,
    "union": 8300,
    "union-2": 8310,
}
START_SAMPLE, ROUTER_SAMPLE, GATEWAY_SAMPLE, *REQUEST_SAMPLES = samples(ROOT / "docs/guides/sglang.md", "sh")
CPU_VARIABLES, CPU_FLAGS = (" ".join(text.split()) for text in samples(ROOT / "docs/reference/sglang.md", "text")[:2])
LONG_PROMPT = " ".join(f"Room {number} holds {number * 7 % 13} chairs." for number in range(40))
CHUNKED, WITH_PREFIXES = "--chunked-prefill-size 128", "--disaggregation-decode-enable-radix-cache"

_threads = ThreadPoolExecutor(16)


class Servers:
    """The processes of one test, by name. Each writes its output to NAME.txt."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.processes, self._commands = stack, folder, {}, {}
        installed = folder / "plugins/probe-1.dist-info"
        installed.mkdir(parents=True)
        (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 1\n")
        (installed / "entry_points.txt").write_text(probe.ENTRY_POINTS)

    def run(self, name, script, **variables):
        self._commands[name] = script, variables
        variables["PYTHONPATH"] = f"{self.folder / 'plugins'}:{Path(__file__).parent}"
        with open(self.folder / f"{name}.txt", "w") as output:
            self.processes[name] = process = subprocess.Popen(
                ["bash", "-c", script.strip().removesuffix("&")], cwd=self.folder, env=with_our_programs() | variables,
                stdout=output, stderr=output, start_new_session=True,
            )  # fmt: skip
        self.stack.callback(lambda: (_signal_all(process, signal.SIGKILL), process.wait()))

    def serve(self, name, flags="", *, ranks=1, settings=None, overlap=False):
        """Run the manual's line for the role that `name` begins with. A union server has no disaggregation."""
        definition, _, lines = START_SAMPLE.rpartition("\n}\n")
        role = name.partition("-")[0]
        if role == "union":
            line = f"sglang serve --model-path {MODEL}"
        else:
            [line] = [line.removesuffix("&") for line in lines.splitlines() if line.startswith(f"serve {role} ")]
        line += f" --port {PORTS[name]}" * (name not in ("prefill", "decode"))
        # With several ranks, SGLang pins each to a NUMA node unless it is given cores.
        cores = sorted(os.sched_getaffinity(0))
        variables = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(str(cores[r % len(cores)]) for r in range(ranks))}
        variables = (variables if ranks > 1 else {}) | ({"KVRATCHET_SGLANG": json.dumps(settings)} if settings else {})
        flags = f"{CPU_FLAGS.replace('--disable-overlap-schedule', '') if overlap else CPU_FLAGS} {flags}"
        self.run(name, f"export {CPU_VARIABLES}\n{definition}\n}}\n{line} {flags}", PROBE_FLAGS=flags, **variables)

    def restart(self, name):
        script, variables = self._commands[name]
        self.run(name, script, **variables)

    def wait(self):
        """Wait until every server that is running is ready."""

        def is_ready():
            time.sleep(0.5)
            for name, process in self.processes.items():
                assert process.poll() is None, self.output(name)[-6000:]
            names = [name for name in self.processes if name in PORTS]
            with suppress(httpx.TransportError):
                return all(get(name, "/readiness" if name == "router" else "/ready").is_success for name in names)

        eventually(is_ready, timeout=400)

    def signal(self, name, number):
        _signal_all(self.processes[name], number)

    def kill(self, name):
        self.signal(name, signal.SIGKILL)
        self.processes.pop(name).wait()

    def output(self, name):
        return (self.folder / f"{name}.txt").read_text()

    def records(self, role, machine, id):
        """Return the records of a request's room in the log of a server's first rank."""
        time.sleep(0.2)  # The log is written a little behind.
        log = self.folder / f"{role}-127.0.0.1-{PORTS[role]}.db"
        records = [record for record in read_log(log) if record.machine == machine]
        rooms = {record.key for record in records if id in record.event.get("aliases", ())}
        return [record for record in records if record.key in rooms]

    def received(self, id):
        """Return how many leading pages decode already had of a request, and how many it has received."""
        [wants] = [
            r.event["destination"]["wants"]
            for r in self.records("decode", "receiver", id)
            if r.event.get("destination")
        ]
        return tuple(wants[0][:2])


def _signal_all(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def get(name, path):
    return httpx.get(f"http://127.0.0.1:{PORTS[name]}{path}", timeout=60, trust_env=False, verify=False)


def post(name, path, body, **options):
    url = f"http://127.0.0.1:{PORTS[name]}{path}"
    return httpx.post(url, json=body, timeout=200, trust_env=False, verify=False, **options)


def greedy(prompt, tokens=8, **more):
    return {"text": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}, **more}


def new_room():
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": random.getrandbits(62) + 1}


def start(name, body, path="/generate"):
    """Send a request, and return the future of its answer."""
    return _threads.submit(post, name, path, body)


def start_on_both(body, path="/generate"):
    """Send a request to both servers, as a router does."""
    body = new_room() | body
    return [start(name, body, path) for name in ("prefill", "decode")]


def disaggregated(body, path="/generate"):
    prefill, decode = (future.result() for future in start_on_both(body, path))
    assert prefill.is_success and decode.is_success, (prefill.text, decode.text)
    return decode.json()


def assert_tokens_equal_one_servers(prompt, tokens=8, **more):
    """Check the tokens, and also their logprobs, which show an error in the KV that is too small to change a token."""
    body = greedy(prompt, tokens, return_logprob=True, top_logprobs_num=2)
    alone, answer = post("union", "/generate", body).json(), disaggregated(body | more)
    assert answer["output_ids"] == alone["output_ids"] and len(alone["output_ids"]) == tokens
    ours, theirs = ([top[0] for step in a["meta_info"]["output_top_logprobs"] for top in step] for a in (answer, alone))
    assert ours == pytest.approx(theirs, abs=2e-3), (ours, theirs)
    return answer


def pages(name):
    """Return what the probe says of the pages of a server's first rank."""
    return get(name, "/server_info").json()["internal_states"][0]["probe"]


def has_every_page_back(name):
    states = get(name, "/server_info").json()["internal_states"]
    return not any(state["probe"]["taken_tokens"] or state["probe"]["taken_rows"] for state in states)


def cause_of(answer):
    """Return the message of an answer that is an error, or was aborted."""
    return re.search(r'"message": ?"(.*?)"[,}]', answer.text)[1]
