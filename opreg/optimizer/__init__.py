"""Optimizers, with MXNet's defaults and formulas. Give one to `gluon.Trainer`."""

from opreg.optimizer._base import Optimizer, create, register
from opreg.optimizer._builtin import NAG, SGD, AdaGrad, Adam, AdamW, RMSProp

__all__ = ["NAG", "SGD", "AdaGrad", "Adam", "AdamW", "Optimizer", "RMSProp", "create", "register"]
