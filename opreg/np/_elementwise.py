"""The elementwise functions whose call differs from their op's."""

import math

import numpy

from opreg.core.array import NDArray
from opreg.core.dtypes import is_inexact, kind
from opreg.np._arguments import array_of
from opreg.np._dtypes import finfo
from opreg_ops import arithmetic, comparison, complex_parts, logic, magnitudes, statistics
from opreg_ops.common import Operand


def clip(x: NDArray, /, min: Operand = None, max: Operand = None) -> NDArray:
    """Limit elements to a range. The dtype stays, unless integers meet floating-point bounds."""
    if kind(array_of("clip", x).dtype) in "iu":
        # A bound beyond the dtype's range limits nothing.
        limits = numpy.iinfo(x.dtype)
        min = None if isinstance(min, int) and min < limits.min else min
        max = None if isinstance(max, int) and max > limits.max else max
    clipped = magnitudes.clip(x, min, max)
    if is_inexact(clipped.dtype) != is_inexact(x.dtype) or kind(x.dtype) == "b":
        return clipped
    return clipped.astype(x.dtype, copy=False)


def isclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> NDArray:
    """Test `abs(x1 - x2) <= atol + rtol * abs(x2)`. An infinity is close only to itself."""
    first, second = arithmetic.multiply(x1, 1.0), x2 * 1.0
    gap = arithmetic.abs(first - second)
    close: NDArray = comparison.equal(x1, x2) | (
        logic.isfinite(gap) & (gap <= atol + rtol * abs(second))
    )
    return close | (logic.isnan(first) & comparison.not_equal(x2, x2)) if equal_nan else close


def allclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Say whether `isclose` holds everywhere."""
    return bool(statistics.all(isclose(x1, x2, rtol, atol, equal_nan)))


def array_equal(x1: NDArray, x2: NDArray, /) -> bool:
    """Say whether two arrays have the same shape and values."""
    same_shape = array_of("array_equal", x1).shape == array_of("array_equal", x2).shape
    return same_shape and bool(statistics.all(x1 == x2))


def nan_to_num(
    x: NDArray, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> NDArray:
    """Replace NaN and infinities; by default with zero and the dtype's largest numbers."""
    if kind(array_of("nan_to_num", x).dtype) == "c":
        parts = (complex_parts.real(x), complex_parts.imag(x))
        return complex_parts.complex(
            *(nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in parts)
        )
    if not is_inexact(x.dtype):
        return x.copy()
    where, limits = comparison.where, finfo(x)
    result = where(x == math.inf, limits.max if posinf is None else posinf, x)
    result = where(x == -math.inf, limits.min if neginf is None else neginf, result)
    return where(logic.isnan(x), nan, result)
