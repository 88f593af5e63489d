"""How far a model's solution is from the data."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nddekit.arrays import as_times
from nddekit.checks import require_known, samples
from nddekit.solver import solve
from nddekit.solver.solution import Solution

from . import parameters
from .parameters import Model

Loss = str | Callable[[Tensor, Tensor], Tensor]


class Objective:
    """A model, the data, and the loss between them. `nk.train` describes the arguments."""

    def __init__(
        self,
        model: Model,
        t: ArrayLike,
        data: ArrayLike,
        history: Any,
        loss: Loss,
        options: dict[str, Any],
    ) -> None:
        self.model = model
        self.loss = loss
        self.options = options
        self.t = torch.from_numpy(as_times(t, "t", 2))
        self.data = torch.from_numpy(samples(self.t, data, most_axes=None)[1])
        if not callable(loss):
            require_known(loss, ("integral", "squares"), "loss, nor a function of (x, data)")
        self.assumes_rest = history is None
        if history is None:
            if self.data[0].isnan().any():
                raise ValueError("the first row of data has a gap, so give the history yourself")
            history = parameters.constant(model, self.data[0])
        self.history = history
        self.tensors = parameters.tensors(model, history)

        weight = torch.ones_like(self.t)
        if loss == "integral":  # the trapezoidal rule, and the terminal cost
            half = self.t.diff() / 2
            weight[:-1] = half
            weight[1:] += half
        rows = self.data.reshape(len(weight), -1)
        self._weight = weight[:, None] * ~rows.isnan()
        self._target = rows.nan_to_num()

    def solve(self) -> Solution:
        """The solution at the model's present values."""
        return solve(self.model, self.history, self.t, **self.options)

    def __call__(self, x: Tensor) -> Tensor:
        """The loss of one solution."""
        if x.squeeze().shape != self.data.squeeze().shape and not callable(self.loss):
            raise ValueError(
                f"the solution has shape {tuple(x.shape)} and data {tuple(self.data.shape)}; "
                "they must match, so give a column of NaN for a state that was not measured"
            )
        if callable(self.loss):
            fits = x.numel() == self.data.numel()
            return self.loss(x, (self.data.reshape(x.shape) if fits else self.data).to(x))
        miss = x.reshape(self._target.shape) - self._target.to(x)
        return (self._weight.to(x) * miss * miss).sum()

    def each(self, x: Tensor) -> Tensor:
        """The losses of solutions stacked along axis 1."""
        if callable(self.loss) or x[:, 0].squeeze().shape != self.data.squeeze().shape:
            return torch.stack([self(member) for member in x.unbind(1)])
        miss = x.flatten(2) - self._target.to(x)[:, None]
        return miss.square_().mul_(self._weight.to(x)[:, None]).sum(0).sum(-1)
