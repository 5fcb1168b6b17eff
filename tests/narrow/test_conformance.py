"""Conformance runs the ops that take indices and keys on a 32-bit device, and finds its faults."""

import numpy
import pytest

import opreg
from conformance.planted_backends import installed
from narrow.device import Narrow
from opreg.conformance._engine import run_backend, run_op
from opreg.conformance._results import Options

VALUES = Options(checks=frozenset({"values", "dtype"}))


def failures(report):
    return [failure for result in report.results for failure in result.failures]


@pytest.mark.parametrize("name", ["gather", "count_from", "flat_nonzero", "threefry", "randint"])
def test_ops_run_and_pass(device, name):
    report = run_op(opreg.get_op(name), device, VALUES)
    assert not failures(report)
    assert report.how in ("native", "decomposed")
    assert all(result.cases for result in report.results)
    assert report.dtypes and report.dtypes.keys() <= {"bool", "int32", "float32"}


def test_an_op_that_cannot_exist_says_why(device):
    report = run_op(opreg.get_op("complex"), device, VALUES)
    assert (report.how, failures(report)) == ("unsupported", [])
    assert "does not support complex64" in report.reason


class GatherWraps(Narrow):
    def do_gather(self, x, indices):
        return x.take(indices, axis=0, mode="wrap")


class ShiftIsLogical(Narrow):
    def do_bitwise_right_shift(self, x1, x2):
        return (x1.view("uint32") >> x2.view("uint32")).view("int32")


class SumsIntegersAsFloats(Narrow):
    def do_reduce_sum(self, x):
        return x.astype("float32").sum(axis=1).astype(x.dtype)


class AddSaturates(Narrow):
    def do_add(self, x1, x2):
        return numpy.clip(x1.astype("int64") + x2, -(2**31), 2**31 - 1).astype(x1.dtype)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (GatherWraps, "gather"),
        (ShiftIsLogical, "bitwise_right_shift"),
        (SumsIntegersAsFloats, "reduce_sum"),
        (AddSaturates, "threefry"),
    ],
)
def test_a_fault_in_int32_is_found(backend, name):
    with installed(backend) as device:
        found = failures(run_op(opreg.get_op(name), device, VALUES))
    assert any(f.dtype == "int32" for f in found)


def test_a_device_without_int64_must_say_so(device):
    class Silent(Narrow):
        index_dtype = "int64"

    options = Options(checks=frozenset({"primitives"}))
    assert not failures(run_backend(device, options))
    with installed(Silent) as silent:
        (failure,) = failures(run_backend(silent, options))
    assert 'index_dtype = "int32"' in failure.cause
