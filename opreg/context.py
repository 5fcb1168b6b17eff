"""Contexts, where MXNet programs look for them. `opreg` has the same names."""

import typing as _typing

from opreg import _absent
from opreg.core.context import Context, cpu, current_context, gpu
from opreg.core.registry import num_gpus

__all__ = ["Context", "cpu", "current_context", "gpu", "num_gpus"]


if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.module_getattr(__name__)
