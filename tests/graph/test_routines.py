"""The C products, convolutions and pools against the NumPy kernels, on random configurations."""

import random
from functools import partial

import numpy
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import autograd, np
from opreg_cpu_numpy import backend


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setattr(backend, "IN_C", {})


def compare(function, arrays, dtype):
    outcomes = []
    for run in (function, opreg.CachedOp(function, {"compile": "always"})):
        inputs = [np.asarray(array.astype(dtype)) for array in arrays]
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            y = run(*inputs)
        y.backward(np.asarray(numpy.random.default_rng(0).normal(size=y.shape).astype(dtype)))
        outcomes.append([y.asnumpy(), *(x.grad.asnumpy() for x in inputs)])
    for want, got in zip(*outcomes, strict=True):
        scale = numpy.abs(want[numpy.isfinite(want)]).max(initial=1)
        assert_allclose(got, want, rtol=0, atol=50 * numpy.finfo(dtype).eps * scale)


def draws(seed):
    return random.Random(seed), numpy.random.default_rng(seed), ["float32", "float64"][seed % 2]


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("seed", range(40))
def test_products(seed):
    choose, rng, dtype = draws(seed)
    m, n, k = (choose.choice([1, 2, 7, 8, 16, 35, 130, 300]) for _ in range(3))
    batch = choose.choice([(), (), (3,), (2, 2)])
    views = [lambda x: x, lambda x: x.mT, lambda x: x[..., 1:]]
    left, right = choose.randrange(3), choose.randrange(3)
    a = rng.normal(size=batch + [(m, k), (k, m), (m, k + 1)][left])
    b = rng.normal(size=batch[choose.randrange(2) :] + [(k, n), (n, k), (k, n + 1)][right])
    compare(lambda a, b: views[left](a) @ views[right](b), [a, b], dtype)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("seed", range(40))
def test_convolutions(seed):
    choose, rng, dtype = draws(seed)
    ndim, groups = choose.choice([1, 2, 2, 3]), choose.choice([1, 1, 3])
    kernel, stride, dilation, padding = (
        tuple(choose.choice(options) for _ in range(ndim))
        for options in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2], [0, 0, 1, 4])
    )
    size = [choose.randint(5, [300, 24, 9][ndim - 1]) for _ in range(ndim)]
    inputs, filters = choose.choice([1, 3, 40]), choose.choice([1, 5, 17, 100])
    shapes = [
        (choose.choice([1, 3, 9]), groups * inputs, *size),
        (groups * filters, inputs, *kernel),
        *[(groups * filters,)] * choose.randrange(2),
    ]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    arrays = [rng.normal(size=shape) for shape in shapes]
    compare(lambda *xs: opreg.get_op("conv")(*xs, **options), arrays, dtype)


def exact_results(run, arrays, dtype):
    inputs = [np.asarray(array.astype(dtype)) for array in arrays]
    for x in inputs:
        x.attach_grad()
    with autograd.record():
        y = run(*inputs)
    y.backward(np.asarray(numpy.random.default_rng(0).integers(-1, 2, y.shape).astype(dtype)))
    return [x.asnumpy() for x in (y, *(x.grad for x in inputs))]


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("seed", range(48))
def test_convolutions_of_many_channels_at_stride_one(seed):
    """Small whole numbers make every sum exact, so that it is rounded once."""
    choose, rng, _ = draws(seed)
    dtype, ndim = ["float32", "float64", "float16", "bfloat16"][seed % 4], choose.choice([1, 2, 2])
    kernel, dilation, padding = (
        tuple(choose.choice(options) for _ in range(ndim))
        for options in ([1, 2, 3, 3], [1, 1, 2], [0, 1, 1, 4])
    )
    size = [choose.randint(5, 40), choose.randint(16, [400, 40][ndim - 1])][-ndim:]
    groups, inputs, filters = choose.choice([1, 1, 2]), *choose.sample([16, 17, 30, 67, 101], 2)
    shapes = [
        (choose.choice([1, 2, 3]), groups * inputs, *size),
        (groups * filters, inputs, *kernel),
        *[(groups * filters,)] * choose.randrange(2),
    ]
    arrays = [rng.integers(-2, 3, shape) for shape in shapes]
    conv = partial(opreg.nd.conv, padding=padding, dilation=dilation, groups=groups)
    wanted = exact_results(conv, arrays, "float64")
    for run in both_ways(conv):
        for got, want in zip(exact_results(run, arrays, dtype), wanted, strict=True):
            assert_array_equal(got, want.astype(dtype), strict=True)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pools(name, seed):
    choose, rng, dtype = draws(seed)
    options, size = {"kernel": 2}, (6, 22)
    if seed > 5:
        size = [choose.randint(4, 11) for _ in range(choose.randint(1, 3))]
        kernel = [choose.randint(1, 4) for _ in size]
        options = {
            "kernel": kernel,
            "stride": [choose.randint(1, 3) for _ in size],
            "padding": [choose.randrange(width) for width in kernel],
            "ceil_mode": choose.random() < 0.5,
        } | ({"count_include_pad": choose.random() < 0.5} if name == "avg_pool" else {})
    ties = [-numpy.inf, numpy.nan, *[-1.0, 0.0, 1.0, 2.0] * 4]
    x = rng.choice(ties, (2, 3, *size))
    compare(lambda x: opreg.get_op(name)(x, **options), [x], dtype)


@pytest.mark.parametrize("order", ["rows", "columns", "strided"])
def test_large_eager_calls(order):
    rng = numpy.random.default_rng(0)

    def both(*shape):
        data = rng.normal(size=shape).astype("float32")
        if order == "columns":
            return data, np.asarray(data.T.copy()).T
        return data, np.asarray(data) if order == "rows" else np.asarray(data[::-1].copy())[::-1]

    (a, x), (b, y), (c, row) = both(1031, 520), both(1031, 520), both(520)
    assert_array_equal((x * y - row / x + 2).asnumpy(), a * b - c / a + 2)
    assert_allclose(np.tanh(np.exp(x)).asnumpy(), numpy.tanh(numpy.exp(a)), rtol=1e-6)
    assert_allclose(np.erf(x).asnumpy(), scipy.special.erf(a), rtol=1e-6)
    (a, x), (w, weight), (b, bias) = both(13, 130), both(300, 130), both(300)
    assert_allclose(opreg.get_op("linear")(x, weight, bias).asnumpy(), a @ w.T + b, atol=1e-4)
    assert_allclose((weight @ x.T).asnumpy(), w @ a.T, atol=1e-4)
    assert_allclose((x[:1] @ weight.T).asnumpy(), a[:1] @ w.T, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_eager_products_of_views_vectors_and_stacks(dtype):
    """Small whole numbers make every product exact."""
    data = numpy.random.default_rng(0).integers(-3, 4, (720, 700)).astype(dtype)
    products = [
        lambda x: x @ x.T,
        lambda x: x[:, 1:] @ x[0, 1:],
        lambda x: x[:, 3] @ x,
        lambda x: x[::-1] @ x[:700, ::2],
        lambda x: x.reshape(8, 90, 700)[:, 1:] @ x[:700],
    ]
    for product in products:
        assert_array_equal(product(np.asarray(data)).asnumpy(), product(data), strict=True)
    for rows in (data[0], data[:6].reshape(2, 3, 700)):
        got = opreg.get_op("linear")(*map(np.asarray, (rows, data, data[:, 0])))
        assert_array_equal(got.asnumpy(), rows @ data.T + data[:, 0], strict=True)


def both_ways(function):
    return function, opreg.CachedOp(function, {"compile": "always"})


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_products_in_blocks_are_exact_sums_rounded_once(dtype, seed):
    choose, rng, _ = draws(seed)
    m, n, k = (choose.choice([25, 97, 264, 277, 531]) for _ in range(3))
    batch, k = choose.choice([(), (), (2, 3)]), k * 3
    views = [lambda x: x, lambda x: x.mT, lambda x: x[..., 1:], lambda x: x[..., ::-1, ::2]]
    left, right = seed % 4, choose.randrange(4)
    a = rng.integers(-3, 4, batch + [(m, k), (k, m), (m, k + 1), (m, 2 * k)][left])
    b = rng.integers(-3, 4, batch[seed % 3 :] + [(k, n), (n, k), (k, n + 1), (k, 2 * n)][right])
    want = (views[left](a * 1.0) @ views[right](b * 1.0)).astype(dtype)
    for run in both_ways(lambda a, b: views[left](a) @ views[right](b)):
        got = run(np.asarray(a.astype(dtype)), np.asarray(b.astype(dtype)))
        assert_array_equal(got.asnumpy(), want, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_thin_products_in_half_precision(dtype):
    data = numpy.random.default_rng(0).integers(-3, 4, (300, 301)) * 1.0
    products = [
        lambda x: x @ x.T,
        lambda x: x[:, 1:] @ x[0, 1:],
        lambda x: x[:, 3] @ x,
        lambda x: x[:, :1] @ x[:1],
        lambda x: x.reshape(-1)[:32768] @ x.reshape(-1)[-32768:],
        lambda x: x.reshape(100, 3, 301) @ x.reshape(100, 301, 3),
    ]
    for product in products:
        for run in both_ways(product):
            got = run(np.asarray(data.astype(dtype))).asnumpy()
            assert_array_equal(got, numpy.asarray(product(data)).astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_number_converts_and_rounds_as_in_numpy(dtype):
    a = numpy.arange(1 << 16, dtype="uint16").view(dtype)
    b = numpy.random.default_rng(0).permutation(a)
    wide = numpy.random.default_rng(1).integers(1 << 32, size=1 << 16, dtype="uint32").view("f")
    for function, arrays in [
        (lambda x, y: x + y, (a, b)),
        (lambda x, y: x - y[::-1], (a, b)),
        (lambda x, y: x * y, (a, b)),
        (lambda x, y: x / y, (a, b)),
        (lambda x, y: (x <= y) ^ (x == y[::-1]) ^ (x > 0), (a, b)),
        (lambda x, y: x.__array_namespace__().where(x != y, x, y), (a, b)),
        (lambda x: x.astype("float32"), (a,)),
        (lambda x: x.astype(dtype), (wide,)),
    ]:
        with numpy.errstate(all="ignore"):
            want = function(*arrays)
            for run in both_ways(function):
                got = run(*map(np.asarray, arrays)).asnumpy()
                assert got.dtype == want.dtype
                assert_array_equal(got.astype("f"), want.astype("f"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_large_convolutions_and_pools_in_half_precision(dtype):
    rng = numpy.random.default_rng(0)
    arrays = [rng.integers(-1, 2, shape) for shape in [(4, 8, 34, 34), (8, 8, 3, 3), (8,)]]

    def layer(*inputs):
        return opreg.nd.max_pool(opreg.nd.conv(*inputs), kernel=2)

    for run in both_ways(layer):
        wanted = exact_results(layer, arrays, "float64")
        for got, want in zip(exact_results(run, arrays, dtype), wanted, strict=True):
            assert_array_equal(got, want.astype(dtype), strict=True)
