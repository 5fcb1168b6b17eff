"""`check_torch` on PyTorch's own CPU ops, against references written from their formulas.

They are sound but for what FINDINGS and PROBED list, so any other failure is a false alarm.
"""

import math

import numpy
import pytest

from opreg import bridge, example

torch = pytest.importorskip("torch")
F = torch.nn.functional

OPS = {}


def held(candidate, *examples, **options):
    def enter(reference):
        OPS[reference.__name__] = (candidate, reference, {"examples": examples, **options})
        return reference

    return enter


@held(F.gelu, example((3, 4)))
def gelu(x):
    return x * (0.5 * torch.erfc(-x / math.sqrt(2)))


@held(F.silu, example((3, 4)))
def silu(x):
    return x * torch.sigmoid(x)


@held(F.mish, example((3, 4)))
def mish(x):
    return x * torch.tanh(torch.logaddexp(x, torch.zeros_like(x)))


@held(F.softplus, example((3, 4), beta=2.0))
def softplus(x, *, beta):
    smooth = torch.logaddexp(beta * x, torch.zeros_like(x)) / beta
    return torch.where(beta * x > 20, x, smooth)


@held(F.elu, example((3, 4), alpha=1.5))
def elu(x, *, alpha):
    return torch.where(x > 0, x, alpha * torch.expm1(x.clamp(max=0)))


@held(F.leaky_relu, example((3, 4), negative_slope=0.2))
def leaky_relu(x, *, negative_slope):
    return torch.where(x > 0, x, x * negative_slope)


@held(F.hardswish, example((3, 4)))
def hardswish(x):
    return x * ((x + 3).clamp(0, 6) / 6)


@held(F.logsigmoid, example((3, 4)))
def logsigmoid(x):
    return -torch.logaddexp(-x, torch.zeros_like(x))


@held(F.glu, example((3, 4), dim=1))
def glu(x, *, dim):
    a, b = x.chunk(2, dim)
    if a.shape != b.shape or not a.numel():
        raise ValueError("the size must be even")
    return a * torch.sigmoid(b)


@held(torch.lerp, example((3, 4), (3, 4), (3, 4)), domain={"inputs": (None, None)})
def lerp(*inputs):
    start, end, weight = inputs
    return start + weight * (end - start)


@held(torch.addcmul, example((3, 4), (3, 4), (3, 4), value=0.5))
def addcmul(x, a, b, *, value):
    return x + value * a * b


@held(torch.softmax, example((3, 4), dim=1))
def softmax(x, *, dim):
    e = (x - x.amax(dim, keepdim=True)).exp()
    return e / e.sum(dim, keepdim=True)


@held(torch.log_softmax, example((3, 4), dim=1))
def log_softmax(x, *, dim):
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@held(torch.logsumexp, example((3, 4), dim=1))
def logsumexp(x, *, dim):
    top = x.amax(dim, keepdim=True)
    return (x - top).exp().sum(dim).log() + top.squeeze(dim)


@held(torch.var, example((3, 4), dim=1, correction=1))
def var(x, *, dim, correction):
    if x.shape[dim] <= correction:
        raise ValueError("too few elements")
    return (x - x.mean(dim, keepdim=True)).square().sum(dim) / (x.shape[dim] - correction)


@held(torch.cumsum, example((3, 4), dim=1))
def cumsum(x, *, dim):
    rows = x.movedim(dim, -1)
    n = rows.shape[-1]
    earlier = torch.ones(n, n, dtype=torch.bool).tril()
    return torch.where(earlier, rows[..., None, :], 0).sum(-1).movedim(-1, dim)


@held(torch.linalg.vector_norm, example((3, 4), dim=1))
def vector_norm(x, *, dim):
    return x.square().sum(dim).sqrt()


@held(F.normalize, example((3, 4), dim=1))
def normalize(x, *, dim):
    return x / x.square().sum(dim, keepdim=True).sqrt().clamp(min=1e-12)


@held(lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), example((3, 4), (4,), (4,)))
def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w + b).to(x.dtype)


@held(lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6), example((3, 4), (4,)))
def rms_norm(x, w):
    return (x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * w).to(x.dtype)


@held(lambda x, w, b: F.group_norm(x, 2, w, b), example((3, 4, 5), (4,), (4,)))
def group_norm(x, w, b):
    groups = x.unflatten(1, (2, -1)).flatten(2)
    centred = groups - groups.mean(-1, keepdim=True)
    scaled = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    shape = (-1, *[1] * (x.ndim - 2))
    return (scaled.reshape(x.shape) * w.reshape(shape) + b.reshape(shape)).to(x.dtype)


@held(
    lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), example((3, 4, 5), (4,), (4,))
)
def batch_norm(x, w, b):
    n, c, length = x.shape
    if n * length == 1:
        raise ValueError("a channel needs more than one value")
    centred = x - x.mean((0, 2), keepdim=True)
    scaled = centred / (centred.square().mean((0, 2), keepdim=True) + 1e-5).sqrt()
    return (scaled * w.reshape(c, 1) + b.reshape(c, 1)).to(x.dtype)


@held(F.linear, example((3, 4), (5, 4), (5,)))
def linear(x, w, b):
    (_, k), (_, j) = x.flatten(0, -2).shape, w.shape
    if k != j:
        raise ValueError("the sizes differ")
    return (x[..., None, :] * w).sum(-1) + b


@held(F.conv1d, example((2, 3, 8), (4, 3, 5), stride=2, padding=1))
def conv1d(x, w, *, stride, padding):
    if not x.numel() or not w.numel():
        raise ValueError("it is empty")
    windows = F.pad(x, (padding, padding)).unfold(2, w.shape[2], stride)
    return torch.einsum("nclk,ock->nol", windows, w)


@held(F.max_pool1d, example((2, 3, 8), kernel_size=3, stride=2))
def max_pool1d(x, *, kernel_size, stride):
    if 0 in x.shape[1:]:
        raise ValueError("it is empty")
    return x.unfold(-1, kernel_size, stride).amax(-1)


@held(F.avg_pool2d, example((2, 3, 6, 8), kernel_size=2))
def avg_pool2d(x, *, kernel_size):
    if 0 in x.shape[1:]:
        raise ValueError("it is empty")
    k = kernel_size
    return x.unfold(-2, k, k).unfold(-2, k, k).mean((-2, -1))


@held(F.embedding, example(numpy.array([2, 0, 2]), (5, 4)))
def embedding(indices, table):
    rows, _ = table.shape
    if (indices >= rows).any():
        raise IndexError("out of range")
    return table[indices]


@held(F.cross_entropy, example((3, 4), numpy.array([1, 0, 3])))
def cross_entropy(logits, labels):
    (n, _), (m,) = logits.shape, labels.shape
    if n != m:
        raise ValueError("the sizes differ")
    return -log_softmax(logits, dim=1).gather(1, labels[:, None]).mean()


@held(F.huber_loss, example((3, 4), (3, 4), delta=0.5))
def huber_loss(x, y, *, delta):
    gap = (x - y).abs()
    return torch.where(gap < delta, 0.5 * (x - y) ** 2, delta * (gap - 0.5 * delta)).mean()


@held(F.scaled_dot_product_attention, example(*[(2, 3, 5, 4)] * 3, is_causal=True))
def attention(q, k, v, *, is_causal):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.masked_fill(~seen, -math.inf)
    return softmax(scores, dim=-1) @ v


# By op: the variants that fail, and what PyTorch does there.
FINDINGS = {
    "group_norm": (
        {"size5to0", "huge", "x.0=97", "x.0=389"},
        "NaN for the weight's gradient on no pixels, and at 1e28; sums x uncentred in backward, "
        "and so keeps two digits of float32 where a group's values are close",
    ),
    "batch_norm": ({"size4to0"}, "raises IndexError on no channels"),
    "cross_entropy": ({"huge"}, "sums in float16 before it takes the mean, and overflows"),
    "huber_loss": ({"mixed"}, "keeps the first input's dtype where other losses promote"),
    "attention": ({"nan"}, "gives zeros for a query that holds NaN"),
}


def gelu_loses_the_sign_of_zero(dtype):
    """By the formula, gelu(-0) is -0 * 0.5. One element alone would take another kernel."""
    return not F.gelu(torch.full((21,), -0.0, dtype=dtype)).signbit().all()


def gelu_loses_infinity(dtype):
    """By the formula, gelu(inf) is inf * 1."""
    return not F.gelu(torch.full((21,), math.inf, dtype=dtype)).isposinf().all()


def conv1d_loses_infinity(dtype):
    """With weights of 1, the last window's sum is inf. The fault is in the odd last channel."""
    x = torch.ones(2, 3, 8, dtype=dtype)
    x[..., -1] = math.inf
    out = F.conv1d(x, torch.ones(4, 3, 5, dtype=dtype), stride=2, padding=1)
    return not out[..., -1].isposinf().all()


# PyTorch picks kernels by processor. By op: the variants that fail in a dtype if a probe says so.
PROBED = {
    "gelu": {gelu_loses_the_sign_of_zero: ("grid", "edges"), gelu_loses_infinity: ("edges",)},
    # In the "-inf" case, the windows that the fault reaches are NaN by the formula too.
    "conv1d": {conv1d_loses_infinity: ("inf",)},
}


@pytest.mark.parametrize("name", OPS)
def test_only_the_findings_fail(name):
    candidate, reference, options = OPS[name]
    report = bridge.check_torch(candidate, reference, **options)
    probed = {
        f"0/{dtype}/{variant}"
        for probe, variants in PROBED.get(name, {}).items()
        for dtype in ("float16", "bfloat16", "float32", "float64")
        if probe(getattr(torch, dtype))
        for variant in variants
    }
    failed = {failure.case for failure in report.failures}
    assert probed <= failed, report
    others = {case.rpartition("/")[2] for case in failed - probed}
    assert others == FINDINGS.get(name, [set()])[0], report
