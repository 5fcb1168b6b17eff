"""Matching an op's parameters to its callers, rules and kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy

from opreg._foreign import not_a_constant
from opreg.errors import ArgumentError, DeclarationError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_UNAMBIGUOUS = frozenset({int, str, type(None)})
_NUMBERS = (numpy.number, numpy.bool_, int)


def freeze(value: Any) -> Any:
    """Make a cache key in which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN is itself."""
    cls = value.__class__
    if cls in _UNAMBIGUOUS:
        return value
    if cls is tuple or cls is list:
        for item in value:
            if item.__class__ is not int:
                return tuple(map(freeze, value))
        return tuple(value)
    if cls is bool or (cls is float and value and value == value):
        return (cls, value)
    if isinstance(value, float | complex | numpy.inexact):
        return (cls, repr(value))
    if isinstance(value, tuple):
        return (cls, freeze(tuple(value)))
    return (cls, value)


def plain(value: Any) -> Any:
    """Turn lists and NumPy's arrays of integers into tuples, and its numbers into Python's.

    Those never widen an array, and never overflow in the arithmetic of sizes and axes.
    """
    if value.__class__ in _UNAMBIGUOUS:
        return value
    if isinstance(value, numpy.ndarray) and (value.dtype.kind in "iu" or not value.size):
        value = value.tolist()
    if type(value) in (list, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, _NUMBERS) and hasattr(value, "item") else value


def as_tuple(values: Any) -> tuple[Any, ...]:
    """Return several sizes or axes as a tuple, and one as a tuple of one."""
    values = plain(values)
    return tuple(values) if isinstance(values, Sequence) else (values,)


def _inspect(function: Any, what: str) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        raise DeclarationError(f"{what} must be a Python function, not {function!r}") from None


class Signature:
    """An op's parameters: positional ones are arrays, keyword-only ones are attributes."""

    def __init__(self, name: str, body: Callable[..., Any]) -> None:
        self.name = name
        self.python = _inspect(body, f"{name}: the body")
        parameters = self.python.parameters.values()
        if any(p.kind is Parameter.VAR_KEYWORD for p in parameters):
            raise DeclarationError(f"{name}: name each attribute; **kwargs is not allowed")
        self.inputs = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self.optional = frozenset(p.name for p in parameters if p.default is None)
        self.variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.attributes = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._require_hashable(self.attributes, DeclarationError)

    def __str__(self) -> str:
        bare = [p.replace(annotation=p.empty) for p in self.python.parameters.values()]
        return f"{self.name}{inspect.Signature(bare)}"

    def input_name(self, position: int) -> str:
        extra = position - len(self.inputs)
        return self.inputs[position] if extra < 0 else f"{self.variadic}[{extra}]"

    def parameter(self, position: int) -> str:
        """Name the parameter that takes an input, which may be the variadic one."""
        return self.inputs[position] if position < len(self.inputs) else self.variadic or ""

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split a call into all of its inputs and all of its attributes, defaults included."""
        if len(args) == len(self.inputs) and kwargs.keys() <= self.attributes.keys():
            inputs, attributes = tuple(args), self.attributes | dict(kwargs)
            if not any(value is Parameter.empty for value in attributes.values()):
                return inputs, self._checked(attributes)
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}; call it as {self}") from None
        bound.apply_defaults()
        return bound.args, self._checked(bound.kwargs)

    def _checked(self, attributes: dict[str, Any]) -> dict[str, Any]:
        attributes = {name: plain(value) for name, value in attributes.items()}
        self._require_hashable(attributes, ArgumentError)
        return attributes

    def _require_hashable(self, attributes: Mapping[str, Any], error: type[Exception]) -> None:
        for name, value in attributes.items():
            try:
                hash(freeze(value))
                usable = not hasattr(value, "attach_grad")
            except TypeError:
                usable = False
            if not usable:
                raise error(f"{self.name}: {not_a_constant(name, value)}")

    def check_kernel(self, kernel: Callable[..., Any], backend: str) -> None:
        try:
            found = inspect.signature(kernel)
        except ValueError:  # Compiled functions may not tell.
            return
        except TypeError:
            raise DeclarationError(f"{self.name}: a kernel is a function, not {kernel!r}") from None
        try:
            found.bind(*self.inputs, **self.attributes)
        except TypeError as error:
            raise DeclarationError(
                f"{self.name}: the kernel for {backend} must take what {self} takes: {error}"
            ) from None


class Rule:
    """A shape or dtype rule, called with one value per input and the attributes that it names."""

    def __init__(self, op: Signature, what: str, function: Callable[..., Any]) -> None:
        self.function = function
        found = _inspect(function, f"{op.name}: the {what} rule")
        parameters = list(found.parameters.values())
        takes_all = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
        named = {p.name for p in parameters if p.kind is not Parameter.VAR_POSITIONAL}
        self._names = [name for name in op.attributes if takes_all or name in named]
        try:
            (found.bind_partial if op.variadic else found.bind)(
                *op.inputs, **dict.fromkeys(self._names)
            )
        except TypeError as error:
            raise DeclarationError(
                f"{op.name}: the {what} rule must take a {what} for each input of {op}, "
                f"then any of its attributes by name: {error}"
            ) from None

    def __call__(self, values: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        return self.function(*values, **{name: attributes[name] for name in self._names})


class GradientRule:
    """A gradient rule, and what the tape must keep for it."""

    once = surrogate = False
    keep: Any = None  # A method that fills in the tape's node, in place of the fields below.

    def __init__(self, op: Signature, function: Any, residuals: bool = False) -> None:
        parameters = _inspect(function, f"{op.name}: the gradient rule").parameters
        own = [*op.inputs, *([op.variadic] if op.variadic else []), *op.attributes]
        for reserved in ("grad", "out"):
            if reserved in own:
                raise DeclarationError(
                    f"{op.name}: gradient rules reserve the name {reserved!r}; "
                    "rename that parameter of the op"
                )
        offered = ["grad", "out", *own, "shapes", *["residuals"] * residuals]
        for name, parameter in parameters.items():
            if name not in (*offered, "_wanted") or parameter.kind is Parameter.VAR_KEYWORD:
                raise DeclarationError(
                    f"{op.name}: the gradient rule asks for {name!r}; "
                    f"it can name any of {', '.join(offered)}"
                )
        self.inputs = [(name, i) for i, name in enumerate(op.inputs) if name in parameters]
        self.variadic = op.variadic if op.variadic in parameters else None
        self.attributes = [name for name in op.attributes if name in parameters]
        self.takes_grad = "grad" in parameters
        # Private: such a rule is told which inputs want a gradient, and gets None for zeros.
        self.is_sparse = "_wanted" in parameters
        self.takes_out = "out" in parameters
        self.takes_residuals = "residuals" in parameters and "residuals" not in own
        self.takes_shapes = "shapes" in parameters and "shapes" not in own
        self.call: Callable[..., Any] = function
        if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters.values()):
            python = inspect.signature(function)

            def by_position(**values: Any) -> Any:
                bound = inspect.BoundArguments(python, values)
                return function(*bound.args, **bound.kwargs)

            self.call = by_position
