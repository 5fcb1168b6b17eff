"""Checking a user's model, which is given or else made by a function in a file."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from opreg import random
from opreg._numpy_code import unguarded
from opreg.conformance._engine import BeforeCase, neutral
from opreg.conformance._faults import Fault
from opreg.conformance._model import nodes, plans, tracing
from opreg.conformance._model.inquiry import Inquiry, Site, as_fault
from opreg.conformance._results import (
    BACKEND_ITSELF,
    EVERY_CASE,
    USERS_MODEL,
    Failure,
    Options,
    Report,
)
from opreg.core.context import Context
from opreg.core.state import Scope, current
from opreg.errors import ArgumentError


def examine(inquiry: Inquiry, function: Any, args: tuple[Any, ...], training: bool = True) -> None:
    """Raises if the model cannot be traced, or cannot run on the CPU."""
    options, mixed = inquiry.options, Scope(autocast=current().autocast)
    with neutral(), unguarded():
        with mixed:
            model = tracing.capture(function, args, training, options.seed)
        heads = nodes.heads_of(model, options.seed)
        inquiry.cases["model"] += 1
        is_node = (options.case or "").startswith("node")
        if is_node or options.case is None:
            nodes.check(model, inquiry, heads)
        # A plan cannot leave out a kernel that crashes, or an array that the device cannot hold.
        is_stuck = options.skip or inquiry.lacks_dtype or BACKEND_ITSELF in inquiry.faulty
        if options.wants("plan") and not (is_node or is_stuck):
            plans.check(model, inquiry, heads)


class _FailureOfACall(Failure):
    @property
    def replay(self) -> str:
        # The model came as an object, so only its user can name a file that makes it.
        return f"{super().replay} --model FILE.py:FUNCTION  # one that returns (model, *args)"


def check(
    function: Any, args: tuple[Any, ...], context: Context, options: Options, training: bool
) -> Report:
    inquiry = Inquiry(context, options, lambda check, case: None)
    examine(inquiry, function, args, training)
    inquiry.failures = [_FailureOfACall(**attrs.asdict(f)) for f in inquiry.failures]
    return inquiry.report()


def source_of(text: str) -> tuple[Path, str]:
    """Read FILE.py:FUNCTION, without running the file."""
    file, _, name = text.rpartition(":")
    if not (file and name.isidentifier()):
        raise ArgumentError(f"--model takes FILE.py:FUNCTION, as in net.py:make; got {text!r}")
    path = Path(file)
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise ArgumentError(f"--model: {file} {problem}; name a Python file")
    return path, name


def _load(text: str) -> tuple[Any, tuple[Any, ...]]:
    path, name = source_of(text)
    sys.path.insert(0, str(path.resolve().parent))  # As for a script. This is a worker's own path.
    names = runpy.run_path(str(path), run_name=path.stem)
    make: Callable[[], Any] | None = names.get(name)
    if not callable(make):
        own = [k for k, v in names.items() if callable(v) and v.__module__ == path.stem]
        raise Fault(f"the file has no function {name}; it defines {', '.join(own) or 'none'}")
    made = make()
    if not (isinstance(made, tuple | list) and made and callable(made[0])):
        parts = made if isinstance(made, tuple | list) else ()
        found = f"({', '.join(type(x).__name__ for x in parts)})" if parts else type(made).__name__
        raise Fault(f"{name}() must return (model, *args), as in `return net, x`, not {found}")
    return made[0], tuple(made[1:])


def from_file(text: str, context: Context, options: Options, before_case: BeforeCase) -> Report:
    """Check the model of `--model`, in a worker. What is wrong with it fails a check."""
    inquiry = Inquiry(context, options, before_case)
    random.seed(options.seed)  # So that a replay has the same weights.
    try:
        examine(inquiry, *_load(text))
    except Exception as error:
        inquiry.refuse(Site("model", EVERY_CASE, USERS_MODEL, text), as_fault(error))
    return inquiry.report()
