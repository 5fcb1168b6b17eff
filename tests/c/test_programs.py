"""C and C++ programs, built with the flags of the `opreg` that OPREG_COMMAND names."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from opreg import gluon, np

HERE = Path(__file__).parent
OPREG = os.environ.get("OPREG_COMMAND") or str(Path(sys.executable).with_name("opreg"))
MODEL = ("module-symbol.json", "module-0000.params", "results.params")


@pytest.fixture
def run(tmp_path):
    variables = {k: x for k, x in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    variables |= {"OPREG_CACHE_DIR": str(tmp_path / "the cache"), "PATH": os.defpath}

    def run(*command, **more):
        done = subprocess.run(
            command, cwd=tmp_path, env=variables | more, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout + done.stderr

    return run


def build(run, source):
    flags = []
    for option in ("--cflags", "--libs"):
        status, printed = run(OPREG, "c-api", option)
        assert status == 0, printed
        flags += shlex.split(printed)
    compiler = ("c++", "-std=c++11") if source.suffix == ".cc" else ("cc", "-std=c11")
    strict = ("-Wall", "-Wextra", "-Werror", "-pedantic", "-pthread")
    assert run(*compiler, *strict, source, *flags, "-lm", "-o", "program") == (0, "")


@pytest.mark.parametrize("name", ["founding.cc", "threads.c", "memory.c", "tour.c"])
def test_a_program_runs(name, run):
    build(run, HERE / name)
    files = [HERE.parent / "export" / "stored" / f"mxnet-{x}" for x in MODEL]
    assert run("./program", *files) == (0, "done\n")


def test_the_manuals_program_runs(run, tmp_path):
    manual = (HERE.parents[1] / "docs" / "c.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    build(run, tmp_path / "main.c")
    assert run("./program") == (0, "2 4 6\n")


def test_the_example_serves_a_model(run, tmp_path):
    net = gluon.nn.Dense(2)
    net.initialize("ones")
    net.hybridize()
    net(np.ones((1, 4)))
    net.export(tmp_path / "m")
    build(run, HERE.parents[1] / "examples" / "serve.c")
    assert run("./program") == (0, "10 10\n")


def test_a_python_that_cannot_load_opreg_is_an_error(run, tmp_path):
    build(run, HERE / "founding.cc")
    (tmp_path / "numpy.py").write_text("raise ImportError('broken on purpose')")
    status, printed = run("./program", PYTHONPATH=str(tmp_path))
    assert status == 1 and "opreg did not load" in printed and "broken on purpose" in printed


def test_a_compiler_that_fails_leaves_no_library(run, tmp_path):
    status, printed = run(OPREG, "c-api", "--libs", OPREG_CC="false")
    assert status == 1 and "python3-dev" in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
