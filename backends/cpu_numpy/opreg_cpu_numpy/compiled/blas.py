"""Finding the BLAS that NumPy has loaded, so that C code can call it and borrow its threads."""

import ctypes
import importlib
from collections.abc import Mapping

import attrs

from opreg_cpu_numpy.compiled.toolchain import address_of

# How builds spell their names: a prefix, a suffix and the type of their integers.
_SPELLINGS = (("scipy_", "64_", "i64"), ("", "64_", "i64"), ("scipy_", "", "i32"), ("", "", "i32"))
_OWN_THREADS = 1  # What openblas_get_parallel() says of a build with a pool of its own.


@attrs.frozen
class Blas:
    integer: str
    products: Mapping[str, tuple[int, ...]]
    """The addresses of gemm and gemv, by element type."""
    pool: tuple[int, ...] | None
    """The addresses of a function that runs work on its threads, and of one that counts them."""


def find() -> Blas | None:
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for prefix, suffix, integer in _SPELLINGS:
        products = {
            element: tuple(
                address_of(library, f"{prefix}cblas_{letter}{name}{suffix}")
                for name in ("gemm", "gemv")
            )
            for element, letter in (("f32", "s"), ("f64", "d"))
        }
        if all(map(all, products.values())):
            kind = getattr(library, f"{prefix}openblas_get_parallel{suffix}", None)
            names = ("gotoblas_pthread", f"{prefix}openblas_get_num_threads{suffix}")
            pool = tuple(address_of(library, name) for name in names)
            lends = kind is not None and kind() == _OWN_THREADS and all(pool)
            return Blas(integer, products, pool if lends else None)
    return None
