"""Linear algebra, Fourier transforms and einsum against PyTorch, on seeded random inputs."""

import math
from functools import partial

import numpy
import pytest
import torch
from numpy.testing import assert_allclose

from linalg.support import (
    as_tuple,
    normal,
    positive_definite,
    pulled_back,
    recorded_values_of,
    values_of,
)
from opreg import np
from opreg_ops.linalg.solving import solve_triangular
from opreg_ops.linalg.triangular import gelqf

each_configuration = pytest.mark.parametrize("seed", range(12))


def assert_same(ours, theirs, inputs, rng):
    """Compare values, and the gradients of a random subset of the outputs."""
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    outputs = as_tuple(theirs(*tensors))
    single = inputs[0].dtype.char in "fF"
    tolerance = 2e-4 if single else 1e-10

    def assert_close(found, expected):
        for x, tensor in zip(found, expected, strict=True):
            y = tensor.numpy(force=True)
            scale = numpy.abs(y).max(initial=1)
            assert_allclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=False, strict=True)

    found = values_of(ours, *inputs)
    assert_close(found, outputs)
    candidates = [i for i, y in enumerate(outputs) if y.requires_grad]
    used = rng.choice(candidates, rng.integers(len(candidates)) + 1, replace=False)
    heads = [normal(rng, y.shape, y.dtype) if i in used else None for i, y in enumerate(found)]
    expected = torch.autograd.grad(
        [outputs[i] for i in used],
        tensors,
        [torch.tensor(heads[i]) for i in used],
        materialize_grads=True,
    )
    assert_close(recorded_values_of(pulled_back(ours, heads), *inputs), expected)


def configuration(seed):
    rng = numpy.random.default_rng(seed)
    dtype = ["float64", "complex128", "float32", "complex64"][seed % 4]
    batch = tuple(rng.integers(1, 4, rng.integers(3)))
    rows, columns = rng.integers(1, 7, 2)
    return rng, partial(normal, rng, dtype=dtype), batch, rows, columns


def both(name, *arguments, **options):
    functions = (getattr(module.linalg, name) for module in (np, torch))
    return [lambda *x, f=f: f(*x, *arguments, **options) for f in functions]


@each_configuration
def test_square_matrices(seed):
    rng, draw, batch, size, columns = configuration(seed)
    x = draw((*batch, size, size))
    for pair in [*map(both, ("det", "slogdet", "inv")), both("matrix_power", seed - 3 or 1)]:
        assert_same(*pair, [x], rng)
    assert_same(*both("solve"), [x, draw((*batch, size, columns))], rng)
    x, upper = positive_definite(x), bool(rng.integers(2))
    ours, theirs = both("cholesky", upper=upper)
    # PyTorch lets a head's imaginary diagonal into the gradient, though the factor's is always 0.
    assert_same(ours, lambda a: theirs((a + a.mH) / 2 if a.is_complex() else a), [x], rng)
    assert_same(*both("eigvalsh"), [x], rng)
    assert_same(
        partial(solve_triangular, upper=upper),
        partial(torch.linalg.solve_triangular, upper=upper),
        [x, draw((*batch, size, columns))],
        rng,
    )


@each_configuration
def test_any_matrices(seed):
    rng, draw, batch, rows, columns = configuration(seed)
    x = draw((*batch, rows, columns))
    pairs = [
        *map(both, ("qr", "svdvals", "pinv", "norm")),
        both("diagonal", offset=int(rng.integers(-2, 3))),
        *(both("matrix_norm", ord=p) for p in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)),
        *(both("vector_norm", ord=p, axis=-1) for p in (1, 2, 3, 0.5, -1, math.inf, -math.inf)),
        (gelqf, lambda a: [factor.mH for factor in torch.linalg.qr(a.mH)]),
    ]
    for pair in pairs:
        assert_same(*pair, [x], rng)
    assert_same(*both("cross"), [draw((*batch, 3)), draw((*batch, 3))], rng)


@each_configuration
def test_vectors_up_to_their_phase(seed):
    rng, draw, batch, rows, columns = configuration(seed)

    def eigh(module, x):
        values, vectors = module.linalg.eigh(x)
        return values, vectors[..., :, None, :] * module.conj(vectors)[..., None, :, :]

    def svd(module, x):
        u, s, vh = module.linalg.svd(x, full_matrices=False)
        return s, abs(u), abs(vh), u[..., None] * vh[..., None, :, :]

    x = draw((*batch, rows, columns))
    assert_same(partial(svd, np), partial(svd, torch), [x], rng)
    x = draw((*batch, rows, rows))
    assert_same(partial(eigh, np), partial(eigh, torch), [x + x.mT.conj()], rng)


@pytest.mark.parametrize("order", [0.5, 1, 1.5, 2, 3, -1, math.inf, -math.inf])
def test_norms_at_zeros_and_ties(order):
    x = numpy.array([[0.0, 0, 0], [0, 2, -1], [2, -2, 1], [1, 1, 1]])
    assert_same(*both("vector_norm", ord=order, axis=-1), [x], numpy.random.default_rng(0))


@each_configuration
def test_fourier_transforms(seed):
    rng, draw, batch, rows, columns = configuration(seed)
    x = draw((*batch, rows + 1, columns + 1))
    norm = str(rng.choice(["backward", "ortho", "forward"]))
    sizes, axes = rng.integers(1, 9, 2).tolist(), rng.permutation([-1, -2]).tolist()
    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "rfftn", "irfftn"):
        if name.endswith("n"):
            ours, theirs = {"s": sizes, "axes": axes}, {"s": sizes, "dim": axes}
        else:
            ours, theirs = {"n": sizes[0], "axis": axes[0]}, {"n": sizes[0], "dim": axes[0]}
        assert_same(
            partial(getattr(np.fft, name), norm=norm, **ours),
            partial(getattr(torch.fft, name), norm=norm, **theirs),
            [x.real.copy() if name in ("rfft", "rfftn", "ihfft") else x],
            rng,
        )


@each_configuration
def test_einsum(seed):
    rng, draw, batch, _, _ = configuration(seed)
    sizes = dict(zip("abcd", rng.integers(1, 5, 4), strict=True))
    terms = ["".join(rng.choice(list(sizes), rng.integers(1, 4))) for _ in range(seed % 3 + 1)]
    inputs = [draw((*batch, *map(sizes.get, term))) for term in terms]
    subscripts = ",".join(f"...{term}" for term in terms)
    assert_same(partial(np.einsum, subscripts), partial(torch.einsum, subscripts), inputs, rng)
