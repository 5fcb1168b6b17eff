import copy
import pickle

import numpy
import pytest

import opreg
from np.support import assert_same
from opreg import autograd, np
from opreg.backend import DTYPES


class Producer:
    """Another library's array: all that shows of it is the protocol."""

    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_round_trips_keep_everything(device, dtype):
    data = numpy.arange(6).reshape(2, 3).astype(dtype)
    x = np.asarray(data, device=device)[::-1].T
    for found in (
        np.from_dlpack(Producer(x), device=device),
        pickle.loads(pickle.dumps(x)),
        copy.deepcopy(x),
        copy.copy(x),
    ):
        assert_same(found, data[::-1].T)
        assert found.device is device
        found[0, 0] = 0
    assert_same(x, data[::-1].T)


def test_a_write_to_an_export_reaches_nothing(device):
    x = np.asarray([1.0, 2.0], device=device)
    x.attach_grad()
    with autograd.record():
        y = x * x
    exported = numpy.from_dlpack(x)
    assert exported.tolist() == [1, 2]
    if exported.flags.writeable:
        exported[:] = 100
    y.backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [2, 4])


def test_a_write_to_a_source_reaches_nothing():
    source = numpy.ones(2)
    arrays = [np.asarray(source), np.from_dlpack(source), np.from_dlpack(Producer(source))]
    source[:] = 100
    assert [x.tolist() for x in arrays] == [[1, 1]] * 3
    with pytest.raises(BufferError, match="recorded gradients"):
        np.from_dlpack(source, copy=False)


def test_shared_memory_is_read_only_and_the_array_s_alone():
    x = np.ones(2)
    twin = x.copy()
    shared = numpy.from_dlpack(x, copy=False)
    assert numpy.shares_memory(shared, numpy.asarray(x))
    assert not numpy.shares_memory(shared, numpy.asarray(twin))
    for view in (shared, numpy.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 5
    x[0] = 3
    assert shared.tolist() == [1, 1]
    assert numpy.array(x).flags.writeable


def test_an_attached_gradient_is_copied_too():
    x = np.ones(2)
    x.attach_grad("add")
    x.grad[:] = 5
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        with autograd.record():
            y = twin * 2
        y.backward()
        assert (twin.grad.tolist(), x.grad.tolist()) == ([7, 7], [5, 5])


def test_repr():
    x = np.asarray([[1.5, 2], [3, 4]], "bfloat16", device=opreg.cpu(1))
    assert repr(x) == "NDArray([[1.5, 2. ],\n         [3. , 4. ]], dtype=bfloat16, ctx=cpu(1))"
    assert repr(np.zeros((0, 2), "int8")) == "NDArray([], shape=(0, 2), dtype=int8, ctx=cpu(0))"
