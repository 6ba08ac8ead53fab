"""What `kvratchet gateway` and `kvratchet coordinator` tell an operator."""

import inspect
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from gateways import Gateway, streamed
from helpers import ROOT, eventually, free_address, kvratchet

from kvratchet.cli.main import main
from kvratchet.runtime import Coordinator, Timeouts


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "groups"),
    [("gateway", ["engines", "HTTP", "cluster", "tuning"]), ("coordinator", ["cluster", "log and failover", "tuning"])],
)
def test_the_help_groups_the_flags_and_points_to_their_true_defaults(capsys, monkeypatch, command, groups):
    monkeypatch.setenv("COLUMNS", "200")
    text = help_of(command, capsys)
    assert re.findall(r"(?m)^(\w[\w ]*):$", text) == ["options", *groups]
    tuning = text.partition("\ntuning:")[2]
    assert "docs/reference/gateway.md#tuning" in tuning

    section = (ROOT / "docs/reference/gateway.md").read_text().partition("## Tuning")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"(?m)^\| `--([\w-]+)` \| (.*) \|$", section))
    defaults = {name: parameter.default for name, parameter in inspect.signature(Coordinator).parameters.items()}
    defaults |= msgspec.structs.asdict(Timeouts())
    for flag in re.findall(r"(?m)^  --([\w-]+) [A-Z]", tuning):
        assert flag in listed
        if flag not in ("policy", "kv-weight"):
            assert listed[flag] == f"{defaults[flag.replace('-', '_')]:,}".removesuffix(".0")


@pytest.mark.parametrize("command", [["gateway", "--port", 0], ["coordinator"]])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--listen tcp://0.0.0.0:0", "set option advertise to this host's address"),
        ("--listen tcp://0.0.0.0:0 --advertise tcp://192.0.2.1:1", "in KVRATCHET_SECRET, or turn on option insecure"),
    ],
)
def test_an_error_names_the_option_without_pythons_syntax(tmp_path, monkeypatch, command, flags, message):
    monkeypatch.delenv("KVRATCHET_SECRET", raising=False)
    result = kvratchet(*command, *flags.split(), cwd=tmp_path, timeout=60)  # It is refused before it listens there.
    assert result.returncode == 2 and message in result.stderr and "=" not in result.stderr


def test_a_gateway_says_that_its_coordinator_has_another_secret(tmp_path):
    address = free_address()
    command = [sys.executable, "-m", "kvratchet.cli", "coordinator", "--listen", address]
    with subprocess.Popen(command, env=os.environ | {"KVRATCHET_SECRET": "a" * 32}, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with Gateway(tmp_path, "--coordinator", address, env={"KVRATCHET_SECRET": "b" * 32}) as gateway:
                eventually(lambda: "its secret differs from ours" in "".join(gateway.errors))
        finally:
            process.kill()
    assert "secret=" not in "".join(gateway.errors)


def test_one_open_request_is_counted_in_the_singular(engine, tmp_path):
    union, gate = engine(), threading.Event()
    union.fault = lambda _, made: made == 3 and gate
    with Gateway(tmp_path, "--drain-delay", 0, union=[union]) as gateway, ThreadPoolExecutor() as pool:
        stream = pool.submit(streamed, gateway.wait_for(1).client, {"prompt": "Once"})
        eventually(lambda: union.running)
        gateway.process.terminate()
        try:
            eventually(lambda: "shutting down; 1 request is open\n" in gateway.errors)
        finally:
            gate.set()
        assert stream.result().is_done and gateway.process.wait(10) == 0
