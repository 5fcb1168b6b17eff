"""Made-up runs, for the tests of what is done with a run once it is over."""

import json
from xml.etree import ElementTree

import attrs

from opreg.cli import main
from opreg.conformance._manifest import Manifest
from opreg.conformance._reports import json as json_report
from opreg.conformance._results import CheckResult, Failure, Report
from opreg.conformance._verdicts import Run, Scope, Target, judge, with_stale_wildcards

FLOATS = {"float16": "native", "float32": "native"}


def report(op, *failing, how="native", dtypes=FLOATS, cases=9, **fields):
    """Make the report of an op whose `values` fails on some cases, such as "float32/large"."""
    failures = tuple(
        Failure(op, "chip", "values", f"0/{case}", "off by 1", "<table>", case.partition("/")[0])
        for case in failing
    )
    if how == "unsupported":
        cases, dtypes, fields = 0, {}, {"reason": "no kernel"}
    results = (CheckResult("values", cases, failures), CheckResult("shape", 9 * bool(dtypes)))
    return Report(op, "chip", "chip(0)", how, results, dtypes=dtypes, **fields)


def run_of(*reports, manifest=None, shard=(1, 1), seed=0, errors=(), target=None, **scope):
    manifest = manifest or Manifest()
    scope = Scope(**{"planned": tuple(report.op for report in reports), **scope})
    mine = reports[shard[0] - 1 :: shard[1]]
    cells = tuple(judge(report, manifest, scope.options) for report in mine)
    target = attrs.evolve(target or Target("chip", "chip"), manifest=manifest)
    return with_stale_wildcards(Run((target,), cells, errors, (), seed, shard, 1.0, scope))


class Merge:
    """`opreg conformance merge` on some runs or files, with all that it wrote."""

    def __init__(self, folder, capsys, *runs, baseline=None):
        def stored(name, run):
            if isinstance(run, Run):
                (folder / name).write_text(json_report.render(run), encoding="utf-8")
            return str(folder / name if isinstance(run, Run) else run)

        files = {kind: folder / f"out.{kind}" for kind in ("json", "junit", "html")}
        words = [stored(f"{number}.json", run) for number, run in enumerate(runs)]
        words += [f"--{kind}={path}" for kind, path in files.items()]
        words += [f"--baseline={stored('old.json', baseline)}"] if baseline else []
        for path in files.values():
            path.unlink(missing_ok=True)
        self.status = main(["conformance", "merge", *words])
        self.text, self.error = capsys.readouterr()
        if self.error:
            assert self.status == 1
            assert not files["json"].exists()
            refusal = ElementTree.parse(files["junit"]).getroot()
            assert refusal.find(".//error").text in self.error
            assert "conformance: failed" in files["html"].read_text(encoding="utf-8")
            require_junit_10(refusal)
            return
        self.json = json.loads(files["json"].read_text(encoding="utf-8"))
        self.junit = ElementTree.parse(files["junit"]).getroot()
        self.html = files["html"].read_text(encoding="utf-8")
        broken = int(self.junit.get("failures")) + int(self.junit.get("errors"))
        assert (self.status == 0) == self.json["ok"] == (broken == 0)
        require_junit_10(self.junit)


# For each element of junit-10.xsd: the attributes that it needs, its others, and its children.
_MESSAGE = ("", "type message", "")
_ELEMENTS = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "time skipped", "properties testcase system-out"),
    "testcase": ("name", "time classname", "skipped error failure system-out"),
    "properties": ("", "", "property"),
    "property": ("name value", "", ""),
    "system-out": ("", "", ""),
    **dict.fromkeys(("skipped", "error", "failure"), _MESSAGE),
}


def require_junit_10(root):
    for element in root.iter():
        needed, optional, children = (set(names.split()) for names in _ELEMENTS[element.tag])
        assert needed <= set(element.attrib) <= needed | optional, element
        assert {child.tag for child in element} <= children, element
        whole, _, decimals = element.get("time", "0.0").partition(".")
        assert (whole + decimals).isdecimal()
        assert len(decimals) <= 3
