"""Scenarios for the edges that random faults seldom or never reach. `tests/edges.txt` says which each must take."""

from contextlib import suppress

import msgspec
import numpy as np
import pytest
from clusters import add_worker, manual_cluster, states, submit_request
from sim_helpers import FAILED, MessageInterceptor, Ranks

from kvratchet.events.codec import decode_envelope
from kvratchet.fsm.room.sender_data import SenderData
from kvratchet.runtime import (
    BarrierError,
    BarrierLeader,
    BarrierMember,
    Deadlines,
    Router,
    Shard,
    WorkerError,
    WorkerGroup,
    serve_commands,
)
from kvratchet.sim import Crash, Partition, Shutdown, SlowWrites, World


def lose_all_but_heartbeats(world):
    """From now on, peers stay alive to each other, but never get an answer."""

    def intercept(message):
        return None if msgspec.msgpack.decode(decode_envelope(message).event)["@"] in ("Ping", "Pong") else ()

    world._impl.control_plane.interceptor = intercept


def open_entities(node, *machines):
    return [entity for name in machines for entity in node._host.engine.stores[name].open.values()]


def router_on(world):
    router = Router(world.node("f"), coordinator=world.address("r"))
    world.run(0.01)
    return router


# Requests


@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_stops_repeating_an_outcome_that_nobody_acknowledges(fails):
    with manual_cluster("u", attempt_timeout=700, stall_timeout=1e6) as (world, coordinator, workers):
        submit_request(coordinator)
        [job] = workers["u"].changes(1)
        lose_all_but_heartbeats(world)
        job.fail("out of memory") if fails else job.finish()
        world.run(599)
        assert open_entities(world.node("u"), "assignment")
        world.run(2)
        assert not open_entities(world.node("u"), "assignment")


@pytest.mark.parametrize("fails", [False, True])
def test_a_coordinator_stops_repeating_an_outcome_that_nobody_acknowledges(fails):
    with manual_cluster("u", attempt_timeout=10) as (world, _, _):
        request = submit_request(router_on(world))
        attempt = request.next_attempt(1)
        if not fails:
            interceptor = MessageInterceptor(world)
            interceptor.lose("Cancel", times=200)
            interceptor.lose("Standing", times=200)
            attempt.finish()
        else:
            lose_all_but_heartbeats(world)
        world.run(599)
        assert len(open_entities(world.node("r"), "request", "attempt")) == 2
        world.run(15)
        assert not open_entities(world.node("r"), "request", "attempt")
        world.inject(Shutdown(nodes=["f", "u"]))


def test_a_router_stops_withdrawing_a_request_that_its_coordinator_never_hears_of():
    with manual_cluster() as (world, _, _):
        router = router_on(world)
        lose_all_but_heartbeats(world)
        submit_request(router).cancel()
        world.run(599)
        assert open_entities(world.node("f"), "router_booking")
        world.run(2)
        assert not open_entities(world.node("f"), "router_booking")


def test_a_coordinator_forgets_a_dropped_worker_and_router_that_never_come_back():
    with manual_cluster("u") as (world, _, _):
        router_on(world)
        world.inject(Partition(nodes=["r"]))
        world.run(3000)
        assert len(open_entities(world.node("r"), "worker", "router")) == 2
        world.run(1000)
        assert not open_entities(world.node("r"), "worker", "router")


def test_a_worker_that_never_confirms_its_welcome_is_dropped():
    with manual_cluster() as (world, coordinator, _):
        MessageInterceptor(world).lose("Update", times=11)
        add_worker(world, "u")
        assert states(coordinator) == {"u": "initial"}
        world.run(60)
        assert "worker        -> failed       Expired after_s=60.0" in world.story("u")


def test_a_paused_worker_that_stalls_on_its_last_work_becomes_abnormal():
    with manual_cluster("u", stall_timeout=10) as (world, coordinator, workers):
        submit_request(coordinator)
        world.run(1)
        workers["u"].pause()
        world.run(20)
        assert states(coordinator) == {"u": "abnormal"}


def test_load_can_be_released_while_decoding_and_the_last_token_has_a_deadline():
    with manual_cluster("u", attempt_timeout=10) as (world, coordinator, _):
        request = submit_request(coordinator, assign=False)
        request.attempt.first_token()
        assert request.attempt.release("union").outcome == "applied"
        world.run(11)
        assert "waited 10 s for the last token" in request.failure.message


@pytest.mark.parametrize("remote", [False, True])
def test_output_from_an_old_attempt_fails_a_request_whose_next_attempt_has_output_too(remote):
    with manual_cluster("u") as (world, coordinator, _):
        request = submit_request(router_on(world) if remote else coordinator, assign=False)
        (first := request.next_attempt(1)).fail("no answer")
        request.next_attempt(1).first_token()
        world.run(1)
        first.first_token()
        assert request.failure.code == "output_began"


def test_a_router_may_report_output_that_its_worker_has_reported_already():
    with manual_cluster("u") as (world, _, workers):
        request = submit_request(router_on(world))
        [job] = workers["u"].changes(1)
        job.first_token()
        assert request.wait_first_token(1).first_token().wait(1) == "repeat"
        job.finish(b"done")
        assert request.wait(1) == b"done"


@pytest.mark.parametrize("state", ["backing_off", "queued"])
def test_output_from_an_attempt_that_has_just_failed_ends_the_retries(state):
    with manual_cluster("u", backoff=1) as (world, _, workers):
        request = submit_request(router_on(world), assign=False)
        workers["u"].pause()
        (attempt := request.next_attempt(1)).fail("no answer")
        world.run(0.5 if state == "backing_off" else 2)
        assert request.state == state
        attempt.first_token()
        world.run(1)
        assert request.failure.code == "output_began"


def test_a_router_hears_of_a_failure_while_its_request_backs_off():
    with manual_cluster("u", backoff=1, queue_timeout=1) as (world, _, workers):
        request = submit_request(router_on(world), assign=False)
        workers["u"].pause()
        request.next_attempt(1).fail("no answer")
        world.run(0.5)
        world.inject(Partition(nodes=["f"], for_s=2))
        world.run(10)
        assert request.failure.code == "deadline"


# Rooms


@pytest.mark.parametrize("peer_leaves", [False, True])
def test_a_sender_between_chunks_fails_at_its_deadline_or_when_its_peer_leaves(world, p, d, peer_leaves):
    sending, _ = p.sends("a", [1], last=False, deadlines=Deadlines(queued=3)), d.receives("a", [5, 6], p)
    world.run(1)
    if peer_leaves:
        MessageInterceptor(world).lose("Abort", times=9)
        d.node.close(0)
    world.run(3)
    assert sending.failure.code == ("peer_gone" if peer_leaves else "deadline")


def test_a_failed_sender_stops_telling_a_receiver_that_never_answers(world, p, d):
    sending, receiving = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    lose_all_but_heartbeats(world)
    sending.close()
    world.run(59)
    assert open_entities(p.node, "sender")
    world.run(2)
    assert not open_entities(p.node, "sender")
    receiving.close()


def test_a_receiver_that_has_failed_stops_asking_once_its_source_refuses(world, d):
    room = d.receives("a", [5], Ranks(world, "p"), source_group=7)
    room.close()
    world.run(1)
    assert room.failure.code != "bad_source" and not open_entities(d.node, "receiver")


def test_a_gap_in_the_layers_is_noticed_even_if_only_the_last_messages_arrive(world):
    interceptor, d = MessageInterceptor(world), world.node("d")
    interceptor.lose("Met", times=9)
    interceptor.lose("Writing", times=9)
    world.node("p", world_size=2, stages=2)
    for node in (world.node("p:0"), world.node("p:1")):
        node.sender("a", node.register("kv", [np.ones((4, 8))], shard=Shard(layers=2, first_layer=0))).send([0])
    room = d.receiver("a", d.register("kv", list(np.zeros((2, 4, 8)))), [0], source=world.address("p"))
    world.run(1)
    assert "do not hold each layer" in room.failure.message


def test_a_receiver_does_not_trust_its_only_source_to_have_sent_its_whole_share(world, p, d, monkeypatch):
    monkeypatch.setattr(SenderData, "shares_for", lambda *_: (None,))
    MessageInterceptor(world).lose("Writing", times=9)
    sending, room = p.node.sender("a", p.kv), d.receives("a", [5], p)
    world.run(2)
    sending.send([1])
    world.run(1)
    assert room.failure.code == "layout_mismatch"


def abort_two_slow_writes(world, by_s):
    p, d = Ranks(world, "p"), Ranks(world, "d", size=1)
    for rank, seconds in enumerate(by_s):
        world.inject(SlowWrites(nodes=[f"p:{rank}"], by_s=seconds, for_s=3))
    p.sends("a", [1])
    [room] = d.receives("a", [5], p)
    world.run(3)
    room.abort()
    return p.nodes, d.nodes[0], room


def hold_of(node):
    [hold] = open_entities(node, "hold")
    return hold


@pytest.mark.parametrize(
    ("fences", "after_s", "state"), [(False, 1, "draining"), ("peer", 5.1, "fencing"), (False, 20, "quarantined")]
)
def test_blocks_come_back_only_once_every_writer_is_declared_dead(fences, after_s, state):
    with World(fences=fences, latency_s=0.4) as world:
        writers, d, room = abort_two_slow_writes(world, [50, 50])
        world.run(after_s)
        world.inject(Crash(nodes=["p"]))
        d.declare_dead(writers[0].peer)
        assert hold_of(d).state == state and not room.releasable
        d.declare_dead(writers[1].peer)
        assert room.releasable


def test_one_writer_may_drain_while_both_are_being_cut_off():
    with World(fences="peer", latency_s=0.4) as world:
        (interceptor := MessageInterceptor(world)).delay("Drained", 4.3, sender="p:0")
        interceptor.lose("Drained", times=9)
        _, d, room = abort_two_slow_writes(world, [1.5, 50])
        world.run(5.01)
        assert (hold_of(d).state, len(hold_of(d).data.writers)) == ("fencing", 2)
        world.run(0.35)
        assert (hold_of(d).state, len(hold_of(d).data.writers), room.releasable) == ("fencing", 1, False)


# Peers, barriers and groups


def refuse(node, peer):
    """Do what the control channel does when a peer has another secret. The simulated network has no secrets."""
    node._host.driver.callbacks.refused(peer, "it has another secret")


@pytest.mark.parametrize("silent_s", [0, 7])
def test_a_peer_that_refuses_our_connection_is_retired_at_once(world, p, d, silent_s):
    sending, _ = p.sends("a", [1], last=False), d.receives("a", [5, 6], p)
    world.run(1)
    world.inject(Partition(nodes=["d"], for_s=8))
    world.run(silent_s)
    refuse(p.node, d.node.peer)
    assert sending.poll() is FAILED and not open_entities(p.node, "peer")


def barrier(world, members="a"):
    leader = BarrierLeader(world.node("leader"), "start", list(members))
    return leader, [BarrierMember(world.node(name), "start", leader=world.address("leader")) for name in members]


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_leader_may_release_before_the_arrivals_are_confirmed(world, has_arrived):
    leader, [member] = barrier(world)
    MessageInterceptor(world).lose("Here")
    world.run(0.1)
    if has_arrived:
        member.arrive()
        world.run(0.1)
    leader.release("go")
    if not has_arrived:
        member.arrive()
    assert member.wait(10) == "go"


@pytest.mark.parametrize("fault", [Partition, Crash])
def test_a_barrier_fails_if_a_member_is_lost_before_the_release(world, fault):
    leader, [member] = barrier(world)
    member.arrive()
    leader.wait(1)
    world.inject(fault(nodes=["a"]))
    world.run(10)
    with pytest.raises(BarrierError):
        leader.release()


def test_a_member_fails_if_its_leader_refuses_the_connection(world):
    member = BarrierMember(node := world.node("a"), "start", leader=world.address("leader"))
    refuse(node, world.address("leader"))
    with pytest.raises(BarrierError, match="another secret"):
        member.wait(0)


def test_a_member_stops_withdrawing_from_a_leader_that_never_answers(world):
    _, [member] = barrier(world)
    world.run(1)
    lose_all_but_heartbeats(world)
    member.fail("no weights")
    world.run(599)
    assert open_entities(world.node("a"), "barrier_member")
    world.run(2)
    assert not open_entities(world.node("a"), "barrier_member")
    world.inject(Shutdown(nodes=["leader"]))


def group_of(world, size):
    def serve(node, rank):
        with suppress(WorkerError, BarrierError):
            commands = {"work": lambda: node.sleep(5)}
            serve_commands(
                lambda *_, **__: commands, leader=world.address("leader"), node=node, rank=rank, world_size=size
            )

    for rank in range(size):
        world.spawn(f"rank-{rank}", lambda node, rank=rank: serve(node, rank))
    return WorkerGroup.adopt(world.node("leader"), world_size=size)


def test_a_busy_rank_fails_when_its_leaders_connection_closes(world):
    group = group_of(world, 1)
    with pytest.raises(WorkerError):
        group.call("work", timeout=1)
    world.inject(Crash(nodes=["leader"]))
    world.run(1)
    assert not open_entities(world.node("rank-0"), "group_rank")


@pytest.mark.parametrize("fails", [False, True])
def test_a_leader_stops_dismissing_ranks_that_never_answer(world, fails):
    group = group_of(world, 2)
    lose_all_but_heartbeats(world)
    if fails:
        world.inject(Crash(nodes=["rank-0"]))
    else:
        group.close(0)
    world.run(590)
    assert open_entities(world.node("leader"), "worker_group")
    world.run(20)
    assert not open_entities(world.node("leader"), "worker_group")
    world.inject(Crash(nodes=["leader"], for_s=1))
    world.run(30)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_leader_stops_dismissing_ranks_whose_processes_have_exited(world, is_closed):
    group = group_of(world, 2)
    lose_all_but_heartbeats(world)
    if is_closed:
        group.close(0)
    for rank in range(2):
        assert open_entities(world.node("leader"), "worker_group")
        group._leader.note_exit(rank, "its process exited with status 3")
    assert not open_entities(world.node("leader"), "worker_group")
    world.inject(Crash(nodes=["leader"], for_s=1))
    world.run(30)
