"""Runs `kvratchet gateway` as a process, and calls it as a client does."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
from helpers import eventually


class Gateway:
    """A gateway's process. `union`, `prefill` and `decode` list its engines, and `lines` collects its access log."""

    def __init__(self, folder, *flags, env=None, key=None, port=0, prefix=(), **engines):
        command = [*prefix, sys.executable, "-m", "kvratchet.cli", "gateway", "--port", str(port), *map(str, flags)]
        command += [part for role, its in engines.items() for engine in its for part in (f"--{role}", engine.url)]
        self.folder, self.lines, self.errors = folder, [], []
        self.process = subprocess.Popen(
            command, cwd=folder, env=os.environ | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self._readers = [
            threading.Thread(target=lambda: self.lines.extend(map(json.loads, self.process.stdout)), daemon=True),
            threading.Thread(target=lambda: self.errors.extend(self.process.stderr), daemon=True),
        ]
        for reader in self._readers:
            reader.start()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = client_of(self.url, headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.client.close()
        self.process.send_signal(2)
        try:
            self.process.wait(10)
        finally:
            self.process.kill()
        for reader in self._readers:
            reader.join()
        assert kind or "Traceback" not in "".join(self.errors), "".join(self.errors)

    def workers(self):
        return {worker["name"]: worker for worker in self.client.get("/workers").json()}

    def wait_for(self, count, timeout=30):
        """Wait until that many workers are serving, and return the gateway."""
        eventually(lambda: sum(worker["serving"] for worker in self.client.get("/workers").json()) == count, timeout)
        eventually(lambda: not count or self.client.get("/ready").is_success, timeout)
        return self

    def line_of(self, id):
        eventually(lambda: any(line["id"] == id for line in self.lines))
        return next(line for line in self.lines if line["id"] == id)


def client_of(url, **options):
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, limits=limits, **options)


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def streamed(client, body, headers=None, on_event=lambda count: None):
    """Stream a completion or a chat, and return what the client has at the end."""
    body = {"stream": True, "stream_options": {"include_usage": True}, **body}
    events, is_done = [], False
    with client.stream("POST", path_of(body), json=body, headers=headers) as response:
        if not response.is_success:
            response.read()
        for line in response.iter_lines() if response.is_success else ():
            if line:
                assert not is_done
                if not (is_done := line == "data: [DONE]"):
                    events.append(json.loads(line.removeprefix("data: ")))
                    on_event(len(events))
    choices = [choice for event in events for choice in event.get("choices", ())]
    return SimpleNamespace(
        response=response,
        id=response.headers.get("X-Request-Id"),
        events=events,
        is_done=is_done,
        text="".join(
            choice["delta"].get("content") or "" if "messages" in body else choice["text"] for choice in choices
        ),
        reasons=[choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        usage=[
            [e["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
            for e in events
            if e.get("usage")
        ],
        error=next((event["error"] for event in events if "error" in event), None),
    )
