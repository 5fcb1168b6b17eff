"""The Array API's `linalg` extension, and NumPy's `norm`.

Matrices are the last two axes, and any before them are a stack. Factorizations compute half
precision in float32, and integers give float32.

- `cholesky`, `eigh` and `eigvalsh` average the matrix with its adjoint, so fill both triangles.
- `qr` has LAPACK's signs. In `eigh` and `svd`, the largest element of each eigenvector and of
  each left singular vector is real and positive.
- `solve`, `inv` and a negative `matrix_power` raise LinAlgError when a pivot is exactly zero.
  `cholesky` raises it unless the matrix is finite and positive definite. Other factorizations
  give NaN for a matrix that is not finite, and leave the rest of the stack alone.
- The norm of no elements is 0, or infinity for a negative order.

Gradients have any order, with any subset of the outputs unused:

- `det` has them at singular matrices too. From the second order on, each costs a factor of n.
- Eigenvalues and singular values have a first gradient where they repeat. Their higher orders,
  and the gradients of their vectors, need distinct values.
- `qr` needs full rank, and `pinv` takes the rank for constant. A norm's gradient at 0 is 0.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from opreg.core.array import NDArray
from opreg.errors import LinAlgError, ShapeError
from opreg.np import matmul, matrix_transpose, tensordot, vecdot
from opreg.rules import normalize_axes
from opreg_ops.linalg import determinants, products, spectral, triangular
from opreg_ops.linalg.determinants import det
from opreg_ops.linalg.norms import matrix_norm, vector_norm
from opreg_ops.linalg.products import cross, diagonal, outer, trace
from opreg_ops.linalg.solving import inv, solve
from opreg_ops.linalg.spectral import eigvalsh, svdvals
from opreg_ops.linalg.triangular import cholesky

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EighResult(NamedTuple):
    eigenvalues: NDArray
    eigenvectors: NDArray


class QRResult(NamedTuple):
    Q: NDArray
    R: NDArray


class SlogdetResult(NamedTuple):
    sign: NDArray
    logabsdet: NDArray


class SVDResult(NamedTuple):
    U: NDArray
    S: NDArray
    Vh: NDArray


def eigh(x: NDArray, /) -> EighResult:
    """Return the rising eigenvalues of Hermitian matrices, and their eigenvectors as columns."""
    return EighResult(*spectral.eigh(x))


def qr(x: NDArray, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Return `Q` with orthonormal columns and upper triangular `R`, such that `Q @ R = x`."""
    return QRResult(*triangular.qr(x, mode=mode))


def slogdet(x: NDArray, /) -> SlogdetResult:
    """Return the determinant's sign, and the log of its magnitude."""
    return SlogdetResult(*determinants.slogdet(x))


def svd(x: NDArray, /, *, full_matrices: bool = True) -> SVDResult:
    """Return `U`, the falling singular values and `Vh`; with `full_matrices`, both are square."""
    return SVDResult(*spectral.svd(x, full_matrices=full_matrices))


def matrix_power(x: NDArray, n: int, /) -> NDArray:
    """Raise square matrices to an integer power. A negative one inverts them first."""
    return products.matrix_power(x, n=n)


def matrix_rank(x: NDArray, /, *, rtol: float | NDArray | None = None) -> NDArray:
    """Count the singular values above `rtol` times the largest; by default `max(m, n) * eps`."""
    return spectral.matrix_rank(x, rtol)


def pinv(x: NDArray, /, *, rtol: float | NDArray | None = None) -> NDArray:
    """Compute the pseudo-inverse, dropping the singular values that `matrix_rank` leaves out."""
    return spectral.pinv(x, rtol)


def norm(
    x: NDArray,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> NDArray:
    """Compute a vector norm over one axis or a matrix norm over two, as NumPy's `norm` does.

    Without `ord`, it is the square root of the sum of squares, over any number of axes.
    """
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ShapeError(
            f"norm: ord={ord!r} needs one axis or two, got {len(axes)} of shape {x.shape}; "
            "give axis=, or use vector_norm()"
        )
    others = [i for i in range(x.ndim) if i not in axes]
    result = matrix_norm(x.transpose(*others, *axes), ord=ord)
    if not keepdims:
        return result
    return result.reshape([1 if i in axes else size for i, size in enumerate(x.shape)]).copy()
