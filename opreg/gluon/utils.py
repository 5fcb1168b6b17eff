"""Splitting a batch over contexts, and clipping gradients."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from opreg import _absent
from opreg.core import host
from opreg.core.array import NDArray
from opreg.core.context import Context, as_context
from opreg.core.dtypes import FLOAT32, is_inexact
from opreg.core.signature import plain
from opreg.core.state import Scope
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg.gluon._trainer_member import holder_of_sum, is_used_up, widened
from opreg.gluon.data._samplers import share
from opreg.optimizer._base import checked
from opreg.optimizer._formula import working_dtype
from opreg.rules import normalize_axes
from opreg_ops.comparison import where
from opreg_ops.linalg.norms import vector_norm
from opreg_ops.shapes import concat

__all__ = ["clip_global_norm", "split_and_load", "split_data"]


def split_data(
    data: NDArray, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """Cut a batch into `num_slice` slices; unless `even_split`, the first may have one row more.

    A batch with fewer rows than that gives one slice per row, so no slice is ever empty.
    """
    num_slice = plain(num_slice)
    if not hasattr(num_slice, "__index__") or num_slice < 1:
        raise ArgumentError(f"split_data: num_slice must be 1 or more, not {num_slice!r}")
    (axis,) = normalize_axes((batch_axis,), data.ndim)
    size = data.shape[axis]
    if even_split and size % num_slice:
        raise ShapeError(
            f"split_data: data of shape {data.shape} cannot be split evenly into {num_slice} "
            f"slices along axis {axis}; use a batch size that is a multiple of {num_slice}, "
            "or pass even_split=False"
        )
    parts = (share(size, num_slice, index) for index in range(min(size, num_slice)))
    return [data[(slice(None),) * axis + (part,)] for part in parts]


def split_and_load(
    data: Any, ctx_list: Sequence[Context], batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """Split a batch as `split_data` does, and put each slice on the next context.

    Data that is not an opreg array becomes float32, as with `nd.array`.
    """
    contexts = [ctx_list] if isinstance(ctx_list, Context) else list(map(as_context, ctx_list))
    if not contexts:
        raise ArgumentError("split_and_load: ctx_list is empty; give at least one context")
    if not isinstance(data, NDArray):
        data = host.from_host(data, FLOAT32, contexts[0])
    if len(contexts) == 1:
        return [data.as_in_context(contexts[0])]
    parts = split_data(data, len(contexts), batch_axis, even_split)
    return [part.as_in_context(ctx) for part, ctx in zip(parts, contexts, strict=False)]


def clip_global_norm(
    arrays: Iterable[NDArray], max_norm: float, check_isfinite: bool = True
) -> Any:
    """Scale arrays in place so that their joint 2-norm is at most `max_norm`; return the old norm.

    The norm is a float. If it is not finite, there is a warning and nothing is scaled. Without
    `check_isfinite` it is a 0-d array, and nothing waits for the device. Beside fresh gradients,
    those that a step has already used count as zero.
    """
    given = list({id(array): array for array in arrays}.values())
    if not given:
        raise ArgumentError("clip_global_norm: there are no arrays to clip")
    for array in given:
        if not (isinstance(array, NDArray) and is_inexact(array.dtype)):
            found = array.dtype if isinstance(array, NDArray) else type(array).__name__
            raise DTypeError(f"clip_global_norm: needs float arrays such as p.grad(), not {found}")
    limit = math.inf if max_norm == math.inf else checked("max_norm", max_norm)
    live = [array for array in given if not is_used_up(array)] or given
    with Scope(recording=False):
        pairs = [(array, holder_of_sum(array)) for array in live]
        wide = [widened(array) if holder is None else holder.read(array) for array, holder in pairs]
        norm = _joint_norm(wide)
        shrinks = (norm + 1e-8 > limit) & (norm < math.inf)
        scale = where(shrinks, limit / (norm + 1e-8), 1.0)
        scaled = [x * _beside(scale, x) for x in wide]
        for (array, holder), values in zip(pairs, scaled, strict=True):
            if holder is None:
                array[...] = values
            else:
                holder.write(array, values)
    if not check_isfinite:
        return norm
    value = float(norm)
    if not math.isfinite(value):
        warnings.warn(f"clip_global_norm: the norm is {value}; nothing was scaled", stacklevel=2)
    return value


def _beside(number: NDArray, array: NDArray) -> NDArray:
    return number.astype(working_dtype(array.dtype), copy=False).as_in_context(array.context)


def _joint_norm(arrays: Sequence[NDArray]) -> NDArray:
    # Norms rather than sums of squares, which overflow just when clipping is needed.
    norms = [vector_norm(array) for array in arrays]
    widest = max(norms, key=lambda x: x.dtype.itemsize)  # Its context can hold its dtype.
    moved = [x.as_in_context(widest.context).astype(widest.dtype, copy=False) for x in norms]
    return vector_norm(concat(*(x.reshape(1) for x in moved)))


if not TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
