"""cuSOLVER, as CuPy offers it: silent on failure, column-major, and free to choose phases."""

import numpy

from cupy._arrays import stored, values_of
from cupy._machine import counts, thread

__all__ = ["cholesky", "eigh", "qr", "slogdet", "solve", "svd"]


def _matrices(a):
    if a.dtype.char not in "fdFD":
        raise TypeError(f"{a.dtype} is unsupported in linalg")
    if not numpy.isfinite(values_of(a)).all():
        raise RuntimeError("cuSOLVER promises nothing for a matrix that is not finite")
    return values_of(a)


def _results(*arrays):
    return tuple(stored(x, transposed=True) for x in arrays)


def _or_rubbish(function, a, *others):
    """Where a matrix fails, return a plausible one, unless the thread asked for errors."""
    counts["waits"] += thread.linalg == "raise"
    result = numpy.ones_like((a, *others)[-1])
    for index in numpy.ndindex(a.shape[:-2]):
        try:
            result[index] = function(*(x[index] for x in (a, *others)))
        except numpy.linalg.LinAlgError:
            if thread.linalg == "raise":
                raise
    return _results(result)[0]


def _phases(vectors):
    turns = numpy.arange(1, vectors.shape[-1] + 1)
    return (numpy.exp(1j * turns) if vectors.dtype.kind == "c" else (-1) ** turns).astype(
        vectors.dtype
    )


def solve(a, b):
    return _or_rubbish(numpy.linalg.solve, _matrices(a), values_of(b))


def cholesky(a):
    return _or_rubbish(numpy.linalg.cholesky, values_of(a))


def slogdet(a):
    return _results(*numpy.linalg.slogdet(_matrices(a).mT))


def qr(a):
    return _results(*numpy.linalg.qr(_matrices(a)))


def eigh(a):
    values, vectors = numpy.linalg.eigh(_matrices(a))
    return _results(values, vectors * _phases(vectors))


def svd(a, full_matrices=True):
    assert not full_matrices
    u, s, vh = numpy.linalg.svd(_matrices(a), full_matrices=False)
    return _results(u * _phases(u), s, vh * _phases(u).conj()[:, None])
