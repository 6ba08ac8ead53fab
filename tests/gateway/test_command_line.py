"""What `kvratchet gateway` and `kvratchet coordinator` tell an operator."""

import inspect
import re

import msgspec
import pytest
from helpers import ROOT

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
