"""What plugins share, against plain slicing."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvratchet.events.window import Window
from kvratchet.transports import WriteOrder, describe_targets, direct, land_write, pack_write, plan_write
from kvratchet.transports.tensors import memory_of


def copy(order, targets):
    land_write(targets, pack_write(order))


def write_directly(order, targets):
    for source, target, length in plan_write(order, describe_targets(targets)).tolist():
        assert length <= direct.MAX_PIECE_BYTES
        for address, memory in ((source, order.memory), (target, targets[order.pool][0])):
            assert any(start <= address <= start + size - length for start, size in memory.regions())
        ctypes.memmove(target, source, length)


both_ways = pytest.mark.parametrize("move", [copy, write_directly])


@both_ways
@given(st.data())
def test_a_write_puts_what_slicing_would(move, data):
    def some_of(end, count):
        start = data.draw(st.integers(0, end - count))
        return start, start + count

    source = np.arange(1, 3 * 6 * 2 * 4 * 3 + 1, dtype=np.int32).reshape(3, 6, 2, 4, 3)
    target = np.zeros((8, 4, 2, 5, 3), np.int32).swapaxes(0, 1)  # its layers lie in between each other's blocks
    layers, heads = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
    (l0, l1), (h0, h1), (m0, m1), (g0, g1) = (
        some_of(3, layers),
        some_of(4, heads),
        some_of(4, layers),
        some_of(5, heads),
    )
    granted = data.draw(st.lists(st.integers(0, 7), min_size=1, unique=True))
    blocks = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=len(granted)))
    first, end = some_of(len(granted), len(blocks))
    ours, theirs = memory_of("kv", list(source)), memory_of("kv", list(target))

    expected = target.copy()
    expected[m0:m1, granted[first:end], :, g0:g1] = source[l0:l1, blocks, :, h0:h1]
    windows = Window(l0, l1, 2, h0, h1), Window(m0, m1, 2, g0, g1)
    move(WriteOrder(1, 1, "d", b"", ours, blocks, windows[0], 0, first, windows[1]), [(theirs, granted)])
    assert np.array_equal(target, expected)


@both_ways
def test_one_long_run_is_moved_whole(move):
    source = np.random.default_rng(0).integers(1, 256, (2, 3, direct.MAX_PIECE_BYTES + 5), np.uint8)
    target, whole = np.zeros_like(source), Window(0, 2)
    order = WriteOrder(1, 1, "d", b"", memory_of("kv", list(source)), [0, 1, 2], whole, 0, 0, whole)
    move(order, [(memory_of("kv", list(target)), [0, 1, 2])])
    assert np.array_equal(target, source)


@both_ways
@pytest.mark.parametrize(
    "change",
    [{"offset": 1}, {"offset": -1}, {"pool": 1}, {"pool": -1}, {"target": Window(0, 1)}, {"target": Window(1, 3)}],
    ids=str,
)
def test_a_write_that_does_not_fit_its_grant_changes_nothing(move, change):
    source, target, whole = np.ones((2, 4, 8)), np.zeros((2, 4, 8)), Window(0, 2)
    order = WriteOrder(1, 1, "d", b"", memory_of("kv", list(source)), [0, 1], whole, 0, 0, whole)
    with pytest.raises(ValueError):
        move(replace(order, **change), [(memory_of("kv", list(target)), [1, 2])])
    assert not target.any()


def test_garbage_is_refused():
    with pytest.raises(ValueError, match="not a packed write"):
        land_write([], b"\xc1")
    with pytest.raises(ValueError, match="not a description of targets"):
        plan_write(None, b"")
