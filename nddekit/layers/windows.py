"""A long series, cut into short windows that are solved as one batch."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nddekit.models.series import Series
from nddekit.progress import progress

from .curve import Curve, interpolate
from .flows import NeuralDDE

Index = slice | Sequence[int] | np.ndarray | Tensor


class Windows:
    """Short stretches of one series, each forecast from the smoothed data before it.

    Parameters
    ----------
    t, data
        Increasing times ``(n,)``, even or not, and samples ``(n,)`` or ``(n, d)``, NaN if missing.
    length
        How far each window is forecast, in the units of `t`. A window's own clock starts at 0.
    reach
        How much history a window needs: the longest that a delay may become.
    stride
        The time between the starts of windows. By default, an eighth of `length`.

    Examples
    --------
    >>> from . import NeuralDDE
    >>> t = np.linspace(0, 30, 301)
    >>> windows = Windows(t, np.sin(t), length=4, reach=2)
    >>> bool(windows.loss(NeuralDDE(lambda t, x, y: -y, np.pi / 2)) < 1e-6)
    True
    """

    def __init__(
        self,
        t: ArrayLike,
        data: ArrayLike,
        length: float,
        reach: float,
        stride: float | None = None,
    ) -> None:
        stride = length / 8 if stride is None else stride
        if not (length > 0 and stride > 0 and reach >= 0):
            raise ValueError(
                f"length and stride must be positive and reach at least 0, "
                f"not {length}, {stride} and {reach}"
            )
        curve = Curve(t, data)
        stride = curve.step * max(1, round(stride / curve.step))
        starts = torch.arange(0, curve.span, stride, dtype=torch.float64)
        margin = 1e-6 * curve.step  # so that rounding does not decide which window has a sample
        first = torch.searchsorted(curve.t, starts + margin)
        last = torch.searchsorted(curve.t, starts + length + margin)
        seen = curve.seen.any(1).cumsum(0)
        usable = curve.covers(starts, reach) & (starts + length <= curve.span + margin)
        usable &= seen[last - 1] > seen[first - 1]
        if not usable.any():
            raise ValueError(
                f"no window of length {length:g} after a history of {reach:g} fits in these "
                f"samples, which span {curve.span:g}; shorten one of them"
            )
        self.curve = curve
        self.length = length
        self.reach = reach
        self.starts = starts[usable]
        self._first = first[usable]  # each window's samples are first, ..., last - 1
        self._last = last[usable]

    def __len__(self) -> int:
        return len(self.starts)

    def loss(self, layer: nn.Module, index: Index = slice(None)) -> Tensor:
        """The mean squared error of the forecasts, over all windows or those in `index`."""
        curve = self.curve
        starts = self.starts[index]
        first = self._first[index]
        module = cast(NeuralDDE, getattr(layer, "module", layer))  # in DistributedDataParallel
        if (module.delays > self.reach * (1 + 1e-6)).any():
            raise ValueError(
                f"the delays {module.delays.tolist()} go beyond reach={self.reach:g}; raise reach, "
                "or bound them with learn_delays=(low, high)"
            )
        # The solver stops on each knot of the history, and fixed steps see no finer than dt / 2.
        spacing = max(curve.spacing, (getattr(module, "options", {}).get("dt") or 0) / 2)
        before = _clock(-max(self.reach, curve.step), 0, spacing)
        after = _clock(0, self.length, min(spacing, self.length / 32))
        x = layer(Series(before, curve(before[:, None] + starts), "cubic"), after)

        # Each window has its own sample times: read them off its own column of the solution.
        count = self._last[index] - first
        window = torch.repeat_interleave(count)
        sample = torch.arange(len(window)) + (first - count.cumsum(0) + count)[window]
        position = (curve.t[sample] - starts[window]) / after[1]
        forecast = interpolate(x[..., : curve.data.shape[1]], position, window)
        return (forecast - curve.data[sample].to(x))[curve.seen[sample]].square().mean()

    def train(
        self, layer: nn.Module, steps: int = 500, batch: int = 64, lr: float = 0.01, seed: int = 0
    ) -> np.ndarray:
        """Train `layer` in place, by Adam on random batches, and return the loss at each step."""
        optimizer = torch.optim.Adam(layer.parameters(), lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        random = np.random.default_rng(seed)
        losses = []
        for _ in progress(range(steps), "training"):
            optimizer.zero_grad()
            loss = self.loss(layer, random.choice(len(self), min(batch, len(self)), replace=False))
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return np.array(losses)


def _clock(start: float, end: float, spacing: float) -> Tensor:
    """Four or more even times, no further apart than `spacing`."""
    pieces = max(3, math.ceil((end - start) / spacing - 1e-6))
    return torch.linspace(start, end, pieces + 1, dtype=torch.float64)
