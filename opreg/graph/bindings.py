"""The names, attributes and items through which a function reaches the arrays that it captures."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from opreg.core.array import NDArray

_OBJECTS_SEARCHED = 5000
_LARGEST_CONTAINER = 1000  # Anything larger is data, and not where weights or state are kept.
_ATOMS = (str, int, float, type(None), type, ModuleType)


class Binding(NamedTuple):
    """`holder[key]` was `value`."""

    holder: Any
    key: Any
    value: Any


class _Cell:
    """A closure's variable, as a holder."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: None) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: None, value: Any) -> None:
        self._cell.cell_contents = value


def hold(bindings: Iterable[Binding]) -> bool:
    """Say whether nothing has been rebound."""
    try:
        for holder, key, value in bindings:
            if holder[key] is not value:
                return False
    except (LookupError, ValueError):
        return False
    return True


class Reach:
    """What could be reached from some objects at one moment."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._ways_to: dict[int, list[tuple[Any, Binding | None]]] = defaultdict(list)
        queue = list(roots)
        for owner in queue:  # It grows as it is read.
            for value, binding in _parts(owner):
                if not isinstance(value, _ATOMS):
                    if id(value) not in self._ways_to and len(queue) < _OBJECTS_SEARCHED:
                        queue.append(value)
                    self._ways_to[id(value)].append((owner, binding))
        self._kept = queue  # So that no id is used again.

    def bindings_of(self, arrays: Iterable[NDArray]) -> list[Binding]:
        """List the bindings on every path to the arrays."""
        found: list[Binding] = []
        stack: list[Any] = list(arrays)
        seen = set(map(id, stack))
        while stack:
            for owner, binding in self._ways_to.get(id(stack.pop()), ()):
                if binding is not None:
                    found.append(binding)
                if id(owner) not in seen:
                    seen.add(id(owner))
                    stack.append(owner)
        return found


def _names(code: CodeType) -> set[str]:
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return set(code.co_names).union(*inner)


def _parts(owner: Any) -> Iterator[tuple[Any, Binding | None]]:
    """Yield what an object refers to, with the binding if that can change."""
    holder: Any = None
    keys: Iterable[Any] = ()
    fixed: Iterable[Any] = ()
    if isinstance(owner, FunctionType):
        if not _is_opregs(owner):
            holder, keys = owner.__globals__, _names(owner.__code__) & owner.__globals__.keys()
        for cell in owner.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name is not bound yet.
                yield cell.cell_contents, Binding(_Cell(cell), None, cell.cell_contents)
    elif isinstance(owner, MethodType):
        fixed = (owner.__self__, owner.__func__)
    elif isinstance(owner, partial):
        fixed = (owner.func, owner.args, owner.keywords)
    elif isinstance(owner, tuple | list | dict):
        if len(owner) > _LARGEST_CONTAINER:
            return
        if isinstance(owner, tuple):
            fixed = owner
        else:
            holder, keys = owner, list(owner) if isinstance(owner, dict) else range(len(owner))
    elif hasattr(type(owner), "_opreg_parts"):
        fixed = owner._opreg_parts()
    elif not _is_opregs(type(owner)):  # Parameters and the like say for themselves what to watch.
        fixed = (getattr(owner, "__dict__", None),)
    yield from ((value, None) for value in fixed)
    for key in keys:
        with contextlib.suppress(LookupError):  # Another thread has removed it.
            yield holder[key], Binding(holder, key, holder[key])


def _is_opregs(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in ("opreg", "opreg_ops")
