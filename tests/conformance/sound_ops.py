"""Sound ops that tempt a checker to cry wolf: kinked, ill-conditioned or naively written."""

import numpy

import opreg
from opreg import example, np, rules

OPS = {}


def primitive(name, body, gradient=None, *inputs, kernel=None, **options):
    defaults = {"shape": rules.broadcast, "dtype": rules.floating}
    options = {"examples": [example(*inputs or [(3, 4)])], **defaults, **options}
    op = OPS[name] = opreg.primitive(name, differentiable=bool(gradient), **options)(body)
    if gradient:
        op.gradient(gradient)
    if kernel:
        op.kernel("cpu_numpy")(kernel)


def composite(name, body, *inputs, **attributes):
    OPS[name] = opreg.composite(name, examples=[example(*inputs or [(3, 4)], **attributes)])(body)


def rms_norm(x, weight, *, eps=1e-6):
    scale = (np.mean(x * x, axis=-1, keepdims=True) + eps) ** -0.5
    return x * scale * weight, scale


def softmax(x):
    shifted = numpy.exp(x - x.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


composite("rms_norm", rms_norm, (3, 4), (4,), eps=1e-6)
composite("naive_sigmoid", lambda x: 1 / (1 + np.exp(-x)))
composite("huber", lambda x: np.where(abs(x) < 1, 0.5 * x * x, abs(x) - 0.5))
composite("variance_by_moments", lambda x: np.mean(x * x, axis=-1) - np.mean(x, axis=-1) ** 2)
composite("distance", lambda x, y: np.sqrt(np.sum((x - y) ** 2, axis=-1)), (3, 4), (3, 4))
composite("sawtooth", lambda x: 3 * x - np.floor(3 * x))
composite("spread", lambda x: np.max(x, axis=0) - np.min(x, axis=0))

primitive(
    "softplus",
    lambda x, *, beta=1.0: numpy.logaddexp(0, beta * x) / beta,
    lambda grad, x, beta: grad * opreg.nd.sigmoid(beta * x),
    examples=[example((3, 4), beta=2.0)],
)
primitive("relu", lambda x: numpy.maximum(x, 0), lambda grad, x: grad * (x > 0))
primitive("abs", lambda x: abs(x), lambda grad, x: grad * np.sign(x))
primitive(
    "larger",
    lambda x, y: numpy.maximum(x, y),
    lambda grad, x, y: (grad * (x >= y), grad * (x < y)),
    (3, 4),
    (3, 4),
)
primitive("log_without_domain", lambda x: numpy.log(x), lambda grad, x: grad / x)
primitive("arccos", lambda x: numpy.arccos(x), lambda grad, x: -grad / np.sqrt(1 - x * x))
primitive("tangent", lambda x: numpy.tan(x), lambda grad, out: grad * (1 + out * out))
primitive("reciprocal", lambda x: 1 / x, lambda grad, out: -grad * out * out)
primitive("cube_root", lambda x: numpy.cbrt(x), lambda grad, out: grad / (3 * out * out))
primitive("fast_wave", lambda x: numpy.sin(200 * x), lambda grad, x: 200 * grad * np.cos(200 * x))
primitive("steep", lambda x: numpy.tanh(50 * x), lambda grad, out: 50 * grad * (1 - out * out))
primitive("cancels", lambda x: (x + 1000) - 1000, lambda grad: grad)
primitive("versine", lambda x: 1 - numpy.cos(x), lambda grad, x: grad * np.sin(x))
primitive("staircase", lambda x: numpy.floor(x * 7.3), lambda grad: grad * 0)
primitive(
    "sigmoid_with_another_kernel",
    lambda x: 1 / (1 + numpy.exp(-x)),
    lambda grad, out: grad * out * (1 - out),
    kernel=lambda x: 0.5 + 0.5 * numpy.tanh(x / 2),
)
primitive(
    "entropy_term",
    lambda x: x * numpy.log(x),
    lambda grad, x: grad * (np.log(x) + 1),
    domain={"x": (0, None)},
)
primitive(
    "softmax_with_a_lax_rule",
    softmax,
    lambda grad, out: out * (grad - np.sum(grad * out, axis=-1, keepdims=True)),
)
primitive(
    "product_with_a_lax_rule",
    lambda a, b: a @ b,
    lambda grad, a, b: (grad @ b.T, a.T @ grad),
    (3, 4),
    (4, 5),
    shape=lambda a, b: (a[0], b[1]),
)
primitive(
    "inverse_of_hilbert",
    lambda a: numpy.linalg.inv(a.astype("float64")).astype(a.dtype),
    lambda grad, out: -out.mT @ grad @ out.mT,
    1 / (numpy.arange(5.0)[:, None] + numpy.arange(5.0) + 1),
)
