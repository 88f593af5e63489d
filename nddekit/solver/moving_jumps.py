"""Jumps in a history whose times depend on what is being learned.

Such a jump is at the zero of some switch's argument g, so its *shift* is δT = -δg / (dg/ds). That
is a tensor whose value is 0. It goes to the engine as a coefficient of a piece with no length, and
`engine.jumps` gives it its gradient. Where that cannot be done, the gradient raises.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.tensor.switches.reading import Key, Reading, Switch
from nddekit.engine.mesh import DETAIL, LEFT, LEVEL, MOVING, SHIFT, SMOOTH
from nddekit.models.pieces import Past

from .corners import corners_of
from .sampling import CORNER, SLIVER, Function

EARLIER_JUMPS = (
    "A gradient cannot pass back into an earlier solution that has doses, events or neutral terms "
    "within a delay of where it is continued. Solve the whole span in one call, or continue a "
    "copy.deepcopy of it, which has no gradients."
)
EARLIER_ONSET = (
    "A gradient cannot pass back into an earlier solution in which a state has left zero within a "
    "delay of where it is continued, as that may yet throw a switch such as x(t - tau) > 0. Solve "
    "the whole span in one call, or give the switch a threshold above zero."
)
_MOVING_JUMP = (
    "The history jumps near t = {:.6g}, at a time that depends on a tensor that needs a gradient. "
    "That needs one comparison alone to make the jump, the default `gradient` and `breakpoints`, "
    "and no doses, events, neutral or distributed terms. Otherwise smooth the jump, as with a "
    "sigmoid, or detach its time."
)
_MOVING_CORNER = (
    "The history has a corner near t = {:.6g}, at a time that depends on a tensor that needs a "
    "gradient, and a neutral term reads its slope. Round the corner off, as with a softplus, or "
    "detach its time."
)
BESIDE = 100 * SLIVER  # of the history's length: how far to each side of a jump to look
BESIDE_CORNER = 100 * CORNER


def with_shifts(at: Function, past: Past) -> Past:
    """The same past, with the shift of each jump that moves. `at` is `OverTimes.watchable`."""
    jumps = 1 + np.flatnonzero(past.table[1:-1, LEVEL] == 0)
    if not (len(jumps) and torch.is_grad_enabled()):
        return past
    margin = BESIDE * (past.table[-1, LEFT] - past.table[0, LEFT])
    for piece in jumps[::-1]:
        time = past.table[piece, LEFT]
        sides = time - margin, time + margin
        crossing = _crossing(at, sides)
        learned = [g for _, _, g in crossing if g.requires_grad]
        if not learned:
            continue
        key, entry, g = crossing[0]
        speed = sum(_speed(at, side, key, entry) for side in sides)
        if len(crossing) == 1 and 0 < abs(speed) < math.inf:
            past = _shifted(past, piece, (g.detach() - g) / speed)
        else:
            message = _MOVING_JUMP.format(time)
            past = past._replace(coef=without_gradient(past.coef, message, *learned))
    return past


def refusing_corners(at: Function, past: Past, rtol: float) -> Past:
    """The same past, for a neutral term. Its gradient would leave out the shift of a corner."""
    if not getattr(past.coef, "requires_grad", False):
        return past
    margin = BESIDE_CORNER * (past.table[-1, LEFT] - past.table[0, LEFT])
    for time in past.table[corners_of(past, rtol), LEFT]:
        crossing = _crossing(at, (time - margin, time + margin), corners=True)
        if learned := [g for _, _, g in crossing if g.requires_grad]:
            message = _MOVING_CORNER.format(time)
            return past._replace(coef=without_gradient(past.coef, message, *learned))
    return past


def refusing_shifts(past: Past) -> Past:
    """The same past, for a solve that would leave out the gradient of its shifts."""
    times = past.table[past.table[:, DETAIL] == MOVING, LEFT]
    if not len(times):
        return past
    return past._replace(coef=without_gradient(past.coef, _MOVING_JUMP.format(times[0])))


def _switches(at: Function, s: Tensor, corners: bool = False) -> dict[Key, Switch]:
    """The switches that the function passes through at the time s."""
    switches = Reading(at, [s], {}).switches
    return {key: switch for key, switch in switches.items() if corners or not switch.form.corner}


def _crossing(
    at: Function, sides: tuple[float, float], corners: bool = False
) -> list[tuple[Key, int, Tensor]]:
    """Each entry that is thrown between two times, with the sum of its arguments at the two.

    The sum also serves an argument that is flat on one side, as in relu(g) > 0.
    """
    before, after = (
        _switches(at, torch.tensor(side, dtype=torch.float64), corners) for side in sides
    )
    found = []
    for key in before.keys() & after.keys():
        a, b = before[key].form, after[key].form
        if a.level.shape == b.level.shape:
            g = (a.argument + b.argument).flatten()
            entries = (a.level != b.level).flatten().nonzero()[:, 0].tolist()
            found += [(key, entry, g[entry]) for entry in entries]
    return found


def _speed(at: Function, time: float, key: Key, entry: int) -> float:
    """dg/ds for one entry of a switch, or NaN if autograd cannot tell."""
    s = torch.tensor(time, dtype=torch.float64, requires_grad=True)
    g = _switches(at, s)[key].form.argument.flatten()[entry]
    slope = torch.autograd.grad(g, s, allow_unused=True)[0] if g.requires_grad else None
    return math.nan if slope is None else slope.item()


def _shifted(past: Past, piece: int, shift: Tensor) -> Past:
    """The past with a copy of one piece put before it, which carries the shift of its start."""
    table = np.insert(past.table, piece, past.table[piece], 0)
    table[piece, DETAIL] = MOVING
    table[piece + 1, LEVEL] = SMOOTH
    own = past.coef[piece]
    carrier = torch.cat([own[:SHIFT], shift.to(own).expand_as(own[SHIFT:])])
    return Past(table, torch.cat([past.coef[:piece], carrier[None], past.coef[piece:]]), past.start)


def without_gradient(coef: Tensor, message: str, *causes: Tensor) -> Tensor:
    """The same coefficients, which raise with the message if a gradient reaches them."""
    return _Refusal.apply(coef, message, *causes)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coef: Tensor, message: str, *causes: Tensor) -> Tensor:
        ctx.message = message
        return coef.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, ...]:
        if cotangent.any():
            raise NotImplementedError(ctx.message)
        return (None,) * len(ctx.needs_input_grad)
