"""What must never happen to rooms and peers. Every story ends with the world's own check of all invariants."""

from contextlib import nullcontext

import pytest
from stage import Post, Side

from kvratchet.events import LogError
from kvratchet.fsm.room.sender import SENDER
from kvratchet.runtime import Deadlines, QuarantineError, Status, TransferError
from kvratchet.sim import Crash, FailLog, FailWrites, FaultPlan, Partition, Pause, Skew, SlowWrites, World

FAILED, SUCCESS = Status.FAILED, Status.SUCCESS
one_sided = pytest.mark.parametrize("world", [False], ids=["one-sided"], indirect=True)
fenced = pytest.mark.parametrize("world", [True], ids=["fenced"], indirect=True)
either = pytest.mark.parametrize("world", [True, False], ids=["fenced", "one-sided"], indirect=True)


@pytest.fixture
def world(request):
    with World(fences=request.param) as world:
        yield world


@pytest.fixture
def p(world):
    return Side(world, "p")


@pytest.fixture
def d(world):
    return Side(world, "d")


def begin_slow_write(world, p, d, seconds=3):
    world.inject(SlowWrites(nodes=["p"], by_s=seconds, for_s=0.1))
    sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
    world.run(0.2)
    assert receiving.poll() is Status.TRANSFERRING
    return sending, receiving


# Reuse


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


@pytest.mark.parametrize("skew_s", [0, 5 * 3600, -5 * 3600])
def test_deadlines_behave_alike_when_the_clocks_are_hours_apart(skew_s):
    with World(faults=FaultPlan(faults=(Skew(nodes=["d"], by_s=skew_s),))) as world:
        p, d = Side(world, "p"), Side(world, "d")
        world.inject(SlowWrites(nodes=["p"], by_s=60))
        p.sends("a", [1])
        with pytest.raises(TransferError, match="waited 7 s for a write to land"):
            d.receives("a", [5], p, deadlines=Deadlines(progress=7)).wait()
        assert world.now == pytest.approx(7, abs=0.01) and d.node.now() - p.node.now() == pytest.approx(skew_s)
        told = world.story("a")
        assert told.index("OpenReceiver") < told.index("Join from d") < told.index("Abort from p")


@one_sided
@pytest.mark.parametrize("tombstones", [100, 0])
def test_an_abort_overtakes_the_destinations_and_p_opens_the_room_only_afterwards(world, p, d, tombstones, monkeypatch):
    monkeypatch.setattr(SENDER, "max_tombstones", tombstones)
    Post(world).delay("Join", 2)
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
def test_a_successor_at_the_same_address_is_no_proof_but_the_operators_word_is(world, p, d):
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
    frozen, old_memory = p.node.driver, p.memory
    frozen.running = False
    world._boot("p")
    world.run(100)
    assert receiving.failure.code == "peer_gone" and not receiving.releasable
    world._scheduler.resume(frozen)
    world._wire.retry_stalled()
    receiving.wait_releasable(30)
    assert (d.memory[5] == old_memory[1]).all()


@either
def test_p_closes_in_mid_write_and_its_blocks_are_releasable_only_if_nothing_can_read_them(world, p, d):
    sending, _ = begin_slow_write(world, p, d, seconds=10)
    with nullcontext() if world._wire.fences else pytest.raises(QuarantineError):
        p.node.close(timeout=1)
    assert sending.releasable == world._wire.fences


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
    Post(world).lose("Drained", times=3)
    rooms = p.sends("clean", [1], last=False), d.receives("clean", [5, 6], p)
    world.run(0.1)
    world.inject(FailWrites(nodes=["p"]))
    rooms += p.sends("doubted", [2]), d.receives("doubted", [7], p)
    world.run(0.1)
    for room in rooms:
        room.close()
    world.run(30)
    assert rooms[1].releasable and [held.id for held in d.node.quarantined()] == ["doubted"]


@either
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


@either
def test_the_blocks_of_a_queued_send_stay_pinned(world, p, d):
    sending = p.sends("a", [1])
    world.run(100)
    assert not sending.releasable
    d.receives("a", [5], p)
    sending.wait_releasable(1)


# False success


@either
def test_d_waits_for_every_byte_although_p_has_sent_its_last_chunk(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    receiving.wait()
    assert world.now > 3 and d.holds([5], p, [1])


@either
def test_pools_that_differ_are_refused_before_any_write_and_other_peers_go_on(world, p, d):
    odd = Side(world, "odd", width=64)
    sending, receiving = p.sends("a", [1]), odd.receives("a", [5], p)
    p.sends("b", [2])
    d.receives("b", [5], p).wait()
    with pytest.raises(TransferError, match=r"block_shape is \(32,\) on the sender and \(64,\) on the receiver"):
        receiving.wait()
    assert sending.poll() is FAILED and "Written" not in world.story("a")


@either
def test_pools_of_equal_size_and_another_dtype_are_refused(world, p, d):
    p.sends("a", [1])
    signed = d.node.register("kv", p.memory.astype("int8"))
    with pytest.raises(TransferError, match="dtype is 'uint8' on the sender and 'int8' on the receiver"):
        d.node.receiver("a", signed, [5], source=p.node.address).wait()


# Leak


@either
def test_d_aborts_and_p_has_died_silently(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    world.inject(Crash(nodes=["p"]))
    receiving.abort()
    assert receiving.poll() is FAILED
    world.run(600)
    assert receiving.releasable == world._wire.fences
    d.node.declare_dead(p.node.peer)
    assert receiving.releasable


@one_sided
def test_a_writer_that_was_declared_dead_before_the_room_failed_holds_nothing_up(world, p, d):
    world.inject(Crash(nodes=["p"]))
    d.node.declare_dead(p.node.peer)
    d.node.receiver("a", d.kv, [5], source=p.node.peer).wait_releasable(10)


@either
def test_d_refuses_a_request_and_p_frees_within_one_message_delay(world, p, d):
    sending = p.sends("a", [1])
    d.receives("a", None, p).abort("too long")
    world.run(21e-6)
    assert sending.releasable and sending.failure.message == "too long"


@either
@pytest.mark.parametrize("tag", ["Find", "Found", "Join", "Met", "Writing", "Sent", "Received"])
def test_one_message_is_lost_and_the_room_still_succeeds_on_both_sides(world, p, d, tag):
    post = Post(world)
    post.lose(tag)
    sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
    sending.wait(3)
    assert receiving.poll() is SUCCESS and post.caught == [tag]


@one_sided
@pytest.mark.parametrize("who", [0, 1], ids=["p", "d"])
@pytest.mark.parametrize("tag", ["Abort", "AbortHeard", "Drained"])
def test_one_message_about_an_abort_is_lost_and_both_sides_still_know_and_free(world, p, d, who, tag):
    rooms = begin_slow_write(world, p, d)
    post = Post(world)
    post.lose(tag)
    rooms[who].abort("enough")
    world.run(10)
    assert [(room.failure.message, room.releasable) for room in rooms] == [("enough", True)] * 2 and post.caught


@either
def test_a_pool_full_of_cancelled_sends_recovers_with_no_further_traffic(world, p, d):
    world.inject(SlowWrites(nodes=["p"], by_s=3))
    sends = [p.sends(block, [block]) for block in range(16)]
    receives = [d.receives(block, [block], p) for block in range(16)]
    world.run(1)
    for room in receives:
        room.close()
    world.run(3)
    assert all(room.releasable for room in sends + receives)


# Stale peer


@either
def test_one_write_fails_and_only_that_room_does(world, p, d):
    waiting = p.sends("b", [2], last=False), d.receives("b", [6, 7], p)
    world.run(1)
    world.inject(FailWrites(nodes=["p"], for_s=1))
    p.sends("a", [1])
    with pytest.raises(TransferError, match="write_failed"):
        d.receives("a", [5], p).wait()
    world.run(1)
    waiting[0].send([3])
    waiting[1].wait(1)


@either
def test_a_node_that_was_paused_blames_nobody_and_serves_again(world, p, d):
    other = Side(world, "other")
    lonely = p.sends("lonely", [1], deadlines=Deadlines(meet=10))
    sending, receiving = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(Pause(nodes=["p"], for_s=30))
    world.run(31)
    assert receiving.failure.peer == p.node.peer and sending.failure.message.startswith("p has been silent")
    assert "Silent" not in world.story("d") and lonely.poll() is Status.BOOTSTRAPPING
    for peer, id in ((d, "b"), (other, "c")):
        p.sends(id, [2])
        peer.receives(id, [7], p).wait(3)


@either
@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_one_way_partition_is_noticed_on_both_sides(world, p, d, direction):
    rooms = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(Partition(nodes=["p"], direction=direction))
    world.run(10)
    assert [room.poll() for room in rooms] == [FAILED, FAILED]


# Stray event


@one_sided
@pytest.mark.parametrize(("send_s", "receive_s"), [(1, 3), (3, 1)])
def test_a_node_aborts_a_send_and_a_receive_and_each_is_released_once_when_its_write_ends(
    world, p, d, send_s, receive_s
):
    encoder = Side(world, "encoder")
    world.inject(SlowWrites(nodes=["p"], by_s=send_s))
    world.inject(SlowWrites(nodes=["encoder"], by_s=receive_s))
    encoder.sends("in", [1])
    d.receives("out", [5], p)
    rooms = {receive_s: p.receives("in", [2], encoder), send_s: p.sends("out", [3])}
    world.run(0.5)
    for room in rooms.values():
        room.abort()
    p.node.changes()
    assert [p.node.changes(5) for _ in range(3)] == [[rooms[1]], [rooms[3]], []]


@either
def test_a_truncated_message_is_counted_and_the_next_one_works(world, p, d):
    world._network.interceptor = lambda message: p.node.driver.receive(message[:-9])
    p.sends("a", [1])
    d.receives("a", [5], p).wait(1)
    assert p.node._switchboard.dropped["unreadable"] >= 1


@either
def test_a_late_success_does_not_revive_a_closed_room(world, p, d):
    Post(world).delay("Sent", 0.5)
    p.sends("a", [1])
    receiving = d.receives("a", [5], p)
    world.run(0.2)
    receiving.close()
    world.run(2)
    assert "Sent from p [already failed]" in world.story("a")
    assert receiving.poll() is d.node.status("a") is FAILED


@one_sided
def test_answers_about_a_quarantined_room_do_not_hold_back_its_deadlines(world, p, d):
    """A heartbeat timed from an old tombstone would lie in the past, read as a stall, and put deadlines off."""
    world.inject(FailWrites(nodes=["p"]))
    sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
    world.run(0.1)
    sending.close()
    receiving.close()
    world.run(5)
    assert d.node.quarantined()


# Id clash


@either
def test_d_restarts_and_opens_a_waiting_rooms_id_for_another_request(world, p, d):
    p.sends(1, [1], request="first")
    world.inject(Crash(nodes=["d"], for_s=1))
    world.run(2)
    with pytest.raises(TransferError, match="for request 'first', the receiver for 'second'"):
        d.receives(1, [5], p, request="second").wait()
    assert not d.holds([5], p, [1])


@either
def test_a_second_receiver_is_turned_away_and_the_first_goes_on(world, p, d):
    sending, first = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    second = Side(world, "intruder").receives("a", [5, 6], p)
    second.wait_releasable(1)
    sending.send([2])
    first.wait(1)
    assert second.failure.code == "id_clash"


# Blocking


@either
def test_a_frozen_peer_delays_only_its_own_rooms(world, p, d):
    frozen = Side(world, "frozen")
    p.sends("a", [1])
    frozen.receives("a", [5], p)
    world.run(50e-6)
    world.inject(Pause(nodes=["frozen"]))
    p.sends("b", [2])
    d.receives("b", [5], p).wait(0.001)


@either
def test_a_long_stream_of_chunks_outlasts_the_deadline_for_any_one_of_them(world, p, d):
    deadlines = Deadlines(queued=10, progress=1)
    sending, receiving = p.sends("a", [], last=False), d.receives("a", range(8), p, deadlines=deadlines)
    for block in range(8):
        world.run(4)
        sending.send([block], last=block == 7)
    receiving.wait(1)


# The log


@either
def test_rooms_under_way_finish_while_the_log_fails_and_new_ones_are_refused(world, p, d):
    sending, receiving = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.inject(FailLog(nodes=["p"], for_s=10))
    world.run(1)
    with pytest.raises(LogError, match="the disk has failed"):
        p.sends("b", [1])
    sending.send([2])
    receiving.wait(1)
    world.run(10)
    p.sends("b", [1])
    assert "Chunk blocks=[[2]]" in world.story("a")
