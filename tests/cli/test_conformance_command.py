import json
import re
import shlex
import sys
import textwrap
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cli import plugin_sources
from cli.runs import require_junit_10
from opreg import extend, rules
from opreg.backend import Backend
from opreg.cli import main
from opreg.conformance._results import BACKEND_CHECKS, CHECKS

REPORTS = ("--json", "out/r.json", "--junit", "out/r.xml", "--html", "out/r.html")
DOCS = Path(__file__).parents[2] / "docs"
WORKFLOW = (DOCS.parent / "examples/conformance.yml").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def box(shared_sandbox):
    shared_sandbox.add_plugin("faulty_ops", plugin_sources.OPS)
    shared_sandbox.add_plugin("devices", plugin_sources.BACKENDS, plugin_sources.MANIFEST)
    shared_sandbox.add_plugin("broken", plugin_sources.BROKEN)
    return shared_sandbox


class Outcome:
    """A run of the command, with its three reports."""

    def __init__(self, box, *arguments):
        self.process = box.opreg("conformance", *arguments, *REPORTS)
        self.text, self.status = self.process.stdout, self.process.returncode
        assert "Traceback" not in self.process.stderr
        folder = box.folder / "out"
        self.json = json.loads((folder / "r.json").read_text(encoding="utf-8"))
        self.junit = ElementTree.parse(folder / "r.xml").getroot()
        self.html = (folder / "r.html").read_text(encoding="utf-8")
        for report in list(folder.iterdir()):
            report.unlink()
        broken = int(self.junit.get("failures")) + int(self.junit.get("errors"))
        assert (self.status == 0) == self.json["ok"] == (broken == 0)
        require_junit_10(self.junit)

    def result(self, op, backend="cpu_numpy"):
        return next(r for r in self.json["results"] if (r["op"], r["backend"]) == (op, backend))

    def failures(self, op):
        return [failure for check in self.result(op)["checks"] for failure in check["failures"]]


def test_a_sound_op_passes_beside_a_missing_device_and_a_broken_plugin(box):
    outcome = Outcome(box, "--op=t.sound", "--op=t.misnamed", "--check=values", "--seed=7")
    assert outcome.status == 0
    assert "warning: t.misnamed: its kernel for 'cpu_numby' is never run" in outcome.text
    assert (outcome.json["version"], outcome.json["seed"]) == (1, 7)
    assert (outcome.result("t.sound")["how"], outcome.result("t.sound")["status"]) == (
        "native",
        "passed",
    )
    assert outcome.result("t.sound", "unplugged")["how"] == "not run"
    assert "unplugged: not run: the cable is out" in outcome.text
    assert re.search("warning: plugin 'broken'.*libacme.so is missing", outcome.text)
    assert "t.sound on cpu_numpy: passed" in outcome.process.stderr


def test_a_failure_replays_alone(box):
    outcome = Outcome(box, "--op", "t.wrong", "--backend", "cpu_numpy", "--seed", "3")
    assert outcome.status == 1
    failure = outcome.failures("t.wrong")[0]
    assert failure["replay"] in outcome.text
    replay = Outcome(box, *shlex.split(failure["replay"])[2:])
    assert replay.failures("t.wrong") == [failure]


def test_crashes_and_hangs_fail_only_their_own_cases(box):
    ops = [f"--op=t.{name}" for name in ("crashes", "always_crashes", "hangs", "sound")]
    outcome = Outcome(box, *ops, "--backend=cpu_numpy", "--check=values", "--timeout=2", "-j2")
    assert outcome.result("t.sound")["status"] == "passed"
    for op, cause in (("t.crashes", "killed by SIGKILL"), ("t.hangs", "hung")):
        assert outcome.failures(op)
        assert all(cause in f["cause"] and "float16" in f["case"] for f in outcome.failures(op))
    assert "faulty_ops" in outcome.failures("t.hangs")[0]["detail"]
    sound, crashes = (outcome.result(op)["checks"][0] for op in ("t.sound", "t.crashes"))
    assert crashes["cases"] == sound["cases"]
    assert "left out after 6" in outcome.result("t.always_crashes")["reason"]


def test_names_and_messages_stay_text(box):
    name = plugin_sources.AWKWARD_NAME
    outcome = Outcome(box, "--op", name, "--backend", "cpu_numpy", "--check", "values")
    assert name in shlex.split(outcome.failures(name)[0]["replay"])
    test = outcome.junit.find(".//testcase[failure]")
    assert test.get("classname") == f"cpu_numpy.{name}"
    assert r"<b>bold</b> ]]> \x1b[31m \x00 \ud800" in test.find("failure").text
    assert "\x1b" not in outcome.text
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(outcome.html)
    assert not tags & {"script", "link", "img"}
    assert name in texts
    assert any("<b>bold</b>" in text for text in texts)


def test_the_backends_own_manifest_applies_and_shows_in_every_report(box):
    selection = ("--backend=sloppy", "--op=bitwise_xor", "--op=sin", "--check=values")
    outcome = Outcome(box, *selection)
    assert outcome.status == 0, outcome.text
    assert outcome.result("bitwise_xor", "sloppy")["status"] == "expected failure"
    junit = ElementTree.tostring(outcome.junit, "unicode")
    for report in (outcome.text, json.dumps(outcome.json), junit, outcome.html):
        assert "a fast sine" in report
        assert "bytes use" in report

    stale = '[[expected_failure]]\nop = "floor"\ncheck = "values"\nreason = "old"'
    (box.folder / "stale.toml").write_text(stale)
    outcome = Outcome(box, *selection, "--op=floor", "--manifest=stale.toml")
    statuses = {result["op"]: result["status"] for result in outcome.json["results"]}
    assert statuses == {"bitwise_xor": "failed", "sin": "failed", "floor": "unexpected pass"}
    assert "--seed 0 --manifest stale.toml\n" in outcome.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend unplugged --op add", "backend unplugged is unavailable: the cable is out"),
        ("--op add --shard 2/2", "nothing ran: the selection is empty"),
        ("--op t.sound --case nope", "has a case 'nope'"),
        ("--op add --backend sloppy --manifest none.toml", "cannot read the manifest none.toml"),
        ("--check primitives", "libacme.so is missing"),
    ],
)
def test_a_run_that_misses_what_was_asked_for_fails(box, arguments, message):
    outcome = Outcome(box, *arguments.split())
    assert outcome.status == 1
    assert message in outcome.text
    assert message in outcome.junit.find(".//error").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op subtrac", "did you mean 'subtract'"),
        ("--backend cpu_nump", "did you mean 'cpu_numpy'"),
        ("--op (networks)", "give --check training"),
        ("--op (backend)", "give --check primitives --check transfer"),
        ("--op (model)", "give --model FILE.py:FUNCTION"),
        ("--shard 0/2", "I from 1 to N"),
        ("--shard 3/2", "I from 1 to N"),
        ("--jobs 0", "from 1 up"),
        ("--timeout nan", "above 0"),
        ("--json .", "is a folder"),
        ("--json r --html r", "another report"),
        ("--manifest m.toml", "one --backend"),
        ("--baseline none.json", "cannot read the report none.json"),
        ("merge", "required: FILE"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        sys.exit(main(["conformance", *arguments.split()]))
    assert message in capsys.readouterr().err


def test_the_example_workflow_shards_and_gates(box):
    check, gate = (
        textwrap.dedent(text).replace("opreg", f"{shlex.quote(sys.executable)} -m opreg", 1).strip()
        for text in re.findall(r"run: \|\n((?: {10}.*\n|\n)+)", WORKFLOW)
    )

    def shard(number):
        narrowed = f"{check} --check values --op t.sound --op t.wrong"
        return box.run("sh", "-c", narrowed, SHARD=number, BACKEND="cpu_numpy", SHARDS="2")

    assert shard("1").returncode == 0
    assert "no report is given for shard 2/2" in box.run("sh", "-c", gate).stderr
    shard("2")
    merged = box.run("sh", "-c", gate)
    assert merged.returncode == 1
    assert "cpu_numpy: 1 failed, 1 passed" in merged.stdout
    tests = ElementTree.parse(box.folder / "junit.xml").iter("testcase")
    assert {test.get("classname") for test in tests} >= {"cpu_numpy.t.sound", "cpu_numpy.t.wrong"}

    (box.folder / "conformance.json").rename(box.folder / "baseline.json")
    known = box.run("sh", "-c", gate)
    assert known.returncode == 0 and "baseline.json: no change" in known.stdout


@pytest.mark.parametrize("way", ["run", "merge"])
def test_a_new_fault_does_not_hide_behind_many_known_ones(sandbox, way):
    sandbox.add_plugin("own_ops", TWO_FAULTS)
    run = ("-m", "opreg", "conformance", "--op=own.twice", "--backend=cpu_numpy", "--check=values")
    assert sandbox.run(sys.executable, *run, "--json=old.json").returncode == 1

    def gate(**environment):
        if way == "run":
            return sandbox.run(sys.executable, *run, "--baseline=old.json", **environment)
        sandbox.run(sys.executable, *run, "--json=new.json", **environment)
        return sandbox.opreg("conformance", "merge", "new.json", "--baseline=old.json")

    assert "old.json: no change" in gate().stdout
    assert gate(MENDED="1").returncode == 0
    worse = gate(NEW_FAULT="1")
    assert worse.returncode == 1
    assert "worse: own.twice on cpu_numpy: values fails in float32" in worse.stdout


TWO_FAULTS = """
import os
import opreg

@opreg.composite("own.twice", examples=[opreg.example((3, 4))], dtype=opreg.rules.floating)
def twice(x):
    return x + x

@twice.kernel("cpu_numpy", dtypes=["float32"])
def _(x):
    known = x.size <= 5000 and not ("MENDED" in os.environ and x.ndim != 2)
    return x * 3 if known or (x.size > 5000 and "NEW_FAULT" in os.environ) else x * 2

def opreg_operators():
    return [twice]
"""


def test_the_op_guide_covers_every_tool():
    guide = (DOCS / "write-an-op.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", guide, re.MULTILINE))
    assert {*extend.__all__, *rules.__all__} <= set(re.findall(r"`@?(\w+)", first_cells))


def test_the_guide_lists_every_check():
    guide = (DOCS / "checks.md").read_text(encoding="utf-8")
    tables = "".join(re.findall(r"^\| Check \|.*\n((?:\|.*\n)+)", guide, re.MULTILINE))
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE))
    assert re.findall(r"\w+", first_cells) == [*CHECKS, *BACKEND_CHECKS]


def test_the_backend_guide_covers_the_contract():
    guide = (DOCS / "ship-a-backend.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", guide, re.MULTILINE))
    members = {name for name in (*vars(Backend), *Backend.__annotations__) if name[0] != "_"}
    assert members <= set(re.findall(r"`(\w+)", first_cells))


def test_one_line_gives_pytest_a_test_for_each_check(box):
    (box.folder / "test_vendor.py").write_text(
        "from opreg.conformance import suite\n"
        "test_ops = suite(op=['t.sound', 't.wrong'], backend='cpu_numpy')\n"
        "test_known = suite(op='bitwise_xor', backend='sloppy')\n"
        "test_named = suite(backend='unplugged')\n"
        "test_all = suite(op='t.sound')\n"
    )
    box.python("-m", "pytest", "test_vendor.py", "-n2", "--junitxml=pytest.xml")
    tests = ElementTree.parse(box.folder / "pytest.xml").iter("testcase")
    found = {test.get("name"): [item.get("type", item.tag) for item in test] for test in tests}
    tested = {check for check in CHECKS if f"test_ops[t.sound-cpu_numpy-{check}]" in found}
    assert tested >= {"examples", "values", "shape", "dtype", "hybridize", "purity"}
    assert not tested & {"gradient", "multi_output", "decomposition"}
    assert found["test_ops[t.sound-cpu_numpy-values]"] == []
    assert found["test_ops[t.wrong-cpu_numpy-values]"] == ["failure"]
    assert found["test_known[bitwise_xor-sloppy-values]"] == ["pytest.xfail"]
    assert found["test_named[(backend)-unplugged-devices]"] == ["failure"]
    assert found["test_all[(backend)-unplugged-devices]"] == ["pytest.skip"]


OWN_OPS = """
import opreg

@opreg.composite("own.twice", examples=[opreg.example((3, 4))], dtype=opreg.rules.floating)
def twice(x):
    return x + x

twice.kernel("cpu_numpy", dtypes=["float32"])(lambda x: x * 2.00004)

def opreg_operators():
    return [twice]
"""


def test_an_op_package_ships_a_manifest(sandbox):
    sandbox.add_plugin("devices", plugin_sources.BACKENDS, plugin_sources.MANIFEST)
    sandbox.add_plugin("own_ops", OWN_OPS)
    selection = ("--op=own.twice", "--check=values", "--backend=cpu_numpy", "--backend=sloppy")

    def run(entry):
        (sandbox.site / "own_ops/conformance.toml").write_text(f"{entry}\nreason = 'fast'")
        outcome = Outcome(sandbox, *selection, "--jobs=1")
        return outcome, [result["status"] for result in outcome.json["results"]]

    outcome, statuses = run(
        "[[expected_failure]]\nop = 'own.twice'\ncheck = 'values'\nbackend = ['cpu_numpy', 'npu']"
    )
    assert statuses == ["expected failure", "passed"]
    assert "expected failure (own.twice, values, from own_ops): fast" in outcome.text
    cases = outcome.result("own.twice")["checks"][0]["cases"]
    assert 0 < outcome.result("own.twice")["kernels"]["own.twice"] < cases
    assert outcome.result("own.twice", "sloppy")["kernels"] == {}

    assert run("[[tolerance]]\nop = 'own.twice'\nscale = 100")[1] == ["passed", "passed"]
    (sandbox.folder / "test_own.py").write_text(
        "import opreg\ntest = opreg.conformance.suite('own.twice', 'cpu_numpy')"
    )
    assert "1 passed" in sandbox.python("-m", "pytest", "test_own.py", "-k", "values").stdout

    outcome, _ = run("[[expected_failure]]\nop = 'exp'")
    (error,) = outcome.json["errors"]
    assert re.search("own_ops.conformance.toml: exp is not declared in this package", error)
