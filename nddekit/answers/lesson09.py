"""The checks of lesson 9, Your own data."""

import numpy as np

from nddekit.exercises import Verdict, check


def exercise_1(from_period: object) -> Verdict:
    return check(
        from_period,
        97 / 10 / 4,
        {
            "Eleven peaks enclose ten cycles.": 97 / 11 / 4,
            "That is the period. The delay is a quarter of it.": 97 / 10,
        },
        tol=0.02,
        hint="Find the period first: the years between the two peaks, over the number of cycles.",
    )


def exercise_2(with_gap: object, year: np.ndarray, count: np.ndarray) -> Verdict:
    lost = (year >= 1860) & (year <= 1889)
    return check(
        with_gap,
        np.where(lost, -1, count),
        {
            "0 says that no lynx were caught. Mark a missing value as NaN.": np.where(
                lost, 0, count
            ),
            "Rows can be dropped only along with their years. Use NaN.": count[~lost],
        },
        probe=lambda values: np.nan_to_num(np.asarray(values, float), nan=-1),
        hint="Put np.nan at the years from 1860 to 1889, both included.",
    )


def exercise_3(plain_width: object) -> Verdict:
    return check(
        plain_width,
        lambda years: 0.06 < years < 0.16,
        {
            "That is the filter's. Set process_noise=False.": lambda years: 0.3 < years < 0.7,
            "That is the delay. Give the width of its interval.": lambda years: 1.5 < years < 2.5,
        },
        hint="Take np.ptp of the new fit's interval for tau.",
    )
