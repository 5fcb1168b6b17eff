"""The JSON report. Fields may be added within a version; none changes its meaning."""

import json
from typing import Any

import attrs

from opreg.conformance._manifest import Entry
from opreg.conformance._results import Failure
from opreg.conformance._verdicts import Cell, Run, Target, Verdict

FORMAT = "opreg-conformance"
VERSION = 1


def render(run: Run) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "opreg": run.version,
        "ok": run.ok,
        "seed": run.seed,
        "shard": {"index": run.shard[0], "count": run.shard[1]},
        "selection": run.scope and attrs.asdict(run.scope),
        "baseline": run.baseline and run.baseline.as_json(),
        "seconds": round(run.seconds, 3),
        "errors": run.errors,
        "warnings": run.warnings,
        "backends": [_backend(run, target) for target in run.targets],
        "results": [_result(cell) for cell in run.cells],
    }
    return json.dumps(document, indent=1) + "\n"


def _backend(run: Run, target: Target) -> dict[str, Any]:
    entries = target.manifest.entries
    return {
        "name": target.name,
        "device_type": target.device_type,
        "unavailable": target.unavailable or None,
        "simulated": target.simulated,
        "details": dict(target.details),
        "matmul_precision": target.manifest.matmul_precision,
        "totals": dict(run.tally(target)),
        "expected_failures": [_entry(entry) for entry in entries if entry.scale is None],
        "tolerances": [_entry(entry) for entry in entries if entry.scale is not None],
    }


def _entry(entry: Entry) -> dict[str, Any]:
    optional = ("scale", "backend", "package", "case", "ops")
    return attrs.asdict(
        entry, filter=lambda field, value: field.name not in optional or bool(value)
    )


def _result(cell: Cell) -> dict[str, Any]:
    report = cell.report
    return {
        "op": report.op,
        "backend": report.backend,
        "how": report.how,
        "status": cell.status,
        "reason": report.reason or None,
        "seconds": round(report.seconds, 3),
        "kernels": dict(report.kernels),
        "dtypes": dict(report.dtypes),
        "skipped": [attrs.asdict(skip) for skip in report.skipped],
        "named_cases": report._named_cases,
        "checks": [_check(verdict) for verdict in cell.verdicts],
    }


def _check(verdict: Verdict) -> dict[str, Any]:
    return {
        "check": verdict.check,
        "status": verdict.status,
        "cases": verdict.cases,
        "failures": [_failure(failure) for failure in verdict.failures],
        "expected_failures": [_failure(f) | {"reason": e.reason} for f, e in verdict.expected],
        "unexpected_passes": [_entry(entry) for entry in verdict.unmet],
    }


def _failure(failure: Failure) -> dict[str, Any]:
    return {name: getattr(failure, name) for name in ("case", "dtype", "cause", "detail", "replay")}
