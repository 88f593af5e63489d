"""Fields and their delays, judged by solving them. The series has unit size and unit time scale."""

import math
from collections.abc import Callable
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from nddekit.errors import SolveError
from nddekit.models.series import Series

from .curve import Curve
from .flows import NeuralDDE
from .scan import APART, distance
from .windows import Windows

WINDOW = 8.0  # the longest forecast in training: a little over one period of an oscillation
WINDOWS = 64  # that are aimed for. They overlap by between a half and fifteen sixteenths
MOST_WINDOWS = 512  # that a score uses
LONG_RUN = 10  # delays, and half as many windows, in which an unstable cycle falls apart
STRAY = 0.3  # by which a long run's size, or that of its slope, may differ from the record's


def as_layer(field: Callable[..., Tensor], delays: np.ndarray) -> NeuralDDE:
    """With fixed steps that suit the delays."""
    dt = np.clip(0.8 * delays.min(), 0.08, 0.3)  # a step beyond a delay must be iterated
    return NeuralDDE(
        field, delays.tolist(), learn_delays=True, method="rk4", dt=float(dt), breakpoints=False
    )


def cut_windows(curve: Curve, longest: float, reach: float) -> Windows:
    """The windows that have so much known past, for delays that are bounded by `longest`."""
    length = min(WINDOW, (curve.span - longest) / 3)
    stride = np.clip(curve.span / WINDOWS, length / 16, length / 2)
    return Windows.of(curve, length, reach, stride)


class Scores:
    """The errors of short forecasts on some `windows`, for every layer that has been tried."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.tried: list[tuple[float, np.ndarray]] = []

    @torch.no_grad()
    def error(self, layer: NeuralDDE) -> float:
        """The RMS error of one more layer."""
        some = slice(None, None, 1 + len(self.windows) // MOST_WINDOWS)
        try:
            rms = math.sqrt(self.windows.loss(layer, some))
        except SolveError:
            rms = math.inf
        self.tried.append((rms, layer.delays.numpy()))
        return rms

    def rivals(self, delays: np.ndarray) -> list[np.ndarray]:
        """Other delays that have forecast about as well as these, with the best first."""
        own = min(rms for rms, other in self.tried if distance(other, delays) <= APART)
        found = [delays]
        for rms, other in sorted(self.tried, key=itemgetter(0)):
            if rms < 1.1 * own + 0.01 and distance(np.array(found), other).min() > APART:
                found.append(other)
        return found[1:]


@torch.no_grad()
def lasts(layer: NeuralDDE, curve: Curve, values: np.ndarray) -> bool:
    """Whether a long free run from the curve with these values keeps its size and its pace.

    A cycle also obeys a law whose delay is longer by some half periods. But under that law it is
    seldom stable, and then it could not have been recorded.
    """
    longest = layer.delays.max().item()
    start = curve.grid[curve.covers(curve.grid, longest)][0]
    end = start + LONG_RUN * (longest + WINDOW / 2)
    during = (start <= curve.grid) & (curve.grid <= end)
    try:
        run = layer(Series(curve.grid, values), curve.grid[during])
    except SolveError:
        return False
    late = torch.stack([run, torch.from_numpy(values[during])])[:, len(run) // 2 :]
    sizes = (x.square().mean(1).sqrt() for x in (late, late.diff(dim=1) / curve.spacing))
    return all((ours - theirs).abs().max() < STRAY for ours, theirs in sizes)
