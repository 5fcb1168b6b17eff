"""For the same draw, the transforms that change colours give MXNet 1.9.1's images."""

import numpy
import pytest
from numpy.testing import assert_allclose

from opreg import np
from opreg.gluon.data.vision import transforms

IMAGE = numpy.random.default_rng(0).integers(0, 256, (23, 31, 3), dtype="uint8")
DRAWS = {"Brightness": 1.4, "Contrast": 1.6, "Hue": 0.7, "Lighting": [0.5, -1, 2]}


@pytest.fixture(scope="module")
def expected(mxnet):
    script = f"""
for name, draw in {DRAWS | {"Saturation": 0.0}}.items():
    for dtype in "uint8", "float32":
        x = nd.array(inputs["image"], dtype=dtype)
        if name == "Lighting":
            results[name + dtype] = nd.image.adjust_lighting(x, draw)
        else:
            results[name + dtype] = getattr(nd.image, "random_" + name.lower())(x, draw, draw)
"""
    return mxnet(script, image=IMAGE)


@pytest.mark.parametrize(("dtype", "levels"), [("uint8", 1), ("float32", 1e-3)])
@pytest.mark.parametrize("name", DRAWS)
def test_transform(expected, name, dtype, levels):
    transform = getattr(transforms, f"Random{name}")(1)
    transform._drawn = lambda shape, dtype: np.asarray(DRAWS[name], dtype)
    found = transform(IMAGE.astype(dtype)).asnumpy()
    assert_allclose(found, expected[name + dtype], rtol=0, atol=levels, strict=True)


def test_mxnets_saturation_takes_its_grey_from_blue_alone(expected):
    """That darkens every image, so opreg's grey is the luma."""
    assert_allclose(expected["Saturationfloat32"], 0.114 * IMAGE[..., [2, 2, 2]], rtol=1e-6)
