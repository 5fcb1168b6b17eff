"""`check_torch` and `check_jax` as their callers meet them."""

import math

import pytest
import torch
from jax import numpy as jnp

import opreg
from opreg import bridge, errors

EXAMPLES = [opreg.example((3, 4))]


def test_inputs_come_with_the_cases_own_strides():
    seen = set()

    def candidate(x):
        if x.shape == (3, 4) and type(x) is torch.Tensor:
            seen.add((x.stride(), x.storage_offset()))
        return x * 2

    assert bridge.check_torch(candidate, lambda x: x + x, examples=EXAMPLES, dtypes=["float32"])
    assert seen >= {((4, 1), 0), ((1, 3), 0), ((9, 2), 1), ((0, 1), 0), ((4, 1), 4), ((7, 1), 0)}


@pytest.mark.parametrize(("check", "xp"), [(bridge.check_torch, torch), (bridge.check_jax, jnp)])
def test_a_failure_replays_alone(check, xp):
    def candidate(x):
        return xp.sin(x) * (1.01 if x.shape == (1, 1) else 1)

    options = {"examples": EXAMPLES, "dtypes": ["float32"]}
    report = check(candidate, xp.sin, case="0/float32/single", **options)
    assert "case='0/float32/single'" in report.failures[0].replay
    assert check(candidate, xp.sin, case="0/float32/odd", **options).ok
    assert (
        "no case" in check(candidate, xp.sin, case="0/float32/absent", **options).failures[0].cause
    )


@pytest.mark.parametrize("check", [bridge.check_torch, bridge.check_jax])
@pytest.mark.parametrize(
    ("is_wrong", "variant", "words"),
    [
        (lambda shape: shape[-1] > 1024, "long4", "axis 1 of x is 1,025 but not 1,024"),
        (lambda shape: math.prod(shape) > 4096, "long4", "axis 1 of x is 1,366 but not 1,365"),
        (lambda shape: shape[0] > 100, "large", "axis 0 of x is 101 but not 100"),
        (lambda shape: shape[0] > 100, "large-transposed", "axis 0 of x is 101 but not 100"),
    ],
)
def test_a_size_is_bisected(check, is_wrong, variant, words):
    def candidate(x):
        return x * (3 if is_wrong(x.shape) else 2)

    options = {"examples": EXAMPLES, "dtypes": ["float32"], "case": f"0/float32/{variant}"}
    report = check(candidate, lambda x: x + x, **options)
    assert {failure.check for failure in report.failures} >= {"values", "gradient"}
    assert all(f.cause.endswith(f"(when the size of {words})") for f in report.failures), report


def test_a_size_is_not_blamed_if_the_example_fails():
    options = {"examples": EXAMPLES, "dtypes": ["float32"], "case": "0/float32/large"}
    report = bridge.check_torch(lambda x: x * 3, lambda x: x + x, **options)
    assert report.failures[0].cause == "off by a constant factor of 1.5"


def test_a_layout_is_named_beside_the_size_that_it_needs():
    def candidate(x):
        return x * (3 if len(x) > 100 and not x.is_contiguous() else 2)

    options = {"examples": EXAMPLES, "dtypes": ["float32"], "case": "0/float32/large-transposed"}
    report = bridge.check_torch(candidate, lambda x: x + x, **options)
    assert "101 but not 100, with transposed inputs" in report.failures[0].cause


def test_a_domain_keeps_values_inside():
    def root(x):
        return x.abs().sqrt()

    options = {"examples": EXAMPLES, "dtypes": [torch.float64], "case": "0/float64/signed"}
    assert not bridge.check_torch(root, lambda x: x.sqrt(), **options)
    assert bridge.check_torch(root, lambda x: x.sqrt(), domain={"x": (0, None)}, **options)


def test_what_was_not_checked_is_said():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))

    report = bridge.check_torch(Double.apply, lambda x: x + x, examples=EXAMPLES, dtypes="float64")
    assert report.ok and "not checked: second derivatives" in str(report)


def test_the_pytest_form_fails_the_check_at_fault():
    def tests(candidate):
        return bridge.suite_torch(candidate, torch.sin, examples=EXAMPLES, dtypes=["float64"])

    faulty = tests(lambda x: x.sin().detach() - (x.detach() - x))
    faulty("values")
    with pytest.raises(pytest.fail.Exception, match="gradient failed"):
        faulty("gradient")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"candidate": torch.autograd.Function}, "pass Function.apply"),
        ({"examples": [(3, 4)]}, "examples= takes a list"),
        ({"examples": []}, "examples= takes a list"),
        ({"level": "thorough"}, "level"),
        ({"dtypes": []}, "dtypes= is empty"),
        ({"domain": {"y": (0, 1)}}, "'y' is no input"),
        ({"device": "cuda:99"}, "cannot run on"),
    ],
)
def test_bad_arguments_are_refused(changes, words):
    good = {"candidate": torch.sin, "reference": lambda x: x.sin(), "examples": EXAMPLES}
    with pytest.raises(errors.OpregError, match=words):
        bridge.check_torch(**good | changes)
