"""The part of `cupyx` that the double has."""

import contextlib

from cupy._machine import thread


@contextlib.contextmanager
def errstate(*, linalg):
    assert linalg in ("ignore", "raise")
    before, thread.linalg = thread.linalg, linalg
    try:
        yield
    finally:
        thread.linalg = before
