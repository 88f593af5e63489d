"""Networks that serve as the right-hand side ``field(t, x, *delayed)``."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class _Field(nn.Module):
    """Joins the present and delayed states along one axis, and hands them to `net`."""

    def __init__(self, net: nn.Sequential, size: int, delays: int, axis: int) -> None:
        super().__init__()
        self.net = net
        self.size = size
        self.delays = delays
        self.axis = axis

    def forward(self, t: Tensor, x: Tensor, *delayed: Tensor) -> Tensor:
        if len(delayed) != self.delays:
            raise ValueError(
                f"the model has {len(delayed)} delays and its field takes {self.delays}; "
                f"build the {type(self).__name__} with delays={len(delayed)}"
            )
        if x.ndim < -self.axis or x.shape[self.axis] != self.size:
            raise ValueError(
                f"the state has the shape {tuple(x.shape)}, but the {type(self).__name__} was "
                f"built for {self.size} on axis {self.axis}; count any augmentation too"
            )
        return self.net(torch.cat([x, *delayed], self.axis) if delayed else x)


class MLP(_Field):
    """A fully connected field on states of shape ``(*batch, states)``. It ignores the time.

    Parameters
    ----------
    states
        The size of the state, with any augmentation.
    delays
        How many delayed states it takes: 0 for an ODE.
    hidden, activation
        The width of each hidden layer, and what follows it.

    Examples
    --------
    >>> x = torch.ones(5, 3)
    >>> MLP(3, delays=2)(0.0, x, x, x).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        states: int,
        delays: int = 1,
        hidden: Sequence[int] = (32, 32),
        activation: Callable[[], nn.Module] = nn.Tanh,
    ) -> None:
        parts: list[nn.Module] = []
        for before, after in pairwise([states * (1 + delays), *hidden, states]):
            parts += [nn.Linear(before, after), activation()]
        super().__init__(nn.Sequential(*parts[:-1]), states, delays, axis=-1)


class ConvField(_Field):
    """1×1, 3×3 and 1×1 convolutions with ReLU, on images ``(batch, channels, height, width)``.

    `channels` counts any augmentation, and `delays` is as for `MLP`. It ignores the time.

    Examples
    --------
    >>> ConvField(3, delays=0, filters=8)(0.0, torch.ones(2, 3, 6, 6)).shape
    torch.Size([2, 3, 6, 6])
    """

    def __init__(self, channels: int, delays: int = 1, filters: int = 64) -> None:
        net = nn.Sequential(
            nn.Conv2d(channels * (1 + delays), filters, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(filters, filters, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(filters, channels, 1),
        )
        super().__init__(net, channels, delays, axis=-3)
