"""What `solve` returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_array, as_tensor

from .run import Run, final


class Solution:
    """The result of `solve`. A deep copy or a pickle of it has the values, and no gradients.

    Attributes
    ----------
    x : (len(t), *batch, *state)
        The solution at the requested times.
    """

    def __init__(self, run: Run, times: np.ndarray) -> None:
        self.run = run
        self._times = times
        self.x = run.sample(times)
        self.as_history: dict[Any, Any] = {}  # its pieces, as later solves have taken them

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": self.run.detached(), "x": self.x.detach(), "as_history": {}}

    def __copy__(self) -> "Solution":
        twin = object.__new__(Solution)
        vars(twin).update(vars(self))
        return twin

    def thinned(self, kept: np.ndarray) -> "Solution":
        """The same solution, reported at only these positions of `t`."""
        twin = self.__copy__()
        twin._times = self._times[kept]
        twin.x = self.x[kept]
        return twin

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
        return self.run.effort()[0]

    @property
    def evaluations(self) -> int:
        """The number of stages that the forward solve evaluated, rejected steps' too."""
        return self.run.effort()[1]

    @property
    def compiled(self) -> bool:
        """Whether it was solved in the compiled engine, and not on tensors."""
        return not self.run.why_tensors

    @property
    def reason(self) -> str:
        """Why it was solved in that way."""
        return self.run.why_tensors or "Every operation of the model can be compiled."

    @property
    def mesh(self) -> Tensor:
        """The ends of the steps."""
        return torch.from_numpy(self._shared().mesh()[0])

    @property
    def breakpoints(self) -> Tensor:
        """The initial time, and each later breakpoint that a step stopped on."""
        mesh, rough = self._shared().mesh()
        return torch.from_numpy(mesh[rough])

    @property
    def events(self) -> Tensor:
        """The times at which an `nk.crossing` fired. Gradients flow back through them."""
        return self._shared().events()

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
        ctx.s = s
        ctx.run = run
        ctx.times = times
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        s = ctx.s
        run = ctx.run
        slope = final(run.values(ctx.times, sloping=True).detach(), s, *run.inputs)
        return cotangents, (cotangents * slope).reshape(*s.shape, -1).sum(-1).to(s), None, None
