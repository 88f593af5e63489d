"""Jumps in a history whose times depend on what is being learned.

The engine takes a history's breakpoints as fixed, so such a gradient would lack a term. Here it is
made to raise instead.
"""

from typing import Any

import torch
from torch import Tensor

from nddekit.backends.tensor.switches.reading import Reading
from nddekit.engine.mesh import LEFT, LEVEL
from nddekit.models.pieces import Past

from .sampling import SLIVER, Function

EARLIER_JUMPS = (
    "A gradient cannot pass back into an earlier solution that has doses, events or neutral terms "
    "within a delay of where it is continued. Solve the whole span in one call, or continue a "
    "copy.deepcopy of it, which has no gradients."
)
_MOVING_JUMP = (
    "The history jumps near t = {:.6g}, at a time that depends on a tensor that needs a gradient, "
    "and that gradient is not supported. Smooth the jump, as with a sigmoid, or detach its time."
)
BESIDE = 100 * SLIVER  # of the history's length: how far to each side of a jump to look


def guard_moving_jumps(function: Function, past: Past) -> Past:
    """The same past, which refuses a gradient if one of the function's jumps moves."""
    inner = past.table[1:-1]
    jumps = torch.from_numpy(inner[inner[:, LEVEL] == 0, LEFT])
    if not (len(jumps) and torch.is_grad_enabled()):
        return past
    margin = BESIDE * (past.table[-1, LEFT] - past.table[0, LEFT])
    before = Reading(function, [jumps - margin], {}).switches
    after = Reading(function, [jumps + margin], {}).switches
    for key in before.keys() & after.keys():
        form = before[key].form
        if form.argument.requires_grad and not torch.equal(form.level, after[key].form.level):
            message = _MOVING_JUMP.format(jumps[0].item())
            return past._replace(coef=without_gradient(past.coef, message, form.argument))
    return past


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
