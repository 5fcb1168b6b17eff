"""What a run comes to, once each backend's manifest is taken into account."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import attrs

from opreg.conformance._manifest import Entry, Manifest
from opreg.conformance._results import Failure, Options, Report

# From the worst down: an op has the first status that any of its checks has.
Status: TypeAlias = Literal["failed", "unexpected pass", "expected failure", "passed", "not run"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILING = STATUSES[:2]

MANIFEST_CHECK = "manifest"
"""Where an expected failure that names no check is reported if it does not happen."""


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
    def status(self) -> Status:
        found = (self.failures, self.unmet, self.expected, self.cases, True)
        return next(status for status, holds in zip(STATUSES, found, strict=True) if holds)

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

    @property
    def ok(self) -> bool:
        return not self.errors and not any(cell.status in FAILING for cell in self.cells)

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
    # A part of the cases cannot show that a failure is gone.
    in_full = options.case is None and not report.reason and any(r.cases for r in report.results)
    unmet = [e for e in entries if in_full and not any(map(e.covers, report.failures))]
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
    broad = tuple(entry for entry in unmet if entry.check is None)
    if broad and options.checks is None:
        verdicts.append(Verdict(MANIFEST_CHECK, 0, unmet=broad))
    return Cell(report, tuple(verdicts))
