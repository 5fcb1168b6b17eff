"""An op as a JAX primitive. Each of JAX's transforms turns its program into another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import jax
import numpy
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opreg._array import dlpack
from opreg._foreign import is_torch
from opreg.bridge._native.program import Like, Program, spread
from opreg.core.dtypes import as_dtype, is_inexact, result_type, scalar_dtype
from opreg.core.op import Op
from opreg.errors import ArgumentError, TraceError

# The last `saved` operands are results of the op, which only spare its gradient some work.
_run = Primitive("opreg")
_run.multiple_results = True


def _likes(arrays: Sequence[Any]) -> list[Like]:
    return [(tuple(x.shape), as_dtype(x.dtype)) for x in arrays]


def _split(operands: Sequence[Any], saved: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return operands[: len(operands) - saved], operands[len(operands) - saved :]


@_run.def_abstract_eval  # type: ignore[untyped-decorator]
def _abstract(*operands: Any, program: Program, saved: int) -> list[Any]:
    results = program.results(_likes(_split(operands, saved)[0]))
    if any(None in shape for shape, _ in results):
        raise TraceError(
            f"{program}: the size of its result depends on the data, so JAX cannot trace it"
        )
    return [jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(d)) for shape, d in results]


def _computed(*operands: Any, program: Program, saved: int) -> list[Any]:
    results = program.run(*_split(operands, saved))
    return [x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False) for x in results]


class _Lent:
    """JAX takes no capsule. It never writes to an array, so it may have the result's memory."""

    def __init__(self, array: Any) -> None:
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return dlpack.to_dlpack(self._array, stream=stream, copy=False)


@_run.def_impl  # type: ignore[untyped-decorator]
def _(*operands: Any, **parameters: Any) -> list[Any]:
    results = _computed(*map(jnp.asarray, operands), **parameters)
    return [jax.dlpack.from_dlpack(_Lent(x)) for x in results]


def _lowered(*operands: Any, program: Program, saved: int) -> Any:
    results = _abstract(*operands, program=program, saved=saved)

    def on_host(*arrays: Any) -> list[Any]:
        found = program.run(*_split(arrays, saved))
        return [numpy.asarray(x._buf, y.dtype) for x, y in zip(found, results, strict=True)]

    return jax.pure_callback(on_host, results, *operands)


mlir.register_lowering(_run, mlir.lower_fun(_lowered))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, program: Program, saved: int) -> Any:
    arrays = _split(operands, saved)[0]
    moved = program.varying(type(x) is not ad.Zero for x in tangents[: len(arrays)])
    is_plain = any(moved) and not (program.transforms or program.with_residuals)
    _, saves, residuals = program.facts(_likes(arrays)) if is_plain else (None, False, ())
    keeping = attrs.evolve(program, with_residuals=True) if residuals else program
    results = _run.bind(*operands, program=keeping, saved=saved)
    outputs = results[: len(results) - len(residuals)]
    smooth = tuple(any(moved) and is_inexact(as_dtype(x.dtype)) for x in outputs)
    kept = list(map(jax.lax.stop_gradient, results)) if saves else []
    given, push = (
        (*arrays, *itertools.compress(tangents, moved), *kept),
        program.then("push", moved),
    )
    found = _run.bind(*given, program=push, saved=len(kept)) if any(smooth) else ()
    return outputs, spread(found, smooth, map(_zero, outputs))


def _zero(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _transposed(heads: Sequence[Any], *operands: Any, program: Program, saved: int) -> list[Any]:
    arrays, kept = _split(operands, saved)
    wanted = tuple(map(ad.is_undefined_primal, arrays))
    used = tuple(type(head) is not ad.Zero for head in heads)
    if not any(used):
        return [None] * len(operands)
    last = program.transforms[-1] if program.transforms else None
    if last and last.kind == "push" and not any(wanted[: len(last.chosen)]):
        given, places = arrays[: len(last.chosen)], (False,) * len(last.chosen)
        places += (True,) * sum(last.chosen)
        smooth = tuple(is_inexact(dtype) for _, dtype in program.inner.results(_likes(given)))
        pull = program.inner.then("pull", last.chosen, tuple(map(bool, spread(used, smooth))))
    else:  # It is linear in the wanted arrays, so its gradient is the same at every point.
        pairs = zip(arrays, wanted, strict=True)
        given = [jnp.zeros(x.aval.shape, x.aval.dtype) if want else x for x, want in pairs]
        places, kept, pull = wanted, (), program.then("pull", wanted, used)
    # JAX's complex gradients are the conjugates of opreg's.
    conjugates = map(jnp.conj, itertools.compress(heads, used))
    found = _run.bind(*given, *conjugates, *kept, program=pull, saved=len(kept))
    grads = zip(spread(map(jnp.conj, found), places), wanted, strict=True)
    return [*(grad if want else None for grad, want in grads), *[None] * saved]


def _batched(operands: Sequence[Any], axes: Sequence[Any], *, program: Program, saved: int) -> Any:
    pairs = list(zip(_split(operands, saved)[0], axes, strict=False))
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = tuple(axis is not None for _, axis in pairs)
    batch = program.then("map", mapped) if any(mapped) else program
    results = _run.bind(*arrays, program=batch, saved=0)
    return results, [0 if any(mapped) else None] * len(results)


ad.primitive_jvps[_run] = _jvp
ad.primitive_transposes[_run] = _transposed
batching.primitive_batchers[_run] = _batched


def define(op: Op[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        inputs, attributes = op._signature.bind(args, kwargs)
        given = [x for x in inputs if x is not None]
        if any(map(is_torch, given)):
            raise ArgumentError(
                f"{op.name}: to_jax gave this function for JAX arrays, not PyTorch tensors; "
                "call an op on those through opreg.bridge.to_torch(op)"
            )
        dtypes = [as_dtype(x.dtype) for x in given if _number(op, x) is None]
        beside = result_type(*dtypes) if 0 < len(dtypes) < len(given) else None
        arrays = list(map(partial(_as_array, op, beside), given))
        program = Program(op, attributes, tuple(x is not None for x in inputs))
        outcome = program.facts(_likes(arrays)).outcome
        results = _run.bind(*arrays, program=program, saved=0)
        return tuple(results) if (outcome.several if outcome else len(results) > 1) else results[0]

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    return function


def _number(op: Op[..., Any], x: Any) -> Any:
    """Return a Python number of the kind that `x` stands for, or None if its dtype is its own."""
    if not hasattr(x, "dtype"):
        return x
    # Under `jit`, a number is a weak array. A weak integer may be an index, which must stay one.
    is_number = getattr(x, "weak_type", False) and (
        op._elementwise or is_inexact(as_dtype(x.dtype))
    )
    return numpy.zeros((), x.dtype).item() if is_number else None


def _as_array(op: Op[..., Any], beside: Any, x: Any) -> Any:
    """A Python number takes the dtype that it would take in opreg."""
    number = _number(op, x)
    if type(number) in (bool, int, float, complex) and (beside is not None or number is x):
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(scalar_dtype(number, beside)))
    return jnp.asarray(x)
