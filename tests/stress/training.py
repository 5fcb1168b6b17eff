"""A small network with the layers that keep state, and one step of training it."""

import opreg
from opreg import autograd, gluon, np


def network(hybrid):
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Dense(8, activation="tanh", flatten=False),
        gluon.nn.BatchNorm(axis=-1),
        gluon.nn.Dropout(0.1),
        gluon.nn.Dense(2, flatten=False),
    )
    net.initialize()
    net.hybridize(hybrid, compile="never" if hybrid == "never" else None)
    return net


def stepper(hybrid):
    net = network(hybrid)
    trainer = gluon.Trainer(net.collect_params(), "adam")

    def step(batch):
        x = opreg.random.normal(shape=(*batch, 3))
        with autograd.record():
            loss = np.mean((net(x) - x[..., :2]) ** 2)
        loss.backward()
        trainer.step(1)
        return loss.item()

    return step
