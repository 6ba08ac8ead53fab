"""The gateway's guide, followed with real engines."""

import json

from engines import LONG_PROMPT, ON_A_CPU
from helpers import ROOT
from manual import run_shell, samples

ENGINE_SAMPLE, GATEWAY_SAMPLE, REQUEST_SAMPLE, REPLAY_SAMPLE = samples(ROOT / "docs/guides/gateway.md", "sh")


def test_the_pages_steps_with_engines_that_publish_kv_events(tmp_path):
    events = '--kv-events-config \'{"enable_kv_cache_events": true, "endpoint": "tcp://*:\'$((port + 1))\'"}\''
    more = f"--port $port {ON_A_CPU} --block-size 32 --enable-prompt-tokens-details {events}"
    script = "export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind\n"
    script += ENGINE_SAMPLE.replace("--port $port", more) + GATEWAY_SAMPLE
    script += (
        """until [ "$(curl -s localhost:8000/workers | grep -o '"serving":true' | wc -l)" = 2 ]; do sleep 1; done\n"""
    )
    # Each engine gets a prompt behind the gateway's back, so only its events can say where the prompt is.
    for index, port in enumerate((8300, 8400, 8400, 8300)):
        body = json.dumps({"prompt": f"{index} {LONG_PROMPT}", "max_tokens": 1})
        ask = f"/v1/completions -H 'Content-Type: application/json' -d '{body}'"
        script += f"curl -s localhost:{port}{ask} >/dev/null; sleep 1; curl -s localhost:8000{ask}\n"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    output = run_shell(script + REQUEST_SAMPLE + REPLAY_SAMPLE, tmp_path)
    assert "data: [DONE]" in output and "ended as done" in output and "5 requests, 5 completed" in output
    assert output.count('"cached_tokens":') == 4 and '"cached_tokens":0' not in output
