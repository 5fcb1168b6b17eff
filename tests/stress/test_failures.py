"""An exception or Ctrl-C leaves modes restored, and arrays all changed or not at all."""

import contextvars
import itertools
import threading

import numpy
import pytest

import opreg
from opreg import autograd, gluon, np, rules
from stress.workloads import attached
from training.test_interrupted_step import interrupt


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["trace", "kernel", "rule", "kernel in backward"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_training_goes_on_after_a_failure(hybrid, place, error):
    failing = {place}

    def check(here):
        if here in failing:
            raise error

    @opreg.primitive("fragile", shape=lambda x: x, dtype=rules.floating)
    def fragile(x, *, here="kernel"):
        check(here)
        return 2 * x

    @fragile.gradient
    def _(grad):
        check("rule")
        return fragile(grad, here="kernel in backward")

    class Block(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.w = self.params.get("w", shape=(1,), init="ones")

        def hybrid_forward(self, F, x, w):
            with autograd.predict_mode():
                check("trace")
                return fragile(x * w) + w

    net = Block()
    net.initialize(ctx=opreg.cpu(1))
    net.hybridize(hybrid)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})

    def step():
        with opreg.cpu(1), autograd.record():
            y = net(np.ones(1))
        y.backward()
        trainer.step(1)

    with pytest.raises(error):
        step()
    assert (net.w.data().item(), net.w.grad().item()) == (1, 0)
    assert not (autograd.is_recording() or autograd.is_training())
    assert opreg.current_context() == opreg.cpu(0)
    assert numpy.geterr()["divide"] == "warn"
    failing.clear()
    step()
    assert net.w.data().item() == -2


def interruptions(attempt, stride=1):
    """Interrupt what `attempt()` gives at one line after another, and yield what each leaves."""
    for at in itertools.count(0, stride):
        action, observe = attempt()
        # Python cannot shield the entry to a `with` block, so each gets modes of its own.
        was_interrupted = contextvars.copy_context().run(interrupt, action, at)
        yield observe()
        if not was_interrupted:
            return


def test_ctrl_c_at_any_line_of_backward():
    def attempt():
        a, b = attached(1), attached(1)
        with autograd.record():
            y = a * 2 + b * 3
        return y.backward, lambda: (a.grad.item(), b.grad.item())

    assert set(interruptions(attempt)) == {(0, 0), (2, 3)}
    action, observe = attempt()
    elsewhere = threading.Thread(target=action, daemon=True)  # It would wait for a lock left held.
    elsewhere.start()
    elsewhere.join(60)
    assert observe() == (2, 3)


@pytest.mark.parametrize("compile", ["never", "always"])
def test_ctrl_c_at_any_line_of_a_graph_that_writes(compile):
    graph = opreg.CachedOp(lambda a, b: (a.__iadd__(1), b.__iadd__(2)), {"compile": compile})

    def attempt():
        a, b = np.zeros(2), np.zeros(2)
        graph(a, b)
        view = a[1]
        return lambda: graph(a, b), lambda: (a[0].item(), view.item(), b[0].item())

    assert set(interruptions(attempt)) == {(1, 1, 2), (2, 2, 4)}


@pytest.mark.parametrize("key", [0, ...])
def test_ctrl_c_at_any_line_of_a_write_leaves_views_true(key):
    def attempt():
        x = np.zeros(16)
        view = x[0]

        def observe():
            first = x[0].item(), view.item()
            x[0] = 5
            return *first, view.item()

        return lambda: x.__setitem__(key, 1), observe

    assert set(interruptions(attempt)) == {(0, 0, 5), (1, 1, 5)}


def test_ctrl_c_anywhere_in_a_first_call_spoils_no_later_one():
    def attempt():
        graph, x = opreg.CachedOp(lambda x: x * x), attached(1)

        def differentiate():
            with autograd.record():
                y = graph(x)
            return autograd.grad(y, x).item()

        return differentiate, differentiate

    assert set(interruptions(attempt, 37)) == {2}
