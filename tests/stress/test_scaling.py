"""Four times the size takes about four times the calls and the memory, counted and not timed."""

import sys
import tracemalloc

import pytest

from stress.workloads import WORKLOADS


def cost(workload, size):
    """Count the calls made, and the bytes allocated in blocks of a row or more."""
    calls = allocated = held = 0

    def count(frame, event, argument):
        nonlocal calls, allocated, held
        calls += 1
        if event == "return" and tracemalloc.is_tracing():
            now, peak = tracemalloc.get_traced_memory()
            allocated += peak - held if peak - held > 4096 else 0
            held = now
            tracemalloc.reset_peak()

    sys.setprofile(count)
    try:
        workload(size)
    finally:
        sys.setprofile(None)
    return calls, allocated


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.startswith("rows")])
def test_calls(name):
    for size in (50, 200):
        WORKLOADS[name](size)
    small, large = (cost(WORKLOADS[name], size)[0] for size in (50, 200))
    assert large < 5 * small + 20_000


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.startswith("rows")])
def test_bytes(name):
    WORKLOADS[name](64)
    tracemalloc.start()
    try:
        # The lesser of two, since one of Python's own tables may happen to grow in a run.
        small, large = (min(cost(WORKLOADS[name], n)[1] for _ in range(2)) for n in (16, 64))
    finally:
        tracemalloc.stop()
    assert large < 6 * small
