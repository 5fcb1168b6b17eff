"""The contract between opreg and a device backend."""

from opreg.core.backend import CONTRACT_VERSION, REQUIRED_PRIMITIVES, Backend, Call
from opreg.core.context import Spec
from opreg.core.dtypes import DTYPES

__all__ = ["CONTRACT_VERSION", "DTYPES", "REQUIRED_PRIMITIVES", "Backend", "Call", "Spec"]
