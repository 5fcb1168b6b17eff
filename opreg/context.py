"""Contexts, where MXNet programs look for them. `opreg` has the same names."""

from opreg.core.context import Context, cpu, current_context, gpu
from opreg.core.registry import num_gpus

__all__ = ["Context", "cpu", "current_context", "gpu", "num_gpus"]
