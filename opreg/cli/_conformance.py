"""`opreg conformance`: run a selection, show its progress and write its reports."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable

from opreg._cpus import cpu_count
from opreg.cli import _output
from opreg.conformance import _baseline, _merge, _runner, _stored
from opreg.conformance._model.run import source_of
from opreg.conformance._reports import html, json, junit, terminal, words
from opreg.conformance._results import Options
from opreg.conformance._verdicts import FAILING, Cell, Run
from opreg.errors import ArgumentError

_RENDERERS = {"json": json.render, "junit": junit.render, "html": html.render}
# A worker takes over 3 GB for an op's largest deep cases. Two of those stay within 8 GB.
_MOST_JOBS = {"standard": 8, "deep": 2}
_SECONDS = {"standard": 30.0, "deep": 300.0}


def run(arguments: argparse.Namespace) -> int:
    if arguments.model is not None:
        source_of(arguments.model)
    finish = _finisher(arguments)
    selection = _runner.Selection(
        ops=tuple(arguments.op),
        backends=tuple(arguments.backend),
        options=Options(
            seed=arguments.seed,
            checks=frozenset(arguments.check) or None,
            case=arguments.case,
            level=arguments.level,
            exhaustive=bool(arguments.baseline or arguments.json),  # Any JSON may be a baseline.
        ),
        shard=arguments.shard,
        manifest=arguments.manifest,
        host_fallback=arguments.host_fallback,
        model=arguments.model,
    )
    level = selection.options.level
    jobs = arguments.jobs or min(cpu_count(), _MOST_JOBS[level])
    progress = (lambda *_: None) if arguments.quiet else _show_progress
    return finish(_runner.run(selection, jobs, arguments.timeout or _SECONDS[level], progress))


def merge(arguments: argparse.Namespace) -> int:
    finish = _finisher(arguments)
    try:
        run = _merge.merged([(path, _stored.load(path)) for path in arguments.files])
    except ArgumentError as error:
        # A dashboard must show why the gate failed. JSON would replace a baseline with nothing.
        refusal = Run((), (), (str(error),), (), seed=0, shard=(1, 1), seconds=0.0, scope=None)
        for flag, path in _output.report_files(arguments, ("junit", "html")).items():
            _output.write(path, _RENDERERS[flag](refusal))
        raise
    return finish(run)


def _finisher(arguments: argparse.Namespace) -> Callable[[Run], int]:
    """Look at every file now, so that a mistake in one does not cost a run."""
    old = arguments.baseline and _stored.load(arguments.baseline)
    files = _output.report_files(arguments, _RENDERERS)

    def finish(run: Run) -> int:
        run = _baseline.compared(run, old, str(arguments.baseline)) if old else run
        try:
            print(terminal.render(run), end="", flush=True)
        finally:
            for flag, path in files.items():
                _output.write(path, _RENDERERS[flag](run))
        return 0 if run.ok else 1

    return finish


def _show_progress(cell: Cell, number: int, total: int) -> None:
    """Keep one line current on a terminal; in a log, print failures and every twentieth."""
    report = cell.report
    line = words.printable(f"[{number}/{total}] {report.op} on {report.backend}: {cell.status}")
    failed = cell.status in FAILING
    if sys.stderr.isatty():
        passing = line[: shutil.get_terminal_size().columns - 1] if number < total else ""
        print(f"\r\x1b[K{line}\n" if failed else f"\r\x1b[K{passing}", end="", file=sys.stderr)
    elif failed or number % max(1, total // 20) == 0:
        print(line, file=sys.stderr)
    sys.stderr.flush()
