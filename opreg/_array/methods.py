"""NDArray methods that only spell ops, with MXNet's names and defaults.

None returns a view, unless `inplace` asks for one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from opreg._array import viewing
from opreg.core import host
from opreg.core.registry import builtin
from opreg.core.signature import as_tuple, plain
from opreg.errors import ArgumentError, IndexingError, ShapeError
from opreg.rules import normalize_axes, normalize_axis

if TYPE_CHECKING:
    from opreg.core.array import NDArray

Sizes = int | Sequence[int]
Axes = Sizes | None
Bounds = int | Sequence[int | None] | None


def _call(name: str, /, *inputs: Any, **attributes: Any) -> NDArray:
    result: NDArray = builtin[name](*inputs, **attributes)
    return result


def _cast(x: Any, dtype: Any) -> NDArray:
    result: NDArray = x if dtype is None else x.astype(dtype, copy=False)
    return result


def _reshaped(x: NDArray, shape: tuple[int, ...], inplace: bool) -> NDArray:
    return viewing.reshaped(x, shape) if inplace else _call("reshape", x, shape=shape)


def _lines(x: Any, axis: int | None) -> tuple[NDArray, int]:
    """Read `axis=None` as the only axis of the flattened array."""
    return (_call("reshape", x, shape=(x.size,)), 0) if axis is None else (x, axis)


def _elementwise(name: str, words: str) -> Callable[[Any], NDArray]:
    def method(self: Any) -> NDArray:
        return _call(name, self)

    method.__doc__ = f"Return, for each element, {words}."
    return method


class _Reduce(Protocol):
    def __call__(
        self,
        axis: Axes = None,
        keepdims: bool = False,
        exclude: bool = False,
        *,
        dtype: Any = None,
        out: NDArray | None = None,
        **options: Any,
    ) -> NDArray: ...


def _reduction(name: str, words: str, nan: int | None = None) -> _Reduce:
    # With `dtype`, `out` and `ddof`, which numpy.sum and its like pass to an array's own method.
    def method(
        self: NDArray,
        axis: Axes = None,
        keepdims: bool = False,
        exclude: bool = False,
        *,
        dtype: Any = None,
        out: NDArray | None = None,
        **options: Any,
    ) -> NDArray:
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        if exclude and axis is not None:
            kept = normalize_axes(axis, self.ndim)
            axis = tuple(i for i in range(self.ndim) if i not in kept)
        x = self if nan is None else _call("where", self != self, nan, self)
        result = _cast(_call(name, _cast(x, dtype), axis=axis, keepdims=keepdims, **options), dtype)
        if out is None:
            return result
        # MXNet has no 0-d result, so its programs pass an `out` of shape (1,).
        is_one = not result.ndim and getattr(out, "shape", None) == (1,)
        return (result.reshape(1) if is_one else result).copyto(out)

    method.__doc__ = f"Return {words} over `axis`, or with `exclude` over all other axes."
    return method  # type: ignore[return-value]  # As a method, it has no `self`.


class Methods:
    __slots__ = ()

    abs = _elementwise("abs", "the absolute value")
    arccos = _elementwise("acos", "the inverse cosine")
    arccosh = _elementwise("acosh", "the inverse hyperbolic cosine")
    arcsin = _elementwise("asin", "the inverse sine")
    arcsinh = _elementwise("asinh", "the inverse hyperbolic sine")
    arctan = _elementwise("atan", "the inverse tangent")
    arctanh = _elementwise("atanh", "the inverse hyperbolic tangent")
    cbrt = _elementwise("cbrt", "the real cube root")
    ceil = _elementwise("ceil", "the value rounded up")
    cos = _elementwise("cos", "the cosine")
    cosh = _elementwise("cosh", "the hyperbolic cosine")
    exp = _elementwise("exp", "e to the power x")
    expm1 = _elementwise("expm1", "exp(x) - 1")
    fix = trunc = _elementwise("trunc", "the value rounded toward zero")
    floor = _elementwise("floor", "the value rounded down")
    log = _elementwise("log", "the natural logarithm")
    log10 = _elementwise("log10", "the logarithm to base 10")
    log1p = _elementwise("log1p", "log(1 + x)")
    log2 = _elementwise("log2", "the logarithm to base 2")
    reciprocal = _elementwise("reciprocal", "1 / x")
    relu = _elementwise("relu", "max(x, 0)")
    rint = _elementwise("round_half_down", "the nearest whole number; halves go down")
    round = _elementwise("round_half_away", "the nearest whole number; halves go away from zero")
    sigmoid = _elementwise("sigmoid", "1 / (1 + exp(-x))")
    sign = _elementwise("sign", "-1, 0 or 1")
    sin = _elementwise("sin", "the sine")
    sinh = _elementwise("sinh", "the hyperbolic sine")
    sqrt = _elementwise("sqrt", "the square root")
    square = _elementwise("square", "the square")
    tan = _elementwise("tan", "the tangent")
    tanh = _elementwise("tanh", "the hyperbolic tangent")

    def rsqrt(self) -> NDArray:
        """Return, for each element, 1 / sqrt(x)."""
        return 1 / self.sqrt()

    def rcbrt(self) -> NDArray:
        """Return, for each element, 1 / cbrt(x)."""
        return 1 / self.cbrt()

    def degrees(self) -> NDArray:
        """Convert radians to degrees."""
        return _call("multiply", self, 180 / math.pi)

    def radians(self) -> NDArray:
        """Convert degrees to radians."""
        return _call("multiply", self, math.pi / 180)

    def clip(self, a_min: Any = None, a_max: Any = None) -> NDArray:
        """Limit values to a range."""
        return _call("clip", self, a_min, a_max)

    def softmax(self, axis: int = -1, temperature: float | None = None) -> NDArray:
        """Return `exp(x / temperature)`, scaled to sum to 1 along an axis."""
        x = self if temperature is None else _call("divide", self, temperature)
        return _call("softmax", x, axis=axis)

    def log_softmax(self, axis: int = -1, temperature: float | None = None) -> NDArray:
        """Return the logarithm of `softmax`."""
        x = self if temperature is None else _call("divide", self, temperature)
        return _call("log_softmax", x, axis=axis)

    def softmin(self, axis: int = -1, temperature: float | None = None) -> NDArray:
        """Return the `softmax` of the negated array."""
        return _call("negative", self).softmax(axis, temperature)

    def zeros_like(self: Any) -> NDArray:
        """Return zeros of the same shape, dtype and context."""
        return _filled(self, 0)

    def ones_like(self: Any) -> NDArray:
        """Return ones of the same shape, dtype and context."""
        return _filled(self, 1)

    # Reductions

    sum = _reduction("sum", "the sum")
    mean = _reduction("mean", "the mean")
    prod = _reduction("prod", "the product")
    max = _reduction("max", "the largest")
    min = _reduction("min", "the smallest")
    nansum = _reduction("sum", "the sum of all but NaN", nan=0)
    nanprod = _reduction("prod", "the product of all but NaN", nan=1)
    all = _reduction("all", "whether all are non-zero")
    any = _reduction("any", "whether any is non-zero")
    var = _reduction("var", "the variance")
    std = _reduction("std", "the standard deviation")

    def norm(
        self, ord: int = 2, axis: Axes = None, out_dtype: Any = None, keepdims: bool = False
    ) -> NDArray:
        """Return the `ord`-norm of the elements along `axis`."""
        return _call("vector_norm", _cast(self, out_dtype), ord=ord, axis=axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> NDArray:
        """Return running sums along an axis, or of the flattened array."""
        x, axis = _lines(_cast(self, dtype), axis)
        return _cast(_call("cumulative_sum", x, axis=axis), dtype)

    # Ordering and selecting

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> NDArray:
        """Return the position of the first largest value, in the index dtype."""
        return _call("argmax", self, axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> NDArray:
        """Return the position of the first smallest value, in the index dtype."""
        return _call("argmin", self, axis=axis, keepdims=keepdims)

    def sort(self, axis: int | None = -1, is_ascend: bool = True) -> NDArray:
        """Return a sorted copy."""
        x, axis = _lines(self, axis)
        return _call("sort", x, axis=axis, descending=not is_ascend)

    def argsort(
        self, axis: int | None = -1, is_ascend: bool = True, dtype: Any = "int64"
    ) -> NDArray:
        """Return the positions that sort an axis. Equal values keep their order."""
        return _call("mxnet.topk", self, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)

    def topk(
        self,
        axis: int | None = -1,
        k: int = 1,
        ret_typ: str = "indices",
        is_ascend: bool = False,
        dtype: Any = "float32",
    ) -> Any:
        """Find the `k` largest: their "indices", "value", "both" or a "mask"."""
        options = {"ret_typ": ret_typ, "is_ascend": is_ascend, "dtype": dtype}
        found = builtin["mxnet.topk"](self, axis=axis, k=k, **options)
        return list(found) if ret_typ == "both" else found

    def take(self, indices: NDArray, axis: int = 0, mode: str = "clip") -> NDArray:
        """Take slices along an axis. Out of range, `mode` is "clip", "wrap" or "raise"."""
        return _call("mxnet.take", self, indices, axis=axis, mode=mode)

    def pick(
        self, index: NDArray, axis: int = -1, keepdims: bool = False, mode: str = "clip"
    ) -> NDArray:
        """Take one element from each line along an axis."""
        return _call("mxnet.pick", self, index, axis=axis, keepdims=keepdims, mode=mode)

    def one_hot(
        self, depth: int, on_value: float = 1, off_value: float = 0, dtype: Any = "float32"
    ) -> NDArray:
        """Add a last axis that has `on_value` at each index."""
        values = {"on_value": on_value, "off_value": off_value}
        return _call("one_hot", self, depth=depth, dtype=dtype, **values)

    def diag(self, k: int = 0, axis1: int = 0, axis2: int = 1) -> NDArray:
        """Take diagonal `k` of two axes, or make a matrix with a vector on diagonal `k`."""
        return _call("mxnet.diag", self, k=k, axis1=axis1, axis2=axis2)

    # Shapes

    def flatten(self: Any, inplace: bool = False) -> NDArray:
        """Keep the first axis and merge the others. `reshape(-1)` gives a single axis.

        With `inplace`, the result is a view.
        """
        shape = (math.prod(self.shape[:1]), math.prod(self.shape[1:]))
        return _reshaped(self, shape, inplace)

    def reshape_like(self, other: NDArray | None = None, *, rhs: NDArray | None = None) -> NDArray:
        """Take the shape of another array, which MXNet calls `rhs`."""
        like = rhs if other is None else other
        if like is None or (other is not None and rhs is not None):
            raise ArgumentError("reshape_like: give one array to take the shape of")
        return _call("reshape", self, shape=like.shape)

    def expand_dims(self: Any, axis: int, inplace: bool = False) -> NDArray:
        """Insert an axis of size 1. With `inplace`, the result is a view."""
        axis = normalize_axis(axis, self.ndim + 1)
        return _reshaped(self, (*self.shape[:axis], 1, *self.shape[axis:]), inplace)

    def squeeze(self: Any, axis: Axes = None, inplace: bool = False) -> NDArray:
        """Remove axes of size 1; by default, all of them. With `inplace`, the result is a view."""
        axes = normalize_axes(axis, self.ndim)
        if axis is not None and any(self.shape[i] != 1 for i in axes):
            raise ShapeError(f"squeeze: axis {axis} of shape {self.shape} does not have size 1")
        shape = tuple(n for i, n in enumerate(self.shape) if n != 1 or i not in axes)
        return _reshaped(self, shape, inplace)

    def swapaxes(self: Any, dim1: int = 0, dim2: int = 0) -> NDArray:
        """Exchange two axes."""
        first, second = normalize_axis(dim1, self.ndim), normalize_axis(dim2, self.ndim)
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return _call("transpose", self, axes=axes)

    def flip(self, axis: Axes = None) -> NDArray:
        """Reverse the order along axes."""
        return _call("flip", self, axis=axis)

    def tile(self, reps: Sizes) -> NDArray:
        """Repeat the whole array along each axis."""
        return _call("tile", self, repetitions=as_tuple(reps))

    def repeat(self, repeats: int, axis: int | None = None) -> NDArray:
        """Repeat each element along an axis, or of the flattened array."""
        x, axis = _lines(self, axis)
        return _call("repeat", x, repeats=repeats, axis=axis)

    def pad(self: Any, mode: str, pad_width: Sequence[int], constant_value: float = 0) -> NDArray:
        """Pad in "constant", "edge" or "reflect" mode, by two counts for each axis."""
        counts = as_tuple(pad_width)
        if len(counts) != 2 * self.ndim:
            raise ShapeError(f"pad: shape {self.shape} needs {2 * self.ndim} widths, not {counts}")
        widths = tuple(zip(counts[::2], counts[1::2], strict=True))
        return _call("pad", self, widths=widths, mode=mode, value=constant_value)

    def broadcast_to(self: Any, shape: Sizes) -> NDArray:
        """Broadcast to a shape, in which 0 keeps an axis's size."""
        sizes = as_tuple(shape)
        old = (0,) * (len(sizes) - self.ndim) + self.shape
        kept = (m if isinstance(n, int) and not n else n for n, m in zip(sizes, old, strict=False))
        return _call("full", self, shape=tuple(kept))

    def broadcast_like(self, other: NDArray) -> NDArray:
        """Broadcast to the shape of another array."""
        return _call("full", self, shape=other.shape)

    def broadcast_axes(self: Any, axis: Sizes = (), size: Sizes = ()) -> NDArray:
        """Broadcast axes of size 1 to the given sizes."""
        axes, sizes = normalize_axes(axis, self.ndim), as_tuple(size)
        if len(axes) != len(sizes):
            raise ArgumentError(f"broadcast_axes: axis={axis} and size={size} differ in length")
        new = dict(zip(axes, sizes, strict=True))
        return _call("full", self, shape=tuple(new.get(i, n) for i, n in enumerate(self.shape)))

    # Parts

    def slice(self: Any, begin: Bounds, end: Bounds, step: Bounds = ()) -> NDArray:
        """Take `begin[i]:end[i]:step[i]` along each leading axis `i`."""
        starts, stops = as_tuple(begin), as_tuple(end)
        steps = as_tuple(plain(step) or [None] * len(starts))
        if not len(starts) == len(stops) == len(steps):
            raise ArgumentError(f"slice: {begin=}, {end=} and {step=} differ in length")
        part: NDArray = self[tuple(map(slice, starts, stops, steps))]
        return part.copy()

    def slice_axis(self: Any, axis: int, begin: int | None, end: int | None) -> NDArray:
        """Take `begin:end` along one axis. Both must lie within it."""
        axis = normalize_axis(axis, self.ndim)
        size = self.shape[axis]
        if any(bound is not None and not -size <= bound <= size for bound in (begin, end)):
            raise IndexingError(
                f"slice_axis: {begin}:{end} is out of range for axis {axis} of size {size}"
            )
        return Methods.slice(self, [None] * axis + [begin], [None] * axis + [end])

    def slice_like(self: Any, shape_like: NDArray, axes: Sizes = ()) -> NDArray:
        """Cut `axes`, by default all, down to their sizes in `shape_like`."""
        ends = list(self.shape)
        for axis in normalize_axes(as_tuple(axes) or None, self.ndim):
            if axis >= shape_like.ndim or shape_like.shape[axis] > ends[axis]:
                raise ShapeError(
                    f"slice_like: axis {axis} of {self.shape} cannot be cut to {shape_like.shape}"
                )
            ends[axis] = shape_like.shape[axis]
        return Methods.slice(self, [None] * self.ndim, ends)

    def split(self, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Any:
        """Split an axis into a list of equal parts. One part is not in a list."""
        if not isinstance(plain(num_outputs), int):
            raise ArgumentError(f"split: num_outputs is a count, not {num_outputs!r}")
        parts = builtin["split"](self, sections=num_outputs, axis=axis)
        parts = [part.squeeze(axis) if squeeze_axis else part for part in parts]
        return parts[0] if num_outputs == 1 else parts


def _filled(x: NDArray, value: int) -> NDArray:
    return _call("full", host.constant(value, x.dtype, x.context), shape=x.shape)
