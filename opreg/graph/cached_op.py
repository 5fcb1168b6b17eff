"""CachedOp: a function that is traced once for each signature, and then runs as a plan."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import attrs

from opreg._autograd.journal import Journal
from opreg.core import tree
from opreg.core.array import NDArray, wrap
from opreg.core.cache import Cache
from opreg.core.context import current_context
from opreg.core.state import current
from opreg.core.trace import EagerOnlyError
from opreg.errors import ArgumentError
from opreg.graph import watches
from opreg.graph.capture import Capture
from opreg.graph.compiler.plan import Plan
from opreg.graph.owned import WeakMethod
from opreg.graph.python_state import PythonState

_TRACES_BEFORE_WARNING = 32
_TRACES_IN_VAIN = 8  # In a row, of one signature, before it runs eagerly.
_COMPILE_MODES = ("auto", "always", "never")
# MXNet's tuning flags. Every graph here already plans its memory and is thread-safe.
_MXNET_FLAGS = frozenset(
    {"static_alloc", "static_shape", "thread_safe", "inline_limit"}
    | {"forward_bulk_size", "backward_bulk_size", "data_indices", "param_indices"}
)
_bypassed = ContextVar("opreg_bypassed", default=False)


def bypassing(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a function with every CachedOp running op by op, for a caller that must see each."""
    context = copy_context()
    context.run(_bypassed.set, True)
    return context.run(function, *args)


def _without_values(call: Any) -> Any:
    return tree.mapped(lambda x: wrap(None, x._spec), call)


class CachedOp:
    """Run a function or a Symbol as a graph, with the values and gradients of eager code.

    `flags={"compile": ...}` says when to fuse kernels: "always", "never", or by default "auto",
    which leaves out graphs too small to gain. MXNet's flags are accepted and change nothing.

    A graph watches the Python state that the function's code names. `state` replaces that: it is a
    function of no arguments, which returns all the constants and arrays that may be replaced.
    """

    def __init__(
        self,
        function: Any,
        flags: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        thread_safe: bool = False,
        *,
        state: Callable[[], Any] | None = None,
    ) -> None:
        if not (state is None or callable(state)):
            raise ArgumentError(
                f"CachedOp: state is a function, such as lambda: (config.scale,), not {state!r}"
            )
        self._state = state
        self._source = function
        if hasattr(type(function), "_as_function"):
            function = function._as_function()
        if not callable(function):
            raise ArgumentError(f"CachedOp takes a function or a Symbol, not {function!r}")
        options = dict(flags)
        self._compile = options.pop("compile", "auto")
        if self._compile not in _COMPILE_MODES:
            raise ArgumentError(
                f"CachedOp: compile is one of {_COMPILE_MODES}, not {self._compile!r}"
            )
        if not options.keys() <= _MXNET_FLAGS:
            raise ArgumentError(
                f"CachedOp: unknown flag {next(iter(options.keys() - _MXNET_FLAGS))!r}; "
                f"the flags are compile, {', '.join(sorted(_MXNET_FLAGS))}"
            )
        self._function: Callable[..., Any] = function
        self._graphs: Cache[Any, _Entry] = Cache(64)
        self._latest: Capture | _Eager | None = None
        self._inner_call: Any = None  # The latest that was traced into another graph.
        self._traces = 0
        self._warned: set[str] = set()
        self._storing = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = current()
        if _bypassed.get():
            return self._function(*args, **kwargs)
        if state.trace is not None:
            self._inner_call = _without_values((args, kwargs))
            return self._function(*args, **kwargs)
        arrays: list[NDArray] = []
        key: list[Any] = [state.recording, id(state.modes), current_context()]
        for arg in args:
            if arg.__class__ is NDArray:
                arrays.append(arg)
                key.append((arg._spec, arg._node is None))
            else:
                key.append(tree.describe(arg, arrays))
        key.append(tree.describe(kwargs, arrays) if kwargs else None)
        signature = tuple(key)
        try:
            entry = self._graphs.get(signature)
        except TypeError:
            watches.require_hashable(signature, "a graph's arguments are")
            raise
        if entry and entry.serves():
            entry.in_vain = 0
            if entry.graph is not self._latest:
                with self._storing:
                    self._graphs.keep(signature, entry)
        else:
            entry = self._trace(signature, (args, kwargs), arrays, entry)
            entry.graph.prepare()
        graph = self._latest = entry.graph
        if isinstance(graph, _Eager) or graph.is_entangled(arrays):
            return self._function(*args, **kwargs)
        return graph(arrays)

    def _trace(
        self, signature: Any, call: Any, arrays: list[NDArray], old: _Entry | None
    ) -> _Entry:
        graph: Capture | _Eager
        trace, state = Journal(), None
        is_broken = old and old.graph.is_current() and watches.first_broken(old.graph.watches)
        in_vain = old.in_vain + 1 if old and is_broken else 0
        try:
            if old is not None and in_vain >= _TRACES_IN_VAIN:
                trace.watched.clear()
                culprit = watches.first_broken(old.graph.watches)
                raise EagerOnlyError(
                    f"it reads {culprit}, which changes at every call; keep that in "
                    "an array, or name what the graph depends on with state="
                )
            constants = () if self._state else tree.leaves(call)
            state = PythonState((*self._opreg_parts(), *constants))
            graph = Capture(trace, self._function, call, arrays, self._compile, state)
        except EagerOnlyError as error:
            if state is not None:
                state.undo(trace)
            graph = _Eager(str(error), trace.watched.values())
            self._warn_once("eager", f"runs eagerly, not as a graph, because of this: {error}")
        trace.watched.clear()  # The graph has its own list, and its program keeps the trace.
        if isinstance(self._function, WeakMethod):
            self._function.disown(graph)
        entry = _Entry(graph, in_vain, _without_values(call))
        with self._storing:
            self._graphs.keep(signature, entry)
            self._traces += 1
        if self._traces > _TRACES_BEFORE_WARNING:
            self._warn_once(
                "retracing",
                f"has been traced {self._traces} times, which is slow: its shapes or its Python "
                "values keep changing. Pad inputs to a few sizes, and pass numbers as arrays",
            )
        return entry

    def _warn_once(self, topic: str, message: str) -> None:
        with self._storing:
            first = topic not in self._warned
            self._warned.add(topic)
        if first:
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            warnings.warn(f"{name} {message}", stacklevel=4)

    def clear(self) -> None:
        """Forget every graph, so that the next call traces the function again."""
        with self._storing:
            self._graphs.clear()
            self._latest = None

    def plan(self) -> str:
        """Describe the steps of the latest call, forward and backward."""
        if isinstance(self._latest, _Eager):
            return f"runs eagerly: {self._latest.reason}"
        return "\n".join(f"{name}:\n{plan.describe()}" for name, plan in self._plans().items())

    def source(self) -> str:
        """Return the generated source of the latest call's fused kernels."""
        return "\n".join(dict.fromkeys(s for plan in self._plans().values() for s in plan.sources))

    def _latest_call(self) -> Any:
        with self._storing:
            own = (x.call for x in self._graphs.values() if x.graph is self._latest)
            return next(own, self._inner_call)

    def _plans(self) -> dict[str, Plan]:
        if self._latest is None:
            raise ArgumentError("this CachedOp has no plan until it has been called")
        if isinstance(self._latest, _Eager):
            return {}
        program = self._latest.program
        backward = program.backward_plan()
        return {"forward": program.forward} | ({"backward": backward} if backward else {})

    def _opreg_parts(self) -> tuple[Any, ...]:
        """Where the search for Python state begins, for this graph or for an outer one."""
        return (self._source if self._state is None else watches.Declared(self._state),)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(CachedOp, state=self._state), (self._source, {"compile": self._compile})


class _Lent(CachedOp):
    __slots__ = ("_held",)
    _held: tuple[object, CachedOp]

    def __reduce__(self) -> tuple[Any, ...]:
        return lend, self._held


_lent: weakref.WeakValueDictionary[int, _Lent] = weakref.WeakValueDictionary()


def lend(owner: object, op: CachedOp) -> CachedOp:
    """Return the CachedOp of a `WeakMethod` in a form that keeps the method's owner alive."""
    handle = object.__new__(_Lent)
    handle.__dict__, handle._held = vars(op), (owner, op)
    return _lent.setdefault(id(op), handle)


@attrs.define
class _Entry:
    """`in_vain` counts the graphs before this one that Python state let serve only one call."""

    graph: Capture | _Eager
    in_vain: int
    call: Any  # The arguments, with arrays that have no values.

    def serves(self) -> bool:
        graph = self.graph
        return graph.is_current() and not watches.first_broken(graph.watches) and graph.prepare()


class _Eager:
    """Remembers that a signature cannot be a graph, until what it depended on is replaced."""

    watches = ()

    def __init__(self, reason: str, watched: Iterable[tuple[object, str, object]]) -> None:
        self.reason = reason
        self._watched = list(watched)

    def is_current(self) -> bool:
        return all(getattr(owner, name, None) is value for owner, name, value in self._watched)

    def prepare(self) -> bool:
        return True
