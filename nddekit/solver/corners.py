"""The corners of a sampled history.

The gradient in the delay reads its slope, so steps must stop where that jumps. A neutral term reads
the slope itself, so it needs the slightest corners, and the jumps of higher derivatives too.
"""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from nddekit.arrays import as_array
from nddekit.engine.mesh import LEFT, LEVEL, TERMS, WIDTH
from nddekit.models.pieces import Past

from .run import Run
from .sampling import JUMP_UNITS, ROUNDING_UNITS

SLACK = 10  # times rtol: the tolerance of the slope
POWERS = {1: 1.0, 2: 0.7, 3: 0.35}  # of that, for each derivative. Quartics follow the higher worse
ROUNDING_GROWTH = 10  # with each further derivative, beyond that from the pieces' widths
LEAST_BEND = 1e-4  # of the mean slope
NEIGHBOURS = 5  # pieces on each side, among which halving towards a corner leaves one that is
WIDER = 7  # at least this many times as wide as the narrowest
NARROW = 1e-4  # of a past's length: the values in a narrower piece give its slope too few digits
SLOPE_POINTS = np.linspace(0.2, 0.8, TERMS - 1)
FROM_SLOPES = np.linalg.inv(np.vander(SLOPE_POINTS, increasing=True) * np.arange(1, TERMS))


@np.errstate(all="ignore")
def mark_sharp_corners(past: Past, tolerance: float) -> None:
    """Put breakpoints on the corners of a past whose values alone were followed to the tolerance.

    A corner is either on a knot, or in the narrowest of a run of halved pieces.
    """
    terms = as_array(past.coef).reshape(*past.coef.shape[:2], -1)
    width = past.table[:-1, WIDTH]
    ends = np.arange(terms.shape[1]) @ terms
    bend = abs(terms[1:, 1] / width[1:, None] - ends[:-1] / width[:-1, None])
    noise = JUMP_UNITS * max(tolerance, ROUNDING_UNITS * torch.finfo(past.tensors().coef.dtype).eps)
    unseen = noise * abs(terms[1:, 0]) / np.minimum(width[1:], width[:-1])[:, None]
    slight = LEAST_BEND * np.nansum(abs(ends), 0) / width.sum()
    corners = 1 + np.flatnonzero((bend > unseen + slight).any(1))
    if width.max() > WIDER * width.min():
        around = sliding_window_view(np.pad(width, NEIGHBOURS, "edge"), 2 * NEIGHBOURS + 1)
        narrowest = np.flatnonzero((width < 1.5 * around.min(1)) & (WIDER * width < around.max(1)))
        corners = np.concatenate([corners, narrowest, narrowest + 1])
    past.table[corners, LEVEL] = np.minimum(past.table[corners, LEVEL], 1)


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


def with_slopes_of(run: Run, past: Past) -> Past:
    """A past that was fitted to the run's values, with the run's own slopes in its narrow pieces.

    A step is a mere sliver where a breakpoint falls just beside another, or beside the end.
    """
    left, width = past.table[:-1, [LEFT, WIDTH]].T
    narrow = np.flatnonzero(width < NARROW * width.sum())
    if not len(narrow):
        return past
    times = left[narrow, None] + width[narrow, None] * SLOPE_POINTS
    slopes = as_array(run.values(times.ravel(), sloping=True)).reshape(*times.shape, -1)
    terms = FROM_SLOPES @ slopes * width[narrow, None, None]
    coef = past.tensors().coef
    fitted = as_array(coef).reshape(len(coef), TERMS, -1)
    change = np.zeros_like(fitted)
    change[narrow, 1:] = terms - fitted[narrow, 1:]
    return past._replace(coef=coef + coef.new_tensor(change).view(coef.shape))


def least_change(past: Past) -> float:
    """The mean change in a piece over the largest value, for the entry whose ratio is least."""
    terms = abs(as_array(past.coef).reshape(*past.coef.shape[:2], -1))
    change = terms[:, 1:].sum(1).mean(0)
    size = terms.sum(1).max(0)
    return float((change[change > 0] / size[change > 0]).min(initial=1.0))
