"""The decorators that declare an op."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeVar, cast

import attrs
import numpy

from opreg import _foreign, rules
from opreg import _op_methods as _op_methods
from opreg._backward.residuals import ShownOp
from opreg._layout import Layout
from opreg.core.array import NDArray
from opreg.core.op import Domain, Op, P
from opreg.core.signature import Signature
from opreg.errors import DeclarationError

Result = TypeVar("Result")


@attrs.frozen(eq=False)
class Example:
    """One valid call of an op, from which conformance derives its cases."""

    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]


def _checked_examples(signature: Signature, examples: Iterable[Example]) -> tuple[Example, ...]:
    found = tuple(examples) if isinstance(examples, Iterable) else None
    if found is None or not all(isinstance(item, Example) for item in found):
        raise DeclarationError(f"{signature.name}: examples= takes a list of opreg.example(...)")
    for item in found:
        try:
            signature.python.bind(*item.inputs, **item.attributes)
        except TypeError as error:
            raise DeclarationError(
                f"{signature.name}: an example does not fit {signature}: {error}"
            ) from None
    return found


def _checked_names(signature: Signature, differentiable: Any) -> bool | tuple[str, ...]:
    if not isinstance(differentiable, Iterable):
        return bool(differentiable)
    names = (differentiable,) if isinstance(differentiable, str) else tuple(differentiable)
    inputs = [*signature.inputs, *filter(None, [signature.variadic])]
    for name in names:
        if name not in inputs:
            raise DeclarationError(
                f"{signature.name}: differentiable= names {name!r}, which is no input; "
                f"it takes True, False, or some of {', '.join(inputs)}"
            )
    return names or False


def _check_domain(signature: Signature, domain: Domain) -> None:
    if not isinstance(domain, Mapping):
        raise DeclarationError(f'{signature.name}: domain= takes a dict, as in {{"x": (0, None)}}')
    for name, bounds in domain.items():
        if name not in signature.inputs and name != signature.variadic:
            raise DeclarationError(f"{signature.name}: domain= names {name!r}, which is no input")
        if not (callable(bounds) or (isinstance(bounds, tuple) and len(bounds) == 2)):
            raise DeclarationError(
                f"{signature.name}: the domain of {name} is (low, high) or a function, "
                f"not {bounds!r}"
            )


def _example_input(item: Any) -> Any:
    is_shape = isinstance(item, tuple) and all(isinstance(n, int) and n >= 0 for n in item)
    if is_shape or item is None or isinstance(item, numpy.ndarray):
        return item
    if isinstance(item, NDArray):
        return item.asnumpy()
    if not (_foreign.is_torch(item) or _foreign.is_jax(item)):
        raise DeclarationError(
            "example: an input is a shape such as (3, 4), or an array of NumPy, PyTorch or JAX, "
            f"not {item!r}"
        )
    try:
        return _foreign.copied(item)
    except (TypeError, RuntimeError) as error:  # It is traced, sparse, or of an exotic dtype.
        reason = str(error).partition("\n")[0]
        raise DeclarationError(
            f"example: cannot read this {type(item).__name__} of {item.dtype} ({reason}); "
            f"pass its shape, {tuple(item.shape)}, or a NumPy array"
        ) from error


def example(*inputs: Any, **attributes: Any) -> Example:
    """Describe a valid call. An input is a shape, an array, or None if it is left out.

    An array may be NumPy's, opreg's, PyTorch's or JAX's. Only its values and dtype count.
    """
    return Example(tuple(map(_example_input, inputs)), attributes)


class _PrimitiveDecorator(Protocol):
    def __call__(self, body: Callable[P, Any], /) -> Op[P, NDArray]: ...


class _CompositeDecorator(Protocol):
    def __call__(self, body: Callable[P, Result], /) -> Op[P, Result]: ...


def _decorator(
    name: str, examples: Iterable[Example], residuals: int, autocast: Any, **options: Any
) -> Any:
    if not isinstance(name, str) or not name:
        hint = "; call the decorator with the name first" if inspect.isfunction(name) else ""
        raise DeclarationError(f"an op's name is a non-empty string, not {name!r}{hint}")
    if type(residuals) is not int or residuals < 0:
        raise DeclarationError(f"{name}: residuals= counts outputs, and cannot be {residuals!r}")
    if autocast not in (None, "low", "float32"):
        raise DeclarationError(f'{name}: autocast= is "low", "float32" or None, not {autocast!r}')
    if options["elementwise"] and options["dtype"]:
        options["shape"] = options["shape"] or rules.broadcast

    def declare(body: Callable[..., Any]) -> Op[..., Any]:
        op: Op[..., Any] = (
            ShownOp(name, body, residuals, **options) if residuals else Op(name, body, **options)
        )
        op._owner = sys._getframe(1).f_globals.get("__name__", "")
        op._autocast = autocast
        op._examples = _checked_examples(op._signature, examples)
        op.differentiable = _checked_names(op._signature, options["differentiable"])
        _check_domain(op._signature, op._domain)
        return op

    return declare


def primitive(
    name: str,
    *,
    shape: Callable[..., Any] | None = None,
    dtype: Callable[..., Any] | None = None,
    examples: Iterable[Example] = (),
    differentiable: bool | Iterable[str] = True,
    domain: Domain | None = None,
    exact: bool = False,
    elementwise: bool = False,
    residuals: int = 0,
    autocast: Literal["low", "float32"] | None = None,
) -> _PrimitiveDecorator:
    """Declare an op whose body is written in NumPy.

    `shape` and `dtype` are its rules, and both are needed. `domain` maps an input's name to the
    `(low, high)` range of its valid values, or to a function that makes any NumPy array valid.
    `differentiable` is True, False, or the names of the only inputs that have gradients.
    `exact` says that the op moves or inspects values rather than approximating a real function:
    its body then sees bfloat16 as it is, and conformance compares bits in the input's own dtype.
    `elementwise` says that each output element depends only on the broadcast inputs' elements at
    its place. The shape rule may then be left out. The last `residuals` outputs are only for the
    gradient: the rules and the kernels give them too, and callers do not get them. Under
    `opreg.autocast`, float inputs are cast to its dtype if `autocast` is "low", or to "float32".
    """
    return cast(_PrimitiveDecorator, _decorator(**locals(), is_primitive=True))


def composite(
    name: str,
    *,
    shape: Callable[..., Any] | None = None,
    dtype: Callable[..., Any] | None = None,
    examples: Iterable[Example] = (),
    differentiable: bool | Iterable[str] = True,
    domain: Domain | None = None,
    exact: bool = False,
    elementwise: bool = False,
    residuals: int = 0,
    autocast: Literal["low", "float32"] | None = None,
) -> _CompositeDecorator:
    """Declare an op whose body is written in other ops. The options are those of `primitive`.

    Its rules and gradient follow from the body. State `shape`, `dtype` or both to refuse
    inputs that the body would take, or to have the inputs promoted first.
    """
    return cast(_CompositeDecorator, _decorator(**locals(), is_primitive=False))


def fields(
    *,
    view: Callable[..., Layout | None] | None = None,
    role: Literal["sum", "max", "matmul", "concat", "count", "write", "update"] | None = None,
    statistics: int = 0,
) -> Callable[[Op[P, Result]], Op[P, Result]]:
    """Say what an op is to the compiler. Compiled code trusts that only of the built-in ops.

    `view(layout, **attributes)` places the result in the input's memory, or is None if the input
    must be contiguous first. A "write" has `update_in_place`, and an "update" `select_in_place`.
    The last `statistics` outputs go to callers, and are `residuals` to a backward kernel.
    """

    def mark(op: Op[P, Result]) -> Op[P, Result]:
        op._view, op._role, op._residuals = view, role, op._residuals or statistics
        return op

    return mark
