"""Gradients against finite differences and formulas."""

import itertools
import math
from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from linalg.support import assert_gradients, gradient_of_sum, normal, positive_definite, values_of
from opreg.np import linalg
from opreg_ops.linalg.solving import solve_triangular
from opreg_ops.linalg.triangular import gelqf

each_dtype = pytest.mark.parametrize("dtype", ["float64", "complex128"])

OF_SQUARE = {
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "inv": linalg.inv,
    "cube": lambda x: linalg.matrix_power(x, 3),
    "inverse square": lambda x: linalg.matrix_power(x, -2),
    "zeroth power": lambda x: linalg.matrix_power(x, 0),
    "cholesky": linalg.cholesky,
    "upper cholesky": partial(linalg.cholesky, upper=True),
    "eigh": linalg.eigh,
    "eigvalsh": linalg.eigvalsh,
}
OF_ANY = {
    "qr": linalg.qr,
    "complete qr": partial(linalg.qr, mode="complete"),
    "gelqf": gelqf,
    "svd": linalg.svd,
    "thin svd": partial(linalg.svd, full_matrices=False),
    "svdvals": linalg.svdvals,
    "pinv": linalg.pinv,
    "trace": partial(linalg.trace, offset=1),
    **{f"norm {p}": partial(linalg.matrix_norm, ord=p) for p in ("fro", "nuc", 1, -2, math.inf)},
    **{f"{p}-norm": partial(linalg.vector_norm, ord=p, axis=-1) for p in (0, 1, 3, 0.5, -2)},
}


def sample(shape, dtype="float64"):
    return normal(numpy.random.default_rng(sum(shape)), shape, dtype)


def assert_for_every_subset(function, x):
    count = len(values_of(function, x))
    assert_gradients(function, [x], orders=3)
    for size in range(1, count):
        for used in itertools.combinations(range(count), size):
            assert_gradients(function, [x], orders=1, used=used)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 3), (0, 0), (0, 2, 2)], ids=str)
@pytest.mark.parametrize("name", OF_SQUARE)
def test_functions_of_square_matrices(name, shape, dtype):
    x = sample(shape, dtype)
    hermitian = "cholesky" in name or "eig" in name
    assert_for_every_subset(OF_SQUARE[name], positive_definite(x) if hermitian else x)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 2), (2, 4), (0, 3, 2), (2, 0)], ids=str)
@pytest.mark.parametrize("name", OF_ANY)
def test_functions_of_any_matrix(name, shape, dtype):
    if shape == (2, 0) and name in ("norm -2", "-2-norm"):
        # The norm is infinite, which finite differences cannot take.
        assert gradient_of_sum(OF_ANY[name], sample(shape, dtype)).shape == shape
    else:
        assert_for_every_subset(OF_ANY[name], sample(shape, dtype))


@each_dtype
@pytest.mark.parametrize(
    "shapes", [[(3, 3), (3,)], [(3, 3), (2, 3, 2)], [(2, 1, 3, 3), (2, 3, 1)]], ids=str
)
@pytest.mark.parametrize(
    "solve",
    [linalg.solve, solve_triangular, partial(solve_triangular, upper=True, unit_diagonal=True)],
)
def test_solving(solve, shapes, dtype):
    assert_gradients(solve, [sample(shape, dtype) for shape in shapes])


@each_dtype
def test_products_of_vectors(dtype):
    assert_gradients(linalg.cross, [sample((2, 3), dtype), sample((3,), dtype)])
    assert_gradients(linalg.outer, [sample((2,), dtype), sample((3,), dtype)])


@each_dtype
@pytest.mark.parametrize("rank", range(5))
def test_det_has_every_order_at_every_rank(rank, dtype):
    x = sample((4, rank), dtype) @ sample((rank, 4), dtype)
    assert_gradients(linalg.det, [x], orders=4, step=1e-5)
    assert_gradients(linalg.det, [numpy.diag(numpy.arange(4) < rank).astype(dtype)], orders=3)


def test_det_of_a_singular_matrix_gives_its_cofactors():
    assert_allclose(
        gradient_of_sum(linalg.det, numpy.array([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]]
    )


def test_det_with_columns_of_very_different_sizes():
    x = numpy.float32([[1e-12, 2e12], [3e-12, 4e12]])
    assert_allclose(gradient_of_sum(linalg.det, x), [[4e12, -3e-12], [-2e12, 1e-12]], rtol=1e-5)


@each_dtype
def test_unused_vectors_bring_no_nan_where_values_repeat(dtype):
    x = numpy.eye(3, dtype=dtype)
    for values in (linalg.eigvalsh, linalg.svdvals, lambda x: linalg.eigh(x).eigenvalues):
        assert_allclose(gradient_of_sum(values, x), x, atol=1e-15)
    for shape in [(4, 2), (2, 4)]:
        x = numpy.eye(*shape, dtype=dtype)
        assert_allclose(gradient_of_sum(lambda x: linalg.svd(x).S, x), x, atol=1e-15)
        assert_array_equal(gradient_of_sum(lambda x: linalg.svd(x).S ** 2, 0 * x), 0 * x)


def test_a_vector_has_a_gradient_although_other_values_tie():
    x = numpy.diag([1.0, 1.0, 3.0])
    assert_gradients(lambda x: linalg.eigh(x).eigenvectors[:, 2], [x], orders=1)
    assert_gradients(lambda x: linalg.svd(x).U[:, 0], [x], orders=1)


def test_an_unused_logarithm_brings_no_nan():
    x = numpy.ones((2, 2))
    assert_array_equal(gradient_of_sum(lambda x: linalg.slogdet(x).sign, x), 0 * x)


def test_complete_qr_of_a_triangular_matrix():
    x = numpy.eye(3, 2)

    def projector(x):
        extra = linalg.qr(x, mode="complete").Q[:, 2:]
        return extra @ extra.mT

    assert_gradients(projector, [x], orders=1)
    assert_gradients(lambda x: linalg.qr(x, mode="complete").R ** 2, [x], orders=1)


def test_pinv_where_singular_values_repeat_or_vanish():
    assert_gradients(linalg.pinv, [numpy.eye(3, 2)])
    factors = [sample((4, 2)), sample((2, 3))]
    assert_gradients(lambda a, b: linalg.pinv(a @ b, rtol=1e-9), factors)


@each_dtype
@pytest.mark.parametrize("order", [None, 0, 0.5, 1, 2, 3, -1, math.inf])
def test_norm_has_a_zero_gradient_at_zero(order, dtype):
    x = numpy.zeros(2, dtype)
    assert_array_equal(gradient_of_sum(partial(linalg.norm, ord=order), x), x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_gelqf_with_q_unused(dtype):
    a = sample((2, 3), dtype)
    found = gradient_of_sum(lambda a: gelqf(a)[1], a)
    # l is the Cholesky factor of a @ a.T, up to the signs of its columns.
    signs = numpy.sign(numpy.diag(numpy.linalg.qr(a.T.astype(float)).R))

    def total(a):
        return (numpy.linalg.cholesky(a @ a.T) * signs).sum()

    steps = 1e-6 * numpy.eye(6).reshape(2, 3, 2, 3)
    expected = [[(total(a + h) - total(a - h)) / 2e-6 for h in row] for row in steps]
    assert found.dtype == dtype
    assert_allclose(found, expected, atol=max(1e-8, 8 * numpy.finfo(dtype).eps))
