"""Pooling over one, two or three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from opreg.core.array import NDArray
from opreg.gluon._arguments import per_axis
from opreg.gluon.nn._convolution import Sizes, Spatial
from opreg_ops import nn as ops


class _Pool(Spatial):
    _op: ClassVar[Callable[..., NDArray]]

    def __init__(self, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(layout, **kwargs)
        self._attributes: dict[str, Any] = {}

    def _alias(self) -> str:
        return "pool"

    def __repr__(self) -> str:
        settings = self._attributes | {"layout": self._layout}
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in settings.items())})"

    def hybrid_forward(self, F: Any, x: NDArray) -> NDArray:
        return self._in_layout(type(self)._op(self._channels_first(x), **self._attributes))


class _WindowPool(_Pool):
    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(layout, **kwargs)
        strides = pool_size if strides is None else strides
        self._attributes = {
            "kernel": per_axis(self, "pool_size", pool_size, self._rank, 1),
            "stride": per_axis(self, "strides", strides, self._rank, 1),
            "padding": per_axis(self, "padding", padding, self._rank, 0),
            "ceil_mode": bool(ceil_mode),
        }


# MXNet's pools differ in whether `layout` or `ceil_mode` comes first, and these follow it.
class _AveragePool(_WindowPool):
    _op = ops.avg_pool

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        layout: str | None = None,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)
        self._attributes["count_include_pad"] = bool(count_include_pad)


class MaxPool1D(_WindowPool):
    """The largest value of each window. The strides are the window's size unless given.

    `ceil_mode` keeps a last window that overhangs the input.
    """

    _rank, _op = 1, ops.max_pool


class MaxPool2D(_WindowPool):
    """The largest value of each window of an image; see `MaxPool1D`."""

    _rank, _op = 2, ops.max_pool


class MaxPool3D(_WindowPool):
    """The largest value of each window of a volume; see `MaxPool1D`."""

    _rank, _op = 3, ops.max_pool

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        layout: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, **kwargs)


class AvgPool1D(_AveragePool):
    """The mean of each window. Padding counts as zeros if `count_include_pad`."""

    _rank = 1

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, ceil_mode, layout, *args, **kwargs)


class AvgPool2D(_AveragePool):
    """The mean of each window of an image; see `AvgPool1D`."""

    _rank = 2


class AvgPool3D(_AveragePool):
    """The mean of each window of a volume; see `AvgPool1D`."""

    _rank = 3


class GlobalMaxPool1D(_Pool):
    """The largest value of each channel of each sequence, with the spatial axes kept."""

    _rank, _op = 1, ops.global_max_pool


class GlobalMaxPool2D(_Pool):
    """The largest value of each channel of each image, with the spatial axes kept."""

    _rank, _op = 2, ops.global_max_pool


class GlobalMaxPool3D(_Pool):
    """The largest value of each channel of each volume, with the spatial axes kept."""

    _rank, _op = 3, ops.global_max_pool


class GlobalAvgPool1D(_Pool):
    """The mean of each channel of each sequence, with the spatial axes kept."""

    _rank, _op = 1, ops.global_avg_pool


class GlobalAvgPool2D(_Pool):
    """The mean of each channel of each image, with the spatial axes kept."""

    _rank, _op = 2, ops.global_avg_pool


class GlobalAvgPool3D(_Pool):
    """The mean of each channel of each volume, with the spatial axes kept."""

    _rank, _op = 3, ops.global_avg_pool
