"""The errors that opreg raises. Each is also a built-in exception."""

from opreg.core.errors import (
    ArgumentError,
    AutogradError,
    CheckpointError,
    ContextError,
    DeclarationError,
    DeviceError,
    DistributedError,
    DTypeError,
    IndexingError,
    KernelError,
    LinAlgError,
    OpregError,
    PluginError,
    ShapeError,
    TraceError,
    UnknownOpError,
)

__all__ = [
    "ArgumentError",
    "AutogradError",
    "CheckpointError",
    "ContextError",
    "DTypeError",
    "DeclarationError",
    "DeviceError",
    "DistributedError",
    "IndexingError",
    "KernelError",
    "LinAlgError",
    "OpregError",
    "PluginError",
    "ShapeError",
    "TraceError",
    "UnknownOpError",
]
