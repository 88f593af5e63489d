"""Following one equilibrium as the parameters change."""

import numpy as np

from .family import Family
from .newton import inverse_jacobian, newton
from .selection import Anchor, choose, undelayed_root

# Steps are fractions of the way.
LONGEST_STEP = 0.125
SHORTEST_STEP = 1e-9  # a branch that needs a shorter step has ended
NUDGE = 1e-7  # the step of the difference quotient that gives a tangent
CORRECTIONS = 8  # Newton steps after each prediction
BEND = 0.15  # a step stands if both its tangents miss by less than this part of the move
NEGLIGIBLE = 1e-7  # or by less than this part of the state
HANDOVERS = 6  # searches for an equilibrium that takes over from the one followed


@np.errstate(all="ignore")
def follow(
    family: Family, anchor: Anchor, theta: np.ndarray, longest: float = LONGEST_STEP
) -> tuple[np.ndarray, np.ndarray]:
    """The anchor's branch at each parameter set, (B, d), and the fraction of the way it got, (B,).

    Each step goes along the tangent, and is corrected by Newton's method. If the tangent at either
    end does not point at the other end, the step may have jumped to another branch, and is
    shortened. Past the end of the branch the result is NaN.
    """
    x = anchor.x.repeat(len(theta), axis=0)
    moved = (theta != anchor.theta)[:, family.formulas.coefficients].any(axis=1)
    done = np.where(moved, 0.0, 1.0)
    if not moved.any():
        return x, done

    def tangent(x: np.ndarray, members: np.ndarray | slice, at: np.ndarray) -> np.ndarray:
        nudge = np.where(at < NUDGE, NUDGE, -NUDGE)
        here = between(anchor, theta[members], at)
        beside = between(anchor, theta[members], at + nudge)
        change = (family.f(x, beside) - family.f(x, here)) / nudge[:, None]
        slope = -np.einsum("bpq,bq->bp", inverse_jacobian(family.A(x, here)), change)
        return np.where(np.isfinite(slope), slope, 0)

    step = np.full(len(x), longest, dtype=float)
    velocity = tangent(x, slice(None), done)
    while len(live := np.flatnonzero((done < 1) & (step >= SHORTEST_STEP))):
        target = np.minimum(done[live] + step[live], 1)
        length = (target - done[live])[:, None]
        predicted = x[live] + length * velocity[live]
        corrected = newton(family, predicted, between(anchor, theta[live], target), CORRECTIONS)
        onward = tangent(corrected, live, target)

        scale = np.maximum(abs(x[live]), abs(corrected)) + NEGLIGIBLE * abs(anchor.x) + 1e-300
        miss = np.maximum(abs(corrected - predicted), abs(corrected - length * onward - x[live]))
        move = abs(corrected - x[live])
        stands = (miss / scale).max(axis=1) <= BEND * (move / scale).max(axis=1) + NEGLIGIBLE
        taken = live[stands]
        x[taken] = corrected[stands]
        velocity[taken] = onward[stands]
        done[taken] = target[stands]
        step[live] = np.minimum(length[:, 0] * np.where(stands, 1.5, 0.25), longest)

    # Right where two branches meet there is no tangent, but Newton's method still arrives.
    almost = (done < 1) & (done > 1 - 10 * NUDGE)
    if almost.any():
        x[almost] = newton(family, x[almost], theta[almost])
    x[(done < 1) & ~almost] = np.nan
    return x, done


def follow_resting_state(family: Family, anchor: Anchor, theta: np.ndarray) -> np.ndarray:
    """Like `follow`, but where the branch hands its stability to another, go on along that one.

    So a population whose equilibrium sinks to 0 is then judged at 0. A fold hands nothing over:
    the system jumps to an equilibrium that was already stable, and the result there is NaN.
    """
    x, done = follow(family, anchor, theta)
    if not undelayed_root(family, *anchor).real[0] < 0:
        return x
    root = undelayed_root(family, x, theta)
    ended = np.isnan(x[:, 0])
    overtaken = (root.real > 0) & ((root.imag == 0) | (x * anchor.x < 0).any(axis=1))
    vacant = np.flatnonzero(ended | overtaken)
    for _ in range(HANDOVERS):
        if not len(vacant):
            break
        tried = vacant[len(vacant) // 2]
        try:
            heir = choose(family, theta[[tried]], None)
        except ValueError:
            vacant = vacant[vacant != tried]
            continue
        other, _ = follow(family, heir, theta[vacant])
        takes_over = undelayed_root(family, other, theta[vacant]).real <= 0
        before = between(anchor, theta[vacant], 0.99 * done[vacant])
        rival = undelayed_root(family, follow(family, heir, before)[0], before).real < 0
        smooth = takes_over & ~(rival & ended[vacant])
        x[vacant[smooth]] = other[smooth]
        vacant = vacant[~takes_over & (vacant != tried)]
    return x


@np.errstate(all="ignore")
def between(anchor: Anchor, theta: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Part of the way to θ. A parameter that keeps its sign moves by ratios, to cross decades."""
    start = anchor.theta
    part = fraction[:, None]
    ratio = theta / start
    by_ratios = (ratio > 0) & np.isfinite(ratio)
    way = np.where(by_ratios, start * ratio**part, start + part * (theta - start))
    return np.where(part == 1, theta, way)
