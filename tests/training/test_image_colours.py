"""The transforms that change colours, against their formulas and Python's colorsys."""

import colorsys

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import opreg
from opreg import errors, nd, np
from opreg.gluon.data.vision import transforms

IMAGE = numpy.random.default_rng(0).uniform(0, 255, (4, 5, 3))
GREY = IMAGE @ [[0.299], [0.587], [0.114]]
NAMES = ["Brightness", "Contrast", "Saturation", "Hue", "Lighting", "ColorJitter"]


@pytest.fixture(autouse=True)
def _seeded():
    opreg.random.seed(0)


def _is_uniform(values, low, high):
    return stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3


@pytest.mark.parametrize(("strength", "low", "high"), [(0.3, 0.7, 1.3), (2, 0, 3)])
@pytest.mark.parametrize(
    ("name", "centre"), [("Brightness", 0), ("Contrast", GREY.mean()), ("Saturation", GREY)]
)
def test_each_image_is_scaled_about_a_centre(name, centre, strength, low, high):
    found = getattr(transforms, f"Random{name}")(strength)(numpy.stack([IMAGE] * 300)).asnumpy()
    factors = ((found - centre) / (IMAGE - centre)).reshape(300, -1)
    assert_allclose(factors - factors[:, :1], 0, atol=1e-9)
    assert _is_uniform(factors[:, 0], low, high)


def test_hue_turns_the_wheel():
    pixels = [*IMAGE[0], (9, 9, 9), (200, 200, 0), (0, 70, 70)]
    found = transforms.RandomHue(0.4)(numpy.array([[pixels]] * 300)).asnumpy()[:, 0]
    before = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels]
    turns = [(colorsys.rgb_to_hsv(*row[0])[0] - before[0][0] + 0.5) % 1 - 0.5 for row in found]
    wanted = [[colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in before] for turn in turns]
    assert_allclose(found, wanted, atol=1e-9)
    assert _is_uniform(turns, -0.4, 0.4)


def test_lighting_shifts_a_whole_image_along_the_components():
    shifts = transforms.RandomLighting(0.1)(numpy.stack([IMAGE] * 3000)).asnumpy() - IMAGE
    assert_allclose(shifts - shifts[:, :1, :1], 0, atol=1e-9)
    variances = numpy.linalg.eigvalsh(numpy.cov(shifts[:, 0, 0].T))
    assert_allclose(variances**0.5, [0.1148, 0.4794, 5.546], rtol=0.05)


def test_bytes_saturate():
    found = transforms.RandomContrast(9)(numpy.uint8([[[[0], [255]]]] * 50)).asnumpy()
    assert (found[:, 0, 0] <= found[:, 0, 1]).all()
    assert (found == [[0], [255]]).all(axis=(1, 2, 3)).sum() > 35


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_an_image_keeps_its_form(name, channels, dtype):
    x = nd.array(IMAGE[..., :channels], opreg.cpu(1), dtype)
    y = getattr(transforms, f"Random{name}")(0.5)(x)
    assert (y.shape, y.dtype, y.context) == (x.shape, x.dtype, x.context)
    is_kept = channels == 1 and name in ("Saturation", "Hue", "Lighting")
    assert (y.tolist() == x.tolist()) == is_kept


def test_jitter_runs_what_is_asked_for_in_every_order():
    assert_array_equal(transforms.RandomColorJitter()(IMAGE).asnumpy(), IMAGE)
    jitter, calls = transforms.RandomColorJitter(0.1, saturation=0.1, hue=0.1), []
    jitter.apply(lambda block: block.register_forward_pre_hook(lambda b, _: calls.append(type(b))))
    for _ in range(60):
        jitter(IMAGE)
    assert len({tuple(calls[i : i + 4]) for i in range(0, len(calls), 4)}) == 6
    assert transforms.RandomContrast not in calls


@pytest.mark.parametrize("steps", [np.negative, [np.negative, transforms.Cast()]])
@pytest.mark.parametrize(("p", "least", "most"), [(0, 0, 0), (0.25, 30, 70), (1, 200, 200)])
def test_a_transform_is_applied_by_chance(steps, p, least, most):
    maybe = transforms.RandomApply(steps, p)
    assert least <= sum(maybe(nd.ones(1)).item() < 0 for _ in range(200)) <= most


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: transforms.RandomHue(-1), errors.ArgumentError, "hue must be"),
        (lambda: transforms.RandomColorJitter(contrast=(0, 1)), errors.ArgumentError, "contrast"),
        (lambda: transforms.RandomApply(abs, 2), errors.ArgumentError, "from 0 to 1"),
        (lambda: transforms.RandomHue(1)(IMAGE.T), errors.ShapeError, "before ToTensor"),
        (lambda: transforms.RandomHue(1)(IMAGE > 9), errors.DTypeError, "bool"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
