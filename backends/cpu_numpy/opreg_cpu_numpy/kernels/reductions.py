"""Reductions and products of matrices."""

from functools import partial

import numpy

from opreg.backend import Call
from opreg_cpu_numpy.table import COMPLEX, INTEGERS, WIDE_FLOATS, Kernel, kernel, specialized

# NumPy would add half precision up in half precision.
_SUMMABLE = INTEGERS + WIDE_FLOATS + COMPLEX


@specialized("sum", _SUMMABLE)
def _sum(call: Call) -> Kernel:
    return partial(numpy.add.reduce, **call.attributes)


@specialized("max")
def _max(call: Call) -> Kernel:
    return partial(numpy.maximum.reduce, **call.attributes)


kernel("matmul", _SUMMABLE)(numpy.matmul)
