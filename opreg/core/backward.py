"""Walking the tape from the last node to the first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from opreg.core import dispatch, host, state, tape, views
from opreg.core.array import NDArray, wrap
from opreg.core.context import Context, Spec, current_context
from opreg.core.errors import AutogradError


def filled(value: int, spec: Spec) -> NDArray:
    fill = host.constant(value, spec.dtype, spec.context)
    return dispatch.call("full", fill, shape=spec.shape) if spec.shape else fill


def zeros(spec: Spec) -> NDArray:
    return filled(0, spec)


def propagate(
    seeds: Iterable[tuple[tape.Node | None, Any]],
    targets: Sequence[tape.Node | None] | None,
    *,
    retain_graph: bool,
    stop_at_targets: bool = False,
) -> dict[tape.Node, Any]:
    """Return the gradient, an array or ZERO, of each target that the seeds reach.

    With no targets, every attached array is one. The rules' own ops are recorded if recording is
    on, and nothing but the tape is changed.
    """
    zero, port = tape.ZERO, tape.Port
    sums: dict[tape.Node, Any] = {}
    patches: dict[tape.Node, list[tape.Patch]] = {}
    queue: list[tuple[int, tape.Node]] = []
    found: dict[tape.Node, Any] = {}

    def send(node: tape.Node, grad: Any) -> None:
        if grad.__class__ is tape.Patch:
            patches.setdefault(node, []).append(grad)
            grad = zero
        earlier = sums.get(node)
        if earlier is None:
            heapq.heappush(queue, (node.rank, node))
            sums[node] = grad
        elif grad is not zero:
            sums[node] = grad if earlier is zero else earlier + grad

    for start, grad in seeds:
        if start is not None:
            send(start, grad)
    goals = None if targets is None else {node for node in targets if node is not None}
    useful = None if goals is None else _leading_to(goals, sums, stop_at_targets)
    outer = now = state.current()
    default = current_context()
    try:
        while queue:
            node = heapq.heappop(queue)[1]
            grad = sums.pop(node)
            if grad is not zero and node.spec is not None:
                # A handle of its own, with the only reference to the buffer if that is possible.
                grad = wrap(grad._buf, grad._spec, grad._node)
            if patches and node in patches:
                grad = _patched(grad, patches.pop(node), node.spec)
            if node in goals if goals is not None else node.is_end:
                found[node] = grad
                if stop_at_targets:
                    continue
                if node.parents and grad is not zero:
                    grad = wrap(grad._buf, grad._spec, grad._node)
            parents = node.parents
            if parents is None and grad is not zero:
                raise AutogradError(
                    "backward: this graph was freed by an earlier backward; pass "
                    "retain_graph=True to the first one, or record the forward pass again"
                )
            if not parents:
                continue
            wanted = parents if useful is None else [p if p in useful else None for p in parents]
            if useful is not None and not any(wanted):
                continue
            if node.__class__ is port:
                owner: Any = parents[0]
                if owner not in sums:
                    send(owner, {})
                _add_output(sums[owner], node.position, grad)
            else:
                # Rules run in the forward pass's mode, and make new arrays on its context.
                context = node.spec.context if node.spec is not None else _context_of(node)
                if node.training is not now.training or context is not default:
                    now = now.replace({"training": node.training, "contexts": (context,)})
                    default = context
                    state.install(now)
                _pass_on(node, grad, wanted, send)
            if not retain_graph and grad is not zero and node.spec is not None:
                node.release()
    finally:
        if now is not outer:
            state.install(outer)
    return found


def _context_of(node: tape.Node) -> Context:
    context: Context = next(p for p in node.parents or () if p is not None).spec.context
    return context


def _pass_on(node: tape.Node, grad: Any, wanted: Sequence[tape.Node | None], send: Any) -> None:
    zero = tape.ZERO
    all_zero = grad is zero or (node.spec is None and all(g is zero for g in grad.values()))
    if all_zero and not node.routes_zeros:
        grads: Sequence[Any] = [zero] * len(wanted)
    else:
        grads = node.backward(grad, wanted)
    for parent, result in zip(wanted, grads, strict=False):
        if parent is not None and result is not None:
            send(parent, result)


def _add_output(grads: dict[int, Any], position: int, grad: Any) -> None:
    earlier = grads.get(position, tape.ZERO)
    if earlier is tape.ZERO:
        grads[position] = grad
    elif grad is not tape.ZERO:
        grads[position] = earlier + grad


def _leading_to(goals: set[tape.Node], starts: Iterable[tape.Node], stop: bool) -> set[tape.Node]:
    """Find the nodes with a goal behind them. A freed node may hide one, so it counts."""
    oldest = max((goal.rank for goal in goals), default=0)
    seen, stack = set(starts), list(starts)
    while stack:
        node = stack.pop()
        for parent in () if stop and node in goals else node.parents or ():
            if parent is not None and parent not in seen and parent.rank <= oldest:
                seen.add(parent)
                stack.append(parent)
    useful = set(goals)
    for node in sorted(seen, key=lambda node: -node.rank):
        if node.parents is None or not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def _patched(grad: Any, patches: list[tape.Patch], spec: Spec) -> NDArray:
    if grad is tape.ZERO:
        joined = _tiled(patches, spec)
        if joined is not None:
            return joined
        first = patches.pop()
        grad = zeros(spec)
        views.write_index(grad, first.index, first.value)
    for patch in patches:
        total = dispatch.call("slice", grad, index=patch.index) + patch.value
        views.write_index(grad, patch.index, total)
    result: NDArray = grad
    return result


def _tiled(patches: list[tape.Patch], spec: Spec) -> NDArray | None:
    """Concatenate patches that cover one axis exactly, as those of a split or an unstack do."""
    pieces = []
    for patch in patches:
        box = [e if isinstance(e, tuple) else (e, 1, 1) for e in patch.index if e is not None]
        cut = [axis for axis, size in enumerate(spec.shape) if box[axis] != (0, size, 1)]
        if len(cut) != 1 or box[cut[0]][2] != 1:
            return None
        pieces.append((cut[0], box[cut[0]][0], tuple(count for _, count, _ in box), patch.value))
    pieces.sort(key=lambda piece: piece[1])
    axis, end = pieces[0][0], 0
    for piece_axis, start, shape, _ in pieces:
        if (piece_axis, start) != (axis, end):
            return None
        end += shape[axis]
    if end != spec.shape[axis]:
        return None
    parts = [
        value if value.shape == shape else dispatch.call("reshape", value, shape=shape)
        for _, _, shape, value in pieces
    ]
    return dispatch.call("concat", *parts, axis=axis)
