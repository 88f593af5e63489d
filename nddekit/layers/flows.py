"""Layers whose output is the solution of a delay or an ordinary differential equation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nddekit.arrays import as_array, as_tensor
from nddekit.models.dde import DDE
from nddekit.models.series import Series
from nddekit.solver import solve
from nddekit.solver.functions import largest_weight
from nddekit.solver.solution import Solution


class NeuralDDE(nn.Module):
    """The map from a history φ to x(T), where x' = field(t, x(t), x(t - τ_1), ...).

    Parameters
    ----------
    field
        ``field(t, x, *delayed)``, such as an `MLP` or a `ConvField`.
    delays
        One positive number, or several. ``layer.delays`` holds their present values.
    T
        The end time.
    learn_delays
        True trains the delays and keeps them positive. ``(low, high)``, or one such pair for each
        delay, trains them within those bounds.
    augment
        How many zero channels to append to the input, on the axis after the batch.
    history_field
        Makes a NODE+NDDE: the input is x(-τ) for the longest delay, and the history is the
        solution of x' = history_field(t, x) on [-τ, 0].
    **options
        For `nddekit.solve`, such as ``method="rk4", dt=0.25``.

    Examples
    --------
    >>> reflect = NeuralDDE(lambda t, x, y: -2 * y, delays=1.0, T=1.0)
    >>> reflect(torch.tensor([[1.0], [-3.0]])).round(decimals=4)
    tensor([[-1.],
            [ 3.]])
    """

    start: Tensor
    bounds: Tensor | None

    def __init__(
        self,
        field: Callable[..., Tensor],
        delays: float | Sequence[float] | Tensor = 1.0,
        T: float = 1.0,
        *,
        learn_delays: bool | Sequence | Tensor = False,
        augment: int = 0,
        history_field: Callable[..., Tensor] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if torch.is_tensor(delays) and delays.requires_grad:
            raise ValueError("the layer keeps its own delays; give numbers, and learn_delays=True")
        start = as_tensor(delays, "delays").detach().double().reshape(-1).clone()
        if not (start.isfinite() & (start > 0)).all():
            raise ValueError(f"delays must be positive and finite, not {start.tolist()}")
        if not T > 0 or augment < 0:
            raise ValueError(f"T must be positive and augment at least 0, not {T} and {augment}")
        bounds = None if isinstance(learn_delays, bool) else delay_bounds(learn_delays)
        if bounds is not None and (
            len(bounds) not in (1, len(start))
            or not ((bounds[:, 0] < start) & (start < bounds[:, 1])).all()
        ):
            raise ValueError(f"delays {start.tolist()} must start inside {bounds.tolist()}")
        self.field = field
        self.history_field = history_field
        self.T = T
        self.augment = augment
        self.options = options
        self.register_buffer("start", start)
        self.register_buffer("bounds", bounds)
        self.shift = None if learn_delays is False else nn.Parameter(torch.zeros_like(start))

    @property
    def delays(self) -> Tensor:
        """The delays, ``(k,)``. `shift` moves their logarithm, or their logit within `bounds`.

        So no step of an optimiser can make a delay negative, or take it past a bound.
        """
        if self.shift is None:
            return self.start.clone()
        if self.bounds is None:
            return self.start * self.shift.exp()
        low, high = self.bounds.T
        share = (self.start - low) / (high - low)
        return low.lerp(high, (share.logit() + self.shift).sigmoid())

    def forward(self, history: Any, t: ArrayLike | None = None) -> Tensor:
        """x(T), shaped like the augmented input; or, given `t`, ``(len(t), *that shape)``."""
        return self.solve(history, t).x[-1 if t is None else slice(None)]

    def solve(self, history: Any, t: ArrayLike | None = None) -> Solution:
        """The whole solution, from a tensor or any other history that `nddekit.solve` takes."""
        t = [0.0, self.T] if t is None else t
        delays = self.delays
        if self.history_field is not None:
            t0 = float(as_array(t, "t")[0])
            history = self._lead_in(self.history_field, history, t0, delays.max())
        elif self.augment:
            history = self._augmented(history)
        return solve(DDE(self.field, delays), history, t, **self.options)

    def _augmented(self, x: Any, axis: int = 1) -> Any:
        if isinstance(x, Series):
            return Series(x.times, self._augmented(x.values, 2), x.kind)
        if callable(x):
            return lambda s: self._augmented(x(s), 2)
        weight = None if isinstance(x, Tensor) else largest_weight(self.field)
        x = as_tensor(x, "history")
        x = x if weight is None else x.to(weight)  # plain numbers follow the weights, as in `solve`
        x = x[..., None] if x.ndim < axis else x
        return nn.functional.pad(x, [0, 0] * max(x.ndim - axis - 1, 0) + [0, self.augment])

    def _lead_in(self, field: Callable[..., Tensor], x: Any, t0: float, tau: Tensor) -> Solution:
        """The history that the ODE makes from `x` on [t0 - τ, t0]."""
        if callable(x):
            raise TypeError("a NODE+NDDE makes its own history; give it a tensor, the value x(-τ)")
        x = self._augmented(x)
        begin = t0 - tau.detach()
        if tau.requires_grad:
            # To start δ earlier is to start from x + δ x'. Here δ is 0, but has τ's gradient.
            x = x + (tau - tau.detach()) * field(begin, x)
        return solve(DDE(field, []), x, [float(begin), t0], **self.options)

    def extra_repr(self) -> str:
        delays = ", ".join(f"{tau:.4g}" for tau in self.delays.tolist())
        return f"delays=[{delays}], T={self.T:g}, augment={self.augment}"


class NeuralODE(NeuralDDE):
    """The baseline x' = field(t, x): a `NeuralDDE` with no delays.

    Examples
    --------
    >>> NeuralODE(lambda t, x: -x, augment=1)(torch.ones(1, 1)).round(decimals=2)
    tensor([[0.3700, 0.0000]])
    """

    def __init__(
        self, field: Callable[..., Tensor], T: float = 1.0, *, augment: int = 0, **options: Any
    ) -> None:
        super().__init__(field, (), T, augment=augment, **options)


def delay_bounds(bounds: ArrayLike) -> Tensor:
    """One pair (low, high) or several, as a ``(k, 2)`` tensor."""
    box = torch.atleast_2d(as_tensor(bounds, "bounds").detach().double()).clone()
    if box.shape[1:] != (2,) or not all(0 <= low < high < torch.inf for low, high in box):
        raise ValueError(
            f"the bounds of a delay are (low, high) with 0 ≤ low < high, not {box.tolist()}; "
            "for several delays give a list of such pairs"
        )
    return box
