"""Neural networks: blocks, layers, losses and training."""

from opreg.gluon._parameter import (
    Constant,
    DeferredInitializationError,
    Parameter,
    ParameterError,
)
from opreg.gluon._parameter_dict import ParameterDict

__all__ = [
    "Constant",
    "DeferredInitializationError",
    "Parameter",
    "ParameterDict",
    "ParameterError",
]
