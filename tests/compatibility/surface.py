"""Listing everything that is public. Run this file to rewrite surface.txt."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import attrs

import opreg

PINNED = Path(__file__).with_name("surface.txt")
_PRIVATE = ("opreg.core", "opreg.graph")
_SPECIAL = {"__call__", "__enter__", "__getitem__", "__setitem__", "__iter__", "__len__"}


def public_modules():
    names = [module.name for module in pkgutil.walk_packages(opreg.__path__, "opreg.")]
    public = [name for name in names if "._" not in name and not name.startswith(_PRIVATE)]
    return {name: importlib.import_module(name) for name in ["opreg", *public]}


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r"<[^<>]* at 0x\w+>", "...", str(bare))


def _is_ours(item):
    return str(getattr(item, "__module__", "")).startswith("opreg")


def _class_lines(path, cls, listed):
    """A member is listed once, under the first public class that has it."""
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base in listed or not _is_ours(base)]
    own = _is_ours(getattr(cls.__init__, "__wrapped__", cls.__init__)) or _is_ours(cls.__new__)
    yield f"{path}{_signature(cls) if own else ''}" + (f" < {', '.join(bases)}" if bases else "")
    inherited = {base for parent in cls.__mro__[1:] if parent in listed for base in parent.__mro__}
    names = {
        name
        for base in cls.__mro__
        if _is_ours(base) and base not in inherited
        for name in vars(base)
    }
    names |= {field.name for field in attrs.fields(cls)} if attrs.has(cls) else set()
    for name in sorted(name for name in names if name[0] != "_" or name in _SPECIAL):
        member = getattr(cls, name, None)
        yield f"{path}.{name}{_signature(member) if inspect.isroutine(member) else ''}"


def surface():
    items = [
        (f"{path}.{name}", getattr(module, name))
        for path, module in public_modules().items()
        if module.__name__ == path
        for name in module.__all__
    ]
    listed = {item for _, item in items if inspect.isclass(item)}
    lines, first_names = [], {}
    for path, item in items:
        if inspect.isclass(item) and _is_ours(item):
            first = first_names.setdefault(item, path)
            lines += _class_lines(path, item, listed) if first == path else [f"{path} = {first}"]
        else:
            is_function = callable(item) and not inspect.isclass(item)
            lines.append(f"{path}{_signature(item) if is_function else ''}")
    ops = [opreg.get_op(name) for name in opreg.list_ops()]
    lines += [
        f"op {op.name}{_signature(op)}" for op in ops if op.__module__.startswith("opreg_ops")
    ]
    return sorted(lines)


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
