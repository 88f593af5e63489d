"""The stages of `learn`, on a series of unit size and unit time scale."""

import copy
import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nddekit.errors import SolveError
from nddekit.models.series import Series

from . import laws
from .curve import Curve
from .fields import MLP
from .flows import NeuralDDE
from .matching import Match
from .scan import APART, NUDGE, Scan, Trial, distance
from .trainer import Loss, Trainer
from .windows import Batch, Windows

WINDOW = 8.0  # the longest forecast in training: a little over one period of an oscillation
WINDOWS = 64  # that are aimed for. They overlap by between a half and fifteen sixteenths
NETWORKS = 3  # the most nominees that get a network each
BEHIND = 2.0  # a nominee whose rank is worse than the best by more gets none
NEARLY = 0.5  # how much more than a flexible law a simple one may cost, and still be believed
NOISE_SLACK = 1.25  # times the curve's held-out error: a law that leaves less leaves only noise
TIED = 8.0  # costs that differ by less than this over the number of samples are equal
MOST_LAWFUL = 10  # states, beyond which no simple law is tried
VALLEYS = 4  # that a scan descends, for each delay and one more
LAW_VALLEYS = 10  # and that of a simple law, for each delay
BY_SLOPES = 2  # of those are matched, and
BY_FORECASTS = 6
ROUNDS = ((None, 2, 1.0), (4, 4, 2.0), (3, 12, 5.0))  # so many matches, steps and memory
QUARTER = 1.5  # nearly a quarter of a sine's period, in the unit of time
STEADY = 1.25  # the most by which the sizes of a steady oscillation's two halves differ
LONG_RUN = 10  # delays, and half as many windows, in which an unstable cycle falls apart
STRAY = 0.3  # by which a free run's size, or that of its slope, may differ from the record's
RIVALS = 3  # that a note names
SHORTEST = 1e-3  # of its upper bound, for a delay whose lower bound is 0
FEW = 40  # values, below which a fit proves nothing
# The steps of training: for each nominee, and then for the winner on slopes and on forecasts
TRIAL_STEPS = 300
SLOPE_STEPS = 700
FORECAST_STEPS = 60
STAGES = {  # and their lengths on the progress bar
    "scanning the delays": 300,
    "trying simple laws": 300,
    "trying networks": NETWORKS * TRIAL_STEPS,
    "training on slopes": SLOPE_STEPS,
    "training on forecasts": 2 * FORECAST_STEPS,
}


class Stages:
    """Call `choose`, `refine` and `review`, in that order."""

    def __init__(self, t: np.ndarray, data: np.ndarray, box: np.ndarray, bar: tqdm) -> None:
        self.curve = Curve(t, data)
        self.box = np.maximum(box, SHORTEST * box[:, 1:])
        self.bar = bar
        self.scores: list[tuple[float, np.ndarray]] = []  # of every layer that has forecast
        self.law = ""  # the simple law that chose the delays, if one had to
        self._cut(box.max())
        s = self.s[:: 1 + len(self.s) // 1000]
        features = laws.flexible(data.shape[1] * (1 + len(box)))
        self.scan = Scan(self.curve, s, self.box, features)
        self.noise = self.curve.misfit()
        # Any short delay fits a sine, but with under a quarter period a simple law cannot cycle.
        halves = [half.std() for half in np.array_split(self.curve.values, 2)]
        scalar = data.shape[1] == len(box) == 1
        self.cycling = scalar and max(halves) < STEADY * min(halves) and box.max() > QUARTER

    def _cut(self, reach: float) -> None:
        """Make the `windows`, and the times `s` for slopes, that have so much known past."""
        span = self.curve.span
        length = min(WINDOW, (span - self.box.max()) / 3)
        stride = np.clip(span / WINDOWS, length / 16, length / 2)
        self.windows = Windows.of(self.curve, length, reach, stride)
        s = np.arange(reach, span - 0.01, min(0.25, span / 200))
        self.s = s[self.curve.covers(s, reach)]

    def _layer(self, field: Callable[..., Tensor], delays: np.ndarray) -> NeuralDDE:
        dt = np.clip(0.8 * delays.min(), 0.08, 0.3)  # a step beyond a delay must be iterated
        return NeuralDDE(
            field, delays.tolist(), learn_delays=True, method="rk4", dt=float(dt), breakpoints=False
        )

    @torch.no_grad()
    def _error(self, layer: NeuralDDE) -> float:
        """The RMS error of a layer's forecasts."""
        some = slice(None, None, 1 + len(self.windows) // 512)
        try:
            rms = math.sqrt(self.windows.loss(layer, some))
        except SolveError:
            rms = math.inf
        self.scores.append((rms, layer.delays.numpy()))
        return rms

    def _rank(self, trial: Trial, layer: NeuralDDE | None = None) -> float:
        """Lower for delays that explain the slope simply and also forecast well.

        Slopes alone would not do: short delays explain any slope, as (x(t) - x(t - τ)) / τ.
        Nor would forecasts: on a simple signal, a network forecasts well from almost any delays.
        """
        error = self._error(layer or self._layer(trial.field, trial.delays))
        return trial.cost + math.log(max(error * error - self.noise, self.noise / 10, 1e-12))

    @torch.no_grad()
    def _lasts(self, model: Trial | Match, values: np.ndarray) -> bool:
        """Whether a long free run from the curve with these values goes on looking like it.

        A cycle also obeys a law whose delay is longer by some half periods. But under that law it
        is seldom stable, and then it could not have been recorded.
        """
        grid = self.curve.grid
        longest = model.delays.max()
        known = np.flatnonzero(self.curve.covers(grid, longest))
        during = slice(
            known[0], grid.searchsorted(grid[known[0]] + LONG_RUN * (longest + WINDOW / 2))
        )
        try:
            run = self._layer(model.field, model.delays)(Series(grid, values), grid[during])
        except SolveError:
            return False
        late = torch.stack([run, torch.from_numpy(values[during])])[:, len(run) // 2 :]
        sizes = (x.square().mean(1).sqrt() for x in (late, late.diff(dim=1) / self.curve.spacing))
        return all((ours - theirs).abs().max() < STRAY for ours, theirs in sizes)

    def _begin(self, stage: str) -> None:
        """Show the stage's name, and move the bar to its start."""
        earlier = list(STAGES)[: list(STAGES).index(stage)]
        self.bar.set_description(f"{1 + len(earlier)}/{len(STAGES)} {stage}", refresh=False)
        self.bar.update(sum(map(STAGES.__getitem__, earlier)) - self.bar.n)

    def _train(self, trainer: Trainer, loss: Loss, steps: int, radius: float, share: float) -> None:
        """The delays may move so far, within the box. See `Trainer.minimise`."""
        radius = 0 if self.law else radius
        near = np.clip([trainer.delays - radius, trainer.delays + radius], *self.box.T).T
        trainer.minimise(loss, share, steps, near, self.bar.update)

    def choose(self, hidden: Sequence[int]) -> Trainer:
        """A network that is fitted to the slopes, at the delays that rank best."""
        self._begin("scanning the delays")
        floors = self.scan.run(VALLEYS * (1 + len(self.box)))
        nominees = sorted(((self._rank(trial), trial) for trial in floors), key=itemgetter(0))
        best, favourite = nominees[0]
        trials = [trial for rank, trial in nominees[:NETWORKS] if rank <= best + BEHIND]
        lasting = [trial for trial in trials if self._lasts(trial, self.curve.values)]
        rivalled = self._rivals(favourite.delays) or not self.scan.is_sharp(favourite.delays)
        if rivalled or not lasting:
            self._begin("trying simple laws")
            inside = [trial for trial in lasting if not self._on_a_bound(trial.delays)]
            lawful = self._by_a_simple_law(favourite, must_last=bool(lasting))
            trials = lawful or inside or lasting or trials
        self._begin("trying networks")
        rivals = []
        for trial in trials:
            network = MLP(self.curve.data.shape[1], len(self.box), hidden).double()
            trainer = Trainer(self._layer(network, trial.delays), self.curve)
            # With more room, the delays would slide to short ones.
            self._train(trainer, trainer.on_slopes(self.scan.s), TRIAL_STEPS, APART / 2, 0)
            rivals.append((self._rank(trial, trainer.layer), trainer))
        return min(rivals, key=itemgetter(0))[1]

    def _by_a_simple_law(self, favourite: Trial, must_last: bool) -> list[Trial]:
        """The delays at which a simple law explains the samples, if there are any.

        On a cycle, x(t) and almost any past value tell the phase, and with it the slope. So a
        flexible law fits at any delay, but a simple one fits only near the true delay.
        """
        if self.curve.data.shape[1] > MOST_LAWFUL:
            return []
        found = [pair for name in laws.SIMPLE for pair in self._matches(name)]
        for kept, steps, memory in ROUNDS:
            found = sorted(found, key=lambda pair: pair[1].cost)[:kept]
            for _, match in found:
                match.improve(steps, memory)
                self.bar.update()
        found = [pair for pair in found if self._believable(pair[1], favourite)]
        sound = [pair for pair in found if not self._is_an_echo(pair[1])]
        found = sound if sound or must_last else found
        if not found:
            return []
        # A cycle looks the same a period later, so of equally good delays take the shortest.
        # But first take the simplest law, as a less simple one can also fit at a short delay.
        best = min((match for _, match in found), key=lambda match: match.cost)
        misfitting = max(0, 1 - self.curve.error / best.variance)
        limit = best.cost + TIED / self.curve.seen.sum() + NEARLY * misfitting
        tied = [(name, match) for name, match in found if match.cost < limit]
        self.law, match = min(tied, key=lambda pair: (pair[1].weights.size, sum(pair[1].delays)))
        self._take(match.values)
        return [favourite._replace(delays=match.delays)]

    def _matches(self, law: str) -> list[tuple[str, Match]]:
        """Starts for a law: the trials that explain the slope best, and that forecast best."""
        features = laws.SIMPLE[law]
        box = self.box.copy()
        if self.cycling:
            box[0, 0] = max(box[0, 0], QUARTER)
        trials = Scan(self.curve, self.scan.s, box, features).run(LAW_VALLEYS * len(box))
        trials = [trial for trial in trials if self._may_rest_at(trial.delays)]
        errors = [self._error(self._layer(trial.field, trial.delays)) for trial in trials]
        chosen = {*range(len(trials))[:BY_SLOPES], *np.argsort(errors)[:BY_FORECASTS]}
        return [(law, Match(self.curve, features, trials[i].delays, box)) for i in chosen]

    def _may_rest_at(self, delays: np.ndarray) -> bool:
        """A law that ends on a bound has found no delay, unless that is a cycle's shortest."""
        return not self._on_a_bound(delays) or (self.cycling and delays[0] < self.box.mean())

    def _believable(self, match: Match, favourite: Trial) -> bool:
        """Whether a law leaves only noise, or else fits nearly as well as a flexible one."""
        if not self._may_rest_at(match.delays):
            return False
        if match.variance < NOISE_SLACK * self.curve.error:
            return True
        cost = Scan(self.curve, self.scan.s, self.box, match.features).regress(match.delays).cost
        return cost < min(favourite.cost + NEARLY, self.scan.regress(match.delays).cost) + NEARLY

    def _is_an_echo(self, match: Match) -> bool:
        """Whether a delay has room for half a period, and its cycle is unstable.

        A shorter one need not last: a law may be right, and yet miss the depth of a trough.
        """
        crossings = np.count_nonzero(np.diff(match.values > 0, axis=0), axis=0).max()
        long = match.delays.max() * crossings > self.curve.span
        return long and not self._lasts(match, match.values)

    def _take(self, values: np.ndarray) -> None:
        """Go on with a better curve. The scan keeps the first one."""
        self.curve = self.windows.curve = copy.copy(self.curve)
        self.curve.values = values

    def _rivals(self, delays: np.ndarray) -> list[np.ndarray]:
        """Other delays that have forecast about as well as these, with the best first."""
        own = min(rms for rms, tried in self.scores if distance(tried, delays) <= APART)
        found = [delays]
        for rms, tried in sorted(self.scores, key=itemgetter(0)):
            if rms < 1.1 * own + 0.01 and distance(np.array(found), tried).min() > APART:
                found.append(tried)
        return found[1:]

    def _on_a_bound(self, delays: np.ndarray) -> bool:
        return bool((abs(delays[:, None] - self.box) < 0.01 * np.diff(self.box)).any())

    def refine(self, trainer: Trainer) -> NeuralDDE:
        """Train the layer and the curve together, since noise left in the curve biases a delay."""
        longest = trainer.delays.max()
        # A shorter reach lets the windows begin earlier, and a transient's start tells the most.
        self._cut(min(longest + 4 * APART, self.box.max()))
        if not self.law:  # which has settled the delays and the curve
            # Slopes are cheap, so they take the many steps that a delay needs in a flat valley.
            self._begin("training on slopes")
            self._train(trainer, trainer.on_slopes(self.s), SLOPE_STEPS, 2 * APART, 1)
        self._begin("training on forecasts")
        # A window's history is as much a part of its fit to the data as its forecast is.
        share = min(1.0, longest / self.windows.length)
        batch = Batch(self.windows, slice(None), trainer.layer.options["dt"])
        self._train(trainer, trainer.on_forecasts(batch), FORECAST_STEPS, 2 * APART, share)
        self._take(trainer.values)
        return trainer.layer

    def review(self, layer: NeuralDDE, scatter: float, unit: float) -> tuple[float, list[str]]:
        """The forecasts' error on the samples as they were given, and reasons for doubt.

        `scatter` is the variance that pooling took out of the samples, and `unit` that of time.
        """
        curve = self.curve
        delays = layer.delays.detach().numpy()
        rms = self._error(layer)
        misfit = curve.misfit()
        whole = math.sqrt(rms**2 + scatter)
        notes = []
        if whole > 0.7 or rms > 1.5 * math.sqrt(misfit) + 0.02:
            notes.append(
                f"The forecasts are poor for noise of about {math.sqrt(misfit + scatter):.2g}. A "
                "delay may lie outside the bounds, a delay or a state may be missing, or the "
                "dynamics may be random."
            )
        if rivals := self._rivals(delays)[:RIVALS]:
            named = " or ".join(", ".join(f"{tau:.3g}" for tau in unit * each) for each in rivals)
            notes.append(f"The data do not single out the delays: {named} would do as well.")
        elif self.law or not self.scan.is_sharp(delays):
            notes.append(
                f"The data do not single out the delays: a change of {NUDGE:.0%} would do as well."
            )
        if self.law:
            notes.append(
                f"The delays were chosen by assuming a simple law ({self.law}). Other delays may "
                "fit too, so they can be far off even if that law holds. To settle it, record the "
                "response to a disturbance, or give an equation to nk.fit."
            )
        if self._on_a_bound(delays):
            notes.append("A delay lies on its bound: widen the bounds.")
        count = int(curve.seen[curve.t > delays.max()].sum())
        if count < FEW:
            notes.append(f"A network can fit the {count} values after the delay with any delay.")
        return whole, notes
