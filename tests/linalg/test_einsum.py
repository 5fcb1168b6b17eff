"""Einstein summation against NumPy and finite differences."""

import random
import string
from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from linalg.support import assert_gradients, normal, values_of
from opreg.errors import ArgumentError, OpregError, ShapeError
from opreg.extend import from_host
from opreg.np import einsum

CASES = [
    ("", [()]),
    (",i", [(), (3,)]),
    ("ii", [(3, 3)]),
    ("bA", [(2, 3)]),
    ("iji->ji", [(3, 2, 3)]),
    ("i j, j k -> k i", [(2, 3), (3, 4)]),
    ("ij,jk", [(2, 0), (0, 4)]),
    ("ij,jk", [(2, 1), (3, 4)]),
    ("ii,i->i", [(1, 1), (3,)]),
    ("ij,ii->ij", [(3, 2), (1, 1)]),
    ("i...i", [(2, 3, 4, 2)]),
    ("...ij,...jk->...ik", [(2, 1, 2, 3), (4, 3, 2)]),
    ("a...,...a->a...", [(2, 3), (4, 1, 2)]),
    ("i,i,i->", [(3,), (3,), (3,)]),
    ("ab,cd,bc,de,x->ea", [(2, 3), (4, 2), (3, 4), (2, 3), (2,)]),
]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=str)
def test_values_and_gradients(subscripts, shapes, dtype):
    rng = numpy.random.default_rng(0)
    inputs = [normal(rng, shape, dtype) for shape in shapes]
    [found] = values_of(partial(einsum, subscripts), *inputs)
    assert_allclose(found, numpy.einsum(subscripts, *inputs), atol=1e-12, strict=True)
    assert_gradients(partial(einsum, subscripts), inputs)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
def test_integers_and_booleans_keep_their_dtype(dtype):
    x = numpy.array([[100, 0], [90, 3]]).astype(dtype)
    for subscripts in ("ij,jk", "ij,kl->ik"):
        [found] = values_of(partial(einsum, subscripts), x, x)
        assert_array_equal(found, numpy.einsum(subscripts, x, x), strict=True)


def test_half_precision_adds_up_in_float32():
    x = from_host(numpy.full(1000, 100), "float16")
    result = einsum("i,i,->", x, x, from_host(2.0**-10, "float16"))
    assert (result.dtype, result.item()) == ("float16", numpy.float16(1e7 / 1024))


def test_the_order_keeps_intermediates_small():
    # Taken from left to right, the first 20 operands would make 10 ** 20 elements.
    letters = string.ascii_letters[:20]
    x = from_host(numpy.full(10, 0.5))
    assert einsum(",".join(letters * 2), *[x] * 40).item() == pytest.approx(2.5**20)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "error", "message"),
    [
        ("ij,jk", [(2, 3)], ArgumentError, "2 term.*1 operand"),
        ("i", [(2, 3)], ShapeError, r"names 1 axes.*\(2, 3\)"),
        ("ij,jk", [(2, 3), (4, 2)], ShapeError, "'j' has size 4 in operand 1.*size 3"),
        ("ii", [(1, 3)], ShapeError, "'i' has size 3"),
        ("...,...", [(2,), (3,)], ShapeError, "axis -1 of '...'"),
        ("i1", [(2, 3)], ArgumentError, "'1' cannot stand"),
        ("......", [(2,)], ArgumentError, "at most one"),
        ("i->ii", [(2,)], ArgumentError, "more than once"),
        ("i->j", [(2,)], ArgumentError, "no operand has"),
        ("...i->i", [(2, 3)], ArgumentError, "output needs it too"),
        ("i" + " " * 4096, [(2,)], ArgumentError, "limits"),
        ("," * 64, [()] * 65, ArgumentError, "limits"),
        ("...,ab", [(1,) * 31, (1, 1)], ShapeError, "at most 32 axes"),
        ("i", [], ArgumentError, "then the arrays"),
        (None, [(2,)], ArgumentError, "string of subscripts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_subscripts(subscripts, shapes, error, message):
    with pytest.raises(error, match=f"einsum: .*{message}"):
        einsum(subscripts, *(from_host(numpy.ones(shape)) for shape in shapes))


def random_call(rng):
    """Return subscripts that are usually valid, and shapes that usually fit them."""
    sizes = {letter: rng.choice([0, 1, 2, 2, 3, 3]) for letter in "abcD"}
    terms, shapes = [], []
    for _ in range(rng.randint(1, 4)):
        labels = rng.choices("abcD", k=rng.randint(0, 3))
        shape = [sizes[label] if rng.random() < 0.9 else rng.randint(1, 2) for label in labels]
        if rng.random() < 0.3:
            place = rng.randint(0, len(labels))
            labels.insert(place, "...")
            shape[place:place] = rng.choices([1, 2], k=rng.randint(0, 2))
        terms.append("".join(labels))
        shapes.append(shape)
    text = ",".join(terms)
    if rng.random() < 0.6:
        text += "->" + "".join(rng.sample([*"abcD", "..."], rng.randint(0, 3)))
    if rng.random() < 0.3:
        place = rng.randint(0, len(text))
        junk = rng.choice(["", ".", ",", "-", ">", "->", "...", "é", "1", "\n", "{"])
        text = text[:place] + junk + text[place + rng.randint(0, 1) :]
    return text, shapes


def test_random_subscripts_agree_with_numpy_or_are_refused_by_both():
    rng, values = random.Random(0), numpy.random.default_rng(0)
    accepted = 0
    for _ in range(1500):
        subscripts, shapes = random_call(rng)
        inputs = [values.integers(-5, 5, shape) for shape in shapes]
        try:
            expected = numpy.einsum(subscripts, *inputs)
        except ValueError:
            with pytest.raises(OpregError, match=r"^einsum: "):
                values_of(partial(einsum, subscripts), *inputs)
        else:
            [found] = values_of(partial(einsum, subscripts), *inputs)
            assert_array_equal(found, expected, err_msg=f"{subscripts} {shapes}", strict=True)
            accepted += 1
    assert 400 < accepted < 1100
