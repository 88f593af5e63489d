"""Jumps that fall at one instant, as round numbers make them, each with a time of its own."""

from math import comb

import numpy as np
import pytest
from pytest import approx
from scipy.integrate import quad
from scipy.stats import gamma

import nddekit as nk

SPAN = 8.0
ONE_DOSE = {"dose": nk.Impulses([0.0], 1.0)}


def gradient(model, history, span, state=-1, **options):
    nk.solve(model, history, [0, span], **options).x[-1, state].backward()
    return {name: value.grad.item() for name, value in model.named_parameters()}


def uniform_mass(lag):
    return np.clip((lag - 1) / 2, 0, 1)


def gamma_mass(lag):
    return gamma.cdf(lag, 2.5, scale=2 / 2.5)


# Each way to read the past, and the share of its weight that lies within a lag
READINGS = {
    "sharp": (lambda read: read(2.0), lambda lag: float(lag > 2)),
    "window": (lambda read: nk.average(read, nk.Uniform(1, 3)), uniform_mass),
    "gamma": (lambda read: nk.average(read, nk.Gamma(2, 2.5)), gamma_mass),
    "gamma by panels": (
        lambda read: nk.average(lambda s: read(s) * (s < 50), nk.Gamma(2, 2.5)),
        gamma_mass,
    ),
}


@pytest.mark.parametrize("name", READINGS)
def test_two_doses_that_one_delay_reads(name):
    reading, mass = READINGS[name]

    @nk.equation(inputs=["dose"])
    def drugs(t, a, b, effect, dose, first=0.5, second=0.5):
        total = reading(lambda s: a(t - s) + b(t - s) ** 2)
        return dose(t - first) - a(t), dose(t - second) - 0.3 * b(t), total

    def effect_of(rate, lag):
        left = SPAN - lag
        edges = [left - 3, left - 2, left - 1]
        return quad(lambda u: np.exp(-rate * u) * mass(left - u), 0, left, points=edges)[0]

    found = gradient(drugs(), [0, 0, 0], SPAN, inputs=ONE_DOSE)
    for lag, rate in {"first": 1.0, "second": 0.6}.items():
        slope = (effect_of(rate, 0.501) - effect_of(rate, 0.499)) / 0.002
        assert found[lag] == approx(slope, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("way", ["adjoint", "backprop"])
@pytest.mark.parametrize("amount", [2.0, -0.4, -1.0])
def test_two_doses_into_one_state(amount, way):
    @nk.equation(inputs=["dose"])
    def drug(t, a, effect, dose, first=0.5, second=0.5):
        return dose(t - first) + amount * dose(t - second) - a(t), a(t - 2)

    found = gradient(drug(), [0, 0], 4.0, inputs=ONE_DOSE, gradient=way)
    assert found["first"] == approx(-np.exp(-1.5), rel=1e-4)
    assert found["second"] == approx(-amount * np.exp(-1.5), rel=1e-4)


def test_two_thresholds_that_share_a_delay():
    @nk.equation(inputs=["dose"])
    def drugs(t, a, b, effect, dose, first=0.5, second=0.5):
        on = 1.0 * (a(t - 2) > 0.5) + 3.0 * (b(t - 2) > 0.5)
        return dose(t - first), dose(t - second), on

    found = gradient(drugs(), [0, 0, 0], SPAN, inputs=ONE_DOSE)
    assert found == approx({"first": -1.0, "second": -3.0})


def test_two_neurons_that_fire_together():
    @nk.equation
    def pair(t, u, v, drive_u=1.5, drive_v=1.5, to_v=0.5, to_u=0.5):
        return (
            drive_u - u(t) - u(t) * nk.crossing(u(t) - 1) + 0.6 * nk.crossing(v(t - to_u) - 1),
            drive_v - v(t) - v(t) * nk.crossing(v(t) - 1) + 0.6 * nk.crossing(u(t - to_v) - 1),
        )

    # u fires at log(I / (I - 1)). That makes v fire, which resets u for the last time.
    decay = np.exp(-(2.4 - np.log(3) - 1))
    by_time = -1.5 * decay
    by_drive = 1 - decay + by_time * (1 / 1.5 - 1 / 0.5)
    expected = {"drive_u": by_drive, "drive_v": 0, "to_v": by_time, "to_u": by_time}
    assert gradient(pair(), [0, 0], 2.4, state=0) == approx(expected, rel=1e-4, abs=1e-6)


def neutral_value(near, far, one, two, span):
    """x(span) for x' = 1 + near x'(t - one) + far x'(t - two), from rest: a sum over the paths."""
    return sum(
        comb(i + j, i) * near**i * far**j * max(span - i * one - j * two, 0)
        for i in range(int(span) + 1)
        for j in range(int(span) + 1)
    )


@pytest.mark.parametrize(("near", "far"), [(0.5, 0.3), (0.5, -0.25), (1.1, -0.5)])
@pytest.mark.parametrize("span", [4.5, 30.5])
def test_two_neutral_delays_of_which_one_is_twice_the_other(near, far, span):
    @nk.equation
    def echoes(t, x, one=1.0, two=2.0):
        return 1 + near * x(t - one).diff(t) + far * x(t - two).diff(t)

    def slope(by_one, by_two):
        above = neutral_value(near, far, 1 + by_one, 2 + by_two, span)
        below = neutral_value(near, far, 1 - by_one, 2 - by_two, span)
        return (above - below) / (2 * (by_one + by_two))

    expected = {"one": slope(1e-3, 0), "two": slope(0, 1e-3)}
    assert gradient(echoes(), [0.0], span) == approx(expected, rel=1e-4)


def test_a_neutral_term_that_reads_two_doses_whose_size_depends_on_the_time():
    @nk.equation(inputs=["dose"])
    def drug(t, a, effect, dose, first=0.5, second=0.5):
        return t * dose(t - first) + dose(t - second) - a(t), a(t - 2).diff(t)

    # The slope between the doses adds up to J (exp(-age) - 1) for each, where the age is 1.5.
    decay = np.exp(-1.5)
    expected = {"first": decay - 1 + 0.5 * decay, "second": decay}
    assert gradient(drug(), [0, 0], 4.0, inputs=ONE_DOSE) == approx(expected, rel=1e-4)
