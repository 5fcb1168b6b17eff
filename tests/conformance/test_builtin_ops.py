"""The shipped suite, on every registered op and on the CPU backend itself."""

import pytest

import opreg
from opreg import conformance


@pytest.mark.parametrize("name", opreg.list_ops())
def test_op_conforms(name):
    report = conformance.check(name)
    assert report.ok, report


def test_backend_conforms():
    report = conformance.check_backend()
    assert report.ok, report
