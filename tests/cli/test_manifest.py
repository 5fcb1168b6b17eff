import random
import re
from functools import partial
from pathlib import Path

import pytest

import opreg
from cli.runs import report, run_of
from opreg.conformance import _engine, _manifest, _scale, suite
from opreg.conformance._engine import run_op
from opreg.conformance._manifest import Entry, Manifest, ManifestError
from opreg.conformance._results import CheckResult, Failure, Options, Report, Skip, Tolerance
from opreg.conformance._verdicts import judge
from opreg.conformance._workers import noting_cases

TEXT = """\
version = 1

[[expected_failure]]
op = "erf"
check = "values"
dtype = "float16"
reason = "Naïve"

[[tolerance]]
op = ["exp", "log"]
scale = 4
reason = "Fast"
"""
NAMES = [*map(str, range(300))]
ENTRIES = (
    Entry("erf", "values", "float16", "Naïve"),
    Entry("exp", None, None, "Fast", 4.0),
    Entry("log", None, None, "Fast", 4.0),
)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "conformance.toml"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return _manifest.read(path)

    return read


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().replace("NAÏVE", "Naïve").replace("FAST", "Fast"),
    ],
    ids=["plain", "crlf", "cr", "bom", "utf-16", "capitals"],
)
def test_spelling_does_not_change_the_meaning(read, data):
    manifest = read(data)
    assert manifest.entries == ENTRIES
    assert manifest.tolerances("log") == (Tolerance(4.0),)
    assert manifest.tolerances("erf") == ()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"erf"', '"erff"', "number 1: unknown op 'erff'; did you mean 'erf'"),
        ("check =", "chek =", "unknown key 'chek'; did you mean 'check'"),
        ("[[tolerance]]", "[[tolerances]]", "did you mean 'tolerance'"),
        ("[[tolerance]]", "[tolerance]", "double brackets"),
        ('"values"', '"value"', "did you mean 'values'"),
        ('"float16"', '"half"', "unknown dtype 'half'; use one of bool"),
        ('"Fast"', '" "', "say why"),
        ('op = "erf"', "", "name the op"),
        ('op = "erf"', "op = []", "a name or a list of names"),
        ('op = "erf"', 'op = "erf"\nOP = "exp"', "op is given twice"),
        ("scale = 4", "", "it is missing"),
        *[
            ("scale = 4", f"scale = {bad}", "from 1 to 100")
            for bad in ("101", "0.5", "nan", "true")
        ],
        ('"erf"', '"erff*"', r"no op matches 'erff\*'"),
        ('"float16"', '"half?"', "no dtype matches"),
        ('"values"', '"values"\ncase = " "', "case is a name or a list of names"),
        ("version = 1", "matmul_precision = 'tf23'", "did you mean 'tf32'"),
        ("version = 1", "matmul_precision = 19", "use one of float32, tf32, bfloat16"),
        ("scale = 4", "matmul_precision = 'tf32'", "put it above every entry"),
        ("scale = 4", f"scale = 4\ncase = {NAMES}\nbackend = {NAMES}", "over 100,000 entries"),
        ("version = 1", "version = 2", "reads only version = 1"),
        ("version = 1", "version", "not valid TOML.*line 1"),
        ("version = 1", "version = " + "9" * 5000, "not valid TOML"),
        ("version = 1", "x = " + "[" * 5000, "nested too deeply"),
        ("version = 1", "a." * 5000 + "a = 1", "over 200 dots"),
        ("version = 1", "#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_name_the_file_and_the_fix(read, old, new, message):
    with pytest.raises(ManifestError, match=f"conformance.toml: .*{message}"):
        read(TEXT.replace(old, new))


def test_another_encoding_is_refused_by_line(read):
    with pytest.raises(ManifestError, match="line 7 is not UTF-8"):
        read(TEXT.encode("latin-1"))


def test_damaged_files_give_only_clear_errors(read):
    generator = random.Random(0)
    pieces = [b"[", b"]", b"{", b'"', b"=", b".", b"\n", b"\xff", b"\0", b"1", b"2024-01-01", b""]
    refused = 0
    for _ in range(500):
        data = bytearray(TEXT.encode())
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(data))
            data[start : start + generator.randrange(9)] = generator.choice(pieces)
        try:
            read(bytes(data))
        except ManifestError:
            refused += 1
    assert 250 < refused < 500


def test_the_example_in_the_guide_is_valid(read):
    guide = (Path(__file__).parents[2] / "docs/conformance-in-ci.md").read_text(encoding="utf-8")
    example = re.search(r"```toml\n(version.*?)```", guide, re.DOTALL)[1]
    assert [entry.op for entry in read(example).entries] == ["conv*", "exp", "expm1"]


@pytest.mark.parametrize(
    ("check", "dtype", "failing", "options", "status"),
    [
        ("values", "int8", ["int8"], Options(), "expected failure"),
        ("values", "int8", ["int8", "int16"], Options(), "failed"),
        ("shape", None, ["int8"], Options(), "failed"),
        (None, None, ["int8", None], Options(), "expected failure"),
        ("values", "int8", [], Options(), "unexpected pass"),
        (None, None, [], Options(), "unexpected pass"),
        (None, None, [], Options(checks=frozenset({"values"})), "passed"),
        ("values", None, [], Options(case="one"), "passed"),
    ],
)
def test_an_entry_excuses_only_what_it_names(check, dtype, failing, options, status):
    failures = tuple(Failure("add", "b", "values", "case", "cause", dtype=d) for d in failing)
    report = Report("add", "b", "b(0)", "native", (CheckResult("values", 5, failures),))
    manifest = Manifest(
        entries=(Entry("add", check, dtype, "why"), Entry("exp", None, None, "why"))
    )
    assert judge(report, manifest, options).status == status


def entry(**keys):
    lines = [f"{key} = {value!r}" for key, value in keys.items()]
    return "\n".join(["[[expected_failure]]", *lines, "reason = 'why'\n"])


def test_a_wildcard_stands_for_the_ops_that_it_matches(read):
    manifest = read("MATMUL_PRECISION = 'TF32'\n" + entry(op=["Bitwise_?or", "*"]))
    assert manifest.entries[0].ops == ("bitwise_xor",)
    assert manifest.expected_failures("exp") == [manifest.entries[1]]
    assert manifest.expected_failures("(backend)") == []
    assert manifest.applied(Options(), "exp").matmul_precision == "tf32"


def test_a_tolerance_reaches_only_the_cases_that_it_names(read):
    manifest = read("[[tolerance]]\nop='ex?'\ndtype='*16'\ncase='*/large'\nscale=4\nreason='why'")
    options = manifest.applied(Options(), "exp")
    assert options.scale("values", "bfloat16", "0/bfloat16/large") == 4
    assert options.scale("values", "bfloat16", "0/bfloat16/odd") == 1
    assert options.scale("values", "float32", "0/float32/large") == 1
    assert manifest.tolerances("expm1") == ()


SKIPPED = {"skipped": (Skip("values", "0/float32/big", "no room"),)}
TRIED = {"_named_cases": ("0/float32/big",)}


@pytest.mark.parametrize(
    ("keys", "sin", "scope", "statuses"),
    [
        ({"op": "sin*"}, report("sin", "float32/x"), {}, "expected failure"),
        ({"op": "sin*"}, report("sin"), {}, "unexpected pass"),
        ({"op": "sin*"}, report("sin", how="unsupported"), {}, "unexpected pass"),
        ({"op": "s*"}, report("sin"), {}, "passed"),  # Not all of those ops ran.
        ({"check": "*ues"}, report("sin"), {"checks": ("values",)}, "unexpected pass"),
        ({"check": "*s"}, report("sin"), {"checks": ("values",)}, "passed"),
        ({"dtype": "*16"}, report("sin", "bfloat16/x"), {}, "expected failure"),
        ({"dtype": "*16"}, report("sin"), {}, "unexpected pass"),
        ({"case": "*/big"}, report("sin", "float32/big"), {}, "expected failure"),
        ({"case": "*/big"}, report("sin", "float32/big", "float32/x"), {}, "failed"),
        ({"case": "*/big"}, report("sin", **TRIED), {}, "unexpected pass"),
        ({"case": "*/big", "dtype": "int8"}, report("sin", **TRIED), {}, "passed"),
        ({"case": "*/big"}, report("sin"), {}, "passed"),  # Only deep may have that case.
        ({"case": "*/big"}, report("sin"), {"level": "deep"}, "unexpected pass"),
        ({"case": "*/big"}, report("sin", **SKIPPED), {"level": "deep"}, "passed"),
    ],
)
def test_wildcards_and_cases_excuse_and_go_stale(read, keys, sin, scope, statuses):
    manifest = read(entry(**{"op": "sin", **keys}))
    others = [report(op) for op in opreg.list_ops() if op.startswith("sin") and op != "sin"]
    run = run_of(sin, *others, manifest=manifest, **scope)
    assert [cell.status for cell in run.cells] == [statuses] + ["passed"] * len(others)


@opreg.primitive(
    "double",
    shape=lambda x: x,
    dtype=opreg.rules.floating,
    examples=[opreg.example((3, 4))],
    differentiable=False,
)
def double(x):
    return x + x


double.kernel("cpu_numpy", dtypes=["float32"])(lambda x: 3 * x)


def test_expected_cases_do_not_use_up_the_failures_that_end_a_check(monkeypatch):
    monkeypatch.setattr(_scale, "cases", lambda *_, **__: ())

    def run(*excused):
        options = Options(checks=frozenset({"values"}), excused=excused)
        found = noting_cases(partial(run_op, double, opreg.cpu(), options), options)
        return [f.case for f in found.failures if f.dtype == "float32"], found._named_cases

    first, _ = run()
    more, tried = run(*first)
    assert (len(first), len(more), more[:3], [*tried]) == (3, 6, first, first)


def test_the_pytest_suite_tests_each_wildcard_at_its_level(read, monkeypatch):
    manifest = read(entry(op="bitwise_*or", dtype="int8"))
    levels, failing = [], ["int8/x"]

    def fake(op, context, options, before_case):
        levels.append(options.level)
        return report(op.name, *failing[: op.name == "bitwise_xor"])

    monkeypatch.setattr(_manifest, "find", lambda *_: manifest)
    monkeypatch.setattr(_engine, "run_op", fake)
    make = partial(suite, ["bitwise_or", "bitwise_xor"], "cpu_numpy", level="deep")
    parameters = make().pytestmark[0].args[1][-1]
    assert parameters == ("bitwise_*or", "cpu_numpy", "manifest")
    make()(*parameters)
    assert levels == ["deep", "deep"]
    failing.clear()
    with pytest.raises(pytest.fail.Exception, match="unexpected pass"):
        make()(*parameters)


def test_an_op_packages_manifest_speaks_only_for_its_ops_and_not_for_the_device(read):
    def entries(text):
        return list(_manifest._of_package(read(text), {"exp", "log"}, has_backend=False))

    assert entries(entry(op="*"))[0].ops == ("exp", "log")
    with pytest.raises(ManifestError, match=r"sin\* is not declared in this package"):
        entries(entry(op="sin*"))
    with pytest.raises(ManifestError, match="only a backend's manifest"):
        entries("matmul_precision = 'tf32'")
