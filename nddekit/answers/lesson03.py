"""The checks of lesson 3, The Lagrangian."""

from collections.abc import Callable

import numpy as np

from nddekit.exercises import Verdict, check, check_parts

Curve = Callable[[np.ndarray], np.ndarray]


def exercise_1(lambda_at_0: object) -> Verdict:
    return check(
        lambda_at_0,
        -0.5,
        {
            "Check the end value: λ(T) is minus the slope of g.": 0.5,
            "That is right back to t = T - τ. Before that the switch is on.": -1.0,
            "A sign slipped. Here dλ/dt = +λ(t + 1), and you are integrating backwards.": -1.5,
        },
        hint="λ is constant from 0.5 to 1.5. What is its slope before that?",
    )


def exercise_2(by_tau: object, by_x0: object) -> Verdict:
    return check_parts(
        by_tau=check(
            by_tau,
            -0.5,
            {
                "There are three negative factors: λ, f_y and the slope of x.": 0.5,
                "The integral ends at T - τ = 0.5.": lambda value: value in (-1, -1.5),
            },
            hint="Find λ(t + τ), f_y and the slope of x, for t from 0 to T - τ.",
        ),
        by_x0=check(
            by_x0,
            -0.375,
            {
                "That is -λ(0). It lacks the integral over the first delay.": 0.5,
                "λ is not constant from 0 to 0.5.": lambda value: value in (-0.5, 0),
            },
            hint="The integral of λ from 0 to 1 is -0.875.",
        ),
    )


def exercise_3(by_harvest: object, t: np.ndarray, x: Curve, lam: Curve) -> Verdict:
    h = t[1] - t[0]
    slope = h * np.sum(x(t) * lam(t))
    return check(
        by_harvest,
        slope,
        {
            "There are two minus signs: one in the theorem, and one in f.": -slope,
            "The harvest is proportional to x, so the derivative of f in H is not constant.": (
                h * np.sum(lam(t))
            ),
            "That is the integrand. Pass it to integral.": x(t) * lam(t),
        },
        hint="Use the formula for θ, with H as the parameter.",
    )
