"""A room completes by sets of ranks."""

from kvratchet.fsm.builtin import BUILT_IN
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.room.hold import HOLD
from kvratchet.fsm.room.protocol import Destination, Join, Received, Sent, Terms, Write
from kvratchet.fsm.room.receiver import RECEIVER, OpenReceiver
from kvratchet.fsm.room.sender import SENDER
from kvratchet.fsm.room.sending import Chunk, OpenSender, Written


def states_after(engine, machine, *events):
    return [engine.submit(machine, "r@0", event, 0.0).after for event in events]


def test_a_receiver_succeeds_with_its_last_source_and_keeps_the_lowest_ranks_metadata():
    engine = Engine("d#1", BUILT_IN)
    opening = OpenReceiver(1, Terms(), "drain", 5, sources=("p#1", "p#2"), destination=Destination(0, 1, b""))
    first, second = Sent(1, b"rank 0", sender="p#1"), Sent(1, b"rank 1", sender="p#2")
    assert states_after(engine, RECEIVER, opening, first, first) == ["bootstrapping"] * 3
    assert engine.get(HOLD, "r@0#1").state == "held"
    assert states_after(engine, RECEIVER, second) == ["success"]
    assert engine.get(RECEIVER, "r@0").data.metadata == b"rank 0" and engine.get(HOLD, "r@0#1") is None


def test_a_sender_writes_once_all_ranks_are_known_and_holds_its_blocks_for_the_slowest():
    engine = Engine("p#1", BUILT_IN)
    joins = [Join(7, Terms(), Destination(rank, 2, b""), rank, (0, 1), sender=f"d#{rank}") for rank in (0, 1)]
    states = states_after(engine, SENDER, OpenSender(1, Terms(), 5), Chunk((4, 5, 6)), *joins, Written(1))
    assert states == ["bootstrapping"] * 3 + ["transferring"] * 2
    writes = {(e.peer, e.blocks) for e, *_ in engine.effects if isinstance(e, Write)}
    assert writes == {("d#0", (4, 5)), ("d#1", (5, 6))}
    assert engine.get(HOLD, "r@0#1").state == "held"
    states = states_after(engine, SENDER, Written(2), Received(7, sender="d#0"), Received(7, sender="d#1"))
    assert states == ["sent", "sent", "success"] and engine.get(HOLD, "r@0#1") is None
