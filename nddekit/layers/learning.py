"""Learn a network and its delays from one series, with no equation and no starting guess."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from nddekit.errors import SolveError
from nddekit.models.series import Series
from nddekit.progress import progress

from .curve import interpolate
from .fields import MLP
from .flows import NeuralDDE, delay_bounds
from .windows import Samples, Windows

# Times here are in units of the series' own time scale, the size of x over the size of x'.
LENGTH = 8.0  # of a window
APART = 0.4  # delays closer than this count as one answer
MOST_DELAYS = 4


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


def learn(
    t: Any, data: Any, bounds: Any, *, hidden: Sequence[int] = (16, 16), seed: int = 0
) -> Learned:
    """Fit x' = MLP(x(t), x(t - τ_1), ...) to a series: the network and the delays together.

    A scan finds delays whose past values explain the slope of the smoothed data. The most
    promising get a network each. The one that forecasts best is then trained through the solver on
    `Windows`, along with the curve that serves as their history: noise left in it would bias τ.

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
    box, given = delay_bounds(bounds), Samples(t, data)
    if len(box) > MOST_DELAYS:
        raise ValueError(f"learn searches for at most {MOST_DELAYS} delays, not {len(box)}")
    centre, scale = given.data.nanmean(0), torch.tensor(np.nanstd(given.data.numpy(), axis=0))
    if not (scale > 1e-12 * centre.abs()).all():
        raise ValueError("a column of the data is constant, so it has no dynamics; leave it out")
    known = given.covers(given.grid[1:], given.spacing)
    x, change = given.curve[1:][known], given.curve.diff(dim=0)[known]
    unit = given.spacing * float((x.var(0) / change.square().mean(0)).min().sqrt())
    samples, box = Samples(given.t / unit, (given.data - centre) / scale), box / unit
    if samples.span < 2 * box.max():
        raise ValueError(
            f"the data span {given.span:g}, under twice the longest delay {box.max() * unit:g}; "
            "lower the upper bound"
        )
    length = min(LENGTH, float(samples.span - box.max()) / 3)
    stride = float(np.clip(samples.span / 256, length / 16, length / 2))
    windows = Windows(samples, None, length, float(box.max()), stride)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        search = _Search(windows, box)
        tried, unexplained = search.scan(seed)
        rivals = [search.network(start, hidden) for start in search.promising(tried, unexplained)]
        layer = search.refine(min(rivals, key=search.error))
    rms = search.error(layer)
    notes = search.doubts(layer.delays.detach(), rms, unit)
    times = np.linspace(given.ends[0], given.ends[1], len(samples.grid))
    history = Series(times, centre + samples.curve * scale, kind="cubic")
    model = _in_units(layer, centre, scale, unit)
    return Learned(model, history, rms, ((tried * unit).numpy(), unexplained.numpy()), notes)


class _Search:
    """The stages of `learn`, on a series of unit size and unit time scale."""

    def __init__(self, windows: Windows, box: Tensor) -> None:
        self.windows, self.samples, self.box = windows, windows.samples, box
        s = self.samples.grid[1:] - self.samples.spacing / 2
        s = s[self.samples.covers(s, windows.reach)]
        self.s, h = s[:: 1 + len(s) // 2000], self.samples.spacing / 100
        self.x = self.samples(self.s)
        self.slope = (self.samples(self.s + h) - self.samples(self.s - h)) / (2 * h)
        self.states = self.x.shape[1]
        self.scores: list[tuple[float, Tensor]] = []
        self.features = MLP(self.states, len(box), [20 + 20 * self.states * len(box)]).double()

    def delayed(self, delays: Tensor) -> Tensor:
        return self.samples(self.s - delays[:, None])

    @torch.no_grad()
    def error(self, layer: NeuralDDE) -> float:
        """The RMS error of a layer's forecasts, which is kept to compare others with."""
        rms = np.inf
        with suppress(SolveError):
            rms = float(self.windows.loss(layer).sqrt())
        self.scores.append((rms, layer.delays))
        return rms

    @torch.no_grad()
    def regress(self, delays: Tensor) -> float:
        """Fit the last layer of `features` to the slopes, by linear least squares."""
        net: Any = self.features.net
        *body, last = net
        H = torch.nn.Sequential(*body)(torch.cat([self.x, *self.delayed(delays)], 1))
        mean, ridge = H.mean(0), 1e-7 * len(H) * torch.eye(H.shape[1])
        H = H - mean
        last.weight.copy_(torch.linalg.solve(H.T @ H + ridge, H.T @ self.slope).T)
        last.bias.copy_(self.slope.mean(0) - last.weight @ mean)
        return float((H @ last.weight.T - self.slope).var(0).sum() / self.slope.var(0).sum())

    def scan(self, seed: int) -> tuple[Tensor, Tensor]:
        """Delays spread evenly over the box, and how much of the slope each leaves unexplained."""
        low, high = self.box.T
        count = float((8 * (high - low)).clamp(min=2).prod().clamp(64, 4096).log2().ceil())
        points = qmc.Sobol(len(low), seed=seed).random_base2(int(count))
        tried = low.lerp(high, torch.tensor(points[points[:, 0].argsort()]).clamp(1e-3, 1 - 1e-3))
        return tried, torch.tensor([self.regress(each) for each in progress(tried, "scanning")])

    def promising(self, tried: Tensor, unexplained: Tensor) -> list[Tensor]:
        """A few distinct delays that forecast well.

        Slopes alone would not do: short delays explain any slope, as (x(t) - x(t - τ)) / τ.
        """
        left = tried[unexplained.argsort()]
        while len(left) and len(self.scores) < 16 * len(self.box):
            self.regress(left[0])
            self.error(_layer(self.features, left[0]))
            left = left[_distance(left, left[0]) > APART]
        return [delays for _, delays in sorted(self.scores, key=itemgetter(0))[: 2 + len(self.box)]]

    def network(self, start: Tensor, hidden: Sequence[int]) -> NeuralDDE:
        """A network and its delays, fitted to the slopes, which needs no solver.

        The delays stay near their start, or they would slide down to the short ones.
        """
        field = MLP(self.states, len(start), hidden).double()
        near = (start[:, None] + APART / 2 * torch.tensor([-1, 1])).clamp(*self.box.T[..., None])
        layer = _layer(field, start, near)

        def loss() -> Tensor:
            return (field(self.s, self.x, *self.delayed(layer.delays)) - self.slope).square().mean()

        _minimise(loss, field, layer.parameters(), 300)
        margin = 1e-3 * self.box.diff() * torch.tensor([1, -1])
        return _layer(field, layer.delays.detach().clamp(*(self.box + margin).T), self.box)

    def refine(self, layer: NeuralDDE) -> NeuralDDE:
        """Train on the windows, and correct the curve that they start from."""
        samples, first = self.samples, self.samples.curve
        knots = max(4, min(len(first), round(2 * samples.span)))
        correction = first.new_zeros(knots, self.states, requires_grad=True)
        position = samples.grid * ((knots - 1) / samples.span)
        # A window's history is as much a part of its fit to the data as its forecast is.
        share = min(1.0, float(layer.delays.detach().max() / self.windows.times[-1]))

        def loss() -> Tensor:
            samples.curve = first + interpolate(correction, position)
            return self.windows.loss(layer) + share * samples.misfit()

        _minimise(loss, layer.field, [*layer.parameters(), correction], 80)
        samples.curve = first + interpolate(correction.detach(), position)
        return layer

    def doubts(self, delays: Tensor, rms: float, unit: float) -> list[str]:
        notes, noise = [], float(self.samples.misfit().sqrt())
        if rms > min(0.7, 1.5 * noise + 0.02):
            notes.append(
                f"The forecasts are poor for noise of about {noise:.2g}. A delay may lie outside "
                "the bounds, a delay or a state may be missing, or the dynamics may be random."
            )
        others = [score for score in self.scores if _distance(score[1], delays) > APART]
        if others and (rival := min(others, key=itemgetter(0)))[0] < 1.1 * rms + 0.01:
            named = ", ".join(f"{tau * unit:.3g}" for tau in rival[1].tolist())
            notes.append(f"The data do not single out the delays: {named} would do as well.")
        if ((delays[:, None] - self.box).abs() < 0.01 * self.box.diff()).any():
            notes.append("A delay lies on its bound: widen the bounds.")
        return notes


def _layer(field: MLP, delays: Tensor, bounds: Tensor | bool = False) -> NeuralDDE:
    dt = float((0.8 * delays.min()).clamp(0.08, 0.3))  # a step beyond a delay must be iterated
    return NeuralDDE(field, delays, learn_delays=bounds, method="rk4", dt=dt, breakpoints=False)


def _distance(delays: Tensor, other: Tensor) -> Tensor:
    return (delays.sort().values - other.sort().values).abs().amax(-1)


def _minimise(loss: Callable[[], Tensor], field: Any, free: Iterable[Tensor], steps: int) -> None:
    """L-BFGS on log(loss) with weight decay, which so weakens as the data grow cleaner."""
    optimizer = torch.optim.LBFGS(
        free, max_iter=steps, history_size=30, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        weights = torch.nn.utils.parameters_to_vector(field.parameters())
        value = weights.new_tensor(100.0)  # a wall, from which the line search backs away
        with suppress(SolveError):
            value = loss().log() + (1e-3 * weights.square().sum()).log1p()
            value.backward()
        bar.update()
        return value.detach()

    with progress(label="training") as bar:
        optimizer.step(closure)


@torch.no_grad()
def _in_units(layer: NeuralDDE, centre: Tensor, scale: Tensor, unit: float) -> NeuralDDE:
    """The same dynamics in the data's units, by a change to the first and last weights."""
    field: Any = copy.deepcopy(layer.field)
    first, last = field.net[0], field.net[-1]
    first.weight /= scale.repeat(1 + field.delays)
    first.bias -= first.weight @ centre.repeat(1 + field.delays)
    last.weight *= scale[:, None] / unit
    last.bias *= scale / unit
    options = layer.options | {"dt": layer.options["dt"] * unit}
    return NeuralDDE(field, layer.delays * unit, learn_delays=True, **options)
