"""Kinds of input that have broken other solvers. The values come from the method of steps."""

import math

import pytest
import sympy
import torch
from pytest import approx
from reference import leaf

import nddekit as nk


def end(model, history, time, **options):
    return nk.solve(model, history, [0, time], **options).x[-1].sum()


def slopes(x, *leaves):
    return [g.item() for g in torch.autograd.grad(x, leaves)]


def test_the_delay_gets_its_gradient(basic, gradient):
    tau = leaf(1.0)
    assert slopes(end(basic(tau=tau), 1.0, 1.5, gradient=gradient), tau) == approx([-0.5])


@pytest.mark.parametrize("steps", [{}, {"method": "rk4", "dt": 0.3}])
def test_a_jump_moves_with_the_delay(basic, gradient, steps):
    tau, x0, c = leaf(1.0), leaf(1.0), leaf(0.0)
    x = end(basic(tau=tau), c, 1.5, x0=x0, gradient=gradient, **steps)
    assert x.item() == approx(0.5)
    assert slopes(x, tau, x0, c) == approx([1, 0.5, -0.875])


def test_second_derivatives_raise(basic, gradient):
    tau = leaf(1.0)
    x = end(basic(tau=tau), 1.0, 1.5, gradient=gradient)
    (first,) = torch.autograd.grad(x, tau, create_graph=True)
    assert first.item() == approx(-0.5)
    with pytest.raises(NotImplementedError, match="Second derivatives"):
        torch.autograd.grad(first, tau)


def test_the_backward_pass_assumes_no_scale(basic):
    tau = leaf(0.25)
    x = end(basic(tau=tau), 1.0, 0.4)
    assert [x.item(), *slopes(x, tau)] == approx([0.61125, -0.15])


def test_a_span_shorter_than_the_delay(basic, gradient):
    a, tau = leaf(1.0), leaf(1.0)
    assert slopes(end(basic(a, tau), 1.0, 0.5, gradient=gradient), a, tau) == approx([-0.5, 0])


def test_a_captured_tensor_gets_its_gradient_once(basic, gradient):
    u = leaf(0.0)
    a = u.exp()
    a.retain_grad()
    end(basic(a), 1.0, 1.5, gradient=gradient).backward()
    assert [u.grad.item(), a.grad.item()] == approx([-1.25, -1.25])


def test_frozen_and_unused_tensors_spoil_nothing():
    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = torch.nn.Parameter(leaf(1.0), requires_grad=False)
            self.unused = torch.nn.Parameter(leaf(1.0))

        def forward(self, t, x, y):
            return -self.a * y

    @nk.equation
    def spare(t, x, a=1.0, unused=1.0, tau=1.0):
        return -a * x(t - tau)

    field, model = nk.DDE(Field(), 1.0), spare()
    model.a.requires_grad_(False)
    (end(field, 1.0, 1.5) + end(model, 1.0, 1.5)).backward()
    assert [field.delays.grad.item(), model.tau.grad.item()] == approx([-0.5, -0.5])
    assert field.field.a.grad is None and model.a.grad is None


@pytest.mark.parametrize("breakpoints", [True, False])
@pytest.mark.parametrize("method", ["heun", "rk4"])
@pytest.mark.parametrize("dt", [1, 0.25])
def test_a_lookup_exactly_at_the_initial_time(basic, method, dt, breakpoints):
    x = nk.solve(basic(), 1.0, [0, 1, 2], method=method, dt=dt, breakpoints=breakpoints).x
    assert x.flatten().tolist() == approx([1, 0, -0.5], abs=1e-14)


def test_no_silent_extrapolation(basic):
    solution = nk.solve(basic(), 1.0, [0, 3])
    assert solution(0.5).item() == approx(0.5)
    for s in (4.0, -0.5, math.nan):
        with pytest.raises(ValueError, match=r"known on \[0, 3\]"):
            solution(s)


def test_no_stale_state_after_a_change(basic):
    model = basic()
    delay = dict(model.named_parameters())["delays" if isinstance(model, nk.DDE) else "tau"]
    for tau, expected in [(0.5, -5 / 128), (2, -1), (1, -0.5)]:
        with torch.no_grad():
            delay.fill_(tau)
        assert end(model, 1.0, 2).item() == approx(expected)


def test_breakpoints_equal_but_for_rounding(kind):
    model = nk.DDE(lambda t, x, y, z: -y - z, [0.1, 0.3])
    if kind == "equation":
        model = nk.equation(lambda t, x: -x(t - 0.1) - x(t - 0.3))()
    solution = nk.solve(model, 1.0, [0, 0.3, 9])
    assert solution.x[1].item() == approx(1319 / 3000, abs=1e-12)
    assert solution.mesh.diff().min() > 1e-4


def test_a_jump_inside_the_history(basic, gradient):
    tau = leaf(1.0)
    series = nk.Series([-1, -0.3, 0], [0, 1, 1], kind="previous")
    for history in (series, lambda s: (s >= -0.3).double()):
        x = nk.solve(basic(tau=tau), history, [0, 0.7, 1], gradient=gradient).x.flatten()
        assert [*x.tolist(), *slopes(x[2], tau)] == approx([1, 1, 0.7, 1])


def test_a_zero_delay(basic, gradient):
    tau = leaf(0.0)
    x = end(basic(tau=tau), 1.0, 2, gradient=gradient)
    assert [x.item(), *slopes(x, tau)] == approx([math.exp(-2), -2 * math.exp(-2)], rel=1e-5)


@pytest.mark.parametrize("tau", [-0.1, math.nan, math.inf])
def test_an_impossible_delay(basic, tau):
    with pytest.raises(ValueError, match=rf"delay in x\(t - .*\) is {tau}.*tau"):
        end(basic(tau=tau), 1.0, 2)


def test_a_delay_shorter_than_a_fixed_step(basic):
    t = torch.linspace(0, 3, 7, dtype=torch.float64)
    model = basic(math.exp(-0.001), 0.001)
    x = nk.solve(model, lambda s: torch.exp(-s), t, method="rk4", dt=0.1).x.flatten()
    assert x.tolist() == approx(torch.exp(-t).tolist(), abs=1e-6)


def test_blow_up(kind):
    model = nk.DDE(lambda t, x, y: x**2 * y, 2.0)
    if kind == "equation":
        model = nk.equation(lambda t, x: x(t) ** 2 * x(t - 2))()
    with pytest.raises(nk.SolveError, match=r"near t = 1:.*blows up") as caught:
        end(model, 1.0, 2)
    assert caught.value.time == approx(1, abs=1e-6)


@pytest.mark.parametrize("form", ["input", "Max", "clamp", "series in a field"])
def test_a_delay_on_an_input(form, gradient):
    d, ramp, inputs = leaf(0.5), nk.Series([0, 2], [0, 2]), None
    if form == "input":
        model = nk.equation(inputs=["u"])(lambda t, x, u, d=1.0: u(t - d))(d=d)
        inputs = {"u": ramp}
    elif form == "Max":
        model = nk.equation(lambda t, x, d=1.0: sympy.Max(t - d, 0))(d=d)
    else:
        model = nk.DDE(lambda t, x: (t - d).clamp(min=0) if form == "clamp" else ramp(t - d))
    x = end(model, 0.0, 2, inputs=inputs, gradient=gradient)
    assert [x.item(), *slopes(x, d)] == approx([1.125, -1.5], rel=1e-5)


@pytest.mark.parametrize("kind", ["equation", "dde"])
def test_a_refined_sweep_stays_in_phase_with_a_long_oscillation(kind):
    """The mean square hardly depends on the phase, so its gradient is a sum that cancels."""
    t = torch.linspace(0, 2000 if kind == "equation" else 400, 20_001, dtype=torch.float64)

    def loss(model, **options):
        return nk.solve(model, [0.5], t, **options).x.square().mean()

    up, down = (loss(nk.systems.logistic(tau=1.9 + h), rtol=1e-12) for h in (1e-6, -1e-6))
    tau = leaf(1.9)
    field = nk.DDE(lambda t, x, y: x * (1 - y), tau)
    model = nk.systems.logistic(tau=tau) if kind == "equation" else field
    assert slopes(loss(model), tau) == approx([(up - down).item() / 2e-6], rel=2e-5)


@pytest.mark.parametrize(
    ("rate", "span", "rest"), [(5, 20, 0), (1, 100, 0), (50, 10, 0), (5, 10, 1)]
)
def test_the_gradient_at_rest_over_many_relaxation_times(kind, rate, span, rest):
    a = leaf(float(rate * rest))
    model = nk.DDE(lambda t, x: a - rate * x)
    if kind == "equation":
        model = nk.equation(lambda t, x, a=0.0: a - rate * x(t))(a=a)
    assert slopes(end(model, float(rest), span), a) == approx([1 / rate], rel=1e-4)
