"""The checks of lesson 2, Solving."""

import numpy as np

from nddekit.exercises import Verdict, check


def exercise_1(midpoint: object) -> Verdict:
    def f(x: float, y: float) -> float:
        return x * (1 - y)

    # We take one step of this size, with a past that is exp(t).
    t, x, h = 0.3, 2.0, 0.4
    start, middle, end = np.exp([t, t + h / 2, t + h])
    slope = f(x, start)
    half = x + h / 2 * slope
    return check(
        midpoint,
        x + h * f(half, middle),
        {
            "The delayed value must move on by h/2 too. Without that the order drops to 1.": (
                x + h * f(half, start)
            ),
            "You moved the delayed value, but not x.": x + h * f(x, middle),
            "The middle slope needs delayed(t + h / 2), not the end of the step.": (
                x + h * f(half, end)
            ),
            "That is Heun's method.": x + h * (slope + f(x + h * slope, end)) / 2,
            "That is Euler's method.": x + h * slope,
        },
        probe=lambda step: step(f, t, x, h, np.exp),
        hint="Both arguments of f belong to the time t + h/2.",
    )


def exercise_2(breakpoints: object) -> Verdict:
    return check(
        breakpoints,
        [1.0, 1.4, 2.0, 2.4, 2.8],
        {
            "An echo of one delay is echoed by the other delay too.": [1.0, 1.4, 2.0, 2.8],
            "Those are the first echoes. Each has echoes of its own.": [1.0, 1.4],
        },
        probe=lambda times: sorted({round(float(time), 6) for time in times} - {0}),
        hint="If there is a breakpoint at b, there are others at b + 1 and at b + 1.4.",
    )


def exercise_3(observed_order: object) -> Verdict:
    return check(
        observed_order,
        3.0,
        {
            "That is the factor by which the error falls. Take its logarithm to base 2.": 8.0,
            "The step is halved, so take the logarithm to base 2.": np.log(8),
            "The ratio is upside down.": -3.0,
        },
        probe=lambda order: order(*(0.7 + 5 * h**3 for h in (0.2, 0.1, 0.05))),
        hint="Subtract neighbouring answers to get rid of x, then divide to get rid of C.",
    )
