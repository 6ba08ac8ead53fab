import re
import subprocess
import sys

import pytest
from helpers import ROOT

from kvratchet.sim.planning import read_scenario
from kvratchet.sim.planning.scenario import Scenario

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.stem) for page in PAGES for code in samples(page, "python")]
)
def test_a_sample_runs(code, tmp_path):
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_scenario_shown_as_the_default_is_the_default(tmp_path):
    (tmp_path / "shown.toml").write_text(samples(ROOT / "docs/scenarios.md", "toml")[0])
    assert read_scenario(tmp_path / "shown.toml").with_groups(Scenario().groups()) == Scenario().with_groups(
        Scenario().groups()
    )
    assert read_scenario(tmp_path / "shown.toml").groups() == Scenario().groups()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
