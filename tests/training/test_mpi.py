"""Real ranks, on loopback only."""

import importlib.util
import shutil
import subprocess
import sys

import numpy
import pytest
from numpy.testing import assert_allclose

from training import mpi_program

LAUNCHER = shutil.which("mpiexec.openmpi")
needs_mpi = pytest.mark.skipif(
    not (LAUNCHER and importlib.util.find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)


def launch(ranks, scenario, folder):
    command = [
        *(LAUNCHER, "--allow-run-as-root", "--oversubscribe", "--host", f"localhost:{ranks}"),
        *("--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
        *("--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1"),
        *("--timeout", "240", "-n", str(ranks)),
        *(sys.executable, mpi_program.__file__, scenario, str(folder)),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@needs_mpi
def test_three_ranks_end_with_the_weights_of_one_process(tmp_path):
    job = launch(3, "train", tmp_path)
    assert job.returncode == 0, job.stderr
    assert "Warning" not in job.stderr
    first, *others = [dict(numpy.load(tmp_path / f"rank{rank}.npz")) for rank in range(3)]
    for name, expected in mpi_program.train(0, 1, "device", tmp_path).items():
        assert_allclose(first[name], expected, rtol=1e-10, err_msg=name)
        assert all(other[name].tobytes() == first[name].tobytes() for other in others), name
    assert first["resumed"].tobytes() == first["plain"].tobytes()


@needs_mpi
def test_a_rank_warns_if_its_first_gradient_came_from_other_weights(tmp_path):
    job = launch(2, "set late", tmp_path)
    assert job.returncode == 0, job.stderr
    assert "rank 1 computed its first gradient of 'dense1_bias' from other values" in job.stderr
    assert "rank 0 computed" not in job.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("raises", "a bad sample"),
        ("raises early", "no such dataset"),
        ("exits", "rank 1 has exited"),
        ("shape", "rank 1 has 'dense0_weight' (float64, shape (4, 2))"),
        ("count", "rank 1 called Trainer() with 3 parameters"),
        ("batch size", "rank 1 called step(5.0)"),
    ],
)
def test_a_failing_rank_ends_the_job_with_a_message(tmp_path, scenario, message):
    job = launch(2, scenario, tmp_path)
    assert job.returncode == 1, job.stderr
    assert message in job.stderr


def test_without_mpi4py_the_error_says_what_to_install():
    script = (
        "import sys; sys.modules['mpi4py'] = None\n"
        "from opreg import gluon; gluon.Trainer([], 'sgd', kvstore='mpi')"
    )
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DistributedError" in job.stderr
    assert "`mpi` extra" in job.stderr
