"""Running MXNet, which needs an older Python and NumPy and so an interpreter of its own."""

import os
import subprocess

import numpy
import pytest

_PROLOGUE = """\
import numpy
import mxnet as mx
from mxnet import autograd, gluon, nd
inputs = dict(numpy.load("inputs.npz"))
results = {}
"""
_EPILOGUE = """
numpy.savez(
    "results.npz",
    **{k: v.asnumpy() if isinstance(v, nd.NDArray) else v for k, v in results.items()}
)
"""


@pytest.fixture(scope="session")
def mxnet(tmp_path_factory):
    """Return `run(script, **inputs)`, which runs a script under MXNet and returns its arrays.

    The script sees `mx`, `nd`, `autograd`, `gluon`, `numpy` and the dict `inputs` of NumPy
    arrays, and fills the dict `results`. Starting MXNet takes seconds, so batch the work.
    """
    python = os.environ.get("OPREG_MXNET_PYTHON")
    if not python:
        pytest.skip("set OPREG_MXNET_PYTHON to a Python that has MXNet 1.9.1")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(script, /, **inputs):
        folder = tmp_path_factory.mktemp("mxnet")
        numpy.savez(folder / "inputs.npz", **inputs)
        (folder / "script.py").write_text(_PROLOGUE + script + _EPILOGUE)
        done = subprocess.run(
            [os.path.abspath(python), "script.py"],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            pytest.fail(f"the MXNet script failed:\n{done.stderr[-4000:]}", pytrace=False)
        with numpy.load(folder / "results.npz") as results:
            return dict(results)

    return run
