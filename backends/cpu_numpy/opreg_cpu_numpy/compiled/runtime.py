"""Loading the C runtime, and giving it the addresses that it needs in Python, NumPy and BLAS."""

import array
import ctypes
import importlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from opreg.backend import Spec
from opreg.codegen import c_library
from opreg.errors import DeviceError
from opreg_cpu_numpy.compiled import cache
from opreg_cpu_numpy.compiled.toolchain import Toolchain
from opreg_cpu_numpy.table import Kernel

_PYTHON_FUNCTIONS = (
    *("PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "PyBytes_AsString"),
    *("PyObject_CallObject", "PyObject_CallOneArg", "Py_IncRef", "Py_DecRef"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_NoMemory"),
)
# How builds of BLAS spell their names: a prefix, a suffix and the type of their integers.
_SPELLINGS = (("scipy_", "64_", "i64"), ("", "64_", "i64"), ("scipy_", "", "i32"), ("", "", "i32"))
_OWN_THREADS = 1  # What openblas_get_parallel() says of a build with a pool of its own.

_contiguous = partial(numpy.array, order="C")


def address_of(library: ctypes.CDLL, name: str) -> int:
    function = getattr(library, name, None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


def _array_fields() -> tuple[int, int]:
    """Find `data` and `flags` in NumPy's array struct, which is part of its stable ABI."""
    data = object.__basicsize__
    flags = data + 6 * ctypes.sizeof(ctypes.c_void_p)
    probe = numpy.empty((2, 3)).T
    if (
        ctypes.sizeof(ctypes.c_void_p) != 8
        or ctypes.c_void_p.from_address(id(probe) + data).value != probe.ctypes.data
        or ctypes.c_int.from_address(id(probe) + flags).value != probe.flags.num
    ):
        raise DeviceError("this build of NumPy lays its arrays out in an unknown way")
    return data, flags


def _blas() -> tuple[list[int], str]:
    """Look BLAS up through the NumPy module that links it. Zeros stand for what is not there."""
    library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for prefix, suffix, integer in _SPELLINGS:
        names = (f"{prefix}cblas_{name}{suffix}" for name in ("sgemm", "dgemm", "sgemv", "dgemv"))
        products = [address_of(library, name) for name in names]
        if all(products):
            kind = getattr(library, f"{prefix}openblas_get_parallel{suffix}", None)
            pool = ("gotoblas_pthread", f"{prefix}openblas_get_num_threads{suffix}")
            threads = [address_of(library, name) for name in pool]
            lends = kind is not None and kind() == _OWN_THREADS and all(threads)
            return products + (threads if lends else [0, 0]), integer
    return [0] * 6, "i32"


def _thread_count() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(wanted) if wanted.isdecimal() else cores or 1


class Runtime:
    def __init__(self, toolchain: Toolchain) -> None:
        blas, integer = _blas()
        self.toolchain = toolchain
        self.has_blas, self.shares_threads = bool(blas[0]), bool(blas[-1])
        files = (Path(__file__).with_name(name) for name in ("runtime.c", "matmul.c"))
        texts = [f"typedef {integer} BlasInt;", *(f.read_text(encoding="utf-8") for f in files)]
        self.library = toolchain.load(c_library(texts))
        host = [
            *(address_of(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS),
            *(id(numpy.empty), id(_contiguous), *_array_fields()),
            *(*blas, _thread_count()),
        ]
        (ctypes.c_int64 * len(host)).in_dll(self.library, "host")[:] = host
        prototype = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        self._new_function: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))

    def details(self) -> dict[str, str]:
        has_vector_math = "-lmvec" in self.toolchain.flags
        return {
            "kernels": f"compiled with {self.toolchain.command[0]}",
            "vector math": "glibc's libmvec" if has_vector_math else "exp and tanh only",
            "matrix products": "NumPy's BLAS, "
            + ("directly" if self.has_blas else "through NumPy"),
            "threads": "shared with BLAS" if self.shares_threads else "started for each long loop",
            "kernel cache": str(cache.folder() or "none: no private, writable folder"),
        }

    def function(self, program: Sequence[int], outputs: Sequence[Spec]) -> Kernel:
        """Return a built-in function that runs a program; runtime.c gives the format."""
        bound = (array.array("q", program).tobytes(), *((s.shape, s.dtype) for s in outputs))
        kernel: Kernel = self._new_function(address_of(self.library, "run_method"), bound, None)
        return kernel
