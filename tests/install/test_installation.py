"""The last commit, installed as users install it: into empty venvs, far from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT
from manual import samples

GIT_URL = f"git+{ROOT.as_uri()}"
USERS_PROGRAM = """
from kvratchet.runtime import Node
from kvratchet.sim import World

node = World().node("n")
reveal_type(node.sender(1, node.register("kv", [])).poll())
Node("n", lissten="tcp://127.0.0.1:0")
"""


def run(*command, cwd, status=0):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, env=clean_environment())
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def clean_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def interpreter(version, folder):
    """The system's, or else conda-forge's."""
    found = shutil.which(f"python{version}")
    if found and subprocess.run([found, "-V"], capture_output=True, check=False).returncode == 0:
        return found
    assert shutil.which("micromamba"), f"put python{version} or micromamba on the PATH"
    run("micromamba", "create", "-qy", "-p", folder / "conda", "-c", "conda-forge", f"python={version}", cwd=folder)
    return folder / "conda/bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", GIT_URL, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=["3.11", "3.13"])
def python(request, tmp_path_factory):
    return interpreter(request.param, tmp_path_factory.mktemp("python"))


def venv_with(requirement, python, folder):
    run(python, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", requirement, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def installed(python, wheel, tmp_path_factory):
    return venv_with(wheel, python, tmp_path_factory.mktemp("user"))


def test_the_demo_runs_from_a_wheel(installed, tmp_path):
    assert "0 violations" in run(installed / "kvratchet", "demo", cwd=tmp_path)


def test_the_readme_installs_it_and_runs_the_demo(tmp_path):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    [commands] = samples(ROOT / "README.md", "sh")
    assert "0 violations" in run("bash", "-ec", f". venv/bin/activate; cd clone\n{commands}", cwd=tmp_path)


def test_the_demo_runs_from_a_git_url(python, tmp_path):
    assert "0 violations" in run(venv_with(GIT_URL, python, tmp_path) / "kvratchet", "demo", cwd=tmp_path)


def test_a_users_type_checker_sees_our_types(installed, tmp_path):
    (tmp_path / "program.py").write_text(USERS_PROGRAM)
    pyright = sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", installed / "python", "program.py"
    said = [each["message"] for each in json.loads(run(*pyright, cwd=tmp_path, status=1))["generalDiagnostics"]]
    assert len(said) == 2 and said[0].endswith('is "Status"') and said[1] == 'No parameter named "lissten"'


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("etcd", "Node('n', discovery='etcd://127.0.0.1:1')"),
        ("postgres", "Node('n', log='postgresql://127.0.0.1:1/kv')"),
        ("mooncake", "Node('n', transport='mooncake')"),
        ("nixl", "Node('n', transport='nixl')"),
        ("metrics", "with Node('n') as node: Metrics(node)"),
        ("testing", "import kvratchet.sim.testing"),
    ],
)
def test_a_feature_without_its_extra_says_what_to_install(installed, tmp_path, extra, code):
    said = run(installed / "python", "-c", f"from kvratchet.runtime import *\n{code}", cwd=tmp_path, status=1)
    assert f"pip install 'kvratchet[{extra}]'" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("plan", "sim --report run.html"),
        ("plan", "sweep --ttft-ms p99=1 --report run.html"),
        ("plan", "calibrate run.csv --config a.toml --out b.toml"),
        ("metrics", "coordinator --metrics-port 1"),
        ("postgres", "stuck postgresql://127.0.0.1:1/kv"),
        ("etcd", "coordinator --listen tcp://127.0.0.1:0 --discovery etcd://127.0.0.1:1"),
    ],
)
def test_so_does_a_command_in_one_line(installed, tmp_path, extra, command):
    [said] = run(installed / "kvratchet", *command.split(), cwd=tmp_path, status=2).splitlines()
    assert f"pip install 'kvratchet[{extra}]'" in said


def test_that_advice_works_and_the_wheel_has_the_reports_template(wheel, tmp_path):
    programs = venv_with(wheel, sys.executable, tmp_path)
    run(programs / "pip", "install", "kvratchet[plan]", cwd=tmp_path)
    run(programs / "kvratchet", "sim", "--window", ":20", "--report", "run.html", cwd=tmp_path)
    assert "<img" in (tmp_path / "run.html").read_text()
