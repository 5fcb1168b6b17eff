import os

import pytest

import opreg
from opreg.core.registry import find_backend
from opreg.errors import DeviceError

# PoCL reads this once, when the platform loads.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")


@pytest.fixture(autouse=True, scope="session")
def backend():
    try:
        found = find_backend("backend", "opencl")
    except DeviceError:
        pytest.skip("the OpenCL backend is not installed; run `pip install ./backends/opencl`")
    try:
        count = found.device_count()
    except DeviceError as error:
        pytest.skip(str(error))
    if count < 2:
        pytest.skip('needs two OpenCL devices; with PoCL, set POCL_DEVICES="pthread pthread"')
    return found


@pytest.fixture
def first():
    return opreg.Context("opencl", 0)


@pytest.fixture
def second():
    return opreg.Context("opencl", 1)
