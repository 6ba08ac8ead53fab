"""Tells two live workers of one name from a restart, and reports them."""

import logging
from collections.abc import Callable
from functools import partial

from ...fsm.request.ledger import Account
from ...fsm.request.lineup import Lineup
from ...fsm.worker.hints import Pulse
from ...fsm.worker.protocol import Endpoint
from ..hosting.host import Host

_logger = logging.getLogger("kvratchet")


def report_clash(host: Host, endpoint: Endpoint, older: str, newer: str) -> None:
    message = (
        f"two live {endpoint.role} workers are named {endpoint.name}: on {older} and on {newer}."
        " Only the second gets work. Give each its own node name or instance="
    )
    host.driver.run_in_order(partial(_logger.error, "%s", message))


class NameClashes:
    """Probes each worker whose name a newer one has taken. If it answers, it was not restarted."""

    def __init__(self, host: Host, lineup: Lineup, probe: Callable[[Account], None]) -> None:
        self._host = host
        self._superseded = lineup.superseded
        self._probe = probe
        self._first_probed: dict[Account, int] = {}
        self._reported: set[Account] = set()

    def beat(self, beat: int) -> None:
        self._first_probed = {account: self._first_probed.get(account, beat) for account in self._superseded}
        self._reported.intersection_update(self._superseded)
        for account in self._superseded:
            if account not in self._reported:
                self._probe(account)

    def hear(self, account: Account, pulse: Pulse) -> None:
        is_fresh = account in self._first_probed and pulse.beat >= self._first_probed[account]
        if is_fresh and account not in self._reported and (newer := self._superseded.get(account)):
            self._reported.add(account)
            report_clash(self._host, account.endpoint, account.worker.data.peer, newer)
