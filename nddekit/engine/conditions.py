"""Butcher's order conditions, with which a tableau checks itself and finds its dense output.

There is one condition for each rooted tree. Weights b(u) give x(t + uh) to order p if
b(u) · Φ = u^q / γ for every tree with q ≤ p nodes, where Φ and γ belong to the tree.
"""

from typing import NamedTuple

import numpy as np

HIGHEST_ORDER = 6  # that is looked for
SLACK = 1e-10  # for coefficients that were published to twelve digits or so


class Tree(NamedTuple):
    """One condition."""

    nodes: int
    phi: np.ndarray  # a number for each stage
    gamma: float


def trees(a: np.ndarray, most: int) -> list[Tree]:
    """The trees with up to `most` nodes, some of them more than once, for the matrix a."""
    found = [Tree(1, np.ones(len(a)), 1.0)]
    for nodes in range(2, most + 1):
        # Every tree is a smaller one with one more branch on its root.
        pairs = [(x, y) for x in found for y in found if x.nodes + y.nodes == nodes]
        for stem, branch in pairs:
            gamma = nodes * (stem.gamma / stem.nodes) * branch.gamma
            found.append(Tree(nodes, stem.phi * (a @ branch.phi), gamma))
    return found


def order_of(a: np.ndarray, b: np.ndarray) -> int:
    """The order of the solution at the end of the step."""
    failed = [t.nodes for t in trees(a, HIGHEST_ORDER) if abs(b @ t.phi - 1 / t.gamma) > SLACK]
    return min(failed, default=HIGHEST_ORDER + 1) - 1


def dense_order_of(a: np.ndarray, b: np.ndarray, dense: np.ndarray) -> int:
    """The order of the polynomial in u. It must start with the first stage's slope and end at b."""
    for order in range(1, len(dense) + 1):
        matrix, wanted = _dense_conditions(a, b, order, len(dense))
        if abs(matrix @ dense.ravel() - wanted).max() > SLACK:
            return order - 1
    return len(dense)


def continuous_weights(a: np.ndarray, b: np.ndarray, order: int) -> np.ndarray:
    """The weights of u, u², ... that come nearest to meeting the conditions of this order."""
    degree = max(order, min(len(b), 2))  # a line cannot both start with a slope and end at b
    matrix, wanted = _dense_conditions(a, b, order, degree)
    return np.linalg.lstsq(matrix, wanted)[0].reshape(degree, len(b))


def _dense_conditions(
    a: np.ndarray, b: np.ndarray, order: int, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """The conditions on the dense weights, as a linear system."""
    stages = np.eye(len(b))
    powers = np.eye(degree)
    rows = [np.kron(powers[0], stages), np.kron(np.ones(degree), stages)]
    wanted = [stages[0], b]
    for tree in trees(a, order):
        rows.append(np.kron(powers, tree.phi))
        wanted.append(powers[tree.nodes - 1] / tree.gamma)
    return np.vstack(rows), np.concatenate(wanted)
