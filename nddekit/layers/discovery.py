"""Learn a network and its delays from one series, with no equation and no starting guess."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.errors import SolveError
from nddekit.models.series import Series
from nddekit.progress import progress

from .curve import Curve, interpolate
from .fields import MLP
from .flows import NeuralDDE, delay_bounds
from .scan import APART, Scan, distance
from .windows import Windows

MOST_DELAYS, MOST_STATES = 4, 200
FEW = 40  # values, below which a fit proves nothing


@dataclass(frozen=True, repr=False)
class Learned:
    """What `learn` found, in the units of the data."""

    model: NeuralDDE  #: the trained layer, in float64
    history: Series  #: the data with their noise taken out
    rms: float  #: the error of forecasts over a window, in standard deviations of the data
    scan: tuple[np.ndarray, np.ndarray]  #: delays tried (m, k); slope variance unexplained (m,)
    notes: list[str]  #: reasons to doubt the delays

    @property
    def delays(self) -> np.ndarray:
        """The learned delays, ``(k,)``."""
        return self.model.delays.detach().numpy()

    def forecast(self, t: Any, start: float | None = None) -> np.ndarray:
        """A free run from the data up to `start` (by default, all), as ``(len(t), d)``."""
        start = self.history.times[-1] if start is None else start
        t = np.array(t, dtype=float, ndmin=1)
        if t.min() < start:
            raise ValueError(f"t begins at {t.min():g}, before {start:g}; give an earlier start=")
        with torch.no_grad():
            span = [start, t.max() + self.model.options["dt"]]
            return self.model.solve(self.history, span)(t).numpy()

    def __repr__(self) -> str:
        delays = ", ".join(f"{tau:.4g}" for tau in self.delays)
        summary = f"delays: {delays}; forecast error: {self.rms:.2g} standard deviations"
        return "\n".join([summary, *self.notes])


@contextmanager
def _one_thread() -> Iterator[None]:
    """On tensors this small, threads gain nothing, and cost twentyfold if another core is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def learn(
    t: Any, data: Any, bounds: Any, *, hidden: Sequence[int] = (16, 16), seed: int = 0
) -> Learned:
    """Fit x' = MLP(x(t), x(t - τ_1), ...) to a series: the network and the delays together.

    A scan finds delays whose past values explain the slope of the smoothed data. The most
    promising get a network each. The best is then trained through the solver on `Windows`, along
    with the curve that serves as their history: noise left in it would bias τ.

    Parameters
    ----------
    t, data
        As for `Windows`. Every state must be measured.
    bounds
        ``(low, high)`` for one delay, or a list of such pairs, for up to four.
    hidden, seed
        The widths of the network's hidden layers, and the seed of its first weights.

    Examples
    --------
    >>> learn(t, data, bounds=[(2, 10), (10, 30)]).delays  # doctest: +SKIP
    """
    box = delay_bounds(bounds)
    if len(box) > MOST_DELAYS or np.shape(data)[1:] > (MOST_STATES,):
        raise ValueError(
            f"learn takes at most {MOST_DELAYS} delays and {MOST_STATES} states, not "
            f"{len(box)} delays and data of shape {np.shape(data)}"
        )
    given = Curve(t, data)
    if given.span < 2 * box.max():
        raise ValueError(
            f"the data span {given.span:g}, under twice the longest delay {box.max():g}; "
            "lower the upper bound"
        )
    centre, scale = given.data.nanmean(0), torch.tensor(np.nanstd(given.data.numpy(), axis=0))
    if not (scale > 1e-12 * centre.abs()).all():
        raise ValueError("a column of the data is constant, so it has no dynamics; leave it out")
    # From here on x has unit size, and the unit of time is the size of x over the size of x'.
    s = given.grid[given.covers(given.grid, given.spacing)]
    unit = float((given(s).var(0) / given.slope(s).square().mean(0)).min().sqrt())
    pooled, scatter = given.pooled()
    search = _Search(given.grid / unit, (pooled - centre) / scale, box / unit)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        layer, tried = search.choose(hidden)
        layer = search.refine(layer)
    rms, notes = search.review(layer, float((scatter / scale**2).mean()), unit)
    values = centre + scale * search.windows.curve.values
    history = Series(np.linspace(given.ends[0], given.ends[1], len(values)), values, kind="cubic")
    model = _in_units(layer, centre, scale, unit)
    return Learned(model, history, rms, (tried[:, 2:] * unit, tried[:, 1]), notes)


class _Search:
    """The stages of `learn`, on a series of unit size and unit time scale."""

    def __init__(self, t: Tensor, data: Tensor, box: Tensor) -> None:
        self.t, self.data, self.box = t, data, box
        self.scores: list[tuple[float, Tensor]] = []  # of every layer that has forecast
        self.cut(float(box.max()))

    def cut(self, reach: float) -> None:
        """Make the `windows`, and the times `s` for slopes, that have so much known past."""
        span = float(self.t[-1])
        length = min(8.0, (span - float(self.box.max())) / 3)
        stride = float(np.clip(span / 256, length / 16, length / 2))
        self.windows = Windows(self.t, self.data, length, reach, stride)
        s = torch.arange(reach, span - 0.01, min(0.25, span / 200), dtype=torch.float64)
        self.s = s[self.windows.curve.covers(s, reach)]

    def layer(self, field: Callable[..., Tensor], delays: Tensor, radius: float) -> NeuralDDE:
        """A layer whose delays may move so far, within the box."""
        low, high = self.box.T
        start = delays.detach().clamp(low.lerp(high, 1e-3), high.lerp(low, 1e-3))
        near = torch.stack([low.maximum(start - radius), high.minimum(start + radius)], 1)
        dt = float((0.8 * start.min()).clamp(0.08, 0.3))  # a step beyond a delay must be iterated
        return NeuralDDE(field, start, learn_delays=near, method="rk4", dt=dt, breakpoints=False)

    @torch.no_grad()
    def error(self, layer: NeuralDDE) -> float:
        """The RMS error of a layer's forecasts."""
        rms, some = np.inf, slice(None, None, 1 + len(self.windows) // 512)
        with suppress(SolveError):
            rms = float(self.windows.loss(layer, some).sqrt())
        self.scores.append((rms, layer.delays))
        return rms

    def choose(self, hidden: Sequence[int]) -> tuple[NeuralDDE, np.ndarray]:
        """A network at the delays that explain the slope simply and forecast well; and the scan.

        Slopes alone would not do: short delays explain any slope, as (x(t) - x(t - τ)) / τ.
        Nor would forecasts: on a simple signal, a network forecasts well from almost any delays.
        """
        scan = Scan(self.windows.curve, self.s[:: 1 + len(self.s) // 1000], self.box)
        noise = float(scan.curve.misfit())

        def rank(layer: NeuralDDE, cost: float) -> float:
            return cost + math.log(max(self.error(layer) ** 2 - noise, noise / 10, 1e-12))

        nominees, rivals = [], []
        for delays in scan.run():
            cost = scan.regress(delays)
            nominees.append((rank(self.layer(scan.field, delays, APART), cost), cost, delays))
        nominees.sort(key=itemgetter(0))
        for score, cost, delays in nominees[:3]:
            if score <= nominees[0][0] + 2:
                network = MLP(self.data.shape[1], len(delays), hidden).double()
                layer = self.layer(network, delays, APART / 2)  # or they slide to the short ones
                _minimise(partial(_slope_error, layer, scan.curve, scan.s), layer, 300)
                rivals.append((rank(layer, cost), layer))
        return min(rivals, key=itemgetter(0))[1], np.array(sorted(scan.tried, key=itemgetter(2)))

    def refine(self, layer: NeuralDDE) -> NeuralDDE:
        """Train the layer and the curve together, since noise left in the curve biases a delay."""
        layer, longest = self.layer(layer.field, layer.delays, 3 * APART), layer.delays.max().item()
        self.cut(min(longest + 4 * APART, float(self.box.max())))  # a transient's start tells most
        curve, first = self.windows.curve, self.windows.curve.values
        knots = max(4, min(len(first), round(2 * curve.span)))
        correction = first.new_zeros(knots, first.shape[1], requires_grad=True)
        position = torch.linspace(0, knots - 1, len(first), dtype=torch.float64)
        # A window's history is as much a part of its fit to the data as its forecast is.
        share = min(1.0, longest / self.windows.length)

        def misfit() -> Tensor:
            curve.values = first + knots**0.5 * interpolate(correction, position)  # well scaled
            return curve.misfit()

        # Slopes are cheap, so they take the many steps that a delay needs to cross a flat valley.
        _minimise(lambda: misfit() + _slope_error(layer, curve, self.s), layer, 700, correction)
        _minimise(lambda: share * misfit() + self.windows.loss(layer), layer, 60, correction)
        with torch.no_grad():
            misfit()
        return layer

    def review(self, layer: NeuralDDE, scatter: float, unit: float) -> tuple[float, list[str]]:
        """The forecasts' error on the samples as they were given, and reasons for doubt."""
        curve, delays, rms = self.windows.curve, layer.delays.detach(), self.error(layer)
        notes, misfit = [], float(curve.misfit())
        whole, noise = math.sqrt(rms**2 + scatter), math.sqrt(misfit + scatter)
        if whole > 0.7 or rms > 1.5 * math.sqrt(misfit) + 0.02:
            notes.append(
                f"The forecasts are poor for noise of about {noise:.2g}. A delay may lie outside "
                "the bounds, a delay or a state may be missing, or the dynamics may be random."
            )
        others = [score for score in self.scores if distance(score[1], delays) > APART]
        if others and (rival := min(others, key=itemgetter(0)))[0] < 1.1 * rms + 0.01:
            named = ", ".join(f"{tau * unit:.3g}" for tau in rival[1].tolist())
            notes.append(f"The data do not single out the delays: {named} would do as well.")
        if ((delays[:, None] - self.box).abs() < 0.01 * self.box.diff()).any():
            notes.append("A delay lies on its bound: widen the bounds.")
        if (count := int(curve.seen[curve.t > delays.max()].sum())) < FEW:
            notes.append(f"A network can fit the {count} values after the delay with any delay.")
        return whole, notes


def _slope_error(layer: NeuralDDE, curve: Curve, s: Tensor) -> Tensor:
    states = curve(torch.vstack([s, s - layer.delays[:, None]]))
    return (layer.field(s, *states) - curve.slope(s)).square().mean()


def _minimise(loss: Callable[[], Tensor], layer: Any, steps: int, *others: Tensor) -> None:
    """L-BFGS on log(loss) with weight decay, which so weakens as the data grow cleaner."""
    free = [*layer.parameters(), *others]
    optimizer = torch.optim.LBFGS(
        free, max_iter=steps, history_size=30, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        weights = torch.nn.utils.parameters_to_vector(layer.field.parameters())
        value = weights.new_tensor(100.0)  # a wall, from which the line search backs away
        with suppress(SolveError):
            value = loss().log() + (1e-2 * weights.square().sum()).log1p()
            value.backward()
        bar.update()
        return value.detach()

    with progress(label="training") as bar:
        optimizer.step(closure)


@torch.no_grad()
def _in_units(layer: NeuralDDE, centre: Tensor, scale: Tensor, unit: float) -> NeuralDDE:
    """The same dynamics in the data's units, by changing the first and last weights in place."""
    field: Any = layer.field
    first, last = field.net[0], field.net[-1]
    first.weight /= scale.repeat(1 + field.delays)
    first.bias -= first.weight @ centre.repeat(1 + field.delays)
    last.weight *= scale[:, None] / unit
    last.bias *= scale / unit
    options = layer.options | {"dt": layer.options["dt"] * unit}
    return NeuralDDE(field, layer.delays * unit, learn_delays=True, **options)
