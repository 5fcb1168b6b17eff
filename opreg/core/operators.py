"""Python's binary operators on arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg.core import dispatch, indexing
from opreg.core.array import NDArray
from opreg.core.dtypes import kind

Method = Callable[[Any, Any], NDArray]

_ARITHMETIC = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("pow", "**"),
    "matmul": ("matmul", "@"),
    "and": ("bitwise_and", "&"),
    "or": ("bitwise_or", "|"),
    "xor": ("bitwise_xor", "^"),
    "lshift": ("bitwise_left_shift", "<<"),
    "rshift": ("bitwise_right_shift", ">>"),
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _in_place(compute: Method, symbol: str) -> Method:
    def method(self: NDArray, other: Any) -> Any:
        result = compute(self, other)
        if result is NotImplemented:
            return result
        indexing.update(self, result, symbol)
        return self

    return method


def _with_small_powers(general: Method) -> Method:
    def power(self: NDArray, exponent: Any) -> NDArray:
        # Squares and cubes are common, and multiplying is many times faster than pow.
        if exponent.__class__ in (int, float) and exponent in (2, 3) and kind(self.dtype) == "f":
            return self * self if exponent == 2 else self * self * self
        return general(self, exponent)

    return power


def install() -> None:
    methods = {name: dispatch.binary_method(op) for name, op in _COMPARISONS.items()}
    for name, (op, symbol) in _ARITHMETIC.items():
        forward = dispatch.binary_method(op)
        methods[name] = _with_small_powers(forward) if name == "pow" else forward
        methods[f"r{name}"] = dispatch.binary_method(op, reflected=True)
        methods[f"i{name}"] = _in_place(methods[name], f"{symbol}=")
    for name, method in methods.items():
        method.__name__ = method.__qualname__ = f"__{name}__"
        setattr(NDArray, method.__name__, method)
