"""Rooms of several ranks, and how those ranks agree."""

import re

import numpy as np
import pytest
from sim_helpers import FAILED, SUCCESS, MessageInterceptor, Ranks, each_transport, one_sided

from kvratchet.runtime import Deadlines, RoomExistsError, Shard, Status, TransferError
from kvratchet.sim import Crash, FaultPlan, InvariantError, Pause, Skew, SlowWrites, World


@pytest.fixture
def p(world):
    return Ranks(world, "p", 1)


@pytest.fixture
def d(world):
    return Ranks(world, "d", 2)


def statuses(rooms):
    return [room.poll() for room in rooms]


# Reuse


@one_sided
def test_two_d_ranks_abort_while_a_chunk_is_in_flight_and_both_are_answered_after_it_ends(world, p, d):
    world.inject(SlowWrites(nodes=["p"], by_s=3))
    rooms = p.sends("a", [1]) + d.receives("a", [5], p)
    world.run(1)
    for room in rooms[1:]:
        room.abort()
    world.run(1.9)
    assert statuses(rooms) == [FAILED] * 3 and not any(room.releasable for room in rooms)
    world.run(0.2)
    assert all(room.releasable for room in rooms)


def test_one_of_two_receivers_has_its_bytes_and_ps_blocks_stay_held_for_the_other(world, p, d):
    [sending], receiving = p.sends("a", [], last=False), d.receives("a", [5], p)
    world.run(1)
    world.inject(Pause(nodes=["d:1"], for_s=2))
    sending.send([1])
    world.run(1)
    assert np.array_equal(d.memory[0][5], p.whole[1, :1]) and not sending.releasable
    sending.wait(2)
    assert statuses(receiving) == [SUCCESS] * 2


# Rank split


def test_a_deadline_falls_between_two_ranks_clocks_and_both_drop_the_room_at_the_same_step():
    with World(faults=FaultPlan(faults=(Skew(nodes=["d:1"], by_s=7200),))) as world:
        p, d = Ranks(world, "p", 2), Ranks(world, "d", 2)
        rooms = d.receives("a", [5], p, on=[0], deadlines=Deadlines(meet=10))
        world.run(0.5)
        rooms += d.receives("a", [5], p, on=[1], deadlines=Deadlines(meet=10))
        world.run(9.4)
        assert d.agree() == [("a", Status.BOOTSTRAPPING, False)]
        world.run(0.2)
        assert statuses(rooms) == [FAILED, Status.BOOTSTRAPPING]
        assert d.agree() == [("a", FAILED, False)] and rooms[1].failure == rooms[0].failure
        world.run(0.1)
        assert (d.agree(), d.agree()) == ([("a", FAILED, True)], [])


def test_data_reaches_both_ranks_and_metadata_only_one_and_neither_commits(world, p, d):
    MessageInterceptor(world).lose("Sent", to="d:1", times=100)
    p.sends("a", [1])
    rooms = d.receives("a", [5], p)
    world.run(1)
    assert np.array_equal(np.concatenate(d.memory, 1)[5], p.whole[1])
    assert statuses(rooms) == [SUCCESS, Status.TRANSFERRING] and d.agree() == [("a", Status.TRANSFERRING, False)]
    world.inject(Crash(nodes=["p"]))
    world.run(10)
    assert d.agree() == [("a", FAILED, True)] and statuses(rooms) == [FAILED, FAILED]


def test_both_d_ranks_succeed_and_ps_late_abort_reaches_only_one_and_both_commit(world, p, d):
    interceptor = MessageInterceptor(world)
    interceptor.lose("Received", times=2)
    interceptor.lose("Abort", to="d:1", times=100)
    [sending] = p.sends("a", [1])
    d.receives("a", [5], p)
    world.run(0.1)
    sending.abort()
    world.run(0.1)
    assert "a peer cannot undo success" in world.story("a") and "Abort" in interceptor.caught
    assert d.agree() == [("a", SUCCESS, True)]


def test_ranks_that_list_their_rooms_in_another_order_or_have_none_still_agree(world, d):
    p = Ranks(world, "p", 2)
    assert d.agree() == []
    for id in (2, 10, "x"):
        p.sends(id, [1])
    for id, block in ((2, 5), (10, 6), ("x", 7)):
        d.receives(id, [block], p, on=[0])
    world.run(1)
    assert d.agree() == [(id, Status.BOOTSTRAPPING, False) for id in (10, 2, "x")]
    for id, block in (("x", 7), (10, 6), (2, 5)):
        d.receives(id, [block], p, on=[1])
    world.run(1)
    assert (d.agree(), d.agree()) == ([(id, SUCCESS, True) for id in (10, 2, "x")], [])


@one_sided
def test_ranks_release_at_the_same_step_though_one_has_its_proof_first(world, d):
    p = Ranks(world, "p", 2)
    world.inject(SlowWrites(nodes=["p:1"], by_s=3))
    p.sends("a", [1])
    rooms = d.receives("a", [5], p)
    world.run(1)
    rooms[0].abort()
    assert d.agree() == [("a", FAILED, False)]
    world.run(1)
    assert rooms[0].releasable and d.agree() == []
    world.run(2)
    assert d.agree() == [("a", FAILED, True)]


@each_transport
def test_a_rank_that_opens_a_room_after_it_has_failed_gets_no_bytes_and_no_second_verdict(world, d):
    p = Ranks(world, "p", 2)
    sending = p.sends("a", [1])
    d.receives("a", None, p, on=[0])[0].abort("too long")
    assert (d.agree(), d.agree()) == ([("a", FAILED, False)], [("a", FAILED, True)])
    [late] = d.receives("a", [5], p, on=[1])
    assert late.failure.message == "too long" and late.releasable
    world.run(1)
    assert statuses(sending) == [FAILED, FAILED] and d.agree() == [] and "Written" not in world.story("a")


def test_a_room_that_one_rank_never_opens_fails_though_it_succeeded_on_the_other(world, d):
    p = Ranks(world, "p", 2)
    p.sends("a", [1])
    [room] = d.receives("a", [5], p, on=[0], deadlines=Deadlines(meet=10))
    room.wait()
    d.agree()
    world.run(11)
    assert d.agree() == [("a", FAILED, False)] and room.failure.message == "ranks [1] did not open the room in time"


def test_an_id_stays_taken_until_its_last_agreement(world, p, d):
    d.agree()
    [room] = d.receives("a", [5], p, on=[0])
    room.close()
    world.run(700)
    with pytest.raises(RoomExistsError):
        d.receives("a", [5], p, on=[0])


def test_a_rank_restarts_and_the_rooms_under_way_fail_on_all(world, p, d):
    d.receives("a", [5], p)
    d.agree()
    world.inject(Crash(nodes=["d:1"], for_s=1))
    world.run(2)
    d.nodes[1] = world.node("d:1")
    assert [d.agree() for _ in range(3)] == [[], [], [("a", FAILED, False)]]
    world.run(1)
    assert d.agree() == [("a", FAILED, True)]


def test_a_rank_restarts_again_while_the_others_are_getting_in_step(world, p, d):
    d.receives("a", [5], p)
    d.agree()
    for _ in range(2):
        world.inject(Crash(nodes=["d:1"], for_s=1))
        world.run(2)
        d.nodes[1] = world.node("d:1")
        assert d.agree() == []
    assert d.agree() == [("a", FAILED, False)]


def test_a_room_of_some_ranks_is_judged_by_those_alone(world, p):
    d = Ranks(world, "d", 4)
    p.sends("a", [1])
    d.receives("a", [5], p, on=[0, 3], ranks=[0, 3])
    world.run(1)
    assert d.agree() == [("a", SUCCESS, True)]


# Finding the ranks


@each_transport
def test_d_refuses_a_request_before_it_has_found_ps_ranks_and_each_of_those_frees(world):
    p, d = Ranks(world, "p", 4), Ranks(world, "d", 1)
    world.run(0.1)
    sending = p.sends("a", [1])
    d.receives("a", None, p)[0].abort("too long")
    world.run(0.001)
    assert [(room.failure.message, room.releasable) for room in sending] == [("too long", True)] * 4


@pytest.mark.parametrize("lost", ["Present", "Find", "Found"])
@pytest.mark.parametrize("source", ["address", "peer"])
def test_d_refuses_a_request_while_its_search_for_ps_ranks_is_held_up_and_each_of_those_frees(world, source, lost):
    (interceptor := MessageInterceptor(world)).lose(lost, times=2)
    p, d = Ranks(world, "p", 2), Ranks(world, "d", 1)
    if lost != "Present":
        world.run(0.1)
    with d.receives("a", None, p, source=getattr(p.nodes[0], source))[0] as receiving:
        receiving.abort("too long")
    sending = p.sends("a", [1])
    world.run(10)
    assert lost in interceptor.caught
    assert [(room.failure and room.failure.message, room.releasable) for room in sending] == [("too long", True)] * 2


@pytest.mark.parametrize("source", ["address", "peer"])
def test_d_refuses_a_request_while_one_of_ps_ranks_is_dead_and_rank_0_frees_at_once(world, source):
    p, d = Ranks(world, "p", 2), Ranks(world, "d", 1)
    [sending] = p.sends("a", [1], on=[0])
    world.inject(Crash(nodes=["p:1"]))
    world.run(15)
    d.receives("a", None, p, source=getattr(p.nodes[0], source))[0].abort("too long")
    world.run(0.001)
    assert (sending.failure.message, sending.releasable) == ("too long", True)


@pytest.mark.parametrize("victim", ["p:0", "p:1", "p"])
def test_a_rank_or_its_leader_restarts_and_is_found_again(world, victim):
    p, d = Ranks(world, "p", 2), Ranks(world, "d", 1)
    world.run(5)
    world.inject(Crash(nodes=[victim], for_s=1))
    world.run(1.1)
    for rank in range(2):
        node = world.node(f"p:{rank}")
        kv = p.kv[rank] if node is p.nodes[rank] else node.register("kv", p.memory[rank], shard=Shard(heads=2, axis=1))
        node.sender("a", kv).send([1])
    d.receives("a", [5], p)[0].wait(3)


def test_a_receiver_waits_for_a_rank_that_has_not_started_and_the_story_names_it(world):
    MessageInterceptor(world).lose("Present", times=3)
    p, d = Ranks(world, "p", 2), Ranks(world, "d", 1)
    p.sends("a", [1])
    d.receives("a", [5], p)[0].wait(10)
    assert "missing=[1]" in world.story("a")


def test_data_parallel_groups_serve_and_agree_apart(world):
    p, d = Ranks(world, "p", 4, groups=2), Ranks(world, "d", 2, groups=2)
    for group in (0, 1):
        p.sends(group, [group], on=[2 * group, 2 * group + 1])
        d.receives(group, [5], p, on=[1 - group], source_group=group)[0].wait(3)
        assert np.array_equal(d.memory[1 - group][5], p.whole[group])
    assert [[agreement.id for agreement in node.agree()] for node in d.nodes] == [[1], [0]]


@pytest.mark.parametrize("groups", [1, 3])
def test_a_receiver_that_does_not_know_the_groups_finds_its_own_by_the_id(world, groups):
    p, d = Ranks(world, "p", 2 * groups, groups=groups), Ranks(world, "d", 1)
    for block, id in enumerate((2**63 - 1, 2**63 - 2, 2**63 - 3)):
        p.sends(id, [block], on=[2 * (id % groups), 2 * (id % groups) + 1])
        d.receives(id, [5], p, source_group="by_id")[0].wait(3)
        assert np.array_equal(d.memory[0][5], p.whole[block])
    with pytest.raises(ValueError, match="by_id"):
        d.receives("a", [5], p, source_group="by_id")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "source_group= must be from 0 to 1 for p, not None"),
        ({"source_group": 2}, "not 2"),
        ({"source": "tcp://p:7001"}, "give the address of its leader, tcp://p:7000"),
    ],
)
def test_a_wrong_source_is_named(world, options, complaint):
    p, d = Ranks(world, "p", 2, groups=2), Ranks(world, "d", 1)
    with pytest.raises(TransferError, match=complaint):
        d.receives("a", [5], p, **options)[0].wait(1)


@pytest.mark.parametrize("first_layers", [(0, 0), (0, 1), (0, 3)], ids=["the same", "overlapping", "with a gap"])
def test_stages_that_do_not_hold_each_layer_once_never_succeed(world, first_layers):
    total = 4 + (first_layers[1] == 3)
    world.node("p", world_size=2, stages=2)
    for rank, first in enumerate(first_layers):
        node = world.node(f"p:{rank}")
        node.sender(
            1, node.register("kv", list(np.ones((2, 4, 8))), shard=Shard(layers=total, first_layer=first))
        ).send([0])
    d = world.node("d")
    with pytest.raises(TransferError, match="do not hold each layer and head once"):
        d.receiver(1, d.register("kv", list(np.zeros((total, 4, 8)))), [0], source=world.address("p")).wait(3)


def test_ranks_that_open_one_id_for_two_requests_get_nothing(world, p, d):
    p.sends("a", [1])
    rooms = d.receives("a", [5], p, on=[0], request="one") + d.receives("a", [5], p, on=[1], request="another")
    world.run(1)
    assert [room.failure.code for room in rooms] == ["request_mismatch"] * 2


def test_a_timeout_and_a_deadline_name_who_is_missing(world):
    MessageInterceptor(world).lose("Present", sender="late", times=100)
    p, d, late, soon = Ranks(world, "p", 2), Ranks(world, "d", 1), Ranks(world, "late", 2), Deadlines(meet=3)
    p.sends("a", [1], on=[0])
    rooms = {
        "for p:1 to open the room": d.receives("a", [1], p, deadlines=soon),
        "for ranks [1] to report to their leader": d.receives("b", [2], late, deadlines=soon),
        "tcp://nobody:1, but nothing has answered": d.receives("c", [3], p, source="tcp://nobody:1", deadlines=soon),
        "for receiving ranks [1] to open the room": d.sends("d", [4], deadlines=soon),
    }
    p.receives("d", [4], d, on=[0])
    world.run(1)
    for text, [room] in list(rooms.items())[:3]:
        with pytest.raises(TimeoutError, match=re.escape(text)):
            room.wait(0)
    world.run(3)
    assert all(text in room.failure.message for text, [room] in rooms.items())


def test_ranks_that_call_agree_unequally_often_are_caught():
    with pytest.raises(InvariantError, match="p:1: it waits in agree"), World() as world:
        world.spawn("p", lambda node: [node.agree() for _ in range(1 + node.rank)], world_size=2)


def test_the_gather_raises_on_one_rank_in_the_deciding_round_and_that_rank_catches_up(world, p, d):
    def gather_and_raise(report):
        d.nodes[1]._host.driver.all_gather(None, report)
        raise TimeoutError

    def rank_1():
        with pytest.raises(TimeoutError):
            d.nodes[1].agree(gather_and_raise)
        for _ in range(3):
            results[1] += d.nodes[1].agree()

    p.sends("a", [1])
    d.receives("a", [5], p)
    world.run(1)
    results = [[], []]
    world._impl.scheduler.spawn(d.nodes[1]._host.driver, rank_1)
    for _ in range(4):
        results[0] += d.nodes[0].agree()
    world.run(1)
    assert [[agreed.status for agreed in each] for each in results] == [[SUCCESS], [SUCCESS]] and d.agree() == []


def test_a_receiver_waits_for_the_successor_of_a_rank_that_is_long_dead(world):
    p, d = Ranks(world, "p", 2), Ranks(world, "d", 1)
    world.inject(Crash(nodes=["p:1"], at_s=1, for_s=20))
    world.run(20)
    p.sends("a", [1], on=[0])
    [room] = d.receives("a", [5], p)
    world.run(2)
    node = world.node("p:1")
    node.sender("a", node.register("kv", p.memory[1], shard=Shard(heads=2, axis=1))).send([1])
    room.wait(5)
