"""What the filter believes: a mean and a covariance, over the present and the recent past.

The state of a delay equation is a whole stretch of its past. The filter keeps that stretch as
*nodes*, evenly spaced in time, in a ring: each new node overwrites the oldest. One vector holds

    | the states now | the drifts | the ring of nodes | values that are being smoothed |

A *row* is a linear function of that vector, such as the derivative of x(t - τ) in each entry.
Most of a row is zero, which is what makes a step cheap. All of this file is compiled.
"""

import math
from typing import NamedTuple

import numpy as np

from nddekit.backends.compiled.jit import inlined


class Belief(NamedTuple):
    """The arrays have room to spare: only their first `size` entries are in use."""

    mean: np.ndarray
    covariance: np.ndarray
    scratch: np.ndarray  # one row
    size: int
    logged: np.ndarray  # by state: whether the vector holds its logarithm
    place: np.ndarray  # by state: its place within a node, or -1 if no delay reads it
    t0: float  # the time of node 0
    spacing: float  # between nodes
    nodes: int  # in the ring
    ring: int  # where the ring begins in the vector
    width: int  # of a node


@inlined
def entry(belief: Belief, node: int, state: int) -> int:
    """Where the vector holds a state's value at the time t0 + node × spacing."""
    return belief.ring + (node % belief.nodes) * belief.width + belief.place[state]


@inlined
def clear(row: np.ndarray, size: int) -> None:
    for k in range(size):
        row[k] = 0.0


@inlined
def scale(row: np.ndarray, factor: float, size: int) -> None:
    for k in range(size):
        row[k] *= factor


@inlined
def add(row: np.ndarray, factor: float, other: np.ndarray, size: int) -> None:
    """row += factor × other."""
    for k in range(size):
        row[k] += factor * other[k]


@inlined
def dot(row: np.ndarray, other: np.ndarray, size: int) -> float:
    total = 0.0
    for k in range(size):
        total += row[k] * other[k]
    return total


@inlined
def spread(belief: Belief, row: np.ndarray, out: np.ndarray) -> float:
    """Write the covariance of a row with every entry into `out`, and return the row's variance."""
    clear(out, belief.size)
    for k in range(belief.size):
        if row[k] != 0.0:
            add(out, row[k], belief.covariance[k], belief.size)
    return max(dot(row, out, belief.size), 0.0)


@inlined
def overwrite(belief: Belief, index: int, value: float, shared: np.ndarray, own: float) -> None:
    """Give an entry a new mean, new covariances `shared` with the rest, and its `own` variance."""
    belief.mean[index] = value
    for k in range(belief.size):
        belief.covariance[index, k] = shared[k]
        belief.covariance[k, index] = shared[k]
    belief.covariance[index, index] = own


@inlined
def add_node(belief: Belief, node: int) -> None:
    """Copy the present into the ring."""
    for state in range(len(belief.place)):
        if belief.place[state] >= 0:
            shared = belief.covariance[state]
            overwrite(belief, entry(belief, node, state), belief.mean[state], shared, shared[state])


@inlined
def recall(
    belief: Belief,
    state: int,
    time: float,
    newest: int,
    t: float,
    present: float,
    row: np.ndarray,
    linearise: bool,
) -> tuple[float, float]:
    """A state's value and rate at an earlier time. If asked, add its derivatives to `row`.

    Between nodes the past is a Catmull-Rom spline. Its slope is continuous, which keeps the
    likelihood smooth in the delay. After the `newest` node it runs on to the `present` value at t.
    """
    oldest = newest - belief.nodes + 1
    position = max((time - belief.t0) / belief.spacing, oldest + 2.0)
    left = min(math.floor(position), newest)
    u = position - left
    now = 0.0  # the weight of the present value

    # Each case gives the weights of four nodes from the `first` on, and those weights' rates.
    if left == newest:  # a line to the present, bent as much as the last three nodes are
        first = left - 3
        end = max((t - belief.t0) / belief.spacing - newest, 1e-9)
        now = min(u / end, 1.0)
        bend = 0.5 * u * (u - end) if newest >= 2 else 0.0
        weights = (0.0, bend, -2 * bend, 1 - now + bend)
        rates = (0.0, 0.0, -1.0, 1.0)
    elif left == newest - 1 or left == -1:  # a parabola, as no node lies beyond, or a corner does
        first = left - 2
        weights = (0.0, 0.5 * u * (u - 1), 1 - u * u, 0.5 * u * (u + 1))
        rates = (0.0, u - 0.5, -2 * u, u + 0.5)
    elif left == 0:  # the parabola on the other side of the corner at t0
        first = left - 1
        weights = (0.0, 0.5 * (u - 1) * (u - 2), u * (2 - u), 0.5 * u * (u - 1))
        rates = (0.0, u - 1.5, 2 - 2 * u, u - 0.5)
    else:
        first = left - 1
        v = 1 - u
        weights = (
            -u * v * v / 2,
            v + u * v * (1 - 1.5 * u),
            u + u * v * (1 - 1.5 * v),
            -u * u * v / 2,
        )
        rates = (v * (3 * u - 1) / 2, u * (4.5 * u - 5), v * (5 - 4.5 * v), u * (1 - 3 * v) / 2)

    value = now * present
    rate = 0.0
    slot = first % belief.nodes
    for k in range(4):
        index = belief.ring + slot * belief.width + belief.place[state]
        value += weights[k] * belief.mean[index]
        rate += rates[k] * belief.mean[index]
        if linearise:
            row[index] += weights[k]
        slot = slot + 1 if slot + 1 < belief.nodes else 0
    if linearise:
        row[state] += now
    return value, rate / belief.spacing
