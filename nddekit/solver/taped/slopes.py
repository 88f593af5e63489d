"""A history's derivatives in the numbers that are being learned.

They are further results on its tape. So the quartics follow them too, though they can be far
rougher than the function: take b sin(ws) at b = 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.tensor.torch_internals import bare_apply

from . import tape as op
from .tape import Recorder, Symbols, Untaped

# For v = f(a, b): its derivative in a, and then in b.
PARTIALS: dict[int, tuple[Callable[[Symbols, Symbols, Symbols], Any], ...]] = {
    op.ADD: (lambda v, a, b: 1, lambda v, a, b: 1),
    op.SUBTRACT: (lambda v, a, b: 1, lambda v, a, b: -1),
    op.MULTIPLY: (lambda v, a, b: b, lambda v, a, b: a),
    op.DIVIDE: (lambda v, a, b: 1 / b, lambda v, a, b: -v / b),
    op.POWER: (lambda v, a, b: b * a ** (b - 1), lambda v, a, b: v * a.log()),
    op.SIN: (lambda v, a, b: a.cos(),),
    op.COS: (lambda v, a, b: -a.sin(),),
    op.EXP: (lambda v, a, b: v,),
    op.LOG: (lambda v, a, b: 1 / a,),
    op.TANH: (lambda v, a, b: 1 - v * v,),
    op.FALL: (lambda v, a, b: -v / (1 + (-a).exp()),),
}


def slopes(recorder: Recorder, results: np.ndarray, place: int) -> list[int]:
    """Add the results' derivatives in the number at this place to the tape, and return them.

    A switch that depends on it is refused, as the time of a jump needs `solver.moving_jumps`.
    """
    zero = recorder.symbols(0)
    found: dict[int, Symbols] = {}
    for n, (operation, *operands) in enumerate([*recorder.operations]):
        if operation == op.NUMBER and operands[0] == place:
            found[n] = recorder.symbols(1)
        if operation <= op.NUMBER or found.keys().isdisjoint(operands):
            continue
        v, a, b = (Symbols(recorder, at) for at in (n, *operands[:2]))
        if operation == op.CHOOSE:
            found[n] = recorder.apply(op.CHOOSE, a, *(found.get(at, zero) for at in operands[1:]))
        elif operation in PARTIALS:
            pairs = zip(PARTIALS[operation], operands, strict=False)
            first, *more = (found[at] * partial(v, a, b) for partial, at in pairs if at in found)
            found[n] = sum(more, first)
        else:
            raise Untaped
    if not recorder.detached.isdisjoint(found):
        raise Untaped
    return [found.get(n, zero).at.item() for n in results]


class _Learned(torch.autograd.Function):
    """Coefficients (pieces, terms, lanes, results) and the start (lanes, results), as tensors.

    The first lane holds the values, and each other their derivatives in one entry of the tensors.
    """

    @staticmethod
    def forward(
        ctx: Any, coef: np.ndarray, start: np.ndarray, shape: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.slopes = coef[:, :, 1:], start[1:]
        ctx.shapes = [tensor.shape for tensor in tensors]
        values = coef[:, :, 0].reshape(*coef.shape[:2], *shape)
        return torch.from_numpy(values), torch.from_numpy(start[0].reshape(shape))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_coef: Tensor, by_start: Tensor) -> tuple[Tensor | None, ...]:
        coef, start = ctx.slopes
        weights = by_coef.numpy().reshape(*coef.shape[:2], -1)
        flat = np.einsum("ptlr,ptr->l", coef, weights) + start @ by_start.numpy().ravel()
        gradients = []
        for shape in ctx.shapes:
            gradients.append(torch.from_numpy(flat[: shape.numel()].reshape(shape)))
            flat = flat[shape.numel() :]
        return None, None, None, *gradients


with_gradient: Callable[..., Any] = bare_apply(_Learned)
