"""Holding a run to an earlier one, so that only what got worse fails it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs

from opreg.conformance._changes import Change, Comparison, Kind
from opreg.conformance._reports.words import WAYS
from opreg.conformance._results import USERS_MODEL, Failure, How
from opreg.conformance._verdicts import Cell, Run, Scope, Target, Verdict

Found = Iterator[tuple[Kind, str]]


def compared(run: Run, old: Run, file: str) -> Run:
    baseline = _Baseline(run, old)
    changes = tuple(baseline.changes())
    return attrs.evolve(run, baseline=Comparison(file, changes, frozenset(baseline.new_failures)))


def _ran(cell: Cell | None) -> bool:
    return cell is not None and cell.status != "not run"


def _in(dtypes: Iterable[str | None]) -> str:
    names = ", ".join(dict.fromkeys(filter(None, dtypes)))
    return f" in {names}" if names else ""


def _way(old: str, new: str) -> tuple[Kind, str]:
    ranks = list(WAYS)
    kind: Kind = "worse" if ranks.index(new) > ranks.index(old) else "better"
    return kind, f"went from {WAYS[old]} to {WAYS[new]}"


class _Baseline:
    def __init__(self, run: Run, old: Run) -> None:
        self.run, self.old, self.scope = run, old, run.scope or Scope()
        self.options = self.scope.options
        self.new_failures: set[Failure] = set()
        self.same_cases = (
            run.scope is not None
            and old.scope is not None
            and old.scope.case is None
            and (old.seed, old.version, old.scope.level)
            == (run.seed, run.version, self.scope.level)
        )

    def changes(self) -> Iterator[Change]:
        if not self.same_cases:
            why = "the baseline may have run other cases, so failures are matched by dtype alone"
            yield Change("changed", None, None, why)
        targets = {target.name: target for target in self.old.targets}
        for target in self.run.targets:
            yield from self._backend(target, targets.pop(target.name, None))
        for name, gone in targets.items():
            if not self.scope.backends and any(map(_ran, self.old.cells_of(gone))):
                yield Change("worse", name, None, "the backend is gone")

    def _backend(self, target: Target, old: Target | None) -> Iterator[Change]:
        before = {cell.report.op: cell for cell in self.old.cells_of(target)}
        if target.unavailable:
            if any(map(_ran, before.values())):
                yield Change("worse", target.name, None, f"no longer runs: {target.unavailable}")
            return
        is_new = old is None or bool(old.unavailable)
        if is_new:
            yield Change("changed", target.name, None, "the baseline did not run it")
        known = set() if old is None else set(old.manifest.statements())
        for statement in () if is_new else target.manifest.statements():
            if statement not in known:
                yield Change("changed", target.name, None, f"new in the manifest: {statement}")
        for cell in self.run.cells_of(target):
            earlier = before.pop(cell.report.op, None)
            found = [*self._failures(cell, earlier, known)]
            found += () if is_new else self._coverage(cell, earlier)
            yield from (Change(kind, target.name, cell.report.op, what) for kind, what in found)
        for op, cell in before.items():
            if self._was_asked_for(cell) and op not in self.scope.planned:
                yield Change("worse", target.name, op, "gone")

    def _was_asked_for(self, old: Cell) -> bool:
        # A report without a scope does not say what it left out.
        if (
            self.run.scope is None
            or self.scope.ops
            or self.scope.model
            or old.report.op == USERS_MODEL
        ):
            return False
        return any(verdict.cases and self.options.wants(verdict.check) for verdict in old.verdicts)

    def _failures(self, cell: Cell, old: Cell | None, statements: set[str]) -> Found:
        before = {verdict.check: verdict for verdict in old.verdicts} if old else {}
        in_full = self.options.case is None and not cell.report.reason
        if old and old.report.failures and cell.report.failures:
            if cell.report.reason:
                yield "changed", f"a new fault would go unseen, since {cell.report.reason}"
            elif cell.report.op == USERS_MODEL:
                yield "changed", "a new fault in an op that is known to fail would go unseen"
        for verdict in cell.verdicts:
            check, earlier = verdict.check, before.get(verdict.check, Verdict(verdict.check, 0))
            known, failing = earlier.all_failures, verdict.all_failures
            new = [f for f in verdict.failures if self._is_new(f, known)]
            self.new_failures.update(new)
            if new:
                yield "worse", f"{check} fails{_in(f.dtype for f in new)}: {new[0].cause}"
            yield from self._other_cause(verdict, earlier)
            # An entry that was there already must not hide that something broke under it.
            hidden = [
                failure.dtype
                for failure, entry in verdict.expected
                if str(entry) in statements and failure.dtype not in [f.dtype for f in known]
            ]
            if hidden and earlier.cases and self.same_cases:
                yield "worse", f"{check} passed, and now fails as expected{_in(hidden)}"
            mended = [f.dtype for f in known if f.dtype not in [f.dtype for f in failing]]
            if mended and verdict.cases and in_full:
                yield "better", f"{check} no longer fails{_in(mended)}"
            for entry in verdict.unmet:
                if str(entry) not in map(str, earlier.unmet):
                    yield "better", f"remove the manifest's {entry}"
            if earlier.cases and not (verdict.cases or cell.report.failures) and in_full:
                yield "worse" if self.same_cases else "changed", f"{check} no longer runs"

    def _other_cause(self, verdict: Verdict, earlier: Verdict) -> Found:
        causes = {(f.case, f.dtype): f.cause for f in earlier.failures if self.same_cases}
        for failure in verdict.failures:
            old = causes.get((failure.case, failure.dtype), failure.cause)
            short, long = sorted([old, failure.cause], key=len)
            # Only a check's first failures are traced to a circumstance, which is in brackets.
            if long != short and not long.startswith(f"{short} ("):
                yield "changed", f"{verdict.check} fails in another way: {failure.cause}"
                return

    def _is_new(self, failure: Failure, known: Sequence[Failure]) -> bool:
        before = [other.case for other in known if other.dtype == failure.dtype]
        return failure.case not in before if self.same_cases else not before

    def _coverage(self, cell: Cell, old: Cell | None) -> Found:
        if old is None:
            if _ran(cell):
                yield "changed", "not in the baseline"
            return
        now, before = cell.report, old.report
        # `values` runs every case, so other checks add no dtype.
        same_checks = self.old.scope is not None and self.old.scope.checks == self.scope.checks
        if self.options.case is not None or not (self.options.wants("values") or same_checks):
            return
        if now.how != before.how and (_ran(cell) or _ran(old)):
            yield _way(before.how, now.how)
        skipped = [s.case for s in now.skipped if s.case not in [s.case for s in before.skipped]]
        if skipped:
            yield "changed", f"now skips for lack of memory: {', '.join(skipped)}"
        if now.reason or before.reason or not before.dtypes:
            return
        groups: dict[tuple[How, How], list[str]] = {}
        for dtype in {**before.dtypes, **now.dtypes}:
            ways = before.dtypes.get(dtype, "not run"), now.dtypes.get(dtype, "not run")
            if ways[0] != ways[1] and ways != (before.how, now.how):
                groups.setdefault(ways, []).append(dtype)
        for ways, dtypes in groups.items():
            kind, what = _way(*ways)
            yield kind, what + _in(dtypes)
