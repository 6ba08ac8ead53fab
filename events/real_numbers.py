"""The check of an argument that must be a number, such as a count of seconds."""

from numbers import Real
from typing import TypeGuard


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a real number, which `float` can convert.

    NumPy's `timedelta64` is not one, though it is a `Real`. `float` would drop its unit, and make 5 ns into 5.
    """
    return isinstance(value, int | float) or (isinstance(value, Real) and type(value).__name__ != "timedelta64")
