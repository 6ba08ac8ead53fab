"""Runs rooms alone, between nodes that have no coordinator."""

from itertools import permutations

from msgspec.structs import asdict

from ...events.peers import name_of
from ...runtime import Node, Status
from ..world import World
from .cases import Case
from .runs import CaseRun
from .transfer_cases import Ranks
from .transfer_loop import TransferLoop


class TransferRun(CaseRun):
    """A run of transfers. It checks that all blocks come back, and that new rooms succeed."""

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._loops: dict[str, TransferLoop] = {}
        self._agreed: dict[object, object] = {}
        for name in case.nodes:
            self._spawn(name, self._run_rank, **asdict(case.ranks.get(name, Ranks())))

    def check(self) -> None:
        self._simulation.run_until(lambda: not any(loop.schedule for loop in self._loops.values()))
        self._simulation.drain()
        if self._case.agrees:
            self._world.run(self._case.deadlines.meet + 2)
        for loop in self._loops.values():
            loop.check_blocks()
        for source, target in permutations(self._case.nodes[:2]):
            self._probe(source, target)

    def _run_rank(self, node: Node) -> None:
        loop = self._loops[name_of(node.peer)] = TransferLoop(self._world, node, self._case, self._agreed)
        loop.run()

    def _probe(self, source: str, target: str) -> None:
        """Check that an empty room from one node to the other succeeds on every receiving rank."""
        world, simulation, id = self._world, self._simulation, f"probe-{source}"
        for rank in simulation.nodes.ranks_named(source):
            world.node(rank).sender(id, self._loops[rank].kv).send([])
        rooms = [
            world.node(rank).receiver(id, self._loops[rank].kv, [], source=world.address(source))
            for rank in simulation.nodes.ranks_named(target)
        ]
        for room in rooms:
            simulation.run_until(lambda room=room: room.poll() in (Status.SUCCESS, Status.FAILED))
            if room.failure:
                why = f"a room failed after all was healed: {room.failure}"
                simulation.checker.report("stale_peer", target, id, why)
