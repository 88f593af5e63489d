"""Each state is held to its own size, whatever its units and those of the others."""

import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expn
from scipy.stats import gamma

import nddekit as nk

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def end(model, history, span, **options):
    return nk.solve(model, history, [0, span], **options).x[-1]


@nk.equation
def mixed(t, cells, x, v, late, a=1.0, b=1.0, c=1.0, d=1.0, tau=0.7):
    """Slow growth beside a forced oscillator and its slow echo, in the units a, b, c and d."""
    push = sympy.sin(2 * t) ** 6 - x(t - tau) / b - v(t) / c
    return 0.01 * cells(t), b * v(t) / c, c * push, d * (x(t) / b) ** 2


@quick
@given(st.lists(st.floats(-12, 12), min_size=4, max_size=4), st.booleans())
def test_rescaled_twins_agree_in_value_and_gradient(exponents, at_rest):
    def solved(units, **options):
        model = mixed(**dict(zip("abcd", units.tolist(), strict=True)))
        start = units * torch.tensor([1.0, 0.0 if at_rest else 1.0, 0.0, 0.0])
        x = end(model, start, 60, **options) / units
        return [*x.tolist(), torch.autograd.grad(x[1], model.tau)[0].item()]

    exact = solved(torch.ones(4).double(), rtol=1e-11)
    assert solved(10 ** torch.tensor(exponents).double()) == approx(exact, rel=2e-5, abs=2e-5)


@pytest.mark.parametrize(
    ("dtype", "large", "small", "error"),
    [(torch.float64, 1e9, 1e-6, 1e-4), (torch.float32, 1e2, 1e-2, 1e-2)],
)
def test_a_small_state_in_a_field(dtype, large, small, error):
    model = nk.DDE(lambda t, x: torch.stack([0 * x[0], x[2], -x[1]]))
    x = end(model, torch.tensor([large, small, 0.0], dtype=dtype), 100)
    assert x[1].item() / small == approx(math.cos(100), abs=error)


def test_a_small_state_from_rest_in_a_field():
    model = nk.DDE(lambda t, x: torch.stack([0 * x[0], x[2], 1e-9 - x[1]]))
    assert end(model, [1e9, 0, 0], 50)[1].item() / 1e-9 == approx(1 - math.cos(50), abs=1e-4)


def test_atol_may_be_given_for_each_state(kind):
    model = nk.DDE(lambda t, x: torch.stack([0 * x[0], x[2], -x[1]]))
    if kind == "equation":
        model = nk.equation(lambda t, big, x, v: (0, v(t), -x(t)))()
    x = end(model, [1e9, 1e-6, 0], 20, atol=[1.0, 1e-14, 1e-14])
    assert x[1].item() / 1e-6 == approx(math.cos(20), abs=1e-5)
    with pytest.raises(ValueError, match="one for each state"):
        end(model, [1e9, 1e-6, 0], 20, atol=[1.0, 1e-14])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rtol", [1e-7, 1e-6, 1e-5])
def test_a_deep_crash_at_any_tolerance(rtol, sign):
    in_logs = nk.equation(lambda t, y: 1 - sympy.exp(y(t - 4)))()
    t = np.linspace(0, 150, 1501)
    exact = nk.solve(in_logs, math.log(0.5), t, rtol=1e-11).x.exp()
    x = nk.solve(nk.systems.logistic(a=sign, tau=4.0), sign * 0.5, t, rtol=rtol).x
    assert (sign * x - exact).abs().max() < 1e5 * rtol  # the peak is 20


@pytest.mark.parametrize(
    ("rate", "area"),
    [
        (lambda t: t**6, 10**7 / 7),
        (lambda t: sympy.sqrt(t), 10**1.5 / 1.5),
        (lambda t: sympy.Max(t - 3, 0) ** 7.5, 7**8.5 / 8.5),
        (lambda t: 1 - sympy.cos(t), 10 - math.sin(10)),
        (lambda t: sympy.exp(-1 / t), 10 * expn(2, 0.1)),
    ],
)
@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e20])
def test_a_start_from_rest(rate, area, unit):
    model = nk.equation(lambda t, x: unit * rate(t))()
    assert end(model, 0.0, 10).item() / unit == approx(area, rel=1e-6)


def test_a_tiny_state_that_is_suddenly_driven():
    model = nk.equation(lambda t, x: sympy.sqrt(sympy.Max(t - 1, 0)))()
    assert end(model, 1e-200, 2).item() == approx(2 / 3, rel=1e-6)


@pytest.mark.parametrize("eps", [1e-4, 1e-5, 1e-6])
def test_an_onset_that_is_almost_singular(eps):
    def body(t, x, a):
        return 1, np.where(t < 35, 0, (x(t) + eps) / (x(a(t)) + eps))

    exact = math.sqrt(eps**2 + 25 * (95 + 2 * eps)) - eps
    assert end(nk.equation(body)(), 0.0, 60)[1].item() == approx(exact, rel=1e-5)


def test_a_pole_is_not_stepped_across():
    with pytest.raises(nk.SolveError, match="near t = 1:"):
        end(nk.equation(lambda t, x: 1 / (1 - t))(), 1.0, 2)


def test_a_long_chain_from_rest_is_cheap():
    def chain(t, x):
        return torch.cat([torch.ones(1), x[:-1]]) - x

    solution = nk.solve(nk.DDE(chain), [0.0] * 30, [0, 30])
    assert solution.x[-1].tolist() == approx(gamma.cdf(30, np.arange(1, 31)), rel=1e-5)
    assert solution.steps < 400


def test_a_failure_from_rest_is_not_called_a_blow_up():
    with pytest.raises(nk.SolveError, match="not finite"):
        end(nk.equation(lambda t, x: sympy.sqrt(2 - t))(), 0.0, 3)
    with pytest.raises(nk.SolveError, match="blows up"):
        end(nk.equation(lambda t, x: 1 + x(t) ** 2)(), 0.0, 3)


def test_a_state_that_is_only_rounding_costs_little():
    @nk.equation
    def cancelling(t, x, nothing):
        return -x(t - 1.6), sympy.sin(x(t)) ** 2 + sympy.cos(x(t)) ** 2 - 1

    solution = nk.solve(cancelling(), [1.0, 0.0], [0, 200])
    assert solution.steps < 3000
    assert abs(solution.x[-1, 1]) < 1e-12


def test_a_state_that_is_the_difference_of_two_routes_costs_little(kind):
    model = nk.DDE(lambda t, x, y: torch.stack([-y[0], x[0] - y[0]]), 0.0)
    if kind == "equation":
        model = nk.equation(lambda t, x, gap, tau=0.0: (-x(t - tau), x(t) - x(t - tau)))()
    solution = nk.solve(model, [1.0, 0.0], [0, 1])
    assert solution.x[-1].tolist() == approx([1 / math.e, 0], abs=1e-9)
    assert solution.steps < 400


@pytest.mark.parametrize("push", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("kind", ["equation", "field"])
def test_a_small_push_from_an_unstable_equilibrium_grows(push, kind):
    """y' = -a y(t - 1) with the history 1 is the sum of (-a)^k (t - k + 1)^k / k!."""
    a, span = sympy.Rational(9, 5), 100
    unit = float(sum((-a * (span - k + 1)) ** k / sympy.factorial(k) for k in range(span + 1)))
    if kind == "field":
        room = nk.DDE(lambda t, x, y: -1.8 * (y - 300), 1.0)
    else:
        room = nk.equation(lambda t, x: -1.8 * (x(t - 1) - 300))()
    history = torch.tensor([300 + push], dtype=torch.float64)
    assert end(room, history, span).item() - 300 == approx(push * unit, rel=2e-3)
