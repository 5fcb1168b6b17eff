"""Tracing a failure of the `large` and `long` variants to the size at which it starts."""

import pytest

import opreg
from opreg import conformance


def cause_of(op, variant):
    return conformance.check(op, case=f"0/float32/{variant}").failures[0].cause


@pytest.mark.parametrize(
    ("shape", "variant", "axis", "limit"),
    [
        ((3, 4), "long4", 1, 1024),
        ((3, 4), "large", 0, 100),
        ((4, 4), "large", 1, 100),  # Its two sizes are equal, but need not be.
        ((), "large", 1, 100),
    ],
)
def test_the_axis_and_its_limit_are_named(shape, variant, axis, limit):
    examples = [opreg.example(shape)]

    @opreg.primitive("acme.twice", dtype=lambda x: x, elementwise=True, examples=examples)
    def twice(x):
        return x + x

    @twice.kernel("cpu_numpy")
    def _(x):
        return x * x.dtype.type(3 if x.ndim == 2 and x.shape[axis] > limit else 2)

    words = f"(when the size of axis {axis} of x is {limit + 1:,} but not {limit:,})"
    assert cause_of(twice, variant).endswith(words)


def test_a_size_that_the_op_refuses_does_not_count_as_passing():
    def shape(x):
        if x[-1] % 2:
            raise opreg.errors.ShapeError("the last size must be even")
        return (*x[:-1], x[-1] // 2)

    @opreg.primitive("acme.pairs", shape=shape, dtype=lambda x: x, examples=[opreg.example((3, 4))])
    def pairs(x):
        return x[..., ::2] + x[..., 1::2]

    @pairs.kernel("cpu_numpy")
    def _(x):
        return x[..., ::2] + x[..., 1::2] * (x.shape[-1] <= 1024)

    assert "axis 1 of x is 1,026 but not 1,024" in cause_of(pairs, "long4")
