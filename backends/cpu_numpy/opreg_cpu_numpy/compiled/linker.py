"""Turning a run of tasks into one call of the C runtime."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from opreg.backend import Call
from opreg.codegen import Group, Linker, Run, Source, c_library, render_c
from opreg.errors import DeviceError
from opreg_cpu_numpy.compiled import arena, routines, toolchain
from opreg_cpu_numpy.compiled.runtime import Runtime, address_of
from opreg_cpu_numpy.table import Kernel

_LONG_RUN = 200_000  # The cost from which a run is worth giving up the interpreter lock for.
_LIBRARY_TEXT = 6000  # About how much source is worth a compiler process of its own.


class CLinker(Linker):
    max_ops = 160

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._functions: dict[str, int] = {}
        self._compiling = threading.Lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._compiling = threading.Lock()

    def has_routine(self, call: Call) -> bool:
        return self.runtime.has_blas and routines.has_routine(call)

    def source(self, group: Group) -> str:
        return render_c(group).text

    def _load(self, sources: Iterable[Source]) -> None:
        with self._compiling:
            missing = {s.name: s.text for s in sources if s.name not in self._functions}
            count = min(sum(map(len, missing.values())) // _LIBRARY_TEXT + 1, os.cpu_count() or 1)
            names = sorted(missing, key=lambda name: (len(missing[name]), name))
            batches = [names[i::count] for i in range(min(count, len(names)))]

            def load(batch: list[str]) -> None:
                library = self.runtime.toolchain.load(c_library(missing[name] for name in batch))
                self._functions.update({name: address_of(library, name) for name in batch})

            with ThreadPoolExecutor(count) as pool:
                list((pool.map if len(batches) > 1 else map)(load, batches))

    def link(self, run: Run) -> Kernel:
        sources = {id(t): render_c(t.work) for t in run.tasks if isinstance(t.work, Group)}
        if any(source.name not in self._functions for source in sources.values()):
            self._load(sources.values())
        specs = (*run.inputs, *run.outputs, *run.scratch)
        block = len(run.inputs) + len(run.outputs)
        sizes = {n: spec.size * spec.dtype.itemsize for n, spec in enumerate(run.scratch, block)}
        starts, scratch_bytes = arena.place(sizes, [t.reads + t.writes for t in run.tasks])
        code, total_cost = [], 0
        for task in run.tasks:
            work, buffers = task.work, task.reads + task.writes
            if isinstance(work, Group):
                source = sources[id(task)]
                function, cost = self._functions[source.name], source.size
                arguments = list(source.arguments)
                offsets = [access.offset for access in (*work.inputs, *work.outputs)]
            else:
                name, arguments, cost = routines.arguments_of(work)
                function = address_of(self.runtime.library, name)
                offsets = [layout.offset for layout in work.layouts] + [0] * len(task.writes)
            code += [function, len(buffers), len(arguments)]
            for n, offset in zip(buffers, offsets, strict=True):
                code += [min(n, block), starts.get(n, 0) + offset * specs[n].dtype.itemsize]
            code += arguments
            total_cost += cost
        widest = max(len(task.reads + task.writes) for task in run.tasks)
        header = [len(run.inputs), len(run.outputs), len(run.tasks), widest, scratch_bytes]
        reuse = [run.reuse.get(position, -1) for position in range(len(run.outputs))]
        return self.runtime.function([*header, total_cost > _LONG_RUN, *reuse, *code], run.outputs)


def start() -> CLinker | DeviceError:
    """Return the linker, or the reason why graphs must run on NumPy."""
    failure = DeviceError()
    try:
        for candidate in toolchain.candidates():
            try:
                return CLinker(Runtime(candidate))
            except DeviceError as error:
                failure = error
    except DeviceError as error:
        return error
    return failure
