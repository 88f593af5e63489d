"""The checks of lesson 7, The training lab."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from nddekit.exercises import Verdict, check
from nddekit.models.definition import equation
from nddekit.solver import solve
from nddekit.systems import decay
from nddekit.training.landscapes import landscape


def exercise_1(blow_up_time: object) -> Verdict:
    end = math.log(4.75 / 4.25) / 1.25
    return check(
        blow_up_time,
        end,
        {"Check the sign in u' = -r (u - a). The time is positive.": -end},
        hint="Solve u' = -r (u - a) from u(0) = 1/2, and ask when u = 0.",
        tol=0.02,
    )


@equation
def _fed(t: Tensor, x: Callable, c: float = 0.0, tau: float = 1.0) -> object:
    return x(t) * (1 - x(t - tau)) + c


def exercise_2(slope_in_c: object, t: Tensor, data: Tensor, tau: float) -> Verdict:
    down, up = landscape(_fed(tau=tau), t, data, {"c": [-1e-4, 1e-4]}, history=2.0, rtol=1e-10).loss
    slope = (up - down) / 2e-4
    return check(
        slope_in_c,
        slope,
        {
            "Mind the sign: the costate is already -λ.": -slope,
            "That is a sum of samples. Weight each by its step dt.": (
                lambda value: abs(value) > 5 * abs(slope)
            ),
        },
        hint="Add up the effects of all the kicks: an integral over time.",
        tol=0.1,
    )


def exercise_3(hurry: object) -> Verdict:
    t = np.linspace(0, 10, 101)
    data = solve(decay(a=-2.0, b=-2.0, tau=1.0), 2.0, t).x.detach()

    def outcome(attempt: Callable) -> tuple[bool, bool]:
        records = attempt(decay(a=-3.0, b=-3.0, tau=2.0), t, data)
        arrived = records[-1].loss[-1] < 1e-3
        return arrived, sum(record.epochs for record in records) <= 200

    return check(
        hurry,
        lambda result: all(result),
        {"It arrives, but late. What does Adam remember?": lambda result: result[0]},
        probe=outcome,
        hint="The last loss must be below 0.001. Pass threshold=0.001 to the last call.",
        seconds=4,
    )
