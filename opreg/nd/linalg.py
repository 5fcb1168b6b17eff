"""MXNet's linear algebra, on the last two axes. `opreg.np.linalg` has the rest."""

from opreg import np
from opreg.core.array import NDArray
from opreg.nd._spelling import spelling
from opreg_ops.linalg import determinants, products, solving, spectral, triangular

__all__ = [
    "det",
    "extractdiag",
    "gelqf",
    "gemm",
    "gemm2",
    "inverse",
    "makediag",
    "potrf",
    "potri",
    "slogdet",
    "sumlogdiag",
    "syevd",
    "syrk",
    "trmm",
    "trsm",
]


def _oriented(x: NDArray, transpose: bool) -> NDArray:
    return x.mT if transpose else x


def _scaled(x: NDArray, alpha: float) -> NDArray:
    return x.copy() if alpha == 1 else x * alpha


@spelling
def gemm2(
    A: NDArray,
    B: NDArray,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
) -> NDArray:
    """Return `alpha * A @ B`. The matrices' rows lie along `axis`."""
    if axis != -2:
        A, B = np.moveaxis(A, axis, -2), np.moveaxis(B, axis, -2)
    product = _oriented(A, transpose_a) @ _oriented(B, transpose_b)
    return _scaled(product if axis == -2 else np.moveaxis(product, -2, axis), alpha)


@spelling
def gemm(
    A: NDArray,
    B: NDArray,
    C: NDArray,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    axis: int = -2,
) -> NDArray:
    """Return `alpha * A @ B + beta * C`."""
    return gemm2(A, B, transpose_a, transpose_b, alpha, axis) + _scaled(C, beta)


@spelling
def syrk(A: NDArray, transpose: bool = False, alpha: float = 1.0) -> NDArray:
    """Return `alpha * A @ A.T`, or with `transpose`, `alpha * A.T @ A`."""
    return gemm2(A, A, transpose, not transpose, alpha)


@spelling
def gelqf(A: NDArray) -> list[NDArray]:
    """Return Q with orthonormal rows and a lower triangular L such that `A = L @ Q`."""
    return list(triangular.gelqf(A))


@spelling
def potrf(A: NDArray) -> NDArray:
    """Return the lower Cholesky factor of a symmetric, positive definite matrix."""
    return triangular.cholesky(A)


@spelling
def potri(A: NDArray) -> NDArray:
    """Return the inverse of the matrix whose lower Cholesky factor is A."""
    identity = np.eye(A.mT.shape[-1], dtype=A.dtype, device=A.context).broadcast_like(A)
    return syrk(trsm(A, identity), transpose=True)


@spelling
def syevd(A: NDArray) -> list[NDArray]:
    """Return a symmetric matrix's eigenvectors, as rows, and its rising eigenvalues."""
    values, vectors = spectral.eigh(A)
    return [vectors.swapaxes(-1, -2), values]


@spelling
def trsm(
    A: NDArray,
    B: NDArray,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> NDArray:
    """Solve `A @ X = alpha * B`, or with `rightside`, `X @ A = alpha * B`, for a triangular A."""
    flipped = bool(transpose) != bool(rightside)
    solution = solving.solve_triangular(
        _oriented(A, flipped), _oriented(B, rightside), upper=bool(lower) == flipped
    )
    return _scaled(_oriented(solution, rightside), alpha)


@spelling
def trmm(
    A: NDArray,
    B: NDArray,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> NDArray:
    """Return `alpha * A @ B`, or with `rightside`, `alpha * B @ A`, for a triangular A."""
    triangle = _oriented(np.tril(A) if lower else np.triu(A), transpose)
    return _scaled(B @ triangle if rightside else triangle @ B, alpha)


@spelling
def extractdiag(A: NDArray, offset: int = 0) -> NDArray:
    """Return a diagonal of each matrix."""
    return products.diagonal(A, offset=offset)


@spelling
def makediag(A: NDArray, offset: int = 0) -> NDArray:
    """Make a matrix of each vector, which lies on diagonal `offset`."""
    widths = [0, 0] * (A.ndim - 1) + [max(offset, 0), max(-offset, 0)]
    rows = A.pad("constant", widths)[..., None, :]
    return np.where(np.eye(rows.shape[-1], k=offset, dtype=np.bool, device=A.context), rows, 0)


@spelling
def sumlogdiag(A: NDArray) -> NDArray:
    """Sum the logarithms of each matrix's diagonal."""
    return extractdiag(A).log().sum(-1)


@spelling
def inverse(A: NDArray) -> NDArray:
    """Invert each matrix."""
    return solving.inv(A)


@spelling
def det(A: NDArray) -> NDArray:
    """Return each matrix's determinant."""
    return determinants.det(A)


@spelling
def slogdet(A: NDArray) -> list[NDArray]:
    """Return the sign of each determinant, and the logarithm of its absolute value."""
    return list(determinants.slogdet(A))
