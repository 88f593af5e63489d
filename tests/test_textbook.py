"""The small solver, against closed forms and against the fast engine."""

import ast
import math
from pathlib import Path

import pytest
import torch
from reference import leaf

import nddekit as nk
from nddekit import textbook


def shower(x, y, theta):
    return -theta * y


def logistic(x, y, theta):
    return theta[0] * x * (1 - theta[1] * y)


def decay(x, y, theta):
    return theta[0] * x + theta[1] * y


def planar(x, y, theta):
    return theta @ torch.tanh(x + y)


def planar_equation(theta, tau):
    (a11, a12), (a21, a22) = theta
    return nk.systems.planar_tanh(a11=a11, a12=a12, a21=a21, a22=a22, tau=tau)


# For each field: the same model for nk.solve, then θ and x0.
MODELS = {
    logistic: (lambda p, tau: nk.systems.logistic(r=p[0], a=p[1], tau=tau), [1.1, 0.9], [2.0]),
    decay: (lambda p, tau: nk.systems.decay(a=p[0], b=p[1], tau=tau), [-2.0, -2.0], [1.0]),
    planar: (planar_equation, [[-1.0, 1.0], [-0.7, -0.4]], [0.5, 1.0]),
}
LOSSES = [
    lambda x: x.square().sum(),
    lambda x: x[-1].sum(),
    lambda x: x[len(x) // 2, 0],
    lambda x: x[::37].sin().sum(),
    lambda x: x[0].prod() + x[5].square().sum(),
]


def errors(f, tau, T, dt, losses):
    """The relative errors of x, and then of the three gradients of each loss."""
    model, theta, x0 = MODELS[f]
    theta, tau, x0 = inputs = [leaf(theta), leaf(tau), leaf(x0)]
    small = textbook.solve(f, theta, tau, x0, T=T, dt=dt)
    times = torch.linspace(0, T, len(small), dtype=torch.float64)
    fast = nk.solve(model(theta, tau), x0, times, rtol=1e-10).x

    def results(x):
        each = [torch.autograd.grad(loss(x), inputs, retain_graph=True) for loss in losses]
        return [x, *(gradient for three in each for gradient in three)]

    pairs = zip(results(small), results(fast), strict=True)
    return [((got - want).norm() / want.norm().clamp(min=1e-12)).item() for got, want in pairs]


@pytest.mark.parametrize("f", MODELS)
@pytest.mark.parametrize(
    "tau", [1.0, 0.737, 0.004, 3.2], ids=["on the grid", "off it", "below dt", "beyond T"]
)
def test_gradients_are_within_one_percent_of_the_fast_engines(f, tau):
    assert max(errors(f, tau, 2.5, 0.01, LOSSES)) < 0.01


@pytest.mark.parametrize("f", [logistic, decay])
def test_so_they_are_over_the_papers_ten_time_units(f):
    assert max(errors(f, 1.003, 10.0, 0.01, LOSSES[:2])) < 0.01


def test_the_slope_in_tau_of_the_first_row_after_tau_is_only_first_order():
    # That slope is an integral over a part of one step, so its relative error is about dt·|f_x|.
    for dt, bound in [(0.01, 0.02), (0.005, 0.01)]:
        assert max(errors(decay, 0.4 * dt, dt, dt, LOSSES[1:2])) < bound


@pytest.mark.parametrize("f", [logistic, planar])
def test_the_solution_and_the_gradients_converge_at_second_order(f):
    # The delay falls a third of the way between two rows of both grids.
    coarse, fine = (errors(f, 2 / 3, 3.0, dt, LOSSES[1:2]) for dt in (0.02, 0.005))
    orders = [math.log(a / b, 4) for a, b in zip(coarse, fine, strict=True)]
    assert orders == pytest.approx([2, 2, 2, 2], abs=0.25)


@pytest.mark.parametrize(
    ("tau", "T", "expected"),
    [
        (1.0, 1.5, [-1.25, -0.5, -0.375]),  # x(T) = x0 (1 - a T + a² (T - τ)² / 2)
        (2.0, 0.5, [-0.5, 0.0, 0.5]),  # x(T) = x0 (1 - a T)
    ],
)
def test_closed_forms(tau, T, expected):
    inputs = [leaf(1.0), leaf(tau), leaf(1.0)]
    textbook.solve(shower, *inputs, T=T, dt=0.05)[-1].sum().backward()
    assert [value.grad.item() for value in inputs] == pytest.approx(expected, abs=1e-12)


def test_zero_delay_is_the_ode():
    inputs = [leaf(1.0), leaf(0.0), leaf(1.0)]
    textbook.solve(shower, *inputs, T=1.0)[-1].sum().backward()
    expected = [-1 / math.e, -1 / math.e, 1 / math.e]
    assert [value.grad.item() for value in inputs] == pytest.approx(expected, rel=1e-3)


def test_adam_learns_the_papers_logistic_experiment():
    data = textbook.solve(logistic, torch.ones(2), 1.0, 2.0, T=10.0, dt=0.1)
    theta = torch.tensor([1.75, 1.75], requires_grad=True)
    tau = torch.tensor(1.75, requires_grad=True)
    adam = torch.optim.Adam([theta, tau], lr=0.1)
    for _ in range(300):
        loss = (textbook.solve(logistic, theta, tau, 2.0, T=10.0, dt=0.1) - data).square().sum()
        if loss < 0.001:
            break
        adam.zero_grad()
        loss.backward()
        adam.step()
    assert loss < 0.001
    assert [*theta.tolist(), tau.item()] == pytest.approx([1, 1, 1], abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_and_types_follow_the_arguments(dtype):
    theta = torch.ones(1, dtype=dtype, requires_grad=True)
    tau = torch.tensor([0.5], dtype=dtype, requires_grad=True)
    x = textbook.solve(shower, theta, tau, [1, 2, 3], T=1, dt=0.1)
    x.sum().backward()
    assert (x.shape, x.dtype, x[0].tolist()) == ((11, 3), dtype, [1, 2, 3])
    assert (tau.grad.shape, tau.grad.dtype) == ((1,), dtype)


def test_tensors_in_a_list_keep_their_gradients_and_f_may_ignore_arguments():
    speed, tau = leaf(3.0), leaf(0.3)
    x = textbook.solve(lambda x, y, theta: theta[:1], [speed, 1.0], tau, 0.0, T=2.0, dt=0.5)
    x[-1].sum().backward()
    assert [x[-1].item(), speed.grad.item(), tau.grad.item()] == [6, 2, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tau": -0.1}, "tau must be one delay of 0 or more"),
        ({"tau": [1.0, 2.0]}, "tau must be one delay"),
        ({"tau": math.nan}, "tau must be finite"),
        ({"theta": None}, "theta must be a tensor or numbers"),
        ({"x0": torch.cos}, "x0 must be a tensor or numbers"),
        ({"x0": torch.ones(2, 2)}, "x0 must be one state"),
        ({"dt": 0.0}, "0 < dt ≤ T"),
        ({"T": -1.0}, "0 < dt ≤ T"),
        ({"T": math.inf}, "must be finite"),
        ({"dt": 0.3}, "does not divide"),
        ({"dt": 1e-9}, "the limit is 1,000,000"),
        ({"f": lambda x, y, theta: 1.0}, "f must return a tensor"),
        ({"f": lambda x, y, theta: torch.cat([x, y])}, r"x0's shape, \(1,\)"),
        ({"f": lambda x, y, theta: leaf(2.0) * y}, "would get no gradient"),
        ({"f": lambda x, y, theta: x**2, "T": 2.0}, r"not finite at t = 1\.0"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"f": shower, "theta": 1.0, "tau": 1.0, "x0": 1.0, "T": 1.0, "dt": 0.01}
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        textbook.solve(**arguments | change)


def test_it_is_short_and_needs_only_torch():
    source = Path(textbook.__file__).read_text(encoding="utf-8")
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name) for node in imports}
    assert modules <= {"torch", "math", "typing", "collections.abc"}
    assert len(source.splitlines()) <= 250
