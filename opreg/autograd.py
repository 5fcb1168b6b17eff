"""Recording ops and computing gradients."""

import typing as _typing

from opreg import _absent
from opreg._autograd.attached import mark_variables
from opreg._autograd.function import Function
from opreg._autograd.gradients import backward, grad
from opreg.core.state import Scope, current

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "train_mode",
]


def record(train_mode: bool = True) -> Scope:
    """Record ops inside a `with` block, so that `backward` can differentiate them."""
    return Scope(recording=True, training=bool(train_mode))


def pause(train_mode: bool = False) -> Scope:
    """Stop recording inside a `with` block."""
    return Scope(recording=False, training=bool(train_mode))


def train_mode() -> Scope:
    """Make layers such as dropout behave as in training, inside a `with` block."""
    return Scope(training=True)


def predict_mode() -> Scope:
    """Make layers such as dropout behave as in prediction, inside a `with` block."""
    return Scope(training=False)


def is_recording() -> bool:
    """Say whether this thread or task is recording."""
    return current().recording


def is_training() -> bool:
    """Say whether this thread or task is in training mode."""
    return current().training


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
