"""A differentiable step written as a class, for one-off gradients that need no op."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opreg.core import tape, trace
from opreg.core.array import NDArray, alias
from opreg.core.context import Spec
from opreg.core.dtypes import is_inexact
from opreg.core.errors import AutogradError
from opreg.core.state import Scope, current


class Function:
    """Subclass this, define `forward` and `backward`, and call an instance."""

    saved_tensors: tuple[Any, ...] = ()

    def forward(self, *inputs: Any) -> Any:
        """Compute the output, or a tuple of outputs. Nothing here is recorded."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def backward(self, *output_grads: Any) -> Any:
        """Return a gradient, or None, for each input."""
        raise AutogradError(f"{type(self).__name__} must define backward() to be differentiated")

    def save_for_backward(self, *arrays: Any) -> None:
        """Keep arrays, as they are now, for `backward` to find in `saved_tensors`."""
        self.saved_tensors = _mapped(_snapshot, arrays)

    def __call__(self, *inputs: Any) -> Any:
        inputs = tuple(trace.lift(x) if isinstance(x, NDArray) else x for x in inputs)
        arrays = [x if isinstance(x, NDArray) else None for x in inputs]
        parents = [None if x is None else x._node for x in arrays]
        # Each call has its own copy, so one instance serves many calls and many threads.
        call = copy.copy(self)
        before = dict(vars(call))
        with Scope(recording=False):
            result = call.forward(*inputs)
        noted = _noted(call, before)
        _report_back(noted, self)
        several = isinstance(result, tuple | list)
        for x in result if several else (result,):
            if not isinstance(x, NDArray):
                raise AutogradError(
                    f"{type(self).__name__}.forward must return arrays, not a {type(x).__name__}"
                )
        outputs = tuple(x.detach() for x in (result if several else (result,)))
        if current().recording and any(parents) and any(is_inexact(x.dtype) for x in outputs):
            kept = {name: x for name, x in before.items() if isinstance(x, NDArray)} | noted
            node = _FunctionNode(self, call, kept, arrays, outputs, several)
            node.parents = parents
            tape.connect(node, outputs if several else outputs[0])
        return outputs if several else outputs[0]


def _noted(call: Function, before: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that a call has set."""
    return {
        name: x for name, x in vars(call).items() if name not in before or before[name] is not x
    }


def _report_back(noted: dict[str, Any], original: Function) -> None:
    """Show the user's instance what a call noted on `self`, apart from arrays."""
    for name, value in noted.items():
        if name != "saved_tensors" and _mapped(_snapshot, value) is value:
            setattr(original, name, value)


def _snapshot(array: NDArray) -> NDArray:
    array = trace.lift(array)
    return alias(array, array._node)


def _mapped(change: Callable[[NDArray], NDArray], value: Any) -> Any:
    """Change the arrays in nested lists, tuples and dicts. What holds none stays as it is."""
    if isinstance(value, NDArray):
        return change(value)
    if type(value) not in (list, tuple, dict):
        return value
    old = list(value.values()) if type(value) is dict else value
    new = [_mapped(change, item) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


class _FunctionNode(tape.Node):
    __slots__ = ("function", "inputs", "kept", "original", "outputs", "results")

    def __init__(
        self,
        original: Function,
        function: Function,
        kept: dict[str, Any],
        inputs: Sequence[NDArray | None],
        outputs: Sequence[NDArray],
        several: bool,
    ) -> None:
        super().__init__(None if several else outputs[0]._spec)
        self.original = original
        self.function: Any = function
        self.kept: Any = _mapped(_snapshot, kept)
        vars(function).update(self.kept)
        self.inputs = [None if x is None else x._spec for x in inputs]
        self.outputs: list[Spec] = [x._spec for x in outputs]
        # Higher orders must know which saved arrays are outputs. Saved inputs keep their nodes.
        given = {id(x._buf) for x in inputs if x is not None}
        made = {id(x._buf): i for i, x in enumerate(outputs) if id(x._buf) not in given}
        self.results: dict[int, int] = {}

        def find(x: NDArray) -> NDArray:
            if id(x._buf) in made and is_inexact(x.dtype):
                self.results[id(x)] = made[id(x._buf)]
            return x

        _mapped(find, self.kept)

    def release(self) -> None:
        self.parents = self.function = self.kept = None

    def _relinked(self, array: NDArray) -> NDArray:
        position = self.results.get(id(array))
        if position is None:
            return alias(array, array._node)
        return alias(array, self if self.spec else tape.Port(array._spec, self, position))

    def backward(self, grad: Any, wanted: Sequence[object]) -> Sequence[tape.Cotangent]:
        function = copy.copy(self.function)
        vars(function).update(_mapped(self._relinked, self.kept))
        before = dict(vars(function))
        result = function.backward(*((grad,) if self.spec else tape.dense(grad, self.outputs)))
        _report_back(_noted(function, before), self.original)
        return tape.checked(type(function).__name__, result, self.inputs, wanted)
