"""A graph as straight-line code: kernels called in order, with no dispatch between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opreg.codegen import Fuser, Group, Linker, Run, Task
from opreg.core import host
from opreg.core.backend import Buffer, Kernel
from opreg.core.context import Context
from opreg.core.errors import TraceError
from opreg.core.layout import Layout
from opreg.core.resolve import Step
from opreg.core.state import current, quiet
from opreg.graph import passes, script
from opreg.graph.ir import Kind, Node
from opreg.graph.jobs import Job, jobs_of
from opreg.graph.schedule import Schedule


class Plan:
    """Computes `outputs` from buffers for `leaves`. All of a call's memory is that call's own."""

    def __init__(
        self,
        leaves: Sequence[Node],
        outputs: Sequence[Node],
        fuser_of: Callable[[Context], Fuser | None],
    ) -> None:
        known = set(leaves)
        self._leaves = leaves
        self._fuser_of = fuser_of
        self._outputs = passes.optimize(outputs, known)
        schedule = Schedule(self._outputs, known, fuser_of)
        if any(node.kind is Kind.INPUT and node not in known for node in schedule.nodes):
            raise TraceError(
                "a gradient rule used an array from outside that its first trace did not; "
                "pass that array as an input"
            )
        self._jobs = jobs_of(schedule, known)
        self._constants = {
            node: host.upload(node.detail, node.spec)
            for node in schedule.nodes
            if node.kind is Kind.CONSTANT
        }
        self._last_read = {node: i for i, job in enumerate(self._jobs) for node in job.reads}
        self._last_read.update(dict.fromkeys(self._outputs, len(self._jobs)))
        self._run = self._build({}, profiled=False)
        self._reusing: Kernel | None = None

    def __call__(self, buffers: Sequence[Buffer], reuse: bool = False) -> Sequence[Buffer]:
        profile = current().profile
        if profile is not None:
            return self._build({}, profiled=True)(*buffers)  # type: ignore[no-any-return]
        results: Sequence[Buffer] = quiet().run(self._reusing if reuse else self._run, *buffers)  # type: ignore[arg-type]
        return results

    def allow_reuse(self, pairs: Mapping[int, int]) -> bool:
        """Prepare to write some outputs over leaves, by position; say whether that is possible.

        It is only if one last linked run makes all of them, since then nothing can fail between
        the first write and the last.
        """
        reuse = {self._outputs[output]: self._leaves[leaf] for output, leaf in pairs.items()}
        runs = self._runs(profiled=False)
        if not runs or len(reuse) < len(pairs) or not self._linker(self._jobs[-1]):
            return False
        # An earlier kernel may have returned a view of a leaf, and a caller may keep one.
        overwritten = set(reuse.values())
        earlier = {node for job in self._jobs[: runs[-1][0]] for node in job.reads}
        made = {node: i for i in runs[-1] for node in self._jobs[i].writes}
        shared = len(set(self._outputs)) < len(self._outputs)
        if shared or not overwritten.isdisjoint((*earlier, *self._outputs)):
            return False
        if not all(n in made and self._can_overwrite(made[n], n, old) for n, old in reuse.items()):
            return False
        self._reusing = self._build(reuse, profiled=False)
        return True

    def _can_overwrite(self, position: int, new: Node, old: Node) -> bool:
        job = self._jobs[position]
        if self._last_read.get(old, -1) > position or new.kind is not Kind.MAP:
            return False
        assert isinstance(job.work, Group)
        own = Layout.whole(old.spec.shape).broadcast(old.spec.shape).strides
        pairs = zip(job.reads, job.work.inputs, strict=True)
        return all(access[1:] == (own, 0) for node, access in pairs if node is old)

    def _linker(self, job: Job) -> Linker | None:
        fuser = None if isinstance(job.work, Step) else self._fuser_of(job.context)
        return fuser if isinstance(fuser, Linker) else None

    def _runs(self, profiled: bool) -> list[list[int]]:
        """Cut the jobs into what one call does: all that a linker can take in a row, or one."""
        runs: list[list[int]] = []
        for linker, group in itertools.groupby(
            range(len(self._jobs)), lambda i: self._linker(self._jobs[i])
        ):
            runs += [list(group)] if linker and not profiled else [[i] for i in group]
        return runs

    def _build(self, reuse: Mapping[Node, Node], profiled: bool) -> Kernel:
        lines = []
        begun: set[Node | None] = set()
        for run in self._runs(profiled):
            job = self._jobs[run[0]]
            linker = self._linker(job)
            if linker is not None:
                line = self._linked(linker, run, reuse, begun)
            elif isinstance(job.work, Step):
                line = script.call_line(job.work, job.reads, job.writes)
            else:
                fuser = self._fuser_of(job.context)
                assert fuser is not None and isinstance(job.work, Group)
                line = script.Line(fuser.compile(job.work), job.reads, job.writes, several=True)
            if profiled:
                line = line._replace(kernel=partial(_measured, job, line.kernel), in_place=None)
            lines.append(line)
        return script.function_of(self._leaves, self._constants, lines, self._outputs)

    def _linked(
        self, linker: Linker, run: list[int], reuse: Mapping[Node, Node], begun: set[Any]
    ) -> script.Line:
        jobs = [self._jobs[i] for i in run]
        written: dict[Any, None] = {node: None for job in jobs for node in job.writes}
        read = {node: None for job in jobs for node in job.reads if node not in written}
        # The parts of a concat may be written by several runs, each into the first one's buffer.
        reuse = {n: reuse.get(n, n) for n in written if n in reuse or n in begun}
        begun.update(written)
        inputs = list(read | dict.fromkeys(reuse.values()))
        outputs = [node for node in written if self._last_read[node] > run[-1] or node in reuse]
        scratch = list(written.keys() - set(outputs))
        scratch.sort(key=lambda node: node.order)
        numbers = {node: i for i, node in enumerate((*inputs, *outputs, *scratch))}
        tasks = [
            Task(job.work, *(tuple(numbers[n] for n in nodes) for nodes in (job.reads, job.writes)))  # type: ignore[arg-type, index]
            for job in jobs
        ]
        specs = (tuple(node.spec for node in nodes) for nodes in (inputs, outputs, scratch))
        places = {outputs.index(new): inputs.index(old) for new, old in reuse.items()}
        return script.Line(linker.link(Run(tuple(tasks), *specs, places)), inputs, outputs, True)  # type: ignore[call-arg, arg-type]

    @property
    def sources(self) -> list[str]:
        groups = [job.work for job in self._jobs if isinstance(job.work, Group)]
        return [fuser.source(g) for g in groups if (fuser := self._fuser_of(g.context))]

    def describe(self) -> str:
        names: dict[Node | None, str] = {None: "_"}

        def listed(nodes: Sequence[Node | None]) -> str:
            return ", ".join(names.setdefault(node, f"%{len(names) - 1}") for node in nodes)

        lines = [f"inputs {listed(self._leaves)}"]
        for job in self._jobs:
            specs = ", ".join(str(node.spec) for node in job.writes if node)
            lines.append(f"{listed(job.writes)} = {job.name} of {listed(job.reads)}: {specs}")
        lines.append(f"return {listed(self._outputs)}")
        return "\n".join(f"  {line}" for line in lines)


def _measured(job: Job, kernel: Kernel, *buffers: Buffer) -> Any:
    profile = current().profile
    assert profile is not None
    return profile._measure(job.name, job.context, kernel, buffers)
