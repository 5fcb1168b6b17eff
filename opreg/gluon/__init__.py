"""Neural networks: blocks, layers, losses and training."""

from opreg.gluon import data, utils
from opreg.gluon._parameter import (
    Constant,
    DeferredInitializationError,
    Parameter,
    ParameterError,
)
from opreg.gluon._parameter_dict import ParameterDict
from opreg.gluon._trainer import Trainer

__all__ = [
    "Constant",
    "DeferredInitializationError",
    "Parameter",
    "ParameterDict",
    "ParameterError",
    "Trainer",
    "data",
    "utils",
]
