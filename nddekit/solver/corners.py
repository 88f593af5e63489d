"""A sampled history whose slope is read, by a neutral term.

A corner in it makes f jump, and the gradient in the delay reads its second derivative. So the
engine must know where those derivatives jump, which for other equations it can do without.
"""

import math

import numpy as np
import torch

from nddekit.arrays import as_array
from nddekit.engine.mesh import LEVEL, WIDTH
from nddekit.models.pieces import Past

from .sampling import JUMP_UNITS

SLACK = 10  # times rtol: the tolerance of the slope
POWERS = {1: 1.0, 2: 0.7, 3: 0.35}  # of that, for each derivative. Quartics follow the higher worse
ROUNDING_GROWTH = 10  # with each further derivative, beyond that from the pieces' widths


@np.errstate(all="ignore")
def corners_of(past: Past, rtol: float, order: int = 1) -> np.ndarray:
    """The pieces at whose start the derivative of this order jumps."""
    terms = as_array(past.coef).reshape(*past.coef.shape[:2], -1)
    width = past.table[:-1, WIDTH, None]
    factors = np.array([math.perm(power, order) for power in range(terms.shape[1])])
    starts = factors[order] * terms[:, order] / width**order
    ends = factors @ terms / width**order
    mean = np.nansum(abs(ends) * width, 0) / width.sum()
    eps = torch.finfo(torch.as_tensor(past.coef).dtype).eps
    rounding = JUMP_UNITS * ROUNDING_GROWTH ** (order - 1) * eps * abs(terms).sum(1) / width**order
    allowed = (SLACK * rtol) ** POWERS[order] * np.maximum(mean, abs(starts[1:]))
    jumping = abs(starts[1:] - ends[:-1]) > allowed + rounding[1:] + rounding[:-1]
    return 1 + np.flatnonzero(jumping.any(1))


def with_corners(past: Past, rtol: float) -> Past:
    """The same past, with a breakpoint wherever one of its derivatives jumps."""
    table = past.table.copy()
    for order in range(1, min(past.coef.shape[1], 1 + len(POWERS))):
        corners = corners_of(past, rtol, order)
        table[corners, LEVEL] = np.minimum(table[corners, LEVEL], order)
    return past._replace(table=table)


def least_change(past: Past) -> float:
    """The mean change in a piece over the largest value, for the entry whose ratio is least."""
    terms = abs(as_array(past.coef).reshape(*past.coef.shape[:2], -1))
    change = terms[:, 1:].sum(1).mean(0)
    size = terms.sum(1).max(0)
    return float((change[change > 0] / size[change > 0]).min(initial=1.0))
