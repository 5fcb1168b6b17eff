"""Reports that are read back: by `merge`, and as baselines."""

import copy
import json
import random
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest

from cli.runs import Merge, report, run_of
from opreg.cli import main
from opreg.conformance import _baseline, _documents, _merge, _stored
from opreg.conformance._manifest import Entry, Manifest
from opreg.conformance._reports import html, junit, terminal
from opreg.conformance._reports import json as json_report
from opreg.conformance._results import Skip
from opreg.conformance._verdicts import Target
from opreg.errors import ArgumentError

RELEASED = Path(__file__).parents[1] / "compatibility/released/conformance.json"
SKIP = Skip("values", "0/float32/vast", "it needs 3 GiB")
ANY_HALF = Entry("*", None, "float16", "no halves", ops=("a", "b", "c", "d", "e"))
MANIFEST = Manifest(
    None, (ANY_HALF, Entry("e", "values", None, "old"), Entry("a", None, None, "fast", 2.0)), "tf32"
)
REPORTS = (
    report("a", "float32/odd", kernels={"a": 7}),
    report("b", "float16/odd", how="decomposed", dtypes={"float16": "decomposed"}),
    report("c", how="unsupported"),
    report("d", how="host fallback", dtypes={"int8": "host fallback"}, skipped=(SKIP,)),
    report("e"),
)


@pytest.fixture
def merge(tmp_path, capsys):
    return partial(Merge, tmp_path, capsys)


def shards(*reports, count=2, **how):
    return [run_of(*reports, shard=(index + 1, count), **how) for index in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_merged_shards_give_the_reports_of_one_run(merge, count):
    whole = attrs.evolve(run_of(*REPORTS, manifest=MANIFEST), seconds=float(count))
    parts = shards(*REPORTS, count=count, manifest=MANIFEST)
    parts = [p if p.cells else attrs.evolve(p, errors=("nothing ran: it is empty",)) for p in parts]
    merged = merge(*reversed(parts))
    assert merged.status == 1
    assert (merged.text, merged.html) == (terminal.render(whole), html.render(whole))
    assert merged.json == json.loads(json_report.render(whole))
    assert ElementTree.tostring(merged.junit, "unicode") in junit.render(whole)


def test_every_report_has_the_coverage_level_precision_and_skips(merge):
    merged = merge(run_of(*REPORTS, manifest=MANIFEST, level="deep"))
    xml = ElementTree.tostring(merged.junit, "unicode")
    for text in (merged.text, merged.html, xml, json.dumps(merged.json)):
        assert all(words in text for words in ("deep", "tf32", SKIP.case, SKIP.reason))
    table = [" ".join(line.split()) for line in merged.text.splitlines()]
    start = table.index("kernel composite fallback ops ran in")
    assert table[start + 1 : start + 4] == ["0 0 1 int8", "2 1 0 float16", "2 0 0 float32"]
    assert "no halves [excused b]" in merged.text
    assert "int8: fallback" in xml
    assert merged.json["results"][1]["dtypes"] == {"float16": "decomposed"}
    for op, cells in (
        ("a", '<td></td><td class="passed native">K</td><td class="failed">K ✗</td>'),
        ("b", '<td></td><td class="expected-failure">C !</td><td></td>'),
        ("d", '<td class="passed host-fallback">F</td><td></td><td></td>'),
    ):
        assert f"{op}</th>{cells}</tr>" in merged.html


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "no report is given for shard 2/2"),
        ({"shard": (1, 2)}, "1.json are both shard 1/2"),
        ({"shard": (2, 3)}, "number of shards (2 and 3)"),
        ({"seed": 4}, "seed (0 and 4)"),
        ({"level": "deep"}, "--level ('standard' and 'deep')"),
        ({"checks": ("values",)}, "--check (only one has values)"),
        ({"planned": tuple("abcdef")}, "ops that are installed (only one has f)"),
        ({"target": Target("other", "chip")}, "'chip', which is not among its backends"),
        ({"target": Target("chip", "chip", "unplugged")}, "why chip cannot run"),
        ({"target": Target("chip", "chip", details={"kind": "simulated"})}, "simulated chip"),
        ({"manifest": Manifest(matmul_precision="tf32")}, "matmul precision of chip"),
        ({"manifest": Manifest(None, (ANY_HALF,))}, "manifest of chip (only one has expected"),
    ],
)
def test_what_is_not_all_the_shards_of_one_run_is_refused(merge, second, message):
    others = [run_of(*REPORTS, **{"shard": (2, 2), **second})] if second else []
    assert message in merge(run_of(*REPORTS, shard=(1, 2)), *others).error


def test_a_shard_with_results_missing_is_refused(merge):
    first, second = shards(*REPORTS)
    assert "has no result for d" in merge(first, attrs.evolve(second, cells=second.cells[:1])).error


def test_a_wildcard_goes_stale_when_its_shards_are_merged(merge):
    parts = shards(*map(report, "abcde"), manifest=Manifest(None, (ANY_HALF,)))
    assert all(part.ok for part in parts)
    merged = merge(*parts)
    assert merged.status == 1
    assert "remove the manifest's expected failure (*, float16): no halves" in merged.text


def test_a_released_report_merges_and_serves_as_a_baseline(merge, tmp_path):
    stored, paths = json.loads(RELEASED.read_text("utf-8")), []
    for index in (1, 2):
        part = {"shard": {"index": index, "count": 2}, "results": stored["results"][index - 1 :: 2]}
        paths.append(tmp_path / f"released{index}.json")
        paths[-1].write_text(json.dumps(stored | part))
    merged = merge(*paths)
    assert merged.status == 1
    for old, new in zip(stored["results"], merged.json["results"], strict=True):
        assert old.items() <= new.items()
    assert merge(*paths, baseline=RELEASED).status == 0

    check = stored["results"][1]["checks"][1]
    check["failures"] = [item for item in check["failures"] if item["dtype"] != "float64"]
    paths[0].write_text(json.dumps(stored))
    assert "gradient fails in float64" in merge(RELEASED, baseline=paths[0]).text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_loads(tmp_path, encoding):
    path = tmp_path / "r.json"
    path.write_text(RELEASED.read_text("utf-8"), encoding, newline="\r\n")
    assert _stored.load(path) == _stored.load(RELEASED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "<", "not a report as --json writes it"),
        ("{", "[" * 100_000, "not a report as --json writes it"),
        ("opreg-conformance", "opreg-bench", "its format is 'opreg-bench'"),
        ('"version": 1', '"version": 2', "reads only version 1"),
        ('"index": 1', '"index": 3', "there is no shard 3/1"),
        ('"cases": 116', '"cases": "116"', "results[0].checks[0].cases should be a count"),
        ('"how": "native"', '"how": "fast"', "results[0].how should be one of"),
        ("{", "{" + " " * 200_000, "at most"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_report_is_explained(merge, tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(_documents, "MAX_BYTES", 200_000)
    path = tmp_path / "bad.json"
    path.write_text(RELEASED.read_text("utf-8").replace(old, new, 1))
    assert message in merge(path).error


def test_damaged_reports_give_only_clear_errors(tmp_path):
    whole = run_of(*REPORTS, manifest=MANIFEST)
    sound, rng, refused = json.loads(json_report.render(whole)), random.Random(0), 0
    for _ in range(200):
        holder = document = copy.deepcopy(sound)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.9):
                break
            holder = holder[key]
        holder[key] = rng.choice([None, -1, 10**12, 1e999, "x", [], [1], {}, True])
        (tmp_path / "r.json").write_text(json.dumps(document))
        try:
            run = _merge.merged([(tmp_path, _stored.load(tmp_path / "r.json"))])
        except ArgumentError:
            refused += 1
            continue
        for module in (terminal, html, junit, json_report):
            module.render(_baseline.compared(run, whole, "old.json"))
    assert 80 < refused < 200


def test_an_input_is_not_overwritten(tmp_path, capsys):
    path = tmp_path / "r.json"
    path.write_bytes(RELEASED.read_bytes())
    for words in (["merge", str(path)], [f"--baseline={path}"]):
        assert main(["conformance", *words, f"--json={path}"]) == 1
        assert "is also read as an input" in capsys.readouterr().err


def one(*failing, **fields):
    return run_of(report("a", *failing, **fields))


THREE = [f"float32/{name}" for name in "bcd"]
HALVES = Manifest(None, (attrs.evolve(ANY_HALF, ops=("a", "b")),))
TWO = run_of(report("a"), report("b"))
B_FAILS = report("b", "float16/x")
COMPOSITE = {"how": "decomposed", "dtypes": dict.fromkeys(["float16", "float32"], "decomposed")}
CHANGES = {
    "the same failure": (one("float32/x"), one("float32/x"), []),
    "a failure": (one(), one("float32/x"), ["worse a values fails in float32: off by 1"]),
    "another case": (one("float32/x"), one("float32/x", "float32/y"), ["worse a values fails"]),
    "a repair": (one("float32/x"), one(), ["better a values no longer fails in float32"]),
    "a later one": (one(*THREE), one(*THREE, "float32/e"), ["worse a values fails"]),
    "one for another": (one(*THREE), one(*THREE[1:], "float32/e"), ["worse a values fails"]),
    "cases left out": (
        one(*THREE, reason="it crashed"),
        one(*THREE, reason="it crashed"),
        ["changed a a new fault would go unseen, since it crashed"],
    ),
    "an earlier one": (one(*THREE), one("float32/a", *THREE[:2]), ["worse a values fails"]),
    "another seed": (
        one("float32/x"),
        run_of(report("a", "float32/y"), seed=1),
        ["changed None the baseline may have run other cases"],
    ),
    "another seed and dtype": (
        one("float32/x"),
        run_of(report("a", "float32/y", "float16/y"), seed=1),
        ["changed None the baseline", "worse a values fails in float16:"],
    ),
    "a kernel lost": (one(), one(**COMPOSITE), ["worse a went from kernel to composite"]),
    "a kernel won": (one(**COMPOSITE), one(), ["better a went from composite to kernel"]),
    "support lost": (one(), one(how="unsupported"), ["worse a went from kernel to unsupported"]),
    "a dtype lost": (
        one(),
        one(dtypes={"float32": "native"}),
        ["worse a went from kernel to not run in float16"],
    ),
    "a dtype's kernel lost": (
        one(),
        one(dtypes={"float16": "host fallback", "float32": "native"}),
        ["worse a went from kernel to fallback in float16"],
    ),
    "a check lost": (one(), one(cases=0), ["worse a values no longer runs"]),
    "a skip": (one(), one(skipped=(SKIP,)), ["changed a now skips for lack of memory"]),
    "an op gone": (TWO, one(), ["worse b gone"]),
    "an op not selected": (TWO, run_of(report("a"), ops=("a",)), []),
    "a new op": (one(), TWO, ["changed b not in the baseline"]),
    "a new op that fails": (one(), run_of(report("a"), B_FAILS), ["worse b values", "changed b"]),
    "no device": (
        one(),
        run_of(report("a"), target=Target("chip", "chip", "unplugged")),
        ["worse None no longer runs: unplugged"],
    ),
    "a backend gone": (
        one(),
        attrs.evolve(one(), targets=(), cells=(), errors=("nothing ran",)),
        ["worse None the backend is gone"],
    ),
    "a new excuse": (
        TWO,
        run_of(report("a"), B_FAILS, manifest=HALVES),
        ["changed None new in the manifest: expected failure (*, float16)"],
    ),
    "an old excuse": (
        run_of(report("a"), B_FAILS, manifest=HALVES),
        run_of(report("a", "float16/x"), B_FAILS, manifest=HALVES),
        ["worse a values passed, and now fails as expected in float16"],
    ),
    "a stale excuse": (
        run_of(report("a"), B_FAILS, manifest=HALVES),
        run_of(report("a"), report("b"), manifest=HALVES),
        ["better a remove the manifest's", "better b values no longer fails"],
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_baseline_fails_only_what_got_worse_and_lists_what_changed(merge, name):
    old, new, expected = CHANGES[name]
    merged = merge(new, baseline=old)
    changes = merged.json["baseline"]["changes"]
    assert len(changes) == len(expected), changes
    for change, start in zip(changes, expected, strict=True):
        assert "{kind} {op} {what}".format(**change).startswith(start)
        assert change["what"] in merged.text
        assert change["what"].replace("'", "&#x27;") in merged.html
    assert merged.status == any(start.startswith("worse") for start in expected)


def test_a_shard_is_not_blamed_for_the_ops_of_the_others():
    for part in shards(*REPORTS):
        assert _baseline.compared(part, run_of(*REPORTS), "old.json").baseline.changes == ()


def test_under_a_baseline_only_new_failures_are_told_in_full(merge):
    new = run_of(report("a", "float32/x", "float16/y"), B_FAILS)
    merged = merge(new, baseline=run_of(report("a", "float32/x"), B_FAILS))
    assert [line.split()[-3] for line in merged.text.splitlines() if "replay" in line] == [
        "0/float16/y"
    ]
    assert merged.junit.find(".//*[@classname='chip.b']/skipped").get("message") == "off by 1"


def test_the_page_leads_with_the_new_failure_among_many_known(merge):
    known = [f"float32/old{number}" for number in range(20)]
    page = merge(one(*known, "float32/new"), baseline=one(*known)).html
    assert '<p>New failures: <a href="#cell-0">a on chip</a></p>' in page
    first, _, later = page.partition("Fails in the baseline too")
    assert "--case 0/float32/new" in first and "old0" not in first
    assert "--case 0/float32/old0" in later


def test_an_error_fails_the_run_although_the_baseline_has_it_too(merge):
    run = run_of(report("a"), errors=("a plugin failed to load",))
    assert merge(run, baseline=run).status == 1


def test_a_known_failure_with_another_cause_is_listed(merge, tmp_path):
    baseline = tmp_path / "old.json"
    baseline.write_text(json_report.render(one("float32/x")).replace("off by 1", "off by 0.001"))
    merged = merge(one("float32/x"), baseline=baseline)
    assert merged.status == 0
    assert "values fails in another way: off by 1" in merged.text
