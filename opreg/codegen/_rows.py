"""A group that reduces, as a kernel in which the work items of a block share rows.

A row is the elements that go into one result. The order of a sum depends only on the group, so it
has the same bits at every run.

A row of up to 64 KB, or 4,096 elements if its length is odd, stays in registers and is read once.
Rows of over 65,536 elements, and long columns, take two launches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import attrs
import numpy

from opreg._layout import Layout
from opreg.codegen import _writer as writer
from opreg.codegen._dialects import Dialect
from opreg.codegen._expressions import REDUCTIONS, nested, value_type
from opreg.codegen._group import Access, Group, Nest, Source, Statement, Store, nest_of
from opreg.codegen._writer import LARGE, THREADS, Form, Writer
from opreg.core.dtypes import FLOAT32, DType, kind

_WARP = 32
_LONGEST_RUN = 256  # Terms that one work item adds in turn. More would drift in float32.
_SHORT_RUN = 64
_MANY_BLOCKS = 1024  # Enough to fill a large GPU.
_HELD_BYTES = 256  # Of a row, in the registers of one work item.
_FAN_IN = 16


class _Cut(NamedTuple):
    """`lanes` work items share a row, and lie `gap` apart. A row is cut into `parts` blocks."""

    lanes: int
    gap: int
    parts: int


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _cut(rows: int, length: int, is_along: bool, width: int = 1) -> _Cut:
    """Neighbouring work items read neighbours: in the same row if that lies along memory."""
    steps = length // width
    lanes = _power_of_two(-(-steps // 4))
    if is_along:
        lanes, gap = min(THREADS, max(lanes, min(_WARP, _power_of_two(steps)))), 1
    else:
        lanes = min(lanes, THREADS // min(_WARP, _power_of_two(rows)))
        gap = THREADS // lanes
    run, blocks = -(-length // lanes), -(-rows * lanes // THREADS)
    if run <= (_LONGEST_RUN if is_along or blocks >= _MANY_BLOCKS else _SHORT_RUN):
        return _Cut(lanes, gap, 1)
    return _Cut(lanes, gap, max(-(-run // _LONGEST_RUN), min(_MANY_BLOCKS // blocks, run // 16)))


class _Stages:
    """When each statement can be computed, and whether it has one value for a whole row."""

    def __init__(self, body: Sequence[Statement], varying: Sequence[bool]) -> None:
        """`varying` says of each input whether it changes along a row."""
        self.body = body
        self.of: list[int] = []  # How many reductions in turn it waits for.
        self.is_shared: list[bool] = []
        for op, _, operands in body:
            sources = self._sources(len(self.of))
            self.of.append(max((self.of[n] for n in sources), default=0) + (op in REDUCTIONS))
            is_shared = op in REDUCTIONS or all(self.is_shared[n] for n in sources)
            self.is_shared.append(not varying[int(operands[0])] if op == "load" else is_shared)

    def _sources(self, number: int) -> list[int]:
        op, _, operands = self.body[number]
        return [] if op in ("load", "literal") else list(map(int, operands))

    def behind(self, numbers: Iterable[int], shared: bool) -> list[int]:
        """List what some statements need that varies along a row, or else back to reductions."""
        found, stack = set(), list(numbers)
        while stack:
            number = stack.pop()
            if number not in found and self.is_shared[number] is shared:
                found.add(number)
                stack += [] if self.body[number].op in REDUCTIONS else self._sources(number)
        return sorted(found)


def _varies(group: Group, access: Access) -> bool:
    return any(access.strides[axis] for axis in group._reduced)


def _stages_of(group: Group) -> _Stages:
    return _Stages(group._body, [_varies(group, access) for access in group.inputs])


def _by_rows(group: Group) -> tuple[Nest, int, bool]:
    """Put the reduced axes last. Count the others, and say whether rows lie along memory."""
    nest = nest_of(group)
    order = sorted(range(len(nest.sizes)), key=nest.reduced.__getitem__)
    sizes, *strides = ([row[axis] for axis in order] for row in (nest.sizes, *nest.strides))
    return Nest(sizes, sorted(nest.reduced), strides), nest.reduced.count(False), nest.reduced[-1]


def _geometry(group: Group) -> tuple[Nest, int, int, _Cut]:
    nest, kept, is_along = _by_rows(group)
    width = writer.vector_width(nest, (*group.inputs, *group.outputs)) if is_along else 1
    rows, length = math.prod(nest.sizes[:kept]), math.prod(nest.sizes[kept:])
    return nest, kept, width, _cut(rows, length, is_along, width)


def can_render(group: Group) -> bool:
    """Only if one block takes a whole row can that row's elements use its results."""
    if not group._reduced or _geometry(group)[3].parts == 1:
        return True
    stages = _stages_of(group)
    pairs = zip(group._stores, group.outputs, strict=True)
    early = (store.statement for store, access in pairs if _varies(group, access))
    return max(stages.of) == 1 and not any(stages.of[number] for number in early)


def _partial_dtype(dtype: DType) -> DType:
    return FLOAT32 if kind(dtype) == "f" and dtype.itemsize == 2 else dtype


class Halves(NamedTuple):
    """A group whose rows are too long for a block, as two.

    The buffers are numbered as the group's inputs, its outputs, and then the partial results.
    """

    first: Group
    first_buffers: list[int]
    second: Group
    second_buffers: list[int]
    partials: list[DType]  # Each has the shape of `second`.


def halved(group: Group) -> Halves | None:
    """Let blocks reduce parts of rows, and a second group finish those and what follows them."""
    parts = _geometry(group)[3].parts
    if parts == 1:
        return None
    stages, axes, body = _stages_of(group), group._reduced, group._body
    kept = [axis for axis in range(len(group.shape)) if axis not in axes]
    shape = (*(group.shape[axis] for axis in kept), parts)
    whole = Layout.whole(shape).strides
    spread = tuple(whole[kept.index(a)] if a in kept else 0 for a in range(len(group.shape)))
    reductions = [n for n, statement in enumerate(body) if statement.op in REDUCTIONS]
    partials = [_partial_dtype(body[n].dtype) for n in reductions]
    inputs, outputs = len(group.inputs), len(group.outputs)
    scratch = {n: inputs + outputs + position for position, n in enumerate(reductions)}
    late = [n for n, access in enumerate(group.outputs) if not _varies(group, access)]
    early = [n for n in range(outputs) if n not in late]

    wide = [x._replace(dtype=_partial_dtype(x.dtype)) if x.op in REDUCTIONS else x for x in body]
    first = attrs.evolve(
        group,
        outputs=(*(group.outputs[n] for n in early), *(Access(d, spread, 0) for d in partials)),
        body=tuple(wide),
        stores=(*(group._stores[n] for n in early), *map(Store, reductions)),
    )

    def by_row(access: Access) -> Access:
        return access._replace(strides=(*(access.strides[axis] for axis in kept), 0))

    rest: list[Statement] = []
    numbers: dict[int, int] = {}
    reads: dict[int, Access] = {}
    for number in stages.behind((group._stores[n].statement for n in late), shared=True):
        op, dtype, operands = body[number]
        if op in REDUCTIONS:
            rest.append(Statement("load", _partial_dtype(dtype), (len(reads),)))
            reads[scratch[number]] = Access(_partial_dtype(dtype), whole, 0)
            operands = (len(rest) - 1,)
        elif op == "load":
            reads[int(operands[0])] = by_row(group.inputs[int(operands[0])])
            operands = (len(reads) - 1,)
        elif op != "literal":
            operands = tuple(numbers[int(n)] for n in operands)
        numbers[number] = len(rest)
        rest.append(Statement(op, dtype, operands))
    made = tuple(by_row(group.outputs[n]) for n in late)
    stores = tuple(Store(numbers[group._stores[n].statement]) for n in late)
    second = Group(shape, group.context, (*reads.values(),), made, (*rest,), stores, (len(kept),))
    first_buffers = [*range(inputs), *(inputs + n for n in early), *scratch.values()]
    return Halves(first, first_buffers, second, [*reads, *(inputs + n for n in late)], partials)


def render_rows(group: Group, dialect: Dialect, parts: int = 1) -> Source:
    """With several `parts`, each stores its results beside those of the one before."""
    nest, kept, width, cut = _geometry(group)
    accesses = (*group.inputs, *group.outputs)
    rows, length = math.prod(nest.sizes[:kept]), math.prod(nest.sizes[kept:])
    form = Form(
        len(nest.sizes),
        tuple(access.dtype for access in accesses),
        tuple(map(writer.pattern_of, nest.strides)),
        group._body,
        group._stores,
        writer.index_type(nest, accesses),
        width,
    )
    steps = -(-length // (cut.lanes * width * parts))
    held = max(_power_of_two(steps), 4) if rows * length >= LARGE and steps <= 16 else 0
    name, text = _kernel(dialect, form, kept, held)
    own = [rows, length, parts, steps * cut.lanes * width]
    own += [cut.lanes.bit_length() - 1, cut.gap.bit_length() - 1]
    size = -(-rows * cut.lanes // THREADS) * parts * THREADS
    arguments = (*own, *writer.layout_arguments(nest, accesses, form))
    return Source(name, writer.program(dialect, text), arguments, size, THREADS)


@lru_cache(1024)
def _kernel(dialect: Dialect, form: Form, kept: int, held: int) -> tuple[str, str]:
    return _RowWriter(dialect, form, kept, held).text()


class _RowWriter(Writer):
    """It passes over a row once for each stage. Given `held` steps, only the first reads memory."""

    def __init__(self, dialect: Dialect, form: Form, kept: int, held: int) -> None:
        super().__init__(dialect, form)
        self.kept, self.held = kept, held
        self.varying = [any(x != 0 for x in pattern[kept:]) for pattern in form.patterns]
        self.stages = stages = _Stages(form.body, self.varying)
        self.passes = []
        for stage in range(max(stages.of) + 1):
            due = [n for n, x in enumerate(form.body) if x.op in REDUCTIONS]
            due = [n for n in due if stages.of[n] == stage + 1]
            made = [n for n, x in self.outputs.items() if self.varying[n] and stages.of[x] == stage]
            ends = [*(int(form.body[n].operands[0]) for n in due), *(self.outputs[n] for n in made)]
            self.passes.append((due, made, stages.behind(ends, shared=False)))
        self.in_registers = self._worth_holding()

    def _worth_holding(self) -> list[int]:
        """Choose inputs that several passes read. Those that rows share stay in the cache."""
        found, room = [], _HELD_BYTES
        for number, (op, dtype, operands) in enumerate(self.form.body):
            if op == "load" and self.held and sum(number in x[2] for x in self.passes) > 1:
                n, size = int(operands[0]), self.held * self.form.width * dtype.itemsize
                if 0 not in self.form.patterns[n] and not self.is_gathered(n) and size <= room:
                    found.append(n)
                    room -= size
        return found

    def text(self) -> tuple[str, str]:
        dialect, index, stages = self.dialect, self.index, self.stages
        lines = [
            f"{dialect.shared} {self._total_type(n)} shared{n}[{THREADS}];"
            for due, _, _ in self.passes
            for n in due
        ]
        lines += [
            f"const u32 thread = {dialect.thread}, lanes = 1u << lane_bits, gap = 1u << gap_bits;",
            "const u32 lane = thread >> gap_bits & (lanes - 1), leader = thread - lane * gap;",
            "const u32 slot = (thread & (gap - 1)) + (thread >> (lane_bits + gap_bits)) * gap;",
            f"const {index} block = {dialect.block}, part = block % parts;",
            f"const {index} row = block / parts * ({THREADS} >> lane_bits) + slot;",
            f"const {index} begin = part * span + lane * {self.form.width};",
            f"const {index} stop = part * span + span;",
            # Work items past the last row do nothing, but must still reach every barrier.
            f"const {index} end = row >= rows ? 0 : stop < length ? stop : length;",
            *self.coordinates("row < rows ? row : 0", range(self.kept)),
            *(f"{self.loaded_type(n)} held{n}[{self.held}];" for n in self.in_registers),
        ]
        if self.in_registers:
            lines += self._over_row([f"held{n}[s] = {self.memory(n)};" for n in self.in_registers])
        scalars = [f"p{n}[{self.place(n)}]" for n in range(self.first_output)]
        at_hand = {n: x for n, x in enumerate(scalars) if not self.varying[n]}
        at_hand |= {n: f"held{n}[s]" for n in self.in_registers}
        by_row = [n for n in self.outputs if not self.varying[n]]
        for stage, (due, made, numbers) in enumerate(self.passes):
            shared = (n for n, x in enumerate(stages.is_shared) if x and stages.of[n] == stage)
            lines += self.values(shared, scalars)
            lines += [f"{self._total_type(n)} total{n} = {self._start(n)};" for n in due]
            folds = [self._fold(n, f"v{self.form.body[n].operands[0]}") for n in due]
            if due or made:
                lines += self._over_row(self.step(numbers, made, at_hand, folds))
            lines += self._combined(due) if due else []
        stores = [f"p{n}[{self.place(n)} + part] = {self.stored(n, scalars)};" for n in by_row]
        lines += nested("if (lane == 0 && row < rows)", stores)
        return self.kernel(["rows", "length", "parts", "span", "lane_bits", "gap_bits"], lines)

    def _over_row(self, work: list[str]) -> list[str]:
        work = [*self.coordinates("j", range(self.kept, self.form.rank)), *work]
        stride = f"lanes * {self.form.width}"
        if not self.in_registers:
            return nested(f"for ({self.index} j = begin; j < end; j += {stride})", work)
        each = [f"const {self.index} j = begin + s * {stride};", *nested("if (j < end)", work)]
        return ["#pragma unroll", *nested(f"for (u32 s = 0; s < {self.held}; s++)", each)]

    def _combined(self, due: Sequence[int]) -> list[str]:
        """Give every lane the row's results, in two steps."""
        keep = [f"shared{n}[thread] = total{n};" for n in due]
        folds = [self._fold(n, f"shared{n}[leader + l * gap]") for n in due]
        far = nested(f"for (u32 l = lane + {_FAN_IN}; l < lanes; l += {_FAN_IN})", folds)
        return [
            *keep,
            self.dialect.barrier,
            *nested(f"if (lane < {_FAN_IN})", [*far, *keep]),
            self.dialect.barrier,
            *(f"total{n} = shared{n}[leader];" for n in due),
            *nested(f"for (u32 l = 1; l < lanes && l < {_FAN_IN}; l++)", folds),
        ]

    def _total_type(self, number: int) -> str:
        op, dtype, _ = self.form.body[number]
        wraps = op == "sum" and kind(dtype) != "f"  # Signed overflow is undefined in C.
        return f"u{max(dtype.itemsize * 8, 32)}" if wraps else value_type(dtype)

    def _start(self, number: int) -> str:
        op, dtype, _ = self.form.body[number]
        if op == "sum" or kind(dtype) in "bu":
            return "0"
        return "as_f32(0xff800000u)" if kind(dtype) == "f" else f"-{numpy.iinfo(dtype).max}L - 1"

    def _fold(self, number: int, value: str) -> str:
        total = f"total{number}"
        if self.form.body[number].op == "sum":
            return f"{total} += {value};"
        return f"{total} = ({value} > {total}) | ({value} != {value}) ? {value} : {total};"
