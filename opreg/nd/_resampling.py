"""Reading NCHW images between their pixels."""

import itertools
from collections.abc import Sequence

import numpy

from opreg import np
from opreg.core import host
from opreg.core.array import NDArray
from opreg.core.dtypes import kind
from opreg.core.registry import index_dtype
from opreg.core.signature import as_tuple
from opreg.errors import ArgumentError, DTypeError, ShapeError
from opreg.nd._spelling import Sizes, one_of, spelling
from opreg_ops import gather, nn
from opreg_ops.common import widened

# The remainder by 2 that each mode gives a size, and the step that gets it there.
_PARITIES = {
    "to_even_down": (0, -1),
    "to_even_up": (0, 1),
    "to_odd_down": (1, -1),
    "to_odd_up": (1, 1),
}


def _floats(what: str, x: NDArray) -> NDArray:
    if kind(x.dtype) != "f":
        raise DTypeError(f"{what} must be floating-point, not {x.dtype}; cast it with astype()")
    return widened(x)


def _image(what: str, x: NDArray) -> NDArray:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ShapeError(
            f"{what} must be (batch, channels, height, width) with pixels, not {x.shape}"
        )
    return _floats(what, x)


def _repeated_like(x: NDArray, like: NDArray) -> NDArray:
    scale = like.shape[2] // x.shape[2] if x.ndim == 4 and x.shape[2] else 0
    if not scale or (len(x), *(n * scale for n in x.shape[2:])) != (len(like), *like.shape[2:]):
        raise ShapeError(f"no whole scale enlarges images of shape {x.shape} to {like.shape}")
    return x.repeat(scale, 2).repeat(scale, 3)


@spelling
def UpSampling(
    data: NDArray,
    weight: NDArray | None = None,
    *more: NDArray,
    scale: int,
    sample_type: str = "nearest",
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> NDArray:
    """Enlarge an NCHW image by repeating the "nearest" pixel, or with a "bilinear" filter.

    `weight` holds that filter for each channel: (channels, 1, k, k), for k = 2 * scale - scale % 2.
    For "nearest", every array is an image. They are enlarged to the size that the first gets, and
    `multi_input_mode` says whether to "concat" their channels or "sum" them.
    """
    one_of("sample_type", sample_type, ["nearest", "bilinear"])
    one_of("multi_input_mode", multi_input_mode, ["concat", "sum"])
    if sample_type == "nearest":
        first = data.repeat(scale, 2).repeat(scale, 3)
        rest = [_repeated_like(x, first) for x in (weight, *more) if x is not None]
        if multi_input_mode == "concat" and rest:
            return np.concat([first, *rest], axis=1)
        if any(x.shape != first.shape for x in rest):
            counts = [x.shape[1] for x in (first, *rest)]
            raise ShapeError(f"images to sum must have equally many channels, not {counts}")
        return sum(rest, first)
    if weight is None or more:
        raise ArgumentError("sample_type='bilinear' takes one image and its weight")
    channels, side = _image("data", data).shape[1], 2 * scale - scale % 2
    one_of("num_filter", num_filter, [0, channels])
    if weight.shape != (channels, 1, side, side):
        raise ShapeError(f"weight must have shape {(channels, 1, side, side)}, not {weight.shape}")
    return nn.conv_transpose(data, weight, stride=scale, padding=scale // 2, groups=channels)


@spelling
def AdaptiveAvgPooling2D(data: NDArray, output_size: Sizes = ()) -> NDArray:
    """Average NCHW images down to `output_size`, by default 1 by 1. Windows may overlap."""
    image, counts = _image("data", data), as_tuple(output_size) or (1,)
    if len(counts) > 2 or not all(isinstance(count, int) and count > 0 for count in counts):
        raise ArgumentError(f"output_size must be one or two positive integers, not {output_size}")
    for axis, count in (2, counts[0]), (3, counts[-1]):
        size = image.shape[axis]
        spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        parts = [image.slice_axis(axis, *span).mean(axis, keepdims=True) for span in spans]
        image = np.concat(parts, axis=axis)
    return image.astype(data.dtype, copy=False)


def _new_size(old: int, given: int, scale: float | None, mode: str) -> int:
    if mode in _PARITIES:
        parity, step = _PARITIES[mode]
        return old if old % 2 == parity else old + step
    if scale is None:
        return given
    kept = old % 2 if mode == "odd_scale" else 0
    # In float32, as in MXNet: in float64, 0.29 * 100 falls short of 29.
    return int(numpy.float32(scale) * numpy.float32(old - kept)) + kept


def _stretched(x: NDArray, axis: int, size: int, align_corners: bool) -> NDArray:
    old = x.shape[axis]
    if size == old:
        return x
    if align_corners or size == 1:  # MXNet reads a single pixel at the corner in either case.
        places = numpy.linspace(0, old - 1, size)
    else:
        places = ((numpy.arange(size) + 0.5) * (old / size) - 0.5).clip(0, old - 1)
    before, after = (
        np.take(x, host.from_host(whole, index_dtype(x.context), x.context), axis=axis)
        for whole in (numpy.floor(places).astype(int), numpy.ceil(places).astype(int))
    )
    share = host.from_host((places % 1).reshape(-1, *[1] * (3 - axis)), x.dtype, x.context)
    return before * (1 - share) + after * share


@spelling
def BilinearResize2D(
    data: NDArray,
    like: NDArray | None = None,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> NDArray:
    """Resize NCHW images by linear interpolation along both axes.

    In mode "size", a scale overrides `height` or `width`. "odd_scale" scales an odd size to
    `(size - 1) * scale + 1`, "like" takes the size of `like`, and "to_even_down", "to_even_up",
    "to_odd_down" and "to_odd_up" change a size by at most 1.
    """
    one_of("mode", mode, ["size", "like", "odd_scale", *_PARITIES])
    if (like is not None) != (mode == "like"):
        raise ArgumentError("give like and mode='like', or neither")
    if mode == "odd_scale" and None in (scale_height, scale_width):
        raise ArgumentError("mode='odd_scale' needs scale_height and scale_width")
    image = _image("data", data)
    if like is None:
        height = _new_size(data.shape[2], height, scale_height, mode)
        width = _new_size(data.shape[3], width, scale_width, mode)
    elif like.ndim == 4:
        height, width = like.shape[2:]
    else:
        raise ShapeError(f"like must be (batch, channels, height, width), not {like.shape}")
    if not all(isinstance(size, int) and size > 0 for size in (height, width)):
        raise ArgumentError(f"the new size must be positive integers, not {height} by {width}")
    rows = _stretched(image, 3, width, align_corners)
    return _stretched(rows, 2, height, align_corners).astype(data.dtype)


def _neighbours(place: NDArray, size: int) -> list[tuple[NDArray, NDArray, NDArray]]:
    """For the pixels on both sides of a place, give their index, weight, and whether they exist."""
    pixel = (place + 1) * ((size - 1) / 2)
    before = pixel.detach().floor()
    found = []
    for whole, weight in ((before, 1 - (pixel - before)), (before + 1, pixel - before)):
        inside = (whole >= 0) & (whole < size)
        index = np.where(inside, whole, 0).astype(index_dtype(place.context))
        found.append((index, weight, inside))
    return found


@spelling
def BilinearSampler(data: NDArray, grid: NDArray) -> NDArray:
    """Read NCHW images at the x and y on axis 1 of `grid`. Outside an image are zeros.

    The first pixel of an axis is at -1, and the last at 1.
    """
    image, places = _image("data", data), _floats("grid", grid)
    batch, channels, height, width = data.shape
    if grid.ndim != 4 or grid.shape[:2] != (batch, 2):
        raise ShapeError(f"grid must have shape ({batch}, 2, height, width), not {grid.shape}")
    pixels = np.reshape(image.transpose(0, 2, 3, 1), (batch * height * width, channels))
    top = np.arange(batch, device=data.context)[:, None, None] * height
    corners = itertools.product(_neighbours(places[:, 1], height), _neighbours(places[:, 0], width))
    terms = []
    for (row, row_weight, has_row), (column, column_weight, has_column) in corners:
        index = (top + row) * width + column
        values = np.reshape(gather.gather(pixels, np.ravel(index)), (*index.shape, channels))
        values = np.where((has_row & has_column)[..., None], values, 0)
        terms.append(values * (row_weight * column_weight)[..., None])
    return sum(terms[1:], terms[0]).transpose(0, 3, 1, 2).astype(data.dtype)


@spelling
def GridGenerator(
    data: NDArray, transform_type: str, target_shape: Sequence[int] = (0, 0)
) -> NDArray:
    """Make a grid for `BilinearSampler`.

    For "affine", each row of `data` is a 2 by 3 matrix, and the grid has `target_shape`. For
    "warp", `data` is (batch, 2, height, width), and says by how many pixels to move in x and y.
    """
    one_of("transform_type", transform_type, ["affine", "warp"])
    wide, is_affine = _floats("data", data), transform_type == "affine"
    if data.shape[1:2] != (6 if is_affine else 2,) or data.ndim != (2 if is_affine else 4):
        wanted = "(batch, 6)" if is_affine else "(batch, 2, height, width)"
        raise ShapeError(f"{transform_type!r} needs data of shape {wanted}, not {data.shape}")
    sizes = as_tuple(target_shape) if is_affine else data.shape[2:]
    if len(sizes) != 2 or min(sizes) < 2:
        what = "target_shape" if is_affine else "data"
        raise ShapeError(f"{what} must give a height and a width of 2 or more, not {sizes}")
    y, x = (np.linspace(-1, 1, size, dtype=wide.dtype, device=data.context) for size in sizes)
    if is_affine:
        matrix = np.reshape(wide, (len(data), 2, 3, 1, 1))
        grid = matrix[:, :, 0] * x + matrix[:, :, 1] * y[:, None] + matrix[:, :, 2]
    else:
        across, down = wide[:, 0] * (2 / (sizes[1] - 1)), wide[:, 1] * (2 / (sizes[0] - 1))
        grid = np.stack([x + across, y[:, None] + down], axis=1)
    return grid.astype(data.dtype, copy=False)
