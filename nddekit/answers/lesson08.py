"""The checks of lesson 8, Noise and few samples."""

import numpy as np

from nddekit.exercises import Verdict, check

WINDOW = 30  # samples, in exercise 3


def _bound(S: np.ndarray, sigma: float) -> float:
    return float(sigma * np.sqrt(np.linalg.pinv(S.T @ S)[-1, -1]))


def exercise_1(samples: object) -> Verdict:
    return check(
        samples,
        909,
        {"The error falls with the square root of the number of samples.": 303},
        hint="The bound falls like 1/√n. By what factor must n grow?",
        tol=0.05,
    )


def exercise_2(alone: object, S: np.ndarray, sigma: float) -> Verdict:
    right = _bound(S[:, 2:], sigma)
    return check(
        alone,
        right,
        {
            "That still treats r and a as unknown. Keep only τ's column of S.": _bound(S, sigma),
            "That is the variance. Take its square root.": right**2,
        },
        hint="With one unknown, S has one column. Give just that column to cramer_rao.",
    )


def exercise_3(first: object, S: np.ndarray) -> Verdict:
    windows = [S[i : i + WINDOW] for i in range(len(S) - WINDOW + 1)]
    bounds = [_bound(window, 1.0) if window[:, -1].any() else np.inf for window in windows]
    return check(
        first,
        int(np.argmin(bounds)),
        {"That is the worst window.": int(np.argmax(bounds))},
        hint="Slide a window over the rows of S.",
    )
