"""Optimizers, with MXNet's defaults and formulas. Give one to `gluon.Trainer`."""

import typing as _typing

from opreg import _absent
from opreg.optimizer._adaptive import FTML, LAMB, AdaDelta, Adamax, Ftrl, Nadam
from opreg.optimizer._base import Optimizer, create, register
from opreg.optimizer._builtin import NAG, SGD, AdaGrad, Adam, AdamW, RMSProp
from opreg.optimizer._unscaled import SGLD, Signum

__all__ = [
    "FTML",
    "LAMB",
    "NAG",
    "SGD",
    "SGLD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Signum",
    "create",
    "register",
]


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
