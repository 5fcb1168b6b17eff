"""Pooling, as one pass over strided slices for each place in the window.

Results keep their input's order in memory, which after a convolution has the batch innermost.
"""

import itertools
import math
from typing import Any

import numpy

from opreg.backend import Call
from opreg_cpu_numpy.kernels.convolution import Shape, per_axis
from opreg_cpu_numpy.kernels.layers import masked
from opreg_cpu_numpy.table import WIDE_FLOATS, Array, Kernel, specialized

_MOST_PLACES = 256  # For larger windows the op's body, which is one reduction, is faster.

# For a place in the window: the windows for which it is inside the input, and where it is then.
Tap = tuple[tuple[Any, ...], tuple[Any, ...]]


def _taps(call: Call, x: Shape, out: Shape, with_padding: bool = False) -> list[Tap] | None:
    """List the taps in row-major order. `with_padding` counts the padding as inside."""
    options, ndim = call.attributes, len(x) - 2
    kernel, padding = per_axis(options["kernel"], ndim), per_axis(options["padding"], ndim)
    stride = per_axis(options["stride"] or kernel, ndim)
    if math.prod(kernel) > _MOST_PLACES:
        return None
    choices = []
    for size, count, width, step, pad in zip(x[2:], out[2:], kernel, stride, padding, strict=True):
        size, pad = (size + 2 * pad, 0) if with_padding else (size, pad)
        pairs = []
        for shift in range(-pad, width - pad):
            first, stop = max(0, -(shift // step)), min(count, (size - 1 - shift) // step + 1)
            if first < stop:
                inside = slice(first * step + shift, (stop - 1) * step + shift + 1, step)
                pairs.append((slice(first, stop), inside))
        choices.append(pairs)
    return [
        ((..., *(pair[0] for pair in tap)), (..., *(pair[1] for pair in tap)))
        for tap in itertools.product(*choices)
    ]


def _reduced(combine: numpy.ufunc, start: float, x: Array, shape: Shape, taps: list[Tap]) -> Array:
    result = numpy.full_like(x, start, shape=shape)
    for windows, places in taps:
        part = result[windows]
        combine(part, x[places], out=part)
    return result


def _ends(call: Call) -> tuple[Shape, Shape]:
    """Return the shapes of the first input and of the result."""
    first, (result,) = call.inputs[0], call.outputs or ()
    assert first is not None
    return first.shape, result.shape


@specialized("max_pool", WIDE_FLOATS)
def _max_pool(call: Call) -> Kernel | None:
    shape, pooled = _ends(call)
    if (taps := _taps(call, shape, pooled)) is None:
        return None
    return lambda x: _reduced(numpy.maximum, -numpy.inf, x, pooled, taps)


@specialized("max_pool_grad", WIDE_FLOATS)
def _max_pool_grad(call: Call) -> Kernel | None:
    pooled, shape = _ends(call)
    if (taps := _taps(call, shape, pooled)) is None:
        return None

    def route(head: Array, x: Array) -> Array:
        largest = _reduced(numpy.maximum, -numpy.inf, x, pooled, taps)
        has_nan = numpy.isnan(largest).any()
        if head.strides != largest.strides:
            head, given = numpy.empty_like(largest), head
            head[...] = given
        result, waiting = numpy.zeros_like(x), numpy.ones_like(largest, bool)
        for windows, places in taps:
            hit = x[places] == largest[windows]
            if has_nan:
                hit |= numpy.isnan(x[places])
            unserved, target = waiting[windows], result[places]
            hit &= unserved
            unserved ^= hit
            target += masked(head[windows], hit)
        return result

    return route


def _areas(call: Call, shape: Shape, pooled: Shape) -> Array:
    """Count what each window's sum is divided by."""
    areas = numpy.zeros(pooled[2:], (call.outputs or ())[0].dtype)
    for windows, _ in _taps(call, shape, pooled, call.attributes["count_include_pad"]) or ():
        areas[windows] += 1
    return areas


@specialized("avg_pool", WIDE_FLOATS)
def _avg_pool(call: Call) -> Kernel | None:
    shape, pooled = _ends(call)
    if (taps := _taps(call, shape, pooled)) is None:
        return None
    areas = _areas(call, shape, pooled)

    def average(x: Array) -> Array:
        result = _reduced(numpy.add, 0, x, pooled, taps)
        result /= areas
        return result

    return average


@specialized("avg_pool_grad", WIDE_FLOATS)
def _avg_pool_grad(call: Call) -> Kernel | None:
    pooled, shape = _ends(call)
    if (taps := _taps(call, shape, pooled)) is None:
        return None
    areas = _areas(call, shape, pooled)

    def spread(head: Array) -> Array:
        shares, result = head / areas, numpy.zeros_like(head, shape=shape)
        for windows, places in taps:
            target = result[places]
            target += shares[windows]
        return result

    return spread
