"""The stages of `learn`, on a series of unit size and unit time scale."""

import copy
import math
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from tqdm import tqdm

from . import laws
from .curve import Curve
from .fields import MLP
from .flows import NeuralDDE
from .forecasts import Scores, as_layer, cut_windows, lasts
from .lawful import LawSearch
from .scan import APART, NUDGE, Scan, Trial, on_a_bound
from .trainer import Loss, Trainer
from .windows import Batch

NETWORKS = 3  # the most nominees that get a network each
BEHIND = 2.0  # a nominee whose rank is worse than the best by more gets none
LEVEL = 0.5  # ranks that differ by less are equal
VALLEYS = 4  # that the scan descends, for each delay and one more
MOST_SLOPES = 1000  # that it regresses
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


def _shortest(nominees: list[tuple[float, Trial]]) -> list[Trial]:
    """Without the trials that rank no better than one with shorter delays."""

    def is_beaten(rank: float, trial: Trial) -> bool:
        equals = (other for its_rank, other in nominees if its_rank < rank + LEVEL)
        return any((np.sort(other.delays) < np.sort(trial.delays)).all() for other in equals)

    return [trial for rank, trial in nominees if not is_beaten(rank, trial)]


class Stages:
    """Call `choose`, `refine` and `review`, in that order."""

    def __init__(self, t: np.ndarray, data: np.ndarray, box: np.ndarray, bar: tqdm) -> None:
        self.curve = Curve(t, data)
        self.box = np.maximum(box, SHORTEST * box[:, 1:])
        self.bar = bar
        self.law = ""  # the simple law that chose the delays, if one had to
        self.scores = Scores(cut_windows(self.curve, box.max(), box.max()))
        s = self._slope_times(box.max())
        features = laws.flexible(data.shape[1] * (1 + len(box)))
        self.scan = Scan(self.curve, s[:: 1 + len(s) // MOST_SLOPES], self.box, features)
        self.noise = self.curve.misfit()

    def _slope_times(self, reach: float) -> np.ndarray:
        """Times that have so much known past."""
        span = self.curve.span
        s = np.arange(reach, span - 0.01, min(0.25, span / 200))
        return s[self.curve.covers(s, reach)]

    def _rank(self, trial: Trial, layer: NeuralDDE | None = None) -> float:
        """Lower for delays that explain the slope simply and also forecast well.

        Slopes alone would not do: short delays explain any slope, as (x(t) - x(t - τ)) / τ.
        Nor would forecasts: on a simple signal, a network forecasts well from almost any delays.
        """
        error = self.scores.error(layer or as_layer(trial.field, trial.delays))
        return trial.cost + math.log(max(error * error - self.noise, self.noise / 10, 1e-12))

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

    def _nominate(self) -> list[Trial]:
        """The trials that rank best, or else the one at which a simple law explains the samples."""
        self._begin("scanning the delays")
        floors = self.scan.run(VALLEYS * (1 + len(self.box)))
        nominees = sorted(((self._rank(trial), trial) for trial in floors), key=itemgetter(0))
        best, favourite = nominees[0]
        leaders = [(rank, trial) for rank, trial in nominees[:NETWORKS] if rank <= best + BEHIND]
        trials = [trial for _, trial in leaders]
        lasting = [
            (rank, trial)
            for rank, trial in leaders
            if lasts(as_layer(trial.field, trial.delays), self.curve, self.curve.values)
        ]
        alone = not self.scores.rivals(favourite.delays)
        if lasting and alone and all(self.scan.is_sharp(trial.delays) for trial in trials):
            return trials

        self._begin("trying simple laws")
        match = LawSearch(self.scan, favourite, self.scores).best(self.bar.update)
        if match is None:
            inside = [pair for pair in lasting if not on_a_bound(pair[1].delays, self.box)]
            return _shortest(inside or lasting) or trials
        self.law = laws.SIMPLE[match.features]
        self._take(match.values)
        return [favourite._replace(delays=match.delays)]

    def choose(self, hidden: Sequence[int]) -> Trainer:
        """A network that is fitted to the slopes, at the delays that rank best."""
        trials = self._nominate()
        self._begin("trying networks")
        rivals = []
        for trial in trials:
            network = MLP(self.curve.data.shape[1], len(self.box), hidden).double()
            trainer = Trainer(as_layer(network, trial.delays), self.curve)
            # With more room, the delays would slide to short ones.
            self._train(trainer, trainer.on_slopes(self.scan.s), TRIAL_STEPS, APART / 2, 0)
            rivals.append((self._rank(trial, trainer.layer), trainer))
        return min(rivals, key=itemgetter(0))[1]

    def _take(self, values: np.ndarray) -> None:
        """Go on with a better curve. The scan keeps the first one."""
        self.curve = self.scores.windows.curve = copy.copy(self.curve)
        self.curve.values = values

    def refine(self, trainer: Trainer) -> NeuralDDE:
        """Train the layer and the curve together, since noise left in the curve biases a delay."""
        longest = trainer.delays.max()
        # A shorter reach lets the windows begin earlier, and a transient's start tells the most.
        reach = min(longest + 4 * APART, self.box.max())
        windows = self.scores.windows = cut_windows(self.curve, self.box.max(), reach)
        if not self.law:  # which has settled the delays and the curve
            # Slopes are cheap, so they take the many steps that a delay needs in a flat valley.
            self._begin("training on slopes")
            loss = trainer.on_slopes(self._slope_times(reach))
            self._train(trainer, loss, SLOPE_STEPS, 2 * APART, 1)
        self._begin("training on forecasts")
        # A window's history is as much a part of its fit to the data as its forecast is.
        share = min(1.0, longest / windows.length)
        batch = Batch(windows, slice(None), trainer.layer.options["dt"])
        self._train(trainer, trainer.on_forecasts(batch), FORECAST_STEPS, 2 * APART, share)
        self._take(trainer.values)
        return trainer.layer

    def review(self, layer: NeuralDDE, scatter: float, unit: float) -> tuple[float, list[str]]:
        """The forecasts' error on the samples as they were given, and reasons for doubt.

        `scatter` is the variance that pooling took out of the samples, and `unit` that of time.
        """
        curve = self.curve
        delays = layer.delays.detach().numpy()
        rms = self.scores.error(layer)
        misfit = curve.misfit()
        whole = math.sqrt(rms**2 + scatter)
        notes = []
        if whole > 0.7 or rms > 1.5 * math.sqrt(misfit) + 0.02:
            notes.append(
                f"The forecasts are poor for noise of about {math.sqrt(misfit + scatter):.2g}. A "
                "delay may lie outside the bounds, a delay or a state may be missing, or the "
                "dynamics may be random."
            )
        if rivals := self.scores.rivals(delays)[:RIVALS]:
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
        if on_a_bound(delays, self.box):
            notes.append("A delay lies on its bound: widen the bounds.")
        count = int(curve.seen[curve.t > delays.max()].sum())
        if count < FEW:
            notes.append(f"A network can fit the {count} values after the delay with any delay.")
        return whole, notes
