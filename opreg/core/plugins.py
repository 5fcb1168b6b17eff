"""Finding what installed packages offer."""

from __future__ import annotations

import importlib.metadata
import itertools
from typing import Any

import attrs
import pluggy

GROUP = "opreg"
_HOOKS = ("opreg_operators", "opreg_backends")

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


class _Hooks:
    @_hookspec
    def opreg_operators(self) -> Any:
        """Return the plugin's ops."""

    @_hookspec
    def opreg_backends(self) -> Any:
        """Return the plugin's backends."""


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # The name is enough, so that a forgotten decorator does not hide a plugin.
        marked = super().parse_hookimpl_opts(plugin, name)
        return {} if marked is None and name in _HOOKS else marked


@attrs.frozen
class Plugin:
    """An entry point that was tried, and what went wrong if anything did."""

    name: str
    owner: str
    error: str | None = None


def entry_points() -> list[importlib.metadata.EntryPoint]:
    """List the installed plugins, opreg's own first, so that they keep their names."""
    found = importlib.metadata.entry_points(group=GROUP)
    return sorted(found, key=lambda entry: (_distribution(entry) != "opreg", entry.name))


def _distribution(entry: importlib.metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def owner(entry: importlib.metadata.EntryPoint) -> str:
    return f"plugin {entry.name!r} ({entry.value})"


def finish_import(entry: importlib.metadata.EntryPoint) -> bool:
    """Import a plugin, waiting for other threads. Return False if this thread is amid doing so."""
    for name in itertools.accumulate(entry.module.split("."), "{}.{}".format):
        if getattr(importlib.import_module(name).__spec__, "_initializing", False):
            return False
    return True


def contributions(entry: importlib.metadata.EntryPoint) -> list[Any]:
    """Call one plugin's hooks. It gets a manager of its own, to fail alone."""
    manager = _Manager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    hooks = [getattr(manager.hook, name) for name in _HOOKS]
    if not any(hook.get_hookimpls() for hook in hooks):
        raise TypeError("it defines neither opreg_operators() nor opreg_backends()")
    return [item for hook in hooks for result in hook() for item in result]
