"""Exchanging arrays with other libraries through DLPack.

The tape, cached constants and other arrays share buffers on the promise that none ever changes. A
consumer can ignore DLPack's read-only flag, so both directions copy unless told not to.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from typing import Any

import numpy

from opreg._foreign import refuse_traced
from opreg._references import references
from opreg.backend import Buffer
from opreg.core import dispatch, host, registry, trace, tree
from opreg.core.array import NDArray, ties_of, wrap, writing
from opreg.core.context import Context, as_context, cpu, spec_of
from opreg.core.dtypes import BFLOAT16, BOOL, as_dtype
from opreg.core.state import Scope, current
from opreg.errors import ArgumentError, DeviceError

_HOST = (1, 0)
_HOST_MEMORY = (1, 3, 11)  # DLPack's device types: plain, and pinned for CUDA and for ROCm.
_UNSIGNED, _BFLOAT = 1, 4  # Its type codes.
_READ_ONLY, _IS_COPIED = 1, 2  # Its flags.


class ExchangeError(DeviceError, BufferError, ValueError):
    """An array cannot be exchanged in the way that was asked."""


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _opened(capsule: object) -> Any:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor_versioned":
        return _VersionedTensor.from_address(address)
    if name == b"dltensor":
        return _Tensor.from_address(address)
    raise ExchangeError(
        f"from_dlpack: the source gave a capsule named {name!r}, not a fresh tensor"
    )


def _tensor_in(capsule: object) -> Any:
    contents = _opened(capsule)
    return contents.tensor if isinstance(contents, _VersionedTensor) else contents


class _WithoutBfloat:
    """Shows a bfloat16 source as uint16, because NumPy's DLPack does not know that dtype."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.relabelled = False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.relabelled = _UNSIGNED, True
        return capsule


def _own_copy(array: NDArray) -> Buffer:
    """Copy on the device. Any op that only moves elements is free to return its input."""
    with Scope(recording=False):
        return dispatch.call("where", host.constant(True, BOOL, array.context), array, array)._buf


def _exporter(array: NDArray) -> Any:
    if array._buf.__class__ is trace.Value or current().trace is not None:
        trace.refuse_read()
    return registry.backend_of(array.context).exportable(array._buf)


def _lent(array: NDArray) -> Any:
    """Return an exporter of the array's own memory: the same one, while a consumer has it."""
    ties, backend = ties_of(array), registry.backend_of(array.context)
    buffer, exporter = [reference() for reference in ties.exported] or (None, None)
    if buffer is array._buf and exporter is not None:
        return exporter
    buffer = array._buf
    # Two references: the array's and this function's.
    if references(lambda: buffer) != 2 or not backend.is_private(buffer):
        # The array moves out of memory that others share, so a stray write cannot reach them.
        buffer = array._buf = _own_copy(array)
    exporter = _relabelled(backend.exportable(buffer))
    with contextlib.suppress(TypeError):  # A backend's buffers need not allow weak references.
        ties.exported = (weakref.ref(buffer), weakref.ref(exporter))
    return exporter


def _relabelled(exporter: Any) -> Any:
    """Give a NumPy array a view for its capsules to hold, in a dtype that NumPy can export."""
    if not isinstance(exporter, numpy.ndarray):
        return exporter
    return exporter.view(numpy.uint16 if exporter.dtype == BFLOAT16 else exporter.dtype)


def dlpack_device(array: NDArray) -> tuple[int, int]:
    """Name the device that `to_dlpack` exports on: the host, unless the backend can export."""
    exporter = _exporter(array)
    device_type, device_id = _HOST if exporter is None else exporter.__dlpack_device__()
    return int(device_type), device_id


def to_dlpack(
    array: NDArray,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Return a capsule of a copy, or with `copy=False` of the array's memory, to be only read."""
    own, backend = dlpack_device(array), registry.backend_of(array.context)
    wanted = own if dl_device is None else tuple(dl_device)
    if wanted not in (own, _HOST):
        raise ExchangeError(f"__dlpack__: an array on {array.context} cannot go to device {wanted}")
    if wanted != own or _exporter(array) is None:
        if copy is False:
            raise ExchangeError(f"__dlpack__: leaving {array.context} needs a copy, but copy=False")
        exporter = _relabelled(array.asnumpy())
    elif copy is False:
        with writing:  # Another thread's write must not fall into the move.
            exporter = _lent(array)
    else:
        exporter = _relabelled(backend.exportable(_own_copy(array)))
    array.wait_to_read()
    capsule = exporter.__dlpack__(stream=stream, max_version=max_version)
    if array.dtype == BFLOAT16:
        _tensor_in(capsule).code = _BFLOAT
    contents = _opened(capsule)
    if isinstance(contents, _VersionedTensor):  # Earlier versions have no flags.
        contents.flags |= _READ_ONLY if copy is False else _IS_COPIED
    return capsule


def _from_other_device(source: Any) -> NDArray | None:
    for backend in registry.list_backends():
        buffer = backend.from_dlpack(source)
        if buffer is not None:
            shape, dtype, device_id = backend.describe(buffer)
            context = Context(backend.device_type, device_id or 0)
            return wrap(buffer, spec_of(tuple(shape), as_dtype(dtype), context))
    return None


def borrowed(x: Any) -> NDArray:
    """Return an array on another library's memory, which must not change while it is in use."""
    place = tuple(map(int, x.__dlpack_device__()))
    if place[0] in _HOST_MEMORY:
        data = x.view() if isinstance(x, numpy.ndarray) else _downloaded(x)
        data.setflags(write=False)
        return wrap(data, spec_of(data.shape, as_dtype(data.dtype), cpu()))
    array = _from_other_device(x)
    if array is None:
        raise ExchangeError(f"no backend runs on DLPack device {place}; move the array to the CPU")
    return array


def from_dlpack(x: Any, /, *, device: Context | None = None, copy: bool | None = None) -> NDArray:
    """Copy an array of another library. By default the result is on the source's device.

    `copy=False` gives a view of an opreg array, and refuses any other.
    """
    target = None if device is None else as_context(device)
    if isinstance(x, NDArray):
        if copy is not False:
            return x.detach().as_in_context(target or x.context)
        if target not in (None, x.context):
            raise ExchangeError(f"from_dlpack: a move to {device} needs a copy, but copy=False")
        with Scope(recording=False):
            return x[...]
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"from_dlpack: a {type(x).__name__} has no __dlpack__; use asarray()")
    if copy is False:
        raise ExchangeError(
            "from_dlpack: copy=False would let a write to the source change recorded gradients; "
            "leave copy out"
        )
    trace.require_eager("from_dlpack")
    refuse_traced(x)
    array = None if int(x.__dlpack_device__()[0]) in _HOST_MEMORY else _from_other_device(x)
    if array is not None:
        array = wrap(_own_copy(array), array._spec)
        array.wait_to_read()
        return array.as_in_context(target or array.context)
    if isinstance(x, numpy.ndarray):
        return host.from_host(x, ctx=target or cpu())
    return host.from_host(_downloaded(x), ctx=target or cpu())


def as_numpy(value: Any) -> Any:
    """Like `numpy.asarray`, but also for tensors that only DLPack reads, such as bfloat16 ones."""
    try:
        return numpy.asarray(value)
    except TypeError:
        if isinstance(value, list | tuple):
            return numpy.asarray(list(map(as_numpy, value)))
        if not hasattr(value, "__dlpack__"):
            raise
    refuse_traced(value)
    return _downloaded(value)


def readable(value: Any) -> Any:
    """Convert other libraries' tensors. Python's numbers stay, so that NumPy checks their range."""
    is_tensor = hasattr(next(tree.leaves(value), None), "__dlpack__")
    return as_numpy(value) if is_tensor else value


def _downloaded(x: Any) -> Any:
    place = tuple(map(int, x.__dlpack_device__()))
    is_on_host = place[0] in _HOST_MEMORY
    source: Any = _WithoutBfloat(x)
    try:
        data = numpy.from_dlpack(source, device=None if is_on_host else "cpu")
    except (BufferError, RuntimeError) as error:
        dtype = getattr(x, "dtype", "unknown dtype")
        raise ExchangeError(f"cannot read this {type(x).__name__} of {dtype}: {error}") from error
    except TypeError as error:
        if is_on_host:
            raise
        raise ExchangeError(
            f"from_dlpack: no backend reads DLPack device {place}, and this {type(x).__name__} "
            f"cannot be asked for a copy on the host ({error}); move it to the CPU first"
        ) from error
    return data.view(BFLOAT16) if source.relabelled else data
