"""The rules on what may import what. docs/architecture.md explains them."""

import ast
import graphlib
import re
from importlib import import_module

import pytest
from helpers import ROOT

from kvratchet.events import KvratchetError

LEVELS = {"events": 0, "fsm": 1, "transports": 1, "runtime": 2, "analysis": 3, "sim": 4, "connectors": 4, "gateway": 5}
LEVELS |= {"cli": 6, "pytest_plugin": 6}
OUTSIDE_WORLD = {"time", "datetime", "socket", "select", "threading", "asyncio", "random", "secrets", "os"}
OUTSIDE_WORLD |= {"anyio", "zmq", "torch", "sqlite3", "greenlet"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in LEVELS
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(path):
    """Yield each module that a file imports, also inside a function or only for type checking."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{a.name}" if f"{module}.{a.name}" in MODULES else module for a in node.names)


def imports_of(folder, pattern="**/*.py"):
    found = [(path, module) for path in (ROOT / folder).glob(pattern) for module in imported_by(path)]
    assert found
    return found


def is_in(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def is_framework(module):
    """Return whether a module is at the top of `fsm/`, or tracks peers, which every protocol needs."""
    return MODULES[module].parent in (ROOT / "fsm", ROOT / "fsm/peer")


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_only_go_down(folder):
    for path, module in imports_of(folder):
        top = module.split(".")[0]
        assert top not in ("kvratchet", "pickle"), f"{path} imports {module}"
        assert top == folder or LEVELS.get(top, -1) < LEVELS[folder], f"{path} imports {module}"


@pytest.mark.parametrize(
    ("folder", "pattern", "allowed"),
    [
        ("fsm", "*.py", ()),
        ("fsm/peer", "*.py", ()),
        ("runtime/core", "**/*.py", ("runtime.core",)),
        ("runtime/handles", "**/*.py", ("runtime.core", "runtime.handles")),
    ],
)
def test_the_framework_and_the_core_import_no_protocol(folder, pattern, allowed):
    for path, module in imports_of(folder, pattern):
        if is_in(module, "fsm", "runtime"):
            assert is_framework(module) or is_in(module, *allowed), f"{path} imports {module}"


def test_there_is_no_import_cycle():
    graph = {name: {module for module in imported_by(path) if module in MODULES} for name, path in MODULES.items()}
    assert "runtime.core.host" in graph["runtime.core.messaging"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises with the modules of a cycle.


def test_no_source_file_switches_off_the_check_of_private_use():
    switches = r"reportPrivateUsage(?!=error)|pyright: (basic|standard)(?!.*reportPrivateUsage)|: ignore(?!\[)"
    for path in [*MODULES.values(), ROOT / "pyproject.toml"]:
        assert not re.search(switches, path.read_text()), path


def test_every_exception_has_one_root():
    names = [
        (module, name)
        for module, path in MODULES.items()
        for name in re.findall(r"(?m)^class (\w+)\([^)]*(?:Error|Exception)\b", path.read_text())
    ]
    assert len(names) > 15
    for module, name in names:
        assert issubclass(getattr(import_module(f"kvratchet.{module}"), name), KvratchetError), name


def test_every_module_says_what_it_is_and_every_package_what_it_may_import():
    for path in MODULES.values():
        docstring = ast.get_docstring(ast.parse(path.read_text()))
        assert docstring and (path.name != "__init__.py" or "import" in docstring), path


@pytest.mark.parametrize("folder", ["connectors", "gateway"])
def test_connectors_and_the_gateway_use_only_what_is_exported(folder):
    found, others_own = 0, ("_all_token_ids", "_replace", "_missing_")
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts) - 1
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > depth and not is_in(node.module, "connectors.common"):
                found += 1
                assert {alias.name for alias in node.names} <= set(import_module(f"kvratchet.{node.module}").__all__), (
                    path
                )
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and node.attr not in others_own:
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"
    assert found


def test_the_machines_import_nothing_from_the_outside_world():
    for path, module in imports_of("fsm"):
        assert module.split(".")[0] not in OUTSIDE_WORLD, f"{path} imports {module}"
        assert module != "events" and not is_in(module, "events.log"), f"{path} imports a log store"


def test_the_machines_name_no_transport():
    for path in (ROOT / "fsm").rglob("*.py"):
        assert not re.search(r"tcp|rdma|verbs|mooncake|queue.pair|socket", path.read_text(), re.IGNORECASE), path
