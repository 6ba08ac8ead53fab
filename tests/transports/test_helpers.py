"""The helpers for plugins, checked against NumPy slicing."""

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
    """Carry out a write as a plugin whose receiver copies would."""
    land_write(targets, pack_write(order))


def write_directly(order, targets):
    """Carry out a write as a one-sided plugin would, and check each piece's size and bounds."""
    for source, target, length in plan_write(order, describe_targets(targets)).tolist():
        assert length <= direct.MAX_PIECE_BYTES
        for address, memory in ((source, order.memory), (target, targets[order.pool][0])):
            assert any(start <= address <= start + size - length for start, size in memory.regions())
        ctypes.memmove(target, source, length)


with_each_helper = pytest.mark.parametrize("move", [copy, write_directly])


@with_each_helper
@given(st.data())
def test_a_write_has_the_same_effect_as_slice_assignment(move, data):
    def draw_range(end, count):
        start = data.draw(st.integers(0, end - count))
        return start, start + count

    source = np.arange(1, 3 * 6 * 2 * 4 * 3 + 1, dtype=np.int32).reshape(3, 6, 2, 4, 3)
    target = np.zeros((8, 4, 2, 5, 3), np.int32).swapaxes(0, 1)  # The layers are interleaved in memory.
    layers, heads = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
    (l0, l1), (h0, h1), (m0, m1), (g0, g1) = (
        draw_range(3, layers),
        draw_range(4, heads),
        draw_range(4, layers),
        draw_range(5, heads),
    )
    granted = data.draw(st.lists(st.integers(0, 7), min_size=1, unique=True))
    blocks = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=len(granted)))
    first, end = draw_range(len(granted), len(blocks))
    source_memory, target_memory = memory_of("kv", list(source)), memory_of("kv", list(target))

    expected = target.copy()
    expected[m0:m1, granted[first:end], :, g0:g1] = source[l0:l1, blocks, :, h0:h1]
    windows = Window(l0, l1, 2, h0, h1), Window(m0, m1, 2, g0, g1)
    move(
        WriteOrder(1, 1, "d", b"", source_memory, blocks, windows[0], 0, first, windows[1]), [(target_memory, granted)]
    )
    assert np.array_equal(target, expected)


@with_each_helper
def test_one_long_run_is_moved_whole(move):
    source = np.random.default_rng(0).integers(1, 256, (2, 3, direct.MAX_PIECE_BYTES + 5), np.uint8)
    target, whole = np.zeros_like(source), Window(0, 2)
    order = WriteOrder(1, 1, "d", b"", memory_of("kv", list(source)), [0, 1, 2], whole, 0, 0, whole)
    move(order, [(memory_of("kv", list(target)), [0, 1, 2])])
    assert np.array_equal(target, source)


@with_each_helper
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
