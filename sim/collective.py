"""The simulated all-gather among the ranks of one data-parallel group."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ..events.peers import node_name_of
from .node_process import NodeProcess
from .scheduler import VirtualWaiter


@dataclass
class _Round:
    arrived: dict[int, tuple[NodeProcess, bytes, VirtualWaiter]] = field(default_factory=dict[int, Any])
    gathered: list[bytes] | None = None


class Collectives:
    """It takes no time and loses nothing. A rank that is down holds the others up until its successor comes."""

    def __init__(self) -> None:
        self._rounds: defaultdict[tuple[str, int], _Round] = defaultdict(_Round)
        self.last_round: dict[str, int] = {}
        """By rank, a number that it shares with those that it last met."""
        self._serials = count()

    def stuck(self, running: Collection[str]) -> Iterator[str]:
        """The ranks that wait for others on which no loop runs any more."""
        for (name, _), this in self._rounds.items():
            for process, _, _ in this.arrived.values():
                ranks = [rank for rank in process.layout.ranks_of(process.layout.group) if rank not in this.arrived]
                if not process.dead and any(f"{name}:{r}" not in running for r in ranks):
                    yield process.name

    def all_gather(self, process: NodeProcess, data: bytes, waiter: VirtualWaiter) -> list[bytes]:
        layout = process.layout
        key = (node_name_of(process.name), layout.group)
        this = self._rounds[key]
        this.arrived = {rank: entry for rank, entry in this.arrived.items() if not entry[0].dead}
        others = [entry[2] for entry in this.arrived.values()]
        this.arrived[layout.rank] = (process, data, waiter)
        if len(this.arrived) == len(layout.ranks_of(layout.group)):
            del self._rounds[key]
            this.gathered = [this.arrived[rank][1] for rank in sorted(this.arrived)]
            self.last_round |= dict.fromkeys([entry[0].name for entry in this.arrived.values()], next(self._serials))
            for other in others:
                other.wake()
        else:
            waiter.wait(None)
        assert this.gathered is not None
        return this.gathered
