"""The direct path's network, and the way in which its loops wait."""

from collections.abc import Callable, Mapping
from functools import partial

from ...events.errors import KvratchetError
from ..bandwidth import BandwidthModel
from ..scheduler import Action, Scheduler


class NeedsProtocolError(KvratchetError):
    """Something would happen that only the full protocol can simulate. The message says what."""


class Network:
    """Delays messages by the latency, and moves blocks over the workers' links."""

    def __init__(
        self, scheduler: Scheduler, latency_s: float, bytes_per_s: float, tier_bytes_per_s: Mapping[str, float]
    ) -> None:
        self.scheduler, self.latency_s, self.tier_bytes_per_s = scheduler, latency_s, tier_bytes_per_s
        self.clock: Callable[[], float] = partial(getattr, scheduler, "now")
        self.links = BandwidthModel[Action](scheduler, bytes_per_s, lambda _: None, self._left_link)
        """Each transfer is an action, which runs once the receiver has been told that the bytes have landed."""

    def send(self, action: Action, argument: object = None) -> None:
        """Run an action when a message that is sent now would arrive."""
        scheduler = self.scheduler
        scheduler.at(scheduler.now + self.latency_s, None, action, argument)

    def _left_link(self, action: Action) -> None:
        # The last byte lands, the sender learns of that, and then it tells the receiver.
        self.scheduler.at(self.scheduler.now + self.latency_s + self.latency_s + self.latency_s, None, action)


class Waiter:
    """Resumes a loop when its wait is over. Within one instant, the loop with the oldest waiter goes first."""

    def __init__(self, scheduler: Scheduler, resume: Action) -> None:
        self._scheduler, self._resume, self._rank = scheduler, resume, scheduler.new_rank()
        self._is_waiting = False
        self._timeout_at: float | None = None
        """When the latest wait times out. An action that was scheduled for another time does nothing."""

    def wait(self, timeout: float | None) -> None:
        """Resume the loop once `wake` is called or the timeout has passed. This returns at once."""
        if timeout is None:
            self._timeout_at = None
        elif (time := self._scheduler.now + timeout) != self._timeout_at:  # A loop often goes back to the same wait.
            self._timeout_at = time
            self._scheduler.at(time, None, self._time_out, time, self._rank)
        self._is_waiting = True

    def wake(self) -> None:
        """End the loop's wait, if it waits. Only the scheduler's actions may call this, as the last thing they do."""
        if not self._is_waiting:
            return
        self._is_waiting, scheduler = False, self._scheduler
        if not scheduler.has_due_actions():
            self._resume(None)
        elif scheduler.now != self._timeout_at:
            scheduler.at(scheduler.now, None, self._resume, None, self._rank)

    def _time_out(self, time: float) -> None:
        if time == self._timeout_at:
            self._timeout_at, self._is_waiting = None, False
            self._resume(None)
