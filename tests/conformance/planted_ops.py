"""Ops with one planted fault each, declared as a third party would: with one example.

`FAULTS` maps a name to the check that must catch it, words of its diagnosis, and the op's maker.
"""

import numpy

import opreg
from opreg import np, rules

FAULTS = {}
MATRIX = [opreg.example((3, 4))]
PAIR = [opreg.example((3, 4), (3, 4))]
ALONG = [opreg.example((3, 4), axis=1)]


def fault(check, words=""):
    def plant(make):
        FAULTS[make.__name__] = (check, words, make)
        return make

    return plant


def declare(body, gradient=None, kernel=None, **options):
    defaults = {"shape": rules.broadcast, "dtype": rules.floating, "examples": MATRIX}
    op = opreg.primitive("planted", differentiable=bool(gradient), **defaults | options)(body)
    if gradient:
        op.gradient(gradient)
    if kernel:
        op.kernel("cpu_numpy")(kernel)
    return op


def sine(body=lambda x: numpy.sin(x), gradient=lambda grad, x: grad * np.cos(x), **options):
    return declare(body, gradient, **options)


def product(gradient=lambda grad, x, y: (grad * y, grad * x), **options):
    return declare(lambda x, y: x * y, gradient, examples=PAIR, **options)


def total(kernel=None, gradient=None, shape=None):
    return declare(
        lambda x, *, axis: x.sum(axis, dtype="float64").astype(x.dtype),
        gradient,
        kernel,
        shape=shape or (lambda x, axis: rules.reduction(x, axis=axis)),
        examples=ALONG,
    )


def sincos(gradient=lambda grad, x: grad[0] * np.cos(x) - grad[1] * np.sin(x), kernel=None):
    return declare(lambda x: (numpy.sin(x), numpy.cos(x)), gradient, kernel, shape=lambda x: [x, x])


def composite(body, **options):
    return opreg.composite("planted", **{"examples": MATRIX} | options)(body)


def in_blocks(x, width):
    out = numpy.zeros(x.size, x.dtype)
    end = x.size if x.size < width else x.size // width * width
    out[:end] = numpy.sin(x.ravel()[:end])
    return out.reshape(x.shape)


# Examples


@fault("examples", "no examples")
def no_examples():
    return sine(examples=[])


@fault("examples", "does not run")
def example_that_raises():
    return sine(lambda x: x @ x)


# Values


@fault("values", "behaves as float32")
def kernel_in_float32():
    return sine(kernel=lambda x: numpy.sin(x.astype("float32")).astype(x.dtype))


@fault("values", "behaves as float32")
def body_in_float32():
    return sine(lambda x: numpy.sin(x.astype("float32")).astype(x.dtype))


@fault("values", "behaves as float32")
def part_of_body_in_float32():
    return declare(lambda x: x * numpy.tanh(x.astype("float32")).astype(x.dtype))


@fault("values", "half precision")
def kernel_in_float16():
    return sine(
        kernel=lambda x: numpy.sin(x).astype("f2" if x.itemsize == 4 else x.dtype).astype(x.dtype)
    )


@fault("values", "constant factor")
def kernel_constant_off():
    return sine(kernel=lambda x: numpy.sin(x) * 1.0003)


@fault("values")
def body_wrong_in_float16():
    return sine(lambda x: numpy.tanh(x) if x.dtype == "float16" else numpy.sin(x))


@fault("values", "tail")
def tail_past_vector_width():
    return sine(kernel=lambda x: in_blocks(x, 16))


@fault("values", "214 but not 213")  # Rows of 307.
def tail_past_65536():
    return sine(kernel=lambda x: in_blocks(x, 65536))


@fault("values", "differs from itself")
def body_with_a_bad_tail():
    return declare(lambda x: in_blocks(x, 4096))


@fault("values", "transposed")
def memory_order_ignored():
    return sine(lambda x: numpy.sin(x.ravel(order="K")).reshape(x.shape))


@fault("values", "reversed")
def negative_stride_ignored():
    return sine(kernel=lambda x: numpy.sin(x[::-1] if x.ndim and x.strides[0] < 0 else x))


@fault("values", "x is negative")
def wrong_below_zero():
    return sine(kernel=lambda x: numpy.sin(abs(x)))


@fault("values", "overflows")
def kernel_overflows():
    return declare(lambda x: numpy.logaddexp(0, x), kernel=lambda x: numpy.log1p(numpy.exp(x)))


@fault("values", "overflows")
def body_overflows_at_100():
    return declare(lambda x: numpy.log1p(numpy.exp(x)))


@fault("values", "huge")
def squares_overflow():
    return declare(
        lambda x, y: numpy.hypot(x, y), kernel=lambda x, y: (x * x + y * y) ** 0.5, examples=PAIR
    )


@fault("values", "small")
def tiny_values_vanish():
    return declare(lambda x: numpy.expm1(x), kernel=lambda x: numpy.exp(x) - 1)


@fault("values", "NaN is dropped")
def nan_dropped():
    return declare(lambda x: numpy.maximum(x, 0), kernel=lambda x: numpy.fmax(x, 0))


@fault("values", "NaN where")
def minus_infinity_times_zero():
    return declare(lambda x: numpy.maximum(x, 0), kernel=lambda x: x * (x > 0))


@fault("values")
def sign_of_zero_ignored():
    return declare(
        lambda x, y: numpy.copysign(x, y),
        kernel=lambda x, y: numpy.where(y < 0, -abs(x), abs(x)),
        examples=PAIR,
    )


@fault("values", "zero has the wrong sign")
def negative_zero_lost():
    return sine(kernel=lambda x: numpy.sin(x) + 0.0)


@fault("values", "ties")
def halves_round_up():
    return declare(lambda x: numpy.rint(x), kernel=lambda x: numpy.floor(x + 0.5))


@fault("values")
def last_tie_wins():
    return declare(
        lambda x, *, axis: x.argmax(axis),
        kernel=lambda x, *, axis: x.shape[axis] - 1 - numpy.flip(x, axis).argmax(axis),
        shape=lambda x, axis: rules.reduction(x, axis=axis),
        dtype=lambda x: numpy.dtype("int64"),
        examples=ALONG,
    )


@fault("values", "special values")
def integer_sum_wraps():
    return declare(
        lambda x, y: (x & y) + ((x ^ y) >> 1),
        kernel=lambda x, y: (x + y) >> 1,
        dtype=lambda x, y: x if x == y and x.kind == "i" else rules.integral(numpy.dtype("f")),
        examples=PAIR,
    )


@fault("values", "for many positive values")
def sum_kept_in_half_precision():
    return total(
        lambda x, *, axis: x.cumsum(axis).take(-1, axis) if x.size and x.ndim else x.sum(axis)
    )


@fault("values", "axis=0")
def axis_ignored():
    return declare(
        lambda x, *, axis: numpy.flip(x, axis),
        kernel=lambda x, *, axis: x[..., ::-1],
        examples=ALONG,
    )


@fault("values", "negative axis")
def body_clamps_negative_axis():
    return declare(lambda x, *, axis: numpy.flip(x, max(axis, 0)), examples=ALONG)


@fault("values", "twice")
def same_array_shortcut():
    return product(kernel=lambda x, y: x + x if x is y else x * y)


@fault("values", "broadcast")
def broadcast_by_repeating():
    return product(
        kernel=lambda x, y: x * (numpy.resize(y, x.shape) if y.size < x.size else y),
    )


# Shapes and dtypes


@fault("shape", "shape rule")
def shape_rule_ignores_broadcasting():
    return product(shape=lambda x, y: x)


@fault("shape", "axis=-")
def shape_rule_ignores_negative_axis():
    return total(shape=lambda x, axis: tuple(n for i, n in enumerate(x) if i != axis))


@fault("shape", "0-d")
def scalar_becomes_vector():
    return sine(lambda x: numpy.sin(numpy.atleast_1d(x)))


@fault("shape", "size 1")
def size_one_is_squeezed():
    return total(
        lambda x, *, axis: x.sum(axis, keepdims=True, dtype="f8").squeeze().astype(x.dtype)
    )


@fault("shape", "size 0")
def body_raises_when_empty():
    return sine(lambda x: numpy.sin(x) if x.max() < 1e3 else numpy.sin(x + 0))


@fault("dtype", "dtype rule")
def constant_widens_the_result():
    return sine(lambda x: numpy.sin(x) * numpy.sqrt(1.0))


@fault("dtype", "dtype rule")
def integers_accepted_by_mistake():
    return sine(dtype=lambda x: x)


@fault("dtype", "mixed")
def dtype_rule_ignores_second_input():
    return product(dtype=lambda x, y: rules.floating(x, y) and x)


@fault("refusal", "accepts an input")
def kernel_skips_a_refusal():
    def body(x, rows):
        fits = np.all(rows < len(x))
        rows = opreg.extend.require(fits, rows, error=opreg.errors.IndexingError, message="no row")
        return opreg.get_op("gather")(x, rows)

    op = composite(body, examples=[opreg.example((4, 3), numpy.array([0, 2, 1]))])
    op.kernel("cpu_numpy")(lambda x, rows: x.take(rows, 0, mode="clip"))
    return op


# Contexts


@fault("context", "cpu(0)")
def gradient_makes_an_array_on_cpu0():
    return sine(
        gradient=lambda grad, x: grad * np.cos(x) * np.ones((), dtype=x.dtype, device=opreg.cpu(0))
    )


@fault("context", "trip through the host")
def gradient_through_numpy():
    return sine(
        gradient=lambda grad, x: grad * np.asarray(numpy.cos(x.asnumpy()), device=x.context)
    )


@fault("context", "changes device")
def body_visits_cpu0():
    return composite(lambda x: np.sin(x.as_in_context(opreg.cpu(0))).as_in_context(x.context))


# Gradients


@fault("gradient", "constant factor")
def gradient_constant_off():
    return sine(gradient=lambda grad, x: grad * np.cos(x) * 1.0003)


@fault("gradient")
def gradient_off_by_a_millionth():
    return total(
        gradient=lambda grad, x, axis: np.expand_dims(grad, axis=axis) * np.ones_like(x) * 1.000001
    )


@fault("gradient", "behaves as float32")
def gradient_in_float32():
    return sine(
        gradient=lambda grad, x: grad * np.exp(x.astype("float32")), body=lambda x: numpy.exp(x)
    )


@fault("gradient", "sign is flipped")
def gradient_sign_flipped():
    return sine(gradient=lambda grad, x: -grad * np.cos(x))


@fault("gradient")
def head_ignored():
    return sine(gradient=lambda x: np.cos(x))


@fault("gradient", "no gradient rule")
def gradient_missing():
    return opreg.primitive("planted", shape=lambda x: x, dtype=rules.floating, examples=MATRIX)(
        lambda x: numpy.sin(x)
    )


@fault("gradient", "zero where")
def second_gradient_left_out():
    return product(lambda grad, y: (grad * y, None))


@fault("gradient", "beta=")
def gradient_ignores_an_attribute():
    return declare(lambda x, *, beta=1.0: numpy.sin(beta * x), lambda grad, x: grad * np.cos(x))


@fault("gradient", "axis=0")
def gradient_ignores_the_axis():
    return declare(
        lambda x, *, axis: numpy.flip(x, axis), lambda grad: np.flip(grad, axis=-1), examples=ALONG
    )


@fault("gradient", "NaN")
def gradient_is_nan_at_zero():
    return declare(lambda x: x * x, lambda grad, out, x: 2 * grad * out / x)


@fault("gradient", "163 but not 162")  # Rows of 307.
def gradient_wrong_when_large():
    return sine(gradient=lambda grad, x: grad * (np.cos(x) if x.size < 50_000 else np.sin(x)))


@fault("gradient", "transposed")
def gradient_ignores_head_layout():
    copy = declare(lambda x: x.ravel(order="K").reshape(x.shape).copy(), lambda grad: grad)
    return sine(gradient=lambda grad, x: copy(grad) * np.cos(x))


@fault("gradient")
def conjugate_missing():
    return product(dtype=rules.inexact)


@fault("gradient", "NaN")
def unsafe_where():
    return composite(lambda x: np.where(x > 0, np.sqrt(x), 0))


@fault("second_order", "detach")
def gradient_detaches():
    return sine(gradient=lambda grad, x: grad * np.cos(x.detach()))


@fault("second_order")
def helper_has_a_wrong_gradient():
    cosine = declare(lambda x: numpy.cos(x), lambda grad, x: grad * np.sin(x))
    return sine(gradient=lambda grad, x: grad * cosine(x))


@fault("second_order", "the head")
def head_is_detached():
    return sine(gradient=lambda grad, x: grad.detach() * np.cos(x))


@fault("gradient_precision")
def gradient_wrong_in_bfloat16():
    return sine(
        gradient=lambda grad, x: grad * np.cos(x) * (2 if x.dtype.name == "bfloat16" else 1)
    )


@fault("gradient_precision", "half precision")
def float32_gradient_in_float16():
    def gradient(grad, x):
        return grad * np.cos(x).astype("float16" if x.dtype == "float32" else x.dtype)

    return sine(gradient=gradient)


@fault("gradient_precision", "NaN")
def gradient_overflows():
    return declare(
        lambda x: numpy.logaddexp(0, x), lambda grad, x: grad * np.exp(x) / (1 + np.exp(x))
    )


@fault("gradient_dtype", "does not sum")
def gradient_is_transposed():
    return sine(gradient=lambda grad, x: (grad * np.cos(x)).T)


@fault("multi_output", "swapped")
def outputs_swapped():
    return sincos(kernel=lambda x: (numpy.cos(x), numpy.sin(x)))


@fault("multi_output", "output 1 used alone")
def second_head_ignored():
    return sincos(lambda grad, x: grad[0] * np.cos(x))


@fault("multi_output", "used alone")
def unused_output_divides_by_zero():
    return sincos(lambda grad, x: grad[1] * (grad[0] / grad[1] * np.cos(x) - np.sin(x)))


@fault("grad_req", "two passes")
def backward_consumes_what_it_saved():
    saved = []

    def body(x):
        saved[:] = [1.0]
        return numpy.sin(x)

    return sine(body, lambda grad, x: grad * np.cos(x) * (saved.pop() if saved else 0.0))


# Graphs and composites


@fault("hybridize", "TraceError")
def body_reads_a_value():
    return composite(lambda x: x * 2 if np.any(x > 0) else x + x)


@fault("decomposition", "kernel differs")
def fused_kernel_drops_epsilon():
    op = composite(lambda x: x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6))
    op.kernel("cpu_numpy", dtypes=["float64"])(lambda x: x / (x * x).sum(-1, keepdims=True) ** 0.5)
    return op


@fault("decomposition", "own rule differs")
def own_gradient_drops_a_term():
    op = composite(lambda x: x * np.tanh(x))
    op.gradient(lambda grad, x: grad * np.tanh(x))
    return op


# Purity


@fault("purity", "input x is overwritten")
def kernel_overwrites_its_input():
    return sine(kernel=lambda x: numpy.sin(x, out=x))


@fault("purity", "head 0 is overwritten")
def gradient_overwrites_the_head():
    scale = declare(lambda x, y: numpy.multiply(x, y, out=x), examples=PAIR)
    return sine(gradient=lambda grad, x: scale(grad, np.cos(x)))


@fault("purity", "writes to its head")
def rule_scales_the_head_in_place():
    def gradient(grad, x):
        grad *= np.cos(x)
        return grad

    return sine(gradient=gradient)


@fault("purity", "writes to x")
def rule_overwrites_a_saved_input():
    def gradient(grad, x):
        x[...] = np.cos(x)
        return grad * x

    return sine(gradient=gradient)


@fault("purity", "scratch memory")
def output_is_scratch_memory():
    kept = {}
    return sine(lambda x: numpy.sin(x, out=kept.setdefault((x.shape, x.dtype), x.copy())))


@fault("purity", "never written")
def output_left_unwritten():
    def body(x):
        out = numpy.empty_like(x)
        numpy.copyto(out, x, where=x > 0)
        return out

    return declare(body)


@fault("purity", "hidden state or randomness")
def hidden_randomness():
    rng = numpy.random.default_rng(0)
    return declare(lambda x: x * (rng.random(x.shape) < 0.5))


@fault("purity", "another call interferes")
def forward_saves_in_a_global():
    saved = {}

    def body(x):
        saved["cos"] = numpy.cos(x)
        return numpy.sin(x)

    return sine(body, lambda grad: grad * np.asarray(saved["cos"], device=grad.context))


@fault("concurrency", "threads interfere")
def scratch_shared_between_threads():
    kept = {}

    def body(x):
        scratch = kept.setdefault((x.shape, x.dtype), numpy.zeros_like(x))
        return numpy.sin(x, out=scratch).copy()

    return sine(body)


@fault("examples", "elementwise=True")
def mixing_declared_elementwise():
    return declare(lambda x: x - x.mean(), elementwise=True)


# Transforms


def with_rule(op, kind, rule):
    getattr(op, kind)(lambda *args, **attributes: rule(op, *args, **attributes))
    return op


@fault("forward_mode", "as if linear in grad")
def head_scaled_by_a_detached_copy():
    return sine(gradient=lambda grad, x: np.abs(grad) * np.sign(grad.detach()) * np.cos(x))


@fault("forward_mode", "goes by the tangent rule")
def tangent_of_one_input_forgotten():
    return with_rule(product(), "tangent", lambda op, tangents, x, y: tangents[0] * y)


@fault("batching", "output 0 under vmap")
def examples_out_of_order():
    def rule(op, mapped, x, *, axis):
        return op(x, axis=axis + 1)[::-1]

    return with_rule(total(), "batching", rule)


@fault("batching", "with y mapped")
def shared_input_taken_for_a_batch():
    return with_rule(
        product(), "batching", lambda op, mapped, x, y: op(x if mapped[0] else x[0], y)
    )


@fault("batching", "gradient 0 under vmap")
def batching_rule_cuts_the_gradient():
    return with_rule(sine(), "batching", lambda op, mapped, x: op(x.detach()))


@fault("batching", "its batching rule returned")
def batch_axis_put_last():
    return with_rule(sine(), "batching", lambda op, mapped, x: np.moveaxis(op(x), 0, -1))
