"""opreg.np against PyTorch: gradients at awkward points, and DLPack."""

import itertools
import math

import numpy
import pytest
import torch

from opreg import autograd, np

POINTS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -3.0, math.inf, -math.inf]
LINES = numpy.array(list(itertools.product([0.0, 2.0, -1.0, -math.inf, math.inf], repeat=3)))
SMOOTH = """abs acos acosh asin asinh atan atanh conj cos cosh exp expm1 log log10 log1p log2
negative positive reciprocal sin sinh sqrt square tan tanh"""
BINARY = """add atan2 copysign divide hypot logaddexp maximum minimum multiply nextafter pow
remainder subtract"""


def assert_gradients_match(ours, theirs, *values):
    """Compare under a head of ones, wherever PyTorch's gradient is finite."""
    arrays = [np.asarray(value) for value in values]
    tensors = [torch.tensor(value, requires_grad=True) for value in values]
    for x in arrays:
        x.attach_grad()
    with autograd.record():
        result = ours(*arrays)
    result.backward()
    reference = theirs(*tensors)
    reference.backward(torch.ones_like(reference))
    for x, tensor in zip(arrays, tensors, strict=True):
        expected = tensor.grad.resolve_conj().numpy()
        finite = numpy.isfinite(expected)
        assert finite.any()
        found = x.grad.asnumpy()
        wrong = finite & ~numpy.isclose(found, expected, rtol=1e-12, atol=1e-14)
        assert not wrong.any(), [array[wrong].tolist() for array in (*values, found, expected)]


@pytest.mark.parametrize("name", f"{SMOOTH} ceil erf floor round sign trunc".split())
def test_unary_gradients(name):
    assert_gradients_match(getattr(np, name), getattr(torch, name), numpy.array(POINTS))


@pytest.mark.parametrize("name", f"{SMOOTH} real imag sign prod mean var std".split())
def test_complex_gradients(name):
    z = numpy.random.default_rng(0).normal(size=(20, 2)) @ [2, 2j]
    theirs = {
        "sign": torch.sgn,
        "var": lambda x: x.var(correction=0),
        "std": lambda x: x.std(correction=0),
    }
    assert_gradients_match(getattr(np, name), theirs.get(name, getattr(torch, name)), z)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_gradients(name):
    pairs = numpy.array(list(itertools.product(POINTS, repeat=2)))
    assert_gradients_match(getattr(np, name), getattr(torch, name), *pairs.T.copy())


def test_clip_gradients():
    triples = numpy.array(list(itertools.product([0.0, 1.0, 2.0, math.inf], repeat=3))).T.copy()
    assert_gradients_match(np.clip, torch.clamp, *triples)
    for bound in ("min", "max"):
        assert_gradients_match(
            lambda x, y, bound=bound: np.clip(x, **{bound: y}),
            lambda x, y, bound=bound: torch.clamp(x, **{bound: y}),
            *triples[:2],
        )
    assert_gradients_match(lambda x: np.clip(x, 0, 1), lambda x: x.clamp(0, 1), triples[0])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.max, torch.amax),
        (np.min, torch.amin),
        (np.prod, torch.prod),
        (np.mean, torch.mean),
        (np.logsumexp, torch.logsumexp),
        (np.cumsum, torch.cumsum),
        (np.cumprod, torch.cumprod),
        (np.var, lambda x, axis: x.var(axis, correction=0)),
        (np.std, lambda x, axis: x.std(axis, correction=0)),
        (lambda x, axis: np.sort(x)[:, 0], lambda x, axis: x.sort(stable=True).values[:, 0]),
    ],
)
def test_gradients_along_an_axis(ours, theirs):
    assert_gradients_match(lambda x: ours(x, 1), lambda x: theirs(x, 1), LINES)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex128"])
def test_dlpack_both_ways(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    x = np.from_dlpack(tensor)
    assert (x.dtype, x.tolist()) == (dtype, tensor.tolist())
    back = torch.from_dlpack(x[::-1])
    assert back.dtype == tensor.dtype
    assert torch.equal(back, tensor.flip(0))


@pytest.mark.parametrize("copy", [None, False])
def test_pytorch_cannot_change_a_recorded_gradient(copy):
    source = torch.tensor([3.0, 4.0])
    factor, x = np.from_dlpack(source), np.ones(2)
    x.attach_grad()
    with autograd.record():
        y = x * factor
    source.zero_()
    torch.from_dlpack(factor, copy=copy).zero_()
    y.backward()
    assert x.grad.tolist() == [3, 4]
