"""Single ops in C, for eager calls that are large enough to repay compiling once per machine."""

from collections.abc import Sequence
from functools import cache

from opreg.backend import Call, Spec
from opreg.codegen import Group, Routine, Run, Task, elementwise_group
from opreg.errors import DeviceError
from opreg.extend import Layout
from opreg_cpu_numpy.compiled import linker
from opreg_cpu_numpy.table import Array, Kernel


def kernel_for(call: Call, on_numpy: Kernel) -> Kernel:
    compiler = linker.start()
    if isinstance(compiler, DeviceError):
        return on_numpy
    specs = tuple(spec for spec in call.inputs if spec)
    if call.name in ("matmul", "linear"):
        return _product(compiler, call, specs[:2]) if compiler.runtime.blas else on_numpy
    group = elementwise_group(call)
    if group is None:
        run = _linked(compiler, Routine(call, tuple(Layout.whole(s.shape) for s in specs)), call)
        return lambda *arrays: run(*arrays[: len(specs)])[0]
    loop = _linked(compiler, group, call)
    if len(specs) == 1:
        return lambda x: loop(x)[0]
    # Both round alike, and only NumPy reads a strided or broadcast array without copying it.
    return lambda x, y: (
        loop(x, y)[0] if x.flags.c_contiguous and y.flags.c_contiguous else on_numpy(x, y)
    )


def _linked(compiler: linker.CLinker, work: Group | Routine, call: Call) -> Kernel:
    specs = tuple(spec for spec in call.inputs if spec)
    task = Task(work, tuple(range(len(specs))), (len(specs),))
    return compiler.link(Run((task,), specs, call.outputs or (), (), {}))


def _product(compiler: linker.CLinker, call: Call, operands: Sequence[Spec]) -> Kernel:
    left, right = (spec.shape for spec in operands)
    shapes = (left, right[::-1] if call.name == "linear" else right)
    product = Call("matmul", tuple(operands), call.outputs, {}, call.context)

    @cache
    def variant(*by_columns: bool) -> Kernel:
        layouts = (
            Layout.whole(shape[::-1]).transposed((1, 0)) if flag else Layout.whole(shape)
            for shape, flag in zip(shapes, by_columns, strict=True)
        )
        return _linked(compiler, Routine(product, tuple(layouts)), product)

    def matmul(a: Array, b: Array) -> Array:
        flip_a, flip_b = a.flags.f_contiguous, b.flags.f_contiguous
        result: Array = variant(flip_a, flip_b)(a.T if flip_a else a, b.T if flip_b else b)[0]
        return result

    def linear(x: Array, weight: Array, bias: Array | None) -> Array:
        result = matmul(x, weight.T)
        if bias is not None:
            result += bias
        return result

    return matmul if call.name == "matmul" else linear
