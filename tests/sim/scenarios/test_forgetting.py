"""A node keeps nothing for ever, whatever its owner leaves undone."""

import gc
import weakref

import pytest
from clusters import manual_cluster, submit_request
from sim_helpers import FAILED, SUCCESS, MessageInterceptor, Side, each_transport, one_sided

from kvratchet.fsm.room import join_filter
from kvratchet.fsm.room.protocol import TOMBSTONE_S
from kvratchet.runtime import RoomExistsError
from kvratchet.runtime.handles import changes
from kvratchet.sim import FailWrites, World

MIB = 2**20


def open_entities(side):
    return sum(len(store.open) for store in side.node._host.engine.stores.values())


@each_transport
def test_rooms_whose_handles_are_dropped_run_to_their_end_and_are_forgotten(world, p, d):
    p.sends("a", [1])
    d.receives("a", [5], p)
    p.sends("never met", [2])
    gc.collect()
    world.run(200)
    assert d.holds([5], p, [1]) and (d.node.status("a"), p.node.status("never met")) == (SUCCESS, FAILED)
    assert open_entities(p) == open_entities(d) == 0
    with pytest.raises(RoomExistsError):
        d.receives("a", [5], p)
    world.run(TOMBSTONE_S)
    p.sends("a", [3])
    d.receives("a", [5], p).wait()


def test_whether_handles_are_kept_makes_no_difference_to_a_simulation():
    def story(kept):
        with World() as world:
            p, d = Side(world, "p"), Side(world, "d")
            kept([p.sends("a", [1]), d.receives("a", [5], p)])
            gc.collect()
            world.run(1)
            return world.story("a")

    assert story([].append) == story(len) and story(len).count("ended as success") == 2


@pytest.mark.parametrize("after_s", [1, 2 * TOMBSTONE_S])
def test_a_handle_that_is_kept_goes_on_answering_and_can_still_be_aborted(world, p, d, after_s):
    p.node.sender("a", p.kv).send([1], metadata=b"token")
    room = d.receives("a", [5], p)
    world.run(after_s)
    assert (room.poll(), room.metadata, d.node.changes()) == (SUCCESS, b"token", [room])
    d.receives("another", None, p).close()  # This step evicts the tombstones that are due.
    d.node.changes()
    room.abort("on second thoughts")
    assert (room.poll(), room.failure.message, d.node.changes()) == (FAILED, "on second thoughts", [room])


def test_the_first_agreement_covers_a_room_that_has_already_ended(world, p, d):
    p.sends("a", [1])
    d.receives("a", [5], p)
    world.run(1)
    assert [(agreed.id, agreed.status) for agreed in d.node.agree()] == [("a", SUCCESS)]


@pytest.mark.parametrize(("waits", "most"), [(True, 4), (False, 16)], ids=["waited for", "dropped"])
def test_a_program_that_never_asks_for_changes_keeps_few_results_and_little_metadata(waits, most, monkeypatch):
    monkeypatch.setattr(changes, "UNREAD_BYTES", 16 * MIB)
    with manual_cluster("u") as (world, coordinator, workers):
        p, d, requests, rooms = Side(world, "p"), Side(world, "d"), weakref.WeakSet(), weakref.WeakSet()
        for number in range(24):
            requests.add(request := submit_request(coordinator, number))
            workers["u"].changes(1)[-1].finish(bytes(MIB))
            p.node.sender(number, p.kv).send([1], metadata=bytes(MIB))
            rooms.add(room := d.receives(number, [5], p))
            world.run(0.1)
            workers["u"].changes()
            if waits:
                assert request.wait() == bytes(MIB) and room.wait() is None
        gc.collect()
        assert len(requests) == most and len(d.node.changes()) == len(d.node.agree()) == most


@one_sided
def test_a_sender_that_has_forgotten_which_writes_failed_still_calls_none_of_them_drained(world, p, d, monkeypatch):
    monkeypatch.setattr(join_filter, "MAX_TICKETS_IN_DOUBT", 2)
    world.inject(FailWrites(nodes=["p"], for_s=1))
    for block in range(6):
        p.sends(block, [block])
    rooms = [d.receives(block, [block], p) for block in range(6)]
    world.run(TOMBSTONE_S + 60)
    assert len(p.node._rooms._join_filter._in_doubt) == 2 and not any(room.releasable for room in rooms)

    MessageInterceptor(world).lose("Drained", times=1000)
    later = d.receives("later", [9], p)
    world.run(1)
    later.abort()
    world.run(TOMBSTONE_S + 60)
    world._impl.control_plane.interceptor = None
    world.run(10)
    assert later.releasable
