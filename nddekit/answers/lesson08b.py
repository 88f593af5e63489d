"""The checks of lesson 8b, Noise in the dynamics."""

import numpy as np

from nddekit.exercises import Verdict, check


def exercise_1(new_mean: object) -> Verdict:
    return check(
        new_mean,
        2.75,
        {
            "The weights have changed places. Trust the one with less variance.": 2.25,
            "That would be right if both variances were equal.": 2.5,
            "That is the gain. Add the gain times the innovation to the old mean.": 0.75,
        },
        hint="The gain is your variance over the sum of the two variances.",
    )


def exercise_2(spread: object, kick: float, error: float) -> Verdict:
    return check(
        spread,
        kick,
        {
            "That is the variance. Take its root.": kick**2,
            "That includes the meter's error, which is not in x.": np.hypot(kick, error),
        },
        tol=0.02,
        hint="Variances add: each step of length h brings KICK**2 * h.",
    )
