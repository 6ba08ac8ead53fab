"""The part of a pool's blocks that one write covers."""

from .event import Value


class Window(Value, array_like=True):
    """In slicing terms: `layers[first_layer:end_layer]`, and of each block `start:stop` along `axis`."""

    first_layer: int
    end_layer: int
    axis: int = 0
    """Of the tensors, where 0 counts the blocks. So 0 stands for whole blocks."""
    start: int = 0
    stop: int = 0
