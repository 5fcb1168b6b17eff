"""Separating the arrays in nested arguments and results from everything around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from opreg.core.array import NDArray
from opreg.core.signature import freeze


def describe(value: Any, arrays: list[NDArray]) -> Any:
    """Append the arrays in `value` to `arrays`, and return a cache key for its structure."""
    if isinstance(value, NDArray):
        arrays.append(value)
        return value._spec, value._node is None
    if isinstance(value, tuple | list):
        return (value.__class__, *[describe(item, arrays) for item in value])
    if isinstance(value, dict):
        items = value.items()
        return (value.__class__, *[(freeze(key), describe(item, arrays)) for key, item in items])
    return freeze(value)


def fingerprint(value: Any) -> Any:
    """Return something that changes if a list or a dict in `value` does."""
    if isinstance(value, tuple | list):
        return list(map(fingerprint, value))
    if isinstance(value, dict):
        return {key: fingerprint(item) for key, item in value.items()}
    return id(value) if isinstance(value, NDArray) else freeze(value)


def rebuild(value: Any, arrays: Iterator[Any]) -> Any:
    """Copy `value` with its arrays replaced, in the order in which `describe` finds them."""
    if isinstance(value, NDArray):
        return next(arrays)
    if isinstance(value, tuple | list):
        make: Callable[[Any], Any] = getattr(value, "_make", value.__class__)
        return make([rebuild(item, arrays) for item in value])
    if isinstance(value, dict):
        result = value.copy()
        result.update({key: rebuild(item, arrays) for key, item in value.items()})
        return result
    return value
