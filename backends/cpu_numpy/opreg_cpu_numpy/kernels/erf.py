"""The error function, which NumPy lacks, as short Taylor series around evenly spaced nodes."""

import functools
import math

import numpy

from opreg_cpu_numpy.table import Array, kernel

_NODES_PER_UNIT = 256
_LAST = 6  # From here on, erf rounds to 1 in float64.
_DEGREES = {4: 3, 8: 6}  # By item size: the next term is below that dtype's rounding.
_BLOCK = 8192  # Elements, so that every pass stays in the cache.


@functools.cache
def _coefficients(width: int) -> list[Array]:
    """Return each power's coefficient at every node, highest power first."""
    nodes = numpy.arange(_LAST * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * numpy.exp(-nodes * nodes)
    terms = [numpy.array([math.erf(node) for node in nodes]), slope]
    # The recurrence that f'' = -2 x f' puts on the coefficients.
    for n in range(_DEGREES[width] - 1):
        terms.append(-2 * ((n + 1) * nodes * terms[n + 1] + n * terms[n]) / ((n + 1) * (n + 2)))
    return [term.astype(f"f{width}") for term in reversed(terms)]


@kernel("erf", "efdE")
def _erf(x: Array) -> Array:
    width = max(x.itemsize, 4)
    values = x.astype(f"f{width}", copy=False).ravel()
    highest, *others = _coefficients(width)
    result = numpy.empty_like(values)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        size = numpy.minimum(numpy.abs(block), _LAST)
        node = numpy.rint(size * _NODES_PER_UNIT)
        offset = size - node / _NODES_PER_UNIT
        places = node.astype(numpy.intp)  # Any place serves a NaN, whose offset is NaN.
        total = highest.take(places, mode="clip")
        for coefficients in others:
            total *= offset
            total += coefficients.take(places, mode="clip")
        numpy.copysign(total, block, out=result[start : start + _BLOCK])
    return result.reshape(x.shape).astype(x.dtype, copy=False)
