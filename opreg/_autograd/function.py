"""A differentiable step written as a class, for one-off gradients that need no op."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy

from opreg import _intrinsics
from opreg._autograd import gradients
from opreg.core import backward, doubts, recording, tape, trace, tree, views
from opreg.core.array import NDArray, alias
from opreg.core.context import Spec
from opreg.core.dtypes import is_inexact
from opreg.core.state import Scope, current
from opreg.errors import AutogradError, TraceError, warn

_SETTINGS = (type(None), int, str, bytes, slice, type, numpy.dtype, numpy.integer, numpy.bool_)


class Function:
    """Subclass this, define `forward` and `backward`, and call an instance.

    Nothing in `forward` is recorded, so there is a warning where that would lose a gradient:

    - It uses a recorded array that is not an input of its own, such as a layer's weight. There is
      none if `backward` reruns that code and calls `backward()`: those gradients join the pass.
    - It writes to a recorded input, and does not return it. The write is then undone.
    - It saves on `self` something that it computed, other than an output, and a second derivative
      needs that. To find out, both methods run once more, on stand-ins.
    """

    saved_tensors: tuple[Any, ...] = ()

    def forward(self, *inputs: Any) -> Any:
        """Compute the output, or a tuple of outputs. Nothing here is recorded."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def backward(self, *output_grads: Any) -> Any:
        """Return a gradient, or None, for each input."""
        raise AutogradError(f"{type(self).__name__} must define backward() to be differentiated")

    def save_for_backward(self, *arrays: Any) -> None:
        """Keep arrays, as they are now, for `backward` to find in `saved_tensors`."""
        self.saved_tensors = tree.mapped(_snapshot, arrays)

    def __call__(self, *inputs: Any) -> Any:
        inputs = tuple(trace.lift(x) if isinstance(x, NDArray) else x for x in inputs)
        given = [_snapshot(x) if isinstance(x, NDArray) and x._node else x for x in inputs]
        state, start = current(), tape.next_rank()
        uses = tape.Uses() if state.recording else state.uses
        # Each call has its own copy, so one instance serves many calls and many threads.
        call = copy.copy(self)
        before = dict(vars(call))
        with Scope(recording=False, uses=uses):
            result = call.forward(*inputs)
        noted = _noted(call, before)
        _report_back(noted, self)
        several = isinstance(result, tuple | list)
        returned = result if several else (result,)
        for x in returned:
            if not isinstance(x, NDArray):
                raise AutogradError(
                    f"{type(self).__name__}.forward must return arrays, not a {type(x).__name__}"
                )
        outputs = tuple(x.detach() for x in returned)
        if uses is not None:
            uses.note(map(trace.lift, returned))
        if not state.recording:
            return outputs if several else outputs[0]
        assert uses is not None
        parents = [x._node if isinstance(x, NDArray) else None for x in given]
        hidden = _hidden(uses, parents, start, noted)
        if state.uses is not None:
            state.uses.update(uses)
        if (hidden or any(parents)) and any(is_inexact(x.dtype) for x in outputs):
            node = _FunctionNode(self, call, before, noted, given, outputs, several)
            node.parents = [*parents, *hidden]
            tape.connect(node, outputs if several else outputs[0])
            if state.trace is not None and state.trace.spells_gradients:
                outputs = node.as_op(outputs, given, not set(hidden) <= _constants(state.trace))
        for x, old in zip(inputs, given, strict=True):
            if x is not old and x._buf is not old._buf:
                _settle_write(type(self).__name__, x, old, outputs)
        return outputs if several else outputs[0]


def _hidden(
    uses: tape.Uses, parents: Sequence[tape.Origin | None], start: int, noted: dict[str, Any]
) -> list[tape.Origin]:
    """List the nodes of the recorded arrays that `forward` used, though they were no inputs."""
    kept = set(map(id, tree.arrays(noted)))
    found = []
    for node, reference in uses.items():
        # What `forward` recorded is its own affair, but a layer may make its weights in there.
        array = reference() if isinstance(node, tape.Variable) else None
        is_outside = node.rank > start or (array is not None and id(array) not in kept)
        is_outside |= isinstance(node, tape.Boundary)  # A trace makes it at the first use.
        if is_outside and node not in parents and getattr(node, "grad_req", None) != "null":
            found.append(node)
    return found


def _constants(active: trace.Trace) -> set[tape.Origin | None]:
    """A Graph's trace records every weight, those that have no gradient too."""
    return {x.node for x in active.inputs if x.captured is not None and x.captured._node is None}


def _settle_write(name: str, x: NDArray, old: NDArray, outputs: Sequence[NDArray]) -> None:
    """Make a write to a recorded input a part of the tape, or else undo it."""
    result = next((out for out in outputs if out._buf is x._buf), None)
    with Scope(recording=False):
        views.write(x, old)
    if result is not None:
        views.write(x, result)
    else:
        warn(
            f"{name}.forward wrote to a recorded input, which has no gradient for that, so the "
            "write is undone; return the written array as an output, or write to a copy()"
        )


def _noted(call: Function, before: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that a call has set."""
    return {
        name: x for name, x in vars(call).items() if name not in before or before[name] is not x
    }


def _report_back(noted: dict[str, Any], original: Function) -> None:
    """Show the user's instance what a call noted on `self`, apart from arrays."""
    for name, value in noted.items():
        if name != "saved_tensors" and not tree.arrays(value):
            setattr(original, name, value)


def _snapshot(array: NDArray) -> NDArray:
    array = trace.lift(array)
    return alias(array, array._node)


def _changed(change: Callable[[NDArray], NDArray], attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: tree.mapped(change, value) for name, value in attributes.items()}


class _FunctionNode(tape.Origin):
    """Its parents are those of the inputs, and then those of the hidden arrays."""

    __slots__ = ("check", "function", "inputs", "kept", "original", "outputs", "results")

    def __init__(
        self,
        original: Function,
        function: Function,
        before: dict[str, Any],
        noted: dict[str, Any],
        inputs: Sequence[Any],
        outputs: Sequence[NDArray],
        several: bool,
    ) -> None:
        super().__init__(None if several else outputs[0]._spec)
        self.original = original
        self.function: Any = function
        held = {name: x for name, x in before.items() if isinstance(x, NDArray)}
        self.kept: Any = _changed(_snapshot, held | noted)
        vars(function).update(self.kept)
        self.inputs = [x._spec if isinstance(x, NDArray) else None for x in inputs]
        self.outputs: list[Spec] = [x._spec for x in outputs]
        # Higher orders must know which saved arrays are outputs. Saved inputs keep their nodes.
        given = {id(x._buf) for x in inputs if isinstance(x, NDArray)}
        made = {id(x._buf): i for i, x in enumerate(outputs) if id(x._buf) not in given}
        self.results: dict[int, int] = {}
        self.check = None
        doubtful = set()
        for name in noted:
            for x in tree.leaves(self.kept[name]):
                if not isinstance(x, NDArray):
                    if not _is_setting(x):
                        doubtful.add(name)
                elif is_inexact(x.dtype) and id(x._buf) in made:
                    self.results[id(x)] = made[id(x._buf)]
                elif is_inexact(x.dtype) and id(x._buf) not in given and x._node is None:
                    doubtful.add(name)
        if doubtful:
            forms = [x._spec if isinstance(x, NDArray) else x for x in inputs]
            is_read = partial(_reads, function, doubtful, self.outputs)
            self.check = partial(_check_saved, original, before, forms, is_read)

    def release(self) -> None:
        self.parents = self.function = self.kept = self.check = None

    def as_op(
        self, outputs: Sequence[NDArray], inputs: Sequence[Any], hidden: bool
    ) -> tuple[NDArray, ...]:
        """Pass the outputs through an op whose gradient is `backward`, for a Graph to hold."""
        name, form, count = type(self.function).__name__, self.kept, len(outputs)
        if hidden:
            raise TraceError(
                f"{name}.forward uses an array with a gradient that is not one of its inputs, "
                "which a Graph cannot hold; pass it as an input, or use its detach()"
            )
        arrays, saved = [x for x in inputs if isinstance(x, NDArray)], tree.arrays(form)
        results = [self.results.get(id(x)) for x in saved]
        original, function, check, specs = self.original, self.function, self.check, self.inputs

        def identity(*given: Spec) -> Any:
            return given[:count], lambda *buffers: buffers[:count]

        def rule(grad: Any, out: Any, given: Any) -> Any:
            own, kept = given[count : count + len(arrays)], given[count + len(arrays) :]
            kept = [x if i is None else out[i] for x, i in zip(kept, results, strict=True)]
            call = copy.copy(function)
            vars(call).update(tree.rebuild(form, iter(kept)))
            before = dict(vars(call))
            grads = recording.checked(name, call.backward(*grad), specs, specs)
            _report_back(_noted(call, before), original)
            grads = [x for x, spec in zip(grads, specs, strict=False) if spec]
            if check is not None and current().recording:
                tracked = [spec is not None and is_inexact(spec.dtype) for spec in specs]
                grads = doubts.doubted(grads, [x._node for x in own], partial(check, tracked))
            grads = [None if x is tape.ZERO else x for x in grads]
            return *[None] * count, *grads, *[None] * len(kept)

        identity.passes = count  # type: ignore[attr-defined]
        op: Any = _intrinsics.intrinsic(identity, name)
        op.gradient(rule)
        found: tuple[NDArray, ...] = op(*(x.detach() for x in outputs), *arrays, *saved)
        return found

    def _relinked(self, array: NDArray) -> NDArray:
        position = self.results.get(id(array))
        if position is None:
            return alias(array, array._node)
        return alias(array, self if self.spec else tape.Port(array._spec, self, position))

    def backward(self, grad: Any, wanted: Sequence[object]) -> Sequence[tape.Cotangent]:
        assert self.parents is not None
        name, count = type(self.function).__name__, len(self.inputs)
        run = partial(self._run, grad, wanted)
        if not current().recording:
            return run()
        parents = self.parents
        grads = doubts.run_rule(name, parents, run)
        if self.check is None:
            return grads
        check = partial(self.check, [parent is not None for parent in parents[:count]])
        return doubts.doubted(grads, parents[:count], check)

    def _run(self, grad: Any, wanted: Sequence[object]) -> list[tape.Cotangent]:
        function = copy.copy(self.function)
        name, count = type(function).__name__, len(self.inputs)
        vars(function).update(_changed(self._relinked, self.kept))
        before = dict(vars(function))
        heads = (grad,) if self.spec else recording.dense(grad, self.outputs)
        hidden: Any = (self.parents or ())[count:]
        found: dict[Any, Any] = {}
        result = None
        if not hidden:
            result = function.backward(*heads)
        elif any(wanted[:count]) or type(function).backward is not Function.backward:
            result, found = gradients.diverting(hidden, partial(function.backward, *heads))
        _report_back(_noted(function, before), self.original)
        if any(want is not None and want not in found for want in wanted[count:]):
            warn(
                f"{name}.forward uses a recorded array that is not one of its inputs, so that "
                "gets no gradient from it; pass it as an input of its own, or use its detach()"
            )
        grads = recording.checked(name, result, self.inputs, wanted) if any(wanted[:count]) else []
        grads += [None] * (count - len(grads))
        return grads + [found.get(node) for node in hidden]


def _is_setting(value: Any) -> bool:
    """Say whether a value has no derivative, whatever it was computed from."""
    is_discrete = isinstance(value, numpy.ndarray) and value.dtype.kind in "biu"
    return is_discrete or isinstance(value, _SETTINGS)


def _reads(function: Function, names: Iterable[str], outputs: Sequence[Spec]) -> bool:
    """Say whether `backward` needs some attributes: it fails when they hold nothing of use."""
    call = copy.copy(function)
    vars(call).update(dict.fromkeys(names, object()))
    try:
        trace.Trace(opens_composites=True).run(call.backward, outputs)
    except Exception:
        return True
    return False


def _check_saved(
    original: Function,
    before: dict[str, Any],
    forms: Sequence[Any],
    is_read: Callable[[], bool],
    tracked: Sequence[bool],
) -> None:
    """Warn if `backward` depends on the inputs by way of what `forward` computed and saved."""
    try:
        if not (is_read() and _uses_saved(original, before, forms, tracked)):
            return
        verdict = "lacks"
    except Exception:  # It reads values, so nothing shows that they are constant.
        verdict = "may lack"
    warn(
        f"{type(original).__name__}: this second derivative {verdict} a term, since backward uses "
        "what forward computed unrecorded; save only inputs and outputs, and compute from those"
    )


def _uses_saved(
    original: Function, before: dict[str, Any], forms: Sequence[Any], tracked: Sequence[bool]
) -> bool:
    """Run both passes again on stand-ins, and this time record `forward`."""
    scratch, call = trace.Trace(opens_composites=True), copy.copy(original)
    vars(call).clear()
    vars(call).update(before)
    inputs = [
        scratch.add_input(form, flag) if isinstance(form, Spec) else form
        for form, flag in zip(forms, tracked, strict=True)
    ]
    arrays = [x for x in inputs if isinstance(x, NDArray)]
    targets = [x._node for x in arrays]
    with Scope(trace=scratch, recording=True):
        result = call.forward(*inputs)
        outputs = result if isinstance(result, tuple | list) else (result,)
        linked = {id(x._buf) for x in (*arrays, *outputs)}
        for x in arrays:
            x._node = None
        cut = _changed(lambda x: x.detach() if id(x._buf) in linked else x, _noted(call, before))
        vars(call).update(cut)
        result = call.backward(*(scratch.add_input(x._spec, tracked=False) for x in outputs))
        grads = result if isinstance(result, tuple | list) else (result,)
        grads = [grad() if callable(grad) else grad for grad in grads]
        seeds = [(x._node, x.detach()) for x in grads if isinstance(x, NDArray)]
        with Scope(recording=False):
            found = backward.propagate(seeds, targets, retain_graph=True)
    return any(grad is not tape.ZERO for grad in found.values())
