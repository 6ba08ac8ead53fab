"""Serves a coordinator until it is interrupted or terminated."""

import signal
import sys
import time
from argparse import Namespace
from typing import Any

from ..runtime import Coordinator, Metrics, Node, Timeouts
from ..sim.story import printable
from ..transports.address import split_address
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
_LOOK_EVERY_S = 0.25


def run(arguments: Namespace) -> int:
    given: dict[str, Any] = {name: value for name, value in vars(arguments).items() if value is not None}
    options = {name: given[name] for name in _PASSED_ON if name in given}
    policy, weights = find_policy(arguments.policy), dict(map(_weight, arguments.kv_weight))
    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):  # an exception could cut a step short
        signal.signal(number, lambda number, _: stops.append(number))
    try:
        timeouts = Timeouts(**{name: given[name] for name in ("heartbeat", "suspect", "retire") if name in given})
        node = Node(
            arguments.name, listen=arguments.listen, advertise=arguments.advertise, insecure=arguments.insecure,
            data_port=arguments.data_port, log=arguments.log, log_gb=arguments.log_gb, durable=arguments.durable,
            timeouts=timeouts,
        )  # fmt: skip
    except (ValueError, OSError) as error:
        raise UsageError(getattr(error, "strerror", None) or str(error)) from None
    with node:
        try:
            coordinator = Coordinator(node, policy=policy, kv_weights=weights, **options)
            if arguments.metrics_port:
                _serve_metrics(node, split_address(arguments.listen)[0], arguments.metrics_port)
        except (ValueError, TypeError, ModuleNotFoundError) as error:
            raise UsageError(str(error)) from None
        print(node.address, flush=True)
        known: dict[str, str] = {}
        while not stops:
            known = _tell_changes(coordinator, known)
            time.sleep(_LOOK_EVERY_S)
    return 0


def _serve_metrics(node: Node, host: str, port: int) -> None:
    metrics = Metrics(node)
    from prometheus_client import REGISTRY, start_http_server

    REGISTRY.register(metrics)
    try:
        start_http_server(port, host)
    except (OSError, OverflowError) as error:
        raise UsageError(f"--metrics-port {port}: {error}") from None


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
            print(printable(f"{worker} is {now.get(worker, 'stopped or failed')}"), file=sys.stderr, flush=True)
    return now
