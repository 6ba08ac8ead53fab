"""The simulated all-gather among the ranks of one data-parallel group."""

# pyright: reportPrivateUsage=false

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from ..events.peers import node_name_of
from .scheduler import VirtualWaiter

if TYPE_CHECKING:
    from .driver import SimDriver


@dataclass
class _Round:
    arrived: dict[int, tuple["SimDriver", bytes, VirtualWaiter]] = field(default_factory=dict[int, Any])
    gathered: list[bytes] | None = None


class Collectives:
    """It takes no time and loses nothing. A rank that is down holds the others up until its successor comes."""

    def __init__(self) -> None:
        self._rounds: defaultdict[tuple[str, int], _Round] = defaultdict(_Round)
        self.last_round: dict[str, int] = {}
        """By rank, a number that it shares with those that it last met."""
        self._serials = count()

    def stuck(self, running: Collection[object]) -> Iterator[str]:
        """The ranks that wait for others on which no loop runs any more."""
        for (name, _), this in self._rounds.items():
            for driver, _, _ in this.arrived.values():
                ranks = [rank for rank in driver.place.ranks_of(driver.place.group) if rank not in this.arrived]
                if not driver.dead and any(driver.world._nodes[f"{name}:{r}"].driver not in running for r in ranks):
                    yield driver.name

    def all_gather(self, driver: "SimDriver", data: bytes) -> list[bytes]:
        place, waiter = driver.place, driver.waiter()
        key = (node_name_of(driver.name), place.group)
        this = self._rounds[key]
        this.arrived = {rank: entry for rank, entry in this.arrived.items() if not entry[0].dead}
        others = [entry[2] for entry in this.arrived.values()]
        this.arrived[place.rank] = (driver, data, waiter)
        if len(this.arrived) == len(place.ranks_of(place.group)):
            del self._rounds[key]
            this.gathered = [this.arrived[rank][1] for rank in sorted(this.arrived)]
            self.last_round |= dict.fromkeys([entry[0].name for entry in this.arrived.values()], next(self._serials))
            for other in others:
                other.wake()
        else:
            waiter.wait(None)
        assert this.gathered is not None
        return this.gathered
