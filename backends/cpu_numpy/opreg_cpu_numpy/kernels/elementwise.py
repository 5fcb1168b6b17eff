"""Ops that are one NumPy ufunc, or nearly."""

from typing import Any

import numpy

from opreg.backend import Call
from opreg_cpu_numpy.table import (
    BOOLS,
    COMPLEX,
    FLOATS,
    INTEGERS,
    WIDE_FLOATS,
    Array,
    Kernel,
    kernel,
    specialized,
)

for _name in (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "maximum", "minimum", "conj"),
    *("exp", "log", "log2", "log10", "logaddexp", "sqrt", "square", "hypot", "copysign"),
    *(
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "atan",
        "asinh",
        "acosh",
        "atanh",
    ),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite"),
):
    kernel(_name)(getattr(numpy, _name))

for _name in ("ceil", "trunc", "signbit", "reciprocal"):
    kernel(_name, FLOATS)(getattr(numpy, _name))

kernel("round", FLOATS + COMPLEX)(numpy.rint)
kernel("nextafter", WIDE_FLOATS)(numpy.nextafter)  # In float16 NumPy keeps the first zero.
kernel("sign", INTEGERS + FLOATS)(numpy.sign)


@kernel("clip")
def _clip(x: Array, low: Array | None, high: Array | None) -> Any:
    raised = x if low is None else numpy.maximum(x, low)
    return raised if high is None else numpy.minimum(raised, high)


@specialized("astype")
def _astype(call: Call) -> Kernel | None:
    (source,), (target,) = call.inputs, call.outputs or ()
    assert source is not None
    # The definition saturates floats that become integers, and drops imaginary parts silently.
    if source.dtype.char in BOOLS + INTEGERS or (
        source.dtype.char in FLOATS and target.dtype.char in FLOATS
    ):
        dtype = target.dtype
        return lambda x: x.astype(dtype)
    return None
