"""The prefixes of blocks, which make their parameters' full names."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections import Counter
from collections.abc import Iterator

import attrs

from opreg.gluon._parameter_dict import ParameterDict


@attrs.frozen(eq=False)
class NameScope:
    """Where new blocks get their names: a prefix, parameters to share, and a count per kind."""

    prefix: str
    params: ParameterDict
    counts: Counter[str] = attrs.field(factory=Counter)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_OUTERMOST = NameScope("", ParameterDict())
_current = contextvars.ContextVar("opreg_name_scope", default=_OUTERMOST)
_counting = threading.Lock()


def new_scope(kind: str, prefix: str | None, shared: ParameterDict | None) -> NameScope:
    """Name a block that is being made, such as `net_dense0_`, and give it its parameter dict."""
    outer = _current.get()
    if prefix is None:
        with _counting:
            prefix = f"{kind}{outer.counts[kind]}_"
            outer.counts[kind] += 1
    if shared is None:
        params = ParameterDict(outer.params.prefix + prefix, outer.params._shared)
    else:
        params = ParameterDict(shared.prefix, shared)
    return NameScope(outer.prefix + prefix, params)
