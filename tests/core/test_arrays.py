import random
import tracemalloc

import numpy
import pytest
from numpy.testing import assert_array_equal

import opreg
from opreg import autograd, errors, np


def random_view(rng, shape):
    """Return a function that takes the same view of a NumPy array and of an opreg one."""
    choice = rng.choice(["slice", "slice", "transpose", "reshape"])
    if choice == "transpose":
        axes = rng.sample(range(len(shape)), len(shape))
        return lambda x: x.transpose(axes)
    if choice == "reshape":
        sizes = (2, -1) if numpy.prod(shape) % 2 == 0 else (-1, 1)
        return lambda x: x.reshape(sizes)
    entries = [slice(None), slice(None, None, -1), slice(0, None, 2), slice(-2, None), 0, -1]
    key = (*(rng.choice(entries) for _ in shape), *[None] * rng.randrange(2), ...)
    return lambda x: x[key]


@pytest.mark.parametrize("seed", range(60))
def test_views_alias_as_their_positions_say(seed):
    rng = random.Random(seed)
    model = numpy.arange(48.0)
    # Each view is modelled by the positions that it shows, so that even a reshape that NumPy
    # would copy must stay a view.
    pairs = [(np.asarray(model).reshape(2, 4, 6), numpy.arange(48).reshape(2, 4, 6))]
    copies = []
    for step in range(30):
        array, places = rng.choice(pairs)
        action = rng.random()
        if action < 0.45:
            view = random_view(rng, places.shape)
            pairs.append((view(array), view(places)))
        elif action < 0.6:
            copies.append((array.copy(), model[places].copy()))
        elif action < 0.8:
            array += step
            model[places] += step
        else:
            array[...] = array[(slice(None, None, -1),) * array.ndim]
            model[places] = numpy.flip(model[places])
        for array, places in rng.sample(pairs, min(3, len(pairs))):
            assert_array_equal(array.asnumpy(), model[places])
    for array, expected in copies + [(array, model[places]) for array, places in pairs]:
        assert_array_equal(array.asnumpy(), expected)


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape(500, -1), lambda x: x.T])
def test_writing_a_row_allocates_a_row(view, recording):
    x, row = view(np.zeros((500, 500))), np.ones(500)
    row.attach_grad()
    with autograd.record() if recording else autograd.pause():
        x[0] = row
        tracemalloc.start()
        for i in range(1, 20):
            x[i] = x[i - 1] * row + row
            x[i][0] += 1
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.size * 4 / 2
    assert x[19, :2].tolist() == [39, 20]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int64", "float16", "float16"),
        ("uint8", "int8", "int16"),
        ("bool", "int32", "int32"),
        ("float16", "bfloat16", "float32"),
        ("float64", "complex64", "complex128"),
        ("float16", 1e3, "float16"),
        ("bfloat16", 2, "bfloat16"),
        ("float32", numpy.float64(2), "float32"),
        ("int8", 2, "int8"),
        ("int8", 2.0, "float32"),
        ("float64", 1j, "complex128"),
    ],
)
def test_promotion(first, second, expected):
    x = np.ones(2, dtype=first)
    y = np.ones(2, dtype=second) if isinstance(second, str) else second
    assert (x * y).dtype == (y * x).dtype == numpy.dtype(expected)


def test_numbers_that_an_integer_dtype_cannot_hold():
    pixels = np.asarray([128], dtype="uint8")
    assert ((pixels / 256).item(), (pixels > -1).item()) == (0.5, True)
    with pytest.raises(OverflowError, match="256 does not fit uint8"):
        pixels + 256


def test_equal_numbers_of_different_meaning_are_not_confused():
    one = np.ones(1)
    assert [(one / zero).item() for zero in (0.0, -0.0, 0)] == [numpy.inf, -numpy.inf, numpy.inf]
    assert [(np.arange(1) * n).dtype.name for n in (1, 1.0, True)] == ["int64", "float32", "int64"]


def test_numpy_warnings_and_settings_are_left_alone():
    with numpy.errstate(all="raise"):
        assert numpy.isnan(np.log(np.asarray(-1.0)).item())
        assert numpy.geterr()["invalid"] == "raise"


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: x + np.ones(3), errors.ShapeError, r"add: shapes \(2, 2\) and \(3,\)"),
        (
            lambda x: x + np.ones(2, device=opreg.cpu(1)),
            errors.ContextError,
            r"cpu\(0\) and cpu\(1",
        ),
        (lambda x: x + numpy.ones(2), errors.ArgumentError, "asarray"),
        (lambda x: numpy.ones(2) + x, errors.ArgumentError, "asarray"),
        (lambda x: x[2], IndexError, "index 2 is out of range for axis 0"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[0.5], IndexError, "0.5"),
        (lambda x: x.__setitem__(0, np.ones(3)), errors.ShapeError, r"\(3,\)"),
        (lambda x: x.__setitem__(0, "one"), errors.DTypeError, "str"),
        (lambda x: x.__iadd__(0.5), errors.DTypeError, "float32 result"),
        (lambda x: x.__iadd__(np.ones((2, 2, 2), dtype="int64")), errors.ShapeError, "new name"),
        (lambda x: x.reshape(3), errors.ShapeError, "4 elements"),
        (lambda x: x.astype("float128"), errors.DTypeError, "float128"),
        (lambda x: x.sum(axis=2), errors.IndexingError, "axis 2"),
        (lambda x: x.as_in_context("gpu"), errors.ContextError, "opreg.cpu"),
        (lambda x: x.as_in_context(opreg.Context("tpu")), errors.DeviceError, "tpu"),
        (lambda x: x.reshape(4, *[1] * 32), errors.ShapeError, "at most 32"),
        (bool, errors.ShapeError, r"any\(\)"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, error, words):
    x = np.asarray([[1, 2], [3, 4]])
    with pytest.raises(error, match=words):
        mistake(x)
    assert x.tolist() == [[1, 2], [3, 4]]
