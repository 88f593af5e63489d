"""Parameters that place a jump in what the instrument sees, such as c in x + b (t > c).

The loss is a staircase in such a parameter. It has no slope to follow, so it is scanned.
"""

import numpy as np
import sympy
from sympy.core.relational import Relational

from .box import Box
from .likelihood import LossFunction
from .search import Pool, descend
from .setup import Setup

JUMPS = Relational, sympy.Heaviside, sympy.sign, sympy.floor, sympy.ceiling
SCANS = (48, 12, 12, 12, 12)  # points across the bounds, and then around the best so far


def change_points(setup: Setup) -> list[int]:
    """The positions of those parameters in a trial."""
    jumps = sympy.Tuple(*setup.observer.seen).atoms(*JUMPS)
    names = {symbol.name for jump in jumps for symbol in jump.free_symbols}
    return [q for q, parameter in enumerate(setup.box.parameters) if parameter.symbol in names]


def scanned(objective: LossFunction, box: Box, z: np.ndarray, q: int) -> Pool:
    """The best trial as parameter q of z goes through its bounds, while the others follow."""
    best = Pool(z[None], objective(z[None], False).loss)
    ends = np.array([box.low, box.high])
    if box.parameters[q].moment:
        ends[:, q] = box.parameters[q].moment
    low, high = box.squash(box.clip(ends))[:, q]
    for count in SCANS:
        u = np.tile(box.squash(best.z[0]), (count, 1))
        u[:, q], gap = np.linspace(low, high, count, retstep=True)
        best = best.joined(descend(objective, box, box.unsquash(u), steps=4, pinned=q)).best(1)
        middle = box.squash(best.z[0])[q]
        low, high = middle - gap, middle + gap
    return best
