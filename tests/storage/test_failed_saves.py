"""A save that fails, is interrupted or is killed leaves the old file whole."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from opreg import _storage as storage
from opreg.extend import from_host

# A limit on the size of files fails a write part-way, as a full disk does. With the signal's
# default action, the process is instead killed at that moment, and no cleanup runs.
SCRIPT = """
import resource, signal, sys
import numpy
from opreg import _storage as storage
from opreg.extend import from_host

data = from_host(numpy.ones(100_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    storage.save(sys.argv[1], data)
except OSError as error:
    print(error.errno, error.filename)
"""


@pytest.fixture
def path(tmp_path):
    storage.save(tmp_path / "model", from_host([1, 2]))
    yield tmp_path / "model"
    assert storage.load(tmp_path / "model")[0].tolist() == [1, 2]


def save_beyond_the_limit(path, action):
    command = [sys.executable, "-B", "-c", SCRIPT, str(path), action]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_running_out_of_room(path):
    assert save_beyond_the_limit(path, "SIG_IGN").stdout == f"{errno.EFBIG} {path}\n"
    assert os.listdir(path.parent) == ["model"]


def test_being_killed_in_the_middle_of_the_write(path):
    assert save_beyond_the_limit(path, "SIG_DFL").returncode == -signal.SIGXFSZ


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_while_flushing(path, monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        storage.save(path, from_host([3]))
    assert os.listdir(path.parent) == ["model"]
