"""The check of an argument that must be a number, such as a count of seconds."""

import math
from typing import Any, TypeGuard


def is_number(value: Any) -> TypeGuard[float]:
    """Return whether `value` is a single real number, of a built-in type, `Decimal`, NumPy or torch.

    It returns False for a `timedelta64`, because `float` would drop the unit and turn 5 ns into 5.
    """
    if isinstance(value, int | float):
        return True
    try:
        math.isnan(value)  # Unlike `float`, this refuses text.
    except (TypeError, ValueError):
        return False
    return getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"
