"""The stages of `learn`, on a series of unit size and unit time scale."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from nddekit.errors import SolveError
from nddekit.progress import progress

from . import laws
from .curve import Curve, interpolate
from .fields import MLP
from .flows import NeuralDDE
from .scan import APART, NUDGE, Scan, Trial, distance
from .windows import Windows

WINDOW = 8.0  # the longest forecast in training: a little over one period of an oscillation
NETWORKS = 3  # the most nominees that get a network each
BEHIND = 2.0  # a nominee whose rank is worse than the best by more gets none
NEARLY = 0.5  # how much more than a flexible law a simple one may cost, and still be believed
HELD = 1e-3  # how far a delay may move once a simple law has chosen it
FEW = 40  # values, below which a fit proves nothing
WEIGHT_DECAY = 1e-2
WALL = 100.0  # the loss of a failed solve, from which a line search backs away


class Stages:
    """Call `choose`, `refine` and `review`, in that order."""

    def __init__(self, t: Tensor, data: Tensor, box: Tensor) -> None:
        self.t = t
        self.data = data
        self.box = box
        self.scores: list[tuple[float, Tensor]] = []  # of every layer that has forecast
        self.law = ""  # the simple law that chose the delays, if one had to
        self._cut(float(box.max()))
        s = self.s[:: 1 + len(self.s) // 1000]
        features = laws.flexible(data.shape[1] * (1 + len(box)))
        self.scan = Scan(self.windows.curve, s, box, features)
        self.noise = float(self.scan.curve.misfit())

    def _cut(self, reach: float) -> None:
        """Make the `windows`, and the times `s` for slopes, that have so much known past."""
        span = float(self.t[-1])
        length = min(WINDOW, (span - float(self.box.max())) / 3)
        stride = float(np.clip(span / 256, length / 16, length / 2))
        self.windows = Windows(self.t, self.data, length, reach, stride)
        s = torch.arange(reach, span - 0.01, min(0.25, span / 200), dtype=torch.float64)
        self.s = s[self.windows.curve.covers(s, reach)]

    def _layer(self, field: Callable[..., Tensor], delays: Tensor, radius: float) -> NeuralDDE:
        """A layer whose delays may move so far, within the box."""
        radius = HELD if self.law else radius
        low, high = self.box.T
        start = delays.detach().clamp(low.lerp(high, 1e-3), high.lerp(low, 1e-3))
        near = torch.stack([low.maximum(start - radius), high.minimum(start + radius)], 1)
        dt = float((0.8 * start.min()).clamp(0.08, 0.3))  # a step beyond a delay must be iterated
        return NeuralDDE(field, start, learn_delays=near, method="rk4", dt=dt, breakpoints=False)

    @torch.no_grad()
    def _error(self, layer: NeuralDDE) -> float:
        """The RMS error of a layer's forecasts."""
        some = slice(None, None, 1 + len(self.windows) // 512)
        try:
            rms = float(self.windows.loss(layer, some).sqrt())
        except SolveError:
            rms = math.inf
        self.scores.append((rms, layer.delays))
        return rms

    def _rank(self, trial: Trial, layer: NeuralDDE | None = None) -> float:
        """Lower for delays that explain the slope simply and also forecast well.

        Slopes alone would not do: short delays explain any slope, as (x(t) - x(t - τ)) / τ.
        Nor would forecasts: on a simple signal, a network forecasts well from almost any delays.
        """
        error = self._error(layer or self._layer(trial.field, trial.delays, APART))
        return trial.cost + math.log(max(error**2 - self.noise, self.noise / 10, 1e-12))

    def choose(self, hidden: Sequence[int]) -> NeuralDDE:
        """A network that is fitted to the slopes, at the delays that rank best."""
        nominees = sorted(((self._rank(t), t) for t in self.scan.run()), key=itemgetter(0))
        best, favourite = nominees[0]
        trials = [trial for rank, trial in nominees[:NETWORKS] if rank <= best + BEHIND]
        if not self.scan.is_sharp(favourite.delays):
            trials = self._by_a_simple_law(favourite) or trials
        rivals = []
        for trial in trials:
            network = MLP(self.data.shape[1], len(self.box), hidden).double()
            layer = self._layer(network, trial.delays, APART / 2)  # or they slide to short delays
            _minimise(partial(_slope_error, layer, self.scan.curve, self.scan.s), layer, 300)
            rivals.append((self._rank(trial, layer), layer))
        return min(rivals, key=itemgetter(0))[1]

    def _by_a_simple_law(self, favourite: Trial) -> list[Trial]:
        """The delays at which a simple law does nearly as well as a flexible one, if there are any.

        On a cycle, x(t) and almost any past value tell the phase, and with it the slope. So a
        flexible law fits at any delay, but a simple one fits only near the true delay.
        """
        found = []
        for name, features in laws.SIMPLE.items():
            scan = Scan(self.scan.curve, self.scan.s, self.box, features)
            for trial in scan.run():
                if self._on_a_bound(trial.delays) or trial.cost > favourite.cost + 2 * NEARLY:
                    continue
                if trial.cost < self.scan.regress(trial.delays).cost + NEARLY:
                    found.append((self._rank(trial), name, trial))
        if not found:
            return []
        # A cycle looks the same a period later, so of equally good delays take the shortest.
        best = min(rank for rank, _, _ in found)
        tied = [(name, trial) for rank, name, trial in found if rank < best + NEARLY]
        self.law, trial = min(tied, key=lambda pair: float(pair[1].delays.sum()))
        return [trial]

    def _on_a_bound(self, delays: Tensor) -> bool:
        return bool(((delays[:, None] - self.box).abs() < 0.01 * self.box.diff()).any())

    def refine(self, layer: NeuralDDE) -> NeuralDDE:
        """Train the layer and the curve together, since noise left in the curve biases a delay."""
        longest = layer.delays.max().item()
        layer = self._layer(layer.field, layer.delays, 3 * APART)
        # A shorter reach lets the windows begin earlier, and a transient's start tells the most.
        self._cut(min(longest + 4 * APART, float(self.box.max())))
        curve = self.windows.curve
        first = curve.values
        knots = max(4, min(len(first), round(2 * curve.span)))
        correction = first.new_zeros(knots, first.shape[1], requires_grad=True)
        position = torch.linspace(0, knots - 1, len(first), dtype=torch.float64)
        # A window's history is as much a part of its fit to the data as its forecast is.
        share = min(1.0, longest / self.windows.length)

        def misfit() -> Tensor:
            # The root gives the correction a gradient of the same size as the weights have.
            curve.values = first + knots**0.5 * interpolate(correction, position)
            return curve.misfit()

        # Slopes are cheap, so they take the many steps that a delay needs to cross a flat valley.
        _minimise(lambda: misfit() + _slope_error(layer, curve, self.s), layer, 700, correction)
        _minimise(lambda: share * misfit() + self.windows.loss(layer), layer, 60, correction)
        with torch.no_grad():
            misfit()
        return layer

    def review(self, layer: NeuralDDE, scatter: float, unit: float) -> tuple[float, list[str]]:
        """The forecasts' error on the samples as they were given, and reasons for doubt.

        `scatter` is the variance that pooling took out of the samples, and `unit` that of time.
        """
        curve = self.windows.curve
        delays = layer.delays.detach()
        rms = self._error(layer)
        misfit = float(curve.misfit())
        whole = math.sqrt(rms**2 + scatter)
        notes = []
        if whole > 0.7 or rms > 1.5 * math.sqrt(misfit) + 0.02:
            notes.append(
                f"The forecasts are poor for noise of about {math.sqrt(misfit + scatter):.2g}. A "
                "delay may lie outside the bounds, a delay or a state may be missing, or the "
                "dynamics may be random."
            )
        others = [score for score in self.scores if distance(score[1], delays) > APART]
        rival_rms, rival = min(others, key=itemgetter(0), default=(math.inf, delays))
        if rival_rms < 1.1 * rms + 0.01:
            named = ", ".join(f"{tau * unit:.3g}" for tau in rival.tolist())
            notes.append(f"The data do not single out the delays: {named} would do as well.")
        elif self.law or not self.scan.is_sharp(delays):
            notes.append(
                f"The data do not single out the delays: a change of {NUDGE:.0%} would do as well."
            )
        if self.law:
            notes.append(
                f"These are the delays at which a simple law fits: {self.law}. To be sure, record "
                "the response to a disturbance, or give an equation to nk.fit."
            )
        if self._on_a_bound(delays):
            notes.append("A delay lies on its bound: widen the bounds.")
        count = int(curve.seen[curve.t > delays.max()].sum())
        if count < FEW:
            notes.append(f"A network can fit the {count} values after the delay with any delay.")
        return whole, notes


def _slope_error(layer: NeuralDDE, curve: Curve, s: Tensor) -> Tensor:
    states = curve(torch.vstack([s, s - layer.delays[:, None]]))
    return (layer.field(s, *states) - curve.slope(s)).square().mean()


def _minimise(loss: Callable[[], Tensor], layer: NeuralDDE, steps: int, *others: Tensor) -> None:
    """L-BFGS on log(loss). Beside a logarithm, weight decay weakens as the data grow cleaner."""
    weights = [p for name, p in layer.named_parameters() if name.startswith("field.")]
    optimizer = torch.optim.LBFGS(
        [*layer.parameters(), *others],
        max_iter=steps,
        history_size=30,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        size = torch.nn.utils.parameters_to_vector(weights).square().sum()
        value = size.new_tensor(WALL)
        with suppress(SolveError):
            value = loss().log() + (WEIGHT_DECAY * size).log1p()
            value.backward()
        bar.update()
        return value.detach()

    with progress(label="training") as bar:
        optimizer.step(closure)
