"""From a selection of ops and backends to a finished run."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from opreg.conformance import _manifest, _targets, _workers
from opreg.conformance._results import (
    BACKEND_ITSELF,
    CHECKS,
    NOT_OPS,
    THE_NETWORKS,
    USERS_MODEL,
    Failure,
    Options,
    Report,
)
from opreg.conformance._verdicts import (
    NOTHING_RAN,
    Cell,
    Run,
    Scope,
    Target,
    judge,
    with_stale_wildcards,
)
from opreg.core import registry
from opreg.errors import ArgumentError


@attrs.frozen
class Selection:
    """What to check. No ops means every op and the backends themselves; no backends means all."""

    ops: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    options: Options = attrs.field(factory=Options)
    shard: tuple[int, int] = (1, 1)
    manifest: Path | None = None
    """Used instead of the one in the backend's package."""
    host_fallback: bool = False
    model: str | None = None
    """FILE.py:FUNCTION. It is checked beside the ops that are named, and nothing else is."""


@attrs.frozen
class _FlaggedFailure(Failure):
    """A failure that replays only with more flags."""

    flags: tuple[str, ...] = ()

    @property
    def replay(self) -> str:
        return f"{super().replay} {shlex.join(self.flags)}"


def run(
    selection: Selection, jobs: int, timeout: float, progress: Callable[[Cell, int, int], None]
) -> Run:
    """Check a selection in worker processes. `progress` gets a cell, its number and the total."""
    start, options = time.perf_counter(), selection.options
    planned = _select_ops(selection)
    # By op, so that machines with different devices still divide the work in the same way.
    ops = planned[selection.shard[0] - 1 :: selection.shard[1]]
    targets, errors = _select_targets(selection, ops)
    tasks = [
        _workers.Task(
            op,
            target.name,
            target.manifest.applied(options, op),
            selection.host_fallback,
            selection.model,
        )
        for op in ops
        for target in targets.values()
        if not target.unavailable
    ]
    done: dict[tuple[str, str], Cell] = {}
    for task, report in _workers.run_all(tasks, jobs, timeout):
        report = _with_flags(report, selection)
        cell = done[task.op, task.backend] = judge(report, targets[task.backend].manifest, options)
        progress(cell, len(done), len(tasks))
    cells = [
        done.get((op, name)) or _not_run(op, target)
        for op in ops
        for name, target in targets.items()
    ]
    warnings = [f"{p.owner} failed to load: {p.error}" for p in registry.list_plugins() if p.error]
    if not (selection.ops or selection.backends):
        # Everything was asked for, and what a broken plugin holds was not checked.
        errors, warnings = errors + warnings, []
    for name in ops:
        warnings += [] if name in NOT_OPS else _targets.stray_kernels(registry.get_op(name))
    if not errors and all(cell.status == "not run" for cell in cells):
        errors.append(f"{NOTHING_RAN}: {_why_nothing(selection, cells)}")
    scope = Scope(
        level=options.level,
        ops=tuple(sorted(set(selection.ops))),
        backends=tuple(targets) if selection.backends else (),
        checks=tuple(sorted(options.checks or ())),
        case=options.case,
        host_fallback=selection.host_fallback,
        model=selection.model,
        planned=tuple(planned),
    )
    finished = Run(
        targets=tuple(targets.values()),
        cells=tuple(cells),
        errors=tuple(errors),
        warnings=tuple(warnings),
        seed=options.seed,
        shard=selection.shard,
        seconds=time.perf_counter() - start,
        scope=scope,
    )
    return with_stale_wildcards(finished)


def _select_ops(selection: Selection) -> list[str]:
    for name in NOT_OPS.keys() & selection.ops:
        checks = " ".join(f"--check {check}" for check in NOT_OPS[name])
        way = "--model FILE.py:FUNCTION" if name == USERS_MODEL else checks
        raise ArgumentError(f"{name} is no op; to run it alone, give {way}")
    named = sorted({registry.get_op(name).name for name in selection.ops})
    wants = selection.options.wants
    named += [] if selection.model is None else [USERS_MODEL]
    ops = named or [BACKEND_ITSELF, *registry.list_ops(), THE_NETWORKS]
    return [name for name in ops if any(map(wants, NOT_OPS.get(name, CHECKS)))]


def _select_targets(selection: Selection, names: list[str]) -> tuple[dict[str, Target], list[str]]:
    named = [registry.find_backend("backend", name) for name in dict.fromkeys(selection.backends)]
    if selection.manifest and len(named) != 1:
        raise ArgumentError("a manifest describes one backend; name it with one --backend")
    ops = [registry.get_op(name) for name in names if name not in NOT_OPS]
    targets, errors = {}, []
    for backend in named or registry.list_backends():
        target = _targets.probe(backend)
        try:
            manifest = _manifest.find(backend, ops, selection.manifest)
            target = attrs.evolve(target, manifest=manifest)
            if named and target.unavailable:
                errors.append(f"backend {target.name} is unavailable: {target.unavailable}")
        except _manifest.ManifestError as error:
            errors.append(str(error))
            target = attrs.evolve(target, unavailable="a manifest has an error")
        targets[target.name] = target
    return targets, list(dict.fromkeys(errors))


def _with_flags(report: Report, selection: Selection) -> Report:
    flags: tuple[str, ...] = ("--host-fallback",) if selection.host_fallback else ()
    given = ("--manifest", str(selection.manifest)) if selection.manifest else ()
    if report.op == USERS_MODEL:
        flags += (f"--model={selection.model}",)
    if not (flags or given):
        return report

    def flagged(failure: Failure) -> Failure:
        return _FlaggedFailure(**attrs.asdict(failure), flags=flags + given)

    results = [attrs.evolve(r, failures=tuple(map(flagged, r.failures))) for r in report.results]
    return attrs.evolve(report, results=tuple(results))


def _not_run(op: str, target: Target) -> Cell:
    context = f"{target.device_type}(0)"
    return Cell(Report(op, target.name, context, "not run", (), reason=target.unavailable), ())


def _why_nothing(selection: Selection, cells: list[Cell]) -> str:
    if not cells:
        return "the selection is empty; check --op, --check and --shard"
    if selection.options.case is not None:
        return f"no selected op and check has a case {selection.options.case!r}"
    reasons = [cell.report.reason for cell in cells]
    return reasons[0] if all(reasons) else "no selected check applies to the selected ops"
