"""What `solve` returns, and its one link to autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.settings import Settings
from nddekit.models.pieces import Past


class Run:
    """One solve on one of the engine's backends."""

    span: tuple[float, float]
    settings: Settings
    inputs: Sequence[Tensor]  # what the solution depends on
    one_mesh: bool
    steps: int
    evaluations: int
    past: Callable[[float], Past]  # the history, for a given reach back from the initial time
    pulled: tuple[np.ndarray, Tensor] | None = None  # the last backward pass's times and cotangents

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        """x, or x', at the times."""
        raise NotImplementedError

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> Sequence[Tensor | None]:
        """The gradient of <cotangents, x(times)> for each of the inputs."""
        raise NotImplementedError

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the steps, and which of them are breakpoints."""
        raise NotImplementedError

    def costate(self, times: np.ndarray, cotangents: Tensor) -> Tensor:
        """Sweep, and return the costate at the start of each step of the mesh that results."""
        raise NotImplementedError

    def require(self, times: np.ndarray) -> None:
        """Raise unless the times are in the span."""
        start, end = self.span
        slack = 1e-7 * (end - start)  # for times that were rounded to float32
        inside = (times >= start - slack) & (times <= end + slack)
        if not inside.all():
            raise ValueError(
                f"The solution is known on [{start:g}, {end:g}], but was asked for at "
                f"{times[np.argmin(inside)]:g}. Solve over a span that holds that time."
            )

    def sample(self, times: np.ndarray) -> Tensor:
        """x at the times, in autograd's graph."""
        if self.inputs and torch.is_grad_enabled():
            return _Sample.apply(self, times, *self.inputs)
        return self.values(times)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, times: np.ndarray, *inputs: Tensor) -> Tensor:
        ctx.run, ctx.times = run, times
        return run.values(times)

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run
        run.pulled = ctx.times, cotangents.detach()
        gradients = run.gradients(*run.pulled)
        if torch.is_grad_enabled():
            gradients = [g if g is None else final(g, cotangents, *run.inputs) for g in gradients]
        return None, None, *gradients


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Tensor, *inputs: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError(
            "Second derivatives of a solution are not supported, because breakpoints move with "
            "the delay. Take finite differences of the gradient."
        )


def final(derivative: Tensor, *inputs: Tensor) -> Tensor:
    """Mark a derivative as depending on the inputs in a way that autograd must not follow."""
    return _Final.apply(derivative, *inputs)


class Solution:
    """The result of `solve`.

    Attributes
    ----------
    x : (len(t), *batch, *state)
        The solution at the requested times.
    """

    def __init__(self, run: Run, times: np.ndarray) -> None:
        self.run, self._times = run, times
        self.x = run.sample(times)

    def __repr__(self) -> str:
        start, end = self.run.span
        return f"Solution(on [{start:g}, {end:g}], x of shape {tuple(self.x.shape)})"

    def __call__(self, s: Any) -> Tensor:
        """x at any times in the span, with the shape (*s.shape, *batch, *state)."""
        s = as_tensor(s, "s")
        times = as_array(s).reshape(-1)
        self.run.require(times)
        x = self.run.sample(times)
        if s.requires_grad and torch.is_grad_enabled():
            x = _Shift.apply(x, s, self.run, times)
        return x.reshape(s.shape + x.shape[1:])

    @property
    def t(self) -> Tensor:
        """The requested times."""
        return torch.tensor(self._times)

    @property
    def steps(self) -> int:
        """The number of steps; for a batch of equations, the largest."""
        return self.run.steps

    @property
    def evaluations(self) -> int:
        """The number of stages that the forward solve evaluated, rejected steps' too."""
        return self.run.evaluations

    @property
    def mesh(self) -> Tensor:
        """The ends of the steps."""
        return torch.from_numpy(self._shared().mesh()[0])

    @property
    def breakpoints(self) -> Tensor:
        """The initial time, and each later breakpoint that a step stopped on."""
        mesh, rough = self._shared().mesh()
        return torch.from_numpy(mesh[rough])

    def costate(self) -> tuple[Tensor, Tensor]:
        """After `backward`: the start of each step, and there the loss's derivative in the state.

        This is the discrete counterpart of -λ in Stephany et al., and matches it to first order
        in the step. `nk.adjoint` gives λ itself to the tolerance.
        """
        if self.run.pulled is None:
            raise ValueError("Call backward() on a loss of this solution, with the adjoint, first.")
        costate = self._shared().costate(*self.run.pulled)
        return self.mesh[:-1], costate

    def _shared(self) -> Run:
        if not self.run.one_mesh:
            raise ValueError(
                "Each member of a batch of equations has its own mesh. Solve just one."
            )
        return self.run


class _Shift(torch.autograd.Function):
    """Give x(s) its derivative in s."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, s: Tensor, run: Run, times: np.ndarray) -> Tensor:
        ctx.s, ctx.run, ctx.times = s, run, times
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        s, run = ctx.s, ctx.run
        slope = final(run.values(ctx.times, sloping=True).detach(), s, *run.inputs)
        return cotangents, (cotangents * slope).reshape(*s.shape, -1).sum(-1).to(s), None, None
