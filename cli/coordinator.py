"""Serves a coordinator until it is interrupted or terminated."""

import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from ..events.log.locations import is_url
from ..events.log.store import DeposedError, LogError
from ..events.text import printable
from ..runtime import Coordinator, Metrics, Node, Timeouts
from ..sim import World
from ..transports.address import make_site
from .naming import find_policy
from .output import UsageError

_PASSED_ON = (
    "seed",
    "retries",
    "backoff",
    "max_queue",
    "queue_timeout",
    "attempt_timeout",
    "stall_timeout",
    "index_blocks",
)
_OF_NODE = ("listen", "advertise", "insecure", "discovery", "log", "log_gb", "durable", "standby")
_TIMEOUTS = ("heartbeat", "suspect", "busy", "retire", "lease")
_LOOK_EVERY_S = 0.25


def run(arguments: Namespace) -> int:
    given: dict[str, Any] = {name: value for name, value in vars(arguments).items() if value is not None}
    given["durable"] |= is_url(arguments.log)  # or a standby that joins it later could not resume its work
    if arguments.standby and not is_url(arguments.log):
        raise UsageError("--standby needs a log that hosts can share: --log postgresql://...")
    if arguments.durable and not arguments.log:
        raise UsageError("--durable needs --log")
    options = {name: given[name] for name in _PASSED_ON if name in given}
    policy, weights = find_policy(arguments.policy), dict(map(_weight, arguments.kv_weight))
    coordinate = partial(Coordinator, policy=policy, kv_weights=weights, **options)
    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):  # an exception could cut a step short
        signal.signal(number, lambda number, _: stops.append(number))
    with _usage_errors():
        with World() as world:  # a standby must not find a bad option only on the day that it takes over
            coordinate(trial := world.node("rehearsal"))
            if arguments.metrics_port:
                Metrics(trial)
        timeouts = Timeouts(**{name: given[name] for name in _TIMEOUTS if name in given})
        open_node = partial(Node, arguments.name, timeouts=timeouts, **{n: given[n] for n in _OF_NODE if n in given})
        if arguments.metrics_port:
            _serve_metrics(
                make_site(arguments.listen, arguments.advertise, 0, None, arguments.insecure).ip, arguments.metrics_port
            )
        node = open_node()
    while node is not None:
        with node:
            is_deposed = _serve(node, coordinate, arguments, stops)
        if is_deposed and not arguments.standby:
            raise UsageError(f"{arguments.name} was deposed; with --standby it would stand by again")
        node = _reopened(open_node, stops)
    return 0


def _serve(node: Node, coordinate: Callable[[Node], Coordinator], arguments: Namespace, stops: list[int]) -> bool:
    """Until it is stopped, or returns True."""
    if arguments.standby:
        print(node.address, flush=True)
        _tell(f"{node.name} stands by")
        try:
            if not _has_taken_over(node, stops):
                return False
        except DeposedError:
            return True
        _tell(f"{node.name} leads")
    try:
        coordinator = coordinate(node)
    except RuntimeError:
        if node.wait_deposed(0):
            return True
        raise
    with _collected(node) if arguments.metrics_port else nullcontext():
        if not arguments.standby:
            print(node.address, flush=True)
        known: dict[str, str] = {}
        while not (stops or node.wait_deposed(_LOOK_EVERY_S)):
            known = _tell_changes(coordinator, known)
    return not stops


def _has_taken_over(node: Node, stops: list[int]) -> bool:
    while not stops:
        with suppress(TimeoutError):
            node.wait_leading(_LOOK_EVERY_S)
            return True
    return False


def _reopened(open_node: Callable[[], Node], stops: list[int]) -> Node | None:
    """What cost it the lease may still keep it from the log."""
    trouble = ""
    while not stops:
        try:
            return open_node()
        except (LogError, OSError) as error:
            if trouble != (trouble := str(error)):
                _tell(f"going on trying: {trouble}")
            time.sleep(_LOOK_EVERY_S)
    return None


@contextmanager
def _usage_errors() -> Generator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(getattr(error, "strerror", None) or str(error)) from None


def _serve_metrics(host: str, port: int) -> None:
    from prometheus_client import start_http_server

    try:
        start_http_server(port, host)
    except (OSError, OverflowError) as error:
        raise UsageError(f"--metrics-port {port}: {error}") from None


@contextmanager
def _collected(node: Node) -> Generator[None]:
    from prometheus_client import REGISTRY

    REGISTRY.register(metrics := Metrics(node))
    yield
    REGISTRY.unregister(metrics)


def _tell(news: str) -> None:
    print(printable(news), file=sys.stderr, flush=True)


def _weight(text: str) -> tuple[Any, float]:
    role, _, weight = text.partition("=")
    try:
        return role, float(weight)
    except ValueError:
        raise UsageError(f"--kv-weight takes ROLE=WEIGHT, such as prefill=0.3, not {text!r}") from None


def _tell_changes(coordinator: Coordinator, known: dict[str, str]) -> dict[str, str]:
    # A worker's dead incarnation is listed beside its successor until it is retired.
    workers = sorted(coordinator.workers(), key=lambda worker: worker.serving)
    now = {f"{w.name} ({w.role})": w.state + f": {w.reason}" * bool(w.reason) for w in workers}
    for worker in known | now:
        if known.get(worker) != now.get(worker):
            _tell(f"{worker} is {now.get(worker, 'stopped or failed')}")
    return now
