"""The entry point."""

import importlib
import pkgutil
from typing import Any

import opreg
import opreg_ops


@opreg.hookimpl
def opreg_operators() -> list[opreg.Op[..., Any]]:
    found = pkgutil.walk_packages(opreg_ops.__path__, "opreg_ops.")
    modules = [importlib.import_module(module.name) for module in found]
    return [
        item for module in modules for item in vars(module).values() if isinstance(item, opreg.Op)
    ]
