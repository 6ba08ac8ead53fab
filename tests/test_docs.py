"""The manual's samples run, its links lead somewhere, and its generated parts are up to date."""

import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT
from manual import IN_A_NAMESPACE, PAGES, blocks, file_name, follow, name_of, samples

from kvratchet.sim.planning import read_scenario
from kvratchet.sim.planning.scenario import Scenario

# The shell samples of these pages need more than `make test` has, so other tests run them.
FOLLOWED_ELSEWHERE = {
    "README.md": "tests/install/test_installation.py",
    "docs/guides/deployment.md": "tests/cluster/test_manual.py",
    "docs/guides/gateway.md": "tests/vllm/cpu/test_gateway_guide.py",
    "docs/guides/sglang.md": "tests/sglang/servers/test_gateway.py",
    "docs/guides/vllm.md": "tests/vllm/cpu/engines.py",
}


def each_sample(language):
    return [
        pytest.param(code, id=name_of(page))
        for page in PAGES
        for code in samples(page, language)
        if not file_name(code)
    ]


@pytest.mark.parametrize("code", each_sample("python"))
def test_a_python_sample_runs(code, tmp_path):
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("code", each_sample("toml"))
def test_a_toml_sample_is_a_scenario_or_from_the_example_plugin(code, tmp_path):
    if "project" in tomllib.loads(code):
        assert code in (ROOT / "examples/unix_transport/pyproject.toml").read_text()
    else:
        (tmp_path / "config.json").symlink_to(ROOT / "examples/models/llama-3.1-8b.json")
        (tmp_path / "sample.toml").write_text(code)
        assert read_scenario(tmp_path / "sample.toml").groups()


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page, "sh") and name_of(page) not in FOLLOWED_ELSEWHERE], ids=name_of
)
def test_a_page_can_be_followed_in_a_shell(page, tmp_path):
    if subprocess.run([*IN_A_NAMESPACE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("samples use fixed ports, and this machine cannot make a network namespace for them")
    follow(page, tmp_path)


def test_no_sample_is_of_a_kind_that_nothing_runs():
    languages = {language for page in PAGES for language, _ in blocks(page)}
    assert languages == {"python", "toml", "json", "sh", "text", "mermaid"}
    # The connectors' tests use these samples.
    pages = [name_of(page) for page in PAGES for _ in samples(page, "json")]
    assert pages == ["docs/guides/sglang.md", *["docs/reference/vllm.md"] * 2]
    for page, test in FOLLOWED_ELSEWHERE.items():
        assert page in (ROOT / test).read_text()


def test_the_scenario_shown_as_the_default_is_the_default(tmp_path):
    (tmp_path / "shown.toml").write_text(samples(ROOT / "docs/reference/scenarios.md", "toml")[0])
    assert read_scenario(tmp_path / "shown.toml").with_groups(Scenario().groups()) == Scenario().with_groups(
        Scenario().groups()
    )
    assert read_scenario(tmp_path / "shown.toml").groups() == Scenario().groups()


def test_the_diagrams_are_those_of_todays_tables():
    drawn = subprocess.check_output([sys.executable, ROOT / "docs/diagrams.py"], text=True)
    page = "docs/reference/diagrams.md"
    assert drawn == (ROOT / page).read_text(), f"run python docs/diagrams.py > {page}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / path).resolve() for path in re.findall(r"(?m)^- \[.*?\]\((.*?)\)", index.read_text())}
    assert listed == set(PAGES) - {index}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
