"""Whether small disturbances of an equilibrium grow."""

import contextlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from nddekit.checks import grid
from nddekit.progress import progress

from .branch import follow, follow_resting_state
from .family import MAX_POINTS, Family, Model
from .limits import limit
from .newton import on_a_line
from .results import Chart, Roots
from .selection import NoEquilibrium, all_equilibria, choose, nearest, require_smooth
from .spectrum import rightmost

MAX_ROOTS = 200
ENTRIES = 4000  # of the Jacobians of a chart that are worked on at once
ANCHORS = 12  # points of a chart at which an equilibrium is sought, if the model's own is no use


def equilibria(model: Model, *, near: ArrayLike | None = None) -> np.ndarray:
    """The constant solutions, shape (n, d), in ascending order of the sum of their states.

    With many states some may be missed. With `near`, a state, only the nearest is returned.

    >>> import nddekit as nk
    >>> equilibria(nk.systems.logistic(a=0.5))
    array([[0.],
           [2.]])
    """
    family = Family(model)
    theta = family.theta({})
    if near is None:
        return all_equilibria(family, theta, thorough=True)
    return nearest(family, theta, near)


def roots(model: Model, count: int = 6, *, near: ArrayLike | None = None) -> Roots:
    """The `count` rightmost distinct z for which a disturbance can go like exp(z t).

    They solve det(z I - A_0 - Σ A_k exp(-z τ_k)) = 0, and the equilibrium is stable if all have
    Re z < 0. It is the one nearest to `near`, or by default the one that is stable without delay.
    A conjugate pair is never split, so there may be one more root than `count`. Without delayed
    feedback there are at most d. For neutral terms and gamma kernels, see the result's `limit`.

    >>> import nddekit as nk
    >>> found = roots(nk.systems.logistic(r=1.0, tau=1.0), 2)
    >>> found.round(6)
    array([-0.318132+1.337236j, -0.318132-1.337236j])
    >>> found.equilibrium
    array([1.])
    """
    if count not in range(1, MAX_ROOTS + 1):
        raise ValueError(f"count is {count!r}, but must be a whole number from 1 to {MAX_ROOTS}.")
    family = Family(model)
    anchor = choose(family, family.theta({}), near)
    require_smooth(family, anchor)
    system = family.linearise(*anchor)
    family.require_valid(*anchor)
    for asked in (int(count) // 2 + 1, int(count)):  # the first is enough unless many are real
        found: list[complex] = []
        for root in rightmost(system, asked)[0]:
            if len(found) < count and np.isfinite(root):
                found += [root, root.conjugate()] if root.imag else [root]
        if len(found) >= count:
            break
    return Roots(np.array(found), anchor.x[0], family.equation.states, limit(system)[0])


def chart(model: Model, over: Mapping[str, ArrayLike], *, near: ArrayLike | None = None) -> Chart:
    """The first of `roots` at each point of a grid: one or two parameters, as name: values.

    The equilibrium is chosen at the model's own values, and followed from there to each point.

    >>> import nddekit as nk
    >>> chart(nk.systems.logistic(), {"tau": [1.0, 2.0], "r": [0.5, 1.0]}).stable
    array([[ True,  True],
           [ True, False]])
    """
    axes = grid(over, 2, MAX_POINTS)
    family = Family(model)
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    theta = family.theta({name: values.ravel() for name, values in zip(axes, mesh, strict=True)})
    x = _branch(family, theta, near)

    root = np.empty(len(theta), dtype=complex)
    size = ENTRIES // family.d**2 + 1
    for first in progress(range(0, len(theta), size), "roots"):
        part = slice(first, first + size)
        system = family.linearise(x[part], theta[part])
        family.require_valid(x[part], theta[part])
        system.A[family.kinks(x[part], theta[part]).any(axis=1)] = np.nan
        root[part] = rightmost(system, 1)[:, 0]
    stable = root.real < 0
    stable[root == 0] = on_a_line(family, x[root == 0], theta[root == 0])

    shape = mesh[0].shape
    states = family.equation.states
    return Chart(axes, root.reshape(shape), stable.reshape(shape), x.reshape(*shape, -1), states)


def _branch(family: Family, theta: np.ndarray, near: ArrayLike | None) -> np.ndarray:
    """One branch of equilibria (B, d), through the model's own if that reaches the grid."""
    # Points that differ only in a delay share their equilibrium.
    acting = theta * family.formulas.coefficients
    _, firsts, copies = np.unique(acting, axis=0, return_index=True, return_inverse=True)
    distinct = theta[firsts]
    x = np.full((len(distinct), family.d), np.nan)
    others = np.random.default_rng(0).permutation(distinct)[:ANCHORS]
    for start in np.vstack([family.theta({}), others]):
        with contextlib.suppress(NoEquilibrium):
            anchor = choose(family, start[None], near)
            if near is None:
                x = follow_resting_state(family, anchor, distinct)
            else:
                x, _ = follow(family, anchor, distinct)
        if np.isfinite(x).any():
            break
    return x[copies.ravel()]
