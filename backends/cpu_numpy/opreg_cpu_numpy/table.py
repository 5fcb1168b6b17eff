"""The kernels that are faster than their op's body. Every other op runs its definition."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy

from opreg.backend import Call

Array = numpy.ndarray[Any, Any]
Kernel = Callable[..., Any]
Factory = Callable[[Call], Kernel | None]
F = TypeVar("F", bound=Kernel)

# Sets of dtype characters. NumPy gives bfloat16 the character "E".
BOOLS = "?"
INTEGERS = "bhilqBHILQ"
WIDE_FLOATS = "fd"
FLOATS = "e" + WIDE_FLOATS
COMPLEX = "FD"
NUMPY = BOOLS + INTEGERS + FLOATS + COMPLEX
ALL = NUMPY + "E"


class Least(NamedTuple):
    """From how many elements an eager call is faster in C, for wide floats and half precision."""

    wide: int | None
    half: int | None


# C wins by its threads, its vector math or its tiles, and by converting halves inside its loops.
_MANY, _VERY_MANY = 1 << 15, 1 << 19
NEVER = Least(None, None)
IN_C = {
    name: least
    for names, least in (
        ("conv conv_input_grad conv_weight_grad", Least(_MANY, _MANY)),
        ("max_pool max_pool_grad matmul where", Least(_MANY, _MANY)),
        ("linear erf", Least(_MANY, None)),
        ("add subtract multiply divide", Least(_VERY_MANY, _MANY)),
        ("tanh exp", Least(_VERY_MANY, None)),
        ("astype sum less less_equal greater greater_equal equal not_equal", Least(None, _MANY)),
    )
    for name in names.split()
}

FACTORIES: dict[str, Factory] = {}
TABLE: dict[str, Kernel] = {}  # For opreg, which reads what a backward kernel names.


def specialized(name: str, dtypes: str = NUMPY) -> Callable[[Factory], Factory]:
    """Declare a function that makes the kernel for a signature, or returns None to decline it."""

    def declare(factory: Factory) -> Factory:
        def select(call: Call) -> Kernel | None:
            accepted = all(spec.dtype.char in dtypes for spec in call.inputs if spec)
            return factory(call) if accepted else None

        if FACTORIES.setdefault(name, select) is not select:
            raise ValueError(f"two CPU kernels are declared for {name}")
        TABLE[name] = select
        return factory

    return declare


def backward(name: str, needs: Kernel) -> Callable[[Factory], Factory]:
    """Declare a factory of backward kernels that have the parameters of `needs`."""

    def declare(factory: Factory) -> Factory:
        FACTORIES[f"{name}.backward"], TABLE[f"{name}.backward"] = factory, needs
        return factory

    return declare


def kernel(name: str, dtypes: str = NUMPY) -> Callable[[F], F]:
    """Declare a kernel that takes arrays of `dtypes`, then the op's attributes."""

    def declare(function: F) -> F:
        specialized(name, dtypes)(
            lambda call: partial(function, **call.attributes) if call.attributes else function
        )
        return function

    return declare
