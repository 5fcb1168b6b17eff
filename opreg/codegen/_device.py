"""A group as a kernel with a work item for each element, in CUDA C or OpenCL C."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import attrs

from opreg.codegen import _expressions as expressions
from opreg.codegen._group import Group, Statement, Store, nest_of
from opreg.core.dtypes import BOOL, DTYPES, FLOAT64, DType, kind

_GENERIC_RANK = 4


@attrs.frozen
class Dialect:
    """What differs between languages of the C family."""

    prelude: str
    """Defines INLINE, the types i8 to u64 and f32, and the bit casts as_f32 and bits_f32.

    It may also define a math function, such as m_tanh_f32, in place of the language's own.
    """
    float64: str
    """Defines f64, as_f64 and bits_f64. Only kernels that use them get it."""
    kernel: str
    """What comes before a kernel's name."""
    pointer: str
    """What comes before the type of a pointer to device memory."""
    first: str
    """The number of this work item."""
    count: str
    """The number of work items."""
    float32_suffix: str
    """What math functions add to their names for float32."""
    argument_array: bool = False
    """Whether a kernel reads `Source.arguments` from one array in device memory."""


CUDA = Dialect(
    prelude="""\
#define INLINE static __device__ __forceinline__
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
typedef unsigned long long u64; typedef float f32;
#define as_f32(b) __uint_as_float(b)
#define bits_f32(x) __float_as_uint(x)
""",
    float64="""\
typedef double f64;
#define as_f64(b) __longlong_as_double((i64)(b))
#define bits_f64(x) ((u64)__double_as_longlong(x))
""",
    kernel='extern "C" __global__ void',
    pointer="",
    first="(i64)blockIdx.x * blockDim.x + threadIdx.x",
    count="(i64)gridDim.x * blockDim.x",
    float32_suffix="f",
)

OPENCL = Dialect(
    prelude="""\
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64; typedef float f32;
#define as_f32(b) as_float((u32)(b))
#define bits_f32(x) as_uint((f32)(x))
/* PoCL's never reaches 1, so that a saturated unit would keep a gradient. */
INLINE f32 m_tanh_f32(f32 x) { return fabs(x) > 9.011f ? copysign(1.0f, x) : tanh(x); }
""",
    float64="""\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define as_f64(b) as_double((u64)(b))
#define bits_f64(x) as_ulong((f64)(x))
""",
    kernel="__kernel void",
    pointer="__global ",
    first="(i64)get_global_id(0)",
    count="(i64)get_global_size(0)",
    float32_suffix="",
    argument_array=True,  # OpenCL promises room for only 128 parameters.
)


@attrs.frozen
class Source:
    """A kernel whose parameters are its inputs, then its outputs, then `arguments` as int64.

    `text` holds no sizes, so one compiled kernel serves many shapes. Any number of work items
    gives the same result; `size` is the most that have work to do. In `OPENCL`, `arguments` go in
    a buffer, which is the last parameter.
    """

    name: str
    text: str
    arguments: tuple[int, ...]
    size: int


class _Form(NamedTuple):
    """All that a kernel's text depends on."""

    rank: int
    dtypes: tuple[DType, ...]  # Of the inputs, and then the outputs.
    patterns: tuple[str, ...]  # How each input is read: "whole", "scalar" or "strided".
    body: tuple[Statement, ...]
    stores: tuple[Store, ...]


def render(group: Group, dialect: Dialect, *, generic: bool = False) -> Source:
    """Render a group. Compile it without contracting `a * b + c`, to match eager results.

    A `generic` kernel is slower but shares its text, which pays where compiling is slow. It serves
    every broadcast, and if it does a single op, the text holds the dtype's other ops as well.
    """
    nest = nest_of(group)
    padding = -len(nest.sizes) % _GENERIC_RANK if generic else 0
    sizes = [1] * padding + nest.sizes
    whole = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    size = math.prod(sizes)
    arguments = [size, *sizes[1:]]
    patterns = []
    for access, strides in zip(group.inputs, nest.strides, strict=False):
        fixed = not generic and (strides == whole or not any(strides))
        patterns.append(("whole" if any(strides) else "scalar") if fixed else "strided")
        arguments += [access.offset] if fixed else [access.offset, *[0] * padding, *strides]
    dtypes = tuple(access.dtype for access in (*group.inputs, *group.outputs))
    form = _Form(len(sizes), dtypes, tuple(patterns), group._body, group._stores)
    family = dtypes[len(patterns) - 1]  # The last input's: the first of `where` is its condition.
    if generic and form in _single_ops(family):
        text = _family_text(dialect, family)
    else:
        text = _own_text(dialect, form)
    return Source(_kernel(dialect, form)[0], text, tuple(arguments), size)


@cache
def _single_ops(dtype: DType) -> dict[_Form, None]:
    """List the generic kernels that read a dtype and do at most one op."""

    def form(op: str | None, result: DType, *inputs: DType) -> _Form:
        body = [Statement("load", read, (n,)) for n, read in enumerate(inputs)]
        body += [Statement(op, result, tuple(range(len(inputs))))] if op else []
        patterns = ("strided",) * len(inputs)
        stores = (Store(len(body) - 1),)
        return _Form(_GENERIC_RANK, (*inputs, result), patterns, tuple(body), stores)

    def forms() -> Iterator[_Form]:
        yield form(None, dtype, dtype)
        for op, template in expressions._TABLES[kind(dtype)].items():
            result = BOOL if op in expressions._COMPARISONS else dtype
            inputs = [dtype] * (1 + ("{1}" in template))
            yield form(op, result, *([BOOL, *inputs] if op == "where" else inputs))
        for target in DTYPES:
            # The text must also build on a device that has no float64.
            if kind(target) != "c" and (target != FLOAT64 or dtype == FLOAT64):
                yield form("astype", target, dtype)

    return dict.fromkeys(forms())


@cache
def _family_text(dialect: Dialect, dtype: DType) -> str:
    kernels = dict(_kernel(dialect, form) for form in _single_ops(dtype))  # Some are the same.
    return _program(dialect, "".join(kernels.values()))


@lru_cache(1024)
def _own_text(dialect: Dialect, form: _Form) -> str:
    return _program(dialect, _kernel(dialect, form)[1])


def _program(dialect: Dialect, kernels: str) -> str:
    text = expressions.helpers_for([kernels]) + kernels
    float64 = dialect.float64 if re.search(r"\bf64\b", text) else ""

    def spelled(call: re.Match[str]) -> str:
        suffix = dialect.float32_suffix if call[2] == "f32" else ""
        return call[0] if call[0] in dialect.prelude else f"{call[1]}{suffix}("

    return dialect.prelude + float64 + re.sub(r"\bm_(\w+)_(f32|f64)\(", spelled, text)


@lru_cache(2048)
def _kernel(dialect: Dialect, form: _Form) -> tuple[str, str]:
    """Return a kernel's name and its definition."""
    rank, dtypes, patterns, body, stores = form
    first_output = len(patterns)
    parameters = [
        f"{dialect.pointer}{'const ' * (n < first_output)}{expressions.storage_type(dtype)} *p{n}"
        for n, dtype in enumerate(dtypes)
    ]
    integers = ["size", *(f"n{axis}" for axis in range(1, rank))]
    elements = []
    for n, pattern in enumerate(patterns):
        axes = range(rank) if pattern == "strided" else ()
        integers += [f"o{n}", *(f"s{n}_{axis}" for axis in axes)]
        place = "".join(f" + i{axis} * s{n}_{axis}" for axis in axes)
        elements.append(f"p{n}[o{n}{' + i' if pattern == 'whole' else place}]")
    lines = []
    if "strided" in patterns:
        lines.append("i64 i0 = i;")
        for a in range(rank - 1, 0, -1):
            # Division is slow, and the loops that pad a generic kernel need none.
            lines.append(f"const i64 q{a} = i0 < n{a} ? 0 : i0 / n{a}, i{a} = i0 - q{a} * n{a};")
            lines.append(f"i0 = q{a};")
    lines += expressions.statements(body, elements)
    for n, store in enumerate(stores, first_output):
        op, _, operands = body[store.statement]
        value = expressions.stored(dtypes[n], f"v{store.statement}")
        # What is only moved keeps its bits, which a half-precision NaN would lose in float32.
        lines.append(f"p{n}[i] = {elements[int(operands[0])] if op == 'load' else value};")
    opening = ""
    if dialect.argument_array:
        parameters.append(f"{dialect.pointer}const i64 *arguments")
        reads = ", ".join(f"{name} = arguments[{n}]" for n, name in enumerate(integers))
        opening = f"    const i64 {reads};\n"
    else:
        parameters += [f"const i64 {name}" for name in integers]
    loop = f"for (i64 i = {dialect.first}; i < size; i += {dialect.count})"
    inner = "".join(f"        {line}\n" for line in lines)
    rest = f"({', '.join(parameters)}) {{\n{opening}    {loop} {{\n{inner}    }}\n}}\n"
    name = f"fused_{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
    return name, f"{dialect.kernel} {name}{rest}"
