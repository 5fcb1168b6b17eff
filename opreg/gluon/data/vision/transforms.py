"""Blocks for `Dataset.transform_first`. Each takes an image or a batch, from opreg or NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from opreg import _absent, np, random
from opreg._symbol.symbol import Symbol
from opreg.core import trace
from opreg.core.array import NDArray
from opreg.core.context import cpu
from opreg.core.dtypes import as_dtype, kind
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg.gluon._block import Block
from opreg.gluon._hybrid import HybridBlock
from opreg.gluon._symbolic import when_known
from opreg.gluon.data.vision._colour import (
    RandomBrightness,
    RandomColorJitter,
    RandomContrast,
    RandomHue,
    RandomLighting,
    RandomSaturation,
)
from opreg.gluon.data.vision._geometry import CenterCrop, CropResize, RandomResizedCrop, Resize
from opreg.gluon.nn import Lambda, Sequential

__all__ = [
    "Cast",
    "CenterCrop",
    "Compose",
    "CropResize",
    "Normalize",
    "RandomApply",
    "RandomBrightness",
    "RandomColorJitter",
    "RandomContrast",
    "RandomFlipLeftRight",
    "RandomFlipTopBottom",
    "RandomHue",
    "RandomLighting",
    "RandomResizedCrop",
    "RandomSaturation",
    "Resize",
    "ToTensor",
]


class Compose(Sequential):
    """Applies transforms in order. They may be blocks or functions."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        super().__init__()
        self.add(*(step if isinstance(step, Block) else Lambda(step) for step in transforms))


class RandomApply(Block):
    """Applies a transform, or a list of them, to the share `p` of its calls."""

    def __init__(
        self, transforms: Callable[[Any], Any] | Iterable[Callable[[Any], Any]], p: float = 0.5
    ) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ArgumentError(f"RandomApply: p is a chance from 0 to 1, not {p!r}")
        self.transforms = transforms if callable(transforms) else Compose(transforms)
        self.p = p

    def forward(self, x: Any) -> Any:
        trace.require_eager("RandomApply")
        return self.transforms(x) if random.uniform(ctx=cpu()).item() < self.p else x


class _Transform(HybridBlock):
    def __call__(self, x: Any) -> Any:
        if isinstance(x, Symbol):
            return when_known(self.forward, x)
        return super().__call__(x if isinstance(x, NDArray) else np.asarray(x))

    def _check_axes(self, x: NDArray, axes: str) -> None:
        if x.ndim not in (3, 4):
            raise ShapeError(
                f"{type(self).__name__}: needs an image of shape ({axes}), or a batch of them, "
                f"but got shape {x.shape}; give a grey image one channel"
            )


class Cast(_Transform):
    """Changes the dtype."""

    def __init__(self, dtype: Any = "float32") -> None:
        super().__init__()
        self._dtype = as_dtype(dtype)

    def forward(self, x: NDArray) -> NDArray:
        return x.astype(self._dtype)


class ToTensor(_Transform):
    """Turns (height, width, channels) from 0 to 255 into float32 (channels, height, width) to 1."""

    def forward(self, x: NDArray) -> NDArray:
        self._check_axes(x, "height, width, channels")
        return np.moveaxis(x, -1, -3).astype("float32") / 255


class Normalize(_Transform):
    """Gives `(x - mean) / std` for channels first. Each is a number, or one number per channel."""

    def __init__(
        self, mean: float | Sequence[float] = 0.0, std: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__()
        self._mean, self._std = (
            np.asarray(given, "float64", device=cpu()).reshape(-1, 1, 1).tolist()
            for given in (mean, std)
        )
        if [[0]] in self._std:
            raise ArgumentError(f"Normalize: cannot divide by a std of {std}")

    def forward(self, x: NDArray) -> NDArray:
        self._check_axes(x, "channels, height, width")
        if kind(x.dtype) != "f":
            raise DTypeError(f"Normalize: needs floats, not {x.dtype}; put ToTensor() before it")
        if not {len(self._mean), len(self._std)} <= {1, x.shape[-3]}:
            raise ShapeError(
                f"Normalize: has {len(self._mean)} means and {len(self._std)} stds, but an image "
                f"of shape {x.shape} has {x.shape[-3]} channels; put ToTensor() before it"
            )
        dtype = np.result_type(x.dtype, np.float32)
        mean, std = (np.asarray(values, dtype=dtype) for values in (self._mean, self._std))
        return ((x - mean) / std).astype(x.dtype, copy=False)


class _RandomFlip(_Transform):
    _axis: int

    def forward(self, x: NDArray) -> NDArray:
        self._check_axes(x, "height, width, channels")
        flips = random.uniform(shape=(*x.shape[:-3], 1, 1, 1)) < 0.5
        return np.where(flips, np.flip(x, axis=self._axis), x)


class RandomFlipLeftRight(_RandomFlip):
    """Mirrors each image of shape (height, width, channels), half of the time."""

    _axis = -2


class RandomFlipTopBottom(_RandomFlip):
    """Reverses the rows of each image of shape (height, width, channels), half of the time."""

    _axis = -3


if not TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
