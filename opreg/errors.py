"""The errors that opreg raises. Each is also a built-in exception."""

from opreg.core.errors import (
    ArgumentError,
    AutogradError,
    ContextError,
    DeclarationError,
    DeviceError,
    DTypeError,
    IndexingError,
    KernelError,
    OpregError,
    PluginError,
    ShapeError,
    TraceError,
    UnknownOpError,
)

__all__ = [
    "ArgumentError",
    "AutogradError",
    "ContextError",
    "DTypeError",
    "DeclarationError",
    "DeviceError",
    "IndexingError",
    "KernelError",
    "OpregError",
    "PluginError",
    "ShapeError",
    "TraceError",
    "UnknownOpError",
]
