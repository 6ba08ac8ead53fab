"""Tells two live workers of one name from a restart, and reports them."""

import logging
from collections.abc import Callable
from functools import partial

from ...fsm.serving.load_tracker import WorkerLoad
from ...fsm.serving.unlogged_messages import Pulse
from ...fsm.serving.worker_index import WorkerIndex
from ...fsm.serving.worker_protocol import Endpoint
from ..core.host import Host

_logger = logging.getLogger("kvratchet")


def report_clash(host: Host, endpoint: Endpoint, older: str, newer: str) -> None:
    message = (
        f"two live {endpoint.role} workers are named {endpoint.name}: on {older} and on {newer}."
        " Only the second gets work. Give each its own node name or instance="
    )
    host.driver.run_subscriber(partial(_logger.error, "%s", message))


class NameClashes:
    """Probes each worker whose name a newer one has taken. If it answers, it was not restarted."""

    def __init__(self, host: Host, lineup: WorkerIndex, probe: Callable[[WorkerLoad], None]) -> None:
        self._host = host
        self._superseded = lineup.superseded
        self._probe = probe
        self._first_probed: dict[WorkerLoad, int] = {}
        self._reported: set[WorkerLoad] = set()

    def beat(self, beat: int) -> None:
        self._first_probed = {account: self._first_probed.get(account, beat) for account in self._superseded}
        self._reported.intersection_update(self._superseded)
        for account in self._superseded:
            if account not in self._reported:
                self._probe(account)

    def hear(self, account: WorkerLoad, pulse: Pulse) -> None:
        is_fresh = account in self._first_probed and pulse.beat >= self._first_probed[account]
        if is_fresh and account not in self._reported and (newer := self._superseded.get(account)):
            self._reported.add(account)
            report_clash(self._host, account.endpoint, account.worker.data.peer, newer)
