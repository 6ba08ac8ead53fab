"""No block is written or read after it was reported releasable."""

from contextlib import nullcontext

import pytest
from sim_helpers import (
    FAILED,
    MessageInterceptor,
    Side,
    begin_slow_write,
    each_transport,
    fenced,
    one_sided,
    peer_fenced,
)

from kvratchet.fsm.room.sender import SENDER
from kvratchet.runtime import Deadlines, QuarantineError, TransferError
from kvratchet.sim import Crash, FailWrites, FaultPlan, Pause, Skew, SlowWrites, World


@one_sided
def test_d_aborts_during_a_slow_write_and_its_blocks_are_held_until_p_has_drained(world, p, d):
    sending, receiving = begin_slow_write(world, p, d)
    receiving.abort()
    world.run(2)
    assert sending.poll() is receiving.poll() is FAILED
    assert not sending.releasable and not receiving.releasable
    receiving.wait_releasable(2)
    assert d.holds([5], p, [1]) and sending.releasable


@fenced
def test_d_aborts_during_a_slow_write_and_the_next_room_keeps_what_it_put_in_those_blocks(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    receiving.abort()
    assert not receiving.releasable
    receiving.wait_releasable(0.001)
    p.sends("b", [2])
    d.receives("b", [5], p).wait()
    world.run(5)
    assert d.holds([5], p, [2])


@peer_fenced
def test_a_writer_that_drains_is_not_cut_off(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    receiving.abort()
    receiving.wait_releasable(4)
    assert "fencing" not in world.story("a") and d.holds([5], p, [1])


@peer_fenced
@pytest.mark.parametrize("fault", [Pause(nodes=["p"], for_s=8), Crash(nodes=["p"], lose_log_tail=True)], ids=repr)
def test_a_writer_that_does_not_answer_is_cut_off_and_nothing_is_quarantined(world, p, d, fault):
    _, receiving = begin_slow_write(world, p, d)
    unwritten = d.memory[5].copy()
    world.inject(fault)
    receiving.abort()
    world.run(4.9)
    assert not receiving.releasable
    receiving.wait_releasable(0.2)
    world.run(20)
    assert (d.memory[5] == unwritten).all() and "quarantined" not in world.story("a")


@pytest.mark.parametrize("skew_s", [0, 5 * 3600, -5 * 3600])
def test_deadlines_behave_alike_when_the_clocks_are_hours_apart(skew_s):
    with World(faults=FaultPlan(faults=(Skew(nodes=["d"], by_s=skew_s),))) as world:
        p, d = Side(world, "p"), Side(world, "d")
        world.inject(SlowWrites(nodes=["p"], by_s=60))
        p.sends("a", [1])
        with pytest.raises(TransferError, match="waited 7 s for a write to land"):
            d.receives("a", [5], p, deadlines=Deadlines(progress=7)).wait()
        assert world.now() == pytest.approx(7, abs=0.01) and d.node.now() - p.node.now() == pytest.approx(skew_s)
        story = world.story("a")
        assert story.index("OpenReceiver") < story.index("Join from d") < story.index("Abort from p")


@one_sided
@pytest.mark.parametrize("tombstones", [100, 0])
def test_an_abort_overtakes_the_destinations_and_p_opens_the_room_only_afterwards(world, p, d, tombstones, monkeypatch):
    monkeypatch.setattr(SENDER, "max_tombstones", tombstones)
    MessageInterceptor(world).delay("Join", 2)
    receiving = d.receives("a", [5], p)
    world.run(0.5)
    receiving.abort()
    receiving.wait_releasable(0.1)
    p.sends("a", [1])
    world.run(5)
    assert "Join from d" in world.story("a") and not d.holds([5], p, [1])


@fenced
def test_d_fences_a_frozen_p_which_wakes_with_a_write_queued_and_finishes_its_other_room(world, p, d):
    _, doomed = begin_slow_write(world, p, d, seconds=1)
    world.inject(Pause(nodes=["p"], for_s=3))
    healthy = d.receives("b", [6], p)
    doomed.abort()
    doomed.wait_releasable(0.1)
    world.run(4)
    p.sends("b", [2])
    healthy.wait(1)
    assert d.holds([6], p, [2]) and not d.holds([5], p, [1])


@one_sided
def test_a_successor_at_the_same_address_is_no_proof_but_the_operators_declaration_is(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    old_p = p.node.peer
    world.inject(Crash(nodes=["p"], for_s=0.5))
    world.run(100)
    assert receiving.failure.code == "peer_gone" and not receiving.releasable
    [held] = d.node.quarantined()
    assert (held.id, held.pool, held.writers) == ("a", "kv", (old_p,))
    d.node.declare_dead(old_p)
    assert receiving.releasable and d.node.quarantined() == []


@one_sided
def test_a_frozen_p_is_replaced_under_its_name_and_then_wakes(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    frozen, old_memory = p.node._host.driver, p.memory
    frozen.running = False
    world._impl.nodes.boot("p")
    world.run(100)
    assert receiving.failure.code == "peer_gone" and not receiving.releasable
    world._impl.scheduler.resume(frozen)
    world._impl.data_plane.retry_stalled()
    receiving.wait_releasable(30)
    assert (d.memory[5] == old_memory[1]).all()


@each_transport
def test_p_closes_in_mid_write_and_its_blocks_are_releasable_only_if_nothing_can_read_them(world, p, d):
    sending, _ = begin_slow_write(world, p, d, seconds=10)
    with nullcontext() if world._impl.data_plane.fences else pytest.raises(QuarantineError):
        p.node.close(timeout=1)
    assert sending.releasable == bool(world._impl.data_plane.fences)


@one_sided
def test_p_is_frozen_past_its_retirement_then_wakes_and_still_answers_for_its_write(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    world.inject(Pause(nodes=["p"], for_s=200))
    world.run(199)
    assert receiving.failure.code == "peer_silent" and d.node.quarantined()
    receiving.wait_releasable(5)
    assert d.holds([5], p, [1])


@one_sided
def test_a_write_that_failed_may_land_yet_so_p_never_claims_to_have_drained(world, p, d):
    world.inject(FailWrites(nodes=["p"], land_after_s=30))
    sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
    world.run(60)
    assert sending.releasable and d.holds([5], p, [1]) and not receiving.releasable


@one_sided
def test_p_has_forgotten_two_rooms_and_still_knows_which_of_them_drained(world, p, d, monkeypatch):
    monkeypatch.setattr(SENDER, "max_tombstones", 0)
    MessageInterceptor(world).lose("Drained", times=3)
    rooms = p.sends("clean", [1], last=False), d.receives("clean", [5, 6], p)
    world.run(0.1)
    world.inject(FailWrites(nodes=["p"]))
    rooms += p.sends("doubted", [2]), d.receives("doubted", [7], p)
    world.run(0.1)
    for room in rooms:
        room.close()
    world.run(30)
    assert rooms[1].releasable and [held.id for held in d.node.quarantined()] == ["doubted"]


@each_transport
def test_an_exception_leaves_ds_with_block_in_mid_write_and_nothing_lands_after_it(world, p, d):
    begin_slow_write(world, p, d)
    with pytest.raises(ZeroDivisionError), d.node:
        raise ZeroDivisionError
    d.memory[5] = 0
    world.run(10)
    assert not d.memory[5].any()


@one_sided
def test_closing_without_proof_raises_and_names_the_pool(world, p, d):
    begin_slow_write(world, p, d, seconds=60)
    with pytest.raises(QuarantineError, match="pool 'kv' stays allocated"):
        d.node.close(timeout=1)


@each_transport
def test_the_blocks_of_a_queued_send_stay_pinned(world, p, d):
    sending = p.sends("a", [1])
    world.run(100)
    assert not sending.releasable
    d.receives("a", [5], p)
    sending.wait_releasable(1)
