"""Workers' statuses, instances and health."""

import numpy as np
import pytest
from clusters import add_worker, assigned, cluster, loads, manual_cluster, states, submit_request
from sim_helpers import MessageInterceptor, Ranks, Side

from kvratchet.runtime import Coordinator, Device, RequestError, Status, Worker
from kvratchet.sim import Crash, FailLog, Hang, Partition, Pause, SlowWrites, World


def info(coordinator, name):
    return next(worker for worker in coordinator.workers() if worker.name == name)


def test_a_worker_goes_through_every_status_and_gets_work_only_while_normal():
    with manual_cluster() as (world, coordinator, _):
        seen = []

        def look():
            world.run(0.01)
            with submit_request(coordinator, len(seen), assign=False) as request:
                seen.append((states(coordinator).get("u"), request.state == "running"))

        MessageInterceptor(world).lose("Update")
        worker = add_worker(world, "u", started=False)
        look()
        world.run(1)
        look()
        for change in [worker.start, worker.pause, worker.resume, lambda: worker.report_trouble("it is hot")]:
            change()
            look()
        assert info(coordinator, "u").reason == "it is hot"
        worker.report_trouble(None)
        world.run(0.01)
        last = submit_request(coordinator, "last")
        worker.drain()
        look()
        worker.changes()[-1].finish()
        look()
        assert last.state == "done" and worker.stopped
        statuses = ["initial", "wait2start", "normal", "paused", "normal", "abnormal", "draining", None]
        assert seen == [(status, status == "normal") for status in statuses]


def test_a_worker_that_cannot_hear_its_coordinator_is_never_alive():
    with manual_cluster() as (world, coordinator, _):
        world.node("u")
        world.inject(Partition(nodes=["u"], direction="in"))
        worker = add_worker(world, "u")
        request = submit_request(coordinator)
        world.run(30)
        assert states(coordinator) == {"u": "initial"} and request.state == "queued" and not worker.registered


def test_a_workers_changes_may_arrive_in_any_order():
    with manual_cluster("u") as (world, coordinator, workers):
        MessageInterceptor(world).delay("Update", 0.5)
        workers["u"].pause()
        workers["u"].resume()
        world.run(2)
        assert states(coordinator) == {"u": "normal"}


def test_a_restart_is_a_new_incarnation_and_inherits_no_load():
    with manual_cluster("u", backoff=5) as (world, coordinator, _):
        first = submit_request(coordinator, assign=False).attempt
        world.inject(Crash(nodes=["u"], for_s=0.1))
        world.run(0.2)
        add_worker(world, "u")
        world.run(2)
        assert loads(coordinator) == {"u": 0} and not first.active
        second = submit_request(coordinator, "b", assign=False)
        assert first.release("union").outcome == "repeat" and loads(coordinator)["u"] and second.attempt.active


def test_addresses_ports_and_devices_reach_the_coordinator_and_outlast_a_new_registration():
    with manual_cluster() as (world, coordinator, _):
        worker = add_worker(world, "u", host="10.0.0.7", port=8000, management_port=8001, devices=[Device(0, rank=4)])
        added = Device(1, rank=5, ip="10.1.0.7", super_id=9)
        assert [worker.add_device(added), worker.add_device(added)] == ["applied", "repeat"]
        assert [worker.remove_device(0), worker.remove_device(0)] == ["applied", "unknown"]
        with pytest.raises(ValueError, match="device 1 is already there"):
            worker.add_device(Device(1))
        world.inject(Partition(nodes=["u"], for_s=100))
        world.run(120)
        endpoint = submit_request(coordinator).attempt.workers["union"]
        assert (endpoint.host, endpoint.port, endpoint.management_port) == ("10.0.0.7", 8000, 8001)
        assert info(coordinator, "u").devices == (added,)


def test_an_instance_serves_only_with_its_followers_and_a_lost_one_takes_its_attempts():
    with manual_cluster(backoff=1) as (world, coordinator, _):
        add_worker(world, "u", followers=1)
        request = submit_request(coordinator, assign=False)
        assert request.state == "queued" and "1 of its 1 followers" in info(coordinator, "u").reason
        follower = add_worker(world, "u-helper", instance="u", endpoint_id=1, headless=True)
        assert assigned(request) == ["u"] and not info(coordinator, "u:1").serving
        follower.pause()
        world.run(0.01)
        assert request.state == "running" and not info(coordinator, "u").serving
        world.inject(Crash(nodes=["u-helper"]))
        world.run(7)
        assert request.attempt is None and not any(loads(coordinator).values())


def test_a_draining_follower_stays_until_its_instance_is_idle():
    with manual_cluster() as (world, coordinator, _):
        add_worker(world, "u", followers=1)
        follower = add_worker(world, "u-helper", instance="u", endpoint_id=1, headless=True)
        request = submit_request(coordinator, assign=False)
        follower.drain()
        world.run(5)
        assert not follower.stopped and request.attempt.finish().outcome == "applied"
        assert follower.changes(timeout=None) == [] and follower.stopped


@pytest.mark.parametrize("groups", [1, 2])
def test_a_nodes_ranks_are_an_instance_and_followers_open_the_rooms_that_their_leader_names(groups):
    with manual_cluster(policy="round-robin") as (world, coordinator, _):
        p, d = Ranks(world, "p", 2 * groups, groups=groups), Ranks(world, "d")
        prefills = [Worker(node, "prefill", coordinator=world.address("r")) for node in p.nodes]
        decodes = [Worker(node, "decode", coordinator=world.address("r")) for node in d.nodes]
        world.run(1.1)
        assert [w.name for w in coordinator.workers() if w.serving] == ["d:0", "p:0", "p:2"][: 1 + groups]
        for block in range(groups):
            request = submit_request(coordinator, block)
            leader = request.attempt.workers["prefill"].id
            sending, receiving = prefills[leader].changes(1)[-1], decodes[0].changes(1)[-1]
            sending.sender(p.kv[leader]).send([3])
            p.nodes[leader + 1].sender(pool=p.kv[leader + 1], **sending.sender_args).send([3])
            receiving.receiver(d.kv[0], [block])
            d.nodes[1].receiver(pool=d.kv[1], blocks=[block], **receiving.receiver_args).wait(1)
            receiving.incoming.wait(1)
            assert np.array_equal(np.concatenate([memory[block] for memory in d.memory]), p.whole[3])
            receiving.finish()
            request.wait(1)
            world.run(1)
            for worker in prefills + decodes:
                worker.changes()


def test_a_worker_whose_engine_hangs_turns_abnormal_hands_over_its_work_and_serves_again_when_it_moves():
    with cluster(prefills=2, stall_timeout=8) as (world, coordinator):
        request = submit_request(coordinator)
        world.inject(Hang(nodes=[hung := assigned(request, "prefill")], for_s=60))
        request.wait(15)
        assert request.attempts == 2 and "no progress() for 8 s" in info(coordinator, hung).reason
        world.run(40)
        assert states(coordinator) == {"p0": "normal", "p1": "normal", "d0": "normal", hung: "abnormal"}
        world.run(15)
        assert states(coordinator)[hung] == "normal"


def test_a_loop_that_takes_its_assignments_and_gets_nowhere_is_stalled_too():
    with manual_cluster("u", stall_timeout=8, retries=0) as (world, coordinator, workers):
        request = submit_request(coordinator)
        while request.ended_at is None:
            workers["u"].changes(0.1)
        assert request.failure.code == "stalled" and 8 <= world.now() < 13
        workers["u"].changes(1)
        world.run(5)
        assert states(coordinator) == {"u": "abnormal"}
        workers["u"].progress()
        world.run(1.1)
        assert states(coordinator) == {"u": "normal"}


@pytest.mark.parametrize("assign", [True, False])
def test_a_worker_that_is_idle_slow_or_waiting_for_another_is_not_stalled(assign):
    with manual_cluster("p", "d", "u", stall_timeout=8) as (world, coordinator, workers):
        request = submit_request(coordinator, assign=assign)
        if assign:
            workers["d"].changes(1)[0].receiver(Side(world, "d").kv, [0])
        for _ in range(12):
            workers["p"].progress()
            world.run(7)
        assert request.attempts == 1 and set(states(coordinator).values()) == {"normal"}


def test_a_pause_of_the_coordinator_counts_as_nobodys_stall():
    with manual_cluster("u", stall_timeout=8) as (world, coordinator, _):
        request = submit_request(coordinator)
        world.run(3)
        world.inject(Pause(nodes=["r"], for_s=30))
        world.run(32)
        assert request.attempts == 1 and states(coordinator) == {"u": "normal"}


def test_a_worker_whose_log_fails_is_abnormal_until_it_is_written_again():
    with manual_cluster("u") as (world, coordinator, _):
        world.inject(FailLog(nodes=["u"], for_s=10))
        world.run(3)
        assert (states(coordinator), info(coordinator, "u").reason) == ({"u": "abnormal"}, "its log cannot be written")
        world.run(10)
        assert states(coordinator) == {"u": "normal"}


@pytest.mark.parametrize(("blocks", "state"), [(8, "normal"), (9, "abnormal")])
def test_a_worker_with_over_half_of_a_pool_in_quarantine_is_abnormal_until_that_clears(blocks, state):
    with World(fences=False) as world:
        coordinator, p, d = Coordinator(world.node("r")), Side(world, "p"), Side(world, "d")
        add_worker(world, "d")
        world.inject(SlowWrites(nodes=["p"], by_s=100))
        p.sends("a", range(blocks))
        room, writer = d.receives("a", range(blocks), p), p.node.peer
        world.inject(Crash(nodes=["p"], at_s=1))
        world.run(20)
        assert room.poll() is Status.FAILED and states(coordinator) == {"d": state}
        d.node.declare_dead(writer)
        world.run(2)
        assert states(coordinator) == {"d": "normal"}


def test_a_worker_that_left_unheard_is_found_out_though_its_node_still_answers():
    with manual_cluster("u", stall_timeout=1e6, retries=0) as (world, coordinator, workers):
        request = submit_request(coordinator, assign=False)
        MessageInterceptor(world).lose("Leave", times=11)
        workers["u"].close()
        with pytest.raises(RequestError, match="worker_stopped"):
            request.wait(130)
        assert world.now() > 60 and not coordinator.workers()


def test_a_failure_after_the_first_token_is_not_retried_even_if_the_report_of_that_token_is_lost():
    with manual_cluster("u0", "u1") as (world, coordinator, workers):
        request = submit_request(coordinator)
        [job] = workers[assigned(request, "union")].changes(1)
        MessageInterceptor(world).lose("Producing")
        job.first_token()
        job.fail("out of memory")
        with pytest.raises(RequestError, match="out of memory"):
            request.wait(5)


def test_a_follower_that_is_back_before_it_is_missed_takes_the_old_attempts_and_spares_the_new():
    with manual_cluster(retries=0) as (world, coordinator, _):
        add_worker(world, "u", followers=1)
        add_worker(world, "u-first", instance="u", endpoint_id=1, headless=True)
        old = submit_request(coordinator, assign=False)
        world.inject(Crash(nodes=["u-first"]))
        add_worker(world, "u-second", instance="u", endpoint_id=1, headless=True)
        new = submit_request(coordinator, "b", assign=False)
        add_worker(world, "u-spare", instance="u", endpoint_id=2, headless=True, started=False).close()
        world.run(70)
        assert (old.failure.code, new.state) == ("peer_silent", "running")


def test_p_has_sent_and_finished_and_d_refuses_so_p_frees_its_blocks_at_once():
    with manual_cluster("p", "d") as (world, coordinator, workers):
        submit_request(coordinator)
        [sending], [receiving] = workers["p"].changes(1), workers["d"].changes(1)
        sending.sender(Side(world, "p").kv).send([0])
        sending.finish()
        world.run(0.01)
        assert not sending.active and loads(coordinator)["p"] == 8
        receiving.fail("too long", retry=False)
        sending.outgoing.wait_releasable(0.003)


def test_a_prefill_worker_that_takes_no_embeddings_until_decode_has_blocks_is_not_stalled():
    with manual_cluster("e", "p", "d", stall_timeout=8) as (world, coordinator, workers):
        request, (e, p, d) = submit_request(coordinator, images=[(1, 1)]), (Side(world, name) for name in "epd")
        workers["e"].changes(1)[0].sender(e.kv)
        [job] = workers["p"].changes(1)
        job.receiver(p.kv), job.sender(p.kv)
        workers["d"].changes(1)[0].receiver(d.kv)
        for _ in range(5):
            workers["d"].progress()
            world.run(7)
        assert request.attempts == 1 and set(states(coordinator).values()) == {"normal"}


def test_clients_that_give_up_first_do_not_hide_a_stall():
    with manual_cluster("u") as (world, coordinator, _):
        for id in range(4):
            with submit_request(coordinator, id):
                world.run(50)
            world.run(20)
        assert states(coordinator) == {"u": "abnormal"}


def test_a_worker_that_cannot_show_progress_gets_ever_rarer_chances():
    with manual_cluster("u", stall_timeout=8, retries=100, backoff=0, queue_timeout=1000) as (world, coordinator, _):
        request, times = submit_request(coordinator, assign=False), []
        for _ in range(4):
            request.next_attempt()
            times.append(world.now())
        assert [round(pause) for pause in np.diff(times)] == [10 + 8, 10 + 16, 10 + 32]


def test_a_story_finds_a_worker_by_its_own_name():
    with manual_cluster() as (world, _, _):
        add_worker(world, "u", instance="first")
        add_worker(world, "u", instance="second").pause()
        world.run(1)
        assert "paused" in world.story("second") and "normal" in (first := world.story("first"))
        assert "paused" not in first


def test_a_hang_that_ended_just_short_of_a_stall_is_not_held_against_the_next_request():
    with manual_cluster("u", stall_timeout=8) as (world, coordinator, workers):
        with submit_request(coordinator, "during the hang"):
            world.run(8.5)
        world.run(4)
        workers["u"].changes()
        world.run(4)
        request = submit_request(coordinator, "after it")
        world.run(4)
        assert (states(coordinator), request.attempts) == ({"u": "normal"}, 1)


@pytest.mark.parametrize("has_recovered", [True, False])
def test_a_worker_that_nearly_stalled_before_it_was_idle_has_until_the_next_probe(has_recovered):
    with manual_cluster("u", stall_timeout=8) as (world, coordinator, workers):
        with submit_request(coordinator, "during the hang", assign=False):
            world.run(8.5)
        world.run(9)
        MessageInterceptor(world).delay("Pulse", 0, 0.1)
        with submit_request(coordinator, "after it", assign=False) as request:
            world.run(1)
            assert (states(coordinator), request.state) == ({"u": "normal"}, "running")
            if has_recovered:
                workers["u"].progress()
        world.run(2)
        assert states(coordinator) == {"u": "normal" if has_recovered else "abnormal"}


@pytest.mark.parametrize("stall_s", [5, 8, 10, 30, 125])
@pytest.mark.parametrize("hangs_at", [0.1, 2.1, 3.1])
def test_a_stall_is_found_in_time_though_no_client_stays_for_long(stall_s, hangs_at):
    with manual_cluster("u", stall_timeout=stall_s) as (world, coordinator, workers):
        world.run(hangs_at)
        workers["u"].progress()
        for id in range(3 * stall_s):
            with submit_request(coordinator, id, assign=False):
                world.run(0.5)
        assert states(coordinator) == {"u": "abnormal"}
