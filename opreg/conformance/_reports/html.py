"""One page, with no script and nothing to fetch: ops by dtypes and backends, then the failures."""

import html
import importlib.resources
from collections.abc import Iterable

from opreg.conformance._reports import words
from opreg.conformance._verdicts import FAILING, Cell, Run, Target

_MARKS = {"passed": "✓", "failed": "✗", "unexpected pass": "✗", "expected failure": "!"}
_LEGEND = (
    "<b>native</b>: the backend has a kernel. <b>decomposed</b>: the op's body runs on other "
    "kernels. <b>host fallback</b>: it runs on the CPU. <b>unsupported</b>: a kernel is missing. "
    "<b>not run</b>: no device, or no case was selected."
)
_DTYPES_LEGEND = (
    "<b>K</b>: a kernel ran it. <b>C</b>: it ran as a composite of other ops. <b>F</b>: it fell "
    "back to the host. Empty: it did not run in that dtype. ✗: it failed. !: as expected."
)


def render(run: Run) -> str:
    style = (importlib.resources.files(__package__) / "report.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>opreg conformance: {'passed' if run.ok else 'failed'}</title>",
            f"<style>\n{style}</style>",
            f"<h1>opreg {_text(run.version)} conformance</h1>",
            f'<p class="banner {"passed" if run.ok else "failed"}">{words.outcome(run)}</p>',
            *(f'<p class="banner failed">Error: {_text(error)}</p>' for error in run.errors),
            *(f'<p class="banner expected-failure">Warning: {_text(w)}</p>' for w in run.warnings),
            *_changes(run),
            '<div class="backends">',
            *(_backend(run, target) for target in run.targets),
            "</div>",
            *(line for target in run.targets for line in _coverage(run, target)),
            *_matrix(run),
            *(_details(run, n, cell) for n, cell in enumerate(run.cells) if _is_notable(cell)),
            "</html>\n",
        ]
    )


def _text(text: str) -> str:
    return html.escape(words.printable(text))


def _is_notable(cell: Cell) -> bool:
    return cell.status in (*FAILING, "expected failure")


def _items(texts: list[str]) -> str:
    return "".join(f"<li>{_text(text)}</li>" for text in texts)


def _changes(run: Run) -> list[str]:
    if run.baseline is None:
        return []
    links = [
        f'<a href="#cell-{number}">{_text(f"{cell.report.op} on {cell.report.backend}")}</a>'
        for number, cell in enumerate(run.cells)
        if any(run.unknown(verdict).failures for verdict in cell.verdicts)
    ]
    return [
        f'<section class="changes"><h2>{_text(run.baseline.headline)}</h2><ul>',
        *(
            f'<li class="{kind}">{kind}: {_text(text)}</li>'
            for kind, text in run.baseline.grouped()
        ),
        "</ul>",
        *([f"<p>New failures: {', '.join(links)}</p>"] if links else []),
        "</section>",
    ]


def _coverage(run: Run, target: Target) -> list[str]:
    dtypes = words.dtypes(run, target)
    if not dtypes:
        return []
    heads = "".join(f'<th scope="col">{dtype}</th>' for dtype in dtypes)
    return [
        f'<details class="coverage"><summary>Ops by dtypes on {_text(target.name)}</summary>',
        f'<p class="quiet">{_DTYPES_LEGEND}</p>',
        f'<table><thead><tr><th scope="col">op</th>{heads}</tr></thead><tbody>',
        *(
            f'<tr><th scope="row">{_text(cell.report.op)}</th>'
            f"{''.join(_dtype_entry(cell, dtype) for dtype in dtypes)}</tr>"
            for cell in run.cells_of(target)
            if cell.report.dtypes or cell.report.how == "unsupported"
        ),
        "</tbody></table></details>",
    ]


def _dtype_entry(cell: Cell, dtype: str) -> str:
    how = cell.report.dtypes.get(dtype)
    label, status = (
        (words.WAYS[how][0].upper(), f"passed {how.replace(' ', '-')}") if how else ("", "")
    )
    if any(f.dtype == dtype for verdict in cell.verdicts for f in verdict.failures):
        label, status = f"{label} ✗", "failed"
    elif any(failure.dtype == dtype for failure in cell.report.failures):
        label, status = f"{label} !", "expected-failure"
    return f'<td class="{status}">{label}</td>' if label else "<td></td>"


def _backend(run: Run, target: Target) -> str:
    details = _items([f"{key}: {value}" for key, value in target.details.items()])
    lists = {
        "Manifest": words.manifest(run, target),
        "Skipped for lack of memory": words.skips(run, target),
    }
    return (
        f"<section><h2>{_text(target.name)}</h2><p>{_text(words.totals(run, target))}</p>"
        f'<ul class="quiet">{details}</ul>'
        + "".join(
            f"<h3>{title}</h3><ul>{_items(items)}</ul>" for title, items in lists.items() if items
        )
        + "</section>"
    )


def _matrix(run: Run) -> list[str]:
    rows: dict[str, list[str]] = {}
    for number, cell in enumerate(run.cells):
        rows.setdefault(cell.report.op, []).append(_entry(number, cell))
    notable = {cell.report.op for cell in run.cells if _is_notable(cell)}
    heads = "".join(f'<th scope="col">{_text(target.name)}</th>' for target in run.targets)
    return [
        f'<p class="quiet">{_LEGEND}</p>',
        '<input type="checkbox" id="only"> <label for="only">Show only ops with failures</label>',
        f'<table><thead><tr><th scope="col">op</th>{heads}</tr></thead><tbody>',
        *(
            f'<tr class="{"notable" if op in notable else "plain"}">'
            f'<th scope="row">{_text(op)}</th>{"".join(entries)}</tr>'
            for op, entries in rows.items()
        ),
        "</tbody></table>",
    ]


def _entry(number: int, cell: Cell) -> str:
    how, status = cell.report.how, cell.status
    if status == "not run" and how != "unsupported":
        how = "not run"
    label = f"{_MARKS.get(status, '')} {how}".strip()
    if _is_notable(cell):
        checks = ", ".join(v.check for v in cell.verdicts if v.status == status)
        label = f'<a href="#cell-{number}">{label}, {status}: {_text(checks)}</a>'
    if cell.report.kernels and status != "not run":
        ran = [f"{op.removeprefix(cell.report.op)} {n}" for op, n in cell.report.kernels.items()]
        label += f' <span class="quiet">kernel cases{_text(", ".join(ran))}</span>'
    counts = ", ".join(f"{v.check} {v.cases}" for v in cell.verdicts if v.cases)
    hint = cell.report.reason or (counts and f"cases: {counts}")
    classes = f"{status.replace(' ', '-')} {how.replace(' ', '-')}"
    return f'<td class="{classes}" title="{_text(hint)}">{label}</td>'


def _details(run: Run, number: int, cell: Cell) -> str:
    def blocks(texts: Iterable[str]) -> str:
        return "".join(f"<pre>{_text(text)}</pre>" for text in texts if text)

    title = f"{cell.report.op} on {cell.report.backend}: {cell.status}"
    new = blocks([*map(cell.explain, map(run.unknown, cell.verdicts)), cell.report.reason])
    known = blocks(map(cell.explain, map(run.known, cell.verdicts)))
    known = known and f"<details><summary>Fails in the baseline too</summary>{known}</details>"
    return f'<section id="cell-{number}"><h2>{_text(title)}</h2>{new}{known}</section>'
