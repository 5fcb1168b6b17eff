"""Programs whose cost should be in proportion to their size. Each checks its own answer."""

from functools import partial

import pytest

import opreg
from opreg import autograd, np
from opreg.core import registry

WIDTH = 1024


def attached(shape):
    x = np.ones(shape, dtype="float64")
    x.attach_grad()
    return x


def chain(x, size):
    for _ in range(size // 2):
        x = x * 1.0 + 0.5
    return x, 1


def wide(x, size):
    return np.stack([x * (i + 0.5) for i in range(size)]).sum(axis=0), size**2 / 2


def summed(x, size):
    return sum([x * (i + 0.5) for i in range(size // 2)]), (size // 2) ** 2 / 2


def many_outputs(x, size):
    return [x * (i + 0.5) for i in range(size)], size**2 / 2


def products(x, size):
    identity = np.eye(x.size, dtype=x.dtype)
    for _ in range(size // 2):
        x = x @ identity + 0.5
    return x, 1


def differentiate(shape, compile, size):
    function = shape if compile is None else opreg.CachedOp(shape, {"compile": compile})
    x = attached(4)
    with autograd.record():
        heads, slope = function(x, size)
    autograd.backward(heads)
    assert x.grad.tolist() == pytest.approx([slope] * 4)


def many_inputs(compile, size):
    xs = [attached(4) for _ in range(size // 2)]
    graph = opreg.CachedOp(lambda xs: sum(x * x for x in xs), {"compile": compile})
    with autograd.record():
        y = graph(xs)
    y.backward()
    assert xs[0].grad.tolist() == xs[-1].grad.tolist() == [2] * 4


def many_writes(compile, size):
    xs = [np.ones(4) for _ in range(size)]
    opreg.CachedOp(lambda xs: [x.__iadd__(1) for x in xs], {"compile": compile})(xs)
    assert xs[0].tolist() == xs[-1].tolist() == [2] * 4


def dropped_tape(size):
    with autograd.record():
        assert chain(attached(4), size)[0][0].item() == 1 + size / 4


def registered(size):
    ops = [opreg.composite(f"stress.op{i}")(lambda x, i=i: x + i) for i in range(size)]
    try:
        for op in ops:
            opreg.register(op)
        x = np.zeros(1)
        assert [opreg.get_op(op.name)(x).item() for op in ops] == list(range(size))
        assert {op.name for op in ops} <= set(opreg.list_ops())
    finally:
        for op in ops:
            registry.unregister(op)


def fill(table, row):
    for i in range(len(table)):
        table[i] = row


def accumulate(table, row):
    table[0] = row
    for i in range(1, len(table)):
        table[i] = table[i - 1] * 0.5 + row * 0.5


def add_to_rows(table, row):
    for i in range(len(table)):
        table[i] += row


def add_to_held_rows(table, row):
    for held in list(table):
        held += row


def fill_by_array_index(table, row):
    for i in np.arange(len(table)):
        table[i] = row


TABLES = {
    "array": lambda size: np.zeros((size, WIDTH), dtype="float64"),
    "transposed": lambda size: np.zeros((WIDTH, size), dtype="float64").T,
    "reshaped": lambda size: np.zeros(size * WIDTH, dtype="float64").reshape(size, WIDTH),
}


def write_rows(writer, table, recording, compile, size):
    def function(row):
        rows = TABLES[table](size)
        writer(rows, row)
        return rows.sum()

    function = function if compile is None else opreg.CachedOp(function, {"compile": compile})
    row = attached(WIDTH)
    with autograd.record() if recording else autograd.pause():
        total = function(row)
    assert total.item() == size * WIDTH
    if recording:
        total.backward()
        assert row.grad[0].item() == pytest.approx(size)


def _rows(writer, table="array", recording=True, compile=None):
    return partial(write_rows, writer, table, recording, compile)


SHAPES = (chain, wide, summed, many_outputs, products)
MODES = ("never", "always")
WORKLOADS = {
    **{f"tape, {shape.__name__}": partial(differentiate, shape, None) for shape in SHAPES},
    "tape, dropped": dropped_tape,
    **{f"graph, {s.__name__}, {m}": partial(differentiate, s, m) for s in SHAPES for m in MODES},
    **{f"graph, many_inputs, {mode}": partial(many_inputs, mode) for mode in MODES},
    **{f"graph, many_writes, {mode}": partial(many_writes, mode) for mode in MODES},
    "registered ops": registered,
    **{f"rows, {t}": _rows(accumulate, t, recording=False) for t in TABLES},
    **{f"rows, {t}, recorded": _rows(accumulate, t) for t in TABLES},
    "rows, added to": _rows(add_to_rows),
    "rows, added to, transposed": _rows(add_to_rows, "transposed"),
    "rows, held": _rows(add_to_held_rows),
    "rows, by array index": _rows(fill_by_array_index),
    **{f"rows, graph, filled, {mode}": _rows(fill, compile=mode) for mode in MODES},
    **{f"rows, graph, {mode}": _rows(accumulate, compile=mode) for mode in MODES},
}
