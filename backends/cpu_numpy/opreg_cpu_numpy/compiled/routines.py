"""The ops that have C code written for them, and the arguments that it takes."""

import math
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import attrs

from opreg.backend import Call
from opreg.codegen import Routine, c_library
from opreg.extend import Layout, cpu_count
from opreg_cpu_numpy.compiled import windows
from opreg_cpu_numpy.compiled.blas import Blas
from opreg_cpu_numpy.compiled.runtime import Runtime
from opreg_cpu_numpy.compiled.toolchain import address_of

_TYPES = {"f": "f32", "d": "f64"}
_HALVES = {"e": "f16", "E": "bf16"}
_PRODUCTS = ("matmul", "batch_matmul")
_POOLS = ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad")

_SMALL_PRODUCT = 1 << 21  # Up to these, packing costs more than it saves.
_FEW_LINES = 24
_ROOM_BYTES = 840 << 10  # A Room of blocks.c, at its largest.


@attrs.frozen
class Invocation:
    """A C function, and what to pass it. `scratch` is the bytes of one more buffer, if any."""

    library: str
    name: str
    arguments: Sequence[int]
    cost: int
    scratch: int = 0


@cache
def _library(dtype: str, blas_integer: str, *files: str) -> str:
    """Elements are stored as S, and computed with as T."""
    held, half = _TYPES.get(dtype, "f32"), _HALVES.get(dtype)
    header = f"""
typedef {held} T; typedef {"u16" if half else held} S; typedef {blas_integer} BlasInt;
#define IS_BFLOAT16 {int(half == "bf16")}
#define WIDEN(x) {f"from_{half}" if half else ""}(x)
#define NARROW(x) {f"to_{half}" if half else ""}(x)"""
    texts = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in files]
    return c_library([header, *texts])


def has_routine(call: Call, blas: Blas | None) -> bool:
    is_product = call.name in _PRODUCTS and blas is not None
    dtypes = _TYPES | _HALVES if is_product or windows.is_shifted(call) else _TYPES
    specs = [spec for spec in (*call.inputs, *(call.outputs or ())) if spec]
    known = is_product or call.name in (*windows.CONVOLUTIONS, *_POOLS)
    return known and all(spec.size and spec.dtype.char in dtypes for spec in specs)


def invocation_of(routine: Routine, runtime: Runtime) -> Invocation:
    call = routine.call
    if call.name.startswith("attention"):
        return _attention(call)
    (output,) = call.outputs or ()
    element = output.dtype.char
    shapes = [*(layout.shape for layout in routine.layouts[:2]), output.shape]
    if call.name in _POOLS:
        x, pooled = (shapes[-1], shapes[0]) if call.name.endswith("grad") else shapes
        kernel, counts_padding = call.attributes["kernel"], call.attributes.get("count_include_pad")
        arguments = [*windows.axes(call, x, pooled, kernel), x[0] * x[1], bool(counts_padding)]
        return Invocation(
            _library(element, "i64", "pooling.c"), call.name, arguments, 10 * math.prod(x)
        )
    if call.name in windows.CONVOLUTIONS:
        files, arguments, cost, room = windows.convolution(call, _workers())
        library = _library(element, "i64", "tiles.c", *files)
        return Invocation(library, call.name, arguments, cost, room * max(output.dtype.itemsize, 4))
    blas = runtime.blas
    assert blas is not None
    a, b = routine.layouts
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = list(zip(a.shape[:-2], a.strides, b.strides, strict=False))[::-1]
    arguments = [
        *blas.products[_TYPES.get(element, "f32")],
        address_of(runtime.library, "thread_limit"),
    ]
    arguments += [rows, columns, depth, *_steps(a), *_steps(b)]
    arguments += [math.prod(a.shape[:-2]), len(batch), *(n for axis in batch for n in axis)]
    is_large = min(rows, columns) >= _FEW_LINES and rows * columns * depth > _SMALL_PRODUCT
    if element in _HALVES or (is_large and runtime.has_wide_vectors):
        library, workers = (
            _library(element, "i64", "tiles.c", "product.h", "packed.h", "shares.c", "blocks.c"),
            _workers(),
        )
        cost, room = output.size * depth, workers * _ROOM_BYTES
        return Invocation(library, "matmul_in_blocks", [workers, *arguments], cost, room)
    library = _library(element, blas.integer, "tiles.c", "product.h", "matmul.c")
    return Invocation(library, "matmul", arguments, output.size * depth)


def _workers() -> int:
    return min(cpu_count(), 64)


def _attention(call: Call) -> Invocation:
    q, k, v, mask = [spec for spec in call.inputs if spec][:4]
    (*batch, queries, width), (keys, features), options = q.shape, v.shape[-2:], call.attributes
    scale = width**-0.5 if options["scale"] is None else options["scale"]
    strides = Layout.whole(mask.shape).broadcast((*batch, queries, keys)).strides
    room = (2 * 96 + 2 * width + features) * 512 // q.dtype.itemsize  # Tiles, and columns.
    arguments = [*struct.unpack("q", struct.pack("d", scale)), math.prod(batch), queries, keys]
    arguments += [width, features, bool(options["causal"]), _workers(), room]
    arguments += [options["has_mask"] * (1 if mask.dtype.kind == "b" else 2), *strides[-2:]]
    arguments += [mask.size, options.get("wants_mask", False), len(batch)]
    arguments += [n for axis in list(zip(batch, strides, strict=False))[::-1] for n in axis]
    library = _library(q.dtype.char, "i64", "tiles.c", "attention.c")
    scratch = _workers() * room * q.dtype.itemsize
    return Invocation(library, call.name, arguments, k.size * queries, scratch)


def _steps(layout: Layout) -> tuple[int, int]:
    """A matrix's strides. Those of axes of size 1 are arbitrary, so give ones that BLAS takes."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return down if rows > 1 else columns, 1
    return 1, across if columns > 1 else rows
