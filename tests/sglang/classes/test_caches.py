"""Every byte of each kind of SGLang's caches reaches the right rank, layer and page."""

from contextlib import ExitStack

import pytest
import torch
from caches import ON_CPU, Family, Rank
from sglang.srt.mem_cache import memory_pool

from kvratchet.connectors.common.commands import Span
from kvratchet.connectors.common.facts import explain
from kvratchet.connectors.common.pools import RankPools
from kvratchet.connectors.sglang.layers import TABLES
from kvratchet.runtime import Node, TransferError

FAMILIES = {
    "grouped heads": Family(),
    "fewer heads than ranks": Family(heads=2, page_size=1),
    "narrow values in fp8": Family(value_width=8, dtype=torch.float8_e4m3fn),
    "mla": Family("mla"),
    "mla with an indexer": Family("dsa", page_size=64),
    "mla with a draft": Family("mla", draft_heads=2),
    "a draft with other heads": Family(draft_heads=8),
    "sliding windows": Family(heads=2, window_heads=8),
    "mamba": Family(recurrent="mamba2"),
    "mamba with one group": Family(recurrent="mamba2", groups=1),
    "gated delta net": Family(recurrent="gdn", draft_heads=4),
    "kimi's linear attention": Family("mla", recurrent="kda"),
}
SENT = {"kv": [3, 1, 7], "swa": [2, 5], "dsa": [3, 1, 7], "mamba": [4]}
RECEIVED = {"kv": [2, 6, 5], "swa": [6, 1], "dsa": [2, 6, 5], "mamba": [1]}


@pytest.fixture(autouse=True)
def _published(publish):
    publish()


class Server:
    """The ranks of one server, in one process."""

    def __init__(self, stack, name, family, ranks, stages):
        self.ranks = [Rank(family, rank, ranks, stage, stages) for stage in range(stages) for rank in range(ranks)]
        self.nodes, layers = [], [rank.layers() for rank in self.ranks]
        for number in range(len(self.ranks)):
            place = {"rank": number, "world_size": len(self.ranks), "stages": stages}
            self.nodes.append(stack.enter_context(Node(name, leader=number and self.nodes[0].address, **place)))
        entries = [self._entries(own, rank.stage) for own, rank in zip(layers, self.ranks, strict=True)]
        self.pools = [
            RankPools(node, own, facts={}, stage=rank.stage, gather=lambda _, rank=rank: entries[rank.rank :: ranks])
            for node, own, rank in zip(self.nodes, layers, self.ranks, strict=True)
        ]

    @staticmethod
    def _entries(layers, stage):
        """Return what a stage tells the others of its layers."""

        def stop(entries):
            raise StopIteration(entries)

        with pytest.raises(StopIteration) as stopped:
            RankPools(None, layers, facts={}, stage=stage, gather=stop)
        return stopped.value.value

    def blocks(self, tables):
        spans = [Span(tables[name], 1, 0, 0, len(tables[name])) for name in TABLES]
        return [(node, pools.pools, pools.blocks_of(spans)) for node, pools in zip(self.nodes, self.pools, strict=True)]


def transfer(prefill, decode):
    for node, pools, blocks in prefill.blocks(SENT):
        node.sender(1, pools).send(blocks)
    source = prefill.nodes[0].address
    for room in [node.receiver(1, pools, blocks, source=source) for node, pools, blocks in decode.blocks(RECEIVED)]:
        room.wait(30)


@pytest.mark.parametrize(
    ("sending", "receiving"),
    [((1, 1), (1, 1)), ((4, 1), (1, 1)), ((1, 1), (4, 1)), ((2, 2), (4, 1)), ((4, 1), (2, 2)), ((1, 4), (2, 1))],
    ids=lambda place: "tp{}-pp{}".format(*place),
)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_byte_reaches_its_place(family, sending, receiving):
    with ExitStack() as stack:
        prefill, decode = Server(stack, "p", family, *sending), Server(stack, "d", family, *receiving)
        for rank in prefill.ranks:
            for view, contents in rank.contents(SENT):
                view.copy_(contents)
        transfer(prefill, decode)
        for rank in decode.ranks:
            expected = list(rank.contents(RECEIVED))
            assert expected and all(torch.equal(view, contents) for view, contents in expected)
            # The contents have no zero byte, so this shows that nothing else was written.
            written = sum(int(t.count_nonzero()) for layer in rank.layers() for p in layer.parts for t in p.tensors)
            assert written == sum(view.numel() for view, _ in expected)


@pytest.mark.parametrize(
    ("sent", "wanted", "cause"),
    [
        (
            {"dtype": torch.float8_e4m3fn},
            {"dtype": torch.float8_e5m2},
            "kv_cache_dtype is float8_e4m3fn on the producer",
        ),
        ({}, {"draft_heads": 2}, "the producer has 1 kinds of KV layer and the consumer 2"),
    ],
)
def test_caches_that_differ_exchange_nothing(sent, wanted, cause):
    with ExitStack() as stack, pytest.raises(TransferError) as failed:
        transfer(Server(stack, "p", Family(**sent), 1, 1), Server(stack, "d", Family(**wanted), 1, 1))
    assert cause in explain(failed.value.failure.message)


def test_a_state_whose_sections_are_unknown_moves_only_between_equal_ranks(monkeypatch):
    monkeypatch.setattr("caches.MambaMixer2", lambda *_, **__: torch.nn.Module())
    family = FAMILIES["mamba"]
    with ExitStack() as stack:
        transfer(Server(stack, "p", family, 2, 1), Server(stack, "d", family, 2, 1))
    with ExitStack() as stack, pytest.raises(TransferError) as failed:
        transfer(Server(stack, "p", family, 2, 1), Server(stack, "d", family, 1, 1))
    assert "unsplittable_state_ranks is 2 on the producer and 1" in explain(failed.value.failure.message)


def test_a_cache_of_an_unknown_class_or_with_an_unknown_state_is_refused_by_name():
    rank = Rank(Family())
    rank.pool.__class__ = type("PackedPool", (memory_pool.MHATokenToKVPool,), {})
    with pytest.raises(ValueError, match="KV cache, a PackedPool"):
        rank.layers()
    rank = Rank(FAMILIES["mla with an indexer"])
    rank.pool = memory_pool.DSATokenToKVPool(
        512, 256, 512, torch.bfloat16, 64, 8, index_head_dim=128, kv_cache_dim=576, index_kpool=4,
        index_kpool_compress=True, max_running_requests=4, **ON_CPU,
    )  # fmt: skip
    with pytest.raises(ValueError, match="'dsa_tail' state"):
        rank.layers()
