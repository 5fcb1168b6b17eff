"""What is said when one library's arrays reach a function that is not for them."""

import jax
import pytest
import torch
from jax import numpy as jnp

import opreg
from opreg import bridge, errors, nd, np


@opreg.composite("acme.scaled")
def scaled(x, *, factor=1.0):
    return x * factor


CALLS = [scaled, np.sum, nd.relu, lambda x: np.reshape(x, (1,)), lambda x: np.ones(1) + x]


@pytest.mark.parametrize("call", [*CALLS, bridge.to_jax(scaled)])
def test_a_tensor_is_pointed_to_to_torch(call):
    with pytest.raises(errors.ArgumentError, match=r"PyTorch tensor.*bridge\.to_torch"):
        call(torch.nn.Parameter(torch.ones(1)))


@pytest.mark.parametrize("call", CALLS)
def test_a_jax_array_is_pointed_to_to_jax(call):
    with pytest.raises(errors.ArgumentError, match=r"JAX array.*bridge\.to_jax.*convert it"):
        call(jnp.ones(1))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
@pytest.mark.parametrize("call", [*CALLS, np.asarray, nd.array, np.from_dlpack])
def test_a_tracer_is_pointed_to_to_jax(call, transform):
    with pytest.raises(errors.ArgumentError, match=r"JAX is tracing it.*bridge\.to_jax"):
        transform(call)(jnp.ones(1))


@pytest.mark.parametrize(
    ("op", "name", "value", "expected"),
    [(scaled, "factor", 2.0, [2, 2]), ("sum", "axis", (0,), 2)],
)
def test_a_traced_attribute_is_pointed_to_static_argnames(op, name, value, expected):
    function, x = bridge.to_jax(op), jnp.ones(2)
    with pytest.raises(errors.ArgumentError, match=f"attribute {name} .*static_argnames"):
        jax.jit(function)(x, **{name: value})
    assert jax.jit(function, static_argnames=name)(x, **{name: value}).tolist() == expected


def test_a_tensor_is_no_attribute():
    with pytest.raises(errors.ArgumentError, match=r"attribute factor .* positional inputs"):
        bridge.to_torch(scaled)(torch.ones(2), factor=torch.tensor(2.0))
