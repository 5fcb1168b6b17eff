"""MXNet's ops by the names that its files use, with its conventions where `nd` has NumPy's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import attrs

from opreg import nd, np
from opreg._declaring import composite
from opreg._symbol import names
from opreg.core.array import NDArray
from opreg.core.dtypes import BOOL
from opreg.core.signature import as_tuple
from opreg.errors import ShapeError
from opreg.nd import _recurrent
from opreg.nd._spelling import one_of

_ALIASES = {
    **dict.fromkeys(("Plus", "plus", "grad_add"), "add"),
    **dict.fromkeys(("Minus", "minus", "sub"), "subtract"),
    **dict.fromkeys(("Mul", "mul"), "multiply"),
    **dict.fromkeys(("Div", "div"), "divide"),
    **dict.fromkeys(("copy", "copyto", "CrossDeviceCopy"), "identity"),
    **{name: name.lower() for name in ("Power", "Maximum", "Minimum")},
    **{"mod": "modulo", "amp_cast": "cast", "rnn_param_concat": "concat"},
    **{"Softmax": "SoftmaxOutput", "make_loss": "MakeLoss"},
    **{
        f"contrib_{name}": f"contrib.{name}"
        for name in ("AdaptiveAvgPooling2D", "BilinearResize2D", "arange_like", "div_sqrt_dim")
    },
}
# These choose a kernel, or steer an optimizer or a feature that another attribute turns on.
_IDLE = {"cudnn_off", "cudnn_tune", "workspace", "num_args", "ctx", "ctx_group", "mirror_stage"}
_IDLE |= {"lr_mult", "wd_mult", "force_mirroring", "sparse_grad", "forward_stype", "is_int"}
_IDLE |= {"lower_bound", "upper_bound", "p_value", "valid_thresh"}
_IDLE_WHEN_OFF = {"target_shape", "keep_highest", "infer_range", "out_grad", "smooth_alpha"}
_IDLE_WHEN_OFF |= {"lstm_state_clip_nan", "min_calib_range", "max_calib_range"}

OUTPUTS = {"Softmax", "SoftmaxOutput"}
OUTPUTS |= {f"{kind}RegressionOutput" for kind in ("Linear", "Logistic", "MAE")}


def is_idle(op: str, key: str, value: Any) -> bool:
    """Say whether an attribute has no bearing on the op's result."""
    if key in _IDLE_WHEN_OFF:
        return not any(as_tuple(value))
    return key in _IDLE or key.endswith("__") or (op, key) == ("UpSampling", "num_filter")


@attrs.frozen
class Ported:
    """An op of MXNet's, whose results are never 0-d, and whose truths and places are numbers."""

    name: str

    def __call__(self, /, *inputs: Any, **attributes: Any) -> list[NDArray]:
        function = function_of(self.name)
        assert function is not None
        result = function(*inputs, **attributes)
        outputs = [result] if isinstance(result, NDArray) else result
        for position, x in enumerate(outputs):
            is_place = self.name.startswith(("argmax", "argmin"))
            if inputs and (is_place or (x.dtype == BOOL and "dtype" not in attributes)):
                x = x.astype(inputs[0].dtype, copy=False)
            outputs[position] = x if x.ndim else x.reshape(1)
        return list(outputs)

    def _opreg_parts(self) -> tuple[Any, ...]:
        return ()


@functools.lru_cache(1024)
def function_of(op: str) -> Callable[..., Any] | None:
    name = op.removeprefix("_").removesuffix("_v1")
    if match := re.fullmatch(r"(\w+?)(_scalar|Scalar)", name):
        is_reversed = match[1].lower() in ("rminus", "rdiv", "rpower", "rmod")
        binary = function_of(match[1][is_reversed:])
        return binary and _with_scalar(binary, is_reversed)
    name = _ALIASES.get(name, name)
    return _OWN.get(name) or (None if name == "array" else names.functions().get(f"nd:{name}"))


def _with_scalar(binary: Callable[..., Any], is_reversed: bool) -> Callable[..., Any]:
    def with_scalar(data: NDArray, *, scalar: float) -> Any:
        number = int(scalar) if data.dtype.kind in "iu" and scalar == int(scalar) else scalar
        return binary(number, data) if is_reversed else binary(data, number)

    return with_scalar


_OWN: dict[str, Callable[..., Any]] = {}


def _own(function: Callable[..., Any]) -> Callable[..., Any]:
    _OWN[function.__name__] = function
    return function


@_own
def full(*, shape: Any, value: float = 0, dtype: Any = None) -> NDArray:
    """MXNet infers a size of 0 from the array's uses, as for first states. Here 1 broadcasts."""
    return nd.full([max(size, 1) for size in as_tuple(shape)], value, dtype=dtype)


@_own
def zeros(*, shape: Any, dtype: Any = None) -> Any:
    return full(shape=shape, dtype=dtype)


@_own
def ones(*, shape: Any, dtype: Any = None) -> Any:
    return full(shape=shape, value=1, dtype=dtype)


@_own
@functools.wraps(nd.BatchNorm)
def BatchNorm(data: NDArray, gamma: NDArray, *rest: NDArray, **options: Any) -> NDArray:
    # A fixed gamma has a gradient of zeros. With none, a Trainer would take it to be stale.
    gain = gamma * 0 + 1 if options.pop("fix_gamma", True) else gamma
    result: NDArray = nd.BatchNorm(data, gain, *rest, fix_gamma=False, **options)
    return result


@_own
def SoftmaxActivation(data: NDArray, *, mode: str = "instance") -> NDArray:
    one_of("mode", mode, ["instance", "channel"])
    return data.softmax(1 if mode == "channel" else -1)


@_own
def RNN(
    data: NDArray,
    parameters: NDArray,
    *rest: NDArray,
    state_size: int,
    num_layers: int,
    mode: str,
    bidirectional: bool = False,
    p: float = 0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    use_sequence_length: bool = False,
) -> list[NDArray]:
    """`parameters` holds the matrices of every layer and direction, and then their biases."""
    one_of("mode", mode, _recurrent.GATES)
    sides, width = 1 + bool(bidirectional), projection_size or state_size
    if data.ndim != 3 or num_layers > parameters.size:
        raise ShapeError(f"RNN: data of shape {data.shape} does not fit {num_layers} layers")
    widths = [data.shape[2]] * sides + [sides * width] * sides * (num_layers - 1)
    shapes = [_recurrent.weight_shapes(mode, n, state_size, projection_size) for n in widths]
    needed = sum(math.prod(shape) for cell in shapes for shape in cell.values())
    if parameters.shape != (needed,):
        raise ShapeError(f"RNN: it needs {needed} parameters, but got shape {parameters.shape}")
    cells: list[dict[str, NDArray]] = [{} for _ in shapes]
    end = 0
    for rank in (2, 1):
        for cell, wanted in zip(cells, shapes, strict=True):
            for role, shape in wanted.items():
                if len(shape) == rank:
                    start, end = end, end + math.prod(shape)
                    cell[role] = np.reshape(parameters[start:end], shape)
    states = rest[: 2 if mode == "lstm" else 1]
    first = [np.broadcast_to(x, (len(cells), data.shape[1], x.shape[-1])) for x in states]
    step = _recurrent.step_of(mode, (lstm_state_clip_min, lstm_state_clip_max))
    layers = [cells[i : i + sides] for i in range(0, len(cells), sides)]
    lengths = rest[-1] if use_sequence_length else None
    output, last = _recurrent.stacked(step, data, first, layers, p, lengths)
    return [output, *(map(np.stack, zip(*last, strict=True)) if state_outputs else ())]


@composite("mxnet.output")
def _output(value: NDArray, source: NDArray, slope: NDArray) -> NDArray:
    """Return `value`, and give `source` the gradient `slope`, whatever the head is."""
    return value


@_output.gradient(surrogate=True)
def _(slope: NDArray) -> tuple[None, NDArray, None]:
    return None, slope, None


def _trained(value: NDArray, data: NDArray, slope: NDArray) -> NDArray:
    return _output(value.detach(), data, slope.detach().reshape(data.shape))


@_own
def SoftmaxOutput(
    data: NDArray,
    label: NDArray | None = None,
    *,
    grad_scale: float = 1,
    ignore_label: float = -1,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
) -> NDArray:
    """Return the softmax. With a label, the gradient is that of the cross-entropy."""
    one_of("normalization", normalization, ["null", "batch", "valid"])
    rows = math.prod(data.shape[:-1]) if preserve_shape and not multi_output else data.shape[0]
    shape = (rows, data.shape[1], -1) if multi_output else (rows, -1, 1)
    chances = np.reshape(data, shape).softmax(1)
    if label is None:
        return chances.reshape(data.shape)
    if label.shape == data.shape:
        slope = chances - label.reshape(chances.shape)
    else:
        label = np.reshape(label, (rows, 1, chances.shape[2]))
        kept = (label != ignore_label) | (not use_ignore)
        classes = np.arange(chances.shape[1], device=data.context).reshape(-1, 1)
        slope = np.where(kept, chances - (label == classes).astype(data.dtype), 0)
        if normalization == "valid":
            slope = slope / np.maximum(kept.sum(), 1).astype(data.dtype)
        else:
            slope = slope / (chances.shape[2] * (rows if normalization == "batch" else 1))
    return _trained(chances.reshape(data.shape), data, slope * grad_scale)


def _regression(name: str, predict: Callable[..., Any], slope: Callable[..., Any]) -> None:
    def output(data: NDArray, label: NDArray | None = None, *, grad_scale: float = 1) -> Any:
        value = predict(data)
        if label is None:
            return value
        scale = grad_scale * data.shape[0] / data.size
        return _trained(value, data, slope(value - label.reshape(data.shape)) * scale)

    _OWN[f"{name}RegressionOutput"] = output


_regression("Linear", nd.identity, nd.identity)
_regression("Logistic", nd.sigmoid, nd.identity)
_regression("MAE", nd.identity, nd.sign)


@_own
def MakeLoss(data: NDArray, *, grad_scale: float = 1, normalization: str = "null") -> NDArray:
    one_of("normalization", normalization, ["null", "batch"])
    scale = grad_scale / (data.shape[0] if normalization == "batch" else 1)
    return _trained(data, data, np.full_like(data, scale))
