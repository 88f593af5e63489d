"""A long series, cut into short windows that are solved as one batch."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nddekit.models.series import Series
from nddekit.progress import progress

from .curve import interpolate, smooth

GAP = 10  # median spacings without a sample, across which the curve is not trusted


class Samples:
    """Checked samples, and `curve`, their smoothed values every `spacing`. Time starts at 0."""

    def __init__(self, t: Any, data: Any) -> None:
        if not torch.is_tensor(t) and np.asarray(t).dtype.kind not in "iuf":
            raise TypeError("t must be numbers; turn dates into, say, days since the first")
        t, data = (
            (
                each.detach().cpu() if torch.is_tensor(each) else torch.tensor(np.array(each))
            ).double()
            for each in (t, data)
        )
        if t.ndim != 1 or data.ndim not in (1, 2) or len(t) != len(data):
            raise ValueError(f"t must be (n,) and data (n,) or (n, d), not {t.shape}, {data.shape}")
        if not (t.isfinite().all() and (t.diff() > 0).all()) or data.isinf().any():
            raise ValueError("t must be finite and increasing, and data finite or NaN (missing)")
        self.data = data if data.ndim == 2 else data[:, None]
        seen = ~self.data.isnan().T
        if seen.sum(1).min() < 10:
            raise ValueError(f"every state needs at least 10 samples, not {seen.sum(1).tolist()}")
        self.ends, self.t, self.span = t[[0, -1]].tolist(), t - t[0], float(t[-1] - t[0])
        size = min(round(self.span / float(t.diff().median())) + 1, 8 * len(t))
        self.spacing = self.span / (size - 1)
        self.grid = torch.linspace(0, self.span, size, dtype=torch.float64)
        columns, lost = [], torch.zeros(size, dtype=torch.bool)
        for column, known in zip(self.data.T, seen, strict=True):
            columns.append(smooth(self.t[known] / self.spacing, column[known], size))
            edges = torch.cat([self.t[:1], self.t[known], self.t[-1:]])
            gaps = edges.diff()
            lost |= gaps[torch.searchsorted(edges[1:-1].clone(), self.grid)] > GAP * gaps.median()
        self.curve, self._lost = torch.stack(columns, 1), lost.cumsum(0)

    def __call__(self, s: Tensor) -> Tensor:
        """The curve at the times `s`, as ``(*s.shape, d)``."""
        return interpolate(self.curve, s / self.spacing)

    def misfit(self) -> Tensor:
        """The mean squared distance from the curve to the samples."""
        return (self(self.t) - self.data)[~self.data.isnan()].square().mean()

    def covers(self, s: Tensor, reach: float) -> Tensor:
        """Whether there are samples all along [s - reach, s]."""
        first, last = (torch.searchsorted(self.grid[:-1], end) for end in (s - reach, s))
        return (s >= reach) & (self._lost[first] == self._lost[last])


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
        self, t: Any, data: Any, length: float, reach: float, stride: float | None = None
    ) -> None:
        self.samples = samples = t if isinstance(t, Samples) else Samples(t, data)
        stride = length / 8 if stride is None else stride
        if not (length > 0 and stride > 0 and reach >= 0):
            raise ValueError(
                f"length and stride must be positive and reach at least 0, "
                f"not {length}, {stride} and {reach}"
            )
        starts = samples.grid[:: max(1, round(stride / samples.spacing))].contiguous()
        margin = 1e-6 * samples.spacing
        first, last = (torch.searchsorted(samples.t, starts + s + margin) for s in (0, length))
        seen = (~samples.data.isnan()).any(1).cumsum(0)
        usable = samples.covers(starts, reach) & (starts + length <= samples.span + margin)
        usable &= seen[last - 1] > seen[first - 1]
        if not usable.any():
            raise ValueError(
                f"no window of length {length:g} after a history of {reach:g} fits in these "
                f"samples, which span {samples.span:g}; shorten one of them"
            )
        self.starts, self._first, self._last = starts[usable], first[usable], last[usable]
        self.reach = reach
        back, ahead = (max(3, math.ceil(s / samples.spacing - 1e-6)) for s in (reach, length))
        clock = samples.spacing * torch.arange(-back, ahead + 1, dtype=torch.float64)
        self.before, self.times = clock[: back + 1], clock[back:]

    def __len__(self) -> int:
        return len(self.starts)

    def loss(self, layer: Any, index: Any = slice(None)) -> Tensor:
        """The mean squared error of the forecasts, over all windows or those in `index`."""
        samples, starts, first = self.samples, self.starts[index], self._first[index]
        delays = getattr(layer, "module", layer).delays  # also inside DistributedDataParallel
        if (delays > self.reach * (1 + 1e-6)).any():
            raise ValueError(
                f"the delays {delays.tolist()} go beyond reach={self.reach:g}; raise reach, or "
                "bound them with learn_delays=(low, high)"
            )
        x = layer(Series(self.before, samples(self.before[:, None] + starts), "cubic"), self.times)

        # Each window has its own sample times: read them off its own column of the solution.
        count = self._last[index] - first
        window = torch.repeat_interleave(count)
        sample = torch.arange(len(window)) + (first - count.cumsum(0) + count)[window]
        position = (samples.t[sample] - starts[window]) / samples.spacing
        forecast = interpolate(x[..., : samples.data.shape[1]], position, window)
        target = samples.data[sample].to(x)
        return (forecast - target.nan_to_num())[~target.isnan()].square().mean()

    def train(
        self, layer: nn.Module, steps: int = 500, batch: int = 64, lr: float = 0.01, seed: int = 0
    ) -> np.ndarray:
        """Train `layer` in place, by Adam on random batches, and return the loss at each step."""
        optimizer = torch.optim.Adam(layer.parameters(), lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        random, losses = np.random.default_rng(seed), []
        for _ in progress(range(steps), "training"):
            optimizer.zero_grad()
            loss = self.loss(layer, random.choice(len(self), min(batch, len(self)), replace=False))
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return np.array(losses)
