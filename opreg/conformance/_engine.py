"""Running the checks on one op, or on a backend itself."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import attrs
import numpy

from opreg._backward.needs import may_have_kernel
from opreg._numpy_code import unguarded
from opreg.conformance import (
    _backend,
    _backward_kernels,
    _behaviour,
    _forward,
    _gradients,
    _hybridize,
    _isolate,
    _leaks,
    _narrow,
    _second_order,
    _transforms,
)
from opreg.conformance import _diagnose as diagnose
from opreg.conformance._cases import cases
from opreg.conformance._example import Case, Example
from opreg.conformance._faults import Fault, NoRoom, NotApplicable, Unsupported
from opreg.conformance._kernel_counts import Coverage, KernelCounts
from opreg.conformance._results import (
    BACKEND_CHECKS,
    BACKEND_ITSELF,
    CHECKS,
    EVERY_CASE,
    MOST_FAILURES,
    CheckResult,
    Failure,
    How,
    Options,
    Report,
    Skip,
    dtype_of,
)
from opreg.conformance._rig import Rig
from opreg.conformance._room import require_room
from opreg.conformance._trial import Trial
from opreg.conformance._values import wide_dtype
from opreg.core import kernels, state
from opreg.core.context import Context
from opreg.core.dtypes import FLOAT32, FLOAT64, is_inexact
from opreg.core.op import Op
from opreg.core.registry import backend_of, get_op, is_builtin, list_ops

BeforeCase = Callable[[str, str], None]

_SHAPES_TO_BATCH = ("0-d", "vector", "batched", "broadcast-both", "stray")
_VAST = 1 << 20
_BYTES_AN_ELEMENT = 100  # A dozen float64 arrays: inputs, results, and what comparing them takes.


def _check_purity(trial: Trial) -> None:
    _behaviour.check_purity(trial)
    _leaks.check_op(trial)


_RUN: dict[str, Callable[[Trial], None]] = {
    "examples": _forward.check_example,
    "values": _forward.check_values,
    "shape": _forward.check_shape,
    "dtype": _forward.check_dtype,
    "refusal": _forward.check_refusal,
    "context": _behaviour.check_context,
    "gradient": _gradients.check_gradient,
    "second_order": _second_order.check_second_order,
    "gradient_precision": _gradients.check_precision,
    "gradient_dtype": _gradients.check_gradient_dtype,
    "multi_output": _gradients.check_outputs,
    "grad_req": _gradients.check_grad_req,
    "backward": _backward_kernels.check_backward,
    "hybridize": _hybridize.check_hybridize,
    "forward_mode": _transforms.check_forward_mode,
    "batching": _transforms.check_batching,
    "decomposition": _gradients.check_decomposition,
    "purity": _check_purity,
    "concurrency": _behaviour.check_concurrency,
}


def checks_for(case: Case, context: Context) -> list[str]:
    """Say which checks a case is worth."""
    example, variant = case.example, case.variant
    name, op = variant.name, example.op
    main = case.dtypes == example.case(variant, example.main[0]).dtypes
    floats = [d for d in case.dtypes if d is not None and is_inexact(d)]
    wide = all(d == wide_dtype(d) for d in floats)
    widest = wide or (main and FLOAT32 in floats and FLOAT64 not in example.accepted)
    tame = variant.values in ("ordinary", "level", "signed", "negative", "grid", "zero", "wide")
    backward = bool(floats) and op.differentiable and tame
    plain = name in ("example", "odd")
    # On the CPU, float64 has been through every shape with the very same code.
    own_code = context.device_type != "cpu" or variant.group == "values"
    # A second derivative may cost far more than the op, so it is kept to the example's size.
    small = name in ("example", "broadcast-both") or variant.group == "attribute"
    has_wide = not main or FLOAT64 in backend_of(context).dtypes(context.device_id)
    has_rule = op._batching is not None
    if variant.group == "scale" or example.is_large:
        return _checks_at_scale(case, context, bool(backward), wide)
    wanted = {
        "examples": main and name == "example",
        "context": name == "example"
        or (main and name in ("0-d", "odd", "large", "broadcast-both")),
        "gradient": backward and widest,
        "second_order": backward
        and (widest or (name == "example" and not has_wide))
        and (small or (example.elementwise and name in ("odd", "signed"))),
        "gradient_precision": backward
        and not wide
        and (plain or name == "mixed" or own_code or not main),
        "gradient_dtype": backward and (widest or plain or name == "mixed" or not main),
        "multi_output": name == "example" or (wide and variant.group == "attribute"),
        "grad_req": backward and name == "example",
        "backward": _backward_kernels.may_apply(op, backend_of(context)),
        "hybridize": (name == "example" and (main or (wide and bool(floats))))
        or (main and name in ("0-d", "edges", "broadcast-both", "twice01"))
        or (main and name == "odd" and not example.index),
        "forward_mode": backward and name == "example" and (widest or not has_wide),
        "batching": (name == "example" and (widest if floats and has_wide else main))
        or (main and has_rule and (name in _SHAPES_TO_BATCH or variant.group == "attribute")),
        "decomposition": not op.is_primitive,
        "concurrency": main and name == "odd" and example.index < 2,
    }
    return [check for check in CHECKS if wanted.get(check, True)]


def _checks_at_scale(case: Case, context: Context, backward: bool, wide: bool) -> list[str]:
    """A gradient rule is made of ops that have such cases too, so it gets few of its own."""
    variant, op = case.variant, case.example.op
    as_written = variant.group == "example"
    is_mix = variant.name.startswith("mix") and not is_builtin(op)
    wanted = {
        "examples": as_written and case.dtypes == case.example.case(variant, None).dtypes,
        "values": True,
        "shape": True,
        "purity": True,
        "backward": _backward_kernels.may_apply(op, backend_of(context)),
        "gradient": backward and wide and as_written,
        "gradient_precision": backward and not wide and (as_written or is_mix),
    }
    return [check for check in CHECKS if wanted.get(check)]


class Tally:
    """The results of a run, as they come in."""

    def __init__(
        self, name: str, context: Context, options: Options, checks: Iterable[str]
    ) -> None:
        self.name, self.context, self.options = name, context, options
        self.backend = backend_of(context).name
        self.cases: Counter[str] = Counter()
        self.failures: dict[str, dict[str, Failure]] = {c: {} for c in checks if options.wants(c)}
        self.skipped: dict[str, Skip] = {}
        self.started = time.perf_counter()

    def has_enough(self, check: str, dtype: str | None) -> bool:
        found = [f.case for f in self.failures[check].values() if f.dtype == dtype]
        return sum(not self.options.excuses(case) for case in found) >= MOST_FAILURES

    def is_open(self, check: str, dtype: str | None = None) -> bool:
        return check in self.failures and (
            self.options.exhaustive or not self.has_enough(check, dtype)
        )

    def fail(
        self, check: str, case: str, cause: str, detail: str = "", dtype: str | None = None
    ) -> None:
        if self.is_open(check, dtype):
            seed, detail = self.options.seed, "" if self.has_enough(check, dtype) else detail
            failure = Failure(self.name, self.backend, check, case, cause, detail, dtype, seed)
            self.failures[check].setdefault(case, failure)

    def skip(self, check: str, case: str, error: NoRoom) -> None:
        self.skipped.setdefault(case, Skip(check, case, str(error)))

    def blame(
        self, trial: Trial, fault: Fault, check: str, checks: Iterable[str], when: str | None = None
    ) -> str:
        """Enter a fault that `check` came upon, and name the one of `checks` that it belongs to."""
        case, running = trial.case, self.failures.keys() & checks
        owner = fault.check if fault.check in running else check
        if owner == check and fault.check == "gradient" and "gradient_precision" in running:
            owner = "gradient_precision"
        when = diagnose.circumstance(case.variant.name) if when is None else when
        cause = f"{fault.cause} ({when})" if when else fault.cause
        detail = "\n".join(filter(None, [trial.signature, fault.detail]))
        self.fail(owner, case.id, cause, detail, case.label.partition("+")[0])
        return owner

    def report(self, how: How, reason: str = "") -> Report:
        results = tuple(
            CheckResult(check, max(self.cases[check], len(found)), tuple(found.values()))
            for check, found in self.failures.items()
        )
        seconds = time.perf_counter() - self.started
        context, seed = str(self.context), self.options.seed
        report = Report(self.name, self.backend, context, how, results, seed, seconds, reason)
        skipped, precision = tuple(self.skipped.values()), self.options.matmul_precision
        return attrs.evolve(report, skipped=skipped, matmul_precision=precision)


@contextlib.contextmanager
def neutral() -> Iterator[None]:
    """Shut out the caller's modes, and the warnings that extreme values draw from NumPy."""
    modes = state.Scope(recording=False, training=False, trace=None, profile=None, autocast=None)
    with modes, numpy.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


class _OpRun:
    def __init__(
        self, op: Op[..., Any], context: Context, options: Options, before_case: BeforeCase
    ) -> None:
        self.op, self.context, self.options, self.before_case = op, context, options, before_case
        self.tally = Tally(op.name, context, options, CHECKS)
        self.unsupported = ""
        self.counts = KernelCounts(op, backend_of(context))
        self.coverage = Coverage(self.counts)

    def run_example(self, index: int) -> None:
        survey = f"{index}/survey"
        chosen = self.options.case
        if survey in self.options.skip or not (chosen is None or chosen.startswith(f"{index}/")):
            return
        # Deriving cases runs the definition, which may be what crashes.
        self.before_case(
            "examples" if self.tally.is_open("examples") else next(iter(self.tally.failures)),
            survey,
        )
        example = Example(self.op, index)
        _narrow.fit(example, self.context)
        example.survey()
        # At scale, a composite's parts answer for it, and a built-in body would only meet itself.
        level = self.options.level
        at_scale = bool(self.counts.ops) or (
            self.op.is_primitive and (level == "deep" or not is_builtin(self.op))
        )
        listed = cases(example, level, at_scale, chosen and chosen.split("/", 2)[-1])
        for case in _narrow.held(listed, self.context):
            if self.options.selects(case.id) and self.has_room(case):
                trial = Trial(case, self.context, self.options)
                with self.counts.case(), self.coverage.case(trial):
                    self.run_case(trial)

    def has_room(self, case: Case) -> bool:
        try:
            if case.variant.group == "scale" and case.variant.elements > _VAST:
                require_room(self.context, case.variant.elements * _BYTES_AN_ELEMENT)
        except NoRoom as error:
            self.tally.skip("values", case.id, error)
            return False
        return True

    def run_case(self, trial: Trial) -> None:
        case, tally = trial.case, self.tally
        checks = checks_for(case, self.context)
        dtype = case.label.partition("+")[0]
        for check in checks:
            if not tally.is_open(check, dtype):
                continue
            self.before_case(check, case.id)
            try:
                _RUN[check](trial)
            except Exception as error:
                fault = trial.explained(error)
                if isinstance(fault, Unsupported):
                    self.unsupported = self.unsupported or str(fault)
                if isinstance(fault, NoRoom):
                    tally.skip(check, case.id, fault)
                if not isinstance(fault, Fault):
                    continue
                fails = partial(self.fails, check, case.id)
                when = "" if tally.has_enough(check, dtype) else _isolate.circumstance(case, fails)
                if tally.blame(trial, fault, check, checks, when) != check:
                    continue
            tally.cases[check] += 1

    def fails(self, check: str, near: str, case: Case) -> bool:
        self.before_case(check, near)
        trial = Trial(case, self.context, self.options)
        try:
            _RUN[check](trial)
        except Exception as error:
            return isinstance(trial.explained(error), Fault)
        return False

    def report(self, fell_back: bool) -> Report:
        tally, ways = self.tally, self.coverage.ways
        failed = any(tally.failures.values())
        if not ways and self.unsupported and not failed:
            tally.cases.clear()  # The definition ran, on the host, but the device ran nothing.
            return tally.report("unsupported", self.unsupported)
        options = self.options
        if not (failed or options.skip or options.case or options.checks is not None):
            for cause in self.counts.unused():
                tally.fail("examples", EVERY_CASE, cause)
        if fell_back:
            return tally.report("host fallback")
        if not ways and not failed and not tally.cases:
            return tally.report("not run", "no selected check applies")
        has_kernel = self.op.is_primitive or kernels.may_have_kernel(
            self.op, backend_of(self.context)
        )
        is_native = "native" in ways.values() if ways else has_kernel
        return tally.report("native" if is_native else "decomposed")


def run_op(
    op: Op[..., Any],
    context: Context,
    options: Options | None = None,
    before_case: BeforeCase | None = None,
) -> Report:
    """Check an op. `before_case(check, case_id)` is called before each check of each case."""
    run = _OpRun(op, context, options or Options(), before_case or (lambda check, case: None))
    if not run.tally.failures:
        return run.tally.report("not run", "no check of ops is selected")
    if not op._examples:
        cause = "it has no examples; declare it with examples=[opreg.example((3, 4))]"
        run.tally.fail(next(iter(run.tally.failures)), "none", cause)
        return run.tally.report("not run", cause)
    allowed = bool(kernels._fallback_counts)
    fallback = kernels.host_fallback() if allowed else contextlib.nullcontext()
    with neutral(), unguarded(), run.counts.watching(), fallback as fallbacks:
        for index in range(len(op._examples)):
            run.run_example(index)
    report = run.report(bool(fallbacks))
    return attrs.evolve(report, kernels=run.counts.cases, dtypes=run.coverage.ways)


def run_backward_kernels(context: Context, options: Options) -> tuple[CheckResult, ...]:
    """Check every backward kernel that a backend has, and gather the results by check."""
    options = attrs.evolve(options, checks=frozenset({"backward", "concurrency"}))
    ops = [op for op in map(get_op, list_ops()) if may_have_kernel(op, backend_of(context))]
    return tuple(
        CheckResult(
            results[0].check,
            sum(result.cases for result in results),
            tuple(failure for result in results for failure in result.failures),
        )
        for results in zip(*(run_op(op, context, options).results for op in ops), strict=True)
    )


def run_backend(
    context: Context, options: Options | None = None, before_case: BeforeCase | None = None
) -> Report:
    """Run `BACKEND_CHECKS` on the backend of a context."""
    options = options or Options()
    tally = Tally(BACKEND_ITSELF, context, options, BACKEND_CHECKS)
    with neutral():
        for check in tally.failures:
            rig = Rig(context, options, partial(before_case or (lambda check, case: None), check))
            for case, run in _backend.CASES[check](rig):
                dtype = dtype_of(case)
                if not (options.selects(case) and tally.is_open(check, dtype)):
                    continue
                rig.case = case
                rig.tick()
                try:
                    run()
                except NotApplicable as error:
                    if isinstance(error, NoRoom):
                        tally.skip(check, case, error)
                    continue
                except Fault as fault:
                    tally.fail(check, case, fault.cause, fault.detail, dtype)
                except Exception as error:
                    tally.fail(check, case, *diagnose.raised(error), dtype)
                tally.cases[check] += 1
    return tally.report("native" if tally.cases else "not run")
