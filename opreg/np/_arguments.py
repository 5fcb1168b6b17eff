"""Checking the arguments of this namespace's functions."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from opreg._foreign import not_an_array
from opreg.core.array import NDArray
from opreg.errors import ArgumentError, ShapeError

Axes: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = int | Sequence[int]


def array_of(name: str, x: object) -> NDArray:
    if not isinstance(x, NDArray):
        raise not_an_array(f"{name}: needs an opreg array", x)
    return x


def arrays_of(name: str, arrays: Iterable[object]) -> list[NDArray]:
    found = [array_of(name, x) for x in arrays]
    if not found:
        raise ArgumentError(f"{name}: needs at least one array")
    return found


def is_several(given: object) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0


def integers_of(name: str, given: Any) -> tuple[int, ...]:
    """Return one integer or several as a tuple."""
    try:
        return tuple(map(operator.index, given if is_several(given) else (given,)))
    except TypeError:
        raise ArgumentError(f"{name}: needs an integer or several, not {given!r}") from None


def shape_of(name: str, given: Any) -> tuple[int, ...]:
    shape = integers_of(name, given)
    if shape and min(shape) < 0:
        raise ShapeError(f"{name}: sizes must be 0 or more, got {shape}")
    return shape


def line_or_axis(name: str, x: NDArray, axis: int | None) -> tuple[NDArray, int]:
    """Follow NumPy, where no axis means the only axis of the flattened array."""
    return (array_of(name, x).reshape((x.size,)), 0) if axis is None else (array_of(name, x), axis)
