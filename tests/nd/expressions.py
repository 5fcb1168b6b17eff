"""Calls that mean the same in MXNet 1.9.1 and here, and the arrays that they name."""

import numpy

_random = numpy.random.default_rng(0)
_SHAPES = {
    "v": (4,),
    "g": (4,),
    "c": (3,),
    "m": (3, 4),
    "n": (3, 4),
    "r": (1, 4),
    "w": (5, 4),
    "b": (5,),
    "t": (2, 3, 4),
    "u": (2, 4, 3),
    "s": (2, 3, 3),
    "im": (2, 4, 6, 6),
    "k": (4, 2, 3, 3),
    "k1": (5, 3, 2),
}
FLOATS = {name: _random.uniform(-0.9, 0.9, shape) for name, shape in _SHAPES.items()}
FLOATS["p"] = _random.uniform(1.2, 3, (3, 4))
_WARPS = {"flow": (2, 2, 3, 5), "theta": (2, 6), "k4": (4, 1, 4, 4), "k5": (4, 1, 5, 5)}
FLOATS |= {name: _random.uniform(-0.9, 0.9, shape) for name, shape in _WARPS.items()}
FLOATS["spd"] = FLOATS["s"] @ FLOATS["s"].transpose(0, 2, 1) + numpy.eye(3)
FLOATS["low"] = numpy.linalg.cholesky(FLOATS["spd"])
FLOATS["halves"] = numpy.array([-2.5, -1.5, -0.6, -0.5, 0.4, 0.5, 1.5, 2.5, 2.6])
INDICES = {"i": [3, 0, 1], "far": [-2, 1, 9], "lengths": [2, 1, 2], "flags": [1, 0, 2]}
INDICES |= {"pairs": [[0, 2], [3, 1]], "two": [3, 1]}
ARRAYS = {name: numpy.asarray(data, "float32") for name, data in (FLOATS | INDICES).items()}

_ANYWHERE = """
abs arccos arcsin arcsinh arctan arctanh cbrt cos cosh degrees exp expm1 log1p radians
rcbrt reciprocal relu sigmoid sin sinh square tan tanh softmax log_softmax softmin flatten norm sum
mean max min prod nansum nanprod"""
_POSITIVE = "arccosh log log10 log2 rsqrt sqrt"
_STEPS = "ceil fix floor rint round sign trunc zeros_like ones_like"
_BINARY = """add subtract multiply divide maximum minimum broadcast_add broadcast_sub broadcast_mul
broadcast_div broadcast_maximum broadcast_minimum broadcast_hypot broadcast_mod broadcast_power"""
_COMPARISONS = """equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or
logical_xor"""


def _both_ways(names, array):
    forms = ("nd.{0}(data={1})", "{1}.{0}()")
    return [form.format(name, array) for name in names.split() for form in forms]


DIFFERENTIABLE = [
    *_both_ways(_ANYWHERE, "m"),
    *_both_ways(_POSITIVE, "p"),
    *(f"nd.{name}(p, r + 1)" for name in _BINARY.split()),
    *(f"nd.elemwise_{name}(m, n)" for name in ("add", "sub", "mul", "div")),
    *(
        f"nd.Activation(m, {kind!r})"
        for kind in ("relu", "softrelu", "softsign", "sigmoid", "tanh")
    ),
    *(f"nd.LeakyReLU(m, act_type={kind!r})" for kind in ("leaky", "elu", "gelu")),
    *(f"nd.L2Normalization(t, mode={mode!r})" for mode in ("instance", "channel", "spatial")),
    *(
        f"nd.pad(im, {mode!r}, (0, 0, 0, 0, 1, 2, 2, 1))"
        for mode in ("constant", "edge", "reflect")
    ),
    *(
        f"nd.linalg.{name}(low{'' if lower else '.swapaxes(1, 2)'}, s, {flip}, {right}, {lower}, 2)"
        for name in ("trsm", "trmm")
        for flip in (False, True)
        for right in (False, True)
        for lower in (False, True)
    ),
    *"""
nd.erf(m) + nd.negative(n) + nd.hard_sigmoid(4 * m)
nd.power(p, 2) + nd.maximum(m, 0.1) + nd.minimum(0.2, n)
nd.BlockGrad(m) * m + nd.identity(n)
nd.Cast(m, dtype="float64")
nd.clip(m, -0.3, 0.4) + n.clip(a_min=0, a_max=1)
nd.add_n(m, n, p)
nd.where(flags, m, n)
nd.where(m > 0, m, n)
nd.smooth_l1(m, scalar=1.5)
nd.sum(t, axis=(0, 2), keepdims=True)
nd.mean(t, axis=0, exclude=True)
nd.sum(v, axis=0, exclude=True)
nd.max(t, 1) + t.min(1)
nd.sum(t, axis=())
nd.norm(t, axis=(1, 2))
nd.norm(t, ord=1, axis=1, keepdims=True)
nd.moments(t, axes=(0, 2))
nd.cumsum(m, axis=1)
nd.cumsum(m)
nd.sort(m, axis=1, is_ascend=False) + m.sort(0)
nd.topk(t, axis=1, k=2, ret_typ="value")
nd.dot(m, v)
nd.dot(v, g)
nd.dot(m, w, transpose_b=True)
nd.dot(t, u, transpose_a=True)
nd.dot(t, t, transpose_b=True)
nd.batch_dot(t, u)
nd.batch_dot(t, u, True, True)
nd.reshape(t, (0, -1))
nd.reshape(t, (-3, -2))
nd.reshape(t, shape=(-1, 0), reverse=True)
t.reshape((0, 0, -4, 2, -1))
nd.reshape_like(m, n.T)
m.reshape_like(rhs=n.T)
nd.reshape_like(t, im, 0, 2, 2, 3)
nd.expand_dims(m, -1).squeeze()
nd.squeeze(r, axis=0)
nd.flatten(t)
nd.transpose(t) + nd.swapaxes(t, 0, 2)
nd.transpose(t, (1, 0, 2))
nd.moveaxis(t, 0, 2)
nd.flip(t, 1) + nd.reverse(t, axis=(0, 2))
nd.tile(v, (2, 3))
nd.tile(m, 2)
nd.repeat(m, 2)
nd.repeat(m, repeats=2, axis=1)
nd.broadcast_to(r, (3, 0)) + r.broadcast_like(m) + nd.broadcast_axis(r, axis=0, size=3)
nd.broadcast_like(r, t, lhs_axes=(0,), rhs_axes=(1,))
nd.concat(m, n)
nd.concat(m, r, dim=0)
nd.concat(m.sum(), m.mean(), dim=0)
nd.stack(m, n, axis=1)
nd.split(t, num_outputs=3, squeeze_axis=True)
t.split(2, axis=-1)
nd.split(t, 1)
nd.split_v2(t, (1, 3), axis=2)
nd.slice(t, begin=(None, 1), end=(1, None))
nd.slice(m, (2, 0), (None, 4), (-1, 2))
nd.slice_axis(t, axis=-1, begin=-3, end=None)
nd.slice_like(w, m, axes=(0,))
nd.diag(v, k=-2)
nd.diag(t, 1, 2, 0)
nd.depth_to_space(im, 2)
nd.space_to_depth(im, 3)
nd.take(w, far)
nd.take(m, pairs, axis=1)
m.take(far, 1, "wrap")
nd.pick(m, far)
nd.pick(m, far, axis=1, keepdims=True, mode="wrap")
nd.batch_take(m, i.astype("int32")).detach() * c
nd.gather_nd(m, pairs)
nd.scatter_nd(v[:2], pairs, (3, 4))
nd.SequenceMask(t, lengths, True, value=-1)
nd.SequenceMask(t, two, use_sequence_length=True, axis=1)
nd.SequenceLast(t, lengths, True)
nd.SequenceReverse(t, lengths, True) + nd.SequenceReverse(t)
nd.softmax(t, axis=1, temperature=2.0)
nd.softmax(m, flags.astype("int32"), use_length=True)
nd.softmax_cross_entropy(m, i)
nd.LeakyReLU(t, c, act_type="prelu")
nd.FullyConnected(m, w, b, num_hidden=5)
nd.FullyConnected(t, w, num_hidden=5, no_bias=True, flatten=False)
nd.FullyConnected(t, m.reshape(1, 12), num_hidden=1, no_bias=True)
nd.Convolution(t, k1, b, kernel=(2,), num_filter=5)
nd.Convolution(im, k, v, (3, 3), (2, 1), (1, 2), (1, 2), 4, 2)
nd.Deconvolution(im, k, kernel=(3, 3), stride=(2, 2), pad=(1, 0), adj=(1, 0), num_filter=2)
nd.Pooling(im, kernel=(2, 3))
nd.Pooling(im, (3, 3), "max", stride=(2, 2), pooling_convention="full")
nd.Pooling(im, (3, 3), "avg", stride=(2, 2), pad=(1, 1), pooling_convention="full")
nd.Pooling(im, (3, 3), "avg", pad=(1, 1), count_include_pad=False)
nd.Pooling(im, (2, 2), "sum", pad=(1, 1))
nd.Pooling(im, pool_type="avg", global_pool=True)
nd.BatchNorm(im, v, g, nd.zeros(4), nd.ones(4), fix_gamma=False)
nd.BatchNorm(im, nd.arange(4), g, nd.zeros(4), nd.ones(4))
nd.BatchNorm(m, v, g, nd.ones(4), nd.ones(4), fix_gamma=False, use_global_stats=True)
nd.LayerNorm(t, v, g)
nd.InstanceNorm(im, v, g)
nd.GroupNorm(im, v[:2], g[:2], num_groups=2)
nd.Embedding(pairs, w, 5, 4)
nd.UpSampling(im, scale=2, sample_type="nearest")
nd.UpSampling(im, k.reshape(2, 4, 3, 3), im * im, scale=2, sample_type="nearest")
nd.UpSampling(im, k.reshape(2, 4, 3, 3), scale=1, sample_type="nearest", multi_input_mode="sum")
nd.contrib.AdaptiveAvgPooling2D(im, output_size=(4, 7))
nd.contrib.AdaptiveAvgPooling2D(im, 2) + nd.contrib.AdaptiveAvgPooling2D(im)
nd.contrib.div_sqrt_dim(t)
nd.choose_element_0index(m, i)
nd.UpSampling(im, k4, scale=2, sample_type="bilinear", num_filter=4)
nd.UpSampling(im, k5, scale=3, sample_type="bilinear", num_filter=4)
nd.contrib.BilinearResize2D(im, height=9, width=4)
nd.contrib.BilinearResize2D(im, scale_height=1.5, scale_width=0.7)
nd.contrib.BilinearResize2D(k, scale_height=2, scale_width=1.5, mode="odd_scale")
nd.contrib.BilinearResize2D(im, mode="to_odd_up")
nd.contrib.BilinearResize2D(k, mode="to_even_down")
nd.BilinearSampler(im, 1.5 * flow)
nd.GridGenerator(theta, "affine", (3, 4))
nd.GridGenerator(flow, transform_type="warp")
nd.LRN(im, nsize=3)
nd.LRN(im, 0.7, 0.6, 1.5, 5)
nd.gammaln(4 * p) + nd.gamma(p) + nd.erfinv(m)
m.expand_dims(1, inplace=True).squeeze(inplace=True) + t.flatten(inplace=True).sum()
nd.linalg.gemm2(t, u, True, True, alpha=2)
nd.linalg.gemm2(t.swapaxes(0, 1), u.swapaxes(0, 1), axis=0)
nd.linalg.gemm(t, u, s, alpha=2, beta=3)
nd.linalg.syrk(t, transpose=True)
nd.linalg.gelqf(t)
nd.linalg.potrf(spd)
nd.linalg.potri(nd.linalg.potrf(spd))
nd.linalg.syevd(spd)
nd.linalg.sumlogdiag(spd) + nd.linalg.det(spd) + nd.linalg.slogdet(spd)[1]
nd.linalg.inverse(spd)
nd.linalg.makediag(m, 1) + nd.linalg.makediag(n, -1)
nd.linalg.extractdiag(s, offset=-1)
""".strip().splitlines(),
]

# MXNet gives these as 0 and 1 in floats, and opreg as booleans.
BOOLEAN = [
    "nd.logical_not(flags)",
    *(f"nd.contrib.{name}(nd.log(i - 1))" for name in ("isnan", "isinf", "isfinite")),
    *(f"nd.{form}{name}(flags, i)" for name in _COMPARISONS.split() for form in ("", "broadcast_")),
]

CONSTANT = [
    # MXNet's gradient is wrong for the first of these, and corrupts its memory for the next two.
    "nd.LeakyReLU(m, act_type='selu')",
    "nd.SequenceLast(t)",
    "nd.contrib.BilinearResize2D(im, flow, mode='like')",
    *_both_ways(_STEPS, "halves"),
    *"""
nd.array([[1, 2], [3, 4]])
nd.zeros(3) + nd.ones((2, 1)) + nd.full((2, 3), 7)
nd.arange(5)
nd.arange(2, 4, 0.5, repeat=2, dtype="float64")
nd.linspace(0, 1, 4, endpoint=False)
nd.eye(2, 4, 1)
nd.contrib.arange_like(t, 1, 0.5, repeat=2)
nd.contrib.arange_like(t.astype("int32"), start=3, axis=-2)
nd.shape_array(t)
nd.size_array(t)
nd.argmax(t, axis=1)
nd.argmin(t, axis=-1, keepdims=True)
nd.argmax(t)
nd.argsort(m)
nd.argsort(lengths, is_ascend=False, dtype="int32")
nd.topk(m)
nd.topk(m, k=2, ret_typ="both", is_ascend=True)
nd.topk(m, axis=None, k=3, ret_typ="mask")
nd.topk(m, axis=0, k=0)
nd.one_hot(far, 3)
pairs.one_hot(4, on_value=5, off_value=-1, dtype="int32")
nd.Dropout(m)
nd.contrib.BilinearResize2D(im, height=11, width=4, align_corners=False)
nd.contrib.BilinearResize2D(im, height=1, width=3, align_corners=False)
nd.gammaln(5 * m) + nd.gamma(5 * m)
nd.histogram(t, bins=5, range=(-0.5, 0.75))
nd.histogram(t, halves)
nd.ravel_multi_index(pairs, shape=(3, 4))
nd.ravel_multi_index(pairs.astype("int32"), shape=(-1, 5))
nd.unravel_index(i + 7, shape=(2, 3, 2))
nd.unravel_index(i.astype("int32"), shape=(-1, 2))
""".strip().splitlines(),
]
