"""The backend contract, on NumPy arrays."""

import importlib
import math
import pkgutil
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

from opreg.backend import DTYPES, Backend, Call
from opreg.errors import DeviceError
from opreg.extend import references
from opreg_cpu_numpy import halves, kernels
from opreg_cpu_numpy.kernels import updates
from opreg_cpu_numpy.kernels.shapes import window
from opreg_cpu_numpy.table import FACTORIES, IN_C, NEVER, TABLE, WIDE_FLOATS, Array, Kernel

if TYPE_CHECKING:
    from opreg_cpu_numpy.compiled.linker import CLinker

_DTYPES = frozenset(DTYPES)
_MEMORY_KEYS = (b"VmRSS", b"VmHWM", b"MemTotal")
# From this many multiplications, NumPy's product would leave BLAS's threads spinning against ours.
_THREADED_PRODUCT = 450_000


class CpuBackend(Backend):
    name = "cpu_numpy"
    device_type = "cpu"
    contract_version = 2
    runs_definitions = True

    def __init__(self) -> None:
        for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
            importlib.import_module(module.name)

    def device_count(self) -> int:
        return 1

    def check_device(self, device_id: int) -> None:
        """Every id is a context of its own on the one host."""

    def dtypes(self, device_id: int) -> Collection[numpy.dtype[Any]]:
        return _DTYPES

    def kernels(self) -> Mapping[str, Kernel]:
        return TABLE

    def select(self, call: Call) -> Kernel | None:
        if halves.is_large(call):
            return halves.kernel_for(call, self.select, _compiled_on_first_call)
        kernel = FACTORIES[call.name](call)
        return _compiled_on_first_call(call, kernel) if kernel and _is_faster_in_c(call) else kernel

    def wrap(self, kernel: Kernel, call: Call) -> Kernel:
        if call.outputs is not None and all(spec.shape for spec in call.outputs):
            return kernel

        def with_arrays(*arrays: Array) -> Any:
            result = kernel(*arrays)
            if isinstance(result, tuple | list):
                return tuple(map(_unboxed, result))
            return _unboxed(result)

        return with_arrays

    def from_host(self, array: Array, device_id: int) -> Array:
        return array

    def to_host(self, buffer: Array) -> Array:
        return buffer

    def copy_to_device(self, buffer: Array, device_id: int) -> Array:
        return buffer

    def describe(self, buffer: Array) -> tuple[tuple[int, ...], numpy.dtype[Any], None]:
        if not isinstance(buffer, numpy.ndarray):
            raise TypeError("this backend's buffers are NumPy arrays")
        return buffer.shape, buffer.dtype, None

    def synchronize(self, device_id: int) -> None:
        """Kernels finish before they return."""

    def is_private(self, buffer: Array) -> bool:
        flags = buffer.flags
        if not flags.carray:
            return False
        if flags.owndata:
            return True
        owned = isinstance(buffer.base, numpy.ndarray) and buffer.base.flags.owndata
        return owned and references(lambda: buffer.base) == 1

    def update_in_place(
        self, buffer: Array, value: Array, strides: tuple[int, ...], offset: int
    ) -> None:
        window(buffer, value.shape, strides, offset)[...] = value

    def select_in_place(self, call: Call) -> Kernel | None:
        return updates.select(call)

    def exportable(self, buffer: Array) -> Array:
        return buffer

    def fuser(self, device_id: int) -> Any:
        linker = _linker()
        return None if isinstance(linker, DeviceError) else linker

    def memory(self, device_id: int) -> tuple[int, int, int] | None:
        """The whole process's resident memory, and the machine's, as Linux tells them."""
        try:
            text = Path("/proc/self/status").read_bytes() + Path("/proc/meminfo").read_bytes()
            sizes = dict(re.findall(rb"(\w+):\s*(\d+) kB", text))
            in_use, peak, total = (int(sizes[key]) << 10 for key in _MEMORY_KEYS)
        except (OSError, KeyError):
            return None
        return in_use, peak, total

    def details(self) -> Mapping[str, str]:
        linker = _linker()
        if isinstance(linker, DeviceError):
            return {"numpy": numpy.__version__, "kernels": f"not compiled, because {linker}"}
        return {"numpy": numpy.__version__, **linker.runtime.details()}


def _is_faster_in_c(call: Call) -> bool:
    least = IN_C.get(call.name, NEVER).wide
    if least is None:
        return False
    specs = [spec for spec in (*call.inputs, *(call.outputs or ())) if spec]
    if not all(spec.size and spec.dtype.char in f"?{WIDE_FLOATS}" for spec in specs):
        return False
    if specs[-1].dtype.char == "?":
        return False
    is_large = max(spec.size for spec in specs) >= least
    if call.name not in ("matmul", "linear"):
        return is_large
    left, right = specs[0].shape, specs[1].shape
    if len(left) == len(right) == 1:
        return False
    # A stack times one matrix counts as one tall product.
    rows = math.prod(left[:-1] if len(right) <= 2 else left[-2:-1])
    is_threaded = rows * math.prod(right[-2:]) >= _THREADED_PRODUCT
    return is_threaded or (is_large and len(left) == len(right) == 2)


def _compiled_on_first_call(call: Call, on_numpy: Kernel) -> Kernel:
    @cache
    def chosen() -> Kernel:
        from opreg_cpu_numpy.compiled import eager

        return eager.kernel_for(call, on_numpy)

    return lambda *arrays: chosen()(*arrays)


def _linker() -> "CLinker | DeviceError":
    from opreg_cpu_numpy.compiled import linker  # Most eager programs never need it.

    return linker.start()


def _unboxed(result: Any) -> Any:
    """NumPy returns a scalar where the result is 0-d."""
    return numpy.asarray(result) if isinstance(result, numpy.generic) else result
