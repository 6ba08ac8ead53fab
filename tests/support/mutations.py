"""Mutations of the real machines: bugs to plant, each with the kinds of violation that should reveal it."""

import dataclasses
import itertools
from contextlib import suppress

from kvratchet.events import LogError
from kvratchet.fsm import FAILED, NO_DEADLINE, STAY, Expired, Submit, edge, ignore, replace
from kvratchet.fsm.cache.allocator import Allocator
from kvratchet.fsm.cache.tiers import Tiers
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.entity_store import EntityStore
from kvratchet.fsm.group.barrier_leader import BARRIER_LEADER, CONFIRMING, BarrierLeaderData
from kvratchet.fsm.group.barrier_protocol import Here
from kvratchet.fsm.group.command import CommandData
from kvratchet.fsm.group.protocol import Run
from kvratchet.fsm.group.rank import BUSY, IDLE, RANK, RankData
from kvratchet.fsm.peer.machine import PeerHeard
from kvratchet.fsm.room import hold, sender_data, sharding
from kvratchet.fsm.room.hold import HOLD
from kvratchet.fsm.room.join_filter import JoinFilter
from kvratchet.fsm.room.protocol import Closed, Drained, Fence, Join, Sent, Writing, hold_key
from kvratchet.fsm.room.receiver import RECEIVER
from kvratchet.fsm.room.receiver_data import ReceiverData
from kvratchet.fsm.room.sender import SENDER
from kvratchet.fsm.room.status_merger import StatusMerger
from kvratchet.fsm.serving import failure_tracker, resumption, worker_index
from kvratchet.fsm.serving.assignment import ASSIGNMENT
from kvratchet.fsm.serving.attempt import UNFINISHED, OutputBegan
from kvratchet.fsm.serving.load_tracker import LoadTracker
from kvratchet.fsm.serving.request import REQUEST
from kvratchet.fsm.serving.router_call import ROUTER_CALL
from kvratchet.fsm.serving.router_request import ROUTER_REQUEST
from kvratchet.fsm.serving.worker import WORKER, Failing, Moving
from kvratchet.fsm.serving.worker_loss import WorkerLossHandler
from kvratchet.fsm.stored_data import StoredData
from kvratchet.runtime import Assignment, WorkerGroup
from kvratchet.runtime.groups import barrier
from kvratchet.runtime.groups.leader import GroupLeader
from kvratchet.runtime.rooms.claims import Claims
from kvratchet.runtime.serving import request as request_handles
from kvratchet.runtime.serving.cache_reports import CacheFollower
from kvratchet.runtime.serving.leader_tracker import LeaderTracker
from kvratchet.runtime.user_machines import UserMachineService
from kvratchet.sim.engines import ModelledEngine
from kvratchet.sim.shared_log import SharedLog

BUGS = {}


def bug(*kinds, seed=0):
    """Register a bug in `BUGS`. `seed` caught it last, and is tried first to save time; any other seed will do."""
    return lambda plant: BUGS.setdefault(plant.__name__, (plant, kinds, seed))


def set_edge(patch, machine, source, event, target, **options):
    patch.setitem(machine.table[source], event, (edge(source, event, target, **options),))


def change_state(patch, machine, name, **changes):
    patch.setitem(machine.states, name, dataclasses.replace(machine.states[name], **changes))


@bug("reuse", seed=16)
def free_on_timeout(patch):
    set_edge(patch, HOLD, "draining", Expired, "released")


@bug("reuse", seed=77)
def a_fence_misses_its_writers(patch):
    patch.setattr(hold, "Fence", lambda ticket, _: Fence(ticket, ()))


@bug("reuse", seed=13)
def free_on_failure(patch):
    set_edge(patch, HOLD, "held", hold.Recall, "released")


@bug("reuse", seed=16)
def free_the_source_under_a_write(patch):
    def release(room):
        yield Submit(HOLD, hold_key(room.key, room.data.ticket), hold.Release("it failed"))

    change_state(patch, SENDER, FAILED, entered=release)


@bug("reuse", seed=13)
def a_failed_write_counts_as_drained(patch):
    for source, target in (("transferring", FAILED), (FAILED, STAY)):
        [row, *_] = SENDER.table[source][sender_data.WriteFailed]
        set_edge(
            patch,
            SENDER,
            source,
            sender_data.WriteFailed,
            target,
            apply=sender_data.SenderData.end_write,
            react=row.react,
        )


@bug("false_success", seed=3)
def success_before_the_last_byte(patch):
    set_edge(patch, RECEIVER, "waiting_for_input", Writing, "success")


@bug("reuse", seed=13)
def no_tombstone(patch):
    change_state(patch, SENDER, FAILED, tombstone=False)


@bug("reuse", seed=16)
def no_ticket_floor(patch):
    patch.setattr(JoinFilter, "_is_stale", lambda *_: False)


@bug("false_success", seed=23)
def no_ticket(patch):
    def is_foreign(room, event):
        return event.sender not in room.sources

    for by_event in RECEIVER.table.values():
        rows = [
            dataclasses.replace(r, when=is_foreign) if r.when is ReceiverData.is_foreign else r for r in by_event[Sent]
        ]
        patch.setitem(by_event, Sent, tuple(rows))


@bug("false_success", seed=38)
def no_check_of_the_request(patch):
    patch.setattr(sender_data, "find_config_mismatch", lambda *_: None)


@bug("false_success", seed=45)
def a_cached_prefix_is_not_skipped(patch):
    joined = sender_data.SenderData.add_join

    def from_the_start(room, join):
        wants = join.destination and tuple(replace(want, start=0) for want in join.destination.wants)
        return joined(room, replace(join, destination=wants and replace(join.destination, wants=wants)))

    for by_event in SENDER.table.values():
        for event, rows in by_event.items():
            patch.setitem(
                by_event,
                event,
                tuple(dataclasses.replace(r, apply=from_the_start) if r.apply is joined else r for r in rows),
            )


@bug("false_success", "reuse", seed=68)
def one_sending_rank_is_enough(patch):
    def all_advance(room, source, step):
        return replace(room, reached=tuple(max(step, reached) for reached in room.reached))

    patch.setattr(ReceiverData, "_advance", all_advance)
    patch.setattr(ReceiverData, "unfilled_pool", lambda _: None)


@bug("false_success", seed=60)
def every_rank_sends_its_first_heads(patch):
    def first_heads(*arguments):
        both = sharding.windows(*arguments)
        return both and (replace(both[0], start=0, stop=both[0].stop - both[0].start), both[1])

    patch.setattr(sender_data, "windows", first_heads)


@bug("rank_split", seed=21)
def a_rank_that_has_not_opened_is_not_waited_for(patch):
    verdict = StatusMerger._verdict
    patch.setattr(StatusMerger, "_verdict", lambda merger, side, count, _: verdict(merger, side, count, []))


@bug("reuse", seed=13)
def the_allocator_does_not_wait_for_rooms(patch):
    patch.setattr(Allocator, "pin", lambda *_: None)
    patch.setattr(Allocator, "unpin", lambda *_: None)


@bug("reuse", seed=4)
def two_rooms_share_a_block(patch):
    patch.setattr(Claims, "first_conflict", lambda *_, **__: None)


@bug("false_success", seed=32)
def surplus_blocks_are_left_out(patch):
    miscount = sender_data.find_count_mismatch
    patch.setattr(
        sender_data,
        "find_count_mismatch",
        lambda pool, want, *sent: miscount(pool, replace(want, ends_request=False), *sent),
    )


@bug("false_success", seed=20)
def a_worker_finishes_without_its_kv(patch):
    patch.setattr(Assignment, "_check_received", lambda *_: None)


def _resuming_at(offset, patch):
    def shifted(task, tokens, *rest):
        return resumption.continuation(task, tokens + offset * (tokens > task.resumed_tokens), *rest)

    patch.setattr(request_handles, "continuation", shifted)


@bug("false_success", seed=3)
def a_resumed_answer_repeats_a_token(patch):
    _resuming_at(-1, patch)


@bug("false_success", seed=3)
def a_resumed_answer_loses_a_token(patch):
    _resuming_at(1, patch)


@bug("false_success", seed=1)
def an_answer_that_is_cut_off_is_not_resumed(patch):
    patch.setattr(request_handles, "can_resume", lambda *_, **__: False)


@bug("stale_peer", "leak", seed=194)
def a_failing_worker_is_never_tried_again(patch):
    patch.setattr(failure_tracker, "Failing", lambda why, _: Failing(why, 10**6))


@bug("load_drift", seed=1)
def double_release(patch):
    follow = LoadTracker.attempt_changed

    def release_twice(tracker, before, after):
        follow(tracker, before, after)
        if before.state in UNFINISHED and after.state == FAILED:
            follow(tracker, before, after)

    patch.setattr(LoadTracker, "attempt_changed", release_twice)


@bug("leak", seed=14)
def a_missing_deadline(patch):
    change_state(patch, SENDER, "bootstrapping", deadline=NO_DEADLINE)


@bug("leak", seed=53)
def a_drain_is_not_heard(patch):
    for source in ("draining", "quarantined"):
        set_edge(patch, HOLD, source, Drained, STAY)


@bug("leak", seed=5)
def an_engine_forgets_the_blocks_of_a_cancelled_request(patch):
    release = ModelledEngine._release
    patch.setattr(ModelledEngine, "_release", lambda engine, s: s.job.failure or release(engine, s))


@bug("leak", seed=96)
def a_healed_worker_stays_abnormal(patch):
    set_edge(patch, WORKER, "abnormal", PeerHeard, STAY)


@bug("stale_peer", seed=3)
def work_goes_to_a_suspect_worker(patch):
    patch.setattr(worker_index, "NORMAL", type("Anything", (), {"__eq__": lambda *_: True})())


@bug("stale_peer", seed=42)
def a_missing_follower_is_overlooked(patch):
    patch.setattr(worker_index.WorkerIndex, "_missing_followers", lambda *_: 0)


@bug("load_drift", "leak", seed=24)
def a_dead_routers_reservations_stay(patch):
    patch.setattr(WorkerLossHandler, "_abandon_requests", lambda *_: ())


@bug("blocking", "leak", seed=1)
def a_release_is_sent_only_once(patch):
    change_state(patch, ROUTER_CALL, "pending", owes=None, entered=ROUTER_CALL.states["pending"].owes)


@bug("false_success", seed=168)
def a_request_is_retried_after_its_output_began(patch):
    for machine in (REQUEST, ROUTER_REQUEST):
        for state in ("queued", "running", "backing_off"):
            patch.setitem(machine.table[state], OutputBegan, (ignore(state, OutputBegan, "planted"),))


@bug("stale_peer", seed=133)
def a_lost_cache_report_is_not_asked_for_again(patch):
    patch.setattr(CacheFollower, "ask_again", lambda _: None)


@bug("stale_peer", seed=25)
def a_stalled_worker_stays_abnormal(patch):
    set_edge(patch, WORKER, "abnormal", Moving, STAY)


@bug("stray_event", seed=156)
def a_late_success_lifts_failed(patch):
    set_edge(patch, RECEIVER, FAILED, Sent, "success")


@bug("blocking", seed=116)
def a_result_is_sent_only_once(patch):
    owes = ASSIGNMENT.states["finished"].owes
    change_state(patch, ASSIGNMENT, "finished", owes=None, entered=owes)


@bug("barrier", seed=166)
def any_generation_counts(patch):
    patch.setattr(barrier, "barrier_id", lambda name, _: name)


@bug("barrier", seed=139)
def arrivals_are_not_confirmed(patch):
    def answer_for_them(entity):
        for seat in entity.data.seats:
            yield Submit(BARRIER_LEADER, entity.key, Here(seat.member, seat.key, sender=seat.peer))

    change_state(patch, BARRIER_LEADER, CONFIRMING, owes=None, entered=answer_for_them)


@bug("barrier", seed=0)
def only_the_lost_are_missing(patch):
    patch.setattr(BarrierLeaderData, "missing", lambda barrier: barrier.lost)


@bug("rank_split", seed=85)
def a_repeated_command_runs_again(patch):
    def is_not_old(rank, run):
        return run.serial >= rank.serial and bool(run.arguments)

    set_edge(patch, RANK, IDLE, Run, BUSY, when=is_not_old, apply=RankData.begin_command)


@bug("rank_split", seed=85)
def a_failed_command_does_not_hold_up_the_next(patch):
    patch.setattr(CommandData, "is_settled", lambda _: True)


@bug("rank_split", seed=70)
def a_group_refuses_every_call_for_its_log(patch):
    def refuse(*_, **__):
        raise LogError("planted")

    patch.setattr(WorkerGroup, "call", refuse)


@bug("false_success", seed=17)
def a_damaged_block_is_a_hit(patch):
    onboarded = Tiers._finish_onboarding
    patch.setattr(Tiers, "_finish_onboarding", lambda tiers, transfer, _: onboarded(tiers, transfer, ()))


@bug("reuse", seed=197)
def a_late_transfer_gives_up_its_blocks(patch):
    patch.setattr(GroupLeader, "is_settled", lambda *_: True)


@bug("leak", seed=17)
def a_failed_transfer_keeps_its_blocks(patch):
    settle = Tiers.settle
    patch.setattr(Tiers, "settle", lambda tiers, transfer, damaged: damaged is None or settle(tiers, transfer, damaged))


@bug("load_drift", seed=31)
def a_resumed_load_tracker_forgets_its_attempts(patch):
    take_over = LoadTracker.take_over
    patch.setattr(LoadTracker, "take_over", lambda tracker, workers, _: take_over(tracker, workers, ()))


@bug("stale_peer", seed=1)
def a_worker_obeys_a_deposed_leader(patch):
    admits = LeaderTracker.accepts
    patch.setattr(LeaderTracker, "accepts", lambda *arguments: admits(*arguments) or True)


@bug("stale_peer", seed=183)
def a_leader_acts_on_what_it_could_not_store(patch):
    append = SharedLog.append

    def ignore_errors(log, batches):
        with suppress(LogError):
            append(log, batches)

    patch.setattr(SharedLog, "append", ignore_errors)


@bug("replay", "exception", seed=1)
def the_lease_fences_nobody(patch):
    patch.setattr(SharedLog, "_check_epoch", lambda log: log._send_request())


@bug("replay", seed=0)
def a_snapshot_leaves_out_tombstones(patch):
    patch.setattr(EntityStore, "restore", lambda into, full: into.open.update({e.key: e for e in full.open}))


@bug("saga", seed=8)
def a_restart_starts_a_users_deadline_afresh(patch):
    arm = Engine._arm_state

    def arm_from_now(engine, store, entity, state, now, since, *more, **options):
        arm(engine, store, entity, state, now, now, *more, **options)

    patch.setattr(Engine, "_arm_state", arm_from_now)


@bug("saga", seed=8)
def an_entitys_work_runs_side_by_side(patch):
    add = UserMachineService._add

    def add_to_a_queue_of_its_own(service, work, pending):
        if type(work).__name__ == "Refund":
            service._host.driver.spawn(lambda: service._submit(None, pending, service._handlers[type(work)](work)))
        else:
            add(service, work, pending)

    patch.setattr(UserMachineService, "_add", add_to_a_queue_of_its_own)


@bug("replay", "saga", seed=22)
def a_restart_drops_the_changes_to_large_data(patch):
    patch.setattr(StoredData, "apply", lambda *_: None)


def a_second_receiver_replaces_the_first(patch):
    """The fuzzer seldom brings two receivers to a room between its chunks, so this bug has its own test."""

    def replace_receiver(room, join):
        return replace(room, seats=(sender_data.JoinedRank(join),)) if join.destination else room

    for state in ("transferring", "between_chunks"):
        set_edge(patch, SENDER, state, Join, STAY, apply=replace_receiver)


@bug("replay", seed=2)
def an_apply_reads_a_counter(patch):
    calls = itertools.count()
    set_edge(
        patch, RECEIVER, "failed", Closed, STAY, apply=lambda room, _: replace(room, closed=True, group=next(calls))
    )
