"""The checks of lesson 14, Stability."""

import functools

import numpy as np

from nddekit import stability
from nddekit.exercises import Verdict, check
from nddekit.systems import blowflies, mackey_glass


def exercise_1(fly_delay: object) -> Verdict:
    return check(
        fly_delay,
        float(stability.critical_delay(blowflies(P=8.0, delta=0.2))),
        {
            "That is π / 2|A₁|, which leaves out the immediate term A₀ = -δ.": 2.9209,
            "Mind the sign inside the arccosine: -A₀/A₁ is negative here.": 2.3831,
            "The derivative of y exp(-y/N₀) has two terms.": 2.5985,
        },
        hint="At the equilibrium P exp(-y/N₀) = δ, so N₀ drops out of A₁.",
        tol=0.01,
    )


def exercise_2(first_period: object) -> Verdict:
    model = mackey_glass()
    omega = np.sqrt(0.4**2 - 0.1**2)
    own_period = 2 * np.pi / stability.roots(model)[0].imag
    return check(
        first_period,
        2 * np.pi / omega,
        {
            "That is the frequency ω. The period is 2π/ω.": omega,
            "Those roots are at the model's own delay. Move it to the critical one.": own_period,
            "Four delays is the period only where A₀ = 0.": 4 * stability.critical_delay(model),
        },
        hint="Put the delay at its critical value, and read ω off the rightmost root.",
        probe=lambda f: f(model),
    )


def exercise_3(horizon: object) -> Verdict:
    return check(
        horizon,
        np.log(1000) / _exponent(),
        {
            "The growth is exp(Λt), so take the natural logarithm.": 3 / _exponent(),
            "That is the time for one factor of e. You need a factor of 1000.": 1 / _exponent(),
        },
        hint="An error grows like exp(Λt). When has it grown a thousandfold?",
        tol=0.12,
    )


@functools.cache
def _exponent() -> float:
    return stability.lyapunov(mackey_glass(tau=30.0), 1.2)
