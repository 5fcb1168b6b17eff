"""The CUDA backend, on CuPy."""

import opreg


@opreg.hookimpl
def opreg_backends() -> list[opreg.backend.Backend]:
    return []
