"""A differentiable step written as a class, for one-off gradients that need no op."""

from __future__ import annotations

import copy
from collections.abc import Sequence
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
        self.saved_tensors = tuple(map(_snapshot, arrays))

    def __call__(self, *inputs: Any) -> Any:
        inputs = tuple(trace.lift(x) if isinstance(x, NDArray) else x for x in inputs)
        arrays = [x if isinstance(x, NDArray) else None for x in inputs]
        parents = [None if x is None else x._node for x in arrays]
        # Each call has its own copy, so one instance serves many calls and many threads.
        call = copy.copy(self)
        with Scope(recording=False):
            result = call.forward(*inputs)
        _report_back(call, self)
        several = isinstance(result, tuple | list)
        for x in result if several else (result,):
            if not isinstance(x, NDArray):
                raise AutogradError(
                    f"{type(self).__name__}.forward must return arrays, not a {type(x).__name__}"
                )
        outputs = tuple(map(_snapshot, result if several else (result,)))
        vars(call).update({name: _snapshot(value) for name, value in vars(call).items()})
        if current().recording and any(parents) and any(is_inexact(x.dtype) for x in outputs):
            node = _FunctionNode(self, call, arrays, parents, outputs, several)
            tape.connect(node, outputs if several else outputs[0])
        return outputs if several else outputs[0]


def _report_back(call: Function, original: Function) -> None:
    """Show the user's instance what a call noted on `self`, apart from arrays."""
    for name, value in vars(call).items():
        if name != "saved_tensors" and not isinstance(value, NDArray):
            setattr(original, name, value)


def _snapshot(value: Any) -> Any:
    return alias(trace.lift(value), None) if isinstance(value, NDArray) else value


class _FunctionNode(tape.Node):
    __slots__ = ("function", "inputs", "original", "origins", "outputs")

    def __init__(
        self,
        original: Function,
        function: Function,
        inputs: Sequence[NDArray | None],
        parents: Sequence[tape.Node | None],
        outputs: Sequence[NDArray],
        several: bool,
    ) -> None:
        super().__init__(None if several else outputs[0]._spec, parents)
        self.original = original
        self.function: Any = function
        self.inputs = [None if x is None else x._spec for x in inputs]
        self.outputs: list[Spec] = [x._spec for x in outputs]
        # Which input, or which output (negative), each saved array is: higher orders need it.
        known = {id(x._buf): -1 - i for i, x in enumerate(outputs)}
        known |= {id(x._buf): i for i, x in enumerate(inputs) if x is not None}
        kept = [*function.saved_tensors, *vars(function).values()]
        self.origins = {id(x): known.get(id(x._buf)) for x in kept if isinstance(x, NDArray)}

    def release(self) -> None:
        self.parents = self.function = None

    def _relinked(self, value: Any) -> Any:
        if not isinstance(value, NDArray):
            return value
        origin, node = self.origins.get(id(value)), None
        if origin is not None and self.parents is not None:
            if origin >= 0:
                node = self.parents[origin]
            else:
                node = self if self.spec else tape.Port(value._spec, self, -1 - origin)
        return alias(value, node)

    def backward(self, grad: Any, wanted: Sequence[object]) -> Sequence[tape.Cotangent]:
        function = copy.copy(self.function)
        vars(function).update({name: self._relinked(x) for name, x in vars(function).items()})
        function.saved_tensors = tuple(map(self._relinked, function.saved_tensors))
        result = function.backward(*((grad,) if self.spec else tape.dense(grad, self.outputs)))
        _report_back(function, self.original)
        return tape.checked(type(function).__name__, result, self.inputs, wanted)
