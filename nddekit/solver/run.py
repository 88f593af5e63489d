"""One solve on one of the backends, and its link to autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.compiled.driver import Steps
from nddekit.backends.tensor.switches.reading import Levels
from nddekit.backends.tensor.torch_internals import bare_apply, inside_transform
from nddekit.engine.settings import Settings
from nddekit.models.pieces import Past

TIME_SLACK = 1e-7  # of the span, for times that were rounded to float32


class Run:
    """What a `Solution` needs of a solve."""

    span: tuple[float, float]
    settings: Settings
    inputs: Sequence[Tensor] = ()  # what the solution depends on
    one_mesh: bool = True
    why_tensors = ""  # the reason, if it did not run in the compiled engine
    pulled: tuple[np.ndarray, Tensor] | None = None  # the last backward pass's times and cotangents

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        """x, or x', at the times."""
        raise NotImplementedError

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> Sequence[Tensor | None]:
        """The gradient of <cotangents, x(times)> for each of the inputs."""
        raise NotImplementedError

    def costate(self, times: np.ndarray, cotangents: Tensor) -> Tensor:
        """Sweep, and return -λ at the start of each step of the mesh that results."""
        raise NotImplementedError

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the steps, and which of them are breakpoints."""
        raise NotImplementedError

    def plain_steps(self) -> Steps | None:
        """The steps of one equation on the CPU, if they reached the end and x never jumped."""
        return None

    def swept(self, times: np.ndarray, pushes: np.ndarray) -> Steps:
        """The same, as refined by a sweep for these pushes, which are (time, 1, state)."""
        raise NotImplementedError

    def events(self) -> Tensor:
        """The times of the events, in autograd's graph."""
        return torch.empty(0, dtype=torch.float64)

    def jump_times(self) -> np.ndarray:
        """The times at which x jumps, or at which a neutral term makes x' jump."""
        return np.empty(0)

    def woken(self) -> float:
        """When a state last left zero while a switch was at rest, if one still is."""
        return -np.inf

    def levels_at(self, t: float) -> Levels:
        """How a field's switches stand at the time t, for a solve that continues from there."""
        return {}

    def effort(self) -> tuple[int, int]:
        """The numbers of steps and of evaluations."""
        raise NotImplementedError

    def past(self, reach: float) -> Past:
        """The history and the initial value, for a given reach back from the initial time."""
        raise NotImplementedError

    def detached(self) -> "Run":
        """The same solution as plain data, which can be copied and pickled."""
        raise NotImplementedError

    def require(self, times: np.ndarray) -> None:
        """Raise unless the times are in the span."""
        start, end = self.span
        slack = TIME_SLACK * (end - start)
        inside = (times >= start - slack) & (times <= end + slack)
        if not inside.all():
            raise ValueError(
                f"The solution is known on [{start:g}, {end:g}], but was asked for at "
                f"{times[np.argmin(inside)]:g}. Solve over a span that holds that time."
            )

    def sample(self, times: np.ndarray) -> Tensor:
        """x at the times, in autograd's graph."""
        if self.inputs and torch.is_grad_enabled():
            apply = _Sample.apply if inside_transform() else _apply_sample
            return apply(self, times, *self.inputs)
        return self.values(times)

    def pull(self, times: np.ndarray, cotangents: Tensor, *origins: Tensor) -> Sequence[Any]:
        """`gradients`, for a backward pass that was given the `origins`."""
        self.pulled = times, cotangents.detach()
        gradients = self.gradients(*self.pulled)
        if torch.is_grad_enabled():
            return [g if g is None else final(g, *origins, *self.inputs) for g in gradients]
        return gradients


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, times: np.ndarray, *inputs: Tensor) -> Tensor:
        ctx.run = run
        ctx.times = times
        return run.values(times)

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run.pull(ctx.times, cotangents, cotangents)


_apply_sample = bare_apply(_Sample)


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
