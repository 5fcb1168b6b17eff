"""Symbol: a graph that is written down before its arrays exist."""

from __future__ import annotations

import inspect
import itertools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from opreg import _absent
from opreg._files import replacing
from opreg._symbol import inference, nodes, writing
from opreg._symbol.names import METHODS
from opreg._symbol.nodes import Deferred, Output, Variable
from opreg.core import tree
from opreg.core.array import NDArray
from opreg.core.context import Context, Shape, as_context
from opreg.core.dtypes import DType, as_dtype, as_scalar
from opreg.core.op import Op
from opreg.core.signature import as_tuple, plain
from opreg.errors import ArgumentError, IndexingError, TraceError

T = TypeVar("T")
Inferred = tuple[list[T], list[T], list[T]] | tuple[None, None, None]

_MOST_OUTPUTS = 1 << 20
_counters: dict[str, Iterator[int]] = {}

# MXNet's functions with several outputs, and how to count those from the arguments.
_COUNTS: dict[str, Callable[[Mapping[str, Any]], int]] = {
    **dict.fromkeys(("gelqf", "histogram", "moments", "slogdet", "syevd"), lambda given: 2),
    "RNN": lambda given: (3 if given["mode"] == "lstm" else 2) if given["state_outputs"] else 1,
    "multinomial": lambda given: 2 if given.get("get_prob") else 1,
    "split": lambda given: given["num_outputs"],
    "split_v2": lambda given: (
        len(cuts) + 1 if isinstance(cuts := given["indices_or_sections"], Sequence) else cuts
    ),
    "topk": lambda given: 2 if given.get("ret_typ") == "both" else 1,
}


def fresh_name(kind: str) -> str:
    return f"{kind.lower()}{next(_counters.setdefault(kind.lower(), itertools.count()))}"


def checked_shape(shape: Any) -> Shape:
    sizes = as_tuple(shape)
    if not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
        raise ArgumentError(f"a shape is a tuple of sizes of 0 or more, not {shape!r}")
    return tuple(map(operator.index, sizes))


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    function = getattr(operator, name)

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | NDArray) and as_scalar(other) is None:
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        return defer(function, fresh_name(name.rstrip("_")), pair, {}, count=1)

    return method


class Symbol:
    """The outputs of a graph. Start with `opreg.sym.var`, and run it with `opreg.CachedOp`.

    It has an NDArray's operators and methods, but an index chooses among its outputs.
    """

    __slots__ = ("_outputs",)
    __array_ufunc__ = None  # NumPy's operators give way to this class's.

    def __init__(self, outputs: Iterable[Output]) -> None:
        self._outputs = tuple(outputs)

    @property
    def name(self) -> str | None:
        """The name of the variable or the call, or None for a group."""
        first = self._outputs[0].node
        return first.name if all(node is first for node, _ in self._outputs) else None

    def __repr__(self) -> str:
        if self.name is not None:
            return f"<Symbol {self.name}>"
        return f"<Symbol group [{', '.join(node.name for node, _ in self._outputs)}]>"

    # Inputs and outputs

    def list_arguments(self) -> list[str]:
        """Name the variables, in the order in which the outputs first use them."""
        return nodes.variable_names(nodes.in_order(self._outputs), auxiliary=False)

    def list_auxiliary_states(self) -> list[str]:
        """Name the moving statistics that `BatchNorm` made for itself."""
        return nodes.variable_names(nodes.in_order(self._outputs), auxiliary=True)

    def list_inputs(self) -> list[str]:
        """Name what a CachedOp takes: the arguments, then the auxiliary states."""
        return self.list_arguments() + self.list_auxiliary_states()

    def list_outputs(self) -> list[str]:
        """Name the outputs."""
        names = []
        for node, position in self._counted():
            if isinstance(node, Variable):
                names.append(node.name)
            else:
                alone = not position and (node.count or inference.count_outputs(node)) == 1
                names.append(f"{node.name}_output{'' if alone else position}")
        return names

    def _counted(self) -> list[Output]:
        outputs = []
        for node, position in self._outputs:
            if position is not None or isinstance(node, Variable):
                outputs.append(Output(node, position))
                continue
            count = inference.count_outputs(node)
            if count is None:
                raise TraceError(
                    f"{node.name}: the number of its outputs is not known without shapes; "
                    "choose them by position, as in symbol[0]"
                )
            outputs += [Output(node, i) for i in range(count)]
        return outputs

    def get_internals(self) -> Symbol:
        """Return a group of every variable and every call's outputs, to be chosen from by name."""
        return Symbol(x for node in nodes.in_order(self._outputs) for x in outputs_of(node))

    def __len__(self) -> int:
        return len(self._counted())

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([output]) for output in self._counted())

    def __getitem__(self, key: int | str | slice) -> Symbol:
        if not isinstance(key, str | slice) and not hasattr(key, "__index__"):
            raise IndexingError(
                f"an index chooses among a Symbol's outputs, which {key!r} cannot; "
                "take part of an array with slice() or slice_axis()"
            )
        try:
            outputs = self._counted()
        except TraceError:
            if len(self._outputs) > 1 or isinstance(key, str | slice) or key < 0:
                raise
            return Symbol([Output(self._outputs[0].node, key)])
        try:
            if isinstance(key, slice):
                return Symbol([outputs[key][0], *outputs[key][1:]])
            return Symbol(
                [outputs[self.list_outputs().index(key) if isinstance(key, str) else key]]
            )
        except (IndexError, ValueError):
            raise IndexingError(f"{key!r} is not among the outputs {self.list_outputs()}") from None

    # Inference

    def infer_shape(self, /, *args: Any, **kwargs: Any) -> Inferred[Shape]:
        """Return the shapes of the arguments, the outputs and the auxiliary states.

        Give the arguments' shapes by position or by name. Those of layers' weights follow from
        their data's. If any other is missing, this warns and returns three Nones.
        """
        facts = self._with_shapes("infer_shape", args, kwargs)
        names = zip(self.list_inputs(), facts[0] + facts[2], strict=True)
        if missing := [name for name, fact in names if fact.shape is None]:
            warnings.warn(f"infer_shape: give the shapes of {', '.join(missing)}", stacklevel=2)
            return None, None, None
        arguments, outputs, states = ([fact.shape or () for fact in part] for part in facts)
        return arguments, outputs, states

    def infer_shape_partial(self, /, *args: Any, **kwargs: Any) -> Inferred[Shape]:
        """Like `infer_shape`, with `()` for each shape that is not known in full."""
        facts = self._with_shapes("infer_shape_partial", args, kwargs)
        arguments, outputs, states = ([fact.shape or () for fact in part] for part in facts)
        return arguments, outputs, states

    def _with_shapes(
        self, title: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[list[inference.Fact]]:
        given = _matched(title, self.list_inputs(), args, kwargs)
        return self._infer({name: checked_shape(given[name]) for name in given}, {})

    def infer_type(self, /, *args: Any, **kwargs: Any) -> Inferred[DType]:
        """Like `infer_shape`, for dtypes. A missing one follows its partners, or is float32."""
        given = _matched("infer_type", self.list_inputs(), args, kwargs)
        facts = self._infer({}, {name: as_dtype(given[name]) for name in given})
        arguments, outputs, states = ([fact.dtype for fact in part] for part in facts)
        return arguments, outputs, states

    def _infer(
        self, shapes: Mapping[str, Shape], dtypes: Mapping[str, DType]
    ) -> list[list[inference.Fact]]:
        variables, results = inference.infer(nodes.in_order(self._outputs), shapes, dtypes)
        return [
            [variables[name] for name in self.list_arguments()],
            nodes.select(results, self._outputs),
            [variables[name] for name in self.list_auxiliary_states()],
        ]

    # Running

    def _as_function(self) -> Callable[..., Any]:
        order, names = nodes.in_order(self._outputs), self.list_inputs()
        optional = nodes.optional_names(order)

        def symbol(*args: NDArray, **kwargs: NDArray) -> Any:
            arrays = _matched(repr(self), names, args, kwargs)
            if missing := [name for name in names if name not in arrays and name not in optional]:
                raise ArgumentError(
                    f"{self}: takes {len(names)} arrays, {names}, but got {len(arrays)}; "
                    f"pass {', '.join(missing)} too"
                )
            for name, array in arrays.items():
                if not isinstance(array, NDArray):
                    raise ArgumentError(
                        f"{self}: {name} must be an opreg array, not a {type(array).__name__}"
                    )
            # Arrays that the graph makes belong with its inputs.
            with next((arrays[x].context for x in names if x in arrays), as_context(None)):
                results = nodes.evaluate(order, self._outputs, arrays)
            return results[0] if len(results) == 1 else results

        return symbol

    def eval(self, /, ctx: Context | None = None, **arrays: NDArray) -> list[NDArray]:
        """Run the graph once, eagerly, on arrays given by name, and return a list of outputs."""
        if ctx is not None:
            arrays = {name: array.as_in_context(ctx) for name, array in arrays.items()}
        with as_context(ctx):
            result = self._as_function()(**arrays)
        return result if isinstance(result, list) else [result]

    # Storing

    def tojson(self) -> str:
        """Return the text of a graph file, for `sym.load_json`."""
        return writing.text_of(self._outputs)

    def save(self, fname: str | os.PathLike[str]) -> None:
        """Write a graph file, for `sym.load`. A failure leaves the old file."""
        text = self.tojson()
        with replacing(Path(fname)) as draft:
            draft.write_text(text, encoding="utf-8")

    # Building

    def _opreg_parts(self) -> list[Any]:
        """The arrays that were given to its calls in place of Symbols."""
        calls = [node for node in nodes.in_order(self._outputs) if isinstance(node, Deferred)]
        return tree.arrays([(call.args, dict(call.kwargs)) for call in calls])

    def _opreg_apply(
        self, op: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Symbol:
        return defer_op(op, args, kwargs)

    def _opreg_defer(
        self, function: Callable[..., Any], bound: inspect.BoundArguments, name: str | None
    ) -> Symbol:
        kind = function.__name__
        count = count_of(kind, bound.arguments)
        return defer(function, name or fresh_name(kind), bound.args, bound.kwargs, count)

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name in ("shape", "dtype"):
            raise AttributeError(
                f"a Symbol has no attribute {name!r}; use infer_shape() or infer_type()"
            )
        if name not in METHODS:
            raise _absent.missing("a Symbol", name)
        method, kind = getattr(NDArray, name), name

        def build(*args: Any, name: str | None = None, **kwargs: Any) -> Symbol:
            try:
                bound = inspect.signature(method).bind(self, *args, **kwargs)
            except TypeError as error:
                raise ArgumentError(f"{kind}: {error}") from None
            count = count_of(kind, bound.arguments)
            return defer(method, name or fresh_name(kind), bound.args, bound.kwargs, count)

        return build

    @property
    def T(self) -> Symbol:
        return self.transpose()

    def __neg__(self) -> Symbol:
        return defer(operator.neg, fresh_name("negative"), (self,), {}, count=1)

    def __invert__(self) -> Symbol:
        return defer(operator.invert, fresh_name("invert"), (self,), {}, count=1)

    def __abs__(self) -> Symbol:
        return self.abs()

    def __bool__(self) -> bool:
        raise TraceError("a Symbol has no values, so it is neither true nor false; use sym.where")

    def __hash__(self) -> int:
        return id(self) >> 4

    def __deepcopy__(self, memo: object) -> Symbol:
        return self  # It never changes.

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]


def _matched(
    title: str, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Name values that come by position or by name. None counts as not given."""
    if len(args) > len(names):
        raise ArgumentError(f"{title}: takes {len(names)} inputs, {names}, but got {len(args)}")
    given = {name: value for name, value in zip(names, args, strict=False) if value is not None}
    known = set(names)
    for name in kwargs:
        if name not in known or name in given:
            problem = "is given twice" if name in given else f"is not among the inputs {names}"
            raise ArgumentError(f"{title}: {name!r} {problem}")
    return given | {name: value for name, value in kwargs.items() if value is not None}


def count_of(kind: str, arguments: Mapping[str, Any]) -> int:
    """Count the outputs of one of MXNet's functions or methods."""
    given = {name: plain(value) for name, value in arguments.items()}
    return checked_count(kind, _COUNTS[kind](given) if kind in _COUNTS else 1)


def checked_count(kind: str, count: Any) -> int:
    if not hasattr(count, "__index__") or not 1 <= count <= _MOST_OUTPUTS:
        raise ArgumentError(
            f"{kind}: the number of outputs must be 1 or more, and at most {_MOST_OUTPUTS:,}, "
            f"not {count!r}"
        )
    return operator.index(count)


def earlier(made: Sequence[nodes.Source], number: int, position: int | None) -> Output:
    """Look up an output by the numbers that a file gives for it."""
    if number >= len(made):
        raise ArgumentError(f"it uses node {number} before that is made, or in a cycle")
    node = made[number]
    count = 1 if isinstance(node, Variable) else node.count
    if count is not None and (position is None or position >= count):
        raise ArgumentError(f"it uses output {position} of {node.name!r}, which has {count}")
    return Output(node, position)


def as_operand(value: Any) -> Any:
    """Return a Symbol's only output, and a list as a tuple, which nothing can change later."""
    if not isinstance(value, Symbol):
        return plain(value)
    if len(value._outputs) != 1:
        raise ArgumentError(
            f"{value} has {len(value._outputs)} outputs; choose one, as in symbol[0]"
        )
    return value._outputs[0]


def defer(
    function: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    count: int | None,
    weights: Callable[[Shape], Mapping[Output, Shape]] | None = None,
) -> Symbol:
    """Return the outputs that `function` will have once the Symbols in its arguments are arrays."""
    named = {key: as_operand(value) for key, value in kwargs.items()}
    call = Deferred(name, function, tuple(map(as_operand, args)), named, count, weights)
    return Symbol(outputs_of(call))


def outputs_of(node: nodes.Source) -> list[Output]:
    count = 1 if isinstance(node, Variable) else node.count
    return [Output(node, None)] if count is None else [Output(node, i) for i in range(count)]


def defer_op(
    op: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: str | None = None
) -> Symbol:
    inputs, attributes = op._signature.bind(args, kwargs)
    for key, value in attributes.items():
        if isinstance(value, Symbol):
            raise ArgumentError(f"{op.name}: attribute {key} must be a constant, not a Symbol")
    return defer(op, name or fresh_name(op.name), inputs, attributes, count=None)
