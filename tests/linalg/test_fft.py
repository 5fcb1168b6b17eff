"""Fourier transforms against NumPy and finite differences."""

from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from linalg.support import assert_gradients, normal, values_of
from opreg.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from opreg.extend import from_host
from opreg.np import fft

ONE_AXIS = [{}, {"n": 1}, {"n": 4, "axis": 0}, {"n": 7, "axis": -2}, {"n": 12}]
MANY_AXES = [{}, {"axes": (2, 0)}, {"s": (5, 2), "axes": (0, 1)}, {"s": (-1, 7), "axes": (2, 1)}]
CALLS = [
    *((n, o) for n in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for o in ONE_AXIS),
    *((n, o) for n in ("fftn", "ifftn", "rfftn", "irfftn") for o in MANY_AXES),
]


def signal(name, shape=(3, 4, 5), precision="d"):
    takes_real = name in ("rfft", "rfftn", "ihfft")
    return normal(
        numpy.random.default_rng(0), shape, precision if takes_real else precision.upper()
    )


@pytest.mark.parametrize(("name", "options"), CALLS, ids=str)
def test_transforms(name, options):
    for norm in ("backward", "ortho", "forward"):
        function = partial(getattr(fft, name), **options, norm=norm)
        for precision, tolerance in [("f", 1e-5), ("d", 1e-13)]:
            x = signal(name, precision=precision)
            expected = getattr(numpy.fft, name)(x, **options, norm=norm)
            assert_allclose(values_of(function, x)[0], expected, atol=tolerance, strict=True)
    assert_gradients(lambda x: function(x * x), [x])


@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
def test_an_empty_batch(name):
    x = signal(name, (0, 4))
    assert values_of(getattr(fft, name), x)[0].shape == getattr(numpy.fft, name)(x).shape


@pytest.mark.parametrize("dtype", ["int64", "float16", "bfloat16", "float32"])
def test_real_inputs_become_complex(dtype):
    result = fft.fft(from_host([1, 2, 3, 4], dtype))
    assert result.dtype == "complex64"
    assert result.tolist() == [10, -2 + 2j, -2, -2 - 2j]


@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
@pytest.mark.parametrize("axes", [None, 1, (0, -1)])
def test_shifts(name, axes):
    x = numpy.arange(60).reshape(3, 4, 5)
    [found] = values_of(partial(getattr(fft, name), axes=axes), x)
    assert_array_equal(found, getattr(numpy.fft, name)(x, axes), strict=True)


def test_frequencies():
    assert fft.fftfreq(4, d=0.5).tolist() == [0, 0.5, -1, -0.5]
    assert fft.fftfreq(4).dtype == "float32"
    result = fft.rfftfreq(5, dtype="float64", device=opreg.cpu(1))
    assert (result.tolist(), result.context) == ([0, 0.2, 0.4], opreg.cpu(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fft.fft(x, n=0), ShapeError, "fft: .*length of 1 or more"),
        (lambda x: fft.irfft(x[:, :1]), ShapeError, "irfft: .*length of 1 or more"),
        (lambda x: fft.fft(x, axis=2), IndexingError, "axis 2"),
        (lambda x: fft.fft(x, norm="unit"), ArgumentError, "norm must be"),
        (lambda x: fft.fftn(x, s=(2,), axes=(0, 1)), ArgumentError, "same length"),
        (lambda x: fft.fftn(x, s=2), ArgumentError, "sequence"),
        (lambda x: fft.rfftn(x, axes=()), ShapeError, "at least one axis"),
        (lambda x: fft.rfft(x * 1j), DTypeError, "rfft: needs real"),
        (lambda x: fft.fftfreq(0), ArgumentError, "fftfreq: n"),
        (lambda x: fft.rfftfreq(3, d=0), ArgumentError, "rfftfreq: the spacing"),
        (lambda x: fft.fftfreq(3, dtype="int32"), DTypeError, "floating-point"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(from_host(numpy.ones((2, 3))))
