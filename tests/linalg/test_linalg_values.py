"""Values against NumPy and against the identities that define them."""

import math
from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from linalg.support import normal, positive_definite, values_of
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg.extend import from_host
from opreg.np import linalg
from opreg_ops.linalg.solving import solve_triangular
from opreg_ops.linalg.triangular import gelqf

SQUARE = [(1, 1), (4, 4), (2, 1, 3, 3), (0, 0), (0, 3, 3), (2, 0, 0)]
OBLONG = [(5, 2), (2, 5), (2, 4, 3), (2, 1, 3), (3, 0), (0, 3), (0, 2, 3)]
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])


def sample(shape, dtype="float64"):
    return normal(numpy.random.default_rng(len(shape)), shape, dtype)


def assert_close(found, expected):
    expected = numpy.asarray(expected)
    tolerance = 1000 * numpy.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_as_numpy(name, *inputs, **options):
    expected = getattr(numpy.linalg, name)(*inputs, **options)
    found = values_of(partial(getattr(linalg, name), **options), *inputs)
    for pair in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_close(*pair)


def identity(x, size):
    return numpy.broadcast_to(numpy.eye(size, dtype=x.dtype), (*x.shape[:-2], size, size))


@each_dtype
@pytest.mark.parametrize("shape", SQUARE)
def test_functions_of_square_matrices(shape, dtype):
    x = sample(shape, dtype)
    for name in ("det", "slogdet", "inv"):
        assert_as_numpy(name, x)
    for n in (0, 1, 2, 5, -3):
        [found] = values_of(lambda a, n=n: linalg.matrix_power(a, n), x)
        assert_close(found, numpy.linalg.matrix_power(x, n))
    for right in [shape[-1:], (shape[-1], 2), (2, 1, 1, shape[-1], 3), (shape[-1], 0)]:
        assert_as_numpy("solve", x, sample(right, dtype))
    x = positive_definite(x)
    assert_as_numpy("cholesky", x)
    assert_as_numpy("cholesky", x, upper=True)
    assert_as_numpy("eigvalsh", x)
    values, vectors = values_of(linalg.eigh, x)
    assert_close(values, numpy.linalg.eigvalsh(x))
    assert_close((vectors * values[..., None, :]) @ vectors.mT.conj(), x)


@each_dtype
@pytest.mark.parametrize("shape", SQUARE + OBLONG)
def test_functions_of_any_matrix(shape, dtype):
    x = sample(shape, dtype)
    assert_as_numpy("qr", x)
    assert_as_numpy("qr", x, mode="complete")
    assert_as_numpy("svdvals", x)
    assert_as_numpy("pinv", x)
    for offset in (0, 1, -2, 9):
        assert_as_numpy("diagonal", x, offset=offset)
        assert_as_numpy("trace", x, offset=offset)
    q, lower = values_of(gelqf, x)
    assert_close(lower @ q, x)
    assert_array_equal(lower, numpy.tril(lower))
    rank = min(shape[-2:])
    for full in (False, True):
        u, s, vh = values_of(partial(linalg.svd, full_matrices=full), x)
        assert_close((u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :], x)
        assert_close(u.mT.conj() @ u, identity(x, shape[-2] if full else rank))
        assert_close(vh @ vh.mT.conj(), identity(x, shape[-1] if full else rank))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_norms(dtype, keepdims):
    x = sample((2, 3, 4), dtype)
    for order in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        assert_as_numpy("matrix_norm", x, ord=order, keepdims=keepdims)
        assert_as_numpy("norm", x, ord=order, axis=(2, 0), keepdims=keepdims)
    for order in (0, 1, 2, 3, 0.5, -1, -2.5, math.inf, -math.inf):
        assert_as_numpy("norm", x, ord=order, axis=1, keepdims=keepdims)
        for axis in (None, -1, (0, 2)):
            assert_as_numpy("vector_norm", x, ord=order, axis=axis, keepdims=keepdims)
    assert_as_numpy("norm", x, keepdims=keepdims)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_neither_overflow_nor_underflow(scale):
    x = numpy.float32([3, 4]) * numpy.float32(scale)
    assert_allclose(values_of(linalg.norm, x)[0], 5 * scale, rtol=1e-6)
    assert_allclose(values_of(partial(linalg.norm, ord=3), x)[0], 91 ** (1 / 3) * scale, rtol=1e-6)


def test_norms_of_special_values():
    x = numpy.array([[0, 0], [math.inf, 1], [math.nan, 1], [5, 12]])
    assert_array_equal(values_of(partial(linalg.norm, axis=1), x)[0], [0, math.inf, math.nan, 13])
    for order, expected in [(2, 0), (1, 0), (math.inf, 0), (-math.inf, math.inf)]:
        assert values_of(partial(linalg.norm, ord=order), numpy.zeros(0)) == [expected]


def test_products_of_vectors():
    a, b = numpy.arange(6).reshape(2, 3), numpy.array([3, -1, 4])
    assert_as_numpy("cross", a, b)
    assert_as_numpy("cross", a.T, b[:, None], axis=0)
    assert_as_numpy("outer", a[0], b)


def test_rank_and_tolerances():
    x = numpy.stack([numpy.diag([1, 0.1, 0]), numpy.diag([1, 0.1, 0.01]), numpy.zeros((3, 3))])
    assert linalg.matrix_rank(from_host(x)).tolist() == [2, 3, 0]
    assert linalg.matrix_rank(from_host(x), rtol=0.05).tolist() == [2, 2, 0]
    assert linalg.matrix_rank(from_host(x), rtol=from_host([0.5, 0.05, 0])).tolist() == [1, 2, 0]
    assert_as_numpy("pinv", x, rtol=0.05)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_triangular_solve_reads_one_triangle(upper, unit):
    a, b = sample((2, 4, 4)), sample((4, 3))
    read = numpy.triu(a, unit) if upper else numpy.tril(a, -unit)
    solve = partial(solve_triangular, upper=upper, unit_diagonal=unit)
    [x] = values_of(solve, numpy.where(read == 0, math.nan, a), b)
    assert_close(x, numpy.linalg.solve(read + unit * numpy.eye(4), b))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_rounding_does_not_choose_a_vectors_sign(dtype):
    x, half = numpy.array([[2, 1], [1, 2]], dtype), 0.5**0.5
    assert_allclose(values_of(linalg.eigh, x)[1], [[half, half], [-half, half]], rtol=1e-6)
    assert_allclose(values_of(linalg.svd, x)[0], [[half, half], [half, -half]], rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "expected"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("int32", "float32")]
)
def test_other_dtypes_are_computed_in_float32(given, expected):
    x = numpy.array([[4.0, 2.0], [2.0, 3.0]])
    for name in ("cholesky", "det", "eigvalsh", "inv", "norm", "pinv", "svdvals"):
        result = getattr(linalg, name)(from_host(x, given))
        assert result.dtype == expected
        assert_allclose(result.asnumpy().astype(float), getattr(numpy.linalg, name)(x), rtol=2**-8)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "inv: .*singular"),
        (lambda x: linalg.solve(x, x), "solve: .*singular"),
        (lambda x: linalg.matrix_power(x, -1), "matrix_power: .*singular"),
        (lambda x: solve_triangular(x, x), "solve_triangular: .*singular"),
        (linalg.cholesky, "cholesky: .*not positive definite"),
    ],
)
def test_one_bad_matrix_in_a_stack_is_an_error(function, message):
    with pytest.raises(linalg.LinAlgError, match=message) as caught:
        function(from_host([numpy.eye(2), numpy.diag([1.0, 0.0])]))
    assert isinstance(caught.value, numpy.linalg.LinAlgError)
    assert isinstance(caught.value, opreg.errors.OpregError)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["det", "eigh", "eigvalsh", "inv", "pinv", "qr", "svd", "svdvals"])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(name, bad):
    good = positive_definite(sample((3, 3)))
    x = numpy.stack([good, good])
    x[0, 1, 1] = bad
    function = getattr(linalg, name)
    for found, alone in zip(values_of(function, x), values_of(function, good), strict=True):
        assert numpy.isnan(found[0].flat[0])
        assert_close(found[1], alone)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (linalg.inv, ShapeError, r"inv: needs square .*\(2, 3\)"),
        (linalg.eigh, ShapeError, "eigh: needs square"),
        (lambda x: linalg.svd(x[0]), ShapeError, "svd: needs a matrix"),
        (lambda x: linalg.solve(x[:, :2], x[0]), ShapeError, r"right side of shape \(2,\)"),
        (lambda x: linalg.qr(x, mode="raw"), ArgumentError, "qr: mode"),
        (lambda x: linalg.matrix_norm(x, ord=3), ArgumentError, "matrix_norm: ord"),
        (lambda x: linalg.norm(x[0], "fro"), ArgumentError, "vector_norm: ord"),
        (lambda x: linalg.norm(x[None], 2), ShapeError, "one axis or two"),
        (lambda x: linalg.matrix_power(x[:, :2], 0.5), ArgumentError, "n must be an integer"),
        (lambda x: linalg.cross(x, x, axis=0), ShapeError, "size 3"),
        (lambda x: linalg.outer(x, x), ShapeError, "two vectors"),
        (lambda x: linalg.pinv(x, rtol=x), ShapeError, "rtol"),
        (lambda x: linalg.cross(x > 0, x > 0), DTypeError, "bool"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(from_host(numpy.ones((2, 3))))
