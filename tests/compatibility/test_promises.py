"""What is released stays: public names, the command line, the backend contract, stored data."""

import pickle
from pathlib import Path

import pytest

import opreg
from compatibility.surface import PINNED, surface
from opreg import backend, cli

HERE = Path(__file__).parent


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text("utf-8").splitlines()), set(surface())
    assert not pinned - found, "these changed or went: programs that use them must keep working"
    assert not found - pinned, "these are new: if they are meant to stay for good, run surface.py"


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (
            "conformance",
            "--op --backend --check --case --seed --jobs --shard --timeout --manifest "
            "--host-fallback --json --junit --html",
        ),
        ("ops", "--markdown"),
        ("new", "op backend"),
        ("info", ""),
    ],
)
def test_the_command_line(command, options, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([command, "--help"])
    said = capsys.readouterr().out
    assert stop.value.code == 0
    assert [option for option in options.split() if option not in said] == []


def test_version_1_of_the_backend_contract_asks_for_nothing_new():
    methods = "describe device_count dtypes from_host kernels synchronize to_host"
    primitives = """
        add subtract multiply divide pow floor_divide remainder negative exp expm1 log log1p sin cos
        tanh atan2 sqrt erf floor equal less where astype bitcast complex imag bitwise_and
        bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift reduce_sum reduce_max scan_sum
        argsort_rows batch_matmul reshape strided strided_update gather scatter scatter_add
        flat_nonzero
    """
    assert backend.CONTRACT_VERSION == 1
    assert backend.Backend.__abstractmethods__ == set(methods.split())
    assert set(backend.REQUIRED_PRIMITIVES) == set(primitives.split())


def test_an_array_pickled_in_format_1():
    x = pickle.loads((HERE / "array-1.pickle").read_bytes())
    assert (x.tolist(), x.dtype.name, x.context) == ([[1.5, -2]], "bfloat16", opreg.cpu(1))
    assert x.grad.tolist() == [[3, 3]]
