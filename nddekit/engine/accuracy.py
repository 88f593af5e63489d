"""The gradient's own error.

A mesh that resolves x need not resolve its derivatives: at an equilibrium any step will do for x.
So the sweep's second lane differentiates the sum of the steps' error estimates, each weighted by
the step's λ. That estimates the error of every entry of the gradient. Where it is too large,
`refinement` plans a finer mesh.

The entries are judged in *groups*: the field's groups of parameters, then the state's.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .fast_states import allow_for_stiffness, begin_fast_stock, take_fast_stock
from .primitives import TINY, Bank, Floats, sized

if TYPE_CHECKING:
    from .work import Work

# The gradient's tolerance over rtol. The estimate is several times too high where f is smooth, as
# it is the error of the embedded, lower-order solution.
SMOOTH_SLACK = 200.0
LONG_SOLVE = 300  # steps, beyond which errors add up, and the slack grows like √steps
FINEST_RTOL = 1e-13  # below this, the estimate itself is rounding
# At a corner of f that the steps do not stop on, the estimate is too low: up to ten times on the
# coarse mesh of a loose tolerance, and a hundred times on a fine one.
COARSE_CORNER_SLACK = 20.0
FINE_CORNER_SLACK = 10.0
COARSE_RTOL = 1e-6
LEAST_CORNER_RTOL = 1e-8
# In float32, rtol leaves no digits to spare. So the tolerance is cut to this share, though not
# below the next. And a parameter's gradient that cancels is held to the same share of its summit.
SINGLE_SHARE = 0.1
SINGLE_TOLERANCE = 2e-4
# A delayed spike adds huge shares to the gradient, which cancel at once. They must not loosen it.
LASTING = 4.0  # a summit counts up to this many times the mean size over the sweep
NEGLIGIBLE = 1e-3  # an entry this small beside the loss's own sensitivity needs no more digits

# At rest, steps can be so long that the sweep is unstable. λ then swells, and every error looks
# small beside it. So λ's own error must stay under a fraction of λ, all along the sweep. That
# fraction follows the tolerance between these two, as a stable sweep on a coarse mesh reaches 0.02.
LEAST_UNSTABLE = 0.01
MOST_UNSTABLE = 0.1
UNSTABLE_SLACK = 100.0  # times the gradient's tolerance


class Accuracy:
    """The size and the error of each group, as the sweep goes."""

    cornered: int  # whether f has corners that the steps do not stop on, as ReLU has
    groups: int
    size: Floats = sized("groups")
    error: Floats = sized("groups")
    summit: Floats = sized("groups")  # the largest size so far
    mean: Floats = sized("groups")  # its integral over time so far, over the span
    top_error: Floats = sized("groups")  # the largest error so far
    unit: Floats = sized("groups")  # 1 / the size of the group's parameters
    allowed: Floats = sized("groups")
    error_at: Floats = sized("swept pieces", "groups")
    lam_error: float  # the largest error of λ so far, beyond the harmless
    sensitivity: float  # the most that the loss changes when a state changes by its own size

    kept_lam: Bank = sized(1, "sweep row")

    rounds: int  # of refinement so far
    first_steps: int  # before any
    slack: float
    last_excess: float
    futile: int  # see `refinement.count_futile_rounds`, which these three serve
    seen_excess: float
    seen_lam: float
    graded: int  # whether one of them was `refinement.grade_steps`


def begin_stocktaking(w: Work) -> None:
    """Get ready for a sweep."""
    accuracy = w.accuracy
    w.field.restart(accuracy.unit)
    accuracy.groups = w.field.groups
    for _ in w.rows.entries():
        accuracy.groups += 1
    for g in range(accuracy.groups):
        accuracy.summit[g] = 0.0
        accuracy.mean[g] = 0.0
        accuracy.top_error[g] = 0.0
    accuracy.sensitivity = 0.0
    accuracy.lam_error = 0.0
    begin_fast_stock(w)
    if accuracy.rounds == 0:
        steps = w.mesh.count - w.mesh.first
        accuracy.slack = SMOOTH_SLACK * math.sqrt(max(steps / LONG_SOLVE, 1.0))


def take_stock(w: Work, n: int) -> None:
    """Note the gradient's size and error, as they stand when the sweep has reached piece n."""
    accuracy = w.accuracy
    rows = w.rows
    lam = w.sweep.lam
    w.field.measure(accuracy.size, accuracy.error)
    if w.stiffness.tried:
        take_fast_stock(w, n)
    usual = w.tolerance.largest if w.tolerance.largest > 0 else 1.0  # for a state that stays at 0
    g = w.field.groups
    for i in rows.entries():
        size = abs(lam[0, i])
        peak = w.tolerance.peak[i]
        accuracy.size[g] = rows.worst(size)
        accuracy.error[g] = rows.worst(abs(lam[0, rows.second_lane(i)]))
        scale = peak + usual * (peak == 0)
        accuracy.lam_error = max(accuracy.lam_error, accuracy.error[g] - w.fast.harmless)
        sensitivity = rows.worst(size * scale)
        accuracy.sensitivity = max(accuracy.sensitivity, sensitivity)
        g += 1
    share = w.mesh.width[n] / (w.mesh.end - w.mesh.start) if n >= w.mesh.first else 0.0
    for g in range(accuracy.groups):
        accuracy.summit[g] = max(accuracy.summit[g], accuracy.size[g])
        accuracy.mean[g] += share * accuracy.size[g]
        accuracy.top_error[g] = max(accuracy.top_error[g], accuracy.error[g])
        accuracy.error_at[n, g] = accuracy.error[g]


def gradient_tolerance(w: Work) -> float:
    """The error that each group may have, as a fraction of its size."""
    rtol = w.options.rtol
    tolerance = max(rtol, FINEST_RTOL) * w.accuracy.slack
    if w.tolerance.single and tolerance > SINGLE_TOLERANCE:
        tolerance = max(SINGLE_SHARE * tolerance, SINGLE_TOLERANCE)
    if not w.accuracy.cornered:
        return tolerance
    slack = COARSE_CORNER_SLACK if rtol > COARSE_RTOL else FINE_CORNER_SLACK
    return min(tolerance, max(rtol, LEAST_CORNER_RTOL) * slack)


def is_unstable(w: Work, margin: float) -> bool:
    """Whether λ was at some point too wrong, by this factor, for the other estimates to hold."""
    tolerance = gradient_tolerance(w)
    fraction = min(max(UNSTABLE_SLACK * tolerance, LEAST_UNSTABLE), MOST_UNSTABLE)
    return w.accuracy.lam_error > margin * max(fraction, tolerance) * largest_lam(w)


def largest_lam(w: Work) -> float:
    """The largest entry that λ has had in the sweep."""
    largest = 0.0
    for g in range(w.field.groups, w.accuracy.groups):
        largest = max(largest, w.accuracy.summit[g])
    return largest


def present_excess(w: Work) -> float:
    """The worst group's error over its tolerance, at the last stocktaking.

    A group is judged by its largest size during the sweep, as it cancels to 0 at a minimum.
    """
    accuracy = w.accuracy
    tolerance = gradient_tolerance(w)
    lam = largest_lam(w)
    worst = 0.0
    for g in range(accuracy.groups):
        usual = accuracy.unit[g] * accuracy.sensitivity if g < w.field.groups else lam
        size = accuracy.summit[g]
        error = accuracy.error[g]
        if g < w.field.groups:
            size = min(size, max(accuracy.size[g], LASTING * accuracy.mean[g]))
        if w.tolerance.single and g < w.field.groups:
            size = max(accuracy.size[g], SINGLE_SHARE * size)
            if accuracy.cornered:  # the estimate is then a random walk, which may end near 0
                error = accuracy.top_error[g]
        accuracy.allowed[g] = tolerance * (size + NEGLIGIBLE * usual) + TINY
        if g < w.field.groups and w.stiffness.tried:
            allow_for_stiffness(w, g, tolerance)
        if not math.isfinite(accuracy.error[g] + accuracy.size[g]):
            return math.inf
        worst = max(worst, error / accuracy.allowed[g])
    return worst


def history_excess(w: Work) -> float:
    """The same for the history's gradient, judged by the response to shifting all of it at once."""
    sweep = w.sweep
    kept = w.accuracy.kept_lam
    w.rows.put(kept, 0, 1.0, sweep.lam, 0)
    for n in range(w.mesh.history, w.mesh.first):
        w.rows.add(sweep.lam, 0, 1.0, sweep.advanced[n], 0)
    take_stock(w, w.mesh.history)
    w.rows.put(sweep.lam, 0, 1.0, kept, 0)
    return present_excess(w)
