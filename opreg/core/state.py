"""The modes of the running thread or task."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

import numpy

if TYPE_CHECKING:
    from opreg.core.context import Context
    from opreg.core.profiler import Profile
    from opreg.core.trace import Trace


class State:
    """Never changed once made. One plain record, so that an op reads one context variable."""

    __slots__ = ("contexts", "direct", "profile", "recording", "trace", "training")

    def __init__(
        self,
        recording: bool = False,
        training: bool = False,
        contexts: tuple[Context, ...] = (),
        trace: Trace | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.recording = recording
        self.training = training
        self.contexts = contexts
        self.trace = trace
        self.profile = profile
        self.direct = trace is None and profile is None

    def replace(self, changes: dict[str, Any]) -> State:
        get = changes.get
        return State(
            get("recording", self.recording),
            get("training", self.training),
            get("contexts", self.contexts),
            get("trace", self.trace),
            get("profile", self.profile),
        )


_state = contextvars.ContextVar("opreg_state", default=State())  # noqa: B039 (immutable)
current = _state.get
install = _state.set


class Scope:
    """Change some modes for the length of a `with` block."""

    __slots__ = ("_changes", "_outer")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._outer: list[State] = []

    def __enter__(self) -> None:
        outer = current()
        self._outer.append(outer)
        install(outer.replace(self._changes))

    def __exit__(self, *error: object) -> None:
        install(self._outer.pop())


_quiet = contextvars.Context()
_quiet.run(numpy.seterr, all="ignore")

# `quiet().run(kernel, ...)` silences NumPy's floating-point warnings at a tenth of the cost of
# `numpy.errstate`. It is a copy each time because only one thread can be inside a Context.
quiet = _quiet.copy
