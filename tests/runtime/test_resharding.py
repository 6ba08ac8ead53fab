"""Whatever the two sides' ranks, each receiver ends up with what slicing the whole cache gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvratchet.runtime import Shard, TransferError
from kvratchet.sim import World

LAYERS, BLOCKS, TOKENS, WIDTH = 3, 5, 2, 3
SIZES = [1, 2, 4, 8]
LAYOUTS = {  # from [block, token, head, width], with the axis of the heads
    "tokens first": (lambda t: t, 2),
    "heads first": (lambda t: t.transpose(1, 2), 1),
    "heads fused with their width": (lambda t: t.flatten(2), -1),
}


def part(whole, tensor_rank, tensor_size, layers, layout):
    """Return one rank's part of the whole cache, by plain slicing. A layer is a (K, V) pair."""
    heads = whole.shape[-2]
    held = whole.chunk(min(heads, tensor_size), -2)[tensor_rank // max(1, tensor_size // heads)]
    return [
        tuple(LAYOUTS[layout][0](half).clone(memory_format=torch.contiguous_format) for half in held[i]) for i in layers
    ]


def ranks(world, name, tensor_size, stages, whole, layout, fill=lambda t: t):
    world.node(name, world_size=tensor_size * len(stages), stages=len(stages))
    heads = whole.shape[-2]
    by_head = {"heads": heads, "axis": LAYOUTS[layout][1]} if heads > 1 else {}
    for stage, layers in enumerate(stages):
        for tensor_rank in range(tensor_size):
            node = world.node(f"{name}:{stage * tensor_size + tensor_rank}" if tensor_size * len(stages) > 1 else name)
            memory = part(fill(whole), tensor_rank, tensor_size, layers, layout)
            pool = node.register("kv", memory, shard=Shard(**by_head, layers=LAYERS, first_layer=layers.start))
            yield node, pool, memory, part(whole, tensor_rank, tensor_size, layers, layout)


STAGES = st.sampled_from(
    [
        [range(3)],
        [range(3)],
        [range(1), range(1, 3)],
        [range(2), range(2, 3)],
        [range(0), range(3)],
        [range(1), range(1, 1), range(1, 3)],
    ]
)


@pytest.mark.parametrize("receivers", SIZES)
@pytest.mark.parametrize("senders", SIZES)
@settings(max_examples=10)
@given(
    heads=st.sampled_from([8, 1, 2, 4, 16]),
    layout=st.sampled_from(list(LAYOUTS)),
    stages=st.tuples(STAGES, STAGES),
    here=st.permutations(range(BLOCKS)),
    there=st.permutations(range(BLOCKS)),
    start=st.integers(0, 2),
    by_layer=st.booleans(),
)
def test_resharding_equals_slicing(senders, receivers, heads, layout, stages, here, there, start, by_layer):
    whole = torch.arange(1, 1 + LAYERS * 2 * BLOCKS * TOKENS * heads * WIDTH, dtype=torch.float32)
    whole = whole.reshape(LAYERS, 2, BLOCKS, TOKENS, heads, WIDTH)
    wanted, untouched = there[: 4 - start], there[4 - start :]
    with World() as world:
        rooms = []
        for node, pool, _, _ in ranks(world, "p", senders, stages[0], whole, layout):
            rooms.append(room := node.sender(1, pool))
            for chunk in (here[:1], here[1:]) if pool.layers else ():
                for layer in range(pool.layers) if by_layer else [None]:
                    room.send(chunk, layers=layer, last=False)
            room.send([])
        targets = list(ranks(world, "d", receivers, stages[1], whole, layout, torch.zeros_like))
        part = {"start": start, "partial": True, "source": world.address("p")}
        rooms += [node.receiver(1, pool, wanted if pool.layers else [], **part) for node, pool, *_ in targets]
        for room in rooms:
            room.wait(3)
    for _, _, memory, due in targets:
        for got, sliced in zip(sum(memory, ()), sum(due, ()), strict=True):
            assert torch.equal(got[wanted], sliced[here[start:4]]) and not got[untouched].any()


def writers(senders, receivers, heads):
    """Return, for each receiving rank, the sending ranks whose bytes it got. Each sender's bytes differ here."""
    with World() as world:
        pools = {}
        for name, size in (("p", senders), ("d", receivers)):
            world.node(name, world_size=size)
            for rank in range(size):
                memory = np.full((1, max(1, heads // size)), rank if name == "p" else -1)
                node = world.node(f"{name}:{rank}" if size > 1 else name)
                pool = pools[name, rank] = node.register("kv", memory, shard=Shard(heads=heads, axis=1)), memory
                if name == "p":
                    node.sender(1, pool[0]).send([0], metadata=b"%d" % rank)
                else:
                    node.receiver(1, pool[0], [0], source=world.address("p"))
        world.run()
        writes = world.story(1).count("Written")
        assert all(world.node(name).status(1) == 5 for name in world._impl.nodes)
    return [sorted(set(pools["d", rank][1][0])) for rank in range(receivers)], writes


@pytest.mark.parametrize(("senders", "receivers"), [(8, 2), (2, 8), (4, 4), (8, 1), (3, 2)])
def test_a_replicated_cache_comes_from_one_rank_and_the_idle_ones_still_finish(senders, receivers):
    assert writers(senders, receivers, 1) == ([[d * senders // receivers] for d in range(receivers)], receivers)


def test_ranks_that_duplicate_a_head_send_it_once():
    assert writers(8, 1, 2) == ([[0, 4]], 2)
    assert writers(8, 4, 2) == ([[0], [2], [4], [6]], 4)


def test_a_lone_rank_needs_no_shard_and_keeps_the_lowest_ranks_metadata():
    whole, target = np.arange(24).reshape(2, 4, 3), np.zeros((2, 4, 3), int)
    with World() as world:
        world.node("p", world_size=4)
        d = world.node("d")
        room = d.receiver(1, d.register("kv", target), [1], source=world.address("p"))
        for rank in (3, 1, 2, 0):
            node = world.node(f"p:{rank}")
            pool = node.register("kv", whole[:, rank : rank + 1].copy(), shard=Shard(heads=4, axis=1))
            node.sender(1, pool).send([0], metadata=b"%d" % rank if rank else None)
            world.run(2)
        room.wait()
    assert np.array_equal(target[1], whole[0]) and room.metadata == b"1"


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [
        (None, r"block_shape is \(4, 4\) on the sender and \(2, 4\) on the receiver; heads is 4"),
        (Shard(heads=2, axis=1), "heads is 4 on the sender and 2 on the receiver"),
        (Shard(heads=4, axis=2), "axis is 1 on the sender and 2 on the receiver"),
    ],
)
def test_sides_that_shard_differently_are_refused(theirs, complaint):
    with World() as world:
        for name, shard in (("p", Shard(heads=4, axis=1)), ("d", theirs)):
            world.node(name, world_size=2)
            for node in (world.node(f"{name}:0"), world.node(f"{name}:1")):
                pool = node.register("kv", np.ones((2, 2, 4)), shard=shard)
                room = node.sender(1, pool) if name == "p" else node.receiver(1, pool, [0], source=world.address("p"))
        with pytest.raises(TransferError, match=complaint):
            room.wait(3)


@pytest.mark.parametrize(
    ("shard", "stages", "complaint"),
    [
        (Shard(heads=4), 1, "both heads= and axis="),
        (Shard(heads=6, axis=1), 1, "cannot be split evenly over 4"),
        (Shard(heads=8, axis=0), 1, "axis 0 counts them"),
        (Shard(heads=8, axis=3), 1, "not an axis"),
        (Shard(heads=16, axis=1), 1, "holds 4 of heads=16, but axis 1 has 2"),
        (Shard(layers=2), 1, "do not fit layers=2"),
        (None, 2, "say which layers it holds"),
        (Shard(layers=2, first_layer=2), 2, "do not fit"),
    ],
)
def test_a_shard_that_does_not_fit_its_tensors_is_refused(shard, stages, complaint):
    with World() as world, pytest.raises(ValueError, match=complaint):
        world.node("p", world_size=4, stages=stages).register("kv", np.ones((2, 2, 4)), shard=shard)
