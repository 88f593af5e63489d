"""A state that has decayed for good is let go, and one that may matter again is not."""

import numpy as np
import pytest
from pytest import approx

import nddekit as nk
from nddekit.engine.fading import FADING

pytestmark = pytest.mark.filterwarnings("error")
KE = 0.1


@nk.equation(inputs=["dose"])
def oral(t, gut, C, dose, ka=30.0, tau=1.3):
    return dose(t) - ka * gut(t), ka * gut(t - tau) - KE * C(t)


@nk.equation(inputs=["dose"])
def followed(t, gut, C, dose, ka=30.0, tau=1.3, boost=0.0):
    """The same, but for all that the solver knows C might turn the gut's decay into growth."""
    return dose(t) - (ka - boost * C(t)) * gut(t), ka * gut(t - tau) - KE * C(t)


def daily(model, days, t=None, **options):
    inputs = {"dose": nk.Impulses(24.0 * np.arange(days), 100.0)}
    return nk.solve(model, 0.0, [0, 24 * days - 1] if t is None else t, inputs=inputs, **options)


def trough(ka, days):
    """C at the end of `daily`. Its derivative in tau is KE times this."""
    return 100 * ka / (ka - KE) * np.exp(-KE * (23 - 1.3 + 24 * np.arange(days))).sum()


@pytest.mark.parametrize("ka", [30, 300, 500, 1e3, 3e3, 1e4])
@pytest.mark.parametrize("days", [1, 10])
@pytest.mark.parametrize("equation", [oral, followed])
def test_the_gradient_in_the_delay_of_a_fast_absorption(equation, days, ka):
    model = equation(ka=ka)
    C = daily(model, days).x[-1, 1]
    C.backward()
    assert C.item() == approx(trough(ka, days), rel=1e-6)
    assert model.tau.grad.item() == approx(KE * trough(ka, days), rel=1e-4)


def test_two_years_of_doses_take_a_few_hundred_steps_each():
    solution = daily(oral(), 730)
    assert solution.x[-1, 1].item() == approx(trough(30, 730), rel=1e-6)
    assert solution.steps < 400 * 730


def test_the_decay_is_right_over_twenty_decades():
    hours = np.linspace(0, 20 * np.log(10) / 30, 50)
    gut = daily(oral(), 3, np.r_[0, 48 + hours]).x[1:, 0]
    assert gut.tolist() == approx(100 * np.exp(-30 * hours), rel=1e-4, abs=0)


def test_a_lone_state_is_followed_all_the_way_until_it_has_come_back():
    @nk.equation(inputs=["dose"])
    def bolus(t, C, dose):
        return dose(t) - 20 * C(t)

    assert daily(bolus(), 1).x[-1].item() == approx(100 * np.exp(-460), rel=1e-3, abs=0)
    assert daily(bolus(), 100).steps < 400 * 100


def test_a_state_that_feeds_a_crashed_one_is_followed():
    """N dives to 1e-98 and recovers: N = e^(t² - 30 t) (1 + ∫ e^(-s²) ds)."""

    @nk.equation
    def seeded(t, g, N, clock):
        return -30 * g(t), (2 * t - 30) * N(t) + g(t), 1

    N = nk.solve(seeded(), [1, 1, 0], [0, 30]).x[-1, 1]
    assert N.item() == approx(1 + np.sqrt(np.pi) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("reader", "fades"),
    [
        (lambda t, g, y: g(t - 1) - y(t) / (1 + y(t)), True),
        (lambda t, g, y: 1 - y(t) * (1 + 2 * g(t) / (3 + g(t))), True),
        (lambda t, g, y: nk.average(lambda s: g(t - s), nk.Gamma(1, 2)) - y(t), True),
        (lambda t, g, y: np.log(g(t)), False),
        (lambda t, g, y: 1 / g(t), False),
        (lambda t, g, y: g(t) ** 0.01, False),
        (lambda t, g, y: 1.0 * (g(t) > 0), False),
        (lambda t, g, y: np.exp(30 * t) * g(t), False),
        (lambda t, g, y: g(t) / y(t), False),
        (lambda t, g, y: g(t) / g(t - 1), False),
        (lambda t, g, y: g(t / 2), False),
        (lambda t, g, y: nk.average(lambda s: np.log(g(t - s)), nk.Uniform(0, 1)), False),
    ],
)
def test_a_state_fades_only_if_nothing_depends_on_its_tiny_values(reader, fades):
    model = nk.equation(lambda t, g, y: (-30 * g(t), reader(t, g, y)))()
    assert (model.equation.compiled.roles[:1] == [FADING]) == fades


def test_too_many_steps_get_advice_that_applies():
    with pytest.raises(nk.SolveError, match="give atol") as caught:
        daily(followed(), 10, max_steps=15000)
    assert "nk.equation" not in str(caught.value)
    assert daily(followed(), 10, max_steps=15000, atol=1e-9).x[-1, 1].item() == approx(
        trough(30, 10)
    )
    with pytest.raises(nk.SolveError, match=r"raise max_steps\.$") as caught:
        daily(oral(ka=0.2), 10, max_steps=50)
    assert "atol" not in str(caught.value)
