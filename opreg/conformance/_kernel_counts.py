"""Counting the cases in which an op's own kernels really run, and noting in which dtypes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from opreg._backward import needs
from opreg.backend import Backend, Call, Kernel
from opreg.conformance._results import How
from opreg.conformance._trial import Trial
from opreg.core import kernels
from opreg.core.op import Op
from opreg.rules import holds


def _unbind(op: Op[..., Any]) -> None:
    for member in op._family or [op]:
        member._steps.clear()


class KernelCounts:
    """`cases` has an entry for each op that has a kernel of its own on the backend."""

    def __init__(self, op: Op[..., Any], backend: Backend) -> None:
        self.backend = backend
        self.ops = {op.name: op} if kernels.may_have_kernel(op, backend) else {}
        if needs.may_have_kernel(op, backend):
            self.ops[op.backward.name] = op.backward
        self.cases = dict.fromkeys(self.ops, 0)
        self.ran: set[str] = set()

    def _telling(self, kernel: Kernel, call: Call) -> Kernel:
        def run(*buffers: Any) -> Any:
            self.ran.add(call.name)
            return kernel(*buffers)

        return run if call.context.device_type == self.backend.device_type else kernel

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Have kernels tell when they run. Only calls that are bound in here pay for that."""
        for op in self.ops.values():
            op._watchers.append(self._telling)
            _unbind(op)
        try:
            yield
        finally:
            for op in self.ops.values():
                op._watchers.remove(self._telling)
                _unbind(op)

    @contextlib.contextmanager
    def case(self) -> Iterator[None]:
        self.ran.clear()
        yield
        for name in self.cases:
            self.cases[name] += name in self.ran

    def unused(self) -> list[str]:
        """Say why each kernel that never ran did not."""
        causes = []
        for name in (name for name, count in self.cases.items() if not count):
            if (
                name not in self.backend.kernels()
                and self.backend.name not in self.ops[name]._kernels
            ):
                continue  # It was only on offer to `compile`.
            limit = self.ops[name]._kernels.get(self.backend.name, (None, None))[1]
            why = (
                f"no case fits its dtypes={list(map(str, limit.dtypes))}; list every "
                "floating-point dtype that one call holds"
                if limit
                else "the backend declined each, or none got that far; accept a small call"
            )
            causes.append(
                f"the kernel of {name} for {self.backend.name} ran in no case, so nothing checks "
                f"it: {why}, or add an example that it takes"
            )
        return causes


class Coverage:
    """`ways` has the dtypes in which an op ran on the device.

    One trip to the host makes a dtype a fallback, and else one call of the kernel makes it native.
    """

    def __init__(self, counts: KernelCounts) -> None:
        self.ways: dict[str, How] = {}
        self._counts = counts

    @contextlib.contextmanager
    def case(self, trial: Trial) -> Iterator[None]:
        trips = _trips()
        yield
        if "forward" not in vars(trial):
            return
        # What the kernel sees, after any cast. An op with no input is known by its result.
        seen = trial.cast(trial.arrays)
        first = [*(seen[i] for i in trial.example.data), *trial.naive][0].dtype
        # Those are the CPU's dtypes. A device that lacks its indices or keys has them as int32.
        dtype = "int32" if first.kind in "iu" and not holds(first, trial.context) else first.name
        if dtype not in self.ways:
            is_whole = trial.step(trial.context).kernel is not None
            is_whole &= trial.op.is_primitive or not self._counts.backend._compiles
            self.ways[dtype] = "native" if is_whole else "decomposed"
        if _trips() > trips:
            self.ways[dtype] = "host fallback"
        elif self.ways[dtype] == "decomposed" and trial.op.name in self._counts.ran:
            self.ways[dtype] = "native"


def _trips() -> int:
    return sum(counts.total() for counts in kernels._fallback_counts)
