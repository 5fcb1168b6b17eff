"""Preparing images for a network."""

import typing as _typing

from opreg import _absent
from opreg.gluon.data.vision import transforms

__all__ = ["transforms"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise _absent.missing(f"module {__name__!r}", name)
