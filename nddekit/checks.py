"""Checks of arguments that many calls share."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_array

MAX_NUMBERS = 500_000_000  # in one result: 4 GB of float64
MOST_LISTED = 20  # names in a message


def require_known(
    name: object, known: Collection[str], kind: str, error: type[Exception] = ValueError
) -> None:
    """Refuse a name that is not among the known ones of its kind.

    >>> require_known("rk5", ["euler", "rk4"], "method")
    Traceback (most recent call last):
    ValueError: 'rk5' is not a known method. Did you mean 'rk4'? Choose from euler, rk4.
    """
    if not (isinstance(name, str) and name in known):
        close = difflib.get_close_matches(str(name), known, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        listed = ", ".join(list(known)[:MOST_LISTED]) + (
            ", ..." if len(known) > MOST_LISTED else ""
        )
        choice = f"Choose from {listed}." if known else "There is none."
        raise error(f"{name!r} is not a known {kind}.{guess} {choice}")


def held(fixed: Iterable[str], known: Collection[str]) -> list[str]:
    """The parameters that are to keep their values, from one name or several."""
    if isinstance(fixed, Mapping):
        raise TypeError(f"fixed takes names alone, as in {list(fixed)}. Put values in the model.")
    names = [fixed] if isinstance(fixed, str) else list(fixed)
    for name in names:
        require_known(name, known, "parameter to hold fixed")
    return names


def check_output(numbers: int) -> None:
    """Refuse a result that would exhaust the memory."""
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"The result would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
            "Ask for fewer times, or split the batch."
        )


def grid(over: Mapping[str, ArrayLike], most: int, limit: int) -> dict[str, np.ndarray]:
    """The values of up to `most` parameters, which together make at most `limit` points."""
    if not isinstance(over, Mapping):
        raise TypeError(f"over is {over!r:.60}. Give names with values: {{'tau': [1, 2, 3]}}.")
    axes = {name: as_array(values, name) for name, values in over.items()}
    given = f"over has the shapes { {name: axis.shape for name, axis in axes.items()} }"
    if not 1 <= len(axes) <= most or any(a.ndim != 1 or not a.size for a in axes.values()):
        names = "one name" if most == 1 else "one or two names"
        raise ValueError(f"{given}. Give {names}, with 1-D values.")
    if math.prod(map(len, axes.values())) > limit:
        raise ValueError(f"{given}, and the limit is {limit:,} points. Thin the grid.")
    return axes


def samples(t: object, data: object, most_axes: int | None = 2) -> tuple[np.ndarray, np.ndarray]:
    """Times (n,) and their measurements (n,) or (n, ...), as float64 copies. NaN is a gap.

    The rows stay in the order given. A caller that needs increasing times also calls `as_times`.

    >>> samples([0, 1, 2], [5.0, None, 7.0])
    (array([0., 1., 2.]), array([ 5., nan,  7.]))
    """
    times = as_array(t, "t")
    values = as_array(data, "data")
    too_deep = most_axes is not None and values.ndim > most_axes
    if times.ndim != 1 or values.shape[:1] != times.shape or too_deep:
        raise ValueError(
            f"t has shape {times.shape} and data has shape {values.shape}, but data needs one row "
            "for each time: give t as (n,), and data of the same length as (n,) or (n, columns)"
        )
    within_a_row = tuple(range(1, values.ndim))
    infinite = np.isinf(values).any(axis=within_a_row)
    if infinite.any():
        raise ValueError(f"data is infinite in row {infinite.argmax()}; write NaN there")
    measured = ~np.isnan(values).all(axis=within_a_row)
    if not measured.any():
        raise ValueError("all of the data are missing (empty or NaN): nothing to fit")
    timeless = measured & ~np.isfinite(times)
    if timeless.any():
        row = timeless.argmax()
        raise ValueError(f"row {row} has data, but its time is {times[row]}; drop the row")
    return times, values
