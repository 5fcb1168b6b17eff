"""The neural-network ops against PyTorch: values, gradients and second-order gradients."""

import math
from functools import partial

import numpy
import pytest

from opreg import autograd, np
from opreg_ops import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEEDS = range(40)


@pytest.fixture(params=SEEDS)
def rng(request):
    return numpy.random.default_rng(request.param)


def sizes(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def compare(ours, theirs, *arrays, orders=2):
    """Compare the outputs, then the gradients of a random mix of them, and so on."""
    rng = numpy.random.default_rng(0)
    inputs = [None if a is None else np.asarray(a) for a in arrays]
    tensors = [None if a is None else torch.tensor(a) for a in arrays]
    floats = [i for i, a in enumerate(arrays) if a is not None and a.dtype.kind == "f"]
    for i in floats:
        inputs[i].attach_grad()
        tensors[i].requires_grad_()
    with autograd.record():
        found, expected = listed(ours(*inputs)), listed(theirs(*tensors))
        for order in range(orders + 1):
            for x, tensor in zip(found, expected, strict=True):
                numpy.testing.assert_allclose(
                    x.asnumpy(), tensor.detach(), 1e-8, 1e-9, err_msg=f"order {order}", strict=True
                )
            if order == orders:
                break
            # The sine makes the head depend on the result, so linear ops have a second order too.
            phases = [numpy.asarray(rng.normal(size=x.shape)) for x in found]
            mix = sum(np.sin(x + np.asarray(p)).sum() for x, p in zip(found, phases, strict=True))
            their_mix = sum(
                torch.sin(t + torch.tensor(p)).sum() for t, p in zip(expected, phases, strict=True)
            )
            found = autograd.grad(mix, [inputs[i] for i in floats], create_graph=True)
            expected = torch.autograd.grad(
                their_mix, [tensors[i] for i in floats], create_graph=True, materialize_grads=True
            )


ACTIVATIONS = {
    "relu": (nn.relu, F.relu),
    "leaky_relu": (partial(nn.leaky_relu, slope=0.3), partial(F.leaky_relu, negative_slope=0.3)),
    "elu": (partial(nn.elu, alpha=0.7), partial(F.elu, alpha=0.7)),
    "selu": (nn.selu, F.selu),
    "gelu": (nn.gelu, F.gelu),
    "gelu_tanh": (partial(nn.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "silu": (nn.silu, F.silu),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "softplus": (nn.softplus, partial(F.softplus, threshold=100)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    values = numpy.random.default_rng(0).normal(size=200) * 4
    compare(*ACTIVATIONS[name], numpy.append(values, [0.0, -0.0, 40, -40]))


def test_linear(rng):
    *batch, width, outputs = sizes(rng, 1, 4, rng.integers(2, 6))
    bias = rng.normal(size=outputs) if rng.random() < 0.5 else None
    x, weight = rng.normal(size=(*batch, width)), rng.normal(size=(outputs, width))
    compare(nn.linear, F.linear, x, weight, bias)


def conv_case(rng):
    ndim, groups, inputs, outputs = sizes(rng, 1, 3, 4)
    options = {
        "stride": sizes(rng, 1, 3, ndim),
        "padding": sizes(rng, 0, 2, ndim),
        "dilation": sizes(rng, 1, 2, ndim),
        "groups": groups,
    }
    x = rng.normal(size=(rng.choice([1, 3, 9]), groups * inputs, *sizes(rng, 5, 7, ndim)))
    bias = rng.normal(size=groups * outputs) if rng.random() < 0.5 else None
    return x, inputs, outputs, sizes(rng, 1, 3, ndim), bias, options


def test_conv(rng):
    x, inputs, outputs, kernel, bias, options = conv_case(rng)
    weight = rng.normal(size=(options["groups"] * outputs, inputs, *kernel)) / 4
    theirs = getattr(F, f"conv{len(kernel)}d")
    compare(partial(nn.conv, **options), partial(theirs, **options), x, weight, bias)


def test_conv_transpose(rng):
    x, _, outputs, kernel, bias, options = conv_case(rng)
    weight = rng.normal(size=(x.shape[1], outputs, *kernel)) / 4
    limits = numpy.maximum(options["stride"], options["dilation"])
    options["output_padding"] = tuple(rng.integers(limits).tolist())
    theirs = getattr(F, f"conv_transpose{len(kernel)}d")
    # PyTorch's own second order fails where the output padding reaches the stride.
    orders = 2 if numpy.less(options["output_padding"], options["stride"]).all() else 1
    ours = partial(nn.conv_transpose, **options)
    compare(ours, partial(theirs, **options), x, weight, bias, orders=orders)


def pool_case(rng):
    ndim = rng.integers(1, 4)
    kernel = sizes(rng, 1, 4, ndim)
    options = {
        "stride": sizes(rng, 1, 4, ndim),
        "padding": tuple(int(rng.integers(size // 2 + 1)) for size in kernel),
        "ceil_mode": bool(rng.integers(2)),
    }
    # Rounded, so that windows hold ties.
    return rng.normal(size=(2, 3, *sizes(rng, 4, 8, ndim))).round(), kernel, options


def test_max_pool(rng):
    x, kernel, options = pool_case(rng)
    theirs = partial(getattr(F, f"max_pool{len(kernel)}d"), kernel_size=kernel, **options)
    compare(partial(nn.max_pool, kernel=kernel, **options), theirs, x)


def test_avg_pool(rng):
    x, kernel, options = pool_case(rng)
    options["count_include_pad"] = bool(rng.integers(2))
    theirs = partial(getattr(F, f"avg_pool{len(kernel)}d"), kernel_size=kernel, **options)
    compare(partial(nn.avg_pool, kernel=kernel, **options), theirs, x)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_global_pool(rng, kind):
    x, kernel, _ = pool_case(rng)
    theirs = partial(getattr(F, f"adaptive_{kind}_pool{len(kernel)}d"), output_size=1)
    compare(getattr(nn, f"global_{kind}_pool"), theirs, x)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(rng, training):
    x = rng.normal(2, 3, size=sizes(rng, 3, 5, rng.integers(2, 5)))
    axis = int(rng.integers(-x.ndim, x.ndim))
    gamma, beta, mean, variance = rng.uniform(0.5, 2, size=(4, x.shape[axis]))
    statistics = np.asarray(mean), np.asarray(variance)
    running = torch.tensor(mean), torch.tensor(variance)

    def ours(*inputs):
        return nn.batch_norm(*inputs, *statistics, training=training, momentum=0.8, axis=axis)

    def theirs(x, gamma, beta):
        return F.batch_norm(x.movedim(axis, 1), *running, gamma, beta, training, 0.2).movedim(
            1, axis
        )

    compare(lambda *inputs: ours(*inputs)[0], theirs, x, gamma, beta)
    _, new_mean, new_variance = ours(*map(np.asarray, (x, gamma, beta)))
    count = x.size // x.shape[axis]  # PyTorch stores the unbiased variance.
    biased = running[1].numpy() - (running[1].numpy() - 0.8 * variance) * training / count
    numpy.testing.assert_allclose(new_mean.asnumpy(), running[0])
    numpy.testing.assert_allclose(new_variance.asnumpy(), biased)


def test_layer_and_rms_norm(rng):
    x = rng.normal(1, 2, size=sizes(rng, 3, 5, rng.integers(1, 5)))
    axes = tuple(range(rng.integers(x.ndim), x.ndim))
    shape = x.shape[axes[0] :]
    gamma, beta = (rng.normal(size=shape) if rng.random() < 0.7 else None for _ in range(2))

    def layer_norm(x, gamma, beta):
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        # PyTorch's second order fails for a bias with no weight.
        gamma = x.new_ones(shape) if gamma is None else gamma
        return F.layer_norm(x, shape, gamma, beta), mean, torch.rsqrt(variance + 1e-5)

    def rms_norm(x, gamma):
        return F.rms_norm(x, shape, gamma, 1e-6), (x.square().mean(axes, True) + 1e-6).rsqrt()

    compare(partial(nn.layer_norm, axis=axes), layer_norm, x, gamma, beta)
    compare(partial(nn.rms_norm, axis=axes), rms_norm, x, gamma)


def test_group_norm(rng):
    groups = int(rng.integers(1, 4))
    x = rng.normal(1, 2, size=(2, 3 * groups, *sizes(rng, 1, 4, rng.integers(3))))

    def theirs(x, gamma, beta):
        variance, mean = torch.var_mean(x.reshape(2, groups, -1), 2, correction=0)
        return F.group_norm(x, groups, gamma, beta), mean, torch.rsqrt(variance + 1e-5)

    compare(partial(nn.group_norm, groups=groups), theirs, x, *rng.normal(size=(2, 3 * groups)))


def test_softmax_and_cross_entropy(rng):
    x = rng.normal(size=sizes(rng, 1, 5, rng.integers(2, 5))) * 5
    axis = int(rng.integers(-x.ndim, x.ndim))
    compare(partial(nn.softmax, axis=axis), partial(F.softmax, dim=axis), x)
    compare(partial(nn.log_softmax, axis=axis), partial(F.log_softmax, dim=axis), x)
    compare(
        partial(nn.cross_entropy, axis=axis),
        lambda x, labels: F.cross_entropy(x.movedim(axis, 1), labels, reduction="none"),
        x,
        rng.integers(x.shape[axis], size=x.sum(axis).shape),
    )


def test_embedding(rng):
    indices = numpy.asarray(rng.integers(4, size=sizes(rng, 1, 4, rng.integers(4))))
    compare(nn.embedding, F.embedding, indices, rng.normal(size=(4, 3)))


@pytest.mark.parametrize("masking", ["none", "bool", "additive"])
def test_attention(rng, masking):
    batch, heads, queries, keys, width, features = sizes(rng, 1, 4, 6)
    causal, scale = bool(rng.integers(2)), [None, 0.4][rng.integers(2)]
    seen = rng.random((batch, 1, queries, keys)) < 0.5
    additive = numpy.where(seen, rng.normal(size=seen.shape), -math.inf)

    def theirs(q, k, v, mask):
        if mask is not None and causal:
            future = torch.ones(queries, keys).triu(1).bool()
            mask = mask.masked_fill(future, False if masking == "bool" else -math.inf)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal and mask is None, scale=scale
            )

    compare(
        partial(nn.scaled_dot_product_attention, causal=causal, scale=scale),
        theirs,
        rng.normal(size=(batch, heads, queries, width)),
        rng.normal(size=(batch, heads, keys, width)),
        rng.normal(size=(batch, heads, keys, features)),
        {"none": None, "bool": seen, "additive": additive}[masking],
    )
