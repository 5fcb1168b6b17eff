"""The parts of MXNet's `nd.contrib` that opreg has. Its tests give booleans."""

import math
import typing as _typing

from opreg import _absent, np
from opreg.core.array import NDArray
from opreg.errors import ArgumentError, ShapeError
from opreg.nd._resampling import AdaptiveAvgPooling2D, BilinearResize2D
from opreg.nd._spelling import spelling
from opreg.rules import normalize_axis
from opreg_ops.common import accumulator

__all__ = [
    "AdaptiveAvgPooling2D",
    "BilinearResize2D",
    "arange_like",
    "div_sqrt_dim",
    "isfinite",
    "isinf",
    "isnan",
]


@spelling
def arange_like(
    data: NDArray, start: float = 0, step: float = 1, repeat: int = 1, *, axis: int | None = None
) -> NDArray:
    """Count along `axis` of `data`, or else through all of its shape, in its dtype."""
    if not isinstance(repeat, int) or repeat < 1:
        raise ArgumentError(f"repeat must be an integer of 1 or more, not {repeat!r}")
    shape = data.shape if axis is None else (data.shape[normalize_axis(axis, data.ndim)],)
    counts = np.arange(math.prod(shape), device=data.context) // repeat
    values = counts.astype(accumulator(data.dtype)) * step + start
    return np.reshape(values.astype(data.dtype, copy=False), shape)


@spelling
def div_sqrt_dim(data: NDArray) -> NDArray:
    """Divide by the square root of the last axis's size, as attention does."""
    if not data.ndim:
        raise ShapeError("data must have an axis")
    return data / math.sqrt(data.shape[-1])


@spelling
def isnan(data: NDArray) -> NDArray:
    """Say where `data` is NaN."""
    return np.isnan(data)


@spelling
def isinf(data: NDArray) -> NDArray:
    """Say where `data` is infinite."""
    return np.isinf(data)


@spelling
def isfinite(data: NDArray) -> NDArray:
    """Say where `data` is neither infinite nor NaN."""
    return np.isfinite(data)


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
