"""The calls that are timed: each kernel at model shapes, and what would do its work without it.

The shapes are those of the op's large examples. An op with none gets its first example, grown to
about a million elements, or to 272 rows if its cost may be cubic. The dtype is float32, or else the
first in which the kernel takes the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs

from opreg._backward import needs
from opreg._backward.taping import KernelRule, recording_for
from opreg.backend import Backend
from opreg.conformance import _scale, _targets
from opreg.conformance._definition import run_body
from opreg.conformance._example import Example
from opreg.conformance._faults import NotApplicable, Unsupported
from opreg.conformance._results import Options
from opreg.conformance._trial import Trial
from opreg.core.context import Context, cpu
from opreg.core.op import Op
from opreg.core.registry import backend_of
from opreg.errors import MissingDTypeError, MissingKernelError

Call = Callable[[], object]


@attrs.frozen
class Pair:
    """A call of a kernel, and the call that it is timed beside."""

    signature: str
    call: Call
    beside: str
    other: Call
    other_context: Context


def kernels_of(op: Op[..., Any], backend: Backend) -> list[Op[..., Any]]:
    forward = [op] if _targets.is_native(op, backend) else []
    return forward + ([op.backward] if needs.may_have_kernel(op, backend) else [])


def pairs(op: Op[..., Any], kernel: Op[..., Any], context: Context) -> Iterator[Pair]:
    """Yield each large example that the kernel takes, or else the first that it takes grown."""
    examples = [Example(op, index) for index in range(len(op._examples))]
    found = False
    for example in sorted(examples, key=lambda example: not example.is_large):
        if found and not example.is_large:
            return
        pair = _pair(example, _forward if kernel is op else _backward, context)
        if pair is not None:
            found = True
            yield pair


def _pair(example: Example, make: Callable[[Trial], Pair], context: Context) -> Pair | None:
    example.survey()
    variant = example.base if example.is_large else _scale.grown(example)
    held = backend_of(context).dtypes(context.device_id)
    for dtype in dict.fromkeys([*example.main, *reversed(example.accepted)]):
        case = example.case(variant, dtype)
        try:
            if all(dtype is None or dtype in held for dtype in case.dtypes):
                return make(Trial(case, context, Options()))
        except (NotApplicable, MissingDTypeError):
            continue
    return None


def _forward(trial: Trial) -> Pair:
    op, context = trial.op, trial.context
    step = trial.step(context)
    if step.how not in ("native", "declared"):
        raise Unsupported
    arrays = trial.cast(trial.arrays)
    inputs = trial.upload(arrays)
    pair = partial(Pair, trial.signature, partial(trial.call, *inputs))
    if not op.is_primitive:
        body = partial(run_body, op, inputs, trial.attributes)
        if _runs(body):
            return pair("body", body, context)
    elif context.device_type == "cpu":
        return pair("body", partial(op._body, *arrays, **trial.attributes), context)
    return pair("CPU", partial(trial.call, *trial.upload(arrays, cpu())), cpu())


def _backward(trial: Trial) -> Pair:
    op, context = trial.op, trial.context
    rule = trial.step(context).rule
    if not isinstance(rule, KernelRule) or rule.how == "decomposed":
        raise Unsupported
    pair = partial(Pair, trial.signature, partial(trial.record().backward, retain_graph=True))

    def body(*inputs: Any) -> Any:
        return run_body(op, inputs, trial.attributes)

    def without_kernel() -> Call:
        if op._gradient is None:
            return partial(trial.record(function=body).backward, retain_graph=True)
        by_definition = recording_for("definition")
        return partial(by_definition(by_definition(trial.record)().backward), retain_graph=True)

    if _runs(lambda: without_kernel()()):
        return pair("rule" if op._gradient else "body", without_kernel(), context)
    return pair("CPU", partial(trial.record(context=cpu()).backward, retain_graph=True), cpu())


def _runs(call: Call) -> bool:
    try:
        call()
    except (MissingKernelError, MissingDTypeError):
        return False
    return True
