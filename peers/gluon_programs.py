"""Gluon programs that run unchanged on MXNet and on opreg.

The test supplies `mx`, `nd`, `autograd`, `gluon` and `numpy`. Weights and data come from NumPy.
"""

# ruff: noqa: F821

nn, rnn, losses = gluon.nn, gluon.rnn, gluon.loss


def random_array(state, shape):
    return nd.array(state.uniform(-1, 1, shape))


def set_weights(block, state, scale=1.0):
    for name, parameter in block.collect_params().items():
        if name.endswith("gamma") and parameter.grad_req == "null":
            continue  # MXNet's BatchNorm overwrites it with ones.
        values = scale * state.uniform(-1, 1, parameter.shape)
        parameter.set_data(nd.array(values + 1.5 if name.endswith(("var", "gamma")) else values))


def flat(value):
    return [x for v in value for x in flat(v)] if isinstance(value, (list, tuple)) else [value]


def sequence(*blocks, kind=nn.HybridSequential):
    net = kind()
    for block in blocks:
        net.add(block)
    return net


class Stateful(gluon.HybridBlock):
    """Passes first states, made from the input's mean so that they get a gradient."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, [state + x.mean() for state in self.layer.begin_state(3)])


class Unrolled(gluon.Block):
    def __init__(self, cell, lengths=None, **options):
        super().__init__()
        self.cell, self.lengths, self.options = cell, lengths, options

    def forward(self, x):
        lengths = self.lengths and nd.array(self.lengths)
        return self.cell.unroll(3, x, valid_length=lengths, **self.options)


class Inferred(gluon.HybridBlock):
    """Has deferred shapes that only the ops that use them can tell."""

    def __init__(self):
        super().__init__()
        self.kernel = self.params.get("kernel", shape=(4, 0, 2, 2), allow_deferred_init=True)
        self.matrix = self.params.get("matrix", shape=(5, 0), allow_deferred_init=True)
        self.scale = self.params.get_constant("scale", [[1, 2, 3, 4, 5]])

    def hybrid_forward(self, F, x, kernel, matrix, scale):
        x = F.Convolution(x, kernel, kernel=(2, 2), num_filter=4, no_bias=True)
        x = F.FullyConnected(data=x, weight=matrix, num_hidden=5, no_bias=True)
        return F.broadcast_mul(x, scale)


def stack(*cells):
    return sequence(*cells, kind=rnn.SequentialRNNCell)


def both_ways():
    return rnn.BidirectionalCell(rnn.LSTMCell(2), rnn.GRUCell(2))


ROWS, LINES, IMAGES, VOLUMES = (3, 4), (3, 4, 7), (2, 4, 7, 6), (2, 2, 5, 4, 5)
STEPS = (3, 3, 4)
LAYERS = {
    "dense": (lambda: nn.Dense(5, "softrelu"), LINES),
    "dense_last_axis": (lambda: nn.Dense(5, "softsign", False, False), LINES),
    "conv1d": (lambda: nn.Conv1D(6, 3, 2, 1, 2, 2, activation="tanh"), LINES),
    "conv2d": (lambda: nn.Conv2D(6, (3, 2), (2, 1), (1, 0), groups=2, use_bias=False), IMAGES),
    "conv3d": (lambda: nn.Conv3D(3, 2, padding=1), VOLUMES),
    "conv1d_transpose": (lambda: nn.Conv1DTranspose(3, 3, 2, 1, 1), LINES),
    "conv2d_transpose": (
        lambda: nn.Conv2DTranspose(6, 3, 2, 1, (1, 0), groups=2, in_channels=4),
        IMAGES,
    ),
    "conv3d_transpose": (lambda: nn.Conv3DTranspose(3, 2, 2), VOLUMES),
    "max_pool1d": (lambda: nn.MaxPool1D(), LINES),
    "max_pool2d": (lambda: nn.MaxPool2D(3, 2, 1, "NCHW", True), IMAGES),
    "max_pool2d_last": (lambda: nn.MaxPool2D(layout="NHWC"), IMAGES),
    "max_pool3d": (lambda: nn.MaxPool3D(2, None, 0, True), VOLUMES),
    "avg_pool1d": (lambda: nn.AvgPool1D(3, 2, 1, "NCW", False, False), LINES),
    "avg_pool2d": (lambda: nn.AvgPool2D(3, 2, 1, True), IMAGES),
    "avg_pool3d": (lambda: nn.AvgPool3D(), VOLUMES),
    "global_max_pool": (lambda: nn.GlobalMaxPool2D(), IMAGES),
    "global_avg_pool": (lambda: nn.GlobalAvgPool1D("NWC"), LINES),
    "batch_norm": (lambda: nn.BatchNorm(), IMAGES),
    "batch_norm_fixed": (lambda: nn.BatchNorm(-1, 0.5, 0.1, False, False), LINES),
    "batch_norm_global": (lambda: nn.BatchNorm(use_global_stats=True), IMAGES),
    "layer_norm": (lambda: nn.LayerNorm(), LINES),
    "layer_norm_axis": (lambda: nn.LayerNorm(1, scale=False), LINES),
    "group_norm": (lambda: nn.GroupNorm(2), IMAGES),
    "instance_norm": (lambda: nn.InstanceNorm(), IMAGES),
    "flatten": (lambda: nn.Flatten(), IMAGES),
    "reflection_pad": (lambda: nn.ReflectionPad2D(2), IMAGES),
    "leaky_relu": (lambda: nn.LeakyReLU(0.2), ROWS),
    "prelu": (lambda: sequence(nn.PReLU(), nn.PReLU(in_channels=4)), LINES),
    # Not SELU, whose gradient below zero is wrong in MXNet.
    "smooth": (lambda: sequence(nn.ELU(0.5), nn.GELU(), nn.Swish(2)), ROWS),
    "lambda": (lambda: sequence(nn.HybridLambda("tanh"), nn.HybridLambda(lambda F, x: -x)), ROWS),
    "inferred": (Inferred, IMAGES),
    "rnn": (lambda: rnn.RNN(5, 2), STEPS),
    "rnn_states": (lambda: Stateful(rnn.RNN(5, activation="tanh", bidirectional=True)), STEPS),
    "lstm": (lambda: rnn.LSTM(5, layout="NTC"), LINES),
    "lstm_states": (lambda: Stateful(rnn.LSTM(5, 2, bidirectional=True)), STEPS),
    "gru_states": (lambda: Stateful(rnn.GRU(5, 2, "NTC", bidirectional=True)), STEPS),
    "rnn_cell": (lambda: Unrolled(rnn.RNNCell(5), layout="TNC"), STEPS),
    "lstm_cell": (lambda: Unrolled(rnn.LSTMCell(5), [3, 1, 2]), STEPS),
    "residual_cell": (lambda: Unrolled(rnn.ResidualCell(rnn.GRUCell(4)), [3, 1, 2]), STEPS),
    "bidirectional_cell": (lambda: Unrolled(both_ways(), [2, 3, 1], merge_outputs=True), STEPS),
    "stacked_cells": (lambda: Unrolled(stack(both_ways(), rnn.RNNCell(3))), STEPS),
}


def run_layer(name, hybridize):
    """Return the names, outputs, gradients and statistics of one layer."""
    make, shape = LAYERS[name]
    state = numpy.random.RandomState(0)
    with gluon.Block(prefix="net_").name_scope():
        block = make()
    block.initialize()
    x = random_array(state, shape)
    block(x)
    set_weights(block, state)
    if hybridize:
        block.hybridize()
    x.attach_grad()
    with autograd.record():
        outputs = flat(block(x))
        # One head: given the same array twice, MXNet's backward drops one of its gradients.
        total = sum((y * random_array(state, y.shape)).sum() for y in outputs)
    total.backward()
    parameters = block.collect_params()
    found = {
        "names": numpy.array(list(parameters.keys()), str),
        "paths": numpy.array(list(block._collect_params_with_prefix()), str),
        "input_grad": x.grad,
    }
    found.update({f"output{i}": y for i, y in enumerate(outputs + flat(block(x)))})
    for key, parameter in parameters.items():
        found[key] = parameter.data() if parameter.grad_req == "null" else parameter.grad()
    return found


def loss_inputs():
    state = numpy.random.RandomState(1)
    return {
        "scores": state.uniform(-2, 2, (4, 5)),
        "others": state.uniform(-2, 2, (4, 5)),
        "chances": state.uniform(0.1, 0.9, (4, 5)),
        "bits": state.randint(0, 2, (4, 5)),
        "signs": state.randint(0, 2, (4, 5)) * 2 - 1,
        "counts": state.randint(1, 6, (4, 5)),
        "classes": [0, 4, 2, 2],
        "pairs": [1, -1, -1, 1],
        "weights": state.uniform(0, 2, (4, 1)),
        "columns": state.uniform(0, 2, (1, 5)),
        "frames": state.uniform(-2, 2, (4, 6, 5)),
        "grid": state.randint(0, 6, (4, 5)),
        "words": [[0, 1, 1], [2, -1, -1], [3, 0, -1], [1, 2, 3]],
        "durations": [6, 3, 4, 5],
        "lengths": [3, 1, 2, 2],
    }


LOSSES = {
    "l2": (lambda: losses.L2Loss(3), "scores others weights"),
    "l1": (lambda: losses.L1Loss(batch_axis=1), "scores others"),
    "huber": (lambda: losses.HuberLoss(0.7), "scores others"),
    "hinge": (lambda: losses.HingeLoss(), "scores signs"),
    "squared_hinge": (lambda: losses.SquaredHingeLoss(0.5), "scores signs weights"),
    "logistic": (lambda: losses.LogisticLoss(), "scores signs"),
    "logistic_binary": (lambda: losses.LogisticLoss(label_format="binary"), "scores bits"),
    "binary": (lambda: losses.SigmoidBCELoss(), "scores bits weights columns"),
    "binary_chances": (lambda: losses.SigmoidBCELoss(True), "chances bits weights columns"),
    "softmax": (lambda: losses.SoftmaxCELoss(), "scores classes"),
    "softmax_weighted": (lambda: losses.SoftmaxCELoss(weight=2), "scores classes weights"),
    "softmax_axis": (lambda: losses.SoftmaxCELoss(1), "frames grid"),
    "softmax_dense": (lambda: losses.SoftmaxCELoss(sparse_label=False), "scores chances"),
    "softmax_logs": (lambda: losses.SoftmaxCELoss(from_logits=True), "scores classes"),
    "divergence": (lambda: losses.KLDivLoss(False), "scores chances"),
    "triplet": (lambda: losses.TripletLoss(), "scores others chances"),
    "poisson": (lambda: losses.PoissonNLLLoss(2), "scores counts"),
    "poisson_rates": (lambda: losses.PoissonNLLLoss(from_logits=False), "chances counts"),
    "cosine": (lambda: losses.CosineEmbeddingLoss(margin=-0.2), "scores others pairs"),
    "ctc": (lambda: losses.CTCLoss(), "frames words"),
    "ctc_lengths": (lambda: losses.CTCLoss(), "frames words durations lengths"),
}


def run_loss(name, hybridize):
    make, inputs = LOSSES[name]
    loss, arrays = make(), [nd.array(loss_inputs()[key]) for key in inputs.split()]
    if hybridize:
        loss.hybridize()
    arrays[0].attach_grad()
    with autograd.record():
        value = loss(*arrays)
    value.backward()
    # MXNet has no 0-d arrays.
    return {"value": numpy.atleast_1d(value.asnumpy()), "grad": arrays[0].grad}


def convolutional():
    return sequence(
        nn.Conv2D(6, 3, padding=1, use_bias=False),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.MaxPool2D(),
        nn.Conv2D(8, 3, use_bias=False),
        nn.BatchNorm(),
        nn.Activation("relu"),
        nn.GlobalAvgPool2D(),
        nn.Dense(4),
    )


def bag_of_words():
    mean = nn.HybridLambda(lambda F, x: F.mean(x, axis=1))
    return sequence(nn.Embedding(20, 8), mean, nn.Dense(16, "tanh"), nn.Dense(4))


def tagger():
    layers = rnn.LSTM(8, 2, "NTC", bidirectional=True)
    return sequence(nn.Embedding(20, 6), layers, nn.Dense(4, flatten=False))


MODELS = {
    "convolutional": (convolutional, "sgd", {"learning_rate": 0.1, "momentum": 0.9, "wd": 1e-3}),
    "embedding": (bag_of_words, "adam", {"learning_rate": 0.02}),
    "lstm": (tagger, "adam", {"learning_rate": 0.02, "clip_gradient": 0.05}),
}


def run_training(name, hybridize):
    """Return the loss at each of 30 steps, and then once outside training mode."""
    make, optimizer, options = MODELS[name]
    state = numpy.random.RandomState(2)
    words = state.randint(0, 20, (3, 16, 5))
    data = state.normal(size=(3, 16, 3, 8, 8)) if name == "convolutional" else words
    labels = words % 4 if name == "lstm" else words[:, :, 0] % 4
    net, loss = make(), losses.SoftmaxCrossEntropyLoss()
    net.initialize()
    net(nd.array(data[0]))
    set_weights(net, state, 0.3)
    if hybridize:
        net.hybridize()
        loss.hybridize()
    trainer = gluon.Trainer(net.collect_params(), optimizer, options)
    history = []
    for step in range(30):
        with autograd.record():
            value = loss(net(nd.array(data[step % 3])), nd.array(labels[step % 3]))
        value.backward()
        trainer.step(16)
        history.append(value.mean().asscalar())
    history.append(loss(net(nd.array(data[0])), nd.array(labels[0])).mean().asscalar())
    return {"losses": numpy.array(history)}
