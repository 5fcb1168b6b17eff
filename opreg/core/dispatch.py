"""The one way in which every op is called, eagerly or in a trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opreg._foreign import not_an_array
from opreg.core import doubts, half, host, recording, resolve, trace, tree
from opreg.core.array import NDArray, alias, wrap
from opreg.core.context import Shape, Spec, current_context
from opreg.core.dtypes import INT64, as_scalar, kind, result_type, scalar_dtype
from opreg.core.registry import builtin, index_dtype
from opreg.core.state import Scope, State, current, quiet
from opreg.errors import OpregError, ResultShapeError, out_of_memory

if TYPE_CHECKING:
    from opreg.core.op import Op

_new = object.__new__


def call(name: str, /, *inputs: Any, **attributes: Any) -> NDArray:
    """Apply a built-in op that has one output."""
    result: NDArray = apply(builtin[name], inputs, attributes)
    return result


def apply(op: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    state = current()
    if state.autocast is not None:
        return state.autocast(op, args, kwargs)
    # Unrolled for one and two inputs, and with no call that can be avoided: this is the hot path.
    count = len(args)
    try:
        if count == 1:
            key: tuple[Any, ...] = (args[0]._spec,)
            buffers: Sequence[Any] = (args[0]._buf,)
        elif count == 2 and args[1] is not None:
            x, y = args
            key, buffers = (x._spec, y._spec), (x._buf, y._buf)
        else:
            key = tuple([x if x is None else x._spec for x in args])
            buffers = [x if x is None else x._buf for x in args]
        step = op._steps[key + resolve.attribute_key(kwargs) if kwargs else key]
    except (AttributeError, KeyError, TypeError):
        step = None
    if step is None:
        return _apply_unseen(op, args, kwargs, state)
    if step.spec is None or not state.direct or count != len(step.call.inputs):
        return _execute(step, args, state)
    out = _new(NDArray)
    try:
        out._buf = quiet().run(step.run, *buffers)
    except Exception as error:
        raise explain(error, step, args)  # noqa: B904 (the cause is set where there is one)
    out._spec = step.spec
    out._node = out._ties = None
    if state.recording and step.tracks:
        recording.record(step, args, out, state.modes)
    return out


def _apply_unseen(
    op: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], state: State
) -> Any:
    for arg in (*args, *kwargs.values()):
        if hasattr(type(arg), "_opreg_apply"):  # A Symbol defers the call.
            return arg._opreg_apply(op, args, kwargs)
    try:
        hash(resolve.attribute_key(kwargs))
    except TypeError:  # A NumPy array may stand for a tuple. `bind` refuses anything else.
        return apply(op, *op._signature.bind(args, kwargs))
    signature = op._signature
    cacheable = kwargs.keys() <= signature.attributes.keys()
    if cacheable and any(x is not None and not isinstance(x, NDArray) for x in args):
        if len(args) > len(signature.inputs) and signature.variadic is None:
            signature.bind(args, kwargs)
        operands = operands_of(op, args)
        result = half.with_numbers(op, args, operands, kwargs)
        return apply(op, operands, kwargs) if result is None else result
    inputs, attributes = signature.bind(args, kwargs)
    if not cacheable or any(x is not None for x in inputs[len(args) :]):
        return apply(op, inputs, attributes)
    inputs = tuple(operands_of(op, inputs))
    given = inputs[: len(args)]
    return _execute(resolve.step_for(op, given, kwargs, (inputs, attributes)), inputs, state)


def part(name: str, x: NDArray, shape: Shape, /, **attributes: Any) -> NDArray:
    """Apply a built-in op that takes a part of a known shape, from a place known to be valid.

    An array has more rows than steps are kept, so the rules see only the first part of a shape.
    """
    op, state, spec = builtin[name], current(), x._spec
    key = (spec, None, *attributes.values())
    step = op._steps.get(key)
    if step is None:
        first = op._steps.get((spec, shape))
        step = first and first.moved(attributes)
        if step is None:
            step = resolve.step_for(op, (x,), attributes)
            resolve.keep((spec, shape), step)
        resolve.keep(key, step)
    if step.spec is None or not state.direct:
        result: NDArray = _execute(step, (x,), state)
        return result
    try:
        result = wrap(quiet().run(step.run, x._buf), step.spec)
    except Exception as error:
        raise explain(error, step, (x,))  # noqa: B904
    if state.recording and step.tracks:
        recording.record(step, (x,), result, state.modes)
    return result


def operands_of(op: Op[..., Any], args: Sequence[Any]) -> list[Any]:
    """Turn Python numbers into 0-d arrays that suit the other operands."""
    operands = list(args)
    arrays = [x for x in args if isinstance(x, NDArray)]
    signature = op._signature
    for position, arg in enumerate(args):
        if isinstance(arg, NDArray):
            continue
        value = as_scalar(arg)
        if value is None:
            name = signature.input_name(position)
            if arg is None and name in signature.optional:
                continue
            raise not_an_array(f"{op.name}: {name} must be an opreg array or a number", arg)
        context = arrays[0]._spec.context if arrays else current_context()
        try:
            beside = result_type(*(x.dtype for x in arrays)) if arrays else None
            dtype = scalar_dtype(value, beside, index_dtype(context))
            try:
                operands[position] = host.constant(value, dtype, context)
            except host.ScalarOverflowError:
                # `bytes / 256` and `bytes < 256` have an answer; `bytes + 256` has none.
                rule = op._dtype and op._dtype.function
                if not rule or signature.attributes or kind(rule(*[INT64] * len(args))) in "iu":
                    raise
                operands[position] = host.constant(value, index_dtype(context), context)
        except OpregError as error:
            raise resolve.blame(op.name, error) from None
    return operands


def _execute(step: resolve.Step, args: Sequence[Any], state: State) -> Any:
    op = step.op
    step = step if state.precision == step.call.precision else op._at(step, state.precision)
    inputs: list[Any] = [*args, *[None] * (len(step.call.inputs) - len(args))]
    if state.trace is not None:
        inputs = [x if x is None else state.trace.lift(x) for x in inputs]
        if not step.is_builtin:
            state.trace.ops.add(op)
    if step.frozen and any(inputs[i]._node for i in step.frozen):
        return _with_frozen(step, inputs, state)
    if step.casts is not None:
        result = half.with_integers(step, inputs)
        if result is not None:
            return result
        pairs = zip(inputs, step.casts, strict=True)
        cast = [x if dtype is None else call("astype", x, dtype=dtype) for x, dtype in pairs]
        return apply(op, cast, step.call.attributes)
    if state.uses is not None and step.tracks and op.differentiable:
        state.uses.note(inputs)
    hides = step.captured != () and op.differentiable and (step.kernel or step.rule)
    if hides and (state.recording or state.uses is not None) and doubts.check_captured(step):
        return _run_checked_body(step, inputs)
    if step.detour and state.recording and (result := step.detour(inputs)) is not None:
        return result
    whole = None
    if step.kernel is None and state.trace is not None and not state.trace.opens_composites:
        whole = resolve.as_node(step, state.trace, _run_checked_body)
    if whole or step.kernel is not None:
        step = whole or step
        result = _run_kernel(step, inputs, state)
    elif not state.recording or (op.differentiable and not (step.rule or op._tangent)):
        return _run_checked_body(step, inputs)
    else:
        with Scope(recording=False, uses=None):
            result = _run_checked_body(step, [x if x is None else alias(x, None) for x in inputs])
    if state.recording and step.tracks:
        recording.record(step, inputs, result, state.modes)
    return result


def _with_frozen(step: resolve.Step, inputs: list[Any], state: State) -> Any:
    """Call an op on constants in place of the inputs that have no gradient. Those get zeros."""
    nodes = [inputs[i]._node for i in step.frozen]
    cut = [alias(x, None) if i in step.frozen else x for i, x in enumerate(inputs)]
    result = _execute(step, cut, state)
    return tree.mapped(lambda x: doubts.joined(x, nodes), result) if state.recording else result


def _run_kernel(step: resolve.Step, inputs: list[NDArray | None], state: State) -> Any:
    if state.trace is not None:
        outputs = state.trace.emit(step, inputs)
        return tuple(outputs) if step.outcome and step.outcome.several else outputs[0]
    buffers = [x if x is None else x._buf for x in inputs]
    direct = step.run
    run = direct or step.run_checked
    try:
        if state.profile is None:
            result = quiet().run(run, *buffers)
        else:
            result = state.profile._measure(step.op.name, step.call.context, run, buffers)
    except Exception as error:
        raise explain(error, step, inputs)  # noqa: B904
    specs: Sequence[Spec] = step.call.outputs or ()
    if direct is None:
        result, specs = result
    if isinstance(result, tuple | list):
        return tuple(map(wrap, result, specs))
    return wrap(result, specs[0])


def explain(error: Exception, step: resolve.Step, inputs: Sequence[NDArray | None]) -> Exception:
    if any(x is not None and isinstance(x._buf, trace.Value) for x in inputs):
        return trace.escaped()
    if isinstance(error := out_of_memory(error, step.call.context), OpregError):
        return resolve.blame(step.op.name, error)
    error.add_note(f"raised by the kernel of {step.op.name}, for inputs {list(step.call.inputs)}")
    return error


def _run_checked_body(step: resolve.Step, inputs: Sequence[NDArray | None]) -> Any:
    result = resolve.run_body(step.op, inputs, step.call)
    outcome = step.outcome
    if outcome is not None:
        outputs = [result] if isinstance(result, NDArray) else result
        if len(outputs) != len(outcome.shapes):
            raise ResultShapeError(
                f"{step.op.name}: the body returned {len(outputs)} outputs, "
                f"but the shape rule gives {len(outcome.shapes)}"
            )
        if tuple([x._spec for x in outputs]) != step.call.outputs:
            for position, x in enumerate(outputs):
                outcome.check(position, x._spec, f"{step.op.name}: the body's output {position}")
    return result
