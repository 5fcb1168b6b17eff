"""A sound backend with opaque buffers and two devices, and faults planted in copies of it.

`FAULTS` maps a name to the check that must catch it, the op that shows it (None for the backend's
own checks), words of its diagnosis, and the backend's class.
"""

import contextlib
import itertools

import numpy

import opreg
from opreg.backend import CONTRACT_VERSION, DTYPES, REQUIRED_PRIMITIVES, Backend
from opreg.core import registry

FAULTS = {}
_serial = itertools.count()


class Buffer:
    def __init__(self, data, device_id):
        self.data, self.device_id = numpy.array(data, order="C"), device_id


class Sound(Backend):
    """Computes each required primitive on the CPU. A method `do_NAME` replaces that for one."""

    contract_version = CONTRACT_VERSION
    names = REQUIRED_PRIMITIVES

    def __init__(self):
        # Ops remember their kernels by context, so no two instances share a name.
        self.name = self.device_type = f"toy{next(_serial)}"

    def device_count(self):
        return 2

    def dtypes(self, device_id):
        return DTYPES

    def kernels(self):
        return {name: self.kernel(name) for name in self.names}

    def kernel(self, name):
        def on_cpu(*arrays, **attributes):
            inputs = [opreg.extend.from_host(x, None, opreg.cpu()) for x in arrays]
            return opreg.get_op(name)(*inputs, **attributes).asnumpy()

        def run(*buffers, **attributes):
            compute = getattr(self, f"do_{name}", on_cpu)
            return self.result(compute(*(b.data for b in buffers), **attributes), buffers)

        return run

    def result(self, data, inputs):
        return Buffer(data, inputs[0].device_id)

    def from_host(self, array, device_id):
        return Buffer(array, device_id)

    def to_host(self, buffer):
        return buffer.data

    def describe(self, buffer):
        return buffer.data.shape, buffer.data.dtype, buffer.device_id

    def synchronize(self, device_id):
        pass


class SinglePrecision(Sound):
    """Sound too: it has no float64, and flushes subnormal results to zero as GPUs do."""

    def dtypes(self, device_id):
        return [dtype for dtype in DTYPES if dtype.kind != "c" and dtype != "float64"]

    def do_multiply(self, x, y):
        out = x * y
        return numpy.where(abs(out) < 1.17e-38, out * 0, out) if out.dtype == "float32" else out


@contextlib.contextmanager
def installed(cls):
    backend = opreg.register(cls())
    try:
        yield opreg.Context(backend.device_type, 0)
    finally:
        registry.unregister(backend)


def fault(check, op=None, words=""):
    def plant(cls):
        FAULTS[cls.__name__] = (check, op, words, cls)
        return cls

    return plant


@fault("primitives", words="erf, scatter_add")
class TwoPrimitivesMissing(Sound):
    names = tuple(name for name in REQUIRED_PRIMITIVES if name not in ("erf", "scatter_add"))


@fault("transfer", words="changes bits")
class UploadRoundsFloat64(Sound):
    def from_host(self, array, device_id):
        return Buffer(array.astype("f").astype("d") if array.dtype == "d" else array, device_id)


@fault("transfer")
class DownloadLosesNegativeZero(Sound):
    def to_host(self, buffer):
        return numpy.where(buffer.data == 0, numpy.zeros_like(buffer.data), buffer.data)


@fault("transfer", words="[1]")
class ScalarsComeBackAsVectors(Sound):
    def to_host(self, buffer):
        return numpy.ascontiguousarray(buffer.data)


@fault("transfer")
class StagingBufferReused(Sound):
    def to_host(self, buffer):
        key = f"staging {buffer.data.shape} {buffer.data.dtype}"
        staging = vars(self).setdefault(key, buffer.data.copy())
        staging[...] = buffer.data
        return staging


@fault("devices", words="device 0")
class UploadIgnoresDevice(Sound):
    def from_host(self, array, device_id):
        return Buffer(array, 0)


@fault("devices", words="is accepted")
class AnyDeviceExists(Sound):
    def check_device(self, device_id):
        pass


@fault("writes", words="after a write")
class WriteReachesSharedMemory(Sound):
    def do_strided_update(self, x, value, *, strides, offset):
        steps = [stride * x.itemsize for stride in strides]
        numpy.ndarray(value.shape, x.dtype, x, offset * x.itemsize, steps)[...] = value
        return x


@fault("writes", words="the gradient of x[")
class AddingInPlaceLosesRepeats(Sound):
    def is_private(self, buffer):
        return True

    def update_in_place(self, buffer, value, strides, offset):
        steps = [stride * buffer.data.itemsize for stride in strides]
        start = offset * buffer.data.itemsize
        numpy.ndarray(value.data.shape, value.data.dtype, buffer.data, start, steps)[...] = (
            value.data
        )

    def select_in_place(self, call):
        def add(x, value, *indices):
            x.data[tuple(index.data for index in indices)] += value.data

        return add if call.name == "index_add" else None


@fault("context", "exp", "device 0")
class ResultsLandOnDeviceZero(Sound):
    def result(self, data, inputs):
        return Buffer(data, 0)


@fault("context", "exp", "trip through the host")
class KernelsDownload(Sound):
    def result(self, data, inputs):
        return self.from_host(self.to_host(Buffer(data, 0)), inputs[0].device_id)


@fault("context", "exp", "differs from")
class SecondDeviceIsWrong(Sound):
    def result(self, data, inputs):
        return Buffer(numpy.flip(data) if inputs[0].device_id else data, inputs[0].device_id)


@fault("values", "exp", "behaves as float32")
class ExpInFloat32(Sound):
    def do_exp(self, x):
        return numpy.exp(x.astype("f") if x.dtype == "d" else x).astype(x.dtype)


@fault("values", "negative", "zero has the wrong sign")
class NegativeSubtracts(Sound):
    def do_negative(self, x):
        return numpy.zeros_like(x) - x


@fault("values", "less")
class LessOrEqual(Sound):
    def do_less(self, x, y):
        return x <= y


@fault("values", "remainder")
class RemainderAsInC(Sound):
    def do_remainder(self, x, y):
        return numpy.fmod(x, y)


@fault("values", "add")
class Int64ThroughFloat64(Sound):
    def do_add(self, x, y):
        return (x.astype("d") + y).astype(x.dtype) if x.dtype == "int64" else x + y


@fault("values", "reduce_max", "NaN is dropped")
class MaxIgnoresNan(Sound):
    def do_reduce_max(self, x):
        return numpy.fmax.reduce(x, axis=1)


@fault("values", "reduce_max", "negative")
class MaxStartsAtZero(Sound):
    def do_reduce_max(self, x):
        return x.max(axis=1, initial=0)


@fault("values", "reduce_sum", "1,025 but not 1,024")
class SumStopsAtOneBlock(Sound):
    def do_reduce_sum(self, x):
        wide = "f" if x.dtype.name in ("float16", "bfloat16") else x.dtype
        return x[:, :1024].sum(axis=1, dtype=wide).astype(x.dtype)


@fault("values", "scatter_add")
class RepeatedRowsCountOnce(Sound):
    def do_scatter_add(self, x, rows, values):
        out = x.copy()
        out[rows.clip(0, len(x) - 1)] += values
        return out


@fault("values", "argsort_rows")
class SortIsUnstable(Sound):
    def do_argsort_rows(self, x):
        keys = x.astype("f") if x.dtype.name == "bfloat16" else x
        return x.shape[1] - 1 - numpy.argsort(keys[:, ::-1], axis=1, kind="stable")


@fault("dtype", "reduce_sum", "dtype rule")
class SumWidensIntegers(Sound):
    def do_reduce_sum(self, x):
        return x.sum(axis=1)


@fault("gradient", "sin")
class CosineSpoilsTheGradientOfSine(Sound):
    def do_cos(self, x):
        return (numpy.cos(x) * 1.0003).astype(x.dtype)


@fault("gradient_dtype", "multiply", "is float32")
class DownloadWidensGradients(Sound):
    def to_host(self, buffer):
        return buffer.data.astype("f") if buffer.data.dtype == "float16" else buffer.data


@fault("purity", "negative", "overwritten")
class NegatesInPlace(Sound):
    def do_negative(self, x):
        return numpy.negative(x, out=x)
