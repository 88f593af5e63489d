"""Families of functions of the present and delayed states, each a weighted sum of features."""

from collections.abc import Callable

import torch
from torch import Tensor

Features = Callable[..., Tensor]  # from x(t), x(t - τ_1), ..., each (n, d), to (n, features)

STRAIGHT = 3.0  # linear features are scaled up by this, so that the ridge holds them back least
MOST_BENDS = 6  # tanh features for each input, spread over the range of a state of unit size
MIXED = 40  # tanh features of random combinations of all the inputs


def _bends(inputs: int) -> Tensor:
    count = min(MOST_BENDS, 200 // inputs)
    return torch.linspace(-2.1, 2.1, count + 2)[1:-1]


def flexible(inputs: int) -> Features:
    """Nearly any smooth function, of `inputs` numbers in all.

    Most features bend one input: wrong delays often fit some function, but rarely such a sum.
    """
    bends = _bends(inputs)
    mixed = (2 * torch.rand(1 + inputs, MIXED) - 1) / inputs**0.5
    weight = torch.cat([torch.eye(inputs).repeat(1, len(bends)), mixed[1:]], 1).double()
    bias = torch.cat([bends.repeat_interleave(inputs), 3 * mixed[0]]).double()

    def features(*states: Tensor) -> Tensor:
        z = torch.cat(states, -1)
        return torch.cat([STRAIGHT * z, (z @ weight + bias).tanh()], -1)

    return features


def feedback(x: Tensor, *delayed: Tensor) -> Tensor:
    """x' = -a x(t) + g(x(t - τ)), as for Mackey-Glass, the blowflies and a neuron."""
    past = torch.cat(delayed, -1)
    bent = [(past + bend).tanh() for bend in _bends(past.shape[-1])]
    return torch.cat([STRAIGHT * x, STRAIGHT * past, *bent], -1)


def growth(x: Tensor, *delayed: Tensor) -> Tensor:
    """x' = x(t) (a - b x(t - τ)), as for the logistic equation."""
    return STRAIGHT * torch.cat([x, *delayed, *(x * past for past in delayed)], -1)


SIMPLE: dict[Features, str] = {
    feedback: "decay with delayed feedback",
    growth: "growth at a rate set by the past",
}
