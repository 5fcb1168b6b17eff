"""The programs that a fuser is tried on: twins, every op, chosen forms and random ones.

Twins are two groups that differ in one thing, such as an op, a literal, a stride or the device, and
so may be confused by a cache.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from opreg import np
from opreg.codegen._expressions import _TABLES
from opreg.conformance import _values as values
from opreg.conformance._device import arranged
from opreg.conformance._fusion.recipe import Function, Input, Recipe
from opreg.conformance._values import Array, Random
from opreg.core.context import Shape
from opreg.core.dtypes import BOOL, FLOAT32, DType, as_dtype, kind
from opreg.core.registry import builtin
from opreg.errors import ShapeError

_LAYOUTS = ("transposed", "reversed", "strided", "padded", "shifted")


def _numbers(rng: Random, shape: Shape, dtype: DType) -> Array:
    return values.narrow(values.ordinary(rng, shape, shape, dtype, (-2.5, 2.5), False), dtype)


def drawn(rng: Random, shape: Shape, dtype: DType, calls: int = 2) -> Input:
    """Draw for more than one call, since a kernel may keep something from its first."""
    return Input(tuple(_numbers(rng, shape, dtype) for _ in range(calls)))


# Twins


class Twin(NamedTuple):
    """A function of two square matrices. Each has `y` in the group in which the twins differ."""

    function: Function
    dtype: str = "float32"
    shape: Callable[[int], Shape] = lambda n: (n, n)
    device: int = 0

    def recipe(self, rng: Random, salt: int = 0) -> Recipe:
        """A salt gives the group other sizes and more ops, so that no cache can have met it."""

        def salted(x: Any, y: Any) -> Any:
            for _ in range(salt):
                y = -y
            return self.function(x, y)

        shape = self.shape(8 + 4 * salt)
        return Recipe.of(salted, [drawn(rng, shape, as_dtype(self.dtype)) for _ in range(2)])


def _base(x: Any, y: Any) -> Any:
    return x * y - x


def _long(x: Any, y: Any) -> Any:
    for _ in range(5):
        x = x * 0.5 + y
    return x


def _two(x: Any, y: Any) -> list[Any]:
    return [x * y, x * y - x, (x * y - x) * y]


def _viewed(first: Function, second: Function) -> tuple[Twin, Twin]:
    """The views are of half of the rows, so that the second's stay inside the first's memory."""

    def twin(view: Function) -> Twin:
        return Twin(lambda x, y: _base(view(x, len(x) // 2), y[: len(y) // 2]))

    return twin(first), twin(second)


def _pair(first: Function, second: Function) -> tuple[Twin, Twin]:
    return Twin(first), Twin(second)


def _dtypes(first: str, second: str) -> tuple[Twin, Twin]:
    twin = Twin(lambda x, y: np.maximum(x - y, y), first)
    return twin, twin._replace(dtype=second)


def _via(dtype: str) -> Twin:
    return Twin(lambda x, y: x.astype(dtype).astype(x.dtype) * y)


# By id, what the twins differ in. The second's buffers are never the smaller, so that a kernel
# which is given the wrong ones stays inside them.
TWINS: dict[str, tuple[str, tuple[Twin, Twin]]] = {
    "op": ("one op", _pair(_base, lambda x, y: x * y + x)),
    "first-op": ("the first op", _pair(_base, lambda x, y: (x + y) - x)),
    "last-op": (
        "the last of many ops",
        _pair(lambda x, y: _long(x, y) + x, lambda x, y: _long(x, y) - x),
    ),
    "op-order": ("the order of the ops", _pair(_base, lambda x, y: (x - y) * x)),
    "operand-order": ("the order of the operands", _pair(_base, lambda x, y: x - x * y)),
    "operand": ("which operand an op reads", _pair(_base, lambda x, y: x * y - y)),
    "literal": ("a literal", _pair(lambda x, y: x * 2 - y, lambda x, y: x * 0.5 - y)),
    "literal-sign": ("a literal", _pair(lambda x, y: x * y + 1, lambda x, y: x * y + -1)),
    "literal-fraction": ("a literal", _pair(lambda x, y: x * y + 0, lambda x, y: x * y + 0.5)),
    "constant": ("a constant", _pair(lambda x, y: x * 3 - y, lambda x, y: x * 7 - y)),
    "stride": ("a stride", _viewed(lambda x, n: x[:n], lambda x, n: x[::2])),
    "other-stride": ("a stride", _viewed(lambda x, n: x[::2], lambda x, n: x.T[:n])),
    "offset": ("an offset", _viewed(lambda x, n: x[:n], lambda x, n: x[1 : n + 1])),
    "other-offset": ("an offset", _viewed(lambda x, n: x[1 : n + 1], lambda x, n: x[2 : n + 2])),
    "broadcast": (
        "the strides of a broadcast",
        _pair(lambda x, y: y * x[0] - y, lambda x, y: y * x[0][:, None] - y),
    ),
    "outputs": (
        "which results are outputs",
        _pair(lambda x, y: _two(x, y)[::2], lambda x, y: _two(x, y)[1:]),
    ),
    "output-count": ("the number of outputs", _pair(lambda x, y: _two(x, y)[1:], _two)),
    "output-order": ("the order of the outputs", _pair(_two, lambda x, y: _two(x, y)[::-1])),
    "reduction": (
        "a reduction",
        _pair(lambda x, y: np.sum(x * y, axis=1), lambda x, y: np.max(x * y, axis=1)),
    ),
    "axis": (
        "a reduction's axis",
        _pair(lambda x, y: np.sum(x * y, axis=1), lambda x, y: np.sum(x * y, axis=0)),
    ),
    "dtype": ("the dtype", _dtypes("float32", "int32")),
    "dtype-width": ("the dtype", _dtypes("float32", "float64")),
    "dtype-sign": ("the dtype", _dtypes("int32", "uint32")),
    "dtype-half": ("the dtype", _dtypes("float16", "bfloat16")),
    "inner-dtype": ("the dtype of a cast inside", (_via("int32"), _via("bool"))),
    "inner-half": ("the dtype of a cast inside", (_via("float16"), _via("bfloat16"))),
    "size": ("the shape", (Twin(_base), Twin(_base, shape=lambda n: (n + 1, n)))),
    "shape": (
        "the shape",
        (
            Twin(lambda x, y: y * x[0] - y, shape=lambda n: (2 * n, n)),
            Twin(lambda x, y: y * x[0] - y, shape=lambda n: (n, 2 * n)),
        ),
    ),
    "device": ("the device", (Twin(_base), Twin(_base, device=-1))),
}


# Every op of the renderer

_TABLE_SIZE = 127  # A fuser may leave slow ops out of larger groups.


def every_op(rng: Random, dtype: DType, held: Sequence[DType]) -> Recipe:
    """Apply each op and cast to every pair of special values, and to ordinary ones."""

    def function(x: Any, y: Any, condition: Any) -> list[Any]:
        x = np.where(condition, x, x)  # Ops share a group only if they read what it computes.
        results = [x.astype(target) for target in held if target != dtype]
        alike = [d for d in held if d.itemsize == dtype.itemsize and BOOL not in (d, dtype)]
        results += [builtin["bitcast"](x, dtype=target) for target in alike if target != dtype]
        for name, template in _TABLES[kind(dtype)].items():
            operands = [[x], [x, y], [condition, x, y]][("{1}" in template) + ("{2}" in template)]
            results += [] if name == "copy" else [builtin[name](*operands)]
        return results

    edges = values.edges(dtype, whole_range=True).astype(dtype)
    places = numpy.arange(-(-(len(edges) ** 2) // _TABLE_SIZE) * _TABLE_SIZE)
    pairs = (edges[places // len(edges) % len(edges)], edges[places % len(edges)])
    inputs = [
        Input((*drawn(rng, (_TABLE_SIZE,), dtype).draws, *special.reshape(-1, _TABLE_SIZE)))
        for special in pairs
    ]
    inputs.append(Input(tuple(_numbers(rng, (_TABLE_SIZE,), BOOL) for _ in inputs[0].draws)))
    return Recipe.of(function, inputs)


def special_values(dtype: DType) -> Recipe:
    """What a compiler's fast math gets wrong, literals, and what must wrap on the way."""

    def function(x: Any, y: Any) -> list[Any]:
        x = np.maximum(x, x)
        results = [x - x, x * 0, x + 0, x * 1, x == x, x + 1 > x, np.maximum(x, 0) * y]
        if kind(dtype) == "f":
            results += [x / x, x**0, x**0.5, 1 / x, x / 2, x - -1, np.where(x < y, y, x)]
            return [*results, np.max(x, axis=0), np.max(x, axis=1)]
        return [*results, x * y // 2, x % 2, 2 - x, (x + y) >> 1, x - y < x]

    edges = values.edges(dtype, whole_range=True).astype(dtype)
    return Recipe.of(function, [Input((x.copy(),)) for x in numpy.meshgrid(edges, edges)])


# Chosen forms


class Form(NamedTuple):
    function: Function
    shapes: Sequence[Shape]
    backward: bool = False
    layouts: Sequence[str | None] = (None,)

    def recipe(self, rng: Random, dtype: DType) -> Recipe:
        calls = 2 if max(map(math.prod, self.shapes)) < 10_000 else 1
        inputs = [
            Input(drawn(rng, shape, dtype, calls).draws, layout)
            for shape, layout in zip(self.shapes, itertools.cycle(self.layouts))
        ]
        return Recipe.of(self.function, inputs, self.backward)


def _views(x: Any) -> Any:
    return (x[1:8, 2:9].T * x[-1:-8:-1, :7] + x[:14:2, 1::3][:, :7]) * x[3, -7:] - x[:7, 4:5]


def _reductions(x: Any, y: Any) -> list[Any]:
    results = [np.sum(x * y, axis=axes) for axes in (0, 1, 2, (0, 2), None)]
    return results + [np.max(-abs(x), axis=axes) for axes in (0, 2, None)]


def _normalized(x: Any, weight: Any) -> list[Any]:
    centred = x - np.mean(x, axis=-1, keepdims=True)
    scale = np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return [centred / scale * weight, powers / np.sum(powers, axis=-1, keepdims=True)]


def _joins(x: Any, y: Any) -> list[Any]:
    return [np.concat([x * y, x, -y], axis=1) * 3, np.concat([x - y, y[::-1][:2]])]


def _products(x: Any, w: Any, b: Any) -> list[Any]:
    return [np.maximum(x @ w.T + b, 0) @ w, (x[::2, 1:] @ w[:, 1:].T).T * 3]


def _chain(x: Any, y: Any) -> Any:
    for _ in range(85):
        x = y - x * -1
    return x


def _several(x: Any, y: Any) -> list[Any]:
    product = x * y
    return [product, product - x, product > y, np.tanh(product) * y]


def _mixed(x: Any, y: Any) -> Any:
    return x * y - x * 3


FORMS: dict[str, Form] = {
    "outputs": Form(_several, [(5, 7)] * 2, backward=True),
    "views": Form(_views, [(15, 22)], backward=True),
    "unaligned": Form(lambda x: x[:, 1:65] * x[:, 2:66] - x[:, 3:67], [(4, 68)]),
    "like-terms": Form(lambda x: np.sum(np.floor(x / 9) * 0.5 + 0.7), [(70_001,)]),
    "buffers": Form(lambda *x: sum(x[1:], x[0] * 3), [(5, 7)] * 6, layouts=(*_LAYOUTS, "expanded")),
    "broadcasts": Form(
        lambda x, y, z, s: (x * y + z) * s, [(3, 1, 7), (5, 1), (3, 5, 7), ()], backward=True
    ),
    "0-d": Form(_mixed, [(), ()]),
    "rank7": Form(_mixed, [(2, 1, 2, 1, 3, 1, 2), (3, 1, 2, 1, 3, 1)]),
    "inputs": Form(lambda *x: functools.reduce(lambda a, b: b - a, x), [(5, 7)] * 40),
    "chain": Form(_chain, [(5, 7)] * 2),
    "reductions": Form(_reductions, [(5, 6, 7)] * 2, backward=True),
    "normalized": Form(_normalized, [(5, 37), (37,)]),
    "concat": Form(_joins, [(5, 7)] * 2),
    "products": Form(_products, [(9, 7), (5, 7), (5,)]),
}


def sized(is_deep: bool) -> Iterator[tuple[str, Form]]:
    """A few groups at each side of vectors, blocks and grids. They need few new kernels."""
    lengths = [1, 3, 16, 33, 255, 1024, 4099, 70_001, 2**20 + 4099]
    for size in lengths + ([2**24 + 4099] if is_deep else []):
        yield f"size{size}", Form(_mixed, [(size,)] * 2)
    tables = [(33, 65), (3, 8259), (70_001, 3), (257, 263)]
    for rows, columns in tables + ([(1031, 2053), (3, 2**20 + 3)] if is_deep else []):
        shapes = [(columns, rows), (rows, 1), (columns,)]
        yield f"size{rows}x{columns}", Form(lambda x, y, z: x.T * y - z, shapes)
        yield f"reduce{rows}x{columns}", Form(_long_reductions, [(rows, columns)])


def _long_reductions(x: Any) -> list[Any]:
    # Whole numbers have exact sums, in which one lost term shows.
    whole = np.floor(x * 2).astype("int32")
    sums = [builtin["reduce_sum"](whole.reshape(s)) for s in ((1, len(x), -1), (len(x), -1, 1))]
    return [*sums, np.sum(abs(x)), np.max(-x, axis=0), np.max(-x, axis=1)]


# Random programs

_SMOOTH: Sequence[Function] = (
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: np.maximum(x, y),
    lambda x, y: np.minimum(x, y) - y,
    lambda x, y: np.where(x > y, x, -y),
    lambda x, y: abs(x) + y * 2,
    lambda x, y: 1 - x * 3,
)
_FLOATING: Sequence[Function] = (
    *_SMOOTH,
    lambda x, y: x * np.tanh(y),
    lambda x, y: x / (y * y + 1),
    lambda x, y: np.exp(-abs(x)) - y * 0.5,
    lambda x, y: np.log1p(x**2) + np.sin(y),
    lambda x, y: np.sqrt(x * x + 0.3) * np.cos(y),
    lambda x, y: builtin["erf"](x) + np.atan(y),
    lambda x, y: np.maximum(x * y + 0.1, 0),
    lambda x, y: x - np.floor(y),
)
_LOGICAL: Sequence[Function] = (lambda x, y: x & y, lambda x, y: x | ~y, lambda x, y: x ^ y)
_WHOLE: Sequence[Function] = (
    *_SMOOTH,
    *_LOGICAL,
    lambda x, y: x // 3 + y % 5,
    lambda x, y: (x << 2) - (y >> 1),
)
_MOVES = {"f": _FLOATING, "b": _LOGICAL, "i": _WHOLE, "u": _WHOLE}


def _rearranged(x: Any, y: Any, pick: random.Random) -> Any:
    axes = tuple(axis for axis in range(x.ndim) if pick.random() < 0.5)
    cuts = [slice(None), slice(1, None), slice(None, None, -1), slice(0, None, 2), -1]
    moves: list[Callable[[], Any]] = [
        lambda: x.transpose(pick.sample(range(x.ndim), x.ndim)),
        lambda: x[tuple(pick.choice(cuts) if size > 1 else slice(None) for size in x.shape)],
        lambda: x.reshape(-1, pick.choice([1, *x.shape])),
        lambda: np.concat([x, y, x], axis=pick.choice([0, -1])),
        lambda: np.max(x, axis=axes, keepdims=True),
        lambda: np.mean(x, axis=axes, keepdims=pick.random() < 0.7) if kind(x.dtype) == "f" else x,
    ]
    return pick.choice(moves)() if x.ndim else x


def at_random(rng: Random, held: Sequence[DType]) -> Recipe:
    pick = random.Random(int(rng.integers(2**63)))
    dtypes = [FLOAT32, *pick.choices(held, k=2), pick.choice([d for d in held if kind(d) == "f"])]
    rank = pick.choice([1, 2, 2, 3, 3, 4, 6])
    shape = tuple(pick.choices([3, 2, 5, 1, 8, 17, 33, 130][: 9 - rank], k=rank))
    inputs, views = [], []
    for position, dtype in enumerate(dtypes):
        own = tuple(1 if position and pick.random() < 0.2 else size for size in shape)
        x = drawn(rng, own[pick.choice([0, 0, 1]) if position else 0 :], dtype)
        layout = pick.choice([*_LAYOUTS, None, None, None]) if x.draws[0].ndim else None
        if layout:
            views.append(arranged(x.draws[0], layout)[1])
            x = Input(tuple(numpy.array(arranged(a, layout)[0], order="C") for a in x.draws))
        else:
            views.append(lambda x: x)
        inputs.append(x)

    def function(*arrays: Any) -> list[Any]:
        made = [view(x) for view, x in zip(views, arrays, strict=True)][::-1]
        while len(made) < len(arrays) + 7:
            x = made[-1] if pick.random() < 0.75 else pick.choice(made[-4:])
            x = x.astype(pick.choice(dtypes)) if pick.random() < 0.2 else x
            y = pick.choice(made).astype(x.dtype)
            try:
                is_plain = pick.random() < 0.75
                z = (
                    pick.choice(_MOVES[kind(x.dtype)])(x, y)
                    if is_plain
                    else _rearranged(x, y, pick)
                )
            except ShapeError:
                continue
            made += [z] if z.size < 20_000 else []
        return [made[-1], *pick.sample(made[len(arrays) : -1], 2)]

    return Recipe.of(function, inputs, backward=True)
