"""Corners of views, moves and Functions in which a gradient could go wrong without a sign."""

import pytest

import opreg
from opreg import autograd, np
from opreg.core import registry


def attached(values):
    x = np.asarray(values, dtype="float32")
    x.attach_grad()
    return x


@pytest.mark.parametrize("hold", [lambda x: (x,), lambda x: [x], lambda x: {0: x}])
def test_a_function_keeps_arrays_in_containers_as_they_were(hold):
    class Square(autograd.Function):
        def forward(self, x):
            self.held, self.count = hold(x), 1
            return x * x

        def backward(self, grad):
            return 2 * grad * self.held[0]

    x, square = attached([3]), Square()
    with autograd.record():
        y = square(x)
    x[:] = 100
    y.backward()
    assert (x.grad.item(), square.count) == (6, 1)


def test_a_function_tells_apart_inputs_that_share_their_values():
    class Product(autograd.Function):
        def forward(self, a, b):
            self.save_for_backward(a, b)
            return a * b

        def backward(self, grad):
            a, b = self.saved_tensors
            return grad * b, grad * a

    x = attached([3])
    with autograd.record():
        slope = autograd.grad(Product()(x.detach(), x), x, create_graph=True)
    assert (slope.item(), autograd.grad(slope, x).item()) == (3, 0)


def test_attaching_again_after_a_recorded_write_follows_the_new_values():
    x, w = attached([1, 2]), attached([5])
    with autograd.record():
        x[:1] = w
        x.attach_grad()
        y = x * x
    y.backward()
    assert (x.grad.tolist(), w.grad.item()) == ([10, 4], 10)


def test_a_view_from_before_attaching_stays_off_the_tape():
    w = np.ones((1, 1))
    view = w.T
    w.attach_grad()
    for step in range(2, 5):
        w += 1
        with autograd.record():
            y = view * w
        y.backward()
        assert w.grad.item() == step


def test_the_gradient_for_a_view_that_was_written_to():
    x = attached([1, 2])
    with autograd.record():
        table = np.zeros(4).reshape(2, 2)
        table[0] = x
        y = table[0] * table[0]
    of_table, of_x = autograd.grad(y, [table, x])
    assert (of_table.tolist(), of_x.tolist()) == ([[2, 4], [0, 0]], [2, 4])


def test_a_gradient_is_moved_once_however_often_its_array_is(monkeypatch):
    moves = []
    backend = registry.backend_of(opreg.cpu())
    monkeypatch.setattr(backend, "copy_to_device", lambda x, to: moves.append(x.item()) or x)
    x = attached([1])
    x.grad[:] = 7
    for device in range(1, 4):
        x = x.as_in_context(opreg.cpu(device))
    assert moves == [1, 1, 1]
    assert (x.grad.item(), x.grad.context, moves[3:]) == (7, opreg.cpu(3), [7])


def test_writing_at_a_position_held_in_an_array():
    x = np.zeros((3, 2))
    x[np.asarray(-1), np.asarray(1, dtype="uint8")] = 4
    assert x.tolist() == [[0, 0], [0, 0], [0, 4]]
    with pytest.raises(IndexError, match="out of range"):
        x[np.asarray(3)] = 1


def test_an_attached_view_follows_a_recorded_write_to_its_base():
    x, w = attached([[1], [2]]), attached([1])
    with autograd.record():
        base = x * 1
        view = base[0]
        view.attach_grad()
        y = view * 5
        base[0] = w * 3
        y = y + view * view
    y.backward()
    assert (x.grad.tolist(), w.grad.item(), view.grad.item()) == ([[5], [0]], 18, 11)


def test_variables_that_share_a_gradient_array_add_up():
    a, b, shared = np.ones(1), np.ones(1), np.ones(1)
    autograd.mark_variables([a, b], [shared, shared], "add")
    with autograd.record():
        y = a * 2 + b * 3
    y.backward()
    assert shared.item() == 6


def test_one_element_serves_where_mxnet_has_no_0_d_array():
    x, one = np.ones(2), np.ones(1)
    x.attach_grad(stype="default")
    with autograd.record():
        total = x.sum()
        total *= one * 2
    total.backward(one * 3)
    assert (total.shape, total.item(), x.grad.tolist()) == ((), 4, [6, 6])
    with pytest.raises(opreg.errors.ArgumentError, match="row_sparse"):
        x.attach_grad(stype="row_sparse")


def test_a_kernel_for_a_device_type_is_refused():
    with pytest.raises(opreg.errors.DeclarationError, match="cpu_numpy"):
        opreg.composite("twice")(lambda x: x * 2).kernel("cpu")


def test_an_array_that_is_wholly_overwritten_has_a_place_of_its_own_on_the_tape():
    x, y = attached([1]), np.zeros(1)
    view = y[:]
    with autograd.record():
        y[...] = x
        total = view * 2 + x * 5
    assert [g.item() for g in autograd.grad(total, [x, y])] == [7, 2]
