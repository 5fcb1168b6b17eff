"""Transforms that change the colours of (height, width, channels), with levels from 0 to 255.

Each image of a batch gets a draw of its own. The dtype stays, and uint8 saturates.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from opreg import np, random
from opreg.core import trace
from opreg.core.array import NDArray
from opreg.core.context import cpu
from opreg.core.dtypes import kind
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg.gluon._block import Block
from opreg_ops.common import widened

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601.
# The principal components of ImageNet's pixels, one to a column, and the weight of each.
_COMPONENTS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.814), (-0.5836, -0.6948, 0.4203))
_WEIGHTS = (55.46, 4.794, 1.148)


class _Colour(Block):
    _changes_grey = True

    def __init__(self, name: str, strength: float) -> None:
        super().__init__()
        if not isinstance(strength, Real) or not 0 <= float(strength) < math.inf:
            raise ArgumentError(
                f"{type(self).__name__}: {name} must be a finite number, 0 or more; "
                f"got {strength!r}"
            )
        self._strength: float = float(strength)

    def __call__(self, x: Any) -> Any:
        image, name = x if isinstance(x, NDArray) else np.asarray(x), type(self).__name__
        if image.ndim not in (3, 4) or image.shape[-1] not in (1, 3):
            raise ShapeError(
                f"{name}: needs an image of shape (height, width, 1 or 3), or a batch of them, "
                f"but got shape {image.shape}; put it before ToTensor()"
            )
        if kind(image.dtype) not in "iuf":
            raise DTypeError(f"{name}: cannot change the colours of an image of {image.dtype}")
        return super().__call__(image)

    def forward(self, x: NDArray) -> NDArray:
        if x.shape[-1] == 1 and not self._changes_grey:
            return x.copy()
        image = widened(x) if kind(x.dtype) == "f" else x.astype("float32")
        changed = self._changed(image, self._drawn((*x.shape[:-3], 1, 1, 1), image.dtype))
        return (changed.clip(0, 255) if x.dtype == "uint8" else changed).astype(x.dtype, copy=False)

    def _drawn(self, shape: tuple[int, ...], dtype: Any) -> NDArray:
        return random.uniform(max(0, 1 - self._strength), 1 + self._strength, shape, dtype)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        raise NotImplementedError


def _grey(x: NDArray) -> NDArray:
    return x if x.shape[-1] == 1 else (x * np.asarray(_LUMA, x.dtype)).sum(-1, keepdims=True)


class RandomBrightness(_Colour):
    """Multiplies by a factor that is uniform from `max(0, 1 - brightness)` to `1 + brightness`."""

    def __init__(self, brightness: float) -> None:
        super().__init__("brightness", brightness)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        return x * amount


class RandomContrast(_Colour):
    """Scales the distance from the image's mean grey, by a factor like RandomBrightness's."""

    def __init__(self, contrast: float) -> None:
        super().__init__("contrast", contrast)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        return x * amount + _grey(x).mean((-3, -2), keepdims=True) * (1 - amount)


class RandomSaturation(_Colour):
    """Scales each pixel's distance from its own grey, by a factor like RandomBrightness's."""

    _changes_grey = False

    def __init__(self, saturation: float) -> None:
        super().__init__("saturation", saturation)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        return x * amount + _grey(x) * (1 - amount)


class RandomHue(_Colour):
    """Turns the colour wheel by up to `hue` of a full turn, either way."""

    _changes_grey = False

    def __init__(self, hue: float) -> None:
        super().__init__("hue", hue)

    def _drawn(self, shape: tuple[int, ...], dtype: Any) -> NDArray:
        return random.uniform(-self._strength, self._strength, shape, dtype)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        red, green, blue = (x[..., i : i + 1] for i in range(3))
        top = x.max(-1, keepdims=True)
        chroma = top - x.min(-1, keepdims=True)
        unit = np.where(chroma > 0, chroma, 1)
        # In sixths of a turn, with red at 0, green at 2 and blue at 4.
        others = np.where(top == green, 2 + (blue - red) / unit, 4 + (red - green) / unit)
        hue = np.where(top == red, (green - blue) / unit, others) + 6 * amount
        # A channel is at the top within a sixth of its own hue, and at the bottom beyond two.
        distance = ((hue - np.asarray([0, 2, 4], x.dtype) + 3) % 6 - 3).abs()
        return top - chroma * (distance - 1).clip(0, 1)


class RandomLighting(_Colour):
    """Adds AlexNet's noise along the principal components of colour, with deviation `alpha`."""

    _changes_grey = False

    def __init__(self, alpha: float) -> None:
        super().__init__("alpha", alpha)

    def _drawn(self, shape: tuple[int, ...], dtype: Any) -> NDArray:
        return random.normal(0, self._strength, (*shape, 3), dtype)

    def _changed(self, x: NDArray, amount: NDArray) -> NDArray:
        directions = np.asarray(_COMPONENTS, x.dtype) * np.asarray(_WEIGHTS, x.dtype)
        return x + (directions * amount).sum(-1)


class RandomColorJitter(Block):
    """Changes brightness, contrast, saturation and hue, in a random order for each call."""

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__()
        steps = RandomBrightness(brightness), RandomContrast(contrast), RandomSaturation(saturation)
        for step in *steps, RandomHue(hue):
            if step._strength:
                self.register_child(step)

    def __call__(self, x: Any) -> Any:
        return super().__call__(x if isinstance(x, NDArray) else np.asarray(x))

    def forward(self, x: NDArray) -> NDArray:
        steps = list(self._children.values())
        if not steps:
            return x.copy()
        trace.require_eager("RandomColorJitter")
        for index in random.permutation(len(steps), key=random.next_key(cpu())).tolist():
            x = steps[index](x)
        return x
