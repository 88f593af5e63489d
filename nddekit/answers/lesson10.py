"""The checks of lesson 10, Case studies."""

import numpy as np

from nddekit.exercises import Verdict, check
from nddekit.fitting import Result
from nddekit.stability import equilibria


def exercise_1(effective_number: object, residuals: np.ndarray) -> Verdict:
    rho = np.corrcoef(residuals[1:], residuals[:-1])[0, 1]
    n = len(residuals)
    return check(
        effective_number,
        n * (1 - rho) / (1 + rho),
        {
            "Upside down: correlation makes the number smaller.": n * (1 + rho) / (1 - rho),
            "That is the share. Multiply it by the number of residuals.": (1 - rho) / (1 + rho),
        },
        probe=lambda f: f(residuals),
        tol=0.1,
        hint="Take ρ from autocorrelation(residuals, 1), and n from len(residuals).",
    )


def exercise_2(equilibrium: object, fit: Result) -> Verdict:
    settled = equilibria(fit.model)[-1, 0]
    return check(
        equilibrium,
        settled,
        {
            "Use the natural logarithm.": settled / np.log(10),
            "P and δ have changed places.": -settled,
        },
        tol=0.02,
        hint="Take N0, P and delta from first_plain.params, and use np.log.",
    )


def exercise_3(sensor_lag: object) -> Verdict:
    return check(
        sensor_lag,
        lambda lag: 15 < lag < 26,
        {
            "The dead time still moved. Set dead=0.0 and name it in fixed.": lambda lag: (
                9 < lag <= 15
            )
        },
        hint="Fit two_bodies(dead=0.0) with fixed=['dead'], and give its params['sensor'].",
    )
