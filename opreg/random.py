"""Random arrays.

Each sampler takes the next key from a shared stream, which `seed` restarts, or else uses the `key=`
that it is given and is then a pure function. A key gives the same draw on every device.

Where a distribution's parameters are arrays, `shape` is what is drawn for each of their elements,
as in MXNet: the result has the parameters' shape followed by `shape`.
"""

import contextvars
import hashlib
import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy
from numpy.typing import NDArray as HostArray

from opreg import _absent
from opreg.core import host, trace
from opreg.core.array import NDArray
from opreg.core.context import Context, Shape, as_context
from opreg.core.dtypes import FLOAT32, INT32, DType, as_dtype, kind, result_type
from opreg.core.signature import as_tuple
from opreg.errors import ArgumentError, ContextError, DTypeError, ShapeError
from opreg.extend import require
from opreg_ops import comparison, gather, rejection
from opreg_ops import random as ops
from opreg_ops.common import accumulator

__all__ = [
    "bernoulli",
    "categorical",
    "gamma",
    "key",
    "next_key",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "randn",
    "seed",
    "shuffle",
    "split",
    "uniform",
]

_UINT32: DType = numpy.dtype("uint32")
_Size = int | Sequence[int] | None


def _as_words(number: int) -> HostArray[Any]:
    return numpy.array(divmod(number % 2**64, 2**32), _UINT32)


def _scattered(origin: object) -> int:
    """Hash where a stream starts, so that those of neighbouring seeds lie far apart."""
    return int.from_bytes(hashlib.blake2b(str(origin).encode(), digest_size=8).digest())


@attrs.define
class _Cursor:
    """A place in a stream of keys, such as another process's."""

    position: int


# While it is set, keys come from this cursor. The process's own stream moves on all the same.
_borrowed: contextvars.ContextVar[_Cursor | None]
_borrowed = contextvars.ContextVar("opreg_borrowed_stream", default=None)


class _Streams:
    """Keys are consecutive 64-bit numbers, which Threefry turns into unrelated draws."""

    def __init__(self) -> None:
        self.seeded = False
        self.enter_process()

    def enter_process(self) -> None:
        """Unless a seed asks for it, a forked child must not repeat its parent's draws."""
        self.lock = threading.Lock()
        if not self.seeded:
            # Under None is the stream of every context that has no seed of its own.
            self.positions: dict[Context | None, int] = {None: int.from_bytes(os.urandom(8))}

    def restart(self, number: int, ctx: Context | None) -> None:
        start = _scattered(number)
        with self.lock:
            self.positions = {None: start} if ctx is None else self.positions | {ctx: start}
            self.seeded = True

    def branch(self, number: int) -> "_Streams":
        """Derive streams for work on another thread, and leave these where they are."""
        own = _Streams()
        with self.lock:
            own.positions = {ctx: _scattered((at, number)) for ctx, at in self.positions.items()}
        return own

    def advance(self, ctx: Context | None) -> HostArray[Any]:
        if (private := _private.get(self)) is not self:
            return private.advance(ctx)
        with self.lock:
            owner = ctx if ctx in self.positions else None
            position = self.positions[owner] = self.positions[owner] + 1
            if cursor := _borrowed.get():
                position = cursor.position = cursor.position + 1
        return _as_words(position)


_streams = _Streams()
# While it is set, keys come from there, and the process's own stream stands still.
_private = contextvars.ContextVar[_Streams]("opreg_private_streams")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_streams.enter_process)


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {value!r}") from None


def seed(seed_state: int, ctx: Context | Literal["all"] = "all") -> None:
    """Restart the stream of keys, for every thread. With `ctx`, give that context its own."""
    trace.require_eager("opreg.random.seed()")
    number = _integer(seed_state, "seed: the seed")
    _streams.restart(number, None if ctx == "all" else as_context(ctx))


def key(seed: int, ctx: Context | None = None) -> NDArray:
    """Make a key of a 64-bit integer."""
    number = _integer(seed, "key: the seed")
    if not -(2**63) <= number < 2**64:
        raise ArgumentError(f"key: the seed must fit 64 bits, and {number} does not")
    return host.from_host(_as_words(number), ops.word_dtype(ctx), ctx)


@attrs.define
class _Draw:
    """A graph's draw of keys, which may be made ahead of the graph's first call."""

    produce: Callable[[], HostArray[Any]]
    early: list[HostArray[Any]] = attrs.Factory(list)

    def __call__(self) -> HostArray[Any]:
        return self.early.pop() if self.early else self.produce()


def _catch_up(active: trace.Trace) -> None:
    """Draw the keys that eager code would have by now, so that a draw outside comes after them."""
    for _, draw in active.sources:
        if isinstance(draw, _Draw) and not draw.early:
            draw.early.append(draw.produce())


def next_key(ctx: Context | None = None) -> NDArray:
    """Take a key from the stream. A cached graph takes a new one on each of its calls."""
    context = as_context(ctx)
    word = ops.word_dtype(context)
    return host.per_call(_Draw(lambda: _streams.advance(context).view(word)), (2,), word, context)


def _next_keys(shape: tuple[int, ...], context: Context, are_zeros: bool) -> NDArray:
    """Fill a shape that ends in 2 with keys."""
    word = ops.word_dtype(context)

    def produce() -> HostArray[Any]:
        keys = numpy.zeros(shape, word)
        for row in () if are_zeros else keys.reshape(-1, 2):
            row[:] = _streams.advance(context).view(word)
        return keys

    return host.per_call(_Draw(produce), shape, word, context)


def split(key: NDArray, count: int = 2) -> list[NDArray]:
    """Derive independent keys. Draw with those, and no longer with `key`."""
    return [row.copy() for row in ops.split_key(key, count=count)]


def _shape(shape: _Size) -> Shape:
    sizes = () if shape is None else as_tuple(shape)
    return tuple(_integer(size, "each size in a shape") for size in sizes)


def _key(given: NDArray | None, ctx: Context | None, *parameters: object) -> NDArray:
    """Return the key to draw with: on `ctx`, else with the parameters, else where it is."""
    arrays = [item for item in parameters if isinstance(item, NDArray)]
    context = as_context(ctx) if ctx is not None else arrays[0].context if arrays else None
    if arrays and arrays[0].context is not context:
        raise ContextError(
            f"a draw on {context} has parameters on {arrays[0].context}; "
            "move them with as_in_context()"
        )
    if given is None:
        return next_key(context)
    if not isinstance(given, NDArray):
        raise ArgumentError(f"key= takes a key from opreg.random.key(), not {given!r}")
    if context is None or context is given.context:
        return given
    if given.dtype != ops.word_dtype(given.context) or given.dtype == ops.word_dtype(context):
        return given.as_in_context(context)
    return given.astype(INT32).as_in_context(context).astype(ops.word_dtype(context))


def _parameters(
    first: NDArray | float, second: NDArray | float, shape: _Size, dtype: Any
) -> tuple[Any, Any, Shape, DType]:
    """Return two parameters that broadcast against the draw, and the draw's shape and dtype."""
    arrays = [item for item in (first, second) if isinstance(item, NDArray)]
    if dtype is None:
        floats = [item.dtype for item in arrays if kind(item.dtype) == "f"]
        dtype = result_type(*floats) if floats else FLOAT32
    each = _shape(shape)
    try:
        batch = numpy.broadcast_shapes(*(item.shape for item in arrays))
    except ValueError:
        shapes = " and ".join(str(item.shape) for item in arrays)
        raise ShapeError(f"parameters of shapes {shapes} do not broadcast") from None

    def aligned(item: NDArray | float) -> NDArray | float:
        if not isinstance(item, NDArray):
            return float(item)
        return item.astype(accumulator(as_dtype(dtype)), copy=False)[(..., *[None] * len(each))]

    return aligned(first), aligned(second), batch + each, as_dtype(dtype)


def _below(value: float, dtype: DType) -> float:
    """Return the largest number of `dtype` that is less than `value`."""
    with numpy.errstate(all="ignore"):
        rounded = numpy.array(value, dtype)
        lower = numpy.nextafter(rounded, numpy.array(-math.inf, dtype))
    return float(rounded) if float(rounded) < value else float(lower)


def uniform(
    low: NDArray | float = 0.0,
    high: NDArray | float = 1.0,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw evenly from [low, high)."""
    start, end, size, dtype = _parameters(low, high, shape, dtype)
    numbers = isinstance(start, float) and isinstance(end, float)
    if numbers and not -math.inf < start <= end < math.inf:
        raise ArgumentError(f"uniform: needs finite bounds with low <= high, got {low} and {high}")
    key = _key(key, ctx, low, high)
    if numbers and (start, end) == (0, 1):
        return ops.uniform(key, shape=size, dtype=dtype)
    fraction = ops.uniform(key, shape=size, dtype=accumulator(dtype))
    # In halves, because the width of the range may not fit the dtype.
    half: NDArray = fraction * (end / 2 - start / 2)
    drawn: NDArray = (half + start + half).astype(dtype, copy=False)
    if not numbers or start == end:
        return drawn
    last = _below(end, dtype)  # Rounding could otherwise reach `high`.
    return comparison.where(drawn > last, last, drawn)


def normal(
    loc: NDArray | float = 0.0,
    scale: NDArray | float = 1.0,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw from the normal distribution with mean `loc` and standard deviation `scale`."""
    mean, deviation, size, dtype = _parameters(loc, scale, shape, dtype)
    if isinstance(deviation, float) and not deviation >= 0:
        raise ArgumentError(f"normal: scale must be 0 or more, not {scale}")
    standard = ops.normal(_key(key, ctx, loc, scale), shape=size, dtype=accumulator(dtype))
    drawn: NDArray = standard * deviation + mean
    return drawn.astype(dtype, copy=False)


def randn(
    *shape: int,
    loc: NDArray | float = 0.0,
    scale: NDArray | float = 1.0,
    dtype: Any = None,
    ctx: Context | None = None,
    key: NDArray | None = None,
) -> NDArray:
    """Like `normal`, with the sizes as arguments."""
    return normal(loc, scale, shape, dtype, ctx, key=key)


def randint(
    low: int,
    high: int,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw integers from `low` to `high - 1`, by default as int32."""
    low, high = _integer(low, "randint: low"), _integer(high, "randint: high")
    dtype = as_dtype("int32" if dtype is None else dtype)
    return ops.randint(_key(key, ctx), low=low, high=high, shape=_shape(shape), dtype=dtype)


def bernoulli(
    p: NDArray | float = 0.5,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw 1 with chance `p` and 0 otherwise, by default as float32."""
    key = _key(key, ctx, p)
    chance = p if isinstance(p, NDArray) else host.constant(float(p), FLOAT32, key.context)
    drawn = ops.bernoulli(key, chance, shape=_shape(shape))
    return drawn.astype(FLOAT32 if dtype is None else dtype, copy=False)


def _positive(
    what: str, value: NDArray | float, dtype: DType, key: NDArray, or_zero: bool = False
) -> NDArray:
    """Check a parameter, and return it as an array of the dtype that the draw is computed in."""
    if kind(dtype) != "f":
        raise DTypeError(f"{what} needs a floating-point dtype to draw in, not {dtype}")
    message = f"{what} must be finite and {'0 or more' if or_zero else 'above 0'}"
    valid: Any = (value >= 0 if or_zero else value > 0) & (value < math.inf)
    if isinstance(value, NDArray):
        return require(valid.all(), value, error=ArgumentError, message=message)
    if not valid:
        raise ArgumentError(f"{message}, not {value}")
    return host.constant(value, accumulator(dtype), key.context)


def gamma(
    alpha: NDArray | float = 1.0,
    beta: NDArray | float = 1.0,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw from the gamma distribution with scale `beta`. No gradient reaches `alpha`."""
    order, scale, size, dtype = _parameters(alpha, beta, shape, dtype)
    key = _key(key, ctx, alpha, beta)
    standard = rejection.gamma(key, _positive("gamma: alpha", order, dtype, key).detach(), size)
    return (standard * _positive("gamma: beta", scale, dtype, key)).astype(dtype, copy=False)


def poisson(
    lam: NDArray | float = 1.0,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw counts, as floats, from the Poisson distribution with mean `lam`."""
    mean, _, size, dtype = _parameters(lam, 0, shape, dtype)
    key = _key(key, ctx, lam)
    rate = _positive("poisson: lam", mean, dtype, key, or_zero=True).detach()
    small, large = rejection.small_poisson, rejection.large_poisson
    if isinstance(mean, float):
        drawn = (small if mean < rejection.LARGE_RATE else large)(key, rate, size)
    else:
        keys = ops.split_key(key)
        both = small(keys[0], rate, size), large(keys[1], rate, size)
        drawn = comparison.where(rate < rejection.LARGE_RATE, *both)
    return drawn.astype(dtype, copy=False)


def categorical(
    logits: NDArray,
    shape: _Size = None,
    dtype: Any = None,
    ctx: Context | None = None,
    *,
    key: NDArray | None = None,
) -> NDArray:
    """Draw classes with the chances `softmax(logits)` on the last axis, by default as indices."""
    drawn = ops.categorical(_key(key, ctx, logits), logits, shape=_shape(shape))
    return drawn if dtype is None else drawn.astype(dtype, copy=False)


def permutation(
    x: NDArray | int, ctx: Context | None = None, *, key: NDArray | None = None
) -> NDArray:
    """Return the rows of an array, or else the integers 0 to `x - 1`, in a random order."""
    size = len(x) if isinstance(x, NDArray) else _integer(x, "permutation: the size")
    order = ops.permutation(_key(key, ctx, x), size=size)
    return gather.gather(x, order) if isinstance(x, NDArray) else order


def shuffle(data: NDArray, *, key: NDArray | None = None) -> NDArray:
    """Return the rows of `data` in a random order. As in MXNet, `data` itself stays as it is."""
    return permutation(data, key=key)


if not TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
