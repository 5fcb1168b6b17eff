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


def _first_in_order(rows: Array, k: int, largest: bool) -> Any:
    """Return the places in each row of the `k` elements that a stable sort would put first."""
    place = -k if largest else k - 1
    last = numpy.partition(rows, place, axis=1)[:, place, None]
    chosen = rows >= last if largest else rows <= last
    if numpy.count_nonzero(chosen) > len(rows) * k:
        ties = rows == last
        room = k - (chosen & ~ties).sum(axis=1, keepdims=True)
        chosen &= ~ties | (ties.cumsum(axis=1) <= room)
    return (numpy.flatnonzero(chosen) % rows.shape[1]).reshape(len(rows), k)


@kernel("topk")
def _topk(x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    lines = x.swapaxes(axis, -1)
    if x.size and 0 < k * 4 <= lines.shape[-1] and not numpy.isnan(x).any():
        places = _first_in_order(lines.reshape(-1, lines.shape[-1]), k, largest)
        places = places.reshape(*lines.shape[:-1], k)
        order = _argsort(numpy.take_along_axis(lines, places, -1), axis=-1, descending=largest)
        places = numpy.take_along_axis(places, order, -1)
    else:
        places = _argsort(lines, axis=-1, descending=largest)[..., :k]
    indices = places.swapaxes(axis, -1)
    return numpy.take_along_axis(x, indices, axis), indices


kernel("searchsorted")(numpy.searchsorted)
