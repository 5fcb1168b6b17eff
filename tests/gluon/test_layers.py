"""Layers and losses against formulas. `peers/` compares them with MXNet."""

import math

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special

import opreg
from opreg import autograd, errors, init, nd, np
from opreg.gluon import loss, nn, rnn


def sample(*shape):
    return numpy.random.default_rng(0).normal(size=shape).astype("float32")


def weights(block):
    return [parameter.data().asnumpy() for parameter in block.collect_params().values()]


def close(found, expected):
    assert found.shape == numpy.shape(expected)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_dense_flattens_unless_told(ready):
    x = sample(2, 3, 4)
    flat, last = ready(nn.Dense(5, "relu")), ready(nn.Dense(5, flatten=False))
    close(flat(nd.array(x)), numpy.maximum(x.reshape(2, 12) @ weights(flat)[0].T, 0))
    close(last(nd.array(x)), x @ weights(last)[0].T)
    assert flat(nd.zeros((0, 3, 4))).shape == (0, 5)


def test_convolution_in_both_layouts(ready):
    x = sample(1, 2, 5, 6)
    first, last = ready(nn.Conv2D(3, (2, 3))), ready(nn.Conv2D(3, (2, 3), layout="NHWC"))
    y, kernels = first(nd.array(x)), weights(first)[0]
    expected = numpy.stack([signal.correlate(x[0], k, "valid") for k in kernels], axis=1)
    close(y, expected)
    last.weight.set_data(kernels.transpose(0, 2, 3, 1))
    close(last(nd.array(x.transpose(0, 2, 3, 1))), expected.transpose(0, 2, 3, 1))


def test_transposed_convolution_and_pools(ready):
    x = nd.array([[[1, 2, 4]]])
    spread = ready(nn.Conv1DTranspose(1, 2, strides=2, output_padding=1), "ones")
    assert spread(x).tolist() == [[[1, 1, 2, 2, 4, 4, 0]]]
    assert ready(nn.MaxPool1D(ceil_mode=True))(x).tolist() == [[[2, 4]]]
    assert ready(nn.AvgPool1D(padding=1))(x).tolist() == [[[0.5, 3]]]
    assert ready(nn.GlobalMaxPool1D("NWC"))(x).tolist() == [[[1, 2, 4]]]


@pytest.mark.parametrize(
    ("make", "view", "axes"),
    [
        (nn.LayerNorm, (2, 4, 3), 2),
        (nn.InstanceNorm, (2, 4, 3), 2),
        (nn.BatchNorm, (2, 4, 3), (0, 2)),
        (lambda: nn.GroupNorm(2), (2, 2, 6), 2),
        (lambda: nn.GroupNorm(2, in_channels=4), (2, 2, 6), 2),
    ],
)
def test_normalizations(ready, make, view, axes):
    x = sample(*view)
    unit = (x - x.mean(axes, keepdims=True)) / numpy.sqrt(x.var(axes, keepdims=True) + 1e-5)
    with autograd.train_mode():
        close(ready(make())(nd.array(x.reshape(2, 4, 3))), unit.reshape(2, 4, 3))


def test_selu_has_its_slope_below_zero(ready):
    x = nd.array([-1.5, 1])
    x.attach_grad()
    with autograd.record():
        y = ready(nn.SELU())(x)
    y.backward()
    close(x.grad, [1.050701 * 1.673263 * math.exp(-1.5), 1.050701])


def test_half_precision_keeps_batch_norm_in_float32(ready):
    net = nn.HybridSequential()
    net.add(nn.Dense(3), nn.BatchNorm())
    ready(net).cast("float16")
    with autograd.record():
        y = net(nd.array(sample(4, 2), dtype="float16"))
    y.backward()
    assert y.dtype == net[0].weight.grad().dtype == numpy.float16
    assert net[1].running_mean.data().dtype == numpy.float32


def test_dropout_draws_afresh_in_training_only(ready):
    layer, x = ready(nn.Dropout(0.25)), nd.ones(2000)
    opreg.random.seed(0)
    with autograd.train_mode():
        first, second = layer(x).asnumpy(), layer(x).asnumpy()
    assert_allclose(numpy.unique(first), [0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert (first != second).any()
    assert_array_equal(layer(x), x)


def test_embedding_adds_the_gradients_of_a_repeated_index(ready):
    layer = ready(nn.Embedding(3, 1))
    with autograd.record():
        y = layer(nd.array([[2, 0, 2]]))
    y.backward()
    assert layer.weight.grad().tolist() == [[1], [0], [2]]
    with pytest.raises(IndexError, match="out of range"):
        layer(nd.array([[2, 0, 3]]))


def test_attention(ready):
    layer = ready(nn.MultiHeadAttention(6, 2, dropout=0.5, use_bias=False), init.Normal(0.5))
    x, seen = sample(2, 4, 5), numpy.array([[[1, 1, 1, 0]], [[1, 0, 1, 1]]], bool)
    y = layer(nd.array(x), mask=np.asarray(seen), causal=True)
    *projections, output = weights(layer)
    q, k, v = ((x @ w.T).reshape(2, 4, 2, 3) for w in projections)
    scores = numpy.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(3)
    chances = special.softmax(
        numpy.where(seen[:, None] & numpy.tri(4, dtype=bool), scores, -1e9), -1
    )
    close(y, numpy.einsum("bhqk,bkhd->bqhd", chances, v).reshape(2, 4, 6) @ output.T)
    with autograd.train_mode():
        assert not numpy.allclose(layer(nd.array(x), mask=np.asarray(seen), causal=True), y)


def test_lstm_follows_its_equations(ready):
    layer, x = ready(rnn.LSTM(2), init.Normal(1)), sample(3, 1, 4)
    y, states = layer(nd.array(x), layer.begin_state(1))
    from_input, from_hidden, _, _ = weights(layer)
    hidden = memory = numpy.zeros((1, 2))
    for step in range(3):
        i, f, g, o = numpy.split(x[step] @ from_input.T + hidden @ from_hidden.T, 4, axis=1)
        memory = special.expit(f) * memory + special.expit(i) * numpy.tanh(g)
        hidden = special.expit(o) * numpy.tanh(memory)
        close(y[step], hidden)
    close(states[1][0], memory)


@pytest.mark.parametrize(
    ("layer", "cell"),
    [(rnn.LSTM, rnn.LSTMCell), (rnn.GRU, rnn.GRUCell), (rnn.RNN, lambda n: rnn.RNNCell(n, "relu"))],
)
def test_padding_changes_nothing_in_layers_or_cells(ready, layer, cell):
    layer = ready(layer(2, layout="NTC", bidirectional=True), init.Normal(1))
    x, lengths = nd.array(sample(2, 3, 4)), nd.array([2, 3])
    y, states = layer(x, layer.begin_state(2), lengths)
    short, short_states = layer(x[:1, :2], layer.begin_state(1))
    close(y[:1], numpy.pad(short, [(0, 0), (0, 1), (0, 0)]))
    close(states[-1][:, :1], short_states[-1])
    cells = ready(rnn.BidirectionalCell(cell(2), cell(2)))
    for parameter, value in zip(cells.collect_params().values(), weights(layer), strict=True):
        parameter.set_data(value)
    close(cells.unroll(3, x, valid_length=lengths)[0], y)


def test_lstm_projection_and_clipping(ready):
    layer = ready(rnn.LSTM(4, 2, projection_size=3, state_clip_min=0, state_clip_max=0.1), "ones")
    y, (hidden, memory) = layer(nd.ones((2, 1, 5)), layer.begin_state(1))
    assert (y.shape, hidden.shape) == ((2, 1, 3), (2, 1, 3))
    close(memory, numpy.full((2, 1, 4), 0.1))


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_full_zoneout_keeps_the_first_state(ready):
    stack = rnn.HybridSequentialRNNCell()
    stack.add(rnn.DropoutCell(0.5))
    stack.add(rnn.ZoneoutCell(rnn.RNNCell(2), 1, 1))
    with autograd.train_mode():
        y, (state,) = ready(stack).unroll(2, nd.ones((1, 2, 3)), [nd.ones((1, 2))], "NTC", True)
    assert (y.tolist(), state.tolist()) == ([[[0, 0], [0, 0]]], [[1, 1]])


@pytest.mark.parametrize(
    ("make", "pred", "label", "expected"),
    [
        (loss.L2Loss, [[1, 3]], [0, 0], [2.5]),
        (loss.L1Loss, [1, -3], [[0], [0]], [1, 3]),
        (loss.HuberLoss, [[0.5], [3]], [0, 0], [0.125, 2.5]),
        (loss.HingeLoss, [[0.5], [3]], [-1, 1], [1.5, 0]),
        (loss.SquaredHingeLoss, [[0.5]], [-1], [2.25]),
        (loss.LogisticLoss, [[2]], [-1], [math.log(1 + math.e**2)]),
        (loss.SigmoidBCELoss, [[0], [-200], [200]], [1, 1, 1], [math.log(2), 200, 0]),
        (loss.SoftmaxCELoss, [[0, 0], [0, 200]], [[1], [0]], [math.log(2), 200]),
        (lambda: loss.SoftmaxCELoss(sparse_label=False), [[0, -math.inf]], [[1, 0]], [0]),
        (lambda: loss.KLDivLoss(False), [[0, 0]], [[1, 0]], [math.log(2)]),
        (lambda: loss.PoissonNLLLoss(compute_full=True), [[0, 0]], [[0, 1]], 1),
        # Of the four paths of two frames, three spell "a" and none spells "aa".
        (loss.CTCLoss, [[[0, 0]] * 2] * 2, [[0, -1], [0, 0]], [-math.log(3 / 4), math.inf]),
    ],
)
def test_losses(ready, make, pred, label, expected):
    close(ready(make())(nd.array(pred), nd.array(label)), expected)


def test_binary_cross_entropy_has_its_slope_at_zero(ready):
    pred = nd.zeros((2, 1))
    pred.attach_grad()
    with autograd.record():
        value = ready(loss.SigmoidBCELoss())(pred, nd.array([0, 1]))
    value.backward()
    close(pred.grad, [[0.5], [-0.5]])


@pytest.mark.parametrize("weight", [[1, 3], [[1], [3]]])
def test_each_sample_gets_its_own_weight(ready, weight):
    value = ready(loss.SoftmaxCELoss())(nd.zeros((2, 2)), nd.zeros(2), nd.array(weight))
    close(value, [math.log(2), 3 * math.log(2)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(0), "units"),
        (lambda: nn.Dense(1, "rectifier"), "activation.*'relu'"),
        (lambda: nn.Dropout(1.5), "rate"),
        (lambda: nn.Conv2D(1, (3, 3, 3)), "kernel_size"),
        (lambda: nn.Conv2D(3, 1, groups=2), "2 groups"),
        (lambda: nn.MaxPool2D(layout="NCW"), "layout.*'NCHW'"),
        (lambda: nn.MultiHeadAttention(5, 2), "2 heads"),
        (lambda: nn.Conv2D(1, 1)(nd.ones((1, 2, 3))), r"4 axes.*\(1, 2, 3\)"),
        (lambda: rnn.GRU(1)(nd.ones((2, 3))), r"TNC.*\(2, 3\)"),
        (lambda: rnn.GRUCell(1).unroll(3, nd.ones((1, 2, 1))), "3.*2 steps"),
        (lambda: loss.L2Loss()(nd.ones((2, 2)), nd.ones(2)), r"\(2, 2\).*\(2,\)"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(errors.OpregError, match=message):
        make()
