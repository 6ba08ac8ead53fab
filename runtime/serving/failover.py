"""A coordinator takes up where the log ends, after a restart or a failover."""

from collections.abc import Callable

from ...events.event import Failure
from ...fsm.serving.coordinator import COORDINATOR, Reconciled, TookOver
from ...fsm.serving.dispatcher import Dispatcher
from ...fsm.serving.load_tracker import WorkerLoad
from ...fsm.serving.request import REQUEST, UNFINISHED
from ...fsm.serving.worker import NORMAL, WORKER, Moving
from ...fsm.table import Fail
from ..core.host import Host

_ORPHANED = Failure("restarted", "the coordinator restarted, and whoever submitted it there is gone")


class Succession:
    """A worker gets no request before it has answered. Those that do so within a heartbeat are let in together,
    or the first of them would get the whole queue."""

    def __init__(self, host: Host, dispatcher: Dispatcher, probe: Callable[[WorkerLoad], None]) -> None:
        self._host = host
        self._dispatcher = dispatcher
        self._accounts = dispatcher.load_tracker.loads
        self._probe = probe
        self._awaited: set[str] = set()
        self._answered: list[WorkerLoad] = []

    def begin(self) -> None:
        """What is owed goes out again, and the answers bring the ledger up to date. Each silence is counted afresh."""
        host = self._host
        engine, now = host.engine, host.now()
        engine.submit(COORDINATOR, host.office, TookOver(host.peer, host.epoch), now)
        self._dispatcher.take_over()
        engine.wake_dormant(now)
        for request in list(engine.store(REQUEST).open.values()):
            if request.state in UNFINISHED and not request.data.router:
                engine.submit(REQUEST, request.key, Fail(_ORPHANED), now)
        host.liveness.beat(now)
        host.on_beat(list(host.liveness.watched()))
        for account in list(self._accounts.values()):
            if account.worker.data.silence is not None:
                host.liveness.suspect(account.worker.data.peer, now)
            if account.worker.data.stall is not None:
                engine.submit(WORKER, account.key, Moving(), now)
        self._awaited = {key for key, account in self._accounts.items() if account.worker.state == NORMAL}
        self._call_roll()
        host.settle(now)

    def hear(self, account: WorkerLoad) -> None:
        if account.key in self._dispatcher.worker_index.unconfirmed:
            self._answered.append(account)
            self._awaited.discard(account.key)
            self._let_in()

    def beat(self) -> None:
        self._awaited.clear()
        self._let_in()
        self._call_roll()

    def _call_roll(self) -> None:
        unconfirmed = self._dispatcher.worker_index.unconfirmed
        unconfirmed.intersection_update(self._accounts if unconfirmed else ())
        for key in sorted(unconfirmed):
            self._probe(self._accounts[key])

    def _let_in(self) -> None:
        if self._answered and not self._awaited:
            answered, self._answered = self._answered, []
            for account in answered:
                if account.key in self._accounts:
                    self._dispatcher.confirm(account)
            self._host.submit(
                COORDINATOR, self._host.office, Reconciled(len(self._dispatcher.worker_index.unconfirmed))
            )
