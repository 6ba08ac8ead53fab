"""The methods of `Node` for pools and rooms."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, cast

from ...events.peers import is_peer
from ...fsm.peer.machine import PEER, DeclaredDead
from ...fsm.room.protocol import Deadlines
from ...fsm.room.status import Status
from ..core import Host
from ..handles import check_aliases, check_listens
from ..rooms.agreement import Agreement, AllGather
from ..rooms.block_args import Blocks, Starts
from ..rooms.pool import Pool
from ..rooms.pool_registry import Pools
from ..rooms.room import Receiver, Room, Sender
from ..rooms.service import Quarantined, RoomService
from ..rooms.shard import Shard


class RoomCalls:
    """A base class of `Node`."""

    _host: Host
    _rooms: RoomService
    world_size: int

    def register(self, name: str, layers: Any, *, shard: Shard | None = None, block_axes: int = 1) -> Pool:
        """Make a pool of your tensors, so that rooms can use their blocks. Nothing is copied.

        The tensors are torch tensors of any dtype, on the CPU or on one CUDA device, or NumPy arrays. All have the same
        shape and dtype, with the block on axis 0. They may be strided views, if the last axis of a block is contiguous.
        The tensors must stay at their addresses, so if you call `share_memory_()`, do so before you register them.

        Args:
            name: Names the pool. The two sides of a room must use pools of the same name.
            layers: One tensor, or a list or a tuple with one for each layer. If a layer's parts lie apart, give a list
                with a tuple such as `(k, v)` for each layer. `tuple(t)` makes such a tuple from a tensor `t` of shape
                `[2, blocks, ...]`. A pipeline stage that has none of the pool's layers gives an empty list.
            shard: Which part of the whole model's cache this rank holds.
            block_axes: With 2, the first two axes count the blocks, and a `Shard` takes them for one axis. That
                lets two engines whose pages differ in size exchange equal parts of pages.

        Returns:
            The pool.

        Raises:
            ValueError: The node already has a pool of that name, the tensors do not meet the rules above, or `shard`
                does not fit them.
            UnavailableError: The transport cannot use these tensors.
            RuntimeError: The node is closed, or is a standby.
        """
        check_listens(self._host)
        return self._rooms.pools.register(name, layers, shard, block_axes)

    def sender(
        self,
        id: int | str,
        pool: Pools,
        *,
        attempt: int = 0,
        request: int | str | None = None,
        aliases: Iterable[int | str] = (),
        deadlines: Deadlines | None = None,
    ) -> Sender:
        """Open the sending side of a room. This does not wait for the receiver, and either side may open first.

        Args:
            id: Names the room, in up to 1,024 characters. The receiver must use the same. It is compared as text.
            pool: A pool from `register`, or a list of several.
            attempt: Raise it to try a transfer again under the same id.
            request: A label by which `kvratchet story` finds the room. If both sides give one, the two must match.
            aliases: Up to 64 more ids by which `kvratchet story` finds this side.
            deadlines: Overrides the default `Deadlines`.

        Returns:
            The handle. Reuse the blocks that you send only once it is `releasable`.

        Raises:
            RoomExistsError: This id and attempt is open, or ended recently.
            ValueError: The pool is closed, or belongs to another node.
            LogError: The log cannot be written.
            RuntimeError: The node is closed, or is a standby.
        """
        return self._rooms.sender(id, pool, attempt, request, deadlines, check_aliases(aliases))

    def receiver(
        self,
        id: int | str,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        source: str,
        source_group: int | Literal["by_id"] | None = None,
        ranks: Iterable[int] | None = None,
        start: Starts = 0,
        partial: bool = False,
        attempt: int = 0,
        request: int | str | None = None,
        aliases: Iterable[int | str] = (),
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Open the receiving side of a room. This does not wait for the sender.

        `id`, `pool`, `attempt`, `request`, `aliases` and `deadlines` are as for `sender`, and so are the errors.

        Args:
            blocks: The blocks to write to, one for each of the request's blocks from `start` on. Give block numbers, a
                list of ranges of them, or for several pools a dict from pool to blocks. Without them, call
                `Receiver.receive` once you have some.
            source: The address of the sending node's rank 0, or its name if this node has discovery. Give its `peer`
                to mean only that incarnation.
            source_group: Which of the sender's data-parallel groups has the room. It is required if there are several.
                `"by_id"` means the room's id, an integer, modulo the number of those groups.
            ranks: The ranks of this group that open the room, by default all. Each of them passes the same list.
            start: How many of the request's leading blocks this side already has. For several pools, give a dict.
            partial: Pass True if you do not want the sender's last blocks. Otherwise the room fails with
                `too_many_blocks` when the sender has more than you have named.

        Returns:
            The handle. Reuse its blocks only once it is `releasable`, even if it has failed.

        Raises:
            ValueError: A block is named twice, is outside the pool, is not allocated, or is in another room that is
                not releasable. Or `start` or `partial` is given without `blocks`; pass them to `Receiver.receive`.
        """
        return self._rooms.receiver(
            id, pool, blocks, source, start, attempt, request, deadlines, ranks, source_group,
            check_aliases(aliases), partial,
        )  # fmt: skip

    def status(self, id: int | str, attempt: int = 0) -> Status | None:
        """Return the status of the room with this `id` and `attempt`, or None if this node does not know it.

        The node does not know a room that was not opened on it, or that ended long ago.
        """
        self._host.driver.note_poll()
        return self._rooms.status(id, attempt)

    def changes(self, timeout: float | None = 0) -> list[Room]:
        """Return the rooms whose status or releasability has changed since the last call.

        Each change is returned once, so let one thread or task make all the calls.

        Args:
            timeout: The seconds to wait if there is none yet, or None for no limit.

        Raises:
            RuntimeError: The node has closed, and no change is left to report.
        """
        return self._rooms.table.changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Room]:
        """The awaitable twin of `changes`."""
        return await self._rooms.table.changes.take_async(timeout)

    def agree(self, group: Any = None) -> list[Agreement]:
        """Agree with the other ranks on the state of each room. Every rank must call this in each step of the engine.

        It covers the rooms that are open at the first call, and all later ones. It waits for the other ranks as long as
        the group does, and raises what the group raises.

        Args:
            group: A gloo group of `torch.distributed`, by default the whole one. It may hold only one stage's ranks.
                It may span several data-parallel groups, each of which then agrees separately. It may also be a
                function that takes this rank's bytes and returns a list of every rank's.

        Returns:
            One agreement for each room whose agreed status or releasability has changed, ordered by id as text. Every
            rank gets the same list.

        Raises:
            RuntimeError: Another call is under way on this node, or the node is closed.
            ValueError: The group lacks this rank, or has several nodes with the same name and rank.
        """
        agreement = self._rooms.agreement()
        self._host.driver.note_poll()
        agreement.run_round(self._all_gather(group))
        return agreement.take()

    async def agree_async(self, group: Any = None) -> list[Agreement]:
        """The awaitable twin of `agree`.

        A collective cannot be called off, so it runs to its end on a thread. If this call is cancelled, the next one
        also returns its agreements.
        """
        agreement = self._rooms.agreement()
        await self._host.driver.in_thread(partial(agreement.run_round, self._all_gather(group)))
        return agreement.take()

    def _all_gather(self, group: Any) -> AllGather:
        if callable(group):
            return cast(AllGather, group)
        if group is None and self.world_size == 1:
            return lambda report: [report]
        return partial(self._host.driver.all_gather, group)

    def quarantined(self) -> list[Quarantined]:
        """Return the failed rooms whose blocks are in quarantine, once for each pool. See `Timeouts.drain`."""
        return self._rooms.quarantined()

    def declare_dead(self, peer: str) -> None:
        """Declare that a peer's process has exited, which frees the blocks that it might still have written to.

        The library cannot check this. If the process is alive, it may corrupt those blocks.

        Args:
            peer: A peer id, from the `writers` of `quarantined` or from a `Failure`.
        """
        if not is_peer(peer):
            raise ValueError(f"{peer!r} is not a peer id; take one from quarantined() or from a Failure")
        self._host.submit_new_work(PEER, peer, DeclaredDead())
