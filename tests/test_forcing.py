"""What depends on time is resolved on its own scale, whatever the span."""

import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from reference import leaf
from scipy.special import beta, ive

import nddekit as nk

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
TURN = 2 * sympy.pi


def end(model, history, span, **options):
    return nk.solve(model, history, [0, span], **options).x[-1]


FORCINGS = {
    "an hour a day": (
        lambda t: sympy.Heaviside(sympy.sin(TURN * t) - 0.99),
        100,
        100 * math.acos(0.99) / math.pi,
    ),
    "a minute a day": (
        lambda t: sympy.Heaviside(sympy.sin(TURN * t) - 0.999998),
        30,
        30 * math.acos(0.999998) / math.pi,
    ),
    "a daily hump": (lambda t: sympy.exp(50 * (sympy.cos(TURN * t) - 1)), 365, 365 * ive(0, 50)),
    "in time with the steps": (lambda t: 1 - sympy.cos(TURN * t), 4500, 4500),
    "a triangle": (lambda t: sympy.Max(0, 1 - sympy.Abs(t - 23.2) / 0.1), 365, 0.1),
    "a high power": (lambda t: sympy.sin(sympy.pi * t) ** 2000, 50, 50 * beta(1000.5, 0.5) / np.pi),
    "half an hour by the clock": (lambda t: sympy.Heaviside(0.5 - t % 24), 2400, 50),
    "a rise and a fall": (lambda t: sympy.exp(-100 * t) - sympy.exp(-200 * t), 1e6, 0.005),
}


@pytest.mark.parametrize("name", FORCINGS)
def test_a_forcing_is_integrated(name):
    forcing, span, area = FORCINGS[name]
    assert end(nk.equation(lambda t, x: forcing(t))(), 0.0, span).item() == approx(area, rel=3e-5)


# Each has its centre at u = 0, with its area beside it.
PULSES = [
    (lambda u: sympy.exp(-(u**2)), math.sqrt(math.pi)),
    (lambda u: 1 / (1 + u**2) ** 2, math.pi / 2),
    (lambda u: 1 / sympy.cosh(u) ** 2, 2),
    (lambda u: sympy.tanh(u + 1) - sympy.tanh(u - 1), 4),
    (lambda u: 2 ** -(u**2), math.sqrt(math.pi / math.log(2))),
    (lambda u: sympy.Piecewise((1, u**2 < 1), (0, True)), 2),
    (lambda u: sympy.Max(0, 1 - u**2) ** 6, beta(0.5, 7)),
    (lambda u: sympy.exp(-sympy.Abs(u)), 2),
]


@pytest.mark.parametrize(("shape", "area"), PULSES)
@pytest.mark.parametrize("clock", ["t", "a state"])
def test_a_pulse_is_seen_wherever_it_lies_and_however_narrow(shape, area, clock):
    def body(t, x, c, centre=1.0, width=1.0, ground=0.0):
        return shape(((t if clock == "t" else c(t)) - centre) / width) / width + ground, 1

    rng = np.random.default_rng(0)
    centre, width = rng.uniform(100, 900, 40), 10 ** rng.uniform(-3, -0.5, 40)
    ground = rng.choice([0, 1e-3], 40)
    x = end(nk.equation(body)(centre=centre, width=width, ground=ground), 0.0, 1000)
    assert x[:, 0].tolist() == approx(area + 1000 * ground, rel=1e-5)


def test_a_switch_on_a_state_that_barely_gets_there():
    model = nk.equation(lambda t, x, v, on, c=0.5: (v(t), -x(t), sympy.Heaviside(x(t) - c)))
    c = leaf(0.9999)
    on = end(model(c=c), [0.0, 1.0, 0.0], 20 * math.pi, rtol=1e-10)[2]
    on.backward()
    assert on.item() == approx(20 * math.acos(0.9999), rel=1e-4)
    assert c.grad.item() == approx(-20 / math.sqrt(1 - 0.9999**2), rel=1e-3)


@pytest.mark.parametrize("method", ["euler", "heun", "rk4"])
def test_fixed_steps_stop_on_a_switch_too(method):
    model = nk.equation(lambda t, x: 1 + sympy.Heaviside(x(t) - 0.55))()
    assert end(model, 0.0, 1, method=method, dt=0.25).item() == approx(1.45)


@quick
@given(st.floats(0.02, 0.98), st.floats(-3.5, -1.5))
def test_a_bump_in_the_history_is_integrated(place, exponent):
    width = 10**exponent

    def history(s):
        return torch.exp(-(((s + 10 * place) / width) ** 2))

    x = end(nk.systems.decay(a=0.0, b=1.0, tau=10.0), history, 10)
    assert x.item() == approx(width * math.sqrt(math.pi), rel=1e-5)


def test_a_field_sees_a_bump_in_the_history():
    x = end(nk.DDE(lambda t, x, y: y, 10.0), lambda s: torch.exp(-100 * (s + 3.013) ** 2), 10)
    assert x.item() == approx(0.1 * math.sqrt(math.pi), rel=1e-5)


def test_a_pulse_is_seen_again_one_delay_later():
    @nk.equation
    def echo(t, x, y, centre=1.0):
        u = (t - centre) / 0.01
        return -2 * u * sympy.exp(-(u**2)) / 0.01, x(t - 300)  # x is exp(-u²)

    x = end(echo(centre=np.linspace(50, 250, 11)), 0.0, 1000, rtol=1e-9)
    assert x[:, 1].tolist() == approx([0.01 * math.sqrt(math.pi)] * 11, rel=1e-4)


@pytest.mark.parametrize(
    ("forcing", "span", "slope"),
    [
        (lambda t, p: (t - 400) * (t - 400 - p / 500) * (t - 900) > 0, [0, 800], 1 / 500),
        (lambda t, p: t % 1000 < p, [1.7e12, 1.7e12 + 100_500], 101),
    ],
)
def test_the_gradient_in_the_length_of_a_window(forcing, span, slope):
    model = nk.equation(lambda t, x, p=5.0: 1.0 * forcing(t, p))()
    nk.solve(model, 1.0, span).x[-1].backward()
    assert model.p.grad.item() == approx(slope, rel=1e-4)


@pytest.mark.parametrize(
    ("body", "start", "span", "exact"),
    [
        (lambda t, x: np.exp(-((t / 3600) ** 100)), 0.0, 7200, 3600 * math.gamma(1.01)),
        (lambda t, x: np.exp(-((t / 3600.0) ** 100)), 0.0, 7200, 3600 * math.gamma(1.01)),
        (lambda t, x: 1e9 / (1 + (x(t - 5) / 1e9) ** 40), 1e9, 2, 2e9),
        (lambda t, x, K=1e-9: K / (1 + (x(t - 5) / K) ** 40), 1e-9, 2, 2e-9),
        (lambda t, x: np.interp(t, [1, 2], [3, 5], left=0, right=1), 0.0, 4, 6),
        (lambda t, x: np.interp(t, [1, 2], [3, 5], period=2), 0.0, 4, 16),
    ],
)
def test_steep_powers_and_tables(body, start, span, exact):
    assert end(nk.equation(body)(), start, span).item() == approx(exact, rel=1e-6, abs=0)


def test_the_tail_of_a_pulse_from_rest_is_not_followed_from_underflow():
    solution = nk.solve(nk.DDE(lambda t, x: torch.exp(-(((t - 613.7) / 0.05) ** 2))), 0.0, [0, 1e3])
    assert solution.x[-1].item() == approx(0.05 * math.sqrt(math.pi), rel=1e-5)
    assert solution.steps < 600


@pytest.mark.parametrize(
    ("body", "slope"),
    [
        (lambda t, x, p=0.7318: np.sqrt(np.maximum(p - t, 0)), math.sqrt(0.7318)),
        (lambda t, x, p=0.7318: np.where(t < p, np.sqrt(p - t), 0), math.sqrt(0.7318)),
        (lambda t, x, p=1.0: np.sqrt(np.maximum(t - p, 0)), -1),
    ],
)
def test_the_gradient_of_a_root_that_reaches_zero(body, slope):
    model = nk.equation(body)()
    nk.solve(model, 1.0, [0, 2]).x[-1].backward()
    assert model.p.grad.item() == approx(slope, rel=1e-4)


@pytest.mark.parametrize("further", [0, 1], ids=["from its end", "from within"])
@pytest.mark.parametrize("nudge", [-1e-16, 0, 2e-16, 3e-13, 1e-10])
def test_continuing_within_rounding_of_a_jump(nudge, further):
    model = nk.equation(lambda t, u, z, tau=0.5, c=0.5: (1, 1.0 * (u(t - tau) >= c)))()
    first = nk.solve(model, 0.0, [0, 1 + nudge + further])
    nk.solve(model, first, [1 + nudge, 3]).x[-1, 1].backward()
    assert [model.c.grad.item(), model.tau.grad.item()] == approx([-1, -1], rel=1e-4)


@pytest.mark.parametrize(("start", "width"), [(5, 0.2), (100, 0.1), (700, 0.01)])
def test_exponentials_of_a_time_far_from_zero(start, width):
    @nk.equation
    def pulses(t, guarded, gated):
        u = (t - start) / width
        return np.where(t > start, u * np.exp(-u), 0), 1 / (1 + np.exp(-u)) / (1 + np.exp(u))

    assert end(pulses(), 0.0, 1000).tolist() == approx([width, width], rel=1e-6)


@nk.equation
def rooted(t, x, total, n=0.3, tau=0.7):
    return 1, x(t - tau) ** n


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [0.3, 0.1])
@pytest.mark.parametrize("as_field", [False, True])
def test_the_gradient_in_the_delay_of_a_root_that_starts_from_rest(n, as_field):
    # x = t, and the total is (t - τ)^(n + 1) / (n + 1).
    tau = leaf(0.7)
    field = nk.DDE(lambda t, x, y: torch.stack([1 + 0 * x[0], y[0] ** n]), tau)
    nk.solve(field if as_field else rooted(n=n, tau=tau), [0.0, 0.0], [0, 2]).x[-1, 1].backward()
    assert tau.grad.item() == approx(-(1.3**n), rel=2e-5)
