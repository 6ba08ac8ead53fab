"""Finds and reports two live workers with the same name."""

import logging
from collections.abc import Callable
from functools import partial

from ...fsm.serving.load_tracker import WorkerLoad
from ...fsm.serving.unlogged_messages import Pulse
from ...fsm.serving.worker_index import WorkerIndex
from ...fsm.serving.worker_protocol import Endpoint
from ..core import Host

_logger = logging.getLogger("kvratchet")


def report_clash(host: Host, endpoint: Endpoint, older: str, newer: str) -> None:
    message = (
        f"two live {endpoint.role} workers are named {endpoint.name}: on {older} and on {newer}."
        " Only the second gets work. Give each its own node name or instance="
    )
    host.driver.run_logging(partial(_logger.error, "%s", message))


class NameClashes:
    """Probes each worker whose name a newer one has taken. If it answers, the newer one is not its restart."""

    def __init__(self, host: Host, workers: WorkerIndex, probe: Callable[[WorkerLoad], None]) -> None:
        self._host = host
        self._workers, self._superseded = workers, workers.superseded
        self._probe = probe
        self._first_probed: dict[WorkerLoad, int] = {}
        self._reported: set[WorkerLoad] = set()

    def heartbeat(self, beat: int) -> None:
        # Several gateways may each register one engine. The newest stands in for the others, which is no mistake.
        clashing = [load for load in self._superseded if not self._workers.is_registered_twice(load)]
        self._first_probed = {load: self._first_probed.get(load, beat) for load in clashing}
        self._reported.intersection_update(clashing)
        for load in clashing:
            if load not in self._reported:
                self._probe(load)

    def handle_report(self, load: WorkerLoad, pulse: Pulse) -> None:
        is_fresh = load in self._first_probed and pulse.beat >= self._first_probed[load]
        if is_fresh and load not in self._reported and (newer := self._superseded.get(load)):
            self._reported.add(load)
            report_clash(self._host, load.endpoint, load.worker.data.peer, newer)
