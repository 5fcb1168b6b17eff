"""Wording that the reports share."""

import re
from collections import Counter

from opreg.conformance._verdicts import STATUSES, Run, Target

# Controls steer a terminal, and XML can hold neither them nor lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def outcome(run: Run) -> str:
    cases = sum(verdict.cases for cell in run.cells for verdict in cell.verdicts)
    index, count = run.shard
    shard = f", shard {index}/{count}" if count > 1 else ""
    word = "PASSED" if run.ok else "FAILED"
    noun = "case" if cases == 1 else "cases"
    return f"{word}: {cases:,} {noun} in {run.seconds:.1f} s (seed {run.seed}{shard})"


def totals(run: Run, target: Target) -> str:
    if target.unavailable:
        return f"not run: {target.unavailable}"
    tally = run.tally(target)
    counts = ", ".join(f"{tally[key]} {key}" for key in (*STATUSES, "unsupported") if tally[key])
    hows = Counter(cell.report.how for cell in run.cells_of(target) if cell.status != "not run")
    ways = ", ".join(f"{count} {how}" for how, count in hows.most_common())
    summary = f"{counts} ({ways})" if ways else counts or "nothing selected"
    return f"{summary}, on a simulated device" if target.simulated else summary
