"""Rounding to whole numbers."""

from typing import Any

import numpy

from opreg import example, primitive
from opreg_ops.common import Operand, real_numeric, same


@primitive(
    "floor",
    shape=same,
    dtype=real_numeric,
    examples=[example((3, 4))],
    differentiable=False,
    exact=True,
)
def floor(x: Operand, /) -> Any:
    """Round down. Integers stay as they are."""
    return x if x.dtype.kind in "iu" else numpy.floor(x)
