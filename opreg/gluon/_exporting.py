"""Writing a block as a graph file and a parameter file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opreg import _storage as storage
from opreg._files import replacing
from opreg._portable import stored
from opreg._symbol import functions, writing
from opreg._symbol.nodes import Variable
from opreg._symbol.symbol import Symbol, defer
from opreg.core import trace, tree
from opreg.core.array import NDArray
from opreg.core.context import cpu
from opreg.errors import ArgumentError, ExportError, warn
from opreg.gluon._block import Block
from opreg.gluon._inputs import context_of
from opreg.graph.cached_op import bypassing


def symbol_of(block: Block, call: Any) -> tuple[Symbol, dict[str, NDArray]]:
    """Trace a block on arguments like those of a call, and name all the arrays that it holds."""
    trace.require_eager("exporting a block")
    if not call:
        raise ExportError(
            "export: the block's inputs are not known yet; call hybridize(), and then the block"
        )

    def function(*arrays: NDArray) -> Any:
        args, kwargs = tree.rebuild(call, iter(arrays))
        return block(*args, **kwargs)

    specs, context = [x._spec for x in tree.arrays(call)], context_of(block, *call)
    held = {p: name for name, p in block._named_params() if p._replicas}
    replicas = [p.data(context if context in p._replicas else p.list_ctx()[0]) for p in held]
    traced, weights = bypassing(stored.traced, function, specs, replicas)
    lines = writing.lines_of(traced.predicting, traced.training)
    for name in dict.fromkeys(line.attributes["op"] for line in lines if line.op == ":unstored"):
        warn(f"export: the gradient of {name} is Python code, so the file cannot train through it")
    arrays = {name: parameter._reduce() for parameter, name in held.items()}
    trained = {name for parameter, name in held.items() if parameter.grad_req != "null"}
    for number, array in enumerate(weights[len(held) :]):
        arrays[f"{block.prefix}:constant{number}"] = array.detach().as_in_context(cpu())
    inputs = ["data"] if len(specs) == 1 else [f"data{i}" for i in range(len(specs))]
    if clash := arrays.keys() & inputs:
        raise ExportError(
            f"export: a parameter is named {clash.pop()!r}, as an input is; rename it"
        )
    variables = [Variable(name, None, x.dtype) for name, x in zip(inputs, specs, strict=True)]
    variables += [
        Variable(name, x.shape, x.dtype, name not in trained) for name, x in arrays.items()
    ]
    counts = {len(x.outputs) for x in (traced.predicting, traced.training) if x}
    if 0 in counts:
        raise ExportError("export: the block returns no array")
    operands = list(map(functions.of_variable, variables))
    count = counts.pop() if len(counts) == 1 else None
    return defer(traced, block.name or "block", operands, {}, count), arrays


def save(
    path: str | os.PathLike[str], epoch: int, symbol: Symbol, arrays: Mapping[str, NDArray]
) -> tuple[str, str]:
    """Write both files, or neither."""
    if not hasattr(epoch, "__index__") or epoch < 0:
        raise ArgumentError(f"export: epoch is a whole number from 0 up, not {epoch!r}")
    files = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-{epoch:04d}.params"
    text, states = symbol.tojson(), set(symbol.list_auxiliary_states())
    marked = {f"{'aux' if name in states else 'arg'}:{name}": x for name, x in arrays.items()}
    with replacing(Path(files[0])) as draft:
        draft.write_text(text, encoding="utf-8")
        storage.save(files[1], marked)
    return files
