"""The function of MXNet's `test_utils` with which programs choose their devices."""

from opreg.core.registry import num_gpus

__all__ = ["list_gpus"]


def list_gpus() -> range:
    """Return the ids of the usable CUDA devices."""
    return range(num_gpus())
