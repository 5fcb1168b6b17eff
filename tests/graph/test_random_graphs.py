"""Compiled graphs against eager code, on programs drawn at random."""

import os
import random

import numpy
import pytest

import opreg
from opreg import autograd, np

DTYPES = ["float32", "float32", "float64", "int32"]
SHAPES = [(4, 6), (4, 6), (6,), (4, 1), (), (3, 4, 6), (6, 4), (37, 4, 6)]


def as_float(x):
    return x if x.dtype.kind == "f" else x.astype("float32")


def written(x, y, rng):
    x = as_float(x).copy()
    view = x[..., ::2] if x.ndim else x
    view[...] = np.mean(as_float(y))
    x *= 0.5
    return x


def some_axes(x, rng):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)


def sliced(x, y, rng):
    choices = [slice(None), slice(1, None), slice(None, None, -1), slice(0, None, 2), 0, -1]
    return x[tuple(rng.choice(choices) if size > 1 else slice(None) for size in x.shape)]


def product(x, y, rng):
    x = as_float(x)
    return rng.choice([lambda: x @ x.mT, lambda: (x.mT @ np.tanh(x)).mT + x.mT @ x])() / 8


MOVES = [
    lambda x, y, rng: x + y,
    lambda x, y, rng: x - y * rng.choice([2, 3, -1]),
    lambda x, y, rng: x * np.tanh(y),
    lambda x, y, rng: x / (y * y + 1),
    lambda x, y, rng: np.exp(-abs(x)),
    lambda x, y, rng: np.log1p(as_float(x) ** 2) + np.sin(y),
    lambda x, y, rng: np.where(x > 0.123, x, y),
    lambda x, y, rng: np.maximum(x, 0.321),
    lambda x, y, rng: x.astype(rng.choice(["float32", "float64"])),
    lambda x, y, rng: np.mean(as_float(x), axis=some_axes(x, rng), keepdims=rng.random() < 0.5),
    lambda x, y, rng: np.max(x, axis=some_axes(x, rng), keepdims=True),
    lambda x, y, rng: x.transpose(rng.sample(range(x.ndim), x.ndim)),
    lambda x, y, rng: x.reshape(-1, rng.choice([1, 2, 3])),
    lambda x, y, rng: np.concat([x, np.cumulative_sum(x, axis=0) / 8, x * 2], axis=-1),
    lambda x, y, rng: np.stack(np.unstack(x, axis=-1)[:3][::-1]),
    lambda x, y, rng: np.broadcast_to(x, (2, *x.shape))[rng.choice([0, slice(None)])],
    lambda x, y, rng: opreg.get_op("softmax")(as_float(x), axis=rng.choice([0, -1])),
    sliced,
    written,
    product,
]


def program(seed):
    def run(*inputs):
        rng = random.Random(seed)
        values = list(inputs)
        while len(values) < 28:
            x, y = rng.choice(values[-5:]), rng.choice(values)
            try:
                result = rng.choice(MOVES)(x, y, rng)
            except opreg.errors.ShapeError:
                continue
            if result.size < 20_000:
                values.append(result)
        inputs[0][0] = np.mean(as_float(values[-2])).astype(inputs[0].dtype)
        return [as_float(x) for x in values[-3:] + rng.sample(values, 2)]

    return run


def outcome(function, seed):
    rng = numpy.random.default_rng(seed)
    specs = [((4, 6), "float32")]
    specs += [(SHAPES[rng.integers(len(SHAPES))], rng.choice(DTYPES)) for _ in range(3)]
    leaves = [np.asarray((2 * rng.normal(size=shape)).astype(dtype)) for shape, dtype in specs]
    floats = [x for x in leaves if x.dtype.kind == "f"]
    for x in floats:
        x.attach_grad()
    with autograd.record():
        first = leaves[0] * 1
        outputs = function(first, *leaves[1:])
        used = [y for y in outputs if rng.random() < 0.7]
        total = sum((y * np.asarray(rng.normal(size=y.shape))).sum() for y in [first, *used])
    total.backward()
    return [first, *outputs, *(x.grad for x in floats)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPREG_TEST_GRAPHS", "20"))))
@pytest.mark.parametrize("compile", ["always", "never"])
def test_values_gradients_and_writes_match_eager(seed, compile):
    expected = outcome(program(seed), seed)
    actual = outcome(opreg.CachedOp(program(seed), {"compile": compile}), seed)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype, got.context) == (want.shape, want.dtype, want.context)
        scale = max(1, numpy.abs(want.asnumpy()).max())
        numpy.testing.assert_allclose(got.asnumpy(), want.asnumpy(), rtol=0, atol=2e-5 * scale)
