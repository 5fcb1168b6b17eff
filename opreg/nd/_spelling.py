"""What every MXNet function has in common: `out=`, `name=`, and refusing what it cannot honour."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, cast, get_args, overload

from opreg._foreign import not_an_array
from opreg.core.array import NDArray
from opreg.core.dtypes import loses_kind
from opreg.core.resolve import blame
from opreg.core.signature import plain
from opreg.errors import ArgumentError, ContextError, DTypeError, OpregError, ShapeError

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Result = TypeVar("Result")
F = TypeVar("F", bound=Callable[..., Any])

Axes: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = int | Sequence[int]
Operand: TypeAlias = NDArray | complex
Out: TypeAlias = NDArray | Sequence[NDArray] | None

_PYTHON = frozenset({NDArray, int, float, bool, str, type(None)})
_COMMON = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("out", "name")
]


class Spelling(Protocol[P, R]):
    """A function that also takes `out=`, to write its result into, and `name=`, for a Symbol."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, out: Out, name: str | None = None, **kwargs: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, name: str | None, **kwargs: Any) -> R: ...


def spelling(function: Callable[P, Result]) -> Spelling[P, Result]:
    """Make a function public in `nd`. Its parameters of type NDArray are checked to be arrays."""
    signature, title = inspect.signature(function), function.__name__
    parameters = list(signature.parameters.values())
    arrays = {p.name: p.annotation for p in parameters if p.annotation in (NDArray, NDArray | None)}
    places = [(i, p) for i, p in enumerate(parameters) if p.name in arrays]
    # Where each array parameter's values lie among positional arguments.
    spans = [(p.name, slice(i, None if p.kind is p.VAR_POSITIONAL else i + 1)) for i, p in places]
    # Sizes, axes and the like, which may come from NumPy. An operand or a source is left as it is.
    settings = {
        key
        for i, p in enumerate(parameters)
        if p.annotation is not Any and NDArray not in (p.annotation, *get_args(p.annotation))
        for key in (i, p.name)
    }

    def stranger(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any] | None:
        for key, span in spans:
            for value in (kwargs[key],) if key in kwargs else args[span]:
                if value.__class__ is not NDArray and not isinstance(value, arrays[key]):
                    return key, value
        return None

    @functools.wraps(function)
    def call(*args: Any, out: Out = None, name: str | None = None, **kwargs: Any) -> Any:
        if found := stranger(args, kwargs):
            key, value = found
            if out is None and hasattr(type(value), "_opreg_defer"):  # A Symbol defers the call.
                return value._opreg_defer(call, bind(title, signature, args, kwargs), name)
            raise not_an_array(f"{title}: {key} must be an opreg array", value, "nd.array")
        if not _PYTHON.issuperset(map(type, (*args, *kwargs.values()))):
            args = tuple([plain(x) if i in settings else x for i, x in enumerate(args)])
            kwargs = {key: plain(x) if key in settings else x for key, x in kwargs.items()}
        try:
            result = function(*args, **kwargs)
            return result if out is None else written(result, out)
        except OpregError as error:
            raise blame(title, error)  # noqa: B904 (it is the same error)
        except TypeError:
            bind(title, signature, args, kwargs)
            raise

    call.__signature__ = signature.replace(parameters=parameters + _COMMON)  # type: ignore[attr-defined]
    return cast(Spelling[P, Result], call)


def bind(
    title: str, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """Match a call to a signature, or say which argument is unsupported or missing."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [key for key in kwargs if key not in signature.parameters]
        problem = f"the argument {unknown[0]!r} is not supported" if unknown else error
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        raise ArgumentError(
            f"{title}: {problem}; call it as {title}{inspect.Signature(bare)}"
        ) from None


def written(result: Any, out: Any) -> Any:
    results = [result] if isinstance(result, NDArray) else result
    targets = out if isinstance(out, list | tuple) else [out]
    if len(targets) != len(results) or not all(isinstance(x, NDArray) for x in targets):
        raise ArgumentError(f"out= must hold an opreg array for each of {len(results)} results")
    # Check all before writing any.
    for value, target in zip(results, targets, strict=True):
        # Where MXNet has no 0-d result, programs pass an `out` of shape (1,).
        if target.shape != value.shape and (value.shape, target.shape) != ((), (1,)):
            raise ShapeError(f"the result has shape {value.shape}, but out= has {target.shape}")
        if target.context is not value.context:
            raise ContextError(
                f"the result is on {value.context}, but out= is on {target.context}; "
                "move one with as_in_context()"
            )
        if loses_kind(value.dtype, target.dtype):
            raise DTypeError(
                f"a {value.dtype} result cannot be written into out= of {target.dtype}; "
                "cast it with astype() and assign it"
            )
    for value, target in zip(results, targets, strict=True):
        target[...] = value
    return out


def one_of(what: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a value that is not among the supported ones."""
    if value not in list(choices):
        raise ArgumentError(
            f"{what}={value!r} is not supported; use {' or '.join(map(repr, choices))}"
        )


def named(function: F, name: str, doc: str | None) -> F:
    """Give a function that a factory made its own name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "opreg.nd", doc
    return function
