"""What the plugin does before a model is loaded."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT
from manual import samples

OURS = "--disaggregation-transfer-backend kvratchet --disaggregation-mode"


def run_python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


def test_a_server_with_another_backend_loads_only_the_entry_point(model_folder):
    script = f"""
import sys, sglang.launch_server
from sglang.srt import plugins, runtime_context, server_args
before = set(sys.modules)
plugins.load_plugins()
print(sorted(name for name in set(sys.modules) - before if "disaggregation" in name or "managers" in name))
flags = "--model-path {model_folder} --device cpu --disaggregation-mode prefill --disaggregation-transfer-backend nixl"
args = server_args.prepare_server_args(flags.split())
args.resolve_once()
runtime_context.publish(args, role="tokenizer")
print(sorted(name for name in sys.modules if name.startswith("kvratchet.")), sorted(plugins.HookRegistry._patched))
"""
    result = run_python(script, KVRATCHET_SGLANG="not even JSON")
    modules = ["kvratchet.connectors", "kvratchet.connectors.sglang", "kvratchet.connectors.sglang.plugin"]
    assert result.stdout.splitlines() == ["[]", f"{modules} ['sglang.srt.runtime_context.publish']"], result.stderr


@pytest.mark.parametrize(("backend", "status"), [("kvratchet", 1), ("nixl", 0)])
def test_another_version_of_sglang_is_named(backend, status):
    script = (
        "import sglang.version as v; v.__version__ = '1.0.2'; from sglang.srt import plugins; plugins.load_plugins()"
    )
    result = run_python(script, f"--disaggregation-transfer-backend={backend}")
    assert result.returncode == status and "needs SGLang 1.0.1, and this is 1.0.2" in result.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("decode --enable-memory-saver", "--enable-memory-saver"),
        ("prefill --enable-pd-role-switch", "--enable-pd-role-switch"),
        ("prefill --tp-size 2 --attn-cp-size 2", "--attn-cp-size 2"),
        ("prefill --dp-size 2 --load-balance-method round_robin", "--load-balance-method round_robin on a prefill"),
        ("decode --disaggregation-ib-device mlx5_0", "--disaggregation-ib-device"),
        ("decode --disaggregation-decode-host-receive-threshold 0.5", "host-receive-threshold 0.5"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(publish, flags, named):
    with pytest.raises(ValueError, match=f"kvratchet's transfer backend does not support .*{named}"):
        publish(f"{OURS} {flags}")


def test_the_rust_server_is_refused_by_name(publish, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(ValueError, match="does not support SGLANG_RUST_SERVER"):
        publish(f"{OURS} prefill")


@pytest.mark.parametrize(
    ("settings", "complaint"), [("{", "KVRATCHET_SGLANG is not a JSON object"), ('{"transprot": "tcp"}', "transprot")]
)
def test_bad_settings_are_named(publish, monkeypatch, settings, complaint):
    monkeypatch.setenv("KVRATCHET_SGLANG", settings)
    with pytest.raises(ValueError, match=complaint):
        publish(f"{OURS} decode")


def test_the_manuals_settings_are_valid(publish, monkeypatch):
    from kvratchet.connectors.sglang.limits import settings

    [sample] = samples(ROOT / "docs/guides/sglang.md", "json")
    monkeypatch.setenv("KVRATCHET_SGLANG", sample)
    publish(f"{OURS} decode --port 8200")
    assert (settings().coordinator, settings().port) == (json.loads(sample)["coordinator"], 8200)


@pytest.mark.parametrize(
    ("host", "own_ip", "listen", "advertise"),
    [
        ("127.0.0.1", "", "127.0.0.1", "127.0.0.1"),
        ("10.0.0.1", "", "10.0.0.1", "10.0.0.1"),
        ("0.0.0.0", "10.0.0.1", "0.0.0.0", "10.0.0.1"),
        ("::", "fd00::1", "[::]", "[fd00::1]"),
    ],
)
def test_a_server_that_other_hosts_reach_needs_the_secret(publish, monkeypatch, host, own_ip, listen, advertise):
    from kvratchet.connectors.sglang.addresses import at_bootstrap_port
    from kvratchet.connectors.sglang.limits import settings

    monkeypatch.setenv("SGLANG_HOST_IP", own_ip)
    if host != "127.0.0.1":
        with pytest.raises(ValueError, match="export the same KVRATCHET_SECRET"):
            publish(f"{OURS} prefill --host {host}")
        monkeypatch.setenv("KVRATCHET_SECRET", "a long secret")
    publish(f"{OURS} prefill --host {host} --disaggregation-bootstrap-port 9000")
    first = at_bootstrap_port(settings())
    assert (first.listen, first.advertise) == (f"tcp://{listen}:9000", f"tcp://{advertise}:9000")
