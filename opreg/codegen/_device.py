"""A group as a kernel with a work item for each element, in CUDA C or OpenCL C."""

from __future__ import annotations

import hashlib
import math
import re
from functools import lru_cache

import attrs

from opreg.codegen import _expressions as expressions
from opreg.codegen._group import Group, Statement, Store, nest_of
from opreg.core.dtypes import DType


@attrs.frozen
class Dialect:
    """What differs between languages of the C family."""

    prelude: str
    """Defines INLINE, the types i8 to u64 and f32, and the bit casts as_f32 and bits_f32."""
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
)


@attrs.frozen
class Source:
    """A kernel whose parameters are its inputs, then its outputs, then `arguments` as int64.

    `text` holds no sizes, so one compiled kernel serves many shapes. Any number of work items
    gives the same result; `size` is the most that have work to do.
    """

    name: str
    text: str
    arguments: tuple[int, ...]
    size: int


def render(group: Group, dialect: Dialect, *, min_rank: int = 0) -> Source:
    """Render a group. Compile it without contracting `a * b + c`, to match eager results.

    With `min_rank`, every stride is an argument and there are at least that many loops: slower,
    but one text then serves every broadcast, which pays where compiling is slow.
    """
    nest = nest_of(group)
    padding = max(0, min_rank - len(nest.sizes))
    sizes = [1] * padding + nest.sizes
    whole = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    size = math.prod(sizes)
    arguments = [size, *sizes[1:]]
    patterns = []
    for access, strides in zip(group.inputs, nest.strides, strict=False):
        fixed = not min_rank and (strides == whole or not any(strides))
        patterns.append(("whole" if any(strides) else "scalar") if fixed else "strided")
        arguments += [access.offset] if fixed else [access.offset, *[0] * padding, *strides]
    dtypes = tuple(access.dtype for access in (*group.inputs, *group.outputs))
    name, text = _text(dialect, len(sizes), dtypes, tuple(patterns), group._body, group._stores)
    return Source(name, text, tuple(arguments), size)


@lru_cache(1024)
def _text(
    dialect: Dialect,
    rank: int,
    dtypes: tuple[DType, ...],
    patterns: tuple[str, ...],
    body: tuple[Statement, ...],
    stores: tuple[Store, ...],
) -> tuple[str, str]:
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
        lines += [f"const i64 i{a} = i0 % n{a}; i0 /= n{a};" for a in range(rank - 1, 0, -1)]
    lines += expressions.statements(body, elements)
    for n, store in enumerate(stores, first_output):
        lines.append(f"p{n}[i] = {expressions.stored(dtypes[n], f'v{store.statement}')};")
    signature = ", ".join([*parameters, *(f"const i64 {name}" for name in integers)])
    loop = f"for (i64 i = {dialect.first}; i < size; i += {dialect.count})"
    inner = "".join(f"        {line}\n" for line in lines)
    kernel = f"({signature}) {{\n    {loop} {{\n{inner}    }}\n}}\n"
    helpers = expressions.helpers_for([kernel])
    name = f"fused_{hashlib.sha256(kernel.encode()).hexdigest()[:12]}"
    text = f"{helpers}{dialect.kernel} {name}{kernel}"
    text = re.sub(r"\bm_(\w+)_f32\(", rf"\1{dialect.float32_suffix}(", text)
    text = re.sub(r"\bm_(\w+)_f64\(", r"\1(", text)
    return name, dialect.prelude + (dialect.float64 if "f64" in text else "") + text
