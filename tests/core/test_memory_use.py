"""What a context says of its memory, and what happens when that runs out."""

import sys
import tracemalloc

import pytest

import opreg
from conformance.planted_backends import Sound, installed
from opreg import np
from opreg.errors import DeviceError, OutOfMemoryError

COUNTING = """
import opreg

size = 64 << 20
before = opreg.cpu().memory()
x = opreg.np.ones(size // 4)
held = opreg.cpu().memory()
del x
after = opreg.cpu().memory()
assert held.in_use - max(before.in_use, after.in_use) > size // 2, (before, held, after)
assert after.in_use + size // 2 < after.peak < after.total, after
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_the_cpu_counts_an_array_until_it_is_freed(sandbox):
    # In this process, the array might land in pages that earlier tests freed and malloc kept.
    done = sandbox.python("-c", COUNTING)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("compile", [None, "always", "never"])
def test_exhaustion_is_named_and_survived(compile):
    def outer(x):
        return np.where(x[:, None, None] > 0, x[:, None], x)

    function = opreg.CachedOp(outer, {"compile": compile}) if compile else outer
    with pytest.raises(OutOfMemoryError, match=r"cpu\(0\) is out of memory"):
        function(np.ones(1 << 17))
    assert function(np.ones(2)).sum().item() == 8


@pytest.mark.parametrize("members", [{}, {"memory": bytearray(8)}])
def test_a_backend_that_cannot_tell_says_so(members):
    older = installed(type("Older", (Sound,), members))
    with older as context, pytest.raises(DeviceError, match="cannot tell how much memory"):
        context.memory()


def test_adding_to_a_few_rows_takes_no_table_of_all_rows():
    x = np.zeros(1 << 20, dtype="int8")
    indices, values = np.asarray([5, 1 << 19, 5]), np.asarray([1, 2, 3], dtype="int8")
    tracemalloc.start()
    try:
        result = opreg.get_op("scatter_add")(x, indices, values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result[indices].tolist() == [4, 2, 4]
    assert peak < 2 << 20
