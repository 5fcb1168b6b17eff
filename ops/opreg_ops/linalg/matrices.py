"""Rules and small helpers that the linear algebra ops share."""

from collections.abc import Callable
from typing import Any

import numpy

from opreg import NDArray, rules
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg_ops import comparison, complex_parts, reductions
from opreg_ops.common import DType, Shape, accumulator, real_dtype
from opreg_ops.manipulation import diagonal_numbers
from opreg_ops.matmul import adjoint


def matrix_shape(x: Shape) -> Shape:
    if len(x) < 2:
        raise ShapeError(f"needs a matrix or a stack of matrices, got shape {x}; add an axis")
    return x


def square_shape(x: Shape) -> Shape:
    if matrix_shape(x)[-1] != x[-2]:
        raise ShapeError(f"needs square matrices in the last two axes, got shape {x}")
    return x


def full_precision(dtype: DType) -> DType:
    """Dtype rule of the primitives: what LAPACK and its kin can take."""
    if dtype.char not in "fdFD":
        raise DTypeError(
            f"needs float32, float64, complex64 or complex128, got {dtype.name}; cast with astype()"
        )
    return dtype


def checked_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    return value


def working(x: NDArray) -> NDArray:
    """Cast to the dtype to compute in: integers and half precision become float32."""
    return x.astype(accumulator(rules.to_inexact(x.dtype)), copy=False)


def rounded(result: NDArray, x: NDArray) -> NDArray:
    """Undo `working`, for a result that was computed from `x`."""
    dtype = rules.to_inexact(x.dtype)
    return result.astype(dtype if result.dtype.kind == "c" else real_dtype(dtype), copy=False)


def identity_like(x: NDArray) -> NDArray:
    """Return one matrix of the size of those in `x`, with ones on its diagonal."""
    return (diagonal_numbers(x) == 0).astype(x.dtype)


def hermitian_from_lower(x: NDArray) -> NDArray:
    """Mirror the lower triangle into the upper one, and make the diagonal real."""
    place, where = diagonal_numbers(x), comparison.where
    return where(place < 0, x, where(place > 0, adjoint(x), complex_parts.real(x)))


def nowhere(mask: NDArray) -> NDArray:
    return reductions.sum(mask) == 0


def each_or_else(
    function: Callable[..., Any], placeholders: tuple[Any, ...], *stacks: Any
) -> tuple[Any, ...]:
    """Apply a NumPy routine to stacks of matrices; where it fails on one, take `placeholders`."""

    def attempt(*matrices: Any) -> Any:
        try:
            return function(*matrices)
        except numpy.linalg.LinAlgError:
            return None

    whole = attempt(*stacks)
    if whole is not None:
        return tuple(whole)
    batch = stacks[0].shape[:-2]
    results = tuple(numpy.broadcast_to(p, batch + p.shape).copy() for p in placeholders)
    for index in numpy.ndindex(batch):
        parts = attempt(*(stack[index] for stack in stacks))
        for result, part in zip(results, parts or (), strict=False):
            result[index] = part
    return results


def on_finite(function: Callable[[Any], Any], x: Any) -> tuple[Any, ...]:
    """Apply a NumPy routine, with NaN in every output for a matrix that is not finite.

    LAPACK never sees such a matrix, as its iterations might not end.
    """
    finite = numpy.isfinite(x).all(axis=(-2, -1))
    if finite.all():
        return tuple(function(x))
    stand_in = numpy.eye(*x.shape[-2:], dtype=x.dtype)
    results = tuple(map(numpy.array, function(numpy.where(finite[..., None, None], x, stand_in))))
    for result in results:
        result[~finite] = numpy.nan
    return results


def hermitian_part(x: Any) -> Any:
    """Average NumPy matrices with their adjoints, leaving Hermitian ones exactly as they are."""
    return x + (x.mT.conj() - x) / 2
