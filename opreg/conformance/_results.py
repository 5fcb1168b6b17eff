"""What a conformance run is asked for, and what it finds. Every record pickles."""

from __future__ import annotations

import fnmatch
import re
import shlex
import textwrap
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import attrs

from opreg._precision import Precision
from opreg.core.dtypes import DTYPES
from opreg.core.state import current
from opreg.errors import ArgumentError

CHECKS: Mapping[str, str] = {
    "examples": "the op has examples, they run, and they reach each of its kernels",
    "values": "results equal the definition's, computed in float64",
    "shape": "results have the shapes that the shape rule states",
    "dtype": "results have the dtypes that the dtype rule states",
    "refusal": "what the op refuses on the CPU, it refuses in the same way here",
    "context": "outputs and gradients stay on the inputs' device, with no trip through the host",
    "gradient": "gradients equal finite differences of the definition",
    "second_order": "gradients of gradients equal finite differences of the gradient",
    "gradient_precision": "gradients in low precision equal those in float64",
    "gradient_dtype": "each gradient has its input's dtype and shape, with mixed dtypes too",
    "multi_output": "outputs come in order, and each may be used alone or left unused",
    "grad_req": 'grad_req="add" accumulates, and "write" overwrites',
    "backward": "a backward kernel, and the residuals that are saved for it, equal the definition",
    "hybridize": "a cached graph, fused or not, gives the values and gradients of eager calls",
    "forward_mode": "forward-mode derivatives agree with the gradient",
    "batching": "a batch under vmap gives the values and gradients that a loop gives",
    "decomposition": "a composite's kernel and its own gradient equal its body's",
    "purity": "inputs and heads stay, no output is shared, unwritten or leaked, and calls repeat",
    "concurrency": "calls from several threads at once agree with calls made one by one",
}

BACKEND_CHECKS: Mapping[str, str] = {
    "primitives": "every required primitive has a kernel",
    "transfer": "arrays of every dtype reach each device and come back bit for bit",
    "devices": "buffers tell their shape, dtype and device, and devices that are absent refuse",
    "synchronize": "synchronize returns only when the device's work is done",
    "ordering": "kernels, transfers and writes wait for the work that they depend on",
    "writes": "a write changes the elements that it names, and no other array",
    "leaks": "no transfer or kernel leaves memory behind on each call",
    "fusion": "fused groups give the values and gradients that their ops give one by one",
    "precision": "products keep the digits that opreg.matmul_precision leaves them",
    "addressing": "indices and offsets past 32 bits reach the right elements",
}

BACKEND_ITSELF = "(backend)"
"""Stands for the op's name in the report of a backend's own checks."""

NETWORK_CHECKS: Mapping[str, str] = {
    "training": "three small networks take the same training steps as on the CPU",
}

MODEL_CHECKS: Mapping[str, str] = {
    "model": "the model can be loaded and traced, and runs on the CPU",
    "support": "the device has every kernel and dtype that the model needs",
    "nodes": "each node gives the definition's results for the values that it has in the model",
    "node_gradients": "and the definition's gradients, for the head that it has in the model",
    "plan": "so does each kernel and fused group of the compiled model, forward and backward",
}

THE_NETWORKS, USERS_MODEL = "(networks)", "(model)"

NOT_OPS: Mapping[str, Mapping[str, str]] = {
    BACKEND_ITSELF: BACKEND_CHECKS,
    THE_NETWORKS: NETWORK_CHECKS,
    USERS_MODEL: MODEL_CHECKS,
}
"""What has a report as an op does, with its checks."""

ALL_CHECKS = (*CHECKS, *(check for own in NOT_OPS.values() for check in own))

EVERY_CASE = "all"
"""Stands for the case of a failure that only a whole run shows."""

CRASHED, HUNG = "crashed: ", "hung: "
"""How the cause starts if a case took its process down."""

How: TypeAlias = Literal["native", "decomposed", "host fallback", "unsupported", "not run"]
Level: TypeAlias = Literal["standard", "deep"]
Status: TypeAlias = Literal["passed", "failed", "not run"]

PRODUCT_EPSILONS: Mapping[Precision, float] = {"float32": 0.0, "tf32": 2**-10, "bfloat16": 2**-7}
"""How far a matrix product may round its float32 operands before it multiplies them."""


def coarser(*precisions: str) -> Precision:
    return next(x for x in reversed(get_args(Precision)) if x in precisions)  # type: ignore[no-any-return]


MOST_FAILURES = 3
"""Of one check in one dtype, told in full: more would say the same, and take long to diagnose."""


def matches(pattern: str | None, name: str | None) -> bool:
    """Match a name to a pattern with `*` and `?`, in any letter case. None matches everything."""
    if pattern is None or name is None:
        return pattern is None
    return fnmatch.fnmatchcase(name.casefold(), pattern.casefold().replace("[", "[[]"))


def dtype_of(case: str) -> str | None:
    """Give the first dtype that a case's id names."""
    names = {dtype.name for dtype in DTYPES}
    return next((part for part in re.split("[/+]", case) if part in names), None)


def _one_case(case: str | None) -> str | None:
    return None if case == EVERY_CASE else case


@attrs.frozen
class Tolerance:
    """A factor on the allowed error, for the checks, dtypes and cases that match."""

    scale: float
    check: str | None = None
    dtype: str | None = None
    case: str | None = None


@attrs.frozen
class Options:
    """What to run. A case is the same whatever else is selected, so any one can be replayed."""

    seed: int = 0
    checks: frozenset[str] | None = None
    case: str | None = attrs.field(default=None, converter=_one_case)
    """Run only the case of this id."""
    skip: frozenset[str] = frozenset()
    """Ids of cases to leave out, such as those that have crashed."""
    tolerances: tuple[Tolerance, ...] = ()
    level: Level = attrs.field(default="standard")
    matmul_precision: Precision = attrs.field(default="float32")
    excused: tuple[str, ...] = ()
    """Patterns of the cases that are expected to fail, and so never end a check early."""
    exhaustive: bool = False
    """Go on past `MOST_FAILURES`. Under a baseline, a new fault could else hide behind old ones."""

    @level.validator
    def _check_level(self, _: object, level: object) -> None:
        if level not in get_args(Level):
            raise ArgumentError(f'level is "standard" or "deep", not {level!r}')

    @matmul_precision.validator
    def _check_precision(self, _: object, precision: object) -> None:
        if precision not in get_args(Precision):
            known = ", ".join(get_args(Precision))
            raise ArgumentError(f"matmul_precision is one of {known}, not {precision!r}")

    def __attrs_post_init__(self) -> None:
        in_force = coarser(self.matmul_precision, current().precision)
        object.__setattr__(self, "matmul_precision", in_force)
        if self.case is not None:  # That level has every case.
            object.__setattr__(self, "level", "deep")

    def wants(self, check: str) -> bool:
        return self.checks is None or check in self.checks

    def selects(self, case: str) -> bool:
        return self.case in (None, case) and case not in self.skip

    def excuses(self, case: str) -> bool:
        return any(matches(pattern, case) for pattern in self.excused)

    def scale(self, check: str, dtype: str, case: str) -> float:
        """Return the largest factor that applies."""
        scales = [
            tolerance.scale
            for tolerance in self.tolerances
            if matches(tolerance.check, check)
            and matches(tolerance.dtype, dtype)
            and matches(tolerance.case, case)
        ]
        return max(scales, default=1.0)


@attrs.frozen
class Failure:
    """One check that failed on one case."""

    op: str
    backend: str
    check: str
    case: str
    """The id that replays the case, such as "0/float32/large"."""
    cause: str
    """The likely cause, on one line."""
    detail: str = ""
    """The call, and a small part of its input with expected beside actual."""
    dtype: str | None = None
    seed: int = 0

    @property
    def replay(self) -> str:
        """The shell command that runs this case alone."""
        words = ["opreg", "conformance", "--backend", self.backend]
        if self.op not in NOT_OPS and self.check not in MODEL_CHECKS:
            words += ["--op", self.op]
        if self.case != EVERY_CASE:
            words += ["--check", self.check, "--case", self.case]
        return shlex.join([*words, "--seed", str(self.seed)])

    def __str__(self) -> str:
        body = "\n".join(filter(None, [self.detail, f"replay: {self.replay}"]))
        title = f"{self.op} on {self.backend}: {self.check} failed: {self.cause}"
        return f"{title}\n{textwrap.indent(body, '    ')}"


@attrs.frozen
class CheckResult:
    """How one check went. With no cases it did not apply, as `gradient` to `argmax`."""

    check: str
    cases: int
    failures: tuple[Failure, ...] = ()

    @property
    def status(self) -> Status:
        return "failed" if self.failures else "passed" if self.cases else "not run"


@attrs.frozen
class Skip:
    """A case that was left out for lack of memory."""

    check: str
    case: str
    reason: str


@attrs.frozen(repr=False)
class Report:
    """What conformance found for one op on one context. True if `ok`; print it to read it."""

    op: str
    backend: str
    context: str
    how: How
    results: tuple[CheckResult, ...]
    """One for each selected check, in the order of `CHECKS`."""
    seed: int = 0
    seconds: float = 0.0
    reason: str = ""
    """Why the op is unsupported or was not run."""
    skipped: tuple[Skip, ...] = ()
    """The cases that were left out for lack of memory."""
    kernels: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    """How many cases ran each kernel that the op has on this backend, by the name of its op."""
    dtypes: Mapping[str, How] = attrs.field(factory=dict, hash=False)
    """The dtypes in which the op ran on the device, and how it ran in each."""
    matmul_precision: Precision = "float32"
    """What matrix products of float32 were held to."""
    _named_cases: tuple[str, ...] = attrs.field(default=(), alias="_named_cases")
    """The cases that were tried, of those that a manifest expects to fail."""

    @property
    def failures(self) -> list[Failure]:
        return [failure for result in self.results for failure in result.failures]

    @property
    def ok(self) -> bool:
        """True if something ran and nothing failed."""
        return not self.failures and any(result.cases for result in self.results)

    def _kernel_lines(self) -> list[str]:
        return [f"the kernel of {op} ran in {n} case(s)" for op, n in self.kernels.items()]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        skips = (f"skipped {skip.check} {skip.case}: {skip.reason}" for skip in self.skipped)
        return "\n".join([self._outcome(), *skips])

    def _outcome(self) -> str:
        ran = [result for result in self.results if result.status != "not run"]
        failed = [result for result in ran if result.failures]
        held = f", products held to {self.matmul_precision}" * (self.matmul_precision != "float32")
        title = f"{self.op} on {self.context} ({self.backend}, {self.how}{held})"
        if not ran:
            return f"{title}: nothing ran" + (f": {self.reason}" if self.reason else "")
        counts = "".join(f"\n  {line}" for line in self._kernel_lines())
        if not failed:
            cases = sum(result.cases for result in ran)
            return f"{title}: passed {len(ran)} checks on {cases} cases{counts}"
        lines = [f"{title}: failed {len(failed)} of {len(ran)} checks{counts}"]
        for first, *others in (result.failures for result in failed):
            lines.append(str(first))
            if others:
                lines.append(f"    also fails: {', '.join(other.case for other in others)}")
        return "\n".join(lines)

    __repr__ = __str__
