import numpy

from opreg import autograd, np


def assert_same(found, expected, **tolerances):
    expected = numpy.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if tolerances:
        numpy.testing.assert_allclose(found.asnumpy(), expected, **tolerances)
    else:
        numpy.testing.assert_array_equal(found.asnumpy(), expected)


def gradients(function, *values, device=None):
    """Return the gradients of `function` under a head of ones, as NumPy arrays."""
    inputs = [np.asarray(numpy.asarray(value), device=device) for value in values]
    for x in inputs:
        x.attach_grad()
    with autograd.record():
        result = function(*inputs)
    result.backward()
    return [x.grad.asnumpy() for x in inputs]
