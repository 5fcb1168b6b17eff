"""An op in `torch.library`.

The op that callers see has its own parameters, and decomposes into `opreg::run`. That one runs any
program, which it takes as text, so that compiled and exported graphs hold nothing but constants.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import threading
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.autograd import forward_ad

from opreg._array import dlpack
from opreg._backward.definition import listed
from opreg._foreign import not_a_constant
from opreg.bridge._native.program import Facts, Like, Program, Transform, spread
from opreg.core import tree
from opreg.core.context import Context, cpu
from opreg.core.dtypes import DTYPES, as_dtype
from opreg.core.op import Op
from opreg.core.signature import plain
from opreg.errors import ArgumentError, AutogradError

_MOST_VARIADIC = 48  # A schema has no variadic parameter, and at most 64 in all.
_ABSENT = '"opreg: the default"'  # The dispatcher leaves out an argument that has its default.

_library = torch.library.Library("opreg", "FRAGMENT")
_ops: dict[str, Op[..., Any]] = {}
_lock = threading.Lock()
# An attribute that is a `torch.dtype` arrives as its number.
_DTYPE_NAMES = {
    torch.ops.prim.dtype(torch.empty(0, dtype=getattr(torch, d.name), device="meta")): d.name
    for d in DTYPES
}


def _text(name: str, program: Program) -> str:
    fields = attrs.asdict(program, recurse=False) | {"op": name}
    return json.dumps(fields, default=lambda number: {"": [number.real, number.imag]})


@functools.lru_cache(1024)
def _parsed(text: str) -> tuple[str, Program]:
    fields = json.loads(text, object_hook=lambda x: complex(*x[""]) if "" in x else x)
    name = fields["op"]
    if name not in _ops:
        raise ArgumentError(f"opreg::{name} is not defined here; call bridge.to_torch(op) first")
    return name, Program(
        _ops[name],
        {key: plain(value) for key, value in fields["attributes"].items()},
        plain(fields["present"]),
        tuple(Transform(*plain(transform)) for transform in fields["transforms"]),
        fields["with_residuals"],
    )


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "opreg::run", mutates_args=(), schema="(Tensor[] arrays, Tensor[] saved, str text) -> Tensor[]"
)
def _run(arrays: Sequence[Any], saved: Sequence[Any], text: str) -> list[Any]:
    given = ([x.detach().resolve_conj().resolve_neg() for x in part] for part in (arrays, saved))
    results = _parsed(text)[1].run(*given)
    # A result is lent if it has its memory to itself, and else copied, so that none is an alias.
    return [torch.from_dlpack(dlpack.to_dlpack(x, copy=False)).contiguous() for x in results]


def _likes(tensors: Sequence[Any], size: Any = lambda n: n) -> list[Like]:
    return [(tuple(map(size, x.shape)), as_dtype(str(x.dtype)[len("torch.") :])) for x in tensors]


def _hint(size: Any) -> int:
    """Read a symbolic size without tying the graph to it."""
    return int(size if isinstance(size, int) or size.node.hint is None else size.node.hint)


def _symbolic_shapes(program: Program, arrays: Sequence[Any], results: Sequence[Like]) -> list[Any]:
    """Ask the shape rule, so that one graph serves every size. A body needs real sizes."""
    op = program.op._whole if program.with_residuals and program.op._whole else program.op
    if op._shape is not None:
        # An error here is one of hashing a symbol or the like, since real sizes were accepted.
        with contextlib.suppress(Exception):
            given = spread((tuple(x.shape) for x in arrays), program.present)
            shapes = op._shape(given, program.attributes)
            return shapes if isinstance(shapes, list) else [shapes] * len(results)
    return [shape for shape, _ in program.results(_likes(arrays, int))]


@_run.register_fake  # type: ignore[untyped-decorator]
def _(arrays: Sequence[Any], saved: Sequence[Any], text: str) -> list[Any]:
    program = _parsed(text)[1]
    results = program.results(_likes(arrays) if program.transforms else _likes(arrays, _hint))
    shapes = [shape for shape, _ in results]
    if not (program.transforms or all(isinstance(n, int) for x in arrays for n in x.shape)):
        shapes = _symbolic_shapes(program, arrays, results)
    return [
        arrays[0].new_empty(
            [torch.library.get_ctx().new_dynamic_size() if n is None else n for n in shape],
            dtype=getattr(torch, dtype.name),
        )
        for shape, (_, dtype) in zip(shapes, results, strict=True)
    ]


def _facts(program: Program, arrays: Sequence[Any]) -> Facts:
    device = arrays[0].device
    context = Context("gpu", device.index) if device.type == "cuda" else cpu()
    return program.facts(_likes(arrays, _hint), context)


def _keep(ctx: Any, inputs: Any, output: Sequence[Any]) -> None:
    arrays, _, text = inputs
    ctx.name_in_torch, program = _parsed(text)
    ctx.program = attrs.evolve(program, with_residuals=False)
    facts = None if program.transforms else _facts(program, arrays)
    ctx.count, ctx.shown = len(arrays), len(output) - (len(facts.residuals) if facts else 0)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*arrays, *(output if facts and facts.saves else ()))


def _backward(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    kept, heads = ctx.saved_tensors, grads[: ctx.shown]
    wanted = ctx.program.varying(ctx.needs_input_grad[0])
    used = tuple(head is not None for head in heads)
    found = []
    if any(wanted) and any(used):
        arrays = [*kept[: ctx.count], *itertools.compress(heads, used)]
        # The results only spare work. Higher derivatives go through the inputs alone.
        saved = [x.detach() for x in kept[ctx.count :]]
        found = _run(
            arrays, saved, _text(ctx.name_in_torch, ctx.program.then("pull", wanted, used))
        )
    unsaved = ctx.needs_input_grad[1]
    return (
        spread(found, wanted) if found else [None] * ctx.count,
        [None] * len(unsaved) if isinstance(unsaved, list) else None,
        None,
    )


_run.register_autograd(_backward, setup_context=_keep)


def _call(name: str, op: Op[..., Any], /, *tensors: Any, **given: Any) -> Any:
    if type(given.get("dtype")) is int:
        given["dtype"] = _DTYPE_NAMES.get(given["dtype"], given["dtype"])
    inputs, attributes = op._signature.bind(tensors, given)
    for key, value in attributes.items():
        for tensor in filter(torch.is_tensor, tree.leaves(value)):  # `bind` lets it by: it hashes.
            raise ArgumentError(f"{op.name}: {not_a_constant(key, tensor)}")
    arrays = [x for x in inputs if x is not None]
    if any(forward_ad.unpack_dual(x).tangent is not None for x in arrays):
        raise AutogradError(f"{op.name}: PyTorch has no forward mode for ops of torch.library")
    program = Program(op, attributes, tuple(x is not None for x in inputs))
    outcome, _, residuals = _facts(program, arrays)
    is_tracked = torch.is_grad_enabled() and any(program.varying(x.requires_grad for x in arrays))
    program = attrs.evolve(program, with_residuals=bool(is_tracked and residuals))
    results = _run(arrays if is_tracked else [x.detach() for x in arrays], [], _text(name, program))
    shown = listed(results)[: len(outcome.shapes) if outcome else None]
    return tuple(shown) if (outcome.several if outcome else len(shown) > 1) else shown[0]


def _parameters(op: Op[..., Any]) -> str:
    signature = op._signature
    words = [
        f"Tensor? {x}=None" if x in signature.optional else f"Tensor {x}" for x in signature.inputs
    ]
    if signature.variadic:
        words += [f"Tensor? {signature.variadic}_{i}=None" for i in range(_MOST_VARIADIC)]
    attributes = [f"Any? {name}={_ABSENT}" for name in signature.attributes]
    return ", ".join([*words, *(["*", *attributes] if attributes else [])])


def define(op: Op[..., Any]) -> Any:
    with _lock:
        stem = re.sub(r"\W|^(?=\d)", "_", op.name, flags=re.ASCII).strip("_") or "op"
        # A notebook may declare another op of the same name.
        names = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
        name = next(x for x in names if _ops.get(x) is op or not hasattr(torch.ops.opreg, x))
        if name not in _ops:
            _library.define(f"{name}({_parameters(op)}) -> Any")
            _library.impl(name, functools.partial(_call, name, op), "CompositeImplicitAutograd")
            _ops[name] = op
        return getattr(torch.ops.opreg, name).default
