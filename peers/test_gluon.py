"""The same Gluon programs give the same names and numbers on MXNet 1.9.1 and on opreg."""

import runpy
from pathlib import Path

import numpy
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import autograd, gluon, nd

SOURCE = Path(__file__).with_name("gluon_programs.py")
PROGRAMS = runpy.run_path(
    SOURCE, {"mx": opreg, "nd": nd, "autograd": autograd, "gluon": gluon, "numpy": numpy}
)
RUN_ALL = """
for run, names in [(run_layer, LAYERS), (run_loss, LOSSES), (run_training, MODELS)]:
    for name in names:
        for key, value in run(name, run is run_training).items():
            results[f"{run.__name__}:{name}:{key}"] = value
"""

pytestmark = pytest.mark.parametrize("hybridize", [False, True], ids=["eager", "hybridized"])


@pytest.fixture(scope="module")
def compare(mxnet):
    results = mxnet(SOURCE.read_text() + RUN_ALL)

    def compare(run, name, hybridize):
        start = f"{run}:{name}:"
        expected = {k.removeprefix(start): v for k, v in results.items() if k.startswith(start)}
        found = {k: numpy.asarray(v) for k, v in PROGRAMS[run](name, hybridize).items()}
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            if value.dtype.kind == "U":
                assert list(found[key]) == list(value)
            else:
                assert_allclose(found[key], value, rtol=1e-4, atol=2e-5, err_msg=key, strict=True)
        return found

    return compare


@pytest.mark.parametrize("name", PROGRAMS["LAYERS"])
def test_layer(compare, name, hybridize):
    compare("run_layer", name, hybridize)


@pytest.mark.parametrize("name", PROGRAMS["LOSSES"])
def test_loss(compare, name, hybridize):
    compare("run_loss", name, hybridize)


@pytest.mark.parametrize("name", PROGRAMS["MODELS"])
def test_training_follows_step_for_step(compare, name, hybridize):
    losses = compare("run_training", name, hybridize)["losses"]
    assert losses[-4:-1].mean() < 0.8 * losses[:3].mean()
