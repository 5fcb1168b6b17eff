import json
import shlex

import pytest

from opreg.cli import main
from opreg.conformance import _runner
from opreg.conformance._model.run import from_file
from opreg.conformance._results import Options
from opreg.core.context import cpu

MODEL = """
import os, numpy, opreg
from opreg import np, rules

def declared(name):
    return opreg.primitive(name, shape=lambda x: x, dtype=rules.floating)(lambda x: x + 1)

crashes, wrong = declared("t.crashes"), declared("t.wrong")
crashes.kernel("cpu_numpy")(lambda x: os._exit(3))
wrong.kernel("cpu_numpy")(lambda x: x + 2)

def make():
    return lambda x: wrong(np.exp(crashes(x))), opreg.random.normal(shape=(3, 4))
"""


def test_a_crash_costs_one_node_and_a_failure_replays(tmp_path, capsys):
    file = tmp_path / "my net.py"
    file.write_bytes(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    files = {kind: tmp_path / f"report.{kind}" for kind in ("json", "junit", "html")}

    def failures(*arguments):
        assert main([*arguments, *(f"--{kind}={path}" for kind, path in files.items())]) == 1
        (result,) = json.loads(files["json"].read_text("utf-8"))["results"]
        assert result["op"] == "(model)"
        return [failure for check in result["checks"] for failure in check["failures"]]

    crash, wrong = failures("conformance", "--backend=cpu_numpy", f"--model={file}:make")
    assert crash["case"] == "node0/t.crashes" and "exited with status 3" in crash["cause"]
    assert wrong["cause"].startswith("node 2 (t.wrong): wrong values")
    for text in (capsys.readouterr().out, *(path.read_text("utf-8") for path in files.values())):
        assert "status 3 (node0/t.crashes)" in text and "node 2 (t.wrong): wrong values" in text
        assert "`plan` is left out" in text
    assert failures(*shlex.split(wrong["replay"])[1:]) == [wrong]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("net.py", "takes FILE.py:FUNCTION"),
        ("net.py:", "takes FILE.py:FUNCTION"),
        ("absent.py:make", "absent.py does not exist"),
        (".:make", "is a folder"),
    ],
)
def test_a_bad_path_is_refused_before_the_run(text, words, capsys):
    assert main(["conformance", "--model", text]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def build(): pass", "no function make; it defines build"),
        ("make = 3", "no function make; it defines none"),
        ("def make(): return abs", "must return (model, *args)"),
        ("def make(): return 1, abs", "not (int, builtin_function_or_method)"),
        ("def make(size): pass", "missing 1 required positional argument"),
        ("def make(:", "SyntaxError"),
        ("import opreg\ndef make(): return float, opreg.np.ones(())", "cannot be traced"),
    ],
)
def test_a_bad_file_fails_whichever_checks_are_selected(source, words, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text(source)
    options = Options(checks=frozenset({"nodes"}))
    (failure,) = from_file(f"{tmp_path}/net.py:make", cpu(), options, lambda *_: None).failures
    assert failure.check == "model" and words in failure.cause


def test_the_default_run_ends_with_the_networks_in_one_shard():
    assert _runner._select_ops(_runner.Selection())[-1] == "(networks)"
    assert _runner._select_ops(_runner.Selection()).count("(networks)") == 1  # Shards divide this.
    assert _runner._select_ops(_runner.Selection(ops=("exp",))) == ["exp"]
