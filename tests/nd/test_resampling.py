"""Resizing, sampling and LRN, against SciPy's filters."""

import numpy
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from opreg import errors, func, nd

_draws = numpy.random.default_rng(0)
IMAGE = _draws.normal(size=(2, 3, 5, 6))
GRID = _draws.uniform(-1.5, 1.5, (2, 2, 3, 4))


@pytest.mark.parametrize("align_corners", [True, False])
@pytest.mark.parametrize("size", [(9, 4), (5, 13), (2, 6)])
def test_resizing_is_a_linear_zoom(size, align_corners):
    found = nd.contrib.BilinearResize2D(
        nd.from_numpy(IMAGE), height=size[0], width=size[1], align_corners=align_corners
    )
    zoom = (1, 1, size[0] / 5, size[1] / 6)
    wanted = ndimage.zoom(IMAGE, zoom, order=1, mode="nearest", grid_mode=not align_corners)
    assert_allclose(found.asnumpy(), wanted, atol=1e-13)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"scale_height": 1.5, "width": 2}, (7, 2)),
        ({"scale_height": 2, "scale_width": 2, "mode": "odd_scale"}, (9, 12)),
        ({"mode": "to_even_down"}, (4, 6)),
        ({"mode": "to_even_up"}, (6, 6)),
        ({"mode": "to_odd_down"}, (5, 5)),
        ({"mode": "to_odd_up"}, (5, 7)),
    ],
)
def test_modes_choose_the_size(options, size):
    found = nd.contrib.BilinearResize2D(nd.array(IMAGE, dtype="float16"), **options)
    assert (found.shape, found.dtype) == ((2, 3, *size), "float16")


def test_bilinear_upsampling_is_a_zoom_with_zeros_outside():
    taps = numpy.array([1, 3, 3, 1]) / 4
    weight = nd.from_numpy(numpy.tile(numpy.outer(taps, taps), (3, 1, 1, 1)))
    found = nd.UpSampling(nd.from_numpy(IMAGE), weight, scale=2, sample_type="bilinear")
    wanted = ndimage.zoom(IMAGE, (1, 1, 2, 2), order=1, mode="grid-constant", grid_mode=True)
    assert_allclose(found.asnumpy(), wanted, atol=1e-13)


def test_several_images_are_enlarged_to_one_size():
    small, large = IMAGE[:, :, :2, :3], IMAGE[:, :, :4]
    wanted = [numpy.kron(x, numpy.ones((n, n))) for x, n in ((large, 2), (small, 4))]
    for mode, joined in ("concat", numpy.concatenate(wanted, 1)), ("sum", sum(wanted)):
        found = nd.UpSampling(*map(nd.from_numpy, (large, small)), scale=2, multi_input_mode=mode)
        assert_allclose(found.asnumpy(), joined, strict=True)


def test_adaptive_windows_cover_the_image():
    found = nd.contrib.AdaptiveAvgPooling2D(nd.from_numpy(IMAGE), (2, 3)).asnumpy()
    rows = numpy.stack([IMAGE[:, :, :3].mean(2), IMAGE[:, :, 2:].mean(2)], 2)
    assert_allclose(found, rows.reshape(2, 3, 2, 3, 2).mean(-1), strict=True)


def _sampled(image, grid):
    places = (grid[:, ::-1] + 1) / 2 * numpy.array([4, 5])[:, None, None]
    options = {"order": 1, "mode": "grid-constant"}
    pairs = zip(image, places, strict=True)
    return numpy.array(
        [[ndimage.map_coordinates(x, at, **options) for x in xs] for xs, at in pairs]
    )


def test_sampling_and_its_gradients():
    arrays = nd.from_numpy(IMAGE), nd.from_numpy(GRID)
    assert_allclose(nd.BilinearSampler(*arrays).asnumpy(), _sampled(IMAGE, GRID), atol=1e-13)
    slopes = func.grad(lambda *given: nd.BilinearSampler(*given).square().sum(), (0, 1))(*arrays)
    steps = [1e-6 * numpy.cos(numpy.arange(x.size)).reshape(x.shape) for x in (IMAGE, GRID)]
    up, down = ((_sampled(IMAGE + s * steps[0], GRID + s * steps[1]) ** 2).sum() for s in (1, -1))
    change = sum((x.asnumpy() * step).sum() for x, step in zip(slopes, steps, strict=True))
    assert change == pytest.approx((up - down) / 2, rel=1e-6)


def test_grids_move_the_image():
    image = nd.from_numpy(IMAGE)
    mirror = nd.array([[-1, 0, 0, 0, 1, 0.5]] * 2, dtype="float64")
    flow = nd.from_numpy(numpy.ones((2, 2, 5, 6)) * [[[2]], [[1]]])
    mirrored = nd.BilinearSampler(image, nd.GridGenerator(mirror, "affine", (5, 6))).asnumpy()
    shifted = nd.BilinearSampler(image, nd.GridGenerator(flow, "warp")).asnumpy()
    padded = numpy.pad(IMAGE, [(0, 0), (0, 0), (0, 1), (0, 2)])
    assert_allclose(mirrored, padded[:, :, 1:, 5::-1], atol=1e-13)
    assert_allclose(shifted, padded[:, :, 1:, 2:], atol=1e-13)


@pytest.mark.parametrize("nsize", [1, 3, 7])
def test_lrn(nsize):
    means = ndimage.uniform_filter1d(IMAGE**2, nsize, axis=1, mode="constant")
    found = nd.LRN(nd.from_numpy(IMAGE), alpha=0.5, nsize=nsize)
    assert_allclose(found.asnumpy(), IMAGE / (2 + 0.5 * means) ** 0.75, rtol=1e-13)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("nd.contrib.BilinearResize2D(x[0])", errors.ShapeError, "batch, channels"),
        ("nd.contrib.BilinearResize2D(x, x)", errors.ArgumentError, "mode='like'"),
        ("nd.contrib.BilinearResize2D(x, height=0)", errors.ArgumentError, "0 by 1"),
        ("nd.contrib.BilinearResize2D(x, mode='odd_scale')", errors.ArgumentError, "scale_width"),
        ("nd.contrib.BilinearResize2D(x.astype('uint8'))", errors.DTypeError, "floating-point"),
        ("nd.UpSampling(x, scale=2, sample_type='bilinear')", errors.ArgumentError, "weight"),
        ("nd.UpSampling(x, x, scale=2, sample_type='bilinear')", errors.ShapeError, "3, 1, 4, 4"),
        ("nd.UpSampling(x, x[:, :, :3], scale=2)", errors.ShapeError, "no whole scale"),
        ("nd.UpSampling(x, x[:, :1], scale=2, multi_input_mode='sum')", errors.ShapeError, "3, 1"),
        ("nd.contrib.AdaptiveAvgPooling2D(x, 0)", errors.ArgumentError, "positive integers"),
        ("nd.BilinearSampler(x, x)", errors.ShapeError, r"grid must have shape \(2, 2,"),
        ("nd.GridGenerator(x, 'warp')", errors.ShapeError, "batch, 2, height"),
        ("nd.GridGenerator(x[0, 0], 'affine')", errors.ShapeError, "target_shape"),
        ("nd.LRN(x, nsize=2)", errors.ArgumentError, "odd"),
    ],
)
def test_bad_input_is_named(expression, error, message):
    with pytest.raises(error, match=message):
        eval(expression, {"nd": nd, "x": nd.array(IMAGE)})
