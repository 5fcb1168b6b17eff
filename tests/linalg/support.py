"""Seeded inputs, and gradients by autograd and by finite differences."""

import numpy

from opreg import autograd
from opreg.extend import from_host


def normal(rng, shape, dtype="float64"):
    values = rng.normal(size=shape)
    if numpy.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return numpy.asarray(values).astype(dtype)


def positive_definite(x):
    return x @ x.mT.conj() + numpy.eye(x.shape[-1], dtype=x.dtype)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def values_of(function, *inputs):
    return [y.asnumpy() for y in as_tuple(function(*map(from_host, inputs)))]


def attached(inputs):
    arrays = [from_host(x) for x in inputs]
    for x in arrays:
        x.attach_grad()
    return arrays


def pulled_back(function, heads):
    """Return the function that gives the gradients of `function`; a head of None is unused."""

    def gradients(*arrays):
        pairs = zip(as_tuple(function(*arrays)), heads, strict=True)
        used = [(y, from_host(head, y.dtype)) for y, head in pairs if head is not None]
        outputs, seeds = map(list, zip(*used, strict=True))
        return autograd.grad(outputs, list(arrays), seeds, create_graph=True)

    return gradients


def recorded_values_of(function, *inputs):
    arrays = attached(inputs)
    with autograd.record():
        return [y.asnumpy() for y in as_tuple(function(*arrays))]


def gradient_of_sum(function, x):
    heads = [numpy.ones(y.shape) for y in values_of(function, x)]
    return recorded_values_of(pulled_back(function, heads), x)[0]


def _inner(first, second):
    return sum(numpy.vdot(a, b).real for a, b in zip(first, second, strict=True) if a is not None)


def assert_gradients(function, inputs, *, orders=2, used=None, step=1e-6):
    """Compare each order's gradient, in a random direction, with central differences."""
    rng = numpy.random.default_rng(0)
    for order in range(1, orders + 1):
        heads = [normal(rng, y.shape, y.dtype) for y in recorded_values_of(function, *inputs)]
        if used is not None and order == 1:
            heads = [head if i in used else None for i, head in enumerate(heads)]
        direction = [normal(rng, x.shape, x.dtype) for x in inputs]
        ahead, behind = (
            recorded_values_of(
                function, *(x + h * d for x, d in zip(inputs, direction, strict=True))
            )
            for h in (step, -step)
        )
        function = pulled_back(function, heads)
        numpy.testing.assert_allclose(
            _inner(recorded_values_of(function, *inputs), direction),
            (_inner(heads, ahead) - _inner(heads, behind)) / (2 * step),
            rtol=1e-5,
            atol=1e-6,
            equal_nan=False,
            err_msg=f"order {order}",
        )
