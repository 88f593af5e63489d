"""The checks of lesson 5, Loss landscapes."""

import functools
from collections.abc import Callable

import numpy as np

from nddekit.arrays import as_array
from nddekit.exercises import Verdict, check, check_parts
from nddekit.models.equation import Equation
from nddekit.solver import solve
from nddekit.training.landscapes import landscape


@functools.lru_cache(maxsize=1)
def _measured_width(thermostat: Equation, tau: float) -> float:
    """The distance between the ridges on either side of the well, for a record 240 long."""
    t = np.linspace(0, 240, 481)
    data = as_array(solve(thermostat(tau=tau), 1.0, t).x)
    # The well widens with the square of the period. This reach holds one ridge on each side.
    offsets = (tau + 1) ** 2 / 130 * np.linspace(-1, 1, 61)
    loss = landscape(thermostat(), t, data, over={"tau": tau + offsets}, rtol=1e-4).loss
    below = offsets[np.where(offsets < 0, loss, 0).argmax()]
    above = offsets[np.where(offsets > 0, loss, 0).argmax()]
    return above - below


def exercise_1(width: object, thermostat: Equation, tau: float) -> Verdict:
    right = _measured_width(thermostat, tau)
    return check(
        width,
        right,
        {
            "That shrinks like 1/√T. The slip grows in proportion to T.": (
                lambda width: 1.6 < width / right < 2.9
            ),
            "That reaches one ridge, and there is one on each side.": right / 2,
        },
        hint="Find a product of T and the width that stays about the same in the table above.",
        praise="A scan agrees.",
        tol=0.2,
    )


def exercise_2(amplitude: object, mean_square: object) -> Verdict:
    return check_parts(
        amplitude=check(
            amplitude,
            0.0,
            {"That is the true amplitude. At a wrong frequency another A does better.": 1.0},
            hint="Expand the square. The product of the two waves averages to zero.",
            tol=0.02,
        ),
        mean_square=check(
            mean_square,
            0.5,
            {"That is the cost at A = 1.": 1.0},
            hint="Put the best A into the square. What is the mean of sin²?",
            tol=0.02,
        ),
    )


def exercise_3(
    find_delay: object, cycles: Callable[[int, float], tuple[np.ndarray, np.ndarray]]
) -> Verdict:
    # The last lies near the end of the range, where a scan easily loses it.
    hidden = np.array([2.2137, 7.9561])
    records = [cycles(80, tau) for tau in hidden]
    return check(
        find_delay,
        lambda found: abs(found - hidden).max() < 0.002,
        {
            "That is the right well. Now descend, in much smaller steps.": (
                lambda found: abs(found - hidden).max() < 0.15
            ),
            "That finds a delay in the middle of the range, but not one near its end.": (
                lambda found: abs(found - hidden)[0] < 0.15
            ),
        },
        probe=lambda f: np.array([float(f(*record)) for record in records]),
        hint="That is another valley. At T = 80 the well is 0.5 wide at τ = 3, and less below.",
        seconds=8,
    )
