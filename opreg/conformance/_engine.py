"""Running the checks on one op, or on a backend itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg.conformance._results import Options, Report
from opreg.core.context import Context
from opreg.core.op import Op


def run_op(
    op: Op[..., Any],
    context: Context,
    options: Options | None = None,
    before_case: Callable[[str, str], None] | None = None,
) -> Report:
    """Check an op. `before_case(check, case_id)` is called before each check of each case."""
    raise NotImplementedError


def run_backend(
    context: Context,
    options: Options | None = None,
    before_case: Callable[[str, str], None] | None = None,
) -> Report:
    """Run `BACKEND_CHECKS` on the backend of a context."""
    raise NotImplementedError
