"""The engine: verdicts, cascades, timers, tombstones and replay."""

import pytest
from lamp import LAMP, Dimmed, Heat, Installed, Lamp, Removed, SwitchedOn, Warm, lamp_machine

from kvratchet.events import Event, Failure
from kvratchet.events.log.store import RecordBatch
from kvratchet.fsm import FAILED, NEW, NO_DEADLINE, STAY, Expired, Fail, Machine, State, Submit, edge
from kvratchet.fsm import engine as engine_module
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.outcome import FULL_RECORDS
from kvratchet.fsm.replay import replay

LIT = (Installed(), SwitchedOn(), Warm())


def engine_after(*events, machine=LAMP):
    engine = Engine("n#1", [machine])
    for event in events:
        engine.submit(machine, "k", event, 0.0)
    return engine


def replayed(engine, machine=LAMP):
    again = Engine("n#2", [machine])
    mismatches = replay(again, FULL_RECORDS.decode(RecordBatch.of("n", engine.records).payload), "check")
    return again, [mismatch for _, mismatch in mismatches]


@pytest.mark.parametrize(
    ("events", "verdict", "reason"),
    [
        ([Installed()], "applied", None),
        ([Warm()], "ignored", "no such entity: never opened, or evicted"),
        ([Installed(0)], "rejected", "no guard allows it"),
        ([Installed(), Installed()], "ignored", "late or repeated"),
        ([Installed(), Warm()], "rejected", "not allowed in off"),
        ([Installed(), Removed(), SwitchedOn()], "ignored", "already removed"),
    ],
)
def test_a_record_gives_the_verdict_and_why(events, verdict, reason):
    record = engine_after(*events).records[-1]
    assert (record.verdict, record.reason, record.seq) == (verdict, reason, len(events))


def test_failed_keeps_its_first_cause():
    engine = engine_after(Installed(), Fail(Failure("first", "")), Fail(Failure("second", "")), SwitchedOn())
    assert (engine.get(LAMP, "k").state, engine.get(LAMP, "k").failure.code) == (FAILED, "first")


def test_what_is_owed_goes_on_entry_and_again_until_the_deadline():
    engine, times = engine_after(Installed(), SwitchedOn()), []
    for second in range(40):
        engine.fire_timers(second)
        times += [second for pending in engine.effects if pending.effect == Heat(40)]
        engine.effects.clear()
    assert times == [0, 1, 3, 7, 15]
    assert engine.get(LAMP, "k").failure == Failure("deadline", "waited 20 s for heat")


def test_a_change_of_data_leaves_the_deadline_running():
    engine = engine_after(*LIT)
    engine.submit(LAMP, "k", Dimmed(2), 30.0)
    engine.fire_timers(39.9)
    assert engine.get(LAMP, "k").state == "lit"
    engine.fire_timers(40)
    assert engine.get(LAMP, "k").state == "resting"


def test_a_cascade_names_its_causes_and_is_not_repeated_on_replay():
    engine = engine_after(*LIT, Dimmed(2, also=("k",)))
    assert engine.records[-1].cause == ("n#1", engine.records[-2].seq)
    again, mismatches = replayed(engine)
    assert not mismatches and not again.effects and again.get(LAMP, "k").data == Lamp(10)


def test_an_exception_fails_that_entity_alone_and_replays():
    engine = engine_after(*LIT, Dimmed(0))
    engine.submit(LAMP, "other", Installed(), 0.0)
    lamp = engine.get(LAMP, "k")
    assert lamp.data == Lamp(40) and "ZeroDivisionError" in lamp.failure.message
    assert engine.get(LAMP, "other").state == "off"
    assert replayed(engine)[0].get(LAMP, "k") == lamp


def one_state(**options):
    return Machine("m", states=[State("on", rank=0, deadline=NO_DEADLINE)], edges=[edge(NEW, Warm, "on", **options)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"apply": lambda *_: None}, "apply must return the new Data"),
        ({"react": lambda *_: [Submit("nowhere", "k", Warm())]}, "no machine 'nowhere'"),
        ({"react": lambda *_: open("/nowhere/\udcff")}, "FileNotFoundError"),  # noqa: SIM115
    ],
)
def test_a_mistake_in_a_function_is_described_in_the_failure(options, message):
    machine = one_state(**options)
    engine = engine_after(Warm(), machine=machine)
    assert message in engine.get(machine, "k").failure.message
    assert replayed(engine, machine)[1] == []


def test_reactions_that_feed_each_other_are_stopped(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_CASCADE", 100)
    rows = [
        edge(NEW, Installed, "on"),
        edge("on", Warm, STAY, react=lambda *_: [Submit("m", "k", Warm())] * 2),
    ]
    machine = Machine("m", states=[State("on", rank=0, deadline=NO_DEADLINE)], edges=rows)
    assert "more than 100" in engine_after(Installed(), Warm(), machine=machine).get(machine, "k").failure.message


@pytest.mark.parametrize("event", [Installed("many"), Installed(2**64), Installed(object()), Heat(1), Warm])
def test_an_event_that_could_not_be_read_back_is_refused(event):
    engine = engine_after()
    with pytest.raises(ValueError, match=r"could not be read back|has no edge|not its class"):
        engine.submit(LAMP, "k", event, 0.0)
    assert not engine.records


def test_an_event_that_skips_validation_is_not_copied_by_a_round_trip():
    class Trusted(Event):
        _skip_validation = True

    event = Trusted()
    rows = [edge(NEW, Trusted, "on", react=lambda *_: [Submit("m", "k", event)])]
    machine = Machine("m", states=[State("on", rank=0, deadline=NO_DEADLINE)], edges=rows)
    assert [record.event is event for record in engine_after(event, machine=machine).records] == [True, True]


def test_tombstones_go_by_count_and_by_record_time_and_so_replay():
    machine = lamp_machine(tombstone_s=10, max_tombstones=2)
    engine = engine_after(machine=machine)
    for time, key in enumerate("abc"):
        engine.submit(machine, key, Installed(), time)
        engine.submit(machine, key, Removed(), time)
    assert list(engine.store(machine).tombstones) == ["b", "c"]
    assert engine.submit(machine, "a", Installed(), 11.5).verdict == "applied"
    assert list(engine.store(machine).tombstones) == ["c"]
    again, mismatches = replayed(engine, machine)
    assert not mismatches and again.store(machine).outcomes() == {"removed": 3, "off": 1}


def test_recovery_asks_again_for_what_is_owed_under_the_same_record():
    engine = engine_after(Installed(), SwitchedOn())
    again, _ = replayed(engine)
    again.resume(15.0)
    assert again.effects == engine.effects
    again.fire_timers(20.0)
    assert again.get(LAMP, "k").failure.code == "deadline"


def test_a_machine_that_does_not_survive_a_restart_is_failed_and_forgotten():
    machine = lamp_machine(survives_restart=False)
    again, _ = replayed(engine_after(Installed(), machine=machine), machine)
    again.resume(1.0)
    assert again.records[-1].after == FAILED and again.get(machine, "k") is None


def test_replay_notices_a_machine_that_has_changed():
    changed = Machine("lamp", states=[State("on", rank=0, deadline=1)], edges=[edge(NEW, Installed, "on")])
    _, [first, second] = replayed(engine_after(Installed(), SwitchedOn()), changed)
    assert "the log says applied, (new) -> off; the machine says applied, (new) -> on" in first
    assert "unreadable" in second


def test_cancelled_timers_do_not_pile_up():
    engine = engine_after()
    for key in map(str, range(5000)):
        for event in (*LIT, Removed()):
            engine.submit(LAMP, key, event, 0.0)
    assert len(engine.timers._heap) < 1100


def test_an_old_tombstone_goes_even_if_only_repeats_come():
    machine = lamp_machine(tombstone_s=10)
    engine = engine_after(Installed(), Removed(), machine=machine)
    assert [engine.submit(machine, "k", Installed(), time).verdict for time in (9, 10)] == ["ignored", "applied"]
    assert replayed(engine, machine)[1] == []


def test_a_state_that_expires_at_once_into_itself_lets_time_pass():
    rows = [edge(NEW, Warm, "on"), edge("on", Expired, "on")]
    engine = engine_after(Warm(), machine=Machine("m", states=[State("on", rank=0, deadline=0)], edges=rows))
    engine.fire_timers(5.0)
    assert len(engine.records) == 2
