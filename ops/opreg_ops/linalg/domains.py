"""Domain functions: they turn any NumPy array into matrices on which a factorization is stable."""

from typing import Any

import numpy

from opreg import rules


def _orthonormal(rows: int, columns: int, seed: int) -> Any:
    return numpy.linalg.qr(numpy.random.default_rng(seed).normal(size=(rows, columns)))[0]


def _near_spectrum(x: Any, *, hermitian: bool) -> Any:
    """Return a fixed dense matrix with singular values 1, 2, ..., moved a little toward `x`."""
    if x.ndim < 2 or not x.size:
        return x
    rows, columns = x.shape[-2:]
    rank = min(rows, columns)
    if rules.kind(x.dtype) not in "fc":
        graded = numpy.eye(rows, columns) * numpy.arange(1, columns + 1)
        return numpy.broadcast_to(graded, x.shape).astype(x.dtype, order="C")
    wide = numpy.nan_to_num(x.astype(numpy.complex128))
    # Its norm stays under 1/2, so the singular values keep their order and stay apart.
    nudge = (numpy.tanh(wide.real) + 1j * numpy.tanh(wide.imag)) / (4 * max(rows, columns))
    left = _orthonormal(rows, rank, seed=0)
    right = _orthonormal(columns, rank, seed=0 if hermitian else 1)
    result = (left * numpy.arange(1, rank + 1)) @ right.T + nudge
    if hermitian and rows == columns:
        result = (result + result.mT.conj()) / 2
    return (result if x.dtype.kind == "c" else result.real).astype(x.dtype, order="C")


def well_conditioned(x: Any) -> Any:
    """Make matrices of full rank whose singular values are distinct."""
    return _near_spectrum(x, hermitian=False)


def positive_definite(x: Any) -> Any:
    """Make Hermitian matrices whose eigenvalues are positive and distinct."""
    return _near_spectrum(x, hermitian=True)
