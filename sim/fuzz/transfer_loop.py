"""An engine loop that runs a list of transfers with small real tensors, and reuses blocks as soon as it may."""

import random
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np

from ...events.log.store import LogError
from ...events.peers import name_of
from ...fsm.room.status import SETTLED
from ...runtime import Agreement, BlockAllocator, Node, Pool, Receiver, Room, RoomExistsError, Sender, Shard, Status
from ...runtime.handles import impl_of
from ..world import World
from .cases import Case
from .schedule import Schedule
from .transfer_cases import Ranks, Transfer

BLOCK_BYTES = 8
_POOL_BLOCKS = 12
_LAYERS = 2
_RETRY_S = 0.4
_STEP_S = 0.25


class TransferLoop:
    """One incarnation of one rank. It opens its side of each transfer at the planned time.

    Args:
        agreed: By round, what `agree` returned to the first rank. All the loops of a case share it.
    """

    def __init__(self, world: World, node: Node, case: Case, agreed: dict[object, object]) -> None:
        self._world = world
        self._node = node
        self._case = case
        self._agreed = agreed
        self._noise = random.Random(node.peer).randbytes
        ranks = case.ranks.get(node.name, Ranks())
        tensor_size, layers = ranks.world_size // ranks.stages, _LAYERS // ranks.stages
        stage = {"layers": _LAYERS, "first_layer": node.rank // tensor_size * layers}
        width = BLOCK_BYTES // _LAYERS // 2 // min(case.heads, tensor_size)
        self._memory = {
            name: np.zeros((layers, _POOL_BLOCKS, 2, held), np.uint8) for name, held in (("kv", width), ("state", 1))
        }
        self.kv = node.register("kv", list(self._memory["kv"]), shard=Shard(heads=case.heads, axis=2, **stage))
        self._state = node.register("state", list(self._memory["state"]), shard=Shard(**stage))
        self._allocators = {pool: BlockAllocator(pool) for pool in (self.kv, self._state)}
        self._owned: dict[Room, list[tuple[Pool, list[int]]]] = {}
        self.schedule = Schedule(node)
        self._retries_left = 60
        for transfer in cast(tuple[Transfer, ...], case.workload):
            lag_s = node.rank * transfer.rank_lag_s
            if transfer.source == node.name and transfer.sender_at_s is not None:
                self.schedule.add(transfer.sender_at_s + lag_s, partial(self._open_sender, transfer))
            if transfer.target == node.name and transfer.receiver_at_s is not None:
                self.schedule.add(transfer.receiver_at_s + lag_s, partial(self._open_receiver, transfer))

    def run(self) -> None:
        while True:
            if self._case.agrees:
                self._node.sleep(_STEP_S)
                self._follow_agreement()
            else:
                for room in self._node.changes(self.schedule.idle_s()):
                    if room.poll() in SETTLED:
                        self._finish(room)
            for action in self.schedule.take_due():
                try:
                    action()
                except (RoomExistsError, LogError):
                    # A retry reuses the id just after its last use, when late messages can still arrive.
                    if self._retries_left:
                        self._retries_left -= 1
                        self.schedule.add(_RETRY_S, action)

    def check_blocks(self) -> None:
        """Check, once all work has ended, that every block is free unless it is in quarantine."""
        for pool, allocator in self._allocators.items():
            if self._owned or (allocator.available < pool.blocks and not self._node.quarantined()):
                key = next((impl_of(room).key for room in self._owned), "")
                self._report("leak", key, f"{pool.blocks - allocator.available} blocks of {pool.name} never came back")

    def _follow_agreement(self) -> None:
        agreements = self._node.agree()
        results = [agreement[:-1] for agreement in agreements]
        this_round = impl_of(self._world).collectives.last_round.get(name_of(self._node.peer))
        if this_round is not None and self._agreed.setdefault(this_round, results) != results:
            self._report("rank_split", "", f"it was told {results}, and another rank {self._agreed[this_round]}")
        for agreement in agreements:
            self._check(agreement)
            if agreement.room is not None and agreement.status in SETTLED:
                self._finish(agreement.room)

    def _check(self, agreement: Agreement) -> None:
        room = agreement.room
        if agreement.status is Status.SUCCESS and (room is None or not room.releasable):
            self._report("rank_split", str(agreement.id), "the ranks agreed on a success that this one has not seen")
        if agreement.releasable and room is not None and not room.releasable:
            self._report(
                "rank_split", impl_of(room).key, "the ranks agreed to release blocks that this one still holds"
            )

    def _report(self, kind: str, key: str, message: str) -> None:
        impl_of(self._world).checker.report(kind, name_of(self._node.peer), key, message)

    def _take(self, room: Room | None, transfer: Transfer, wanted: int, state: bool) -> dict[Pool, list[int]] | None:
        """Allocate a transfer's blocks and fill them with noise, or return None if they do not fit.

        Only the allocator keeps these from being blocks that an earlier room can still touch.
        """
        counts = {self.kv: wanted} | ({self._state: int(state)} if transfer.with_state else {})
        if any(self._allocators[pool].available < count for pool, count in counts.items()):
            return None
        taken = {pool: self._allocators[pool].allocate(count) or [] for pool, count in counts.items()}
        for pool, blocks in taken.items():
            self._world.freed(pool, blocks)
            old = self._memory[pool.name][:, blocks]
            self._memory[pool.name][:, blocks] = np.frombuffer(self._noise(old.size), np.uint8).reshape(old.shape)
        if room is not None:
            self._owned[room] += taken.items()
        return taken

    def _finish(self, room: Room) -> None:
        room.close()
        self._free(self._owned.pop(room, []))

    def _free(self, owned: list[tuple[Pool, list[int]]]) -> None:
        for pool, blocks in owned:
            self._allocators[pool].free(blocks)

    def _pools(self, transfer: Transfer) -> list[Pool]:
        return [self.kv, self._state] if transfer.with_state else [self.kv]

    def _adopt(self, room: Room, transfer: Transfer, aborts_after_s: float | None) -> None:
        """Begin to track a new room's blocks, and plan its abort if this rank is the one that aborts."""
        self._owned[room] = []
        if aborts_after_s is not None and self._node.rank == transfer.aborting_rank % self._node.world_size:
            self.schedule.add(aborts_after_s, room.abort)

    def _open_sender(self, transfer: Transfer) -> None:
        room = self._node.sender(
            transfer.id, self._pools(transfer), request=transfer.request, deadlines=self._case.deadlines
        )
        if room.poll() is Status.FAILED:
            room.close()
            return
        self._adopt(room, transfer, transfer.sender_aborts_after_s)
        for number, size in enumerate(transfer.chunks, 1):
            last = number == len(transfer.chunks)
            self.schedule.add(number * transfer.pause_s, partial(self._send, room, transfer, size, last))

    def _send(self, room: Sender, transfer: Transfer, size: int, last: bool) -> None:
        blocks = None if room.poll() is Status.FAILED else self._take(room, transfer, size, state=last)
        if blocks is None:
            room.abort("out of blocks")
        elif transfer.by_layer:
            for layer in reversed(range(self.kv.layers)):
                room.send(blocks, layers=layer, last=last and not layer, metadata=b"token")
        else:
            room.send(blocks, last=last, metadata=b"token")

    def _open_receiver(self, transfer: Transfer) -> None:
        source = self._world.node(transfer.source)
        if transfer.tries_busy_blocks:
            self._try_busy_blocks(source.address)
        blocks = None if transfer.queues else self._take(None, transfer, transfer.count, state=True)
        owned = list(blocks.items()) if blocks else []
        try:
            room = self._node.receiver(
                transfer.id,
                self._pools(transfer),
                blocks,
                source=source.peer if transfer.pins_source else source.address,
                start=0 if blocks is None else {self.kv: transfer.start},
                partial=transfer.partial and blocks is not None,
                request=transfer.request,
                deadlines=self._case.deadlines,
            )
        except Exception:
            self._free(owned)
            raise
        self._adopt(room, transfer, transfer.receiver_aborts_after_s)
        self._owned[room] += owned
        if room.poll() is Status.FAILED:
            self._finish(room)
        elif blocks is None:
            self.schedule.add(2 * transfer.pause_s, partial(self._receive, room, transfer))

    def _try_busy_blocks(self, source: str) -> None:
        """Try to receive into blocks that a room still uses. If that is not refused, the safety checker reports it."""
        in_use = (taken for room, owned in self._owned.items() if not impl_of(room).is_releasable for taken in owned)
        if busy := next((blocks for pool, blocks in in_use if pool is self.kv and blocks), None):
            with suppress(ValueError):
                self._node.receiver("intruder", self.kv, busy, source=source).close()

    def _receive(self, room: Receiver, transfer: Transfer) -> None:
        if room.poll() is not Status.FAILED and (blocks := self._take(room, transfer, transfer.count, state=True)):
            room.receive(blocks, start={self.kv: transfer.start}, partial=transfer.partial)
