"""The `opreg` command."""

from opreg.cli._main import main

__all__ = ["main"]
