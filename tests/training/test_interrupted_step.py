"""Wherever a step is interrupted, it has happened completely or not at all."""

import itertools
import linecache
import sys

import pytest

import opreg
from opreg import gluon
from training.support import Signum, give, parameter, steps, values


def interrupt(action, at):
    """Raise KeyboardInterrupt at the line of this number that runs. Say whether there was one."""
    lines = itertools.count()

    def tracer(frame, event, argument):
        # Raising where a `with` block ends would skip its exit, and leave a lock held for good.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip()
        if event == "line" and not source.startswith("with ") and next(lines) == at:
            raise KeyboardInterrupt
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize(
    ("make", "contexts", "stride"),
    [(opreg.optimizer.Adam, 1, 3), (opreg.optimizer.Adam, 2, 11), (Signum, 2, 23)],
    ids=["one call", "replicas", "user's optimizer"],
)
def test_ctrl_c_at_any_line(make, contexts, stride):
    def build():
        weights = [parameter([1.0, 2.0], [opreg.cpu(i) for i in range(contexts)]) for _ in "ab"]
        return weights, gluon.Trainer(weights, make(wd=0.5))

    weights, trainer = build()
    twins, undisturbed = build()
    outcomes = set()
    for at in itertools.count(0, stride):
        gradient = (-1.0) ** at * (at + 1)
        before = values(twins[0]).tolist()
        steps(undisturbed, twins, [gradient])
        after = values(twins[0]).tolist()
        for w in weights:
            give(w, gradient, w.list_ctx()[-1])
        was_interrupted = interrupt(lambda: trainer.step(1), at)
        found = [values(w).tolist() for w in weights]
        assert found in ([before] * 2, [after] * 2), at
        outcomes.add((was_interrupted, found[0] == after))
        # This finishes a step that did not happen, and does nothing after one that did.
        trainer.step(1, ignore_stale_grad=True)
        assert [values(w).tolist() for w in weights] == [after] * 2, at
        assert trainer.optimizer.num_update == undisturbed.optimizer.num_update
        assert not opreg.autograd.is_recording()
        if not was_interrupted:
            break
        if at % 2:  # So that some interruptions meet a warm cache, and some a cold one.
            steps(trainer, weights, [1.0])
            steps(undisturbed, twins, [1.0])
    assert (True, False) in outcomes


def test_an_error_in_the_second_parameters_update_undoes_the_first():
    class Fussy(Signum):
        def update(self, index, weight, grad, state):
            super().update(index, weight, grad, state)
            if grad.item() > 5:
                raise OverflowError

    a, b = parameter([0.0]), parameter([0.0])
    trainer = gluon.Trainer([a, b], Fussy(learning_rate=1))
    give(a, 4.0)
    give(b, 8.0)
    with pytest.raises(OverflowError):
        trainer.step(1)
    assert (values(a), values(b), trainer.optimizer.num_update) == ([0], [0], 0)
    steps(trainer, [a, b], [-1.0])
    assert (values(a), values(b)) == ([1], [1])
