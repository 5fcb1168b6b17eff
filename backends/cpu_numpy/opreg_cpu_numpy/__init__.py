"""The CPU backend: buffers are NumPy arrays."""

import opreg
from opreg_cpu_numpy.backend import CpuBackend


@opreg.hookimpl
def opreg_backends() -> list[CpuBackend]:
    return [CpuBackend()]
