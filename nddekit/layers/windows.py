"""A long series, cut into short windows that are solved as one batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nddekit.arrays import as_array
from nddekit.models.series import Series
from nddekit.progress import progress
from nddekit.solver.functions import largest_weight

from .curve import Curve, Stencil
from .flows import NeuralDDE, NeuralODE

Index = slice | Sequence[int] | np.ndarray | Tensor
# Adam's usual memory of 1,000 steps outlasts a training. The first, large gradients would then
# keep every later step short.
BETAS = 0.8, 0.9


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
        self.curve = Curve(t, data)
        self._cut(length, reach, length / 8 if stride is None else stride)

    @classmethod
    def of(cls, curve: Curve, length: float, reach: float, stride: float) -> "Windows":
        """The windows of samples that have already been smoothed."""
        windows = object.__new__(cls)
        windows.curve = curve
        windows._cut(length, reach, stride)
        return windows

    def _cut(self, length: float, reach: float, stride: float) -> None:
        if not (length > 0 and stride > 0 and reach >= 0):
            raise ValueError(
                f"length and stride must be positive and reach at least 0, "
                f"not {length}, {stride} and {reach}"
            )
        curve = self.curve
        starts = np.arange(0, curve.span, curve.step * max(1, round(stride / curve.step)))
        margin = 1e-6 * curve.step  # so that rounding does not decide which window has a sample
        first = curve.t.searchsorted(starts + margin)
        last = curve.t.searchsorted(starts + length + margin)
        seen = curve.seen.any(1).cumsum()
        usable = curve.covers(starts, reach) & (starts + length <= curve.span + margin)
        usable &= seen[last - 1] > seen[first - 1]
        if not usable.any():
            raise ValueError(
                f"no window of length {length:g} after a history of {reach:g} fits in these "
                f"samples, which span {curve.span:g}; shorten one of them"
            )
        self.length = length
        self.reach = reach
        self.starts = torch.from_numpy(starts[usable])
        self._first = first[usable]  # each window's samples are first, ..., last - 1
        self._last = last[usable]

    def __len__(self) -> int:
        return len(self.starts)

    def loss(self, layer: nn.Module, index: Index = slice(None)) -> Tensor:
        """The mean squared error of the forecasts, over all windows or those in `index`."""
        module = cast(NeuralDDE, getattr(layer, "module", layer))  # in DistributedDataParallel
        delays = module.delays.tolist()
        if max(delays, default=0) > self.reach * (1 + 1e-6):
            raise ValueError(
                f"the delays {delays} go beyond reach={self.reach:g}; raise reach, "
                "or bound them with learn_delays=(low, high)"
            )
        batch = Batch(self, index, getattr(module, "options", {}).get("dt") or 0)
        if isinstance(module, NeuralODE) and (weight := largest_weight(module.field)) is not None:
            return batch.loss(layer, weight.new_tensor(self.curve(batch.starts)))  # needs no past
        past = batch.past().read(self.curve.values)
        return batch.loss(layer, Series(batch.before, past, "cubic"))

    def train(
        self, layer: nn.Module, steps: int = 500, batch: int = 64, lr: float = 0.01, seed: int = 0
    ) -> np.ndarray:
        """Train `layer` in place, by Adam on random batches, and return the loss at each step."""
        optimizer = torch.optim.Adam(layer.parameters(), lr, BETAS, fused=True)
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


class Batch:
    """Some of the windows, for steps of `dt`. Their histories are needed at `before`."""

    def __init__(self, windows: Windows, index: Index, dt: float) -> None:
        curve = self.curve = windows.curve
        chosen = index.numpy(force=True) if isinstance(index, Tensor) else index
        starts = self.starts = windows.starts.numpy()[chosen]
        first = windows._first[chosen]
        # The solver stops on each knot of the history, and fixed steps see no finer than dt / 2.
        spacing = max(curve.spacing, dt / 2)
        self.before = _clock(-max(windows.reach, curve.step), 0, spacing)
        self.after = _clock(0, windows.length, min(spacing, windows.length / 32))

        # Each window has its own sample times: read them off its own column of the solution.
        count = windows._last[chosen] - first
        window = np.repeat(np.arange(len(count)), count)
        sample = np.arange(len(window)) + (first - count.cumsum() + count)[window]
        position = (curve.t[sample] - starts[window]) / self.after[1]
        rows, weights, size = Stencil.at(position, len(self.after))
        self.forecast = Stencil(rows * len(count) + window, weights, size * len(count))
        self.data = curve.data.take(sample, 0)
        self.seen = curve.seen.take(sample, 0)

    def past(self) -> Stencil:
        """What reads the histories off the curve's values."""
        return self.curve.stencil(self.before[:, None] + self.starts)

    def loss(self, layer: nn.Module, history: Series | Tensor) -> Tensor:
        """The mean squared error of the forecasts from these histories."""
        x = layer(history, self.after)
        states = self.data.shape[1]
        return _Error.apply(x if x.shape[-1] == states else x[..., :states], self)


class _Error(torch.autograd.Function):
    """A batch's loss, given its solution. NumPy is several times quicker at so small a job."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, batch: Batch) -> Tensor:
        forecast = batch.forecast.read(as_array(x).reshape(-1, x.shape[-1]))
        miss = np.where(batch.seen, forecast - batch.data, 0)
        count = np.count_nonzero(batch.seen)
        ctx.kept = batch.forecast, 2 / count * miss, x.shape
        return x.new_tensor(np.vdot(miss, miss) / count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        stencil, slopes, shape = ctx.kept
        return cotangent * cotangent.new_tensor(stencil.unread(slopes).reshape(shape)), None


@functools.lru_cache(maxsize=8)
def _clock(start: float, end: float, spacing: float) -> np.ndarray:
    """Four or more even times, no further apart than `spacing`."""
    pieces = max(3, math.ceil((end - start) / spacing - 1e-6))
    return np.linspace(start, end, pieces + 1)
