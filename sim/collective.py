"""The simulated all-gather among the ranks of one data-parallel group."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..events.peers import node_name_of
from .node_process import NodeProcess
from .scheduler import VirtualWaiter


class _Arrival(NamedTuple):
    """One rank that waits in an all-gather, with what it contributes."""

    process: NodeProcess
    data: bytes
    waiter: VirtualWaiter


class Collectives:
    """The all-gathers of a simulation. They take no time and lose nothing.

    A rank that is down makes the others wait until its next incarnation arrives.
    """

    def __init__(self) -> None:
        self._rounds: defaultdict[tuple[str, int], dict[int, _Arrival]] = defaultdict(dict)
        """By node and data-parallel group, the ranks that wait in the current round."""
        self.last_round: dict[str, object] = {}
        """By rank, a token that identifies the last round that the rank completed."""

    def stuck(self, running: Collection[str]) -> Iterator[str]:
        """Yield the ranks that wait for a rank which is not among those `running` a loop."""
        for (name, _), arrived in self._rounds.items():
            for process, _, _ in arrived.values():
                missing = [rank for rank in process.layout.ranks_of(process.layout.group) if rank not in arrived]
                if not process.dead and any(f"{name}:{rank}" not in running for rank in missing):
                    yield process.name

    def all_gather(self, process: NodeProcess, data: bytes, waiter: VirtualWaiter) -> list[bytes]:
        """Wait for every rank of the process's group, and return their data in order of rank."""
        layout = process.layout
        arrived = self._rounds[key := (node_name_of(process.name), layout.group)]
        for rank in [rank for rank, entry in arrived.items() if entry.process.dead]:
            del arrived[rank]
        others = [entry.waiter for entry in arrived.values()]
        arrived[layout.rank] = _Arrival(process, data, waiter)
        if len(arrived) == len(layout.ranks_of(layout.group)):
            del self._rounds[key]
            self.last_round |= dict.fromkeys([entry.process.name for entry in arrived.values()], object())
            for other in others:
                other.wake()
        else:
            waiter.wait(None)
        return [arrived[rank].data for rank in sorted(arrived)]
