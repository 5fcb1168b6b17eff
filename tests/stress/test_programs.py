"""Random programs give the model's values and gradients: eagerly, and with any part as a graph."""

import os
import random

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, np
from stress.programs import loss, modelled, random_program, run

SEEDS = range(int(os.environ.get("OPREG_STRESS_SEEDS", "40")))
LENGTH = 14


def partly_cached(program, seed, compile):
    """Run a stretch of the program as a graph, whose arguments may alias or be views."""
    rng = random.Random(seed)
    start = rng.choice([0, 0, rng.randrange(LENGTH)])
    stop = rng.choice([LENGTH, rng.randrange(start, LENGTH)])
    graph = opreg.CachedOp(lambda xs: run(program[start:stop], xs), {"compile": compile})
    return lambda xs: run(program[stop:], graph(run(program[:start], xs)))


def variants(program, seed):
    yield lambda xs: run(program, xs)
    yield partly_cached(program, seed, "always" if seed % 20 == 0 else "never")


def attached(inputs):
    arrays = [np.asarray(x) for x in inputs]
    for x in arrays:
        x.attach_grad()
    return arrays


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    inputs, program, returned = random_program(seed, LENGTH, stops=True)
    values, grads = modelled(program, inputs, returned)
    for function in variants(program, seed):
        for recording in (False, True):
            arrays = attached(inputs)
            copies = [x.copy() for x in arrays]
            with autograd.record() if recording else autograd.pause():
                results = function(arrays)
                total = loss(np, results, returned)
            for found, expected in zip(results + copies, values + inputs, strict=True):
                assert_allclose(found.asnumpy(), expected, atol=1e-12)
        for x in results:
            x += 100  # What is recorded must not see this.
        for retain_graph in (True, False):
            total.backward(retain_graph=retain_graph)
            for x, expected in zip(arrays, grads, strict=True):
                assert_allclose(x.grad.asnumpy(), expected, atol=1e-10)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_second_derivatives(seed):
    inputs, program, returned = random_program(seed, LENGTH, stops=False)
    rng, step = numpy.random.default_rng(seed), 1e-6
    direction = [rng.normal(size=x.shape) for x in inputs]
    ahead, behind = (
        modelled(program, [x + h * d for x, d in zip(inputs, direction, strict=True)], returned)[1]
        for h in (step, -step)
    )
    for function in variants(program, seed + 1):
        arrays = attached(inputs)
        with autograd.record():
            slopes = autograd.grad(loss(np, function(arrays), returned), arrays, create_graph=True)
        curvatures = autograd.grad(slopes, arrays, [np.asarray(d) for d in direction])
        for found, high, low in zip(curvatures, ahead, behind, strict=True):
            assert_allclose(found.asnumpy(), (high - low) / (2 * step), rtol=1e-5, atol=1e-6)
