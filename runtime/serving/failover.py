"""Resumes a coordinator from its log, after a restart or a failover."""

from collections.abc import Callable

from ...events.event import Failure
from ...fsm.serving.coordinator import COORDINATOR, Reconciled, TookOver
from ...fsm.serving.dispatcher import Dispatcher
from ...fsm.serving.load_tracker import WorkerLoad
from ...fsm.serving.request import REQUEST, UNFINISHED
from ...fsm.serving.worker import NORMAL, WORKER, Moving
from ...fsm.table import Fail
from ..core import Host
from .service import ServingService

_ORPHANED = Failure("restarted", "the coordinator restarted, and whoever submitted it there is gone")


class FailoverRecovery:
    """Probes the workers that the log lists, and gives each new requests only once it has answered.

    The workers that answer within one heartbeat are confirmed together. Otherwise the first would get the whole queue.
    """

    def __init__(
        self, host: Host, service: ServingService, dispatcher: Dispatcher, probe: Callable[[WorkerLoad], None]
    ) -> None:
        self._host = host
        self._service = service
        self._dispatcher = dispatcher
        self._loads = dispatcher.load_tracker.loads
        self._probe = probe
        self._awaited: set[str] = set()
        self._responders: list[WorkerLoad] = []

    def begin(self) -> None:
        """Wake the coordinator's entities. They re-send what they owe, and the answers bring the load up to date."""
        host = self._host
        with host.step() as step:
            step.submit(COORDINATOR, self._service.leaders.own, TookOver(host.peer, host.epoch))
            self._dispatcher.take_over()
            host.engine.wake_dormant(step.now)
            for request in list(host.engine.store(REQUEST).open.values()):
                if request.state in UNFINISHED and not request.data.router:
                    step.submit(REQUEST, request.key, Fail(_ORPHANED))
            host.liveness.beat(step.now)
            self._service.messenger.ping(list(host.liveness.watched()))
            # A silent worker stays suspect until it is heard, but a stall is measured afresh.
            for load in list(self._loads.values()):
                if load.worker.data.silence is not None:
                    host.liveness.suspect(load.worker.data.peer, step.now)
                if load.worker.data.stall is not None:
                    step.submit(WORKER, load.key, Moving())
            self._awaited = {key for key, load in self._loads.items() if load.worker.state == NORMAL}
            self._probe_unconfirmed()

    def handle_report(self, load: WorkerLoad) -> None:
        """Note that this worker has answered a probe."""
        if load.key in self._dispatcher.worker_index.unconfirmed:
            self._responders.append(load)
            self._awaited.discard(load.key)
            self._confirm_responders()

    def heartbeat(self) -> None:
        self._awaited.clear()
        self._confirm_responders()
        self._probe_unconfirmed()

    def _probe_unconfirmed(self) -> None:
        unconfirmed = self._dispatcher.worker_index.unconfirmed
        unconfirmed.intersection_update(self._loads if unconfirmed else ())
        for key in sorted(unconfirmed):
            self._probe(self._loads[key])

    def _confirm_responders(self) -> None:
        if self._responders and not self._awaited:
            responders, self._responders = self._responders, []
            for load in responders:
                if load.key in self._loads:
                    self._dispatcher.confirm(load)
            missing = len(self._dispatcher.worker_index.unconfirmed)
            self._host.submit(COORDINATOR, self._service.leaders.own, Reconciled(missing))
