import ast
import re
from importlib import import_module

import pytest
from helpers import ROOT

LEVELS = {"events": 0, "fsm": 1, "transports": 1, "runtime": 2, "analysis": 3, "sim": 4, "connectors": 4, "cli": 5}
OUTSIDE_WORLD = {"time", "datetime", "socket", "select", "threading", "asyncio", "random", "secrets", "os"}
OUTSIDE_WORLD |= {"anyio", "zmq", "torch", "sqlite3", "greenlet"}
LOG_STORES = {"events.log", "events.sqlite_log", "events.sql_log", "events.postgres_log", "events.stores"}
LOG_STORES |= {"events.memory_log", "events.reading", "events"}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = path.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                yield path, ".".join([*base, *filter(None, [node.module])])


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_only_go_down(folder):
    found = list(imports_of(folder))
    assert found
    for path, module in found:
        top = module.split(".")[0]
        assert top not in ("kvratchet", "pickle"), f"{path} imports {module}"
        assert top == folder or LEVELS.get(top, -1) < LEVELS[folder], f"{path} imports {module}"


def test_the_runtimes_foundations_import_nothing_that_is_built_on_them():
    for folder, allowed in {"handles": ["handles", "core"]}.items():
        for path, module in imports_of(f"runtime/{folder}"):
            assert not module.startswith("runtime") or module.split(".")[1] in allowed, f"{path} imports {module}"


def test_connectors_use_only_what_is_exported():
    found = 0
    for path in (ROOT / "connectors").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 1:
                found += 1
                assert {alias.name for alias in node.names} <= set(import_module(f"kvratchet.{node.module}").__all__), (
                    path
                )
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"
    assert found


def test_the_machines_import_nothing_from_the_outside_world():
    for path, module in imports_of("fsm"):
        assert module.split(".")[0] not in OUTSIDE_WORLD and module not in LOG_STORES, f"{path} imports {module}"


def test_the_machines_name_no_transport():
    for path in (ROOT / "fsm").rglob("*.py"):
        assert not re.search(r"tcp|rdma|verbs|mooncake|queue.pair|socket", path.read_text(), re.IGNORECASE), path
