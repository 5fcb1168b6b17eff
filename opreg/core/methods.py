"""NDArray methods that only name an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opreg.core.registry import builtin

if TYPE_CHECKING:
    from opreg.core.array import NDArray

Axes = int | Sequence[int] | None


class Methods:
    __slots__ = ()

    def _apply(self, name: str, /, *others: Any, **attributes: Any) -> NDArray:
        result: NDArray = builtin[name](self, *others, **attributes)
        return result

    def sum(self, axis: Axes = None, keepdims: bool = False) -> NDArray:
        return self._apply("sum", axis=axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> NDArray:
        return self._apply("mean", axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> NDArray:
        return self._apply("max", axis=axis, keepdims=keepdims)
