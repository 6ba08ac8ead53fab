"""The direct path's network, and the way in which its loops wait."""

from collections.abc import Callable, Mapping
from functools import partial

from greenlet import getcurrent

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
    """Lets the loop that made it wait, again and again."""

    __slots__ = ("_is_waiting", "_loop", "_rank", "_scheduler", "_suspend", "_waits")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._loop = scheduler, getcurrent()
        assert self._loop.parent is not None
        self._suspend = self._loop.parent.switch
        self._rank = scheduler.rank_of(self._loop)
        self._waits = 0
        """The number of waits that have ended. An action that was scheduled for one of those does nothing."""
        self._is_waiting = False

    def wait(self, timeout: float | None) -> None:
        """Wait until `wake` is called or the timeout has passed."""
        if timeout is not None:
            self._scheduler.at(self._scheduler.now + timeout, None, self._resume, self._waits, self._rank)
        self._is_waiting = True
        self._suspend()

    def wake(self) -> None:
        """End the loop's wait, if it waits. Only the scheduler's actions may call this, as the last thing they do."""
        if not self._is_waiting:
            return
        self._is_waiting, scheduler = False, self._scheduler
        if scheduler.has_due_actions():
            scheduler.at(scheduler.now, None, self._resume, self._waits, self._rank)
        else:
            self._waits += 1
            self._loop.switch()

    def _resume(self, wait: int) -> None:
        if wait == self._waits:
            self._waits, self._is_waiting = wait + 1, False
            self._loop.switch()
