"""Large calls in half precision, which NumPy would convert one element at a time."""

from collections.abc import Callable

import attrs

from opreg.backend import Call, Spec
from opreg_cpu_numpy.kernels.reductions import is_long_product
from opreg_cpu_numpy.table import IN_C, NEVER, Array, Kernel

_HALVES = frozenset("eE")


def is_large(call: Call) -> bool:
    least = IN_C.get(call.name, NEVER).half
    if least is None:
        return False
    specs = [spec for spec in (*call.inputs, *(call.outputs or ())) if spec]
    dtypes = {spec.dtype.char for spec in specs} - {"f" if call.name == "astype" else "?"}
    if len(dtypes) != 1 or not dtypes <= _HALVES:
        return False
    if call.name == "matmul" and is_long_product(call):
        return False
    return all(spec.size for spec in specs) and max(spec.size for spec in specs) >= least


def kernel_for(
    call: Call, select: Callable[[Call], Kernel | None], in_c: Callable[[Call, Kernel], Kernel]
) -> Kernel | None:
    """Convert inside a loop in C, or else around the kernel for float32."""

    def cast(source: Spec, target: Spec) -> Kernel:
        def on_numpy(x: Array) -> Array:
            return x.astype(target.dtype, copy=False)

        own = Call("astype", (source,), (target,), {"dtype": target.dtype}, call.context)
        return in_c(own, on_numpy) if is_large(own) else on_numpy

    def wide(spec: Spec) -> Spec:
        return spec if spec.dtype.char == "?" else Spec(spec.shape, "float32", spec.context)

    (output,), first = call.outputs or (), call.inputs[0]
    if call.name == "astype" and first:
        return cast(first, output)
    inputs = tuple(spec and wide(spec) for spec in call.inputs)
    kernel = select(attrs.evolve(call, inputs=inputs, outputs=(wide(output),)))
    if kernel is None:
        return None
    casts = [cast(spec, wide(spec)) if spec else None for spec in call.inputs]
    narrow = cast(wide(output), output)

    def widened(*arrays: Array) -> Array:
        given = (widen(x) if widen else x for widen, x in zip(casts, arrays, strict=True))
        result: Array = narrow(kernel(*given))
        return result

    return in_c(call, widened)
