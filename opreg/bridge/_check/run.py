"""Running the checks on a candidate, and reporting them."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, get_args

import attrs

from opreg._declaring import Example
from opreg.bridge._check import behaviour, gradients
from opreg.bridge._check.library import Library
from opreg.bridge._check.subject import Foreign, Subject
from opreg.bridge._check.trial import ForeignTrial
from opreg.conformance import _behaviour, _forward, _isolate
from opreg.conformance._engine import Tally, checks_for, neutral
from opreg.conformance._example import Case
from opreg.conformance._faults import Fault
from opreg.conformance._gradients import is_wide
from opreg.conformance._results import Failure, Level, Options, Report
from opreg.core.context import cpu
from opreg.core.dtypes import DTYPES, FLOAT64, as_dtype
from opreg.core.op import Domain
from opreg.errors import ArgumentError

_SHARED: Mapping[str, Callable[[ForeignTrial], None]] = {
    "examples": behaviour.check_example,
    "values": _forward.check_values,
    "shape": behaviour.check_results,
    "dtype": behaviour.check_results,
    "refusal": behaviour.check_refusal,
    "context": behaviour.check_results,
    "gradient": gradients.check_gradient,
    "second_order": gradients.check_second_order,
    "gradient_precision": gradients.check_gradient,
    "gradient_dtype": behaviour.check_gradient_dtype,
    "multi_output": gradients.check_outputs,
    "backward_twice": gradients.check_backward_twice,
    "forward_mode": gradients.check_forward_mode,
    "batching": behaviour.check_batching,
    "purity": behaviour.check_purity,
    "concurrency": _behaviour.check_concurrency,
}
_EXTREME = ("small", "huge", "tiny", "offset", "edges", "limits", "nan", "inf", "stray")


@attrs.frozen
class _Failure(Failure):
    level: Level = "standard"

    @property
    def replay(self) -> str:
        level = "" if self.level == "standard" else f", level={self.level!r}"
        return f"check_{self.backend}(..., case={self.case!r}, seed={self.seed}{level})"


class _Report(Report):
    """Its `reason` lists what was left unchecked, which a pass must not hide."""

    def __str__(self) -> str:
        notes = textwrap.indent(self.reason, "not checked: ")
        return f"{Report.__str__(attrs.evolve(self, reason=''))}\n{notes}".rstrip()

    __repr__ = __str__


def _planned(trial: ForeignTrial, checks: Iterable[str]) -> list[str]:
    """Say which checks a case is worth: those that the suite would run, and a few more."""
    case, variant, example = trial.case, trial.variant, trial.example
    usual = checks_for(case, cpu())
    main = case.dtypes == example.case(variant, example.main[0]).dtypes
    # Each dtype may have code of its own, so every gradient is checked in each.
    backward = bool(trial.wanted) and variant.values not in _EXTREME
    widest = is_wide(trial) or (main and FLOAT64 not in example.accepted)
    plain = variant.name in ("example", "odd")
    wanted = {
        "examples": variant.name == "example" and (main or bool(trial.subject.dtypes)),
        "context": True,
        "gradient": backward and widest,
        "second_order": "second_order" in usual or (backward and widest and plain),
        "gradient_precision": backward and not widest,
        "gradient_dtype": backward,
        "backward_twice": "grad_req" in usual,
        "batching": variant.name == "example" and widest,
        "concurrency": "concurrency" in usual,
        "abstract": variant.group != "values",
        "schema": variant.group != "values",
        "aliasing": True,
        "saved_tensors": backward and trial.is_example,
        "compile": main and plain,
        "modes": trial.is_example,
        "unwritten": True,
    }
    return [check for check in checks if wanted.get(check, check in usual)]


def _name_of(candidate: Any) -> str:
    named = getattr(candidate, "func", candidate)
    if getattr(named, "__name__", "") == "apply":
        named = getattr(named, "__self__", named)
    name = getattr(named, "__name__", None) or getattr(named, "_qualname", "<lambda>")
    return "candidate" if name == "<lambda>" else str(name)


class Checking:
    """One call of `check_torch` or `check_jax`, whose arguments are known to be good."""

    def __init__(
        self,
        library: Library,
        candidate: Callable[..., Any],
        reference: Callable[..., Any],
        *,
        examples: Iterable[Example],
        domain: Domain | None = None,
        dtypes: Iterable[Any] | None = None,
        differentiable: bool | Iterable[str] = True,
        level: Level = "standard",
        seed: int = 0,
        case: str | None = None,
    ) -> None:
        def refuse(problem: str) -> ArgumentError:
            return ArgumentError(f"check_{library.name}: {problem}")

        for role, function in (("candidate", candidate), ("reference", reference)):
            if not callable(function) or isinstance(function, type):
                hint = f"; pass {function.__name__}.apply" if hasattr(function, "backward") else ""
                raise refuse(f"the {role} must be a function of tensors, not {function!r}{hint}")
        given = list(examples) if isinstance(examples, Iterable) else []
        if not given or not all(isinstance(item, Example) for item in given):
            raise refuse("examples= takes a list such as [opreg.example((3, 4), dim=1)]")
        if level not in get_args(Level):
            raise refuse(f'level= is "standard" or "deep", not {level!r}')
        if not isinstance(domain or {}, Mapping):
            raise refuse('domain= takes a dict, as in {"x": (0, None)}')
        if not (isinstance(seed, int) and isinstance(case, str | None)):
            raise refuse('seed= takes an integer, and case= an id such as "0/float32/odd"')
        chosen = None
        if dtypes is not None:
            listed = (
                [dtypes] if isinstance(dtypes, str) or not isinstance(dtypes, Iterable) else dtypes
            )
            # PyTorch's dtypes are not NumPy's, but they print as "torch.float32".
            named = [str(d)[6:] if str(d).startswith("torch.") else d for d in listed]
            chosen = sorted(set(map(as_dtype, named)), key=DTYPES.index)
            if not chosen:
                raise refuse('dtypes= is empty; name one, as in ["float32"], or leave it out')
        if isinstance(differentiable, Iterable):
            differentiable = (
                [differentiable] if isinstance(differentiable, str) else [*differentiable]
            )
        else:
            differentiable = bool(differentiable)
        name = _name_of(candidate)
        self.subject = Subject(
            name, library, candidate, reference, domain or {}, chosen, differentiable
        )
        self.examples = [Foreign(self.subject, item, index) for index, item in enumerate(given)]
        inputs = sorted(set().union(*(example.names for example in self.examples)))
        for named_input in (
            *(domain or ()),
            *(() if isinstance(differentiable, bool) else differentiable),
        ):
            if named_input not in inputs:
                raise refuse(f"{named_input!r} is no input of the reference, which has {inputs}")
        self.checks = {**_SHARED, **library.checks}
        self.tally = Tally(name, cpu(), Options(seed, case=case, level=level), self.checks)
        self.tally.backend = library.name

    def trials(self) -> Iterator[ForeignTrial]:
        options = self.tally.options
        for example in self.examples:
            if options.case is None or options.case.startswith(f"{example.index}/"):
                example.survey()
                cases = [case for case in example.cases(options.level) if options.selects(case.id)]
                yield from (ForeignTrial(case, options) for case in cases)

    def _try(self, trial: ForeignTrial) -> None:
        checks, dtype = _planned(trial, self.checks), trial.case.label.partition("+")[0]
        for check in checks:
            if not self.tally.is_open(check, dtype):
                continue
            try:
                self.checks[check](trial)
            except Exception as error:
                fault = trial.explained(error)
                if not isinstance(fault, Fault):
                    continue
                when = _isolate.circumstance(trial.case, functools.partial(self._fails, check))
                if self.tally.blame(trial, fault, check, checks, when) != check:
                    continue
            self.tally.cases[check] += 1

    def _fails(self, check: str, case: Case) -> bool:
        trial = ForeignTrial(case, self.tally.options)
        try:
            self.checks[check](trial)
        except Exception as error:
            return isinstance(trial.explained(error), Fault)
        return False

    def run(self, until_failure: bool = False) -> Report:
        tally, library = self.tally, self.subject.library
        with neutral(), library.neutral():
            for trial in self.trials():
                self._try(trial)
                if until_failure and any(tally.failures.values()):
                    break
        if not (tally.cases["values"] or tally.cases["refusal"] or any(tally.failures.values())):
            chosen = tally.options.case
            why = "" if chosen is None else f": no case that both sides take has the id {chosen!r}"
            tally.fail("examples", chosen or "none", f"no case could run{why}")
        report = tally.report("native")
        results = tuple(
            attrs.evolve(
                result,
                failures=tuple(
                    _Failure(**attrs.asdict(failure), level=tally.options.level)
                    for failure in result.failures
                ),
            )
            for result in report.results
        )
        reason = "\n".join(f"{what}: {why}" for what, why in self.subject.notes.items())
        changes: Any = {"context": str(library.device), "results": results, "reason": reason}
        return _Report(**attrs.asdict(report, recurse=False) | changes)

    def as_tests(self) -> Callable[..., None]:
        import pytest

        run = functools.cache(self.run)  # The checks share their cases, so they run together.

        @pytest.mark.parametrize("check", list(self.checks))
        def test_conformance(check: str) -> None:
            report = run()
            (result,) = (result for result in report.results if result.check == check)
            if result.failures:
                pytest.fail("\n\n".join(map(str, result.failures[:3])), pytrace=False)
            if not result.cases:
                pytest.skip("the check does not apply to this op")

        return test_conformance
