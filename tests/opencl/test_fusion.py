"""Fused graphs give what eager calls give, in fewer launches."""

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, np


def gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def views_and_masks(x, bias):
    y = np.where(x > bias, x, -x).T[::-1]
    return np.maximum(y, 0.25) * y.astype("int32").astype(x.dtype)


def fused(function):
    return opreg.CachedOp(function, flags={"compile": "always"})


def value_and_gradients(function, arrays, dtype, ctx):
    inputs = [np.asarray(array, device=ctx).astype(dtype) for array in arrays]
    for x in inputs:
        x.attach_grad()
    with autograd.record():
        y = function(*inputs)
    y.backward()
    assert all(x.grad.context == ctx and x.grad.dtype == y.dtype == dtype for x in inputs)
    return [x.asnumpy().astype("float64") for x in (y, *(x.grad for x in inputs))]


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (gelu, (5, 7), "float32"),
        (gelu, (300, 301), "float32"),
        (gelu, (5, 7), "float16"),
        (views_and_masks, (5, 7), "float64"),
        (views_and_masks, (300, 301), "bfloat16"),
    ],
)
def test_values_and_gradients(second, function, shape, dtype):
    rng = numpy.random.default_rng(0)
    arrays = [rng.normal(size=size).astype("float32") * 2 for size in (shape, shape[1:])]
    graph = value_and_gradients(fused(function), arrays, dtype, second)
    eager = value_and_gradients(function, arrays, dtype, second)
    exact = value_and_gradients(function, [x.astype(dtype) for x in arrays], "float64", opreg.cpu())
    assert graph[0].tobytes() == eager[0].tobytes()
    tolerance = 8 * np.finfo(dtype).eps
    for found, *others in zip(graph, eager, exact, strict=True):
        for other in others:
            assert_allclose(found, other, rtol=0, atol=tolerance * abs(other).max())


def launches_on(backend, monkeypatch):
    """Return a list that gains the arguments of each launch on the first device."""
    device, launches = backend._devices[0], []
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda *given: launch(*given) or launches.append(given))
    return launches


def test_a_chain_of_ops_is_one_launch(first, backend, monkeypatch):
    x, graph = np.ones((5, 7), device=first), fused(gelu)
    bias = np.ones(7, device=first)
    graph(x, bias)
    launches = launches_on(backend, monkeypatch)
    assert_allclose(graph(x, bias).asnumpy(), 1.9545977, rtol=1e-6)
    assert len(launches) == 1


def test_many_broadcast_inputs_stay_within_128_parameters(first, backend, monkeypatch):
    shapes = [(2, 1, 2, 1), (1, 2, 1, 2)] * 15
    inputs = [np.full(shape, float(n), device=first) for n, shape in enumerate(shapes)]
    launches = launches_on(backend, monkeypatch)
    total = fused(lambda *terms: sum(terms[1:], terms[0]))(*inputs)
    assert_allclose(total.asnumpy(), numpy.full((2, 2, 2, 2), sum(range(30))))
    assert 20 < max(map(len, launches)) <= 128  # All that OpenCL promises.
