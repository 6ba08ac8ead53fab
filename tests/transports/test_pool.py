import numpy as np
import pytest
import torch
from helpers import filled

from kvratchet.transports.pool import make_pool


def test_views_alias_the_array_and_merge_neighbours():
    layers = [filled(), filled(seed=1)]
    views = make_pool("kv", layers).views([2, 3, 7])
    assert [len(view) for view in views] == [64, 32, 64, 32]
    views[3][:] = bytes(32)
    assert not layers[1][7].any() and layers[1][6].all()


@pytest.mark.parametrize("wrap", [lambda array: array, torch.from_numpy])
@pytest.mark.parametrize("cut", [np.s_[:, 1], np.s_[::2], np.s_[:, 1, 2], np.s_[:1, 0]])
def test_blocks_may_lie_apart(wrap, cut):
    whole = np.arange(8 * 2 * 4, dtype=np.float32).reshape(8, 2, 4)
    pool = make_pool("kv", wrap(whole)[cut])
    views = pool.views(range(pool.blocks))
    assert b"".join(views) == whole[cut].tobytes()
    for view in views:
        view[:] = bytes(len(view))
    assert not whole[cut].any()


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        ([], "at least one layer"),
        ([[1, 2]], "torch tensor or a NumPy array"),
        (np.zeros((0, 4)), "has shape"),
        (np.zeros((4, 4)).T, "contiguous"),
        (torch.zeros(4, 4).T, "contiguous"),
        (torch.zeros(1, 4).expand(4, 4), "overlap"),
        (np.zeros((4, 4))[::-1], "backward"),
        (np.zeros((4, 4), object), "plain numbers"),
        (np.frombuffer(bytes(8)), "writable"),
        (torch.zeros(4, 4, device="meta"), "only CPU"),
        ([np.zeros((4, 4)), np.zeros((4, 2))], "layer 1"),
    ],
)
def test_memory_that_cannot_be_moved_is_refused(layers, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make_pool("kv", layers)
