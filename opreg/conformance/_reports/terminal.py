"""The summary that `opreg conformance` prints. The other reports tell every failure in full."""

import textwrap
from collections import Counter
from collections.abc import Iterator

import attrs

from opreg.backend import REQUIRED_PRIMITIVES
from opreg.conformance._reports import words
from opreg.conformance._results import BACKEND_ITSELF
from opreg.conformance._verdicts import FAILING, Cell, Run, Target, Verdict

# A failure of one of these cannot be the fault of another op, as that of a gradient can.
_OWN_RESULTS = ("values", "shape", "dtype")
_MOST_KERNELS = 12


def render(run: Run) -> str:
    lines: list[str] = []
    for target in run.targets:
        cells = run.cells_of(target)
        lines += _failures([Cell(c.report, tuple(map(run.unknown, c.verdicts))) for c in cells])
    for target in run.targets:
        lines += _summary(run, target)
    lines += run.baseline.lines() if run.baseline else []
    lines += [f"warning: {warning}" for warning in run.warnings]
    lines += [f"error: {error}" for error in run.errors]
    return words.printable("\n".join([*lines, words.outcome(run), ""]))


def _is_foundation(cell: Cell) -> bool:
    """Say whether what failed is something that the other ops are built on."""
    op, failed = cell.report.op, [v.check for v in cell.verdicts if v.failures]
    if op == BACKEND_ITSELF:
        return bool(failed)
    return op in REQUIRED_PRIMITIVES and any(check in _OWN_RESULTS for check in failed)


def _failures(cells: list[Cell]) -> Iterator[str]:
    """Tell the likely culprits in full, and what probably follows from them in brief."""
    has_foundation = any(map(_is_foundation, cells))
    failed = [cell for cell in cells if cell.status in FAILING]
    for cell in sorted(failed, key=_is_foundation, reverse=True):
        follows = has_foundation and not _is_foundation(cell)
        told: set[str] = set()
        for verdict in (part for v in cell.verdicts if v.status in FAILING for part in v.parts):
            cause = verdict.headline.partition(" (")[0]
            is_repeat = follows or cause in told
            yield _brief(cell, verdict) if is_repeat else cell.explain(verdict)
            yield ""
            told.add(cause)
        if cell.report.reason:
            yield f"{cell.report.op} on {cell.report.backend}: {cell.report.reason}\n"


def _brief(cell: Cell, verdict: Verdict) -> str:
    if verdict.unmet:
        return cell.explain(verdict)
    return str(attrs.evolve(verdict.failures[0], detail=""))


def _summary(run: Run, target: Target) -> Iterator[str]:
    cells = run.cells_of(target)
    failed = [cell for cell in cells if cell.status in FAILING]
    foundations = [cell for cell in failed if _is_foundation(cell)]
    groups = {
        "host fallback": [cell for cell in cells if cell.report.how == "host fallback"],
        "unsupported": [cell for cell in cells if cell.report.how == "unsupported"],
        "failed": failed,
        "fix first, since other ops are built on them": foundations if failed[1:] else [],
    }
    yield f"{target.name}: {words.totals(run, target)}"
    yield from (f"  {statement}" for statement in words.manifest(run, target))
    yield from _coverage(run, target)
    yield from (f"  skipped for lack of memory: {skip}" for skip in words.skips(run, target))
    lists = {title: [cell.report.op for cell in group] for title, group in groups.items()}
    ran = [cell.report.kernels for cell in cells if cell.status != "not run"]
    counts = sorted((count, op) for kernels in ran for op, count in kernels.items())
    fewest = [f"{op} {count}" for count, op in counts[:_MOST_KERNELS]]
    more = [f"and {len(counts) - len(fewest)} with as many or more"] * (len(counts) > len(fewest))
    for title, items in {"cases that ran each kernel": fewest + more, **lists}.items():
        if items:
            text = f"{title}: {', '.join(items)}"
            yield from textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")


def _coverage(run: Run, target: Target) -> Iterator[str]:
    """Count the ops that ran in each dtype, with one row for dtypes that have the same counts."""
    hows = list(words.WAYS)[:3]
    rows: dict[str, list[str]] = {}
    for dtype in words.dtypes(run, target):
        counts = Counter[str | None](c.report.dtypes.get(dtype) for c in run.cells_of(target))
        rows.setdefault("".join(f"{counts[how]:11}" for how in hows), []).append(dtype)
    if rows:
        yield "".join(f"{words.WAYS[how]:>11}" for how in hows) + "  ops ran in"
        yield from (f"{counts}  {', '.join(dtypes)}" for counts, dtypes in rows.items())
