"""GPUs, as their makers specify them."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

_Positive = Annotated[float, Meta(gt=0, le=1e9)]

Generation = Literal["hopper", "blackwell"]


class Gpu(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The specifications of one GPU, as its maker publishes them."""

    teraflops: _Positive
    """The peak speed of dense 16-bit arithmetic."""
    memory_gigabytes_per_second: _Positive
    """The peak bandwidth of its memory."""
    memory_gib: _Positive
    """The size of its memory."""
    link_gigabytes_per_second: _Positive = 32
    """The bandwidth to another GPU on the same NVLink or bus, in one direction."""
    teraflops_8_bit: _Positive | None = None
    """The peak speed of dense 8-bit arithmetic, if it has any."""
    teraflops_4_bit: _Positive | None = None
    """The peak speed of dense 4-bit arithmetic, if it has any."""
    linked_gpus: Annotated[int, Meta(ge=1, le=1024)] = 8
    """How many GPUs share that link."""
    network_gigabytes_per_second: _Positive = 25
    """The bandwidth to a GPU beyond those, in one direction."""
    generation: Generation = "hopper"
    """Whose constants the estimate uses."""


_FIELDS = Gpu.__struct_fields__
_SPECIFICATIONS = {
    "A100": (312, 2039, 80, 300, None, None, 8, 25, "hopper"),
    "H100": (989, 3350, 80, 450, 1978, None, 8, 50, "hopper"),
    "H200": (989, 4800, 141, 450, 1978, None, 8, 50, "hopper"),
    "B200": (2250, 7700, 180, 900, 4500, 9000, 8, 100, "blackwell"),
    "B300": (2250, 7750, 268.6, 900, 4500, 14_000, 8, 100, "blackwell"),
    "GB200": (2500, 8000, 185, 900, 5000, 10_000, 72, 50, "blackwell"),
    "GB300": (2500, 8000, 277.5, 900, 5000, 15_000, 72, 100, "blackwell"),
    "L40S": (362, 864, 45, 32, 733, None, 8, 25, "hopper"),
    "MI300X": (1307, 5300, 192, 448, 2615, None, 8, 50, "hopper"),
    "RTX-4090": (165, 1008, 24, 32, 330, None, 8, 12.5, "hopper"),
    "RTX-PRO-6000": (504, 1792, 96, 64, 1007, 2015, 8, 25, "hopper"),
}
"""In the order of the fields of `Gpu`. A GPU of which no run was measured borrows Hopper's constants."""
GPUS = {name: Gpu(**dict(zip(_FIELDS, figures, strict=True))) for name, figures in _SPECIFICATIONS.items()}  # pyright: ignore[reportArgumentType]


def gpu_name(name: str) -> str:
    """Return a known GPU's name as `GPUS` spells it. Raises `ValueError` if there is no such GPU."""
    if (spelt := re.sub("[ _]", "-", name.strip().upper())) not in GPUS:
        raise ValueError(
            f"no GPU is called {name!r}: there is {', '.join(GPUS)}. In a scenario, any other is a table of its figures"
        )
    return spelt
