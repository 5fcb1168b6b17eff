import array
import inspect

import numpy
import pytest

import opreg
from np.support import assert_same, gradients
from opreg import errors, np

DATA = numpy.random.default_rng(0).integers(-3, 4, (3, 4, 2)).astype("float64")

# Each runs with NumPy as `xp`, then with opreg.np.
CALLS = [
    lambda xp, x: xp.sum(x, (0, -1), keepdims=True),
    lambda xp, x: xp.sum(x > 0, 1, dtype=xp.int8),
    lambda xp, x: xp.prod(x + 0.5, 0),
    lambda xp, x: xp.prod(x[:0], 0),
    lambda xp, x: xp.mean(x, ()),
    lambda xp, x: xp.min(xp.astype(xp.abs(x), xp.uint8), 1),
    lambda xp, x: xp.var(x, 1, correction=1),
    lambda xp, x: xp.std(x * (1 + 2j), ddof=2),
    lambda xp, x: xp.all(x, 2),
    lambda xp, x: xp.all(x[:, :0], 1),
    lambda xp, x: xp.any(x > 2, (0, 1)),
    lambda xp, x: xp.count_nonzero(x, 1),
    lambda xp, x: xp.argmax(x, 1),
    lambda xp, x: xp.argmax(x > 0, keepdims=True),
    lambda xp, x: xp.argmin(xp.where(x == 1, xp.nan, x), 0),
    lambda xp, x: xp.cumsum(x),
    lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    lambda xp, x: xp.cumulative_prod(x, axis=0, include_initial=True),
    lambda xp, x: xp.cumprod(x + 4),
    lambda xp, x: xp.diff(x, 2, 1, prepend=x[:, :1]),
    lambda xp, x: xp.sort(xp.where(x == 1, xp.nan, x), 1),
    lambda xp, x: xp.argsort(x, 0, stable=True),
    lambda xp, x: xp.searchsorted(xp.sort(x, None), x, side="right"),
    lambda xp, x: xp.searchsorted(xp.sort(xp.sqrt(x), None), xp.sqrt(x)),
    lambda xp, x: xp.nonzero(x),
    lambda xp, x: tuple(xp.unique_all(x)),
    lambda xp, x: xp.unique(x + 1j * x[::-1]),
    lambda xp, x: xp.unique(x[:0]),
    lambda xp, x: xp.take(x, [[3, -1], [0, 0]], 1),
    lambda xp, x: xp.take(x, 5),
    lambda xp, x: xp.take(x, [], 0),
    lambda xp, x: xp.take_along_axis(x, xp.argsort(x[:1], 1, stable=True), 1),
    lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    lambda xp, x: xp.squeeze(xp.expand_dims(x, (0, -1)), -1),
    lambda xp, x: xp.concatenate([x, x[:1]], None),
    lambda xp, x: xp.stack([x, -x], -2),
    lambda xp, x: xp.hstack([x, x]),
    lambda xp, x: xp.vstack([x[0, 0], x[1]]),
    lambda xp, x: xp.unstack(x, axis=1),
    lambda xp, x: xp.split(x, [1, 1, -1], 1),
    lambda xp, x: xp.split(x, [1, 9], 1),
    lambda xp, x: xp.array_split(x, 3, 1),
    lambda xp, x: xp.flip(x, (0, 2)),
    lambda xp, x: xp.roll(x, (1, -6), (0, 1)),
    lambda xp, x: xp.roll(x, 5),
    lambda xp, x: xp.tile(x, (2, 1, 1, 3)),
    lambda xp, x: xp.repeat(x, 2, 1),
    lambda xp, x: xp.repeat(x, [2, 0, 1], 0),
    lambda xp, x: xp.tril(x, -1),
    lambda xp, x: xp.triu(x > 0, 1),
    lambda xp, x: xp.pad(x, (1, 2), constant_values=7),
    lambda xp, x: xp.pad(x, ((0, 1), (5, 0), (3, 3)), "reflect"),
    lambda xp, x: xp.meshgrid(x[:, 0, 0], x[0, :, 0], x[0, 0]),
    lambda xp, x: xp.dot(x, xp.swapaxes(x, 1, 2)),
    lambda xp, x: xp.dot(x, 2),
    lambda xp, x: xp.trace(x, 1),
    lambda xp, x: xp.diag(xp.diag(x[0], -1), 2),
    lambda xp, x: xp.diag(x[0, 0], -1),
    lambda xp, x: xp.nan_to_num(xp.sqrt(x) * -xp.inf, nan=2),
    lambda xp, x: xp.outer(x[0], x[1, 1]),
    lambda xp, x: xp.tensordot(x, x, ((0, -1), (0, 2))),
    lambda xp, x: xp.vecdot(x * 1j, x[0], axis=-2),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: inspect.getsource(call)[18:].strip())
def test_matches_numpy(device, call):
    with numpy.errstate(invalid="ignore"):
        expected = call(numpy, DATA)
    found = call(np, np.asarray(DATA, device=device))
    if not isinstance(expected, tuple | list):
        found, expected = [found], [expected]
    for array_found, array_expected in zip(found, expected, strict=True):
        assert array_found.device is device
        assert_same(array_found, array_expected, rtol=1e-14)


def test_descending_order_is_stable(device):
    x = np.asarray([1.0, 2.0, np.nan, 1.0, 2.0], device=device)
    assert np.argsort(x, descending=True).tolist() == [2, 1, 4, 0, 3]
    assert np.topk(x, 3).indices.tolist() == [2, 1, 4]
    assert np.topk(x, 3, largest=False).values.tolist() == [1, 1, 2]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [0, 1, 7, 40])
def test_topk_takes_the_first_of_equals(device, k, largest):
    data = numpy.random.default_rng(k).integers(0, 12, (3, 40, 2))
    expected = numpy.argsort(-data if largest else data, 1, stable=True)[:, :k]
    values, indices = np.topk(np.asarray(data, device=device), k, 1, largest=largest)
    assert_same(indices, expected)
    assert_same(values, numpy.take_along_axis(data, expected, 1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_adds_up_in_float32(device, dtype):
    ones = np.ones((4096, 2), dtype, device=device)
    assert np.sum(ones, 0).tolist() == np.cumsum(ones, 0)[-1].tolist() == [4096, 4096]
    assert np.mean(ones * 256, 0).tolist() == [256, 256]
    assert np.std(ones * np.asarray([512, -512], dtype, device=device)).item() == 512
    assert np.dot(ones[:, 0], ones[:, 1]).item() == 4096


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (lambda x: np.split(x, 2)[1], [0, 0, 1, 1]),
        (lambda x: np.unstack(x)[2], [0, 0, 1, 0]),
        (lambda x: np.topk(x, 2).values, [1, 0, 0, 1]),
    ],
)
def test_unused_outputs_add_nothing(device, dtype, used, expected):
    (found,) = gradients(used, numpy.array([5, 1, 2, 3], dtype), device=device)
    assert (found.tolist(), found.dtype) == (expected, dtype)


@pytest.mark.parametrize(
    "view_of",
    [
        lambda x: np.reshape(x, (-1,)),
        lambda x: np.permute_dims(x, (2, 0, 1)),
        lambda x: np.expand_dims(x, axis=-1),
        lambda x: np.moveaxis(x, 0, -1),
        np.squeeze,
        np.matrix_transpose,
    ],
)
def test_views_write_through(device, view_of):
    x = np.zeros((1, 2, 3), device=device)
    view = view_of(x)
    view[(-1,) * view.ndim] = 5
    x[0, 0, 0] = 7
    assert x.tolist() == [[[7, 0, 0], [0, 0, 5]]]
    assert view[(0,) * view.ndim].item() == 7


@pytest.mark.parametrize(
    "copy_of",
    [
        np.array,
        np.flip,
        np.positive,
        lambda x: np.reshape(x, 2, copy=True),
        lambda x: np.tile(x, 1),
    ],
)
def test_other_results_do_not(device, copy_of):
    x = np.zeros(2, device=device)
    copy_of(x)[0] = 1
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        ([True, 2], "int64"),
        (range(3), "int64"),
        (1j, "complex64"),
        (numpy.float64(1), "float64"),
        ([numpy.ones(2), [1.0, 2.0]], "float64"),
        (numpy.arange(3, dtype=">i2"), "int16"),
        (array.array("d", [1]), "float64"),
    ],
)
def test_asarray_keeps_a_dtype_that_the_source_has(source, dtype):
    assert_same(np.asarray(source), numpy.asarray(source, dtype))


def test_asarray_of_arrays_is_differentiable():
    (found,) = gradients(lambda x: np.asarray([[x[0], 2.0], [x[1] * 3, x[0]]]), [1.0, 1.0])
    assert found.tolist() == [2, 3]


def test_creation():
    assert_same(np.arange(5, 0, -2), numpy.array([5, 3, 1]))
    assert_same(np.arange(0, 1, 0.25), numpy.array([0, 0.25, 0.5, 0.75], "float32"))
    assert np.arange(2**64 - 2, 2**64, dtype=np.uint64).tolist() == [2**64 - 2, 2**64 - 1]
    assert_same(np.linspace(0, 1, 2, endpoint=False), numpy.array([0, 0.5], "float32"))
    assert_same(np.eye(2, 3, k=1), numpy.eye(2, 3, 1, "float32"))
    assert_same(np.full((2,), True), numpy.array([True, True]))
    with opreg.cpu(2):
        x = np.ones(2)
    assert np.zeros_like(x).device is x.device is opreg.cpu(2)


def test_inspection():
    info = np.__array_namespace_info__()
    assert np.ones(1).__array_namespace__() is np
    assert info.default_device() in info.devices()
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert np.finfo(np.bfloat16).eps == 2**-7
    assert np.iinfo(np.ones(1, "int8")).min == -128
    assert np.isdtype(np.bfloat16, "real floating")
    assert np.result_type(np.float16, np.ones(1, "int64"), 1.0) == np.float16
    assert np.can_cast(np.uint8, np.int16)
    assert not np.can_cast(np.bfloat16, np.float16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: np.sum(x, 2), IndexError, "sum: axis 2 is out of range"),
        (lambda x: np.argmax(x[:0]), errors.ShapeError, "axis of size 0"),
        (lambda x: np.reshape(x, (0, -1)), errors.ShapeError, "do not fill"),
        (lambda x: np.squeeze(x, 0), errors.ShapeError, "does not have size 1"),
        (lambda x: np.split(x, 2, 1), errors.ShapeError, "2 equal parts"),
        (lambda x: np.topk(x, 4), errors.ShapeError, "k must be from 0"),
        (lambda x: np.stack([x, x.T]), errors.ShapeError, "one shape"),
        (lambda x: np.concat([]), errors.ArgumentError, "at least one array"),
        (lambda x: np.pad(x, -1), errors.ShapeError, "widths of 0 or more"),
        (lambda x: np.pad(x, 1, "mean"), errors.ArgumentError, "mode is one of"),
        (lambda x: np.repeat(x, [1, -1], 0), errors.ShapeError, "count is negative"),
        (lambda x: np.cumulative_sum(x), errors.ArgumentError, "needs an axis"),
        (lambda x: np.squeeze([1]), errors.ArgumentError, "opreg.np.asarray"),
        (lambda x: np.asarray([[1], [1, 2]]), errors.ShapeError, "equal lengths"),
        (lambda x: np.asarray(["1"]), errors.DTypeError, "needs numbers"),
        (lambda x: np.asarray([1, None], "float32"), errors.DTypeError, "needs numbers"),
        (lambda x: np.asarray([300], "uint8"), OverflowError, "does not fit uint8"),
        (lambda x: np.asarray(x, "float64", copy=False), ValueError, "needs a copy"),
        (lambda x: np.arange(0, 1, 0), errors.ArgumentError, "step that is not 0"),
        (lambda x: np.zeros(-1), errors.ShapeError, "0 or more"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
