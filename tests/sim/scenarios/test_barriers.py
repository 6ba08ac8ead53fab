"""Barriers whose members are late, stuck, duplicated or dead."""

import msgspec
import pytest
from sim_helpers import MessageInterceptor

from kvratchet.runtime import BarrierError, BarrierLeader, BarrierMember
from kvratchet.sim import Crash, Partition, Pause


class Shape(msgspec.Struct):
    blocks: int


def lead(world, members="ab", **options):
    return BarrierLeader(world.node("leader"), "start", list(members), **options)


def join(world, name, **options):
    return BarrierMember(world.node(name), "start", leader=world.address("leader"), **options)


def arrive(world, name, data=None, **options):
    member = join(world, name, **options)
    member.arrive(data)
    return member


def failure_of(side):
    with pytest.raises(BarrierError) as caught:
        side.wait()
    return caught.value.failure.code, caught.value.missing


@pytest.mark.parametrize("leader_first", [True, False])
def test_typed_data_goes_up_from_every_member_and_then_down(world, leader_first):
    world.node("leader")
    leader = lead(world, type=Shape) if leader_first else None
    members = [arrive(world, name, Shape(size), type=Shape) for name, size in (("a", 3), ("b", 5))]
    world.run(10)
    leader = leader or lead(world, type=Shape)
    assert leader.wait(0.1) == {"a": Shape(3), "b": Shape(5)}
    assert leader.ready() and not any(member.ready() for member in members)
    with pytest.raises(TimeoutError, match="still waits for the others"):
        members[0].wait(1)
    leader.release(Shape(3))
    assert [member.wait(0.1) for member in members] == [Shape(3)] * 2


def test_a_leaders_timeout_names_the_members_that_have_not_arrived(world):
    leader = lead(world, "abc")
    with arrive(world, "a"), join(world, "b"), pytest.raises(TimeoutError, match=r"to join; missing: b, c$"):
        leader.wait(1)


@pytest.mark.parametrize("power_cut", [False, True])
def test_the_arrival_of_a_killed_member_counts_neither_in_its_start_nor_in_the_next(world, power_cut):
    with lead(world) as leader:
        leader.release()
        arrive(world, "a", "old")
        world.run(0.1)
        world.inject(Crash(nodes=["a"], for_s=0.1, lose_log_tail=power_cut))
        b = arrive(world, "b")
        assert failure_of(leader) == failure_of(b) == ("peer_gone", ("a",))
    leader = lead(world)
    arrive(world, "b", "new")
    world.run(10)
    assert not leader.ready()
    arrive(world, "a", "new")
    assert leader.wait() == {"a": "new", "b": "new"}
    leader.release()


def test_a_member_that_never_confirms_its_arrival_fails_it_and_is_named(world):
    leader = lead(world, timeout=10)
    a, b = arrive(world, "a"), arrive(world, "b")
    MessageInterceptor(world).delay("Here", sender="b", times=1000)
    assert failure_of(leader) == failure_of(a) == failure_of(b) == ("deadline", ("b",))


def test_a_member_that_came_before_the_leader_and_was_killed_leaves_nothing_behind(world):
    world.node("leader")
    arrive(world, "a", "old")
    world.run(1)
    world.inject(Crash(nodes=["a"], for_s=1))
    world.run(2)
    leader = lead(world, "a")
    arrive(world, "a", "new")
    assert leader.wait() == {"a": "new"}
    leader.release()


def test_another_generation_does_not_count(world):
    leader = lead(world, generation=2, timeout=10)
    a, b = arrive(world, "a", generation=2), arrive(world, "b", generation=1, timeout=20)
    assert failure_of(leader) == failure_of(a) == ("deadline", ("b",))
    with pytest.raises(BarrierError, match="start@1 failed: no leader at tcp://leader:7000 opened it within 20 s"):
        b.wait()


def test_a_member_that_reports_progress_for_300_s_is_awaited(world):
    leader, a, b = lead(world), arrive(world, "a"), join(world, "b")
    leader.release("go")
    for shard in range(10):
        b.progress(f"loading shard {shard}")
        world.run(30)
    b.arrive()
    assert (a.wait(0.1), b.wait(0.1)) == ("go", "go")


@pytest.mark.parametrize("fault", [Pause, Partition])
def test_a_member_that_goes_silent_fails_it_early_and_is_named(world, fault):
    leader, a, b = lead(world), arrive(world, "a"), join(world, "b")
    world.inject(fault(nodes=["b"], at_s=1, for_s=20))
    assert failure_of(leader) == failure_of(a) == ("peer_silent", ("b",))
    assert world.now() < 8
    world.run(30)
    assert failure_of(b)[0] == "peer_silent"


def test_a_member_that_lives_but_is_stuck_fails_it_with_its_last_progress_report(world):
    leader, a, b = lead(world, timeout=30), arrive(world, "a"), join(world, "b")
    b.progress("loading weights")
    with pytest.raises(BarrierError, match="b gave up: it made no progress for 30 s after 'loading weights'"):
        a.wait()
    assert failure_of(leader) == ("deadline", ("b",))


def test_a_duplicate_and_an_unexpected_member_are_refused_and_change_nothing(world):
    leader, a = lead(world), arrive(world, "a", "first")
    world.run(0.1)
    assert failure_of(arrive(world, "c", "second", member="a")) == ("duplicate", ())
    assert failure_of(arrive(world, "d")) == ("not_a_member", ())
    with pytest.raises(ValueError, match="already open"):
        lead(world)
    arrive(world, "b")
    assert leader.wait()["a"] == "first"
    leader.release(1)
    assert a.wait() == 1


@pytest.mark.parametrize(("power_cut", "within_s"), [(False, 1), (True, 7)])
def test_members_notice_a_dead_leader(world, power_cut, within_s):
    lead(world)
    members = arrive(world, "a"), join(world, "b")
    world.inject(Crash(nodes=["leader"], at_s=0.1, lose_log_tail=power_cut))
    assert all(failure_of(member)[0].startswith("peer_") for member in members) and world.now() < within_s


def test_an_exception_in_one_member_reaches_the_others_and_a_latecomer(world):
    leader, a = lead(world, "abc"), arrive(world, "a")
    with pytest.raises(MemoryError), join(world, "b"):
        raise MemoryError("no room for the weights")
    for side in (leader, a):
        with pytest.raises(BarrierError, match="b gave up: MemoryError: no room for the weights; missing: b, c"):
            side.wait(1)
    assert failure_of(arrive(world, "c"))[0] == "aborted"


@pytest.mark.parametrize("released_early", [False, True])
def test_data_of_the_wrong_type_fails_it_for_all_and_names_the_member(world, released_early):
    leader, a = lead(world, "a", type=Shape), arrive(world, "a", {"blocks": "many"})
    if released_early:
        leader.release()
        world.run(1)
    for side in (leader, a):
        with pytest.raises(BarrierError, match="a's data is not of the expected type"):
            side.wait()


@pytest.mark.parametrize("tag", ["Knock", "Opened", "Report", "Seated", "RollCall", "Here", "Released"])
def test_any_one_message_may_be_lost(world, tag):
    interceptor = MessageInterceptor(world)
    interceptor.lose(tag)
    leader, a, b = lead(world), arrive(world, "a", 1), arrive(world, "b", 2)
    assert leader.wait(3) == {"a": 1, "b": 2}
    leader.release(3)
    assert (a.wait(3), b.wait(3), interceptor.caught) == (3, 3, [tag])


def test_a_leader_can_be_a_member_too(world):
    leader, member = lead(world, ["leader"]), arrive(world, "leader", 1)
    leader.release(2)
    assert (member.wait(1), leader.wait(0)) == (2, {"leader": 1})


@pytest.mark.parametrize(
    ("members", "options", "error"),
    [
        ([], {}, "1 to 4,096 members"),
        (["a", "a"], {}, "names 'a' more than once"),
        (["a"], {"timeout": 0}, "timeout must be a positive"),
        (["a"], {"generation": -1}, "generation must be at least 0"),
    ],
)
def test_bad_settings_are_named(world, members, options, error):
    with pytest.raises(ValueError, match=error):
        lead(world, members, **options)


def test_a_member_that_comes_after_the_release_waits_for_the_next_opening(world):
    lead(world, "a", type=Shape).release(1)
    assert arrive(world, "a", Shape(1)).wait() == 1
    successor = arrive(world, "b", member="a")
    world.run(10)
    lead(world, "a").release(2)
    assert successor.wait() == 2


def test_a_leaders_progress_gives_members_longer_to_join(world):
    leader = lead(world, "a", timeout=10)
    world.run(8)
    leader.progress()
    world.run(8)
    arrive(world, "a", 1)
    assert leader.wait() == {"a": 1}
    leader.release()
