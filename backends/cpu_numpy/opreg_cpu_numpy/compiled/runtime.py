"""Loading the C runtime, and giving it the addresses that it needs in Python, NumPy and BLAS."""

import array
import ctypes
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from opreg.codegen import c_library
from opreg.errors import DeviceError
from opreg.extend import cpu_count
from opreg_cpu_numpy.compiled import blas
from opreg_cpu_numpy.compiled.toolchain import Toolchain, address_of, disk, load
from opreg_cpu_numpy.table import Kernel

_PYTHON_FUNCTIONS = (
    *("PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "PyBytes_AsString"),
    *("PyObject_CallObject", "PyObject_CallOneArg", "Py_IncRef", "Py_DecRef"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_NoMemory"),
)

_contiguous = partial(numpy.array, order="C")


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


def _thread_limits(found: blas.Blas | None) -> list[int]:
    """The fields of `limits` in threads.c. A BLAS that can be asked reads the variables itself."""
    if found and found.thread_limit:
        return [cpu_count(), found.thread_limit]
    settings = (os.environ.get(f"{name}_NUM_THREADS", "") for name in ("OPENBLAS", "OMP"))
    wanted = [int(text) for text in settings if text.isdecimal() and int(text)]
    return [min([cpu_count(), *wanted[:1]]), 0]


class Runtime:
    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain
        self.blas = blas.find()
        files = (Path(__file__).with_name(name) for name in ("shares.c", "threads.c", "runtime.c"))
        source = c_library(file.read_text(encoding="utf-8") for file in files)
        (self.library,) = load([(toolchain, source)])
        (ctypes.c_int64 * 2).in_dll(self.library, "limits")[:] = [*_thread_limits(self.blas)]
        # Once glibc has seen so large a block freed, it keeps the pages of smaller ones for reuse.
        # Fresh pages would cost a large eager op as much as its arithmetic. None is touched here.
        numpy.empty(31 << 20, "uint8")
        self.has_vector_math = bool(ctypes.c_int.in_dll(self.library, "has_vector_math"))
        self.has_wide_vectors = bool(ctypes.c_int.in_dll(self.library, "has_wide_vectors"))
        host: list[Any] = [
            *(address_of(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS),
            *(id(numpy.empty), id(_contiguous), *_array_fields()),
        ]
        (ctypes.c_int64 * len(host)).in_dll(self.library, "host")[:] = host
        prototype = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        self._new_function: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))

    def details(self) -> dict[str, str]:
        by_blas = "NumPy's BLAS, " + ("directly" if self.blas else "through NumPy")
        return {
            "kernels": f"compiled with {self.toolchain.command[0]}",
            "vector math": "glibc's libmvec" if self.has_vector_math else "left to NumPy",
            "matrix products": "opreg's own, in AVX-512"
            if self.has_wide_vectors and self.blas
            else by_blas,
            "threads": f"{self.library.thread_limit()} (usable CPUs: {cpu_count()})",
            "kernel cache": str(disk.folder() or "none: no private, writable folder"),
        }

    def function(self, program: Sequence[int], outputs: Sequence[tuple[Any, Any]]) -> Kernel:
        """Return a built-in function of a program, as in runtime.c, and (shape, dtype) pairs."""
        bound = (array.array("q", program).tobytes(), *outputs)
        kernel: Kernel = self._new_function(address_of(self.library, "run_method"), bound, None)
        return kernel
