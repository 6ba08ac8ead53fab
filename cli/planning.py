"""Helpers for the capacity planning commands, which turn their shared arguments into the planner's inputs."""

import math
import os
from argparse import Namespace
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from ..events.extras import from_extra
from ..sim.planning.scenario import Scenario
from ..sim.planning.scenario_file import read_scenario
from ..sim.planning.targets import ALL_LATENCIES, Targets, check_targets
from ..sim.traces.generator import generate_conversations
from ..sim.traces.reader import read_trace, select_window
from ..sim.traces.trace import Trace
from .lookup import import_object
from .output import UsageError, print_error, without_logging
from .result_files import check_outputs


@contextmanager
def checking_input(arguments: Namespace) -> Generator[None]:
    """Run the block with logging off, and report the errors that bad input causes as `UsageError`.

    Before the block, check that each output file can be written and would replace nothing of the user's.
    """
    try:
        check_outputs(arguments)
        with without_logging():
            yield
    except BrokenPipeError:
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None
    except MemoryError:
        raise UsageError("the memory ran out: use fewer workers or blocks, or a --window of the trace") from None
    except BrokenProcessPool:
        raise UsageError("a simulating process was killed, perhaps for lack of memory: try fewer --jobs") from None
    except OSError as error:
        raise UsageError(f"{error.filename or 'writing the result'}: {error.strerror}") from None


def load_trace(arguments: Namespace) -> Trace:
    """Read the trace, or generate chat traffic if none was given, and cut it to `--window`."""
    if arguments.trace and arguments.trace.endswith(".toml"):
        raise UsageError(f"{arguments.trace} is no trace: give a scenario with --config")
    if arguments.trace:
        options = {"block_tokens": arguments.trace_block_tokens, "image_tokens": arguments.image_tokens}
        trace = read_trace(arguments.trace, map=arguments.map, **options)
    elif arguments.map is not None:
        raise UsageError("--map names the fields of a trace, but no trace was given: add the trace's file")
    else:
        trace = generate_conversations(arguments.seed)
    if arguments.window is None:
        return trace
    try:
        start, end = arguments.window.split(":")
        window = float(start or 0), float(end or math.inf)
    except ValueError:
        raise UsageError(f"--window is FROM:TO in seconds, as in 600:1200 or 600:, not {arguments.window!r}") from None
    return select_window(trace, *window)


def print_if_generated(arguments: Namespace) -> None:
    """Say that the traffic is generated if no trace was given, since the user may have forgotten the file."""
    if not arguments.trace:
        print("No trace was given, so these results are for generated chat traffic.")


def load_scenario(arguments: Namespace) -> Scenario:
    return read_scenario(arguments.config) if arguments.config else Scenario()


def parse_targets(arguments: Namespace) -> Targets:
    """Parse `--ttft-ms` and the like. If a statistic is given twice, the lower limit holds."""
    targets: dict[str, dict[str, float]] = {}
    for latency in ALL_LATENCIES:
        for text in split_items(getattr(arguments, latency, ())):
            name, _, limit = text.partition("=")
            try:
                limits, name = targets.setdefault(latency, {}), name.strip().lower()
                limits[name] = min(float(limit), limits.get(name, math.inf))
            except ValueError:
                raise UsageError(f"--{latency.replace('_', '-')} takes p99=500 or mean=200, not {text!r}") from None
    check_targets(targets)
    return targets


def make_executor(arguments: Namespace) -> Executor:
    """Return the executor that `--executor` names, or else a pool of `--jobs` processes."""
    if arguments.executor is None:
        # macOS has no sched_getaffinity.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return ProcessPoolExecutor(min(arguments.jobs or cores, cores))  # More would only take memory.
    found = import_object(arguments.executor)
    try:
        executor = found() if callable(found) else found
    except Exception as error:
        raise UsageError(f"{arguments.executor}(): {type(error).__name__}: {error}") from None
    if not isinstance(executor, Executor):
        raise UsageError(f"{arguments.executor} gives a {type(executor).__name__}, not a concurrent.futures.Executor")
    return executor


def split_items(options: Iterable[str]) -> list[str]:
    """Return all values of an option that may be repeated, and may hold several values separated by commas."""
    return [item.strip() for option in options for item in option.split(",")]


def import_plan_module(module: str, feature: str) -> ModuleType:
    """Import a module of `sim` that needs the `plan` extra. If that is missing, the error names `feature`."""
    with from_extra("plan", feature):
        return import_module(f"..sim.{module}", __package__)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_error(f"warning: {warning}")
