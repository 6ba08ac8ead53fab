"""Worker groups whose ranks raise, are slow or die."""

from contextlib import suppress

import pytest
from sim_helpers import MessageInterceptor

from kvratchet.runtime import BarrierError, BarrierMember, WorkerError, WorkerGroup, serve_commands
from kvratchet.sim import Crash, Pause


class Ranks:
    """Three ranks that note what they run."""

    def __init__(self, world, size=3):
        self.world, self.ran, self.ends = world, [[] for _ in range(size)], {}
        for rank in range(size):
            world.spawn(f"rank-{rank}", lambda node, rank=rank: self._serve(node, rank, size))

    def adopt(self, **options):
        return WorkerGroup.adopt(self.world.node("leader"), **{"world_size": 3} | options)

    def _serve(self, node, rank, size):
        def work(tag, raises=(), takes=None):
            self.ran[rank].append(tag)
            node.sleep((takes or {}).get(rank, 0))
            if rank in raises:
                raise KeyError(f"{tag} on {rank}")
            return tag, rank

        def create(rank, world_size, broken=()):
            if rank in broken:
                raise OSError("no weights")
            return {"work": work}

        try:
            leader = self.world.address("leader")
            self.ends[rank] = serve_commands(create, leader=leader, node=node, rank=rank, world_size=size, timeout=30)
        except (WorkerError, BarrierError) as error:
            self.ends[rank] = error.failure.code


@pytest.fixture
def ranks(world):
    return Ranks(world)


def error_of(group, timeout=60, **arguments):
    with pytest.raises(WorkerError) as caught:
        group.call("work", {"tag": "bad"} | arguments, timeout=timeout)
    return caught.value


def codes(error):
    return {rank: failure.code for rank, failure in error.failures.items()}


def works(group, tag="next"):
    return group.call("work", {"tag": tag}, type=tuple[str, int]) == [(tag, rank) for rank in range(3)]


@pytest.mark.parametrize("fate", [(), (0, 0), (0, 3)], ids=["lost", "repeated", "repeated late"])
@pytest.mark.parametrize("tag", ["Run", "Ran", "Disband", "Left"])
def test_each_rank_runs_each_command_once_and_in_order(world, ranks, tag, fate):
    with ranks.adopt() as group:
        interceptor = MessageInterceptor(world)
        interceptor.delay(tag, *fate, times=2)
        assert all(works(group, name) for name in "abc")
    world.run(5)
    assert ranks.ran == [list("abc")] * 3 and interceptor.caught == [tag] * 2
    assert ranks.ends == dict.fromkeys(range(3))


def test_every_failed_rank_is_reported_and_the_next_command_works(ranks):
    with ranks.adopt() as group:
        error = error_of(group, raises=[0, 2], takes={2: 1})
        assert {rank: (f.type, f.message) for rank, f in error.failures.items()} == {
            0: ("KeyError", "'bad on 0'"),
            2: ("KeyError", "'bad on 2'"),
        }
        assert "in work\n" in error.failures[2].traceback and error.failures[2].traceback.rstrip() in str(error)
        assert works(group)


def test_after_an_exception_the_others_are_awaited_only_briefly(world, ranks):
    with ranks.adopt(grace=2) as group:
        error = error_of(group, raises=[1], takes={0: 40, 2: 40})
        assert (codes(error), error.unfinished) == ({1: "raised"}, (0, 2)) and world.now() < 3


def test_one_deadline_covers_all_ranks_and_a_late_answer_affects_no_later_command(world, ranks):
    with ranks.adopt() as group:
        assert codes(error_of(group, timeout=10, takes={0: 15, 1: 18})) == {0: "deadline", 1: "deadline"}
        assert world.now() == pytest.approx(10, abs=0.01)
        assert works(group)


def test_a_command_that_expires_behind_another_runs_on_no_rank(ranks):
    with ranks.adopt() as group:
        error_of(group, timeout=1, takes={1: 10})
        error = error_of(group, timeout=1, tag="never")
        assert (error.failure.code, codes(error)) == ("not_started", {1: "busy"})
        assert works(group) and ranks.ran == [["bad", "next"]] * 3


@pytest.mark.parametrize("spare_s", [0, 0.0005])
def test_a_command_whose_turn_comes_at_its_deadline_runs_on_no_rank(world, ranks, spare_s):
    with ranks.adopt() as group:
        began = world.now()
        group.call("work", {"tag": "slow", "takes": {1: 4}})
        due = 2 * world.now() - began + spare_s
        error_of(group, timeout=1, takes={1: 4})
        error = error_of(group, timeout=due - world.now(), tag="never")
        assert error.failure.code == "not_started" and world.now() <= due + 1e-6
        assert works(group) and ranks.ran == [["slow", "bad", "next"]] * 3


@pytest.mark.parametrize("spare_s", [1e-5, 0.0005])
def test_a_call_keeps_its_deadline_if_a_rank_raises_just_before_it(world, ranks, spare_s):
    with ranks.adopt() as group:
        began = world.now()
        group.call("work", {"tag": "slow", "takes": {1: 4}})
        due = 2 * world.now() - began + spare_s
        error = error_of(group, timeout=due - world.now(), raises=[1], takes={0: 10, 1: 4})
        assert codes(error) == {1: "raised"} and world.now() == pytest.approx(due, abs=1e-6)


def test_a_call_keeps_a_timeout_of_less_than_a_millisecond(world, ranks):
    with ranks.adopt() as group:
        due = world.now() + 0.0002
        assert error_of(group, timeout=0.0002, takes={0: 10}).failure.code == "deadline"
        assert world.now() == pytest.approx(due, abs=1e-6)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("Here", "10 s ran out before rank 0 of 1 had answered"), ("Report", "rank 0 of 1 did not arrive within 10 s")],
)
def test_a_start_keeps_its_timeout_if_a_rank_joins_late_and_goes_no_further(world, lost, cause):
    leader, interceptor = world.node("leader"), MessageInterceptor(world)
    members = []

    def join(node):
        node.sleep(9)
        members.append(BarrierMember(node, "group", member="rank 0 of 1", leader=world.address("leader")))
        node.sleep(0.5)
        interceptor.lose(lost, times=1000)
        members[0].arrive()

    world.spawn("rank-0", join)
    with pytest.raises(WorkerError, match=cause) as caught:
        WorkerGroup.adopt(leader, world_size=1, timeout=10)
    assert world.now() == pytest.approx(10) and codes(caught.value) == {0: "deadline"}
    with pytest.raises(BarrierError) as told:
        members[0].wait()
    assert told.value.missing == ("rank 0 of 1",)


def test_a_start_keeps_its_timeout_if_a_rank_joins_late_and_sets_up_slowly(world):
    def serve(node):
        node.sleep(9)
        with suppress(WorkerError):
            leader = world.address("leader")
            serve_commands(lambda *_: node.sleep(5) or {}, leader=leader, node=node, rank=0, world_size=1)

    world.spawn("rank-0", serve)
    with pytest.raises(WorkerError) as caught:
        WorkerGroup.adopt(world.node("leader"), world_size=1, timeout=10)
    assert world.now() == pytest.approx(10, abs=0.001) and codes(caught.value) == {0: "deadline"}


def test_a_start_that_lacks_a_rank_does_not_blame_one_that_has_joined(world):
    leader = world.node("leader")
    with (
        suppress(BarrierError),
        BarrierMember(world.node("rank-0"), "group", member="rank 0 of 2", leader=leader.address, timeout=30),
    ):
        with pytest.raises(WorkerError, match="rank 1 of 2 did not join") as caught:
            WorkerGroup.adopt(leader, world_size=2, timeout=10)
        assert codes(caught.value) == {1: "absent"}


def test_a_command_that_reached_some_ranks_before_its_deadline_reaches_the_rest(world, ranks):
    with ranks.adopt() as group:
        MessageInterceptor(world).lose("Run", to="rank-1", times=2)
        assert codes(error_of(group, timeout=0.5)) == {1: "deadline"}
        assert works(group) and ranks.ran == [["bad", "next"]] * 3


def test_a_dead_rank_is_reported_at_once_and_ends_the_group(world, ranks):
    with ranks.adopt() as group:
        world.inject(Crash(nodes=["rank-1"], at_s=1))
        error = error_of(group, takes=dict.fromkeys(range(3), 30))
        assert (codes(error), error.unfinished) == ({1: "lost"}, (0, 2)) and world.now() < 2
        assert codes(error_of(group)) == {1: "lost"}
    assert world.now() < 2
    world.run(30)
    assert ranks.ends == {0: "rank_lost", 2: "rank_lost"}


def test_closing_does_not_wait_for_a_rank_that_has_just_died(world, ranks):
    with ranks.adopt():
        world.inject(Crash(nodes=["rank-1"]))
    assert world.now() < 1


def test_a_rank_that_is_frozen_for_a_while_is_not_lost(world, ranks):
    with ranks.adopt() as group:
        world.inject(Pause(nodes=["rank-2"], for_s=30))
        assert works(group)


@pytest.mark.parametrize("power_cut", [False, True])
def test_ranks_notice_a_dead_leader(world, ranks, power_cut):
    ranks.adopt()
    world.inject(Crash(nodes=["leader"], lose_log_tail=power_cut))
    world.run(62 if power_cut else 1)
    assert ranks.ends == dict.fromkeys(range(3), "peer_retired" if power_cut else "peer_gone")


def test_a_failed_start_is_told_to_the_leader_and_to_every_rank(world, ranks):
    with pytest.raises(WorkerError, match="the group's start failed") as caught:
        ranks.adopt(arguments={"broken": [1, 2]})
    assert {rank: failure.type for rank, failure in caught.value.failures.items()} == {1: "OSError", 2: "OSError"}
    world.run(1)
    assert ranks.ends == dict.fromkeys(range(3), "raised")


def test_ranks_of_a_job_of_another_size_are_not_taken(ranks):
    with pytest.raises(WorkerError) as caught:
        ranks.adopt(world_size=2, timeout=5)
    assert codes(caught.value) == {0: "absent", 1: "absent"}
    assert ranks.ends == dict.fromkeys(range(3), "not_a_member")


def test_closing_fails_the_calls_under_way(world, ranks):
    group, errors = ranks.adopt(), []
    for tag in ("running", "queued"):
        call = lambda tag=tag: errors.append(error_of(group, tag=tag, takes={0: 3}).failure.code)  # noqa: E731
        world._impl.scheduler.spawn(world.node("leader")._host.driver, call)
        world.run(0.1)
    group.close()
    assert errors == ["closed"] * 2 and world.now() < 1
    assert error_of(group).failure.code == "closed" and ranks.ran == [["running"]] * 3


def test_bad_calls_are_named_and_harm_nothing(ranks):
    with ranks.adopt() as group:
        with pytest.raises(WorkerError, match="there is no command 'wrok'; there are work"):
            group.call("wrok")
        with pytest.raises(TypeError, match="arguments cannot be sent"):
            group.call("work", {"tag": object()})
        with pytest.raises(ValueError, match="rank 0's result is not of the expected type"):
            group.call("work", {"tag": "a"}, type=int)
        assert works(group)


def test_a_story_finds_a_command_by_its_request(world, ranks):
    with ranks.adopt() as group, suppress(WorkerError):
        group.call("work", {"tag": "a", "raises": [2]}, request="chat-7")
    assert "KeyError" in world.story("chat-7")
