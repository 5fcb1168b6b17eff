"""Block: a function with parameters, and with other blocks as its children."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import attrs

from opreg import _absent
from opreg.autograd import predict_mode
from opreg.core import trace, tree
from opreg.core.array import NDArray
from opreg.core.context import Context, current_context
from opreg.core.dtypes import as_dtype
from opreg.core.signature import freeze
from opreg.core.state import current
from opreg.errors import ArgumentError
from opreg.gluon import _checkpoint, _functional, _naming, _summary, _symbolic
from opreg.gluon._inputs import context_of
from opreg.gluon._parameter import Contexts, Init, Parameter, initializing
from opreg.gluon._parameter_dict import ParameterDict

_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()


@attrs.frozen(eq=False)
class HookHandle:
    """Removes a hook, on `detach()` or at the end of a `with` block."""

    _block: Block

    def detach(self) -> None:
        self._block._set_hooks(
            *({k: v for k, v in hooks.items() if k is not self} for hooks in self._block._hooks)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()


class Block:
    """Base class of layers and models. A subclass defines `forward`.

    Blocks and parameters that are assigned to attributes are registered. `prefix` begins the
    names of the block's parameters, and `params` is a `ParameterDict` to share them with.
    """

    # Replaced whenever the block changes, which makes every graph that ran it trace again.
    _graph_version: object = None
    _hooks: tuple[dict[HookHandle, Any], dict[HookHandle, Any]] = ({}, {})
    _hooked = False
    _unsettled = False  # Some of its own parameters may still lack a shape.
    _passes_symbols = False  # Set by built-in blocks whose hybrid_forward reads no shapes.
    _cached_op: Callable[..., Any] | None = None

    load_params = _absent.Attribute()
    register_op_hook = _absent.Attribute()
    save_params = _absent.Attribute()

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        if not isinstance(prefix, str | None) or not isinstance(params, ParameterDict | None):
            raise ArgumentError(
                f"{type(self).__name__}: prefix must be a string and params a ParameterDict, "
                f"such as other.params; got {prefix!r} and {params!r}"
            )
        self._empty_prefix = prefix == ""
        self._scope = _naming.new_scope(self._alias(), prefix, params)
        self._children: dict[str, Block] = {}
        self._reg_params: dict[str, Parameter] = {}

    def _alias(self) -> str:
        return type(self).__name__.lower()

    @property
    def prefix(self) -> str:
        return self._scope.prefix

    @property
    def name(self) -> str:
        return self.prefix.removesuffix("_")

    @property
    def params(self) -> ParameterDict:
        """The block's own parameters, without its children's."""
        return self._scope.params

    def name_scope(self) -> contextlib.AbstractContextManager[None]:
        """Give this block's prefix to the blocks that are made inside a `with` block."""
        return contextlib.nullcontext() if self._empty_prefix else self._scope.entered()

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self._children.items())
        indented = lines.replace("\n", "\n  ")
        return f"{type(self).__name__}({indented}\n)" if lines else f"{type(self).__name__}()"

    # Structure

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, _ABSENT)
        if _same(old, value):
            return
        tracing = current().trace is not None
        if tracing and tree.arrays(value):
            trace.require_eager("storing an array on a block")
        if isinstance(value, Block | Parameter) and "_children" not in vars(self):
            raise ArgumentError(
                f"{type(self).__name__}: call super().__init__() before assigning self.{name}"
            )
        super().__setattr__(name, value)
        if isinstance(value, Block | Parameter) or isinstance(old, Block | Parameter):
            self._register_attribute(name, value)
        # What forward itself notes down, such as a count, must not retire the graph it is making.
        elif not tracing:
            self._retire_graphs()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._register_attribute(name, None)

    def _register_attribute(self, name: str, value: object) -> None:
        old = self._reg_params.get(name)
        if isinstance(value, Block):
            self.register_child(value, name)
        else:
            self._children.pop(name, None)
        if isinstance(value, Parameter):
            self._reg_params[name] = value
            vars(self)["_unsettled"] = True
        else:
            self._reg_params.pop(name, None)
        if old is not None and old not in self._reg_params.values():
            self.params._params.pop(old.name, None)
        if isinstance(value, Parameter):
            self.params.update({value.name: value})
        self._retire_graphs()

    def _retire_graphs(self) -> None:
        vars(self)["_graph_version"] = object()
        trace.watch(self, "_graph_version")

    def register_child(self, block: Block, name: str | None = None) -> None:
        """Make `block` a child, which assigning it to an attribute also does."""
        if not isinstance(block, Block):
            raise ArgumentError(
                f"a child must be a Block, not {block!r}; wrap a function in nn.Lambda"
            )
        self._children[str(len(self._children)) if name is None else name] = block
        self._retire_graphs()

    def _walk(self) -> Iterator[Block]:
        yield self
        for child in self._children.values():
            yield from child._walk()

    def apply(self, fn: Callable[[Block], object]) -> Self:
        """Call `fn` on every descendant, children first, and then on this block."""
        for child in self._children.values():
            child.apply(fn)
        fn(self)
        return self

    def hybridize(self, active: bool = True, **kwargs: Any) -> None:
        """Run every `HybridBlock` in this one as a graph. Options are `CachedOp`'s flags."""
        for child in self._children.values():
            child.hybridize(active, **kwargs)

    # Parameters

    def collect_params(self, select: str | None = None) -> ParameterDict:
        """Return the parameters at every depth, or those whose names start with a pattern."""
        found = ParameterDict(self.params.prefix)
        for block in self._walk():
            block._warn_of_strays()
        for name, parameter in self._named_params():
            if re.match(select or "", name):
                found.update({name: parameter})
        return found

    def _named_params(self) -> Iterator[tuple[str, Parameter]]:
        first: dict[str, Parameter] = {}
        for block in self._walk():
            for name, parameter in block.params.items():
                # A parameter that was made by hand has no prefix, and needs one if its name recurs.
                if first.setdefault(name, parameter) is not parameter:
                    name = block.params.prefix + name.removeprefix(block.params.prefix)
                yield name, parameter

    def _warn_of_strays(self) -> None:
        for name, value in vars(self).items():
            if name != "_children" and isinstance(value, list | tuple | dict):
                held = {id(item) for item in tree.leaves(value) if isinstance(item, Block)}
                if held and held - set(map(id, self._walk())):
                    warnings.warn(
                        f"{type(self).__name__}.{name} holds blocks that are not registered, so "
                        "they will not be trained; use nn.Sequential or register_child()",
                        stacklevel=3,
                    )

    def _own_params_by_path(self) -> dict[str, Parameter]:
        unassigned = {
            name.removeprefix(self.params.prefix): parameter
            for name, parameter in self.params.items()
            if parameter not in self._reg_params.values()
        }
        return self._reg_params | unassigned

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """Return the parameters by their path through the attributes, such as `body.0.weight`."""
        prefix = prefix and f"{prefix}."
        found = {prefix + name: item for name, item in self._own_params_by_path().items()}
        for name, child in self._children.items():
            found |= child._collect_params_with_prefix(prefix + name)
        return found

    def initialize(
        self,
        init: Init = None,
        ctx: Contexts = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """Initialize every parameter. `init`, by default `Uniform()`, serves those without one."""
        self.collect_params().initialize(init, ctx, verbose, force_reinit)

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move every parameter to other contexts."""
        self.collect_params().reset_ctx(ctx)

    def zero_grad(self) -> None:
        """Set every parameter's gradient to zero."""
        self.collect_params().zero_grad()

    def cast(self, dtype: Any) -> None:
        """Change the precision of the parameters. Integers stay exact, and complex ones complex."""
        for child in self._children.values():
            child.cast(dtype)
        for parameter in self.params.values():
            parameter.cast(parameter._dtype_in_block_of(as_dtype(dtype)))

    def save_parameters(self, filename: str | os.PathLike[str], deduplicate: bool = False) -> None:
        """Save the parameters by path. With `deduplicate`, a shared one is saved only once.

        It is then stored under its first name, and `load_parameters` finds it under any of them,
        also in a network that has only some of the layers. `nd.load` shows only the first.
        """
        _checkpoint.save(filename, self._collect_params_with_prefix(), deduplicate)

    def load_parameters(
        self,
        filename: str | os.PathLike[str],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Load a file that names the parameters by path or by full name. A failure changes none.

        They go to `ctx`, or else stay where they are. With `cast_dtype`, a parameter of another
        dtype keeps its "current" one or takes the "saved" one, as `dtype_source` says.
        """
        options = (ctx, allow_missing, ignore_extra, cast_dtype, dtype_source)
        self._load_arrays(_checkpoint.read(filename), _checkpoint.Load(filename, *options))

    def load_dict(
        self,
        param_dict: Mapping[str, NDArray],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Load arrays by name, as `load_parameters` does from a file."""
        options = (ctx, allow_missing, ignore_extra, cast_dtype, dtype_source)
        self._load_arrays(param_dict, _checkpoint.Load(None, *options))

    def _load_arrays(self, arrays: Mapping[str, NDArray], load: _checkpoint.Load) -> None:
        by_name = dict(self._named_params())
        # An automatic prefix counts the blocks made before this one, so the file's may differ.
        pattern = re.compile(rf"{re.escape(self._alias())}\d+_")
        saved = [pattern.match(_checkpoint.plain_name(name)) for name in arrays]
        prefixes = dict.fromkeys([self.prefix, "", *(match[0] for match in saved if match)])
        renamed = [
            {
                prefix + name.removeprefix(self.prefix) if name.startswith(self.prefix) else name: p
                for name, p in by_name.items()
            }
            for prefix in prefixes
        ]
        complete = [naming for naming in renamed if len(naming) == len(by_name)]
        load.run(arrays, [self._collect_params_with_prefix(), *complete])

    # Calling

    def register_forward_pre_hook(self, hook: Callable[[Block, Any], object]) -> HookHandle:
        """Call `hook(block, inputs)` before each call of the block."""
        handle, (before, after) = HookHandle(self), self._hooks
        self._set_hooks(before | {handle: hook}, after)
        return handle

    def register_forward_hook(self, hook: Callable[[Block, Any, Any], object]) -> HookHandle:
        """Call `hook(block, inputs, output)` after each call of the block."""
        handle, (before, after) = HookHandle(self), self._hooks
        self._set_hooks(before, after | {handle: hook})
        return handle

    def _set_hooks(self, before: dict[HookHandle, Any], after: dict[HookHandle, Any]) -> None:
        vars(self).update(_hooks=(before, after), _hooked=bool(before or after))
        self._retire_graphs()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, with the first input's context as the default one."""
        ctx: Context | None
        if args and args[0].__class__ is NDArray:
            ctx = args[0]._spec.context
        else:
            ctx = context_of(self, args, kwargs)
        if ctx is current_context():
            run = self._cached_op or self._run_forward
        elif ctx is None:
            run = partial(_symbolic.call, self)
        else:
            with ctx:
                return Block.__call__(self, *args, **kwargs)
        if not self._hooked:
            return run(*args, **kwargs)
        trace.watch(self, "_graph_version")
        trace.require_eager("a block with hooks")
        before, after = self._hooks
        for hook in before.values():
            hook(self, args)
        output = run(*args, **kwargs)
        for hook in after.values():
            hook(self, args, output)
        return output

    def _call_with(self, arrays: Mapping[str, NDArray], args: Any, kwargs: Any) -> Any:
        trace.watch(self, "_graph_version")
        run = partial(self, *args, **kwargs)
        return _functional.substituting(self._collect_params_with_prefix(), arrays, run)

    def _run_forward(self, *args: Any, **kwargs: Any) -> Any:
        if current().trace is not None:
            trace.watch(self, "_graph_version")
        if self._unsettled:
            self._settle(args or kwargs.values())
        return self.forward(*args, **kwargs)

    def _compose(self, *args: Any, **kwargs: Any) -> Any:
        """Run the block's own code on Symbols, while each parameter's data is its variable."""
        return self.forward(*args, **kwargs)

    def _opreg_parts(self) -> list[Any]:
        """The code that opreg's own layers call, which a graph searches for Python state."""
        held = [x for name, x in vars(self).items() if name[0] == "_" and name != "_cached_op"]
        return [*vars(self).get("_children", {}).values(), *filter(callable, held)]

    def _settle(self, inputs: Iterable[Any]) -> None:
        """Find the deferred shapes of the block's own parameters, and initialize those."""
        with initializing:
            parameters = self._reg_params.values()
            vars(self)["_unsettled"] = False
            try:
                if self._infers_shapes() and not all(
                    parameter._has_shape for parameter in parameters
                ):
                    self.infer_shape(*inputs)
                for parameter in parameters:
                    parameter._finish_deferred_init()
            finally:
                vars(self)["_unsettled"] = not all(p._has_shape for p in parameters)

    def _infers_shapes(self) -> bool:
        return type(self).infer_shape is not Block.infer_shape

    def infer_shape(self, *args: Any) -> None:
        """Set the deferred shapes of parameters from the inputs.

        A layer overrides this to assign to `parameter.shape`; it is called before the first
        `forward`. By default it runs the block once, without recording or training.
        """
        with trace.untraced(), predict_mode():
            self(*args)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the block's output."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def summary(self, *inputs: Any) -> None:
        """Run the block, and print each layer's output shape and number of parameters."""
        calls: list[tuple[Block, Any]] = []
        with contextlib.ExitStack() as hooks, predict_mode():
            for block in dict.fromkeys(self._walk()):
                # Hooks would make a graph run eagerly in any case, with a warning.
                hooks.callback(vars(block).update, _cached_op=block._cached_op)
                vars(block)["_cached_op"] = None
                hooks.enter_context(
                    block.register_forward_hook(lambda b, _, y: calls.append((b, y)))
                )
            self(*inputs)
        print(_summary.table(inputs, calls))


def _same(old: object, new: object) -> bool:
    """Say whether an assignment changes nothing. A container may have changed in place."""
    if isinstance(new, NDArray):
        return old is new
    return type(new) in _PLAIN and type(old) is type(new) and bool(freeze(old) == freeze(new))
