"""Values without their vectors, and the Euclidean norm in one pass."""

from typing import Any

import numpy

from opreg.backend import Call
from opreg_cpu_numpy.table import COMPLEX, WIDE_FLOATS, Array, Kernel, kernel, specialized


def _values(routine: Kernel, x: Array) -> Any:
    """Give NaN for a matrix that is not finite, and keep it from LAPACK, which might not return."""
    finite: Any = numpy.isfinite(x).all(axis=(-2, -1), keepdims=True)
    return numpy.where(finite[..., 0], routine(numpy.where(finite, x, 0)), numpy.nan)


@kernel("svdvals", WIDE_FLOATS + COMPLEX)
def _svdvals(x: Array) -> Any:
    return _values(numpy.linalg.svdvals, x)


@kernel("eigvalsh", WIDE_FLOATS + COMPLEX)
def _eigvalsh(x: Array) -> Any:
    return _values(numpy.linalg.eigvalsh, x + (x.mT.conj() - x) / 2)


@specialized("p_norm", "f")
def _euclidean_norm(call: Call) -> Kernel | None:
    axis, keepdims = call.attributes["axis"], call.attributes["keepdims"]

    def norm(x: Array) -> Any:
        # float64 holds the square of any float32, so nothing needs scaling.
        total = numpy.add.reduce(numpy.square(x, dtype=numpy.float64), axis, keepdims=keepdims)
        return numpy.sqrt(total).astype(numpy.float32)

    return norm if call.attributes["p"] == 2 else None
