"""Numbers as a report writes them."""

import numpy as np

MOST_DIGITS = 12


def digits(value: float, count: int) -> str:
    """So many significant digits, with no exponent where that is avoidable.

    >>> digits(12345.6, 2)
    '12000'
    """
    return f"{float(f'{value:.{count}g}'):.{max(count, 7)}g}"


def rounded(value: float, error: float) -> str:
    """To the second digit of the error.

    >>> rounded(12.3401, 0.012)
    '12.340'
    """
    if not 0 < error < np.inf or not np.isfinite(value):
        return f"{value:.3g}"
    last = int(np.floor(np.log10(error))) - 1  # the power of ten of the last digit
    first = int(np.floor(np.log10(max(abs(value), error))))
    last = max(last, first - MOST_DIGITS + 1)
    if not -5 < first < 7:
        return f"{value:.{first - last}e}" if value else "0"
    return f"{round(value, -last) + 0.0:.{max(-last, 0)}f}"


def p_value(p: float) -> str:
    """As a paper gives it.

    >>> p_value(0.02134), p_value(1e-9)
    ('p = 0.021', 'p < 0.001')
    """
    if p < 0.001:
        return "p < 0.001"
    # Rounding must not move it across the level at which it is judged.
    return f"p = {p:.4g}" if f"{p:.2g}" == "0.05" else f"p = {p:.2g}"
