"""Stale peers, stray events, clashing ids, and what must not hold other rooms up."""

import pytest
from clusters import cluster, states, submit_request
from sim_helpers import FAILED, MessageInterceptor, Side, each_transport, one_sided

from kvratchet.events import LogError
from kvratchet.events.codec import decode_envelope
from kvratchet.runtime import Deadlines, Status, Timeouts, TransferError
from kvratchet.runtime.core.messaging import Messenger, Ping
from kvratchet.sim import Crash, FailLog, FailWrites, HoldGil, Partition, Pause, SlowWrites

# Stale peer


@each_transport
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


@each_transport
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


@each_transport
@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_one_way_partition_is_noticed_on_both_sides(world, p, d, direction):
    rooms = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(Partition(nodes=["p"], direction=direction))
    world.run(10)
    assert [room.poll() for room in rooms] == [FAILED, FAILED]


@pytest.mark.parametrize("deaf_from_s", [0, 2, 7], ids=["at once", "before it is suspect", "after it is suspect"])
def test_what_waited_out_a_partition_does_not_clear_its_sender(world, p, d, deaf_from_s):
    def as_tcp(message):
        begin_s, end_s = (0, 10) if decode_envelope(message).sender == d.node.peer else (deaf_from_s, 18)
        return [end_s - elapsed_s] if begin_s <= (elapsed_s := world.now() - cut_at) < end_s else None

    p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1.3)
    cut_at, world._impl.control_plane.interceptor = world.now(), as_tcp
    d.node._host.service(Messenger).send(p.node.peer, "node", "", Ping(0))
    world.run(17.5)
    assert "Silent" in world.story("d") and "Heard" not in world.story("d")
    world.run(1)
    assert "Heard" in world.story("d")


@each_transport
@pytest.mark.parametrize("held", ["p", "d"])
@pytest.mark.parametrize("seconds", [7, 25])
def test_a_room_outlasts_a_call_that_holds_the_gil(world, p, d, held, seconds):
    sending, receiving = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(HoldGil(nodes=[held], for_s=seconds))
    world.run(seconds + 3)
    sending.send([2])
    receiving.wait(1)
    assert d.holds([5, 6], p, [1, 2])


@pytest.mark.parametrize("held", ["d0", "r"], ids=["decode", "coordinator"])
def test_a_stream_outlasts_a_call_that_holds_the_gil(held):
    with cluster() as (world, coordinator):
        request = submit_request(coordinator, output=50)
        while request.state != "streaming":
            world.run(0.01)
        world.inject(HoldGil(nodes=[held], for_s=40))
        request.wait(600)
        assert request.attempts == 1 and set(states(coordinator).values()) == {"normal"}


@pytest.mark.parametrize(("busy", "silent_s"), [(60, 60), (12, 12), (3, 5), (0, 5)])
def test_a_call_that_never_lets_go_of_the_gil_is_suspect_after_busy(world, p, busy, silent_s):
    d = Side(world, "d", timeouts=Timeouts(busy=busy))
    p.sends("a", [1], last=False)
    receiving = d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(HoldGil(nodes=["p"]))
    world.run(silent_s + 1)
    assert receiving.failure.message == f"p has been silent for {silent_s} s"


@pytest.mark.parametrize("held_s", [0, 20])
@pytest.mark.parametrize(
    "fault",
    [Crash(nodes=["p"]), Pause(nodes=["p"]), *(Partition(nodes=["p"], direction=way) for way in ("both", "in", "out"))],
    ids=repr,
)
def test_a_busy_peer_that_dies_stops_or_is_cut_off_is_suspect_as_soon_as_any_other(world, p, d, fault, held_s):
    p.sends("a", [1], last=False)
    receiving = d.receives("a", [5, 6], p)
    world.run(1.5)
    world.inject(HoldGil(nodes=["p"]))
    world.run(held_s)
    assert receiving.failure is None
    world.inject(fault)
    world.run(6)
    assert receiving.failure.code == "peer_silent"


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


@each_transport
def test_a_truncated_message_is_counted_and_the_next_one_works(world, p, d):
    world._impl.control_plane.interceptor = lambda message: p.node._host.driver.callbacks.receive(message[:-9])
    p.sends("a", [1])
    d.receives("a", [5], p).wait(1)
    assert p.node.dropped()["unreadable"] >= 1


@pytest.mark.parametrize(
    ("right", "garbled"),
    [
        (b"peer\xb0p#1@tcp://", b"peer\xb0p#1@tcp:./"),
        (b"layers\x01", b"layers\xff"),
        (b"wants\x91\x94\x00\x01\xc0\xc3", b"wants\x90"),
    ],
    ids=["a source without an address", "negative layers", "no blocks for a pool"],
)
def test_a_message_that_decodes_but_makes_no_sense_changes_nothing(world, p, d, right, garbled):
    def garble(message):
        if right in message:
            (d if b"Found" in message else p).node._host.driver.callbacks.receive(message.replace(right, garbled))

    world._impl.control_plane.interceptor = garble
    p.sends("a", [1])
    d.receives("a", [5], p).wait(1)
    assert p.node.dropped().get("unreadable", 0) + d.node.dropped().get("unreadable", 0) == 1


@each_transport
def test_a_late_success_does_not_revive_a_closed_room(world, p, d):
    MessageInterceptor(world).delay("Sent", 0.5)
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


@each_transport
def test_d_restarts_and_opens_a_waiting_rooms_id_for_another_request(world, p, d):
    p.sends(1, [1], request="first")
    world.inject(Crash(nodes=["d"], for_s=1))
    world.run(2)
    with pytest.raises(TransferError, match="for request 'first', the receiver for 'second'"):
        d.receives(1, [5], p, request="second").wait()
    assert not d.holds([5], p, [1])


@each_transport
def test_a_second_receiver_is_turned_away_and_the_first_goes_on(world, p, d):
    sending, first = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    second = Side(world, "intruder").receives("a", [5, 6], p)
    second.wait_releasable(1)
    sending.send([2])
    first.wait(1)
    assert second.failure.code == "id_clash"


# Blocking


@each_transport
def test_a_frozen_peer_delays_only_its_own_rooms(world, p, d):
    frozen = Side(world, "frozen")
    p.sends("a", [1])
    frozen.receives("a", [5], p)
    world.run(50e-6)
    world.inject(Pause(nodes=["frozen"]))
    p.sends("b", [2])
    d.receives("b", [5], p).wait(0.001)


@each_transport
def test_a_long_stream_of_chunks_outlasts_the_deadline_for_any_one_of_them(world, p, d):
    deadlines = Deadlines(queued=10, progress=1)
    sending, receiving = p.sends("a", [], last=False), d.receives("a", range(8), p, deadlines=deadlines)
    for block in range(8):
        world.run(4)
        sending.send([block], last=block == 7)
    receiving.wait(1)


# The log


@each_transport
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
