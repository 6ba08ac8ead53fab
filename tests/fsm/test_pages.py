"""A room's outstanding writes, which are kept in pages."""

import random

from kvratchet.fsm.room import pages
from kvratchet.fsm.room.protocol import BlockRange, Destination, Join, RoomConfig
from kvratchet.fsm.room.sender_data import Chunk, OpenSender, SenderData, Written
from kvratchet.fsm.room.sharding import PoolLayout


def test_writes_are_issued_in_order_and_may_end_in_any_order(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_ITEMS", 3)
    config, rng = RoomConfig((PoolLayout("kv", 1),)), random.Random(0)
    room = SenderData().open(OpenSender(1, config, 1))
    for block in range(10):
        room = room.add_chunk(Chunk(((block,),), last=False))
    room = room.add_join(Join(1, config, Destination((BlockRange(0, 200),), b""), sender="d#1"))
    outstanding = list(range(10))
    for block in range(10, 200):
        room = room.add_chunk(Chunk(((block,),), last=False))
        outstanding.append(block)
        assert [write.blocks for write in room.writes_of_last_chunk()] == [(block,)]
        while outstanding and rng.random() < 0.48:
            ended = Written(outstanding.pop(rng.randrange(len(outstanding))) + 1)
            before, room = room, room.end_write(ended)
            assert before.is_outstanding(ended) and not room.is_outstanding(ended)
        assert [write.offset for write in room.all_writes()] == outstanding and bool(room.writes) == bool(outstanding)
        assert max(map(len, (room.writes, *room.more_writes))) <= 3
