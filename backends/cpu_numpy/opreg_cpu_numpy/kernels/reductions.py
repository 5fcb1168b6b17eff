"""Reductions, running totals and products of matrices."""

from functools import partial

import numpy

from opreg.backend import Call
from opreg_cpu_numpy.table import (
    COMPLEX,
    INTEGERS,
    WIDE_FLOATS,
    Kernel,
    kernel,
    specialized,
)

# NumPy would add half precision up in half precision.
_SUMMABLE = INTEGERS + WIDE_FLOATS + COMPLEX

kernel("sum", _SUMMABLE)(numpy.add.reduce)
kernel("prod", _SUMMABLE)(numpy.multiply.reduce)
kernel("max")(numpy.maximum.reduce)
kernel("min")(numpy.minimum.reduce)
kernel("any")(numpy.ndarray.any)
kernel("all")(numpy.ndarray.all)
kernel("argmax")(numpy.ndarray.argmax)
kernel("argmin")(numpy.ndarray.argmin)
kernel("cumulative_sum", _SUMMABLE)(numpy.add.accumulate)
kernel("cumulative_prod", _SUMMABLE)(numpy.multiply.accumulate)
kernel("matmul", _SUMMABLE)(numpy.matmul)


@specialized("mean", WIDE_FLOATS)
def _mean(call: Call) -> Kernel | None:
    (whole,), (result,) = call.inputs, call.outputs or ()
    if whole is None or not whole.size:
        return None
    total, count = partial(numpy.add.reduce, **call.attributes), whole.size // result.size
    return lambda x: total(x) / count
