"""Which equilibrium a user means."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nddekit.arrays import as_array

from .characteristic import Linearisation
from .family import Family
from .finding import MAX_EQUILIBRIA, search, with_neighbours
from .newton import newton, on_a_line
from .spectrum import rightmost

LISTED = 8  # candidates that a message names
TIE = 1e-6  # numbers that differ by less than this fraction cannot decide a choice


class Anchor(NamedTuple):
    """An equilibrium x (1, d) with its parameter values θ (1, P)."""

    x: np.ndarray
    theta: np.ndarray


class NoEquilibrium(ValueError):
    """The search found none."""


def all_equilibria(family: Family, theta: np.ndarray, thorough: bool = False) -> np.ndarray:
    """Every equilibrium (n, d), unless they are too many to list."""
    _require_autonomous(family)
    x = search(family, theta)
    if thorough:
        x = with_neighbours(family, x, theta)
    name = family.equation.name
    if len(x) > MAX_EQUILIBRIA:
        problem = f"{name} has more than {MAX_EQUILIBRIA} equilibria"
    elif (line := on_a_line(family, x, theta)).any():
        problem = f"{name} has a whole line of equilibria, through {family.describe(x[line][0])}"
    else:
        return x
    raise ValueError(f"{problem}. Choose one with near=.")


def choose(family: Family, theta: np.ndarray, near: ArrayLike | None) -> Anchor:
    """The equilibrium nearest to `near`, or without that the one that is stable without delay."""
    if near is None:
        x = _likely(family, all_equilibria(family, theta), theta)
    else:
        x = nearest(family, theta, near)
    name = family.equation.name
    if not len(x):
        raise NoEquilibrium(f"Found no equilibrium of {name}. If there is one, give it as near=.")
    if len(x) > 1:
        listed = "".join(f"\n  {family.describe(row)}" for row in x[:LISTED])
        example = [float(f"{value:.4g}") for value in x[-1]]
        raise ValueError(
            f"{name} has {len(x)} equilibria that you could mean:{listed}"
            + "\n  ..." * (len(x) > LISTED)
            + f"\nChoose one with near=, as in near={example}."
        )
    return Anchor(x, theta)


def nearest(family: Family, theta: np.ndarray, near: ArrayLike) -> np.ndarray:
    """The equilibria (n, d) that are nearest to a state: none, one, or several in a tie."""
    _require_autonomous(family)
    point = as_array(near, "near").ravel()
    if len(point) not in (1, family.d) or not np.isfinite(point).all():
        raise ValueError(f"near is {point}, but must be {family.d} finite number(s).")
    point = point * np.ones(family.d)
    landed = newton(family, point[None], theta)
    if np.allclose(landed, point, TIE, 0) or on_a_line(family, landed, theta)[0]:
        return landed
    x = search(family, theta, point)
    if not len(x):
        return x
    # Each state is measured against its own range, so that its units do not matter.
    scale = np.maximum(abs(x).max(axis=0), abs(point))
    distance = np.linalg.norm((x - point) / np.where(scale > 0, scale, 1), axis=1)
    return x[distance <= (1 + TIE) * distance.min()]


def require_smooth(family: Family, anchor: Anchor) -> None:
    """Refuse an equilibrium at which the equation has no linearisation."""
    kinks = np.flatnonzero(family.kinks(*anchor)[0])
    if len(kinks):
        cause = f"{family.formulas.switch_names[kinks[0]]} has a jump or a corner there"
    elif not np.isfinite(family.A(*anchor)).all():
        cause = "its slope there is not finite"
    else:
        return
    raise ValueError(
        f"{family.equation.name} has no linearisation at the equilibrium "
        f"{family.describe(anchor.x[0])}, because {cause}. Smooth that term, as with tanh, choose "
        "another equilibrium with near=, or see what solutions do with stability.bifurcation."
    )


def undelayed_root(family: Family, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The rightmost root (B,) with every delay set to 0, or NaN if there is no linearisation."""
    A = family.A(x, theta)
    A[family.kinks(x, theta).any(axis=1)] = np.nan
    return rightmost(Linearisation(A, np.zeros(A.shape[:2])), 1)[:, 0]


def _likely(family: Family, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Those of the equilibria (n, d) that have the best claim to be meant."""
    if len(x) <= 1:
        return x
    growth = undelayed_root(family, x, theta).real
    size = abs(x).max(axis=0)
    # Where solutions stay positive, as a population's do, a negative equilibrium is out of reach.
    reachable = (x >= 0).all(axis=1)
    if not (reachable.any() and family.keeps_positive(np.where(size > 0, size, 1), theta)):
        reachable = np.ones(len(x), bool)
    claims = [
        reachable & (growth < 0),  # it is stable without delay
        reachable & (growth == 0),  # it is on the edge, like the centre of Lotka and Volterra
        reachable & np.isnan(growth),  # it is on a corner, and may be stable
        (x > 0).all(axis=1),  # none is stable, and in this one every species is present
        growth < 0,
        reachable,
    ]
    x = x[next(claim for claim in claims if claim.any())]
    # Mirror images, such as the ±x of an odd equation, are one choice.
    A = abs(family.A(x, theta))
    if np.allclose(abs(x), abs(x[-1]), TIE, 0) and np.allclose(A, A[-1], TIE, 0, equal_nan=True):
        return np.array([max(x, key=tuple)])
    return x


def _require_autonomous(family: Family) -> None:
    for obstacle in family.formulas.obstacles:
        raise ValueError(f"Equilibria and roots are out of reach, as {obstacle}")
    if not family.formulas.autonomous:
        raise ValueError(
            f"{family.equation.name} depends on t itself, but equilibria and roots need an "
            "equation that is the same at all times, with constant delays or delays that depend "
            "on the state alone."
        )
