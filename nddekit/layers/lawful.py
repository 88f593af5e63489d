"""Choosing delays by a simple law, where a flexible one fits at many.

On a cycle, x(t) and almost any past value tell the phase, and with it the slope. So a flexible law
fits at any delay, but a simple one fits only near the true delay, or some half periods beyond it.
"""

from collections.abc import Callable

import numpy as np

from .forecasts import Scores, as_layer, lasts
from .laws import SIMPLE, Features
from .matching import Match
from .scan import Scan, Trial, on_a_bound

NEARLY = 0.5  # how much more than a flexible law a simple one may cost, and still be believed
NOISE_SLACK = 1.25  # times the curve's held-out error: a law that leaves less leaves only noise
TIED = 8.0  # costs that differ by less than this over the number of samples are equal
MOST_STATES = 10  # beyond which no simple law is tried
VALLEYS = 10  # that a law's scan descends, for each delay
BY_SLOPES = 2  # of those are matched, and
BY_FORECASTS = 6
ROUNDS = ((None, 2, 1.0), (4, 4, 2.0), (3, 12, 5.0))  # so many matches, steps and memory
QUARTER = 1.5  # nearly a quarter of a sine's period, in the series' own time scale
STEADY = 1.25  # the most by which the sizes of a steady oscillation's two halves differ


class LawSearch:
    """Follows the `flexible` law's scan, whose best trial was the `favourite`."""

    def __init__(self, flexible: Scan, favourite: Trial, scores: Scores) -> None:
        self.flexible = flexible
        self.favourite = favourite
        self.scores = scores
        self.curve = flexible.curve
        self.box = flexible.box.copy()
        # Any short delay fits a sine, but with under a quarter period a simple law cannot cycle.
        halves = [half.std() for half in np.array_split(self.curve.values, 2)]
        scalar = self.curve.data.shape[1] == len(self.box) == 1
        self.cycling = scalar and max(halves) < STEADY * min(halves) and self.box.max() > QUARTER
        if self.cycling:
            self.box[0, 0] = max(self.box[0, 0], QUARTER)

    def best(self, tick: Callable[[], object]) -> Match | None:
        """The match that explains the samples, if any does."""
        if self.curve.data.shape[1] > MOST_STATES:
            return None
        found = [match for features in SIMPLE for match in self._starts(features)]
        for kept, steps, memory in ROUNDS:
            found = sorted(found, key=lambda match: match.cost)[:kept]
            for match in found:
                match.improve(steps, memory)
                tick()
        found = [match for match in found if self._believable(match)]
        found = [match for match in found if not self._is_an_echo(match)]
        if not found:
            return None
        # A cycle looks the same a period later, so of equally good delays take the shortest.
        # But first take the simplest law, as a less simple one can also fit at a short delay.
        best = min(found, key=lambda match: match.cost)
        misfitting = max(0, 1 - self.curve.error / best.variance)
        limit = best.cost + TIED / self.curve.seen.sum() + NEARLY * misfitting
        tied = [match for match in found if match.cost < limit]
        return min(tied, key=lambda match: (match.weights.size, sum(match.delays)))

    def _scan(self, features: Features) -> Scan:
        return Scan(self.curve, self.flexible.s, self.box, features)

    def _starts(self, features: Features) -> list[Match]:
        """A law's trials that explain the slope best, and those that forecast best."""
        floors = self._scan(features).run(VALLEYS * len(self.box))
        trials = [trial for trial in floors if self._may_rest_at(trial.delays)]
        errors = [self.scores.error(as_layer(trial.field, trial.delays)) for trial in trials]
        chosen = {*range(len(trials))[:BY_SLOPES], *np.argsort(errors)[:BY_FORECASTS]}
        return [Match(self.curve, features, trials[i].delays, self.box) for i in chosen]

    def _may_rest_at(self, delays: np.ndarray) -> bool:
        """A law that ends on a bound has found no delay, unless that is a cycle's shortest."""
        box = self.flexible.box
        return not on_a_bound(delays, box) or (self.cycling and delays[0] < box.mean())

    def _believable(self, match: Match) -> bool:
        """Whether a law leaves only noise, or else fits nearly as well as a flexible one."""
        if not self._may_rest_at(match.delays):
            return False
        if match.variance < NOISE_SLACK * self.curve.error:
            return True
        flexible = min(self.favourite.cost + NEARLY, self.flexible.regress(match.delays).cost)
        return self._scan(match.features).regress(match.delays).cost < flexible + NEARLY

    def _is_an_echo(self, match: Match) -> bool:
        """Whether a delay has room for half a period, and its cycle is unstable.

        A shorter one need not last: a law may be right, and yet miss the depth of a trough.
        """
        crossings = np.count_nonzero(np.diff(match.values > 0, axis=0), axis=0).max()
        long = match.delays.max() * crossings > self.curve.span
        return long and not lasts(as_layer(match.field, match.delays), self.curve, match.values)
