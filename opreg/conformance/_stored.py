"""From a JSON report back to the run that it tells of."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import attrs

from opreg._precision import Precision
from opreg.conformance import _documents
from opreg.conformance._manifest import Entry, Manifest
from opreg.conformance._reports.json import FORMAT, VERSION
from opreg.conformance._results import CheckResult, Failure, How, Level, Report, Skip
from opreg.conformance._verdicts import Cell, Run, Scope, Target, Verdict
from opreg.errors import ArgumentError

_HOW = set(get_args(How))
_ENTRY: dict[str, Any] = {"op": str, "reason": str, "scale?": float, "ops?": [str]}
_ENTRY |= dict.fromkeys(("check?", "dtype?", "case?", "backend?", "package?"), str)
_FAILURE = dict.fromkeys(("case", "dtype?", "cause", "detail", "replay"), str)
_CHECK = {
    "check": str,
    "cases": int,
    "failures": [_FAILURE],
    "expected_failures": [{**_FAILURE, "reason": str}],
    "unexpected_passes": [_ENTRY],
}
_RESULT = {
    "op": str,
    "backend": str,
    "how": _HOW,
    "reason?": str,
    "seconds": float,
    "kernels?": {str: int},
    "dtypes?": {str: _HOW},
    "skipped?": [{"check": str, "case": str, "reason": str}],
    "named_cases?": [str],
    "checks": [_CHECK],
}
_BACKEND = {
    "name": str,
    "device_type": str,
    "unavailable?": str,
    "details": {str: str},
    "matmul_precision?": set(get_args(Precision)),
    "expected_failures": [_ENTRY],
    "tolerances": [{**_ENTRY, "scale": float}],
}
_SCOPE: dict[str, Any] = {
    "level": set(get_args(Level)),
    "case?": str,
    "model?": str,
    "host_fallback": bool,
}
_SCOPE |= {name: [str] for name in ("ops", "backends", "checks", "planned")}
_RUN = {
    "opreg": str,
    "seed": int,
    "shard": {"index": int, "count": int},
    "selection?": _SCOPE,
    "seconds": float,
    "errors": [str],
    "warnings": [str],
    "backends": [_BACKEND],
    "results": [_RESULT],
}


@attrs.frozen
class _StoredFailure(Failure):
    command: str = ""

    @property
    def replay(self) -> str:
        return self.command


def load(path: Path) -> Run:
    """Read a report. What it says of its own baseline is left out."""
    stored = _documents.read(path, FORMAT, VERSION, _RUN)
    index, count = stored["shard"]["index"], stored["shard"]["count"]
    if not 1 <= index <= count:
        raise ArgumentError(f"{path}: there is no shard {index}/{count}")
    targets = {backend["name"]: _target(backend) for backend in stored["backends"]}
    for name in {result["backend"] for result in stored["results"]} - targets.keys():
        raise ArgumentError(f"{path}: it has results of {name!r}, which is not among its backends")
    selection = stored.get("selection")
    return Run(
        tuple(targets.values()),
        tuple(_cell(r, targets[r["backend"]], stored["seed"]) for r in stored["results"]),
        tuple(stored["errors"]),
        tuple(stored["warnings"]),
        stored["seed"],
        (index, count),
        stored["seconds"],
        Scope(**_fields(selection, _SCOPE)) if selection else None,
        stored["opreg"],
    )


def _fields(stored: dict[str, Any], form: dict[str, Any]) -> dict[str, Any]:
    """Pick the fields that a form names, with tuples for lists and None for what is absent."""
    found = {}
    for key, inner in form.items():
        value = stored.get(name := key.removesuffix("?"))
        found[name] = tuple(value or ()) if isinstance(inner, list) else value
    return found


def _entry(stored: dict[str, Any]) -> Entry:
    return Entry(**_fields(stored, _ENTRY))


def _target(stored: dict[str, Any]) -> Target:
    entries = tuple(map(_entry, stored["expected_failures"] + stored["tolerances"]))
    manifest = Manifest(None, entries, stored.get("matmul_precision") or "float32")
    unavailable = stored.get("unavailable") or ""
    return Target(stored["name"], stored["device_type"], unavailable, stored["details"], manifest)


def _cell(stored: dict[str, Any], target: Target, seed: int) -> Cell:
    op = stored["op"]

    def failure(check: str, item: dict[str, Any]) -> Failure:
        fields = _fields(item, _FAILURE)
        command = fields.pop("replay")
        return _StoredFailure(op, target.name, check, seed=seed, command=command, **fields)

    def excused(check: str, item: dict[str, Any]) -> tuple[Failure, Entry]:
        found = failure(check, item)
        entries = (e for e in target.manifest.expected_failures(op) if e.covers(found))
        return found, next(entries, Entry(op, check, found.dtype, item["reason"]))

    verdicts = tuple(
        Verdict(
            check["check"],
            check["cases"],
            tuple(failure(check["check"], item) for item in check["failures"]),
            tuple(excused(check["check"], item) for item in check["expected_failures"]),
            tuple(map(_entry, check["unexpected_passes"])),
        )
        for check in stored["checks"]
    )
    report = Report(
        op,
        target.name,
        f"{target.device_type}(0)",
        stored["how"],
        tuple(CheckResult(v.check, v.cases, v.all_failures) for v in verdicts),
        seed,
        stored["seconds"],
        stored.get("reason") or "",
        skipped=tuple(
            Skip(s["check"], s["case"], s["reason"]) for s in stored.get("skipped") or ()
        ),
        kernels=stored.get("kernels") or {},
        dtypes=stored.get("dtypes") or {},
        matmul_precision=target.manifest.matmul_precision,
        _named_cases=tuple(stored.get("named_cases") or ()),
    )
    return Cell(report, verdicts)
