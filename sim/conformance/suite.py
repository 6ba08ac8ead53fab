"""The conformance tests. In each, `p` is a sending node and `d` a receiving one, as in prefill and decode."""

import numpy as np

from ...runtime import Timeouts
from .suite_base import BLOCK_BYTES, SPARE_BLOCKS, FrozenTransfer, SuiteBase, shared_random, shared_zeros, shuffled

_SUSPECT_AS_USUAL = Timeouts(drain=0.5)
"""Timeouts under which a dead peer is suspected as soon as usual."""


class TransportSuite(SuiteBase):
    """The tests that every transport must pass. Subclass it under a name that pytest collects, and set `transport`.

    The tests check that bytes land in the right blocks, that writes stay within their grants, that completion means
    that the bytes have landed, that clogged and dead peers are handled, and that nothing lands in a releasable block.

    Each node runs in a forked process, with its pools in shared memory, so start nothing at import that cannot survive
    a fork. A pass is evidence and not proof: the suite cannot force a race inside a plugin, and it uses no GPU.
    """

    # Bytes

    def test_scattered_blocks_land_and_nothing_else_changes(self) -> None:
        """Use two layers of K and V, with gaps between the blocks that differ on the two sides."""
        source, target = shared_random(2, 2, 16, 100), shared_zeros(16, 2, 2, 120)
        inner = target.transpose(1, 2, 0, 3)[..., 10:106]
        p = self._start("p", [tuple(layer) for layer in source[..., :96]])
        d = self._start("d", [tuple(layer) for layer in inner])
        self._transfer(p, d, sources := [15, 0, 1, 2, 9, 9], targets := [0, 7, 8, 3, 15, 14])
        assert np.array_equal(inner[:, :, targets], source[:, :, sources, :96]), "the bytes are wrong"
        inner[:, :, targets] = 0
        assert not target.any(), "bytes landed outside the granted blocks"

    def test_blocks_of_any_size_land(self) -> None:
        for size in (1, 4099, 2**20 + 7):
            source, target = shared_random(4, size), shared_zeros(4, size)
            self._check_small_transfer(self._start("p", source), self._start("d", target), source, target)
            assert not target[2:].any(), f"with blocks of {size} bytes, some landed outside the granted ones"

    def test_chunks_layers_and_pools_land_in_their_places(self) -> None:
        source, target, state, state_target = (
            shared_random(3, 8, 64),
            shared_zeros(3, 8, 64),
            shared_random(8, 24),
            shared_zeros(8, 24),
        )
        p, d = self._start("p", list(source), state=state), self._start("d", list(target), state=state_target)
        p.register("state")
        d.register("state")
        d.receive({"room": {"kv": [6, 2, 4], "state": [5]}}, p.address, start=1)
        p.send("room", {"kv": [0, 1], "state": [0, 3]}, last=False)
        for layer in (2, 0, 1):
            p.send("room", {"kv": [7, 3]}, last=layer == 1, layers=[layer])
        self._await_success(d, "room")
        assert np.array_equal(target[:, [6, 2, 4]], source[:, [1, 7, 3]]), "the first pool's bytes are wrong"
        assert np.array_equal(state_target[5], state[3]), "the second pool's bytes are wrong"

    def test_heads_are_split_among_ranks_and_joined_again(self) -> None:
        source, halves, joined = (
            shared_random(4, 3, 2, 16),
            [shared_zeros(4, 3, 1, 16) for _ in range(2)],
            shared_zeros(4, 3, 2, 16),
        )
        [p], [d] = self._start_ranks("p", [source], heads=2), self._start_ranks("d", [joined], heads=2)
        ranks = self._start_ranks("between", halves, heads=2)
        p.send("split", {"kv": [0, 1]})
        for rank in ranks:
            rank.receive({"split": {"kv": [3, 1]}}, p.address)
        for head, rank in enumerate(ranks):
            self._await_success(rank, "split")
            assert np.array_equal(halves[head][[3, 1], :, 0], source[:2, :, head]), f"head {head} is wrong"
            rank.send("join", {"kv": [3, 1]})
        d.receive({"join": {"kv": [2, 3]}}, ranks[0].address)
        self._await_success(d, "join")
        assert np.array_equal(joined[2:], source[:2]) and not joined[:2].any(), "the joined heads are wrong"

    def test_a_pool_can_be_replaced(self) -> None:
        source, old, new = shared_random(4, BLOCK_BYTES), shared_zeros(4, BLOCK_BYTES), shared_zeros(4, BLOCK_BYTES)
        p, d = self._start("p", source), self._start("d", old, new=new)
        for tensors, target, other in (("kv", old, new), ("new", new, old), ("kv", old, new)):
            other[:] = 0
            d.register(tensors, "kv")
            self._check_small_transfer(p, d, source, target)
            assert not other.any(), "bytes landed in a closed pool"

    # Bounds and batches

    def test_a_write_outside_its_grant_fails(self) -> None:
        source, target = shared_random(8, BLOCK_BYTES), shared_zeros(8, BLOCK_BYTES)
        p, d = self._start("p", source), self._start("d", target)
        p.misplace_writes()
        p.send("room", {"kv": [0, 1]})
        d.receive({"room": {"kv": [2, 3]}}, p.address)
        assert self._await_end(d, "room"), "a write that did not fit its grant was reported as landed"
        self._settle(target)
        assert not (target[:2].any() or target[4:].any()), "bytes landed outside the granted blocks"

    def test_a_huge_batch_lands(self) -> None:
        source, target = shared_random(self.many_blocks, 64), shared_zeros(self.many_blocks, 64)
        order = shuffled(0, self.many_blocks)
        self._transfer(self._start("p", source), self._start("d", target), list(range(self.many_blocks)), order)
        assert np.array_equal(target[order], source), "the bytes are wrong"

    def test_many_rooms_land_at_once(self) -> None:
        source, target = shared_random(100, BLOCK_BYTES), shared_zeros(100, BLOCK_BYTES)
        p, d = self._start("p", source), self._start("d", target)
        rooms = {str(block): {"kv": [block]} for block in range(100)}
        for id, blocks in rooms.items():
            p.send(id, blocks)
        d.receive(rooms, p.address)
        for id in rooms:
            self._await_success(d, id)
        assert np.array_equal(target, source), "the bytes are wrong"

    # Completion

    def test_completion_means_landed_and_not_sent(self) -> None:
        source, target = shared_random(4, BLOCK_BYTES), shared_zeros(4, BLOCK_BYTES)
        p, d = self._start("p", source), self._start("d", target)
        self._check_small_transfer(p, d, source, target)
        self._await_grant(p, d, "room", [3])
        self._env.freeze(d)
        p.send("room", {"kv": [3]})
        self._env.sleep(2 * self.settle_s)
        if p.snapshot("room").releasable:
            assert np.array_equal(target[3], source[3]), "a write ended before its bytes had landed"
        self._env.thaw(d)
        self._await_success(d, "room")
        assert np.array_equal(target[3], source[3]), "the bytes are wrong"

    def test_a_big_write_has_landed_when_it_ends(self) -> None:
        source, target = self._big_pools()
        p, d, blocks = self._start("p", source), self._start("d", target), list(range(len(source)))
        self._await_grant(p, d, "room", blocks)
        p.send("room", {"kv": blocks})
        self._env.wait_for("the write to end", lambda: p.snapshot("room").releasable, poll_fast=True)
        assert target[::-1, -1].all(), "a write ended before its bytes had landed"
        self._await_success(d, "room")
        assert np.array_equal(target, source), "the bytes are wrong"

    # Peers that are clogged or dead

    def test_a_clogged_peer_delays_no_call_and_no_other_peer(self) -> None:
        (source, target), other_target = self._big_pools(), shared_zeros(SPARE_BLOCKS, BLOCK_BYTES)
        p, d, other = self._start("p", source), self._start("d", target), self._start("d", other_target)
        self._check_small_transfer(p, d, source, target)
        self._await_grant(p, d, "clogged", blocks := list(range(len(source))))
        self._env.freeze(d)
        p.send("clogged", {"kv": blocks})
        self._check_small_transfer(p, other, source, other_target)
        self._env.thaw(d)
        self._await_success(d, "clogged")
        assert np.array_equal(target, source), "the bytes are wrong"

    def test_a_killed_receiver_frees_the_senders_blocks(self) -> None:
        p, d, source, _, blocks = self._freeze_mid_write(_SUSPECT_AS_USUAL)
        self._env.kill(d)
        self._env.thaw(p)
        for id in blocks:
            assert self._await_end(p, id), "a room succeeded without its receiver"
            self._await_release(p, id)
        target = shared_zeros(SPARE_BLOCKS, BLOCK_BYTES)
        self._check_small_transfer(p, self._start("d", target), source, target)

    def test_a_killed_senders_blocks_are_released_by_a_fence_or_by_declare_dead(self) -> None:
        p, d, source, target, blocks = self._freeze_mid_write(_SUSPECT_AS_USUAL)
        self._env.kill(p)
        assert all(self._await_end(d, id) for id in blocks), "a room succeeded without all of its bytes"
        if not d.fences:
            d.declare_dead(p.peer)
        for id in blocks:
            self._await_release(d, id)
        target[:] = 0
        self._check_small_transfer(self._start("p", source), d, source, target)
        self._settle(target)
        assert not target[SPARE_BLOCKS:].any(), "bytes landed in blocks that were releasable"

    # Fences and drains

    def test_nothing_lands_in_the_released_blocks_of_a_write_that_was_under_way(self) -> None:
        self._abort_then_resume(self._freeze_mid_write(defer_cancels=True), aborted="first", healthy="second")

    def test_nothing_lands_in_the_released_blocks_of_a_write_that_was_queued(self) -> None:
        self._abort_then_resume(self._freeze_mid_write(defer_cancels=True), aborted="second", healthy="first")

    def test_nothing_lands_after_an_abort_by_the_sender(self) -> None:
        p, d, source, target, blocks = self._freeze_mid_write()
        self._env.thaw(p)
        p.abort("second")
        self._env.wait_for("the blocks to be releasable", lambda: d.snapshot("second").releasable, poll_fast=True)
        target[blocks["second"]] = 0
        self._await_success(d, "first")
        self._await_release(p, "second")
        self._settle(target)
        assert not target[blocks["second"]].any(), "bytes landed in blocks that were releasable"
        assert np.array_equal(target[blocks["first"]], source[blocks["first"]]), "the other room's bytes are wrong"

    def test_a_cancelled_write_has_stopped_once_its_blocks_are_releasable(self) -> None:
        source, target = self._big_pools()
        p, d, blocks = self._start("p", source), self._start("d", target), shuffled(0, len(source))
        for id, aborter in (("by the sender", p), ("by the receiver", d)):
            target[:] = 0
            self._await_grant(p, d, id, blocks)
            p.send(id, {"kv": blocks})
            self._env.wait_for("the first bytes to land", target[::16, 0].any, poll_fast=True)
            aborter.abort(id)
            self._env.wait_for("the blocks to be releasable", lambda id=id: d.snapshot(id).releasable, poll_fast=True)
            landed = np.count_nonzero(target[:, -1])
            self._settle(target)
            assert np.count_nonzero(target[:, -1]) == landed, "bytes landed in blocks that were releasable"

    def test_nothing_lands_after_a_close_that_vouches_for_its_blocks(self) -> None:
        p, d, _, target, blocks = self._freeze_mid_write(defer_cancels=True)
        assert d.close() == d.fences, "only a transport that fences can close safely under a write"
        target[:] = 0
        self._env.thaw(p)
        self._settle(target)
        p.deliver_cancels()
        for id in blocks:
            self._await_release(p, id)
        self._settle(target)
        assert not (d.fences and target.any()), "bytes landed after the node had closed"

    def _abort_then_resume(self, transfer: FrozenTransfer, aborted: str, healthy: str) -> None:
        """Abort one room at the receiver and resume the sender. Only the other room's bytes may land afterwards."""
        p, d, source, target, blocks = transfer
        d.abort(aborted)
        if not d.fences:  # Without a fence, the blocks are released only once the writer has drained.
            self._env.sleep(2 * self.settle_s)
            self._env.thaw(p)
        self._await_release(d, aborted)
        target[blocks[aborted]] = 0
        self._env.thaw(p)
        self._await_success(d, healthy)
        self._await_release(p, aborted)
        self._check_small_transfer(p, d, source, target)
        self._settle(target)
        assert not target[blocks[aborted]].any(), "bytes landed in blocks that were releasable"
        assert np.array_equal(target[blocks[healthy]], source[blocks[healthy]]), "the other room's bytes are wrong"
