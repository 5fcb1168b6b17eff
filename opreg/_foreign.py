"""Recognizing the arrays of PyTorch and JAX, without importing either."""

import sys
from typing import Any

import ml_dtypes
import numpy
from numpy.typing import NDArray as HostArray

from opreg.errors import ArgumentError

_TRACED = "JAX is tracing it, so it has no values; call an op on it through opreg.bridge.to_jax(op)"


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _is_traced(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def copied(array: Any) -> HostArray[Any]:
    """Copy the values of either library's array, from any device and without its gradient."""
    if not is_torch(array):
        return numpy.array(array)
    if array.dtype == sys.modules["torch"].bfloat16:  # PyTorch gives NumPy no such array.
        return copied(array.float()).astype(ml_dtypes.bfloat16)
    return numpy.array(array.numpy(force=True))


def refuse_traced(value: object) -> None:
    if _is_traced(value):
        raise ArgumentError(f"cannot convert a {type(value).__name__}; {_TRACED}")


def not_an_array(wanted: str, value: object, converter: str = "opreg.np.asarray") -> ArgumentError:
    """Finish a message such as "exp: x must be an opreg array" with what was found, and a cure."""
    found, cure = type(value).__name__, f"convert it with {converter}()"
    if _is_traced(value):
        cure = _TRACED
    elif is_jax(value):
        found = "JAX array"
        cure = f"call an op on it through opreg.bridge.to_jax(op), or {cure}"
    elif is_torch(value):
        found = "PyTorch tensor"
        cure = (
            "call an op on it through opreg.bridge.to_torch(op), which keeps its gradient, "
            f"or detach it and {cure}"
        )
    return ArgumentError(f"{wanted}, not a {found}; {cure}")


def not_a_constant(name: str, value: Any) -> str:
    """Say why a value cannot be the attribute of this name."""
    if any(map(_is_traced, value if isinstance(value, tuple) else [value])):
        return (
            f"attribute {name} must be a constant, but JAX is tracing it; under jax.jit, name it "
            f"in static_argnames. To differentiate or map over {name}, make it a positional input"
        )
    return (
        f"attribute {name} must be a hashable constant such as a number or a tuple, "
        f"not a {type(value).__name__}; arrays are positional inputs"
    )
