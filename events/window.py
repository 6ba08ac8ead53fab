"""The part of a pool's blocks that one write covers."""

from .event import Value


class Window(Value, array_like=True):
    """A slice of a pool: `layers[first_layer:end_layer]`, and within each block `start:stop` along `axis`."""

    first_layer: int
    end_layer: int
    axis: int = 0
    """The tensor axis that is sliced. Axis 0 indexes the blocks, so 0 means that whole blocks are covered."""
    start: int = 0
    stop: int = 0
