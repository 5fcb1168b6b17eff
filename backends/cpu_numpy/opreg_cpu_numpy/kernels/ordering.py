"""Sorting and searching."""

from typing import Any

import numpy

from opreg_cpu_numpy.table import Array, kernel


@kernel("argsort")
def _argsort(x: Array, *, axis: int, descending: bool) -> Any:
    if not descending:
        return x.argsort(axis, kind="stable")
    # Sorting the reverse and reversing that keeps equal elements in their order.
    return x.shape[axis] - 1 - numpy.flip(numpy.flip(x, axis).argsort(axis, kind="stable"), axis)


@kernel("sort")
def _sort(x: Array, *, axis: int, descending: bool) -> Any:
    # Only stability could tell 0.0 from -0.0, and NumPy's unstable sort is many times faster.
    has_zeros = x.dtype.kind == "f" and not x.all()
    ordered = numpy.sort(numpy.flip(x, axis) if descending else x, axis, stable=has_zeros)
    return numpy.flip(ordered, axis) if descending else ordered


kernel("searchsorted")(numpy.searchsorted)
