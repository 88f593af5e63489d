"""Roots whose base passes through zero, where their slope is infinite."""

import numpy as np
import pytest
import torch
from pytest import approx

import nddekit as nk
from nddekit.models.pieces import Past
from nddekit.solver.simulator import Simulator

pytestmark = pytest.mark.filterwarnings("error")
ROOTS = {
    "cbrt": (np.cbrt, 1 / 3),
    "sign": (lambda y: np.sign(y) * abs(y) ** 0.1, 0.1),
    "where": (lambda y: np.where(y > 0, y**0.4, -((-y) ** 0.4)), 0.4),
}
END = 1.9


def relay(root):
    return nk.equation(lambda t, x, a=1.2, tau=1.0: -a * root(x(t - tau)))


def exact(p, history, a=1.2, tau=1.0):
    """x(END) and its gradient in a and tau. Until tau, x is a line that passes through zero."""
    a, tau = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (a, tau))
    speed = a * history**p
    read = (history - speed * (END - tau)).abs()
    x = history - speed * tau - a * (history ** (p + 1) - read ** (p + 1)) / (p + 1) / speed
    return [x.item(), *map(float, torch.autograd.grad(x, (a, tau)))]


def solved(model, history, end=END, **options):
    x = nk.solve(model, history, [0, end], **options).x[-1]
    x.backward()
    return [x.item(), model.a.grad.item(), model.tau.grad.item()]


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.parametrize("history", [0.2, 0.5, 0.77])
def test_a_delayed_root_through_zero(name, history):
    root, p = ROOTS[name]
    assert solved(relay(root)(), history) == approx(exact(p, history), rel=1e-4, abs=1e-5)


def test_forward_sensitivities():
    past = Past.constant(np.array([[0.5], [0], [0]]), 0.0)
    lanes = Simulator(relay(np.cbrt), [0, END]).tangents([1.2, 1.0], past, np.eye(2))
    assert lanes[0, -1, :, 0] == approx(exact(1 / 3, 0.5), rel=1e-4)


@pytest.mark.parametrize(("method", "error"), [("rk4", 1e-3), ("euler", 0.3)])
def test_fixed_steps(method, error):
    """The gradient of Euler's steps converges only like the cube root of dt."""
    found = solved(relay(np.cbrt)(), 0.5, method=method, dt=1e-3)
    assert found == approx(exact(1 / 3, 0.5), abs=error)


@pytest.mark.parametrize(("history", "end"), [(1.0, 3.3), (0.5, 50), (0.5, 200)])
def test_passages_that_fall_on_breakpoints(history, end):
    """Stretching time by s turns a into a / s and tau into s tau, which ties the derivatives."""
    model = relay(np.cbrt)(a=1.0)
    _, by_a, by_tau = solved(model, history, end)
    read = nk.solve(model, history, [0, end - 1], rtol=1e-10).x[-1].item()
    assert by_a - by_tau == approx(-end * np.cbrt(read), rel=1e-4)


def test_a_root_of_the_time():
    model = nk.equation(lambda t, x, a=1.0, tau=1.0: a * np.cbrt(t - tau))()
    area = 0.75 * (2 ** (4 / 3) - 1)
    assert solved(model, 0.0, 3) == approx([area, area, -1 - np.cbrt(2)], rel=1e-5)


def test_what_cannot_differentiate_a_passage_says_so():
    with pytest.raises(nk.SolveError, match="passes through zero"):
        solved(relay(np.cbrt)(), 0.5, gradient="backprop")
    tau = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    field = nk.DDE(lambda t, x, y: -1.2 * y.sign() * y.abs() ** (1 / 3), tau)
    x = nk.solve(field, 0.5, [0, END]).x[-1]
    assert x.item() == approx(exact(1 / 3, 0.5)[0], rel=1e-5)
    with pytest.raises(nk.SolveError, match="infinite slope"):
        x.backward()
