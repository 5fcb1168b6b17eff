import itertools
import math

import numpy
import pytest

from np.support import assert_same, gradients
from opreg import np

SIZES = [0.0, 1e-30, 1e-5, 0.3, 0.5, 0.999, 1.0, 1.001, 1.5, 2.5, 8.0, 30.0, 89.0, 1e9, 1e30]
FINITE = [sign * size for size in SIZES for sign in (1, -1)]
REALS = [*FINITE, math.inf, -math.inf, math.nan]
INVERSES = ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
SMOOTH = [*INVERSES, "tan", "sinh", "cosh", "log2", "log10", "abs"]
EXACT = ["ceil", "trunc", "round", "sign", "square", "reciprocal", "isnan", "isinf", "isfinite"]


def reference(name, *arrays):
    with numpy.errstate(all="ignore"):
        return getattr(numpy, name)(*arrays)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", [*SMOOTH, *EXACT, "signbit"])
def test_real_functions(device, name, dtype):
    x = np.asarray(REALS, dtype, device=device)
    expected, found = reference(name, x.asnumpy()), getattr(np, name)(x)
    assert_same(found, expected, rtol=4 * numpy.finfo(dtype).eps)
    if name != "sign":
        zeros = expected == 0
        assert (numpy.signbit(found.asnumpy()) == numpy.signbit(expected))[zeros].all()


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", SMOOTH)
def test_complex_functions_on_both_sides_of_each_cut(device, name, dtype):
    z = numpy.array([complex(*parts) for parts in itertools.product(FINITE, FINITE)], dtype)
    expected, found = reference(name, z), getattr(np, name)(np.asarray(z, device=device))
    finite = numpy.isfinite(expected)
    assert_same(found[finite], expected[finite], rtol=8 * numpy.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["hypot", "logaddexp", "copysign", "nextafter"])
def test_functions_of_two(device, name, dtype):
    x = np.asarray(REALS, dtype, device=device)
    expected = reference(name, x.asnumpy()[:, None], x.asnumpy())
    eps = 0 if name in ("copysign", "nextafter") else 2 * numpy.finfo(dtype).eps
    assert_same(getattr(np, name)(x[:, None], x), expected, rtol=eps, atol=eps)


def test_complex_log1p_and_expm1_at_their_extremes():
    small = np.asarray([1e-20 + 2e-20j], "complex128")
    assert np.log1p(small).tolist() == np.expm1(small).tolist() == [1e-20 + 2e-20j]
    ends = np.asarray([complex(math.inf, 0), complex(-math.inf, math.nan)])
    assert np.expm1(ends).tolist() == [math.inf, -1]


def test_powers_of_the_base_have_whole_logarithms(device):
    powers = np.arange(-20.0, 21.0, dtype="float64", device=device)
    assert np.array_equal(np.log2(2**powers), powers)
    assert np.array_equal(np.log10(10**powers), powers)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_erf_is_within_two_roundings(dtype):
    x = numpy.r_[numpy.linspace(-7, 7, 30_001), numpy.logspace(-30, 0, 999), REALS].astype(dtype)
    expected = numpy.array([math.erf(value) for value in x]).astype(dtype)
    assert_same(np.erf(np.asarray(x)), expected, rtol=2 * numpy.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (np.max, [[2.0, 2.0, 1.0]], [[0.5, 0.5, 0]]),
        (np.min, [[1.0, 2.0, 1.0]], [[0.5, 0, 0.5]]),
        (np.maximum, [1.0, 1.0], [0.5, 0.5]),
        (np.abs, [[0.0, -2.0]], [[0, -1]]),
        (np.std, [[3.0, 3.0]], [[0, 0]]),
        (np.hypot, [0.0, 0.0], [0, 0]),
        (np.atan2, [0.0, 0.0], [0, 0]),
        (np.atan2, [0.0, 2.0**-600], [2.0**600, 0]),
        (np.pow, [0.0, 0.0], [0, 0]),
        (np.prod, [[2.0, 0.0, 3.0]], [[0, 6, 0]]),
        (np.prod, [[0.0, 0.0, 3.0]], [[0, 0, 0]]),
        (np.cumprod, [[2.0, 0.0, 3.0]], [[1, 8, 0]]),
        (np.logsumexp, [[0.0, 0.0, -math.inf]], [[0.5, 0.5, 0]]),
        (np.logsumexp, [[1e300, 1e300]], [[0.5, 0.5]]),
        (np.logaddexp, [-math.inf, 1.0], [0, 1]),
        (np.sign, [[0.0, 2.0]], [[0, 0]]),
        (np.round, [[0.5]], [[0]]),
    ],
)
def test_gradients_at_kinks(device, function, inputs, expected):
    found = gradients(function, *inputs, device=device)
    assert [gradient.tolist() for gradient in found] == expected


def test_clip_keeps_the_dtype():
    small = np.asarray([1, 100], "uint8")
    assert_same(np.clip(small, -5, 50), numpy.array([1, 50], "uint8"))
    assert_same(np.clip(small, np.asarray(-300), np.asarray(300)), numpy.array([1, 100], "uint8"))
    assert_same(np.clip(small, 1.5), numpy.array([1.5, 100], "float32"))
    assert np.clip(np.ones(1), np.zeros(1, "float64")).dtype == np.float32


def test_closeness():
    first = np.asarray([1.0, math.inf, math.inf, math.nan, 1.0])
    second = np.asarray([1.000001, math.inf, -math.inf, math.nan, math.inf])
    assert np.isclose(first, second).tolist() == [True, True, False, False, False]
    assert np.allclose(first, first, equal_nan=True)
    assert np.isclose(np.asarray([1], "uint8"), np.asarray([2], "uint8"), atol=1).item()
