"""The generator, the distributions and the stream of keys."""

import math
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import opreg
from opreg import autograd, np, random
from opreg.errors import ArgumentError, ContextError, DTypeError, ShapeError
from opreg_ops import random as ops

COUNT = 50_000
UNLIKELY = 1e-3

# Key, counter and result: Random123's known-answer vectors for Threefry-2x32 with 20 rounds.
VECTORS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]


def words(values):
    return np.asarray(numpy.array(values, "uint32"))


@pytest.mark.parametrize("threefry", [ops.threefry, ops.threefry.__wrapped__])
@pytest.mark.parametrize(("key", "counter", "result"), VECTORS)
def test_threefry_gives_the_published_values(threefry, key, counter, result):
    assert threefry(words(key), words([counter])).tolist() == [list(result)]


@pytest.mark.parametrize("size", [0, 1, 16, 17, 140_001])
def test_the_kernel_draws_the_bits_of_the_definition(size):
    key = random.key(-5)
    expected = ops.random_bits.__wrapped__(key, shape=(size,))
    assert_array_equal(ops.random_bits(key, shape=(size,)).asnumpy(), expected.asnumpy())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_continuous_distributions(dtype):
    flat = random.uniform(-2, 3, COUNT, dtype, key=random.key(1)).asnumpy()
    bell = random.normal(1, 2, COUNT, dtype, key=random.key(2)).asnumpy()
    assert flat.dtype == bell.dtype == dtype
    assert stats.kstest(flat, stats.uniform(-2, 5).cdf).pvalue > UNLIKELY
    assert stats.kstest(bell, stats.norm(1, 2).cdf).pvalue > UNLIKELY
    assert stats.pearsonr(*bell.reshape(2, -1)).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (100, 101), (-49152, 49152)])
def test_uniform_never_reaches_its_upper_bound(dtype, low, high):
    drawn = random.uniform(low, high, COUNT, dtype, key=random.key(0)).asnumpy().astype("float64")
    assert low <= drawn.min() < drawn.max() < high


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 3, "int8"), (0, 3 * 2**30, "uint32"), (-(2**63), 2**62, "int64"), (0, 2**64, "uint64")],
)
def test_randint_is_even(low, high, dtype):
    drawn = random.randint(low, high, 6000, dtype, key=random.key(4))
    assert drawn.dtype == dtype
    counts = numpy.bincount([(n - low) * 6 // (high - low) for n in drawn.tolist()])
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > UNLIKELY


def test_bernoulli():
    drawn = random.bernoulli(np.asarray([0.0, 0.3, 1.0]), COUNT, key=random.key(5))
    never, some, always = drawn.sum(axis=1).tolist()
    assert (never, always) == (0, COUNT)
    assert stats.binomtest(int(some), COUNT, 0.3).pvalue > UNLIKELY


def test_categorical():
    logits = np.log(np.asarray([[0.2, 0.0, 0.5, 0.3], [0.0, 1.0, 0.0, 0.0]])) + 1000
    first, second = random.categorical(logits, COUNT, key=random.key(6)).asnumpy()
    counts = numpy.bincount(first)
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], numpy.array([2, 5, 3]) * COUNT / 10).pvalue > UNLIKELY
    assert set(second) == {1}


def test_every_permutation_is_as_likely():
    orders = [random.permutation(3, key=key).tolist() for key in random.split(random.key(7), 600)]
    found, counts = numpy.unique(orders, axis=0, return_counts=True)
    assert_array_equal(numpy.sort(found), [[0, 1, 2]] * 6)
    assert stats.chisquare(counts).pvalue > UNLIKELY


def test_shuffle_moves_whole_rows():
    rows = np.arange(40).reshape((20, 2))
    shuffled = random.shuffle(rows, key=random.key(8)).tolist()
    assert shuffled != rows.tolist() == sorted(shuffled)


def test_array_parameters_lead_the_shape_and_have_gradients():
    loc, scale = np.asarray([0.0, 100.0]), np.asarray([1.0, 2.0])
    loc.attach_grad()
    scale.attach_grad()
    with autograd.record():
        drawn = random.normal(loc, scale, 5, key=random.key(9))
    drawn.backward()
    standard = random.randn(2, 5, key=random.key(9)).asnumpy()
    assert_allclose(drawn.asnumpy(), standard * [[1], [2]] + [[0], [100]], rtol=1e-6)
    assert loc.grad.tolist() == [5, 5]
    assert_allclose(scale.grad.asnumpy(), standard.sum(axis=1), rtol=1e-5)


def draws(seed, ctx=None):
    random.seed(seed)
    return [random.uniform(shape=3, ctx=ctx).tolist() for _ in range(3)]


def test_a_seed_repeats_its_draws_on_any_context():
    first = draws(1)
    assert first == draws(1) == draws(1, opreg.cpu(1))
    assert len({tuple(row) for row in first + draws(2)}) == 6


def test_a_context_can_have_a_stream_of_its_own():
    expected = draws(1)[0], draws(2)[0]
    random.seed(1)
    random.seed(2, opreg.cpu(1))
    own = random.uniform(shape=3, ctx=opreg.cpu(1))
    assert own.context == opreg.cpu(1)
    assert (random.uniform(shape=3).tolist(), own.tolist()) == expected


def test_an_explicit_key_leaves_the_stream_alone():
    expected = draws(1)[0]
    random.seed(1)
    assert random.normal(key=random.key(3)).item() == random.normal(key=random.key(3)).item()
    assert random.uniform(shape=3).tolist() == expected


def test_threads_share_the_stream_without_repeating_it():
    def take(_):
        return tuple(random.next_key().tolist())

    random.seed(0)
    alone = set(map(take, range(2000)))
    random.seed(0)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(take, range(2000))) == alone
    assert len(alone) == 2000


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_an_unseeded_child_does_not_repeat_its_parent():
    script = (
        "import os; from opreg import random\n"
        "if os.fork(): os.wait()\n"
        "print(random.next_key().tolist(), flush=True)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert len(set(result.stdout.splitlines())) == 2


def test_a_cached_graph_draws_what_eager_draws():
    def noisy(x):
        random.next_key()  # Unused, but eager code moves the stream past it.
        return x + random.uniform(shape=4), random.randint(0, 1000, 4)

    def three_calls(function):
        random.seed(3)
        return [[y.tolist() for y in function(np.zeros(4))] for _ in range(3)]

    eager = three_calls(noisy)
    assert three_calls(opreg.CachedOp(noisy)) == eager
    assert eager[0] != eager[1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.seed(1.5), ArgumentError, "must be an integer"),
        (lambda: random.key(2**64), ArgumentError, "64 bits"),
        (lambda: random.uniform(2, 1), ArgumentError, "low <= high"),
        (lambda: random.uniform(shape=-1), ArgumentError, "sizes of 0 or more"),
        (lambda: random.uniform(dtype="int32"), DTypeError, "floating-point"),
        (lambda: random.uniform(key=3), ArgumentError, "opreg.random.key"),
        (lambda: random.normal(scale=-1), ArgumentError, "scale"),
        (lambda: random.normal(np.ones(2), np.ones(3)), ShapeError, "broadcast"),
        (lambda: random.normal(np.ones(2), ctx=opreg.cpu(1)), ContextError, r"cpu\(1\)"),
        (lambda: random.randint(3, 3), ArgumentError, "low < high"),
        (lambda: random.randint(0, 2**40), DTypeError, "wider dtype"),
        (lambda: random.bernoulli(1.5), ArgumentError, "from 0 to 1"),
        (lambda: random.categorical(np.asarray([-math.inf] * 2)), ArgumentError, "above 0"),
        (lambda: random.categorical(np.asarray([0, math.nan])), ArgumentError, "NaN"),
    ],
)
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
