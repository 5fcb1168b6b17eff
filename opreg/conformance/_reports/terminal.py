"""The summary that `opreg conformance` prints."""

import textwrap

from opreg.conformance._reports import words
from opreg.conformance._verdicts import FAILING, Run


def render(run: Run) -> str:
    lines = []
    for cell in run.cells:
        lines += [f"{cell.explain(v)}\n" for v in cell.verdicts if v.status in FAILING]
        if cell.status in FAILING and cell.report.reason:
            lines.append(f"{cell.report.op} on {cell.report.backend}: {cell.report.reason}\n")
    for target in run.targets:
        lines.append(f"{target.name}: {words.totals(run, target)}")
        for how in ("host fallback", "unsupported"):
            names = [cell.report.op for cell in run.cells_of(target) if cell.report.how == how]
            if names:
                text = f"{how}: {', '.join(names)}"
                lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
        lines += [f"  {entry}" for entry in target.manifest.entries]
    lines += [f"warning: {warning}" for warning in run.warnings]
    lines += [f"error: {error}" for error in run.errors]
    return words.printable("\n".join([*lines, words.outcome(run), ""]))
