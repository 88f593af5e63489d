"""What a jump of f adds to the gradient.

If an entry of a switch's argument is larger by δg, the jump comes sooner by δg / speed, and x ends
up larger by δg (f⁺ - f⁻) / speed. A *kick* is that change, as a tensor whose value is 0 and whose
graph runs through g. So autograd passes it on to the state, the past, thresholds and dead times.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reading import Key, Reading


class Share(NamedTuple):
    """One entry's part in a kick. In a batch, that touches only one member's states."""

    key: Key
    entry: int
    states: Tensor  # the indices at which f jumps
    size: Tensor  # (f⁺ - f⁻) / speed at each of them


def speed(reading: Reading, key: Key, entry: int, slopes: Sequence[Tensor]) -> float:
    """dg/dt for one entry, given the slopes of the reading's arguments in time."""
    g = reading.switches[key].form.argument.flatten()[entry]
    parts = torch.autograd.grad(g, reading.arguments, retain_graph=True, allow_unused=True)
    pairs = zip(parts, slopes, strict=True)
    return sum((part * slope).sum().item() for part, slope in pairs if part is not None)


def kick(reading: Reading, shares: Sequence[Share]) -> Tensor:
    """The kick, from a reading just before the jump."""
    value = reading.value
    changes = []
    for share in shares:
        g = reading.switches[share.key].form.argument.flatten()[share.entry]
        changes.append(share.size * (g - g.detach()).to(value.dtype))
    states = torch.cat([share.states for share in shares])
    return value.new_zeros(value.numel()).index_add(0, states, torch.cat(changes)).view(value.shape)


def tied(reading: Reading) -> Tensor:
    """The reading's value, with each switch's argument in its graph.

    So a threshold is known to matter before it is reached, and if it never is its gradient is 0.
    """
    arguments = [switch.form.argument for switch in reading.switches.values()]
    learned = [g for g in arguments if g.requires_grad]
    return _Tie.apply(reading.value, *learned) if learned else reading.value


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *others: Tensor) -> Tensor:
        ctx.count = len(others)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent, *[None] * ctx.count
