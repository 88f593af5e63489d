"""The checks of lesson 12, Unknown dynamics."""

import numpy as np

from nddekit.exercises import Verdict, check


def exercise_1(phi: object) -> Verdict:
    start, s = 5.0, -2.0
    return check(
        phi,
        np.sin(start + s),
        {
            "s is already negative, so that looks into the future.": np.sin(start - s),
            "That history is constant. It throws away what the NDDE needs.": np.sin(start),
            "Shift the clock: s = 0 is the time `start`.": np.sin(s),
        },
        probe=lambda f: f(np.sin, start, s),
        hint="At what time on the data's clock is the window's time s?",
    )


def exercise_2(gamma: object, true_gamma: float) -> Verdict:
    return check(
        gamma,
        true_gamma,
        {"That is the slope in x. The rate γ is minus the slope.": -true_gamma},
        hint="Keep y at 1, and compare x = 1.1 with x = 0.9.",
        tol=0.2,
    )


def exercise_3(count: object) -> Verdict:
    return check(
        count,
        3,
        {"11 is a quarter of the period, but it is not special. Run the others.": 1},
        hint="Call unexplained(np.sin(t / 7), tau) for each delay, and count the tiny results.",
        praise="A pure oscillation cannot reveal its delay.",
    )
