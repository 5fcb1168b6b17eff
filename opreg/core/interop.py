"""Showing arrays to people, NumPy, other libraries and pickle."""

from __future__ import annotations

from typing import Any

import numpy
from numpy.typing import NDArray as HostArray

from opreg.core import autograd, host, state, trace
from opreg.core.array import NDArray
from opreg.core.context import Context
from opreg.core.dlpack import dlpack_device, to_dlpack
from opreg.core.dtypes import BFLOAT16, FLOAT32
from opreg.core.errors import ArgumentError, ContextError
from opreg.core.registry import backend_of

__all__ = ["describe", "dlpack_device", "reduce", "restore", "to_dlpack", "to_numpy"]

_PICKLE_VERSION = 1


def describe(array: NDArray) -> str:
    if isinstance(array._buf, trace.Value) or state.current().trace is not None:
        return f"NDArray(traced, shape={array.shape}, dtype={array.dtype}, ctx={array.context})"
    data = host.read(array)
    # NumPy cannot align bfloat16, whose three digits float32 holds exactly.
    data, digits = (data.astype(FLOAT32), 3) if array.dtype == BFLOAT16 else (data, None)
    values = numpy.array2string(data, precision=digits, separator=", ", prefix="NDArray(")
    shape = f", shape={array.shape}" if array.size == 0 or "..." in values else ""
    return f"NDArray({values}{shape}, dtype={array.dtype}, ctx={array.context})"


def to_numpy(array: NDArray, dtype: Any, copy: bool | None) -> HostArray[Any]:
    if not backend_of(array.context).runs_definitions:
        raise ContextError(f"NumPy cannot read an array on {array.context}; copy it with asnumpy()")
    # Read-only: the tape and other arrays may share this memory.
    view = host.read(array).view()
    view.flags.writeable = False
    return numpy.array(view, dtype, copy=copy)


def reduce(array: NDArray) -> tuple[Any, ...]:
    variable = autograd.variable_of(array)
    attached = variable and (variable.grad, variable.grad_req)
    data = array.asnumpy()
    raw = data.astype(data.dtype.newbyteorder("<")).tobytes()
    return restore, (_PICKLE_VERSION, raw, data.shape, data.dtype.name, array.context, attached)


def restore(version: int, *fields: Any) -> NDArray:
    """Rebuild a pickled array. Stored pickles name this function, so it must stay here."""
    if version != _PICKLE_VERSION:
        raise ArgumentError(f"this array was pickled in format {version}; upgrade opreg to read it")
    raw, shape, dtype, context, attached = fields
    data = numpy.frombuffer(raw, numpy.dtype(dtype).newbyteorder("<")).reshape(shape)
    array = host.from_host(data, dtype, Context(context))
    if attached:
        autograd.mark_variables(array, *attached)
    return array
