"""`kvratchet coordinator`: serves a coordinator until it is interrupted or terminated."""

import logging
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
from .lookup import find_policy
from .output import LogFormatter, UsageError

_COORDINATOR_OPTIONS = (
    *("seed", "retries", "backoff", "max_queue", "queue_timeout", "attempt_timeout", "index_blocks"),
    *("local_prefill_tokens", "stall_timeout"),
)
COORDINATOR_FLAGS = ("policy", "kv_weight", *_COORDINATOR_OPTIONS[:-1])
"""The arguments that matter only where the coordinator runs."""
_NODE_OPTIONS = ("listen", "advertise", "insecure", "discovery", "log", "log_gb", "durable", "standby")
_TIMEOUT_OPTIONS = ("heartbeat", "suspect", "busy", "retire", "lease")
_POLL_S = 0.25


def run(arguments: Namespace) -> int:
    """Serve until a signal arrives. With `--standby`, a deposed node is reopened and stands by again."""
    arguments.durable |= is_url(arguments.log)  # Otherwise a standby that joins later could not resume the work.
    if arguments.standby and not is_url(arguments.log):
        raise UsageError("--standby needs a log that hosts can share: --log postgresql://...")
    if arguments.durable and not arguments.log:
        raise UsageError("--durable needs --log")
    make_coordinator = coordinator_maker(arguments)
    if logging.lastResort:  # A handler of our own would also turn on a line for each failure.
        logging.lastResort.setFormatter(LogFormatter())
    stop_signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):  # KeyboardInterrupt could stop a step halfway.
        signal.signal(number, lambda number, _: stop_signals.append(number))
    try:
        # Try the options on a simulated node, so that a standby does not discover a bad one only when it takes over.
        with World() as world:
            make_coordinator(trial := world.node("rehearsal"))
            if arguments.metrics_port:
                Metrics(trial)
        open_node = partial(Node, arguments.name, **node_options(arguments))
        if arguments.metrics_port:
            _serve_metrics(
                make_site(arguments.listen, arguments.advertise, 0, None, arguments.insecure).ip, arguments.metrics_port
            )
        node = open_node()
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(getattr(error, "strerror", None) or str(error)) from None
    while node is not None:
        with node:
            is_deposed = _serve(node, make_coordinator, arguments, stop_signals)
        if is_deposed and not arguments.standby:
            raise UsageError(f"{arguments.name} was deposed; with --standby it would stand by again")
        node = _reopen(open_node, stop_signals)
    return 0


def coordinator_maker(arguments: Namespace) -> Callable[[Node], Coordinator]:
    """Return a function that makes the coordinator which the arguments describe."""
    policy, weights = find_policy(arguments.policy or "kv-affinity"), dict(map(_parse_weight, arguments.kv_weight))
    return partial(Coordinator, policy=policy, kv_weights=weights, **_given(arguments, _COORDINATOR_OPTIONS))


def node_options(arguments: Namespace) -> dict[str, Any]:
    return {"timeouts": Timeouts(**_given(arguments, _TIMEOUT_OPTIONS)), **_given(arguments, _NODE_OPTIONS)}


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _serve(
    node: Node, make_coordinator: Callable[[Node], Coordinator], arguments: Namespace, stop_signals: list[int]
) -> bool:
    """Run a coordinator on the node, after standing by if asked to. Return True if deposed, or False on a signal."""
    if arguments.standby:
        print(node.address, flush=True)
        _print_status(f"{node.name} stands by")
        try:
            if not _wait_for_takeover(node, stop_signals):
                return False
        except DeposedError:
            return True
        _print_status(f"{node.name} leads")
    try:
        coordinator = make_coordinator(node)
    except RuntimeError:
        if node.wait_deposed(0):
            return True
        raise
    with _exporting_metrics(node) if arguments.metrics_port else nullcontext():
        if not arguments.standby:
            print(node.address, flush=True)
        known: dict[str, str] = {}
        while not (stop_signals or node.wait_deposed(_POLL_S)):
            known = _print_worker_changes(coordinator, known)
    return not stop_signals


def _wait_for_takeover(node: Node, stop_signals: list[int]) -> bool:
    """Wait until the standby leads and return True, or return False on a signal."""
    while not stop_signals:
        with suppress(TimeoutError):
            node.wait_leading(_POLL_S)
            return True
    return False


def _reopen(open_node: Callable[[], Node], stop_signals: list[int]) -> Node | None:
    """Open a new node, or return None on a signal. It retries, since the outage that cost the lease may continue."""
    last_error = ""
    while not stop_signals:
        try:
            return open_node()
        except (LogError, OSError) as error:
            if last_error != (last_error := str(error)):
                _print_status(f"going on trying: {last_error}")
            time.sleep(_POLL_S)
    return None


def _serve_metrics(host: str, port: int) -> None:
    from prometheus_client import start_http_server

    try:
        start_http_server(port, host)
    except (OSError, OverflowError) as error:
        raise UsageError(f"--metrics-port {port}: {error}") from None


@contextmanager
def _exporting_metrics(node: Node) -> Generator[None]:
    """Register the node's metrics with Prometheus for the duration of the block."""
    from prometheus_client import REGISTRY

    REGISTRY.register(metrics := Metrics(node))
    yield
    REGISTRY.unregister(metrics)


def _print_status(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _parse_weight(text: str) -> tuple[Any, float]:
    role, _, weight = text.partition("=")
    try:
        return role, float(weight)
    except ValueError:
        raise UsageError(f"--kv-weight takes ROLE=WEIGHT, such as prefill=0.3, not {text!r}") from None


def _print_worker_changes(coordinator: Coordinator, known: dict[str, str]) -> dict[str, str]:
    """Print each worker whose state differs from `known`, and return the current states for the next call."""
    # A worker's dead incarnation is listed until it is retired. Sorting lets its serving successor take the key.
    workers = sorted(coordinator.workers(), key=lambda worker: worker.serving)
    now = {f"{w.name} ({w.role})": w.state + f": {w.reason}" * bool(w.reason) for w in workers}
    for worker in known | now:
        if known.get(worker) != now.get(worker):
            _print_status(f"{worker} is {now.get(worker, 'stopped or failed')}")
    return now
