"""What a run comes to, once each backend's manifest is taken into account."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

import attrs

import opreg
from opreg.conformance._changes import Comparison
from opreg.conformance._manifest import Entry, Manifest
from opreg.conformance._results import (
    ALL_CHECKS,
    CRASHED,
    HUNG,
    Failure,
    Level,
    Options,
    Report,
    dtype_of,
    matches,
)

# From the worst down: an op has the first status that any of its checks has.
Status: TypeAlias = Literal["failed", "unexpected pass", "expected failure", "passed", "not run"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILING = STATUSES[:2]

MANIFEST_CHECK = "manifest"
"""Where an expected failure that names no one check is reported if it does not happen."""

NOTHING_RAN = "nothing ran"


@attrs.frozen
class Verdict:
    """One check of one op on one backend."""

    check: str
    cases: int
    failures: tuple[Failure, ...] = ()
    expected: tuple[tuple[Failure, Entry], ...] = ()
    unmet: tuple[Entry, ...] = ()
    """Expected failures that did not happen."""

    @property
    def all_failures(self) -> tuple[Failure, ...]:
        return (*self.failures, *(failure for failure, _ in self.expected))

    @property
    def status(self) -> Status:
        found = (self.failures, self.unmet, self.expected, self.cases, True)
        return next(status for status, holds in zip(STATUSES, found, strict=True) if holds)

    @property
    def parts(self) -> list[Verdict]:
        """Keep crashes and hangs apart from wrong results, which are most likely another fault."""
        lost = tuple(f for f in self.failures if f.cause.startswith((CRASHED, HUNG)))
        others = tuple(f for f in self.failures if not f.cause.startswith((CRASHED, HUNG)))
        if not (lost and others):
            return [self]
        return [attrs.evolve(self, failures=lost), Verdict(self.check, self.cases, others)]

    @property
    def headline(self) -> str:
        if self.failures:
            return self.failures[0].cause
        if self.unmet:
            return f"unexpected pass: remove the manifest's {self.unmet[0]}"
        if self.expected:
            return str(self.expected[0][1])
        return "" if self.cases else "it does not apply to this op"


@attrs.frozen
class Cell:
    """One op on one backend."""

    report: Report
    verdicts: tuple[Verdict, ...]

    @property
    def status(self) -> Status:
        return min((v.status for v in self.verdicts), key=STATUSES.index, default="not run")

    def explain(self, verdict: Verdict) -> str:
        """Tell the first failure in full, with the command that replays it, and list the rest."""
        if len(parts := verdict.parts) > 1:
            return "\n".join(map(self.explain, parts))
        where = f"{self.report.op} on {self.report.backend}: {verdict.check}"
        lines = [f"{where}: unexpected pass: remove the manifest's {e}" for e in verdict.unmet]
        shown = list(verdict.failures)
        if verdict.status == "expected failure":
            lines += dict.fromkeys(str(entry) for _, entry in verdict.expected)
            shown = [failure for failure, _ in verdict.expected]
        lines += map(str, shown[:1])
        if shown[1:]:
            more = f" and {len(shown) - 9} more" if shown[9:] else ""
            lines.append(f"    also fails: {', '.join(other.case for other in shown[1:9])}{more}")
        return "\n".join(lines)


@attrs.frozen
class Target:
    """A backend that was selected."""

    name: str
    device_type: str
    unavailable: str = ""
    """Why nothing can run on it, if so."""
    details: Mapping[str, str] = attrs.field(factory=dict)
    manifest: Manifest = attrs.field(factory=Manifest)

    @property
    def simulated(self) -> bool:
        """Whether the backend's details say so. No report may pass that off as a real device."""
        return any("simulated" in value.lower() for value in self.details.values())


@attrs.frozen
class Scope:
    """What a run was asked for. Where nothing is named, that is everything."""

    level: Level = "standard"
    ops: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    case: str | None = None
    host_fallback: bool = False
    model: str | None = None
    planned: tuple[str, ...] = ()
    """The ops of all its shards."""

    @property
    def options(self) -> Options:
        return Options(checks=frozenset(self.checks) or None, case=self.case, level=self.level)


@attrs.frozen
class Run:
    """Everything that the reports show."""

    targets: tuple[Target, ...]
    cells: tuple[Cell, ...]
    errors: tuple[str, ...]
    """What fails the run without being the failure of a check."""
    warnings: tuple[str, ...]
    seed: int
    shard: tuple[int, int]
    seconds: float
    scope: Scope | None = Scope()
    """None for a stored report from before they held it."""
    version: str = attrs.field(factory=lambda: opreg.__version__)
    baseline: Comparison | None = None

    @property
    def ok(self) -> bool:
        if self.baseline is not None:
            return not (self.errors or self.baseline.worse)
        return not self.errors and not any(cell.status in FAILING for cell in self.cells)

    def unknown(self, verdict: Verdict) -> Verdict:
        """Leave out the failures that the baseline has too."""
        if self.baseline is None:
            return verdict
        new = filter(self.baseline.new_failures.__contains__, verdict.failures)
        return attrs.evolve(verdict, failures=tuple(new))

    def known(self, verdict: Verdict) -> Verdict:
        """Keep only the failures that the baseline has too."""
        new = set(self.unknown(verdict).failures)
        old = tuple(failure for failure in verdict.failures if failure not in new)
        return Verdict(verdict.check, verdict.cases, old)

    def cells_of(self, target: Target) -> list[Cell]:
        return [cell for cell in self.cells if cell.report.backend == target.name]

    def tally(self, target: Target) -> Counter[str]:
        """Count a backend's ops by status, keeping the unsupported apart from others not run."""
        return Counter(
            "unsupported" if (c.status, c.report.how) == ("not run", "unsupported") else c.status
            for c in self.cells_of(target)
        )


def judge(report: Report, manifest: Manifest, options: Options) -> Cell:
    """Sort a report's failures into expected and not, and find the expected that are missing."""
    entries = manifest.expected_failures(report.op)
    unmet = [entry for entry in entries if not entry.ops and is_stale(entry, [report], options)]
    verdicts = []
    for result in report.results:
        excuses = [(f, next((e for e in entries if e.covers(f)), None)) for f in result.failures]
        verdicts.append(
            Verdict(
                result.check,
                result.cases,
                tuple(failure for failure, entry in excuses if entry is None),
                tuple((failure, entry) for failure, entry in excuses if entry is not None),
                tuple(entry for entry in unmet if entry.check == result.check),
            )
        )
    broad = [entry for entry in unmet if entry.check not in [r.check for r in report.results]]
    return with_unmet(Cell(report, tuple(verdicts)), broad)


def is_stale(entry: Entry, reports: Sequence[Report], options: Options) -> bool:
    """Say whether the reports of all of an entry's ops show that nothing fails as it expects."""
    if any(entry.covers(failure) for report in reports for failure in report.failures):
        return False
    # A part of the cases cannot show that a failure is gone.
    checks = [check for check in ALL_CHECKS if matches(entry.check, check)]
    if options.case is not None or not all(map(options.wants, checks)):
        return False
    if any(report.reason and report.failures for report in reports):
        return False
    if entry.case is None:
        return any(result.cases for report in reports for result in report.results)

    def names_any(cases: Iterable[str]) -> bool:
        return any(entry.names(case, dtype_of(case)) for case in cases)

    if names_any(skip.case for report in reports for skip in report.skipped):
        return False
    if options.level == "deep":  # That level has every case, so this also finds a misspelt one.
        return any(result.cases for report in reports for result in report.results)
    return names_any(case for report in reports for case in report._named_cases)


def with_unmet(cell: Cell, entries: Sequence[Entry]) -> Cell:
    unmet = [entry for v in cell.verdicts if v.check == MANIFEST_CHECK for entry in v.unmet]
    unmet += [entry for entry in entries if entry not in unmet]
    others = [verdict for verdict in cell.verdicts if verdict.check != MANIFEST_CHECK]
    stale = [Verdict(MANIFEST_CHECK, 0, unmet=tuple(unmet))] if unmet else []
    return Cell(cell.report, (*others, *stale))


def with_stale_wildcards(run: Run) -> Run:
    """Judge the entries that stand for several ops. One that is stale fails the first of them."""
    cells = {(cell.report.backend, cell.report.op): cell for cell in run.cells}
    options = (run.scope or Scope()).options
    for target in run.targets:
        for entry in target.manifest.wildcards:
            keys = [(target.name, op) for op in entry.ops]
            reports = [cells[key].report for key in keys if key in cells]
            if len(reports) == len(keys) and is_stale(entry, reports, options):
                cells[keys[0]] = with_unmet(cells[keys[0]], [entry])
    return attrs.evolve(run, cells=tuple(cells.values()))
