import random
import re
from pathlib import Path

import pytest

from opreg.conformance import _manifest
from opreg.conformance._manifest import Entry, Manifest, ManifestError
from opreg.conformance._results import CheckResult, Failure, Options, Report, Tolerance
from opreg.conformance._verdicts import judge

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
    guide = (Path(__file__).parents[2] / "docs/ship-a-backend.md").read_text(encoding="utf-8")
    example = re.search(r"```toml\n(version.*?)```", guide, re.DOTALL)[1]
    assert [entry.op for entry in read(example).entries] == ["erf", "exp", "expm1"]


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
