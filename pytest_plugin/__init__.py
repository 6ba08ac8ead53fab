"""The pytest plugin: a `world` fixture, and a failure report with the story and the command that repeats the case.

pytest loads it wherever kvratchet is installed, so it must import the simulator only when a test uses that.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import pytest

if TYPE_CHECKING:
    from ..sim import World

_SIMULATOR = "kvratchet.sim.world"
_BLOB = re.compile(r"@reproduce_failure\('([^']+)', b'([^']+)'\)")
_CASE = re.compile(r"\d+\.\d+[^:]*:[A-Za-z0-9+/]+=*")

_OPEN_WORLD = pytest.StashKey[ExitStack]()
_LAST_WORLD = pytest.StashKey["World"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kvratchet")
    group.addoption("--world-seed", type=int, metavar="N", help="the seed of the world fixture")
    group.addoption(
        "--world-case", type=_case, metavar="CASE", help="run one Hypothesis example, as a failure's report names it"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "world(**options): the arguments of World for the world fixture")


@pytest.fixture
def world(request: pytest.FixtureRequest) -> "Generator[World]":
    """A `World`, whose invariants are checked when the test returns. `@pytest.mark.world(...)` gives its arguments."""
    from ..sim import World

    item = cast(pytest.Item, cast(Any, request).node)
    if any(mark.args for mark in item.iter_markers("world")):
        raise TypeError("pytest.mark.world takes only keywords, such as seed=7")
    options = {name: value for mark in reversed([*item.iter_markers("world")]) for name, value in mark.kwargs.items()}
    if (seed := request.config.getoption("world_seed")) is not None:
        options["seed"] = seed
    with ExitStack() as stack:
        item.stash[_OPEN_WORLD] = stack
        yield stack.enter_context(World(**options))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if (simulator := sys.modules.get(_SIMULATOR)) is None:
        return (yield)

    def note(ended: "World") -> None:
        item.stash[_LAST_WORLD] = ended

    _prepare_hypothesis(item)
    simulator.exit_observers.append(note)
    try:
        # The fixture's world ends here, so that a violation fails the test and is not an error of its teardown.
        with item.stash.get(_OPEN_WORLD, ExitStack()):
            return (yield)
    finally:
        simulator.exit_observers.remove(note)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (failed := item.stash.get(_LAST_WORLD, None)) is not None:
        del item.stash[_LAST_WORLD]
        if report.failed and call.excinfo is not None:
            lines = [*_story_lines(failed), f"To repeat this case: {_command(item, failed, call.excinfo.value)}"]
            report.sections.append(("kvratchet", "\n".join(lines)))
    return report


def _case(text: str) -> str:
    """Return the value of `--world-case`, or refuse it if it does not have the form that reports print."""
    if not _CASE.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a case; copy the whole VERSION:DATA value from a report's line 'To repeat this case'"
        )
    return text


def _prepare_hypothesis(item: pytest.Item) -> None:
    """Make a Hypothesis test name its failing example, or run only the example that the command line names."""
    test: Any = getattr(item, "obj", None)
    test = getattr(test, "__func__", test)
    if (current := getattr(test, "_hypothesis_internal_use_settings", None)) is None:
        return
    from hypothesis import reproduce_failure, settings

    test._hypothesis_internal_use_settings = settings(current, print_blob=True)
    if case := item.config.getoption("world_case"):
        version, _, blob = str(case).partition(":")
        reproduce_failure(version, blob.encode())(test)


def _story_lines(failed: "World") -> list[str]:
    """Return the story of the likeliest entity, unless a violation has shown one already."""
    from ..runtime.handles import impl_of

    if any(violation.key for violation in failed.violations) or (key := impl_of(failed).likeliest_key()) is None:
        return []
    return [failed.story(key), ""]


def _command(item: pytest.Item, failed: "World", error: BaseException) -> str:
    from ..runtime.handles import impl_of

    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    while isinstance(error, BaseExceptionGroup) and not _BLOB.search(_notes(error)):
        error = cast(BaseExceptionGroup[BaseException], error).exceptions[-1]
    if blob := _BLOB.search(_notes(error)):
        words.append(f"--world-case={blob[1]}:{blob[2]}")
    elif _OPEN_WORLD in item.stash:
        words.append(f"--world-seed={impl_of(failed).seed}")
    return shlex.join(words)


def _notes(error: Any) -> str:
    return "\n".join(getattr(error, "__notes__", ()))
