"""Checks of arguments that many calls share."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from .arrays import as_array

MAX_NUMBERS = 500_000_000


def require_known(
    name: Any, known: Collection[str], kind: str, error: type[Exception] = ValueError
) -> None:
    """Refuse a name that is not among the known ones of its kind.

    >>> require_known("rk5", ["euler", "rk4"], "method")
    Traceback (most recent call last):
    ValueError: 'rk5' is not a known method. Did you mean 'rk4'? Choose from euler, rk4.
    """
    if not (isinstance(name, str) and name in known):
        close = difflib.get_close_matches(str(name), known, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        listed = ", ".join(list(known)[:20]) + ", ..." * (len(known) > 20)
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


def grid(over: Mapping[str, Any], most: int, limit: int) -> dict[str, np.ndarray]:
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
