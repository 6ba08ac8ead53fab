"""A success has every byte, and every block comes back."""

import pytest
from sim_helpers import FAILED, SUCCESS, MessageInterceptor, Side, begin_slow_write, each_transport, one_sided

from kvratchet.runtime import TransferError
from kvratchet.sim import Crash, SlowWrites

# False success


@each_transport
def test_d_waits_for_every_byte_although_p_has_sent_its_last_chunk(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    receiving.wait()
    assert world.now() > 3 and d.holds([5], p, [1])


@each_transport
def test_pools_that_differ_are_refused_before_any_write_and_other_peers_go_on(world, p, d):
    odd = Side(world, "odd", width=64)
    sending, receiving = p.sends("a", [1]), odd.receives("a", [5], p)
    p.sends("b", [2])
    d.receives("b", [5], p).wait()
    with pytest.raises(TransferError, match=r"block_shape is \(32,\) on the sender and \(64,\) on the receiver"):
        receiving.wait()
    assert sending.poll() is FAILED and "Written" not in world.story("a")


@each_transport
def test_pools_of_equal_size_and_another_dtype_are_refused(world, p, d):
    p.sends("a", [1])
    signed = d.node.register("kv", p.memory.astype("int8"))
    with pytest.raises(TransferError, match="dtype is 'uint8' on the sender and 'int8' on the receiver"):
        d.node.receiver("a", signed, [5], source=p.node.address).wait()


# Leak


@each_transport
def test_d_aborts_and_p_has_died_silently(world, p, d):
    _, receiving = begin_slow_write(world, p, d)
    world.inject(Crash(nodes=["p"]))
    receiving.abort()
    assert receiving.poll() is FAILED
    world.run(600)
    assert receiving.releasable == bool(world._impl.data_plane.fences)
    d.node.declare_dead(p.node.peer)
    assert receiving.releasable


@one_sided
def test_a_writer_that_was_declared_dead_before_the_room_failed_holds_nothing_up(world, p, d):
    world.inject(Crash(nodes=["p"]))
    d.node.declare_dead(p.node.peer)
    d.node.receiver("a", d.kv, [5], source=p.node.peer).wait_releasable(10)


@each_transport
def test_d_refuses_a_request_and_p_frees_within_one_message_delay(world, p, d):
    sending = p.sends("a", [1])
    d.receives("a", None, p).abort("too long")
    world.run(21e-6)
    assert sending.releasable and sending.failure.message == "too long"


@each_transport
@pytest.mark.parametrize("tag", ["Find", "Found", "Join", "Met", "Writing", "Sent", "Received"])
def test_one_message_is_lost_and_the_room_still_succeeds_on_both_sides(world, p, d, tag):
    interceptor = MessageInterceptor(world)
    interceptor.lose(tag)
    sending, receiving = p.sends("a", [], last=False), d.receives("a", [5], p)
    world.run(0.1)
    sending.send([1])
    sending.wait(3)
    assert receiving.poll() is SUCCESS and interceptor.caught == [tag]


@one_sided
@pytest.mark.parametrize("who", [0, 1], ids=["p", "d"])
@pytest.mark.parametrize("tag", ["Abort", "AbortHeard", "Drained"])
def test_one_message_about_an_abort_is_lost_and_both_sides_still_know_and_free(world, p, d, who, tag):
    rooms = begin_slow_write(world, p, d)
    interceptor = MessageInterceptor(world)
    interceptor.lose(tag)
    rooms[who].abort("enough")
    world.run(10)
    assert [(room.failure.message, room.releasable) for room in rooms] == [("enough", True)] * 2 and interceptor.caught


@each_transport
def test_a_pool_full_of_cancelled_sends_recovers_with_no_further_traffic(world, p, d):
    world.inject(SlowWrites(nodes=["p"], by_s=3))
    sends = [p.sends(block, [block]) for block in range(16)]
    receives = [d.receives(block, [block], p) for block in range(16)]
    world.run(1)
    for room in receives:
        room.close()
    world.run(3)
    assert all(room.releasable for room in sends + receives)
