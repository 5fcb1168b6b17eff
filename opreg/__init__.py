"""Arrays and autograd on an operator registry and pluggable device backends."""

import importlib as _importlib
import typing as _typing

from opreg import autograd, backend, errors, extend, rules
from opreg.core.array import NDArray
from opreg.core.context import Context, cpu, current_context, gpu
from opreg.core.kernels import host_fallback
from opreg.core.op import Op, composite, example, primitive
from opreg.core.plugins import hookimpl
from opreg.core.profiler import profile
from opreg.core.registry import get_op, list_ops, num_gpus, register

__version__ = "0.1.0"

__all__ = [
    "CachedOp",
    "Context",
    "NDArray",
    "Op",
    "autograd",
    "backend",
    "codegen",
    "composite",
    "conformance",
    "cpu",
    "current_context",
    "errors",
    "example",
    "extend",
    "get_op",
    "gluon",
    "gpu",
    "hookimpl",
    "host_fallback",
    "init",
    "list_ops",
    "lr_scheduler",
    "metric",
    "nd",
    "np",
    "num_gpus",
    "optimizer",
    "primitive",
    "profile",
    "random",
    "register",
    "rules",
    "sym",
]

if _typing.TYPE_CHECKING:
    from opreg import (
        codegen,
        conformance,
        gluon,
        init,
        lr_scheduler,
        metric,
        nd,
        np,
        optimizer,
        random,
        sym,
    )
    from opreg.graph.cached_op import CachedOp
else:
    # MXNet's long names for its modules.
    _ALIASES = {"initializer": "init", "ndarray": "nd", "symbol": "sym"}

    def __getattr__(name):
        if name == "CachedOp":
            return _importlib.import_module("opreg.graph.cached_op").CachedOp
        if name in __all__ or name in _ALIASES:
            return _importlib.import_module(f"opreg.{_ALIASES.get(name, name)}")
        raise AttributeError(f"module 'opreg' has no attribute {name!r}")

    def __dir__():
        return __all__
