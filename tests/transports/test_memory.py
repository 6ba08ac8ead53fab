"""Which tensors can be registered, and the runs of memory that cover their blocks."""

import ctypes
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import filled
from hypothesis import given
from hypothesis import strategies as st

from kvratchet.events.window import Window
from kvratchet.transports.copying import land_bytes
from kvratchet.transports.cuda_memory import CudaMemory
from kvratchet.transports.memory import HostMemory
from kvratchet.transports.tensors import memory_of


def runs_of(memory, blocks, window):
    return np.array(memory.gather(blocks, window)[0]).reshape(-1, 2).tolist()


def read(runs):
    return b"".join(ctypes.string_at(address, length) for address, length in runs)


def test_a_plan_points_into_the_arrays_and_merges_neighbours():
    layers = [filled(), filled(seed=1)]
    runs = runs_of(memory_of("kv", layers), [2, 3, 7], Window(0, 2))
    assert [length for _, length in runs] == [64, 32, 64, 32]
    ctypes.memset(runs[3][0], 0, 32)
    assert not layers[1][7].any() and layers[1][6].all()


def test_a_whole_contiguous_cache_is_one_run():
    cache = np.ones((3, 2, 16, 8), np.float16)
    runs = runs_of(memory_of("kv", [tuple(layer) for layer in cache]), range(16), Window(0, 3))
    assert runs == [[cache.ctypes.data, cache.nbytes]]


@given(st.data())
def test_a_plan_covers_what_slicing_does_and_no_two_of_its_runs_could_be_one(data):
    cache = np.arange(3 * 6 * 2 * 4 * 3, dtype=np.int32).reshape(3, 6, 2, 4, 3)
    blocks = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=8))
    axis = data.draw(st.integers(1, 3))
    first, end = sorted(data.draw(st.sets(st.integers(0, 3), min_size=2, max_size=2)))
    start, stop = sorted(data.draw(st.sets(st.integers(0, cache.shape[axis + 1]), min_size=2, max_size=2)))
    runs = runs_of(memory_of("kv", list(cache)), blocks, Window(first, end, axis, start, stop))
    assert read(runs) == cache[first:end, blocks].take(range(start, stop), axis + 1).tobytes()
    assert all(address + length != following for (address, length), (following, _) in pairwise(runs))


@pytest.mark.parametrize("wrap", [lambda array: array, torch.from_numpy])
@pytest.mark.parametrize("cut", [np.s_[:, 1], np.s_[::2], np.s_[:, 1, 2], np.s_[:1, 0]])
def test_blocks_may_lie_apart(wrap, cut):
    whole = np.arange(8 * 2 * 4, dtype=np.float32).reshape(8, 2, 4)
    memory = memory_of("kv", wrap(whole)[cut])
    assert read(runs_of(memory, range(memory.geometry.blocks), Window(0, 1))) == whole[cut].tobytes()


@given(st.data())
def test_a_strided_view_is_read_and_written_in_the_order_of_its_own_axes(data):
    whole = torch.arange(2 * 3 * 2 * 4 * 3 * 5, dtype=torch.int16).view(2, 3, 2, 4, 3, 5)
    order, block_axes = data.draw(st.permutations(range(5))), data.draw(st.integers(1, 2))
    width, kind = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([HostMemory, CudaMemory]))

    def pool(tensor):
        view = tensor.permute(*order, 5)[..., :width]
        with patch("kvratchet.transports.tensors.HostMemory", kind):
            return memory_of("kv", list(view), block_axes), view

    (source, view), (target, written) = pool(whole), pool(torch.zeros_like(whole))
    geometry = source.geometry
    blocks = data.draw(st.lists(st.integers(0, geometry.blocks - 1), min_size=1, unique=True))
    axis = data.draw(st.integers(0, len(geometry.block_shape)))
    ends = st.sets(st.integers(0, geometry.block_shape[axis - 1]), min_size=2, max_size=2)
    start, stop = sorted(data.draw(ends)) if axis else (0, 0)
    window = Window(0, geometry.layers, axis, start, stop)

    def covered(tensor):
        some = tensor.flatten(1, block_axes)[:, blocks]
        return some.narrow(axis + 1, start, stop - start) if axis else some

    runs, _owner = source.gather(blocks, window)
    contents = read(np.array(runs).reshape(-1, 2).tolist())
    assert contents == covered(view).numpy().tobytes()
    land_bytes(target, blocks, window, contents)
    assert torch.equal(covered(written), covered(view)) and written.sum() == covered(view).sum()
    last_item = view[(-1,) * view.ndim]
    assert sum(source.regions()[-1]) == last_item.data_ptr() + 2 and source.regions()[0][0] == whole.data_ptr()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (None, "takes a tensor"),
        ([np.zeros((4, 4))] * 2, "the same memory"),
        ([()], "at least one tensor"),
        ([[1, 2]], "torch tensor or a NumPy array"),
        (np.zeros((0, 4)), "has shape"),
        (np.zeros((4, 4)).T, "contiguous"),
        (torch.zeros(4, 4).T, "contiguous"),
        (torch.zeros(1, 4).expand(4, 4), "overlap"),
        (torch.zeros(4, 1, 4).expand(4, 2, 4), "overlap"),
        (torch.zeros(20).as_strided((3, 2, 4), (4, 8, 1)), "overlap"),
        ([np.zeros((4, 2, 4)), np.zeros((4, 2, 8))[..., :4]], "but in no other"),
        (np.zeros((4, 4))[::-1], "backward"),
        (np.zeros((4, 4), object), "plain numbers"),
        (np.frombuffer(bytes(8)), "writable"),
        (torch.zeros(4, 4, device="meta"), "only CPU"),
        ([np.zeros((4, 4)), np.zeros((4, 2))], "layer 1"),
        ([(np.zeros((4, 4)), np.zeros((4, 4))), np.zeros((4, 4))], "layer 1"),
        (np.zeros((1, 2**30 + 1), np.uint8), "the limit is"),
    ],
)
def test_memory_that_cannot_be_moved_is_refused(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        memory_of("kv", layers)
