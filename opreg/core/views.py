"""Views and writes, built on buffers that never change while anything else can see them.

A view knows its base and its layout there. A write gives the base a new value (in the same memory
if nothing else holds it) and makes its views stale; a stale view reads the base again when next
used. So backends need no aliasing, and the tape never sees a later write.
"""

from __future__ import annotations

import sys
import weakref
from functools import lru_cache, partial
from typing import Any

from opreg.core import dispatch, resolve, tape, trace
from opreg.core.array import Link, NDArray, alias, defer, ties_of
from opreg.core.context import Shape
from opreg.core.errors import ShapeError
from opreg.core.layout import Index, Layout
from opreg.core.registry import backend_of, builtin
from opreg.core.state import Scope, current

_whole = lru_cache(1024)(Layout.whole)
_sliced = lru_cache(1024)(Layout.sliced)
_transposed = lru_cache(1024)(Layout.transposed)
_reshaped = lru_cache(1024)(Layout.reshaped)


def place_of(array: NDArray) -> tuple[NDArray, Layout]:
    """Return the base that an array's views and writes go to, and its own layout there."""
    ties = array._ties
    # An attached view is a base to its own views, so that their writes are in its gradient.
    if ties is None or ties.link is None or ties.variable is not None:
        return array, _whole(array._spec.shape)
    return ties.link.base, ties.link.layout


def root_of(array: NDArray) -> NDArray:
    while array._ties is not None and array._ties.link is not None:
        array = array._ties.link.base
    return array


def tie(view: NDArray, base: NDArray, layout: Layout) -> NDArray:
    ties_of(view).link = Link(base, layout, base._node)
    _enrol(view, base)
    return view


def _enrol(view: NDArray, base: NDArray) -> None:
    ties = ties_of(base)
    if ties.views is None:
        ties.views = {}
    # By id, since references compare as their arrays do.
    ties.views[id(view)] = weakref.ref(view, partial(ties.views.pop, id(view)))


def sliced(array: NDArray, index: Index) -> NDArray:
    array = trace.lift(array)
    base, layout = place_of(array)
    return tie(dispatch.call("slice", array, index=index), base, _sliced(layout, index))


def transposed(array: NDArray, axes: Shape) -> NDArray:
    array = trace.lift(array)
    base, layout = place_of(array)
    return tie(dispatch.call("transpose", array, axes=axes), base, _transposed(layout, axes))


def reshaped(array: NDArray, shape: Shape) -> NDArray:
    array = trace.lift(array)
    view = dispatch.call("reshape", array, shape=shape)
    base, layout = place_of(array)
    direct = _reshaped(layout, shape)
    return tie(view, array, _whole(shape)) if direct is None else tie(view, base, direct)


def _expire_views(base: NDArray) -> None:
    arrays = [base]
    for array in arrays:  # It grows as it is read.
        if array._ties is not None and array._ties.views:
            references = list(array._ties.views.values())
            arrays += [view for reference in references if (view := reference()) is not None]
    # Each is stale before its base forgets it, so that Ctrl-C here loses no view.
    for view in arrays[:0:-1]:
        defer(view, partial(_refreshed, view._node))
        link: Any = ties_of(view).link
        link.base._ties.views.pop(id(view), None)


def _refreshed(node: tape.Node | None, view: NDArray) -> NDArray:
    ties = ties_of(view)
    assert ties.link is not None
    base, layout, seen = ties.link
    active = current().trace if isinstance(base._buf, trace.Value) else None
    with Scope(recording=False, trace=active):
        value = dispatch.call("strided", base, **layout._asdict())
    # Only a recorded write changes what the view's gradient flows through.
    latest = base._node
    variable = ties.variable
    only_attached = latest.__class__ is tape.Variable and (node is None or variable is not None)
    if latest is not seen and not only_attached:
        node = latest and tape.Window(view._spec, latest, layout)
        if variable is not None:
            node = ties.variable = tape.Variable(view._spec, node, variable.grad, variable.grad_req)
    ties.link = Link(base, layout, latest)
    _enrol(view, base)
    return alias(value, node)


def write_index(array: NDArray, index: Index | Layout, value: NDArray) -> None:
    """Write a value of the right shape, dtype and context at a basic index or a layout."""
    array = trace.lift(array)
    if isinstance(index, Layout):
        _write(array, index, value)
    else:
        base, layout = place_of(array)
        _write(base, _sliced(layout, index), value)


def write_strided(array: NDArray, layout: Layout, value: NDArray) -> None:
    """Do `strided_update` as a write to `array`, at the cost of the elements written."""
    spec, found = array._spec, value._spec
    attributes = {"strides": layout.strides, "offset": layout.offset}
    if found.shape != layout.shape:
        raise ShapeError(f"write_strided: the value has shape {found.shape}, not {layout.shape}")
    resolve.resolve(builtin["strided_update"], (spec, found), attributes)  # Its rules guard memory.
    write_index(array, layout, value)


def write(array: NDArray, value: NDArray) -> None:
    """Give an array the contents of another with the same spec."""
    state = current()
    ties = array._ties
    alone = ties is None or not (ties.link or ties.views or ties.variable)
    if alone and state.direct and not state.recording:
        array._buf = value._buf
    else:
        _write(*place_of(trace.lift(array)), value)


def _write(base: NDArray, layout: Layout, value: NDArray) -> None:
    value = trace.lift(value)
    link = value._ties and value._ties.link
    if link and link.base is base and link.layout == layout and not ties_of(value).variable:
        return  # The last step of `x[i] += v` writes a view onto itself.
    value = alias(value, value._node)
    if layout.shape == base.shape and layout.is_contiguous():
        if value._node and current().recording:  # A node of its own, as a copy has.
            value._node = tape.Node(value._spec, (value._node,))
        _replace(base, value)
    elif not _write_in_place(base, layout, value):
        attributes = {"strides": layout.strides, "offset": layout.offset}
        _replace(base, dispatch.call("strided_update", base, value, **attributes))


def _write_in_place(base: NDArray, layout: Layout, value: NDArray) -> bool:
    state = current()
    if state.trace is not None or isinstance(value._buf, trace.Value) or not may_overwrite(base):
        return False
    backend = backend_of(base.context)
    backend.update_in_place(base._buf, value._buf, layout.strides, layout.offset)
    written = alias(base, None)
    if state.recording and (base._node or value._node):
        attributes = {"strides": layout.strides, "offset": layout.offset}
        step = resolve.resolve(builtin["strided_update"], (base._spec, value._spec), attributes)
        tape.record(step, (base, value), written, state.training)
    _replace(base, written)
    return True


def may_overwrite(array: NDArray) -> bool:
    """Say whether nothing else can see the array's memory, once its views have let go."""
    ties = array._ties
    if ties is not None:
        if ties.link is not None:
            return False
        if ties.views:
            _expire_views(array)
    if sys.getrefcount(array._buf) != 2:  # The array's reference, and this call's.
        return False
    is_real = array._buf.__class__ is not trace.Value
    return is_real and backend_of(array._spec.context).is_private(array._buf)


def _replace(array: NDArray, value: NDArray) -> None:
    ties, node = array._ties, array._node
    variable = ties and ties.variable
    if current().recording:
        node = value._node or (node and tape.Blocked(array._spec, (node,)))
        if variable and node:
            node = tape.Rewritten(node, variable)
    elif variable:
        node = variable
    elif node is not None and node.__class__ is not tape.Boundary:
        trace.require_local(array, "an unrecorded write to an outside array, after a recorded one,")
    if ties is not None:
        if ties.link is not None:
            base, layout, _ = ties.link
            _write(base, layout, value)
            ties.link = Link(base, layout, base._node)
            _enrol(array, base)
        if ties.views:
            _expire_views(array)
    array._buf, array._node = value._buf, node
