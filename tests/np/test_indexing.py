import numpy
import pytest

import opreg
from np.support import assert_same, gradients
from opreg import errors, np


def random_key(rng, shape):
    """Draw a key with at least one array, which NumPy may or may not accept."""
    key, axis = [], 0
    chosen = [(), (2,), (3, 1), (1, 2), (0,)][rng.integers(5)]
    while axis < len(shape) and (not key or rng.random() < 0.85):
        size, choice = shape[axis], rng.integers(9)
        if choice == 0:
            key.append(int(rng.integers(-size, size)))
        elif choice == 1:
            key.append(slice(rng.choice([None, 1, -1]), None, rng.choice([None, 2, -1])))
        elif choice == 2:
            key.append(None)
            continue
        elif choice == 3 and not any(entry is ... for entry in key):
            key.append(...)
            axis += int(rng.integers(2))
            continue
        elif choice == 4:
            key.append(numpy.asarray(rng.random(shape[axis : axis + rng.integers(3)]) < 0.6))
            axis += key[-1].ndim
            continue
        else:
            key.append(numpy.asarray(rng.integers(-size, size, chosen[rng.integers(2) :])))
        axis += 1
    has_array = any(isinstance(entry, numpy.ndarray) for entry in key)
    return tuple(key) if has_array else random_key(rng, shape)


def cases(seed):
    rng = numpy.random.default_rng(seed)
    for _ in range(40):
        data = rng.normal(size=rng.integers(1, 5, rng.integers(1, 5)))
        yield rng, data, random_key(rng, data.shape)


@pytest.mark.parametrize("seed", range(6))
def test_reads_writes_and_their_gradients_match_numpy(device, seed):
    for rng, data, key in cases(seed):
        x = np.asarray(data, device=device)
        try:
            picked = numpy.asarray(data[key])
        except IndexError:
            with pytest.raises(errors.IndexingError):
                x[key]
            continue
        assert_same(x[key], picked)

        head = rng.normal(size=picked.shape)
        expected = numpy.zeros_like(data)
        numpy.add.at(expected, key, head)
        weights = np.asarray(head, device=device)
        (found,) = gradients(lambda x, k=key, w=weights: x[k] * w, data, device=device)
        numpy.testing.assert_allclose(found, expected, atol=1e-12)

        sizes = [size if rng.random() < 0.6 else 1 for size in picked.shape]
        value = rng.normal(size=sizes[rng.integers(len(sizes) + 1) :])
        sources = numpy.full(data.shape, -1)
        sources[key] = numpy.arange(value.size).reshape(value.shape)

        def written(x, value, key=key):
            y = x * 1
            y[key] = value
            return y

        expected = data.copy()
        expected[key] = value
        assert_same(written(x, np.asarray(value, device=device)), expected)
        of_x, of_value = gradients(written, data, value, device=device)
        numpy.testing.assert_array_equal(of_x, sources < 0)
        uses = numpy.bincount(sources[sources >= 0], minlength=value.size)
        numpy.testing.assert_array_equal(of_value, uses.reshape(value.shape))


@pytest.mark.parametrize("key", [(numpy.array([3, 0, 3] * 30),), (..., numpy.array([1, 1] * 300))])
def test_large_gradients_add_up(device, key):
    data = numpy.zeros((40, 50))
    expected = data.copy()
    numpy.add.at(expected, key, 1)
    numpy.testing.assert_array_equal(gradients(lambda x: x[key], data, device=device)[0], expected)


def write(x, indices):
    x[:, indices] = 1


USES = [
    lambda x, indices: x[:, indices],
    lambda x, indices: np.take(x, indices, axis=1),
    lambda x, indices: np.take_along_axis(x, indices[None], axis=1),
    lambda x, indices: np.scatter_add(x, indices, 1, axis=1),
    write,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (3, "int64", "out of range for axis 1 of size 3"),
        (-4, "int8", "out of range for axis 1 of size 3"),
        (2**64 - 1, "uint64", "out of range for axis 1 of size 3"),
        (float("inf"), "float32", "out of range for axis 1 of size 3"),
        (0.5, "float32", "not a whole number"),
        (float("nan"), "bfloat16", "not a whole number"),
        (1j, "complex64", "must be integers"),
    ],
)
def test_a_bad_index_is_refused_and_changes_nothing(device, use, value, dtype, message):
    x = np.zeros((2, 3), device=device)
    with pytest.raises(IndexError, match=message):
        use(x, np.asarray([0, value], dtype, device=device))
    assert not np.any(x)


def test_whole_floats_are_indices(device):
    x = np.arange(5, device=device) * 10
    assert x[np.asarray([4.0, -2.0], device=device)].tolist() == [40, 30]


def test_an_empty_mask_selects_nothing(device):
    x, mask = np.ones((2, 3), device=device), np.zeros((0, 3), "bool", device=device)
    x[mask] = 5
    assert (x[mask].shape, x.sum().item()) == ((0,), 6)


def test_mismatches_are_explained(device):
    x = np.zeros((2, 3), device=device)
    with pytest.raises(errors.IndexingError, match=r"mask of shape \(3,\)"):
        x[[True, False, True]]
    with pytest.raises(errors.IndexingError, match="too many indices"):
        x[[0], 0, 0]
    with pytest.raises(errors.ShapeError, match=r"\(2,\) does not broadcast .* \(6,\)"):
        x[x == 0] = np.ones(2, device=device)


def test_a_masked_fill_fits_in_a_graph(device):
    traces = []

    def rectified(x):
        traces.append(None)
        y = x * 1
        y[y < 0] = 0
        return y

    graph = opreg.CachedOp(rectified)
    assert graph(np.asarray([-1.0, 2.0], device=device)).tolist() == [0, 2]
    assert graph(np.asarray([-1.0, -2.0], device=device)).tolist() == [0, 0]
    assert len(traces) == 1


def test_scatter_add_accumulates(device):
    x = np.zeros((2, 2), device=device)
    assert np.scatter_add(x, [1, 1], [[1, 2], [3, 4]]).tolist() == [[0, 0], [4, 6]]
    assert np.scatter_add(x, ([0, 0, 1], [1, 1, 0]), 2).tolist() == [[0, 4], [2, 0]]
    with pytest.raises(errors.DTypeError, match="cannot add float32 into int64"):
        np.scatter_add(np.arange(2), [0], 0.5)
