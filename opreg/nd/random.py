"""MXNet's samplers, on the stream that `opreg.random.seed` starts.

With no `shape`, a sampler fills `out=`, or else gives shape (1,). Parameters that are arrays put
their shape in front of `shape`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from opreg import np, random
from opreg.core.array import NDArray
from opreg.core.context import Context
from opreg.errors import ArgumentError
from opreg.nd._spelling import Sizes, bind, spelling
from opreg.random import seed

__all__ = [
    "bernoulli",
    "exponential",
    "gamma",
    "multinomial",
    "normal",
    "normal_like",
    "poisson",
    "randint",
    "randn",
    "seed",
    "shuffle",
    "uniform",
    "uniform_like",
]

_F = TypeVar("_F", bound=Callable[..., Any])


def _fills_out(sampler: _F) -> _F:
    """Take the shape, dtype and context that a call leaves unsaid from its `out=`."""

    @functools.wraps(sampler)
    def call(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        if not isinstance(out, NDArray):
            return sampler(*args, **kwargs)
        given = bind(sampler.__name__, inspect.signature(sampler), args, kwargs).arguments
        unsaid: dict[str, Any] = {"dtype": out.dtype, "ctx": out.context}
        if not any(isinstance(value, NDArray) for key, value in given.items() if key != "out"):
            unsaid["shape"] = out.shape
        return sampler(**given | {key: unsaid[key] for key in unsaid if given.get(key) is None})

    return cast(_F, call)


def _size(shape: Sizes | None, *parameters: object) -> Sizes:
    if shape is not None:
        return shape
    return () if any(isinstance(item, NDArray) for item in parameters) else (1,)


@_fills_out
@spelling
def uniform(
    low: NDArray | float = 0,
    high: NDArray | float = 1,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw evenly from [low, high)."""
    return random.uniform(low, high, _size(shape, low, high), dtype, ctx)


@_fills_out
@spelling
def normal(
    loc: NDArray | float = 0,
    scale: NDArray | float = 1,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw from the normal distribution with mean `loc` and standard deviation `scale`."""
    return random.normal(loc, scale, _size(shape, loc, scale), dtype, ctx)


@spelling
def randn(
    *shape: int, loc: float = 0, scale: float = 1, dtype: Any = None, ctx: Context | None = None
) -> NDArray:
    """Like `normal`, with the sizes as arguments."""
    return normal(loc, scale, shape or None, dtype, ctx)


@_fills_out
@spelling
def randint(
    low: int, high: int, shape: Sizes | None = None, dtype: Any = None, ctx: Context | None = None
) -> NDArray:
    """Draw integers from `low` to `high - 1`, by default as int32."""
    return random.randint(low, high, _size(shape), dtype, ctx)


@_fills_out
@spelling
def bernoulli(
    p: NDArray | float = 0.5,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw 1 with chance `p` and 0 otherwise."""
    return random.bernoulli(p, _size(shape, p), dtype, ctx)


@_fills_out
@spelling
def exponential(
    scale: NDArray | float = 1,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw from the exponential distribution with mean `scale`."""
    if not isinstance(scale, NDArray):
        if not scale > 0:
            raise ArgumentError(f"scale must be above 0, not {scale}")
        return (-uniform(0, 1, shape, dtype, ctx)).log1p() * -scale
    zeros = scale.zeros_like()
    drawn = (-uniform(zeros, zeros + 1, shape, dtype, ctx)).log1p()
    return (drawn * -scale[(..., *[None] * (drawn.ndim - scale.ndim))]).astype(drawn.dtype)


@_fills_out
@spelling
def random_exponential(
    lam: float = 1, shape: Sizes | None = None, dtype: Any = None, ctx: Context | None = None
) -> NDArray:
    """Like `random.exponential`, with the rate `lam`, which is 1 over the mean."""
    if not lam > 0:
        raise ArgumentError(f"lam must be above 0, not {lam}")
    return exponential(1 / lam, shape, dtype, ctx)


@_fills_out
@spelling
def gamma(
    alpha: NDArray | float = 1,
    beta: NDArray | float = 1,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw from the gamma distribution with mean `alpha * beta` and scale `beta`."""
    return random.gamma(alpha, beta, _size(shape, alpha, beta), dtype, ctx)


@_fills_out
@spelling
def poisson(
    lam: NDArray | float = 1,
    shape: Sizes | None = None,
    dtype: Any = None,
    ctx: Context | None = None,
) -> NDArray:
    """Draw counts, as floats, from the Poisson distribution with mean `lam`."""
    return random.poisson(lam, _size(shape, lam), dtype, ctx)


@spelling
def uniform_like(data: NDArray, low: float = 0, high: float = 1) -> NDArray:
    """Like `uniform`, with the shape, dtype and context of `data`."""
    return uniform(low, high, data.shape, data.dtype, data.context)


@spelling
def normal_like(data: NDArray, loc: float = 0, scale: float = 1) -> NDArray:
    """Like `normal`, with the shape, dtype and context of `data`."""
    return normal(loc, scale, data.shape, data.dtype, data.context)


@spelling
def multinomial(
    data: NDArray, shape: Sizes | None = None, get_prob: bool = False, *, dtype: Any = "int32"
) -> Any:
    """Draw classes with the chances on the last axis; with `get_prob`, their logarithms too."""
    size = (1,) if shape is None and data.ndim == 1 else shape
    drawn = random.categorical(data.detach().log(), size)
    if not get_prob:
        return drawn.astype(dtype)
    lines = drawn.reshape(*data.shape[:-1], -1)
    chances = np.take_along_axis(data, lines, axis=-1).reshape_like(drawn)
    return [drawn.astype(dtype), chances.log()]


@spelling
def shuffle(data: NDArray) -> NDArray:
    """Return the rows in a random order."""
    return random.shuffle(data)
