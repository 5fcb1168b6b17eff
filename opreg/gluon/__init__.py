"""Neural networks: blocks, layers, losses and training."""

import typing as _typing

from opreg import _absent
from opreg.gluon import data, loss, nn, rnn, utils
from opreg.gluon._block import Block
from opreg.gluon._hybrid import HybridBlock
from opreg.gluon._parameter import (
    Constant,
    DeferredInitializationError,
    Parameter,
    ParameterError,
)
from opreg.gluon._parameter_dict import ParameterDict
from opreg.gluon._symbol_block import SymbolBlock
from opreg.gluon._trainer import Trainer

__all__ = [
    "Block",
    "Constant",
    "DeferredInitializationError",
    "HybridBlock",
    "Parameter",
    "ParameterDict",
    "ParameterError",
    "SymbolBlock",
    "Trainer",
    "data",
    "loss",
    "nn",
    "rnn",
    "utils",
]

if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
