"""Cached graphs give what eager code gives, errors included."""

from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from linalg.support import assert_gradients, normal, positive_definite, values_of
from opreg import np

FUNCTIONS = {
    **{
        name: getattr(np.linalg, name)
        for name in ("cholesky", "det", "eigh", "eigvalsh", "inv", "norm", "pinv", "slogdet")
    },
    "complete qr": lambda x: np.linalg.qr(x[:, :2], mode="complete"),
    "wide svd": lambda x: np.linalg.svd(x[:2]),
    "irfft": np.fft.irfft,
    "einsum": lambda x: np.einsum("ii,ij,jk->k", x, x, x),
}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, dtype):
    x = positive_definite(normal(numpy.random.default_rng(0), (3, 3), dtype))
    cached = opreg.CachedOp(FUNCTIONS[name])
    for found, expected in zip(values_of(cached, x), values_of(FUNCTIONS[name], x), strict=True):
        assert_allclose(found, expected, atol=1e-12, strict=True)
    assert_gradients(cached, [x], orders=1)


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky])
def test_a_bad_matrix_is_refused_on_a_later_call(function):
    run = partial(values_of, opreg.CachedOp(function))
    assert_allclose(run(numpy.eye(2))[0], numpy.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        run(numpy.zeros((2, 2)))
