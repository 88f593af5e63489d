"""The checks of lesson 1, What a delay does."""

import numpy as np
import sympy

from nddekit.arrays import as_array
from nddekit.exercises import Verdict, check
from nddekit.solver import solve
from nddekit.systems import logistic


def exercise_1(first_piece: object) -> Verdict:
    t = sympy.Symbol("t")
    return check(
        first_piece,
        1 - t**2 / 2,
        {
            "That is an array, as t holds the times of a plot. Use the SymPy symbol time.": (
                lambda answer: isinstance(answer, np.ndarray)
            ),
            "You integrated φ(t). The equation asks for φ(t - 1).": 1 - t - t**2 / 2,
            "That is the change since t = 0. Add the starting value φ(0).": -(t**2) / 2,
            "That belongs to the constant history 1.": 1 - t,
            "Mind the minus sign in the equation.": 1 + t**2 / 2,
        },
        hint="Write down φ(t - 1), integrate it from 0 to t, and subtract that from φ(0).",
    )


def exercise_2(critical_delay: object) -> Verdict:
    return check(
        critical_delay,
        np.pi / 2 / 0.25,
        {
            "That is where it starts to overshoot. It still settles.": 4 / np.e,
            "The parameter a only sets the scale of x. It plays no part.": np.pi / 2 / 0.75,
            "The condition is on the product rτ, so divide by r.": np.pi / 2 * 0.25,
            "That is the value of rτ. Now find τ.": np.pi / 2,
        },
        hint="At what value of rτ does a root reach the imaginary axis?",
        tol=0.01,
    )


def exercise_3(peak_height: object) -> Verdict:
    histories = (0.1, 5.0)
    t = np.linspace(0, 200, 4001)
    runs = [as_array(solve(logistic(tau=2.0), history, t).x) for history in histories]
    return check(
        peak_height,
        [run[t > 100].max() for run in runs],
        {
            "That includes the start. Look only at the later times.": [run.max() for run in runs],
            "That is the last value, which need not be a peak.": [run[-1, 0] for run in runs],
            "That population has settled. Did you set tau=2.0?": [1.0, 1.0],
        },
        probe=lambda f: [f(history) for history in histories],
        hint="Take the largest x in the second half of the solution.",
        praise="Both histories end on the same cycle. That is why it is called a limit cycle.",
        tol=0.01,
    )
