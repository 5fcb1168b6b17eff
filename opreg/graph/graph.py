"""Graph: what a function computes, as a value that knows no backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import attrs

from opreg import _intrinsics, rules
from opreg._backward.residuals import hide_unused
from opreg.core import host, resolve, tape, tree, views
from opreg.core.array import NDArray, alias, wrap
from opreg.core.context import Context
from opreg.core.dtypes import is_inexact
from opreg.core.state import Scope, current
from opreg.core.trace import EagerOnlyError, Node, Trace, Value, lift, nodes_behind
from opreg.errors import ArgumentError, ContextError, DTypeError, ShapeError, TraceError

_NONE = MappingProxyType[Any, Any]({})
Apply = Callable[[Node, list[Any]], Any]


class Write(NamedTuple):
    """The last value of an input or a weight that the function wrote to."""

    target: Value
    value: Value
    is_recorded: bool
    array: NDArray | None  # Of a weight.


def require_apart(written: Sequence[NDArray], arrays: Iterable[NDArray]) -> None:
    """A Graph has a value for each outside array, so a write to one would not show in another."""

    def root(x: NDArray) -> int:
        return id(views.root_of(lift(x)))

    sharers = Counter(map(root, arrays if written else ()))
    for x in written:
        if sharers[root(x)] > 1:
            raise EagerOnlyError(
                f"the function writes to an outside array of shape {x.shape}, and also takes "
                "another that shares its memory; use one of them, and take views of it inside"
            )


def are_keys(value: Value) -> bool:
    """Say whether what a graph draws at each call is random keys."""
    word = "uint32" if rules.holds("uint32", value.context) else "int32"
    return bool(value.dtype == word and value.shape[-1:] == (2,))


def commit(writes: Sequence[Write], values: Sequence[NDArray]) -> None:
    """Make a Graph's writes, given the values that were computed for them."""
    for write, value in zip(writes, values, strict=True):
        assert write.array is not None
        with Scope(recording=write.is_recorded and current().recording):
            views.write(write.array, value.as_in_context(write.array.context, copy_grad=False))


@attrs.frozen(eq=False, init=False, repr=False)
class Graph:
    """The ops that a function calls, in order, with composites whole. `opreg.trace` makes one.

    `weights` maps the value of each captured array or parameter to that array.
    """

    inputs: tuple[Value, ...]
    weights: Mapping[Value, NDArray]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    _draws: Mapping[Value, Callable[[], Any]]
    _writes: tuple[Write, ...]
    _form: Any  # What the function returned, with an array wherever an output goes.
    _values: tuple[Value, ...]  # A node holds its outputs weakly, and these keep their identity.

    def __init__(self) -> None:
        raise ArgumentError("make a Graph with opreg.trace(function, *args)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the nodes as ordinary calls, on the arrays in the arguments and on their device."""
        return tree.rebuild(self._form, iter(self._evaluate(tree.arrays((args, kwargs)), call)))

    def decompose(self, keep: Callable[[Node], bool] | None = None) -> Graph:
        """Put its body in the place of each composite that is not kept, down to primitives.

        The result has the bodies' gradients, and not those of the opened ops' own rules. An op
        whose rule is a surrogate therefore stays whole.
        """

        def opening(node: Node, arrays: list[Any]) -> Any:
            rule = node.op._gradient
            body = None if (rule and rule.surrogate) or (keep and keep(node)) else body_of(node)
            if body is None:
                return call(node, arrays)
            return body._evaluate([x for x in arrays if x is not None], opening)

        def function(*arrays: NDArray) -> Any:
            return tree.rebuild(self._form, iter(self._evaluate(arrays, opening)))

        return trace_specs(function, self.inputs)

    def _evaluate(self, arrays: Sequence[NDArray], apply: Apply) -> list[Any]:
        """Interpret the graph. `apply(node, operands)` gives one result or a sequence of them."""
        places = self._places(arrays)
        known = dict(zip(self.inputs, arrays, strict=True))
        outside = {**known, **self.weights}
        writes = [write._replace(array=outside[write.target]) for write in self._writes]
        require_apart([outside[write.target] for write in writes], outside.values())
        for value, weight in self.weights.items():
            known[value] = weight.as_in_context(places(weight.context), copy_grad=False)
        for value, produce in self._draws.items():
            known[value] = host.per_call(produce, value.shape, value.dtype, places(value.context))

        def read(value: Value | None) -> Any:
            if value is not None and value not in known:
                assert value.data is not None
                known[value] = host.adopt(value.data, places(value.context))
            return value and known[value]

        results = [*self.outputs, *(write.value for write in self._writes)]
        last_read = {value: node for node in self.nodes for value in node.inputs}
        kept = {*results, *self.inputs}
        for node in self.nodes:
            operands = list(map(read, node.inputs))
            for used in filter(None, node.inputs):
                if last_read[used] is node and used not in kept:
                    known.pop(used, None)
            result = apply(_placed(node, places), operands)
            parts = result if isinstance(result, tuple | list) else (result,)
            known.update(zip(node.outputs, parts, strict=True))
        # Handles of their own, since the writes below must not show in them.
        found = [x.copy() if isinstance(x, NDArray) else x for x in map(read, results)]
        commit(writes, found[len(self.outputs) :])
        return found[: len(self.outputs)]

    def _places(self, arrays: Sequence[NDArray]) -> Callable[[Context], Context]:
        """Check the arrays against the inputs, and say where each traced context now is."""
        if len(arrays) != len(self.inputs):
            raise ArgumentError(f"the graph takes {len(self.inputs)} arrays, but got {len(arrays)}")
        places: dict[Context, Context] = {}
        for position, (value, x) in enumerate(zip(self.inputs, arrays, strict=True)):
            subject = f"input {position} of the graph"
            if x.shape != value.shape:
                raise ShapeError(f"{subject} was traced with shape {value.shape}, not {x.shape}")
            if x.dtype != value.dtype:
                raise DTypeError(f"{subject} was traced as {value.dtype}, not as {x.dtype}")
            if places.setdefault(value.context, x.context) is not x.context:
                raise ContextError(
                    f"{subject} is on {x.context}, but one that was traced beside it is on "
                    f"{places[value.context]}; move one with as_in_context()"
                )
        return lambda context: places.get(context, context)

    def _opreg_parts(self) -> list[NDArray]:
        """Its weights are all the state that it has."""
        return list(self.weights.values())

    def __repr__(self) -> str:
        leaves = {"x": self.inputs, "w": self.weights, "random": self._draws}
        names: dict[Value | None, str] = {None: "None"}
        names |= {v: f"{kind}{i}" for kind, part in leaves.items() for i, v in enumerate(part)}
        names |= {value: f"v{i}" for i, value in enumerate(self._values)}

        def shown(value: Any) -> str:
            return names.get(value) or (_typed(value) if value.shape else str(value.data))

        def declared(values: Any) -> str:
            return ", ".join(f"{names[value]}: {_typed(value)}" for value in values)

        lines = [
            f"{word} {declared(part)}"
            for word, part in zip(_WORDS, leaves.values(), strict=True)
            if part
        ]
        for node in self.nodes:
            given = [*map(shown, node.inputs), *(f"{k}={v!r}" for k, v in node.attributes.items())]
            lines.append(f"{declared(node.outputs)} = {node.op.name}({', '.join(given)})")
        lines += [f"{names[write.target]}[...] = {shown(write.value)}" for write in self._writes]
        lines.append(f"return {', '.join(map(shown, self.outputs))}")
        return "\n".join(" ".join(line.split()) for line in lines)


_WORDS = ("inputs", "weights", "draws")


def _typed(value: Value) -> str:
    return f"{value.dtype.name}{list(value.shape)}"


def _placed(node: Node, places: Callable[[Context], Context]) -> Any:
    """Only a move names its contexts."""
    if node.op is not _intrinsics.transfer:
        return node
    attributes = {name: places(context) for name, context in node.attributes.items()}
    moved = attrs.evolve(node.step.call, attributes=attributes)
    return Node(resolve.Step(node.op, moved, None, "native", None), node.inputs)


def call(node: Node, arrays: Sequence[Any]) -> Any:
    """Apply a node's op to arrays, in the modes in which it was traced."""
    if node.op is _intrinsics.detach and arrays[1] is None:
        return arrays[0].detach()  # Off the tape, so that what follows needs no gradient rule.
    if node.modes is current().modes:
        return node.op(*arrays, **node.attributes)
    with Scope(**node.modes):
        return node.op(*arrays, **node.attributes)


def graph_of(
    trace: Trace, outputs: Sequence[Value], writes: Sequence[Write] = (), form: Any = None
) -> Graph:
    """Make the Graph of what some values need."""
    nodes = nodes_behind([*outputs, *(write.value for write in writes)])
    graph = object.__new__(Graph)
    weights = {x.value: x.captured for x in trace.inputs if x.captured is not None}
    graph.__attrs_init__(
        tuple(x.value for x in trace.inputs if x.captured is None),
        MappingProxyType(weights),
        tuple(nodes),
        tuple(outputs),
        dict(trace.sources),
        tuple(writes),
        form,
        tuple(value for node in nodes for value in node.outputs),
    )
    return graph


def graph_between(
    inputs: Sequence[Value], outputs: Sequence[Value], weights: Mapping[Value, NDArray] = _NONE
) -> Graph:
    """Cut out the nodes that lead from some values to others. It returns a list, and is pure."""
    nodes = nodes_behind(outputs, {value.source for value in inputs if value.source})
    graph, held = object.__new__(Graph), MappingProxyType(weights)
    form = [wrap(None, value.spec) for value in outputs]
    values = tuple(value for node in nodes for value in node.outputs)
    graph.__attrs_init__(tuple(inputs), held, tuple(nodes), tuple(outputs), {}, (), form, values)
    return graph


class _Spelled(Trace):
    """Turns what only the tape knows, that a gradient stops somewhere, into nodes."""

    spells_gradients = True

    def __init__(self) -> None:
        super().__init__()
        self._varying: set[Value] = set()  # Those that a gradient would flow through.

    def add_input(self, spec: Any, tracked: bool, captured: NDArray | None = None) -> NDArray:
        shadow = super().add_input(spec, is_inexact(spec.dtype), captured)
        if shadow._node is not None:
            self._varying.add(shadow._buf)
        return shadow

    def emit(self, step: resolve.Step, inputs: Sequence[NDArray | None]) -> list[NDArray]:
        flows = step.op.differentiable
        if flows and current().recording:
            inputs = [x if x is None else self.spelled(x) for x in inputs]
        outputs = super().emit(step, inputs)
        moving = inputs[1:] if step.op is _intrinsics.detach else inputs
        if flows and any(x is not None and x._buf in self._varying for x in moving):
            self._varying.update(x._buf for x in outputs if is_inexact(x.dtype))
        return outputs

    def inheriting(self, value: NDArray, array: NDArray) -> NDArray:
        return _intrinsics.detach(value, self.spelled(array))

    def spelled(self, x: NDArray) -> NDArray:
        """Return a stand-in whose nodes alone give the gradient that `x` has on the tape."""
        origin = x._node
        while origin is not None and origin.is_identity and origin.parents is not None:
            origin = origin.parents[0] if origin.parents else None
        if x._buf in self._varying and (origin is None or isinstance(origin, tape.Blocked)):
            with Scope(trace=self, recording=False):
                return _intrinsics.detach(x, None)
        return x


def as_function(model: Any, caller: str) -> Callable[..., Any]:
    function = model._as_function() if hasattr(type(model), "_as_function") else model
    if not callable(function):
        raise ArgumentError(f"{caller} takes a function, a Block or a Symbol, not {model!r}")
    return function  # type: ignore[no-any-return]


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Run a function, a Block or a Symbol on stand-ins for arrays, and return what it computes.

    It runs as if under `autograd.record()`, in the present training mode. Arguments that are not
    arrays, and all other Python state, become constants.

    Where `detach()` or `pause()` stops a gradient there is a `detach` node, and an
    `autograd.Function` leaves a node that carries its `backward`. A composite that captures an
    array or draws random numbers is opened, so that those show.
    """
    function = as_function(function, "trace")

    def flat(*arrays: NDArray) -> Any:
        positional, named = tree.rebuild((args, kwargs), iter(arrays))
        return function(*positional, **named)

    return trace_specs(flat, [x._spec for x in tree.arrays((args, kwargs))])


def trace_specs(function: Callable[..., Any], specs: Sequence[Any]) -> Graph:
    """Trace a function of arrays that are like some specs or values."""
    active = _Spelled()
    inputs = [active.add_input(getattr(spec, "spec", spec), True) for spec in specs]
    with Scope(trace=active, recording=True, uses=None):
        result = function(*inputs)
        outputs = [active.spelled(active.lift(x)) for x in tree.arrays(result)]
        writes = []
        for item in list(active.inputs):
            is_recorded = item.shadow._node is not item.node
            if is_recorded or item.shadow._buf is not item.value:
                new = active.spelled(item.shadow) if is_recorded else item.shadow
                writes.append(Write(item.value, new._buf, is_recorded, item.captured))
    written = [write.array for write in writes if write.array is not None]
    require_apart(written, (x.captured for x in active.inputs if x.captured is not None))
    hide_unused([*(x._buf for x in outputs), *(write.value for write in writes)])
    form = tree.rebuild(result, (alias(x, None) for x in outputs))
    return graph_of(active, [x._buf for x in outputs], writes, form)


def body_of(node: Node) -> Graph | None:
    """Trace a composite's body on the inputs that the node has. None if there is no such body."""
    step = node.step
    if step.op.is_primitive or _intrinsics.is_intrinsic(step.op):
        return None

    def body(*arrays: NDArray) -> Any:
        given = iter(arrays)
        inputs = [None if value is None else next(given) for value in node.inputs]
        return resolve.run_body(step.op, inputs, step.call)

    try:
        with Scope(**node.modes):
            return trace_specs(body, [value for value in node.inputs if value is not None])
    except TraceError:  # It reads values, so only its kernel can serve.
        return None
