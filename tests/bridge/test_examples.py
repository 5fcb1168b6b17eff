"""The libraries' own arrays as the inputs of an example."""

import jax
import pytest
import torch
from jax import numpy as jnp

import opreg
from opreg import bridge, errors

VALUES = [[1.5, -2.0], [3.0, 2.0**100]]


@pytest.mark.parametrize(
    ("array", "dtype", "values"),
    [
        (torch.tensor([2, 0]), "int64", [2, 0]),
        (torch.tensor(True), "bool", True),
        (torch.nn.Parameter(torch.tensor(VALUES)), "float32", VALUES),
        (torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True), "bfloat16", VALUES),
        (torch.tensor([1 + 2j]).conj(), "complex64", [1 - 2j]),
        (torch.arange(4).reshape(2, 2).T, "int64", [[0, 2], [1, 3]]),
        (jnp.asarray([2, 0]), "int32", [2, 0]),
        (jnp.asarray([True, False]), "bool", [True, False]),
        (jnp.asarray(VALUES, "bfloat16"), "bfloat16", VALUES),
    ],
)
def test_values_and_dtype_are_kept(array, dtype, values):
    (found,) = opreg.example(array).inputs
    assert (found.dtype.name, found.tolist()) == (dtype, values)


def test_a_later_write_does_not_reach_the_example():
    tensor = torch.ones(2)
    example = opreg.example(tensor)
    tensor.zero_()
    assert example.inputs[0].tolist() == [1, 1]


@pytest.mark.parametrize(("check", "xp"), [(bridge.check_torch, torch), (bridge.check_jax, jnp)])
def test_a_check_runs_on_them(check, xp):
    def reference(table, rows, mask):
        return xp.where(mask, table[rows], 0)

    table = xp.asarray([[1.5, -2.0], [3.0, 0.5], [1.0, 4.0]], dtype=xp.bfloat16)
    examples = [opreg.example(table, xp.asarray([2, 0]), xp.asarray([True, False]))]
    options = {"examples": examples, "case": "0/bfloat16/example"}
    assert check(reference, reference, **options).ok
    assert not check(lambda table, rows, mask: table[rows], reference, **options).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda: opreg.example(torch.ones(2, device="meta")),
        lambda: opreg.example(torch.ones(2).to_sparse()),
        lambda: opreg.example(torch.ones(2).to(torch.float8_e5m2)),
        lambda: opreg.example(jax.random.split(jax.random.key(0))),
        lambda: jax.jit(opreg.example)(jnp.ones(2)),
    ],
)
def test_one_that_cannot_be_read_is_refused(make):
    with pytest.raises(errors.DeclarationError, match=r"pass its shape, \(2,\), or a NumPy array"):
        make()
