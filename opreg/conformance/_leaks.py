"""Memory that calls leave behind.

A pool, a cache or a late free makes memory grow for a while. A leak makes it grow for as long as
the calls go on, so a suspect is followed for thousands of calls or hundreds of megabytes.

Three counts are watched: the backend's `memory`, the host memory that Python and NumPy hold, and
the process's size.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import threading
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy

from opreg._backward.needs import may_have_kernel
from opreg._memory import memory_of
from opreg.conformance import _narrow
from opreg.conformance._example import Example
from opreg.conformance._faults import Fault
from opreg.conformance._fusion.recipe import compiled
from opreg.conformance._rig import Cases, Rig, granted, joins_ops
from opreg.conformance._room import amount
from opreg.conformance._trial import Trial
from opreg.core import host, kernels
from opreg.core.context import Context, cpu
from opreg.core.dtypes import FLOAT32
from opreg.core.op import Op
from opreg.core.registry import backend_of, builtin, get_op, list_ops

_FIRST_CALLS, _MOST_CALLS, _MOST_BYTES = 16, 2048, 512 << 20
_SHAPE = (255, 259)
_CACHED_SHAPES = 4200  # More than opreg keeps bound kernels for.
# Bytes a call. On the host a little may be a log of calls, and the process's pages tell even less.
_ON_A_DEVICE, _IN_PYTHON, _IN_THE_PROCESS = 16, 160, 8192
_tracing = threading.Lock()

_Gauges = dict[str, tuple[Callable[[], int], int]]


@contextlib.contextmanager
def _gauges(devices: Sequence[Context]) -> Iterator[_Gauges]:
    """Give ways to count bytes. The host's serve a backend that cannot count its own."""

    def in_use(context: Context) -> int:
        found = memory_of(context)
        return found.in_use if found else 0

    gauges: _Gauges = {
        f"the memory in use on {device}": (partial(in_use, device), _ON_A_DEVICE)
        for device in devices
        if device.device_type != "cpu"
    }
    gauges["the host's memory"] = (lambda: tracemalloc.get_traced_memory()[0], _IN_PYTHON)
    gauges["the process's memory"] = (partial(in_use, cpu()), _IN_THE_PROCESS)
    with _tracing, contextlib.ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        yield gauges


def require_no_leak(
    what: str,
    call: Callable[[], object],
    devices: Sequence[Context],
    tick: Callable[[], None],
    filling: int = 4,
) -> None:
    """The first `filling` calls may fill caches. They are traced, or no eviction would count."""

    def after(calls: int, gauges: _Gauges, collect: bool = False) -> dict[str, int]:
        for _ in range(calls):
            tick()
            call()
        for device in devices:
            backend_of(device).synchronize(device.device_id)
        if collect:
            gc.collect()
        return {name: read() for name, (read, _) in gauges.items()}

    def growing(old: dict[str, int], new: dict[str, int], calls: int) -> _Gauges:
        return {
            name: gauges[name] for name in new if new[name] - old[name] >= calls * gauges[name][1]
        }

    granted(lambda: after(2, {}))
    with _gauges(devices) as gauges:
        # Collecting is slow, so it waits until something has grown.
        suspects = growing(after(filling, gauges), after(_FIRST_CALLS, gauges), _FIRST_CALLS)
        if not suspects:
            return
        start = old = after(0, suspects, collect=True)
        done = 0
        while done < _MOST_CALLS and max(old[name] - start[name] for name in old) < _MOST_BYTES:
            calls = min(max(done, 2 * _FIRST_CALLS), _MOST_CALLS // 4)
            new = after(calls, suspects, collect=True)
            suspects = growing(old, new, calls)
            if not suspects:
                return
            old, done = {name: new[name] for name in suspects}, done + calls
    name = next(iter(suspects))
    each = amount(round((old[name] - start[name]) / done))
    raise Fault(
        f"{what} leaks: {name} grows by {each} a call",
        f"it was still growing after {done} calls, whose results had all been dropped",
    )


def check_op(trial: Trial) -> None:
    example, case = trial.example, trial.case
    is_first = (
        not example.index and case.dtypes == example.case(case.variant, example.main[0]).dtypes
    )
    if case.variant.name in ("example", "large") and (is_first or trial.options.level == "deep"):
        _check_kernel(trial, lambda: None)


def _check_kernel(trial: Trial, tick: Callable[[], None]) -> None:
    """Look for a leak in an op's own kernels. What a body calls has checks of its own."""
    inputs, name = trial.forward.inputs, trial.op.name
    if trial.step(trial.context).how in ("native", "declared"):
        require_no_leak(f"the kernel of {name}", lambda: trial.call(*inputs), [trial.context], tick)
    if may_have_kernel(trial.op, backend_of(trial.context)) and trial.has_gradient:
        run = trial.record()
        backward = partial(run.backward, retain_graph=True)
        require_no_leak(f"the backward pass of {name}", backward, [trial.context], tick)


def leaks(rig: Rig) -> Cases:
    if FLOAT32 not in rig.held():
        return
    numbers = numpy.ones(_SHAPE, FLOAT32)

    def run(what: str, prepare: Callable[..., Callable[[], object]], *devices: Context) -> None:
        call = granted(lambda: prepare(-rig.upload(numbers, devices[0])))
        require_no_leak(what, call, devices, rig.tick)

    def fused(x: object) -> Callable[[], object]:
        return partial(compiled(lambda x: (x * x - x)[::-1] * x), x)

    def kernel(op: Op[..., object]) -> None:
        def first_case() -> Trial:
            example = Example(op, 0)
            _narrow.fit(example, rig.context)
            trial = Trial(example.case(example.base, None), rig.context, rig.options)
            trial.forward  # noqa: B018
            return trial

        _check_kernel(granted(first_case), rig.tick)

    def with_new_shapes(name: str, count: int) -> None:
        """Training on sequences meets new shapes for ever, so a cache by shape needs a bound."""
        shapes = ((1 + n % 19, 1 + n // 19 % 19, 1 + n // 361) for n in itertools.count())

        def call() -> object:
            x = rig.upload(numpy.ones(next(shapes), FLOAT32))
            return builtin[name](*[x, x.mT][:count])

        what = f"{name} on ever new shapes"
        require_no_leak(what, call, [rig.context], rig.tick, _CACHED_SHAPES)

    for name, count in (("exp", 1), ("reduce_sum", 1), ("batch_matmul", 2)) if rig.is_deep else ():
        yield f"shapes-{name}", partial(with_new_shapes, name, count)
    for device in dict.fromkeys([rig.context, rig.devices(FLOAT32)[-1]]):
        steps: dict[str, tuple[str, Callable[..., Callable[[], object]]]] = {
            "upload": ("an upload", lambda x: partial(rig.upload, numbers, x.context)),
            "download": ("a download", lambda x: partial(host.read, x)),
            "write": ("a write", lambda x: partial(x.__setitem__, slice(1, None), -x[1:])),
        }
        if joins_ops(device):
            steps["fused"] = ("a fused group", fused)
        for name, (what, prepare) in steps.items():
            yield f"{name}-on{device.device_id}", partial(run, what, prepare, device)
    for source, target in rig.routes(FLOAT32):
        what, name = f"a copy from {source} to {target}", f"{source.device_id}to{target.device_id}"
        copy = partial(lambda target, x: partial(x.as_in_context, target), target)
        yield f"copy-{name}", partial(run, what, copy, source, target)
    for op in map(get_op, list_ops()):
        if op._examples and kernels.may_have_kernel(op, rig.backend):
            yield f"kernel-{op.name}", partial(kernel, op)
