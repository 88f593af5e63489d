"""Least squares: normal noise in the measurements, of a size that is known or estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy.special import chdtrc

from .distributions import CUTOFFS, Normal, clipped
from .likelihood import KNOWN_FREEDOM, RESOLUTION, Errors, Note, Query
from .measurement import MISFIT_LEVEL, Judge, MeasurementNoise
from .sandwich import Assessment, assess
from .setup import Setup
from .shots import Shot
from .wording import digits, p_value

ROBUST_EFFICIENCY = 0.95  # of each robust loss on normal noise; see `CUTOFFS`
OWN_SCATTER = 8  # a series with this many more samples than parameters shows its own noise level
TUNED = 0.02  # a relative change of the weights that is not worth another descent


@dataclass(frozen=True)
class NormalNoise(MeasurementNoise):
    """A residual is (model - data) × weight × gain, on the fitted scale."""

    distribution: Normal
    gains: np.ndarray  # (experiments, columns), which bring the residuals to a common size

    @classmethod
    def of(cls, setup: Setup, loss: str = "squares") -> "NormalNoise":
        """At first each column counts against its own spread, so that units do not matter."""
        gains = np.tile(1 / setup.spread, (len(setup.records), 1))
        return cls(setup, Normal(setup.scale, loss), gains)

    def _weight(self, shot: Shot) -> np.ndarray:
        return shot.record.weights[shot.row, shot.column] * self.gains[shot.experiment, shot.column]

    def judge(self, shot: Shot) -> Judge:
        return partial(self.distribution.deviation, weight=self._weight(shot))

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.exact.gather(self._weight)

    @np.errstate(all="ignore")
    def _plain(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted residuals (m,) and their Jacobian (m, Q), before any robust loss."""
        means = self.fitted(z)
        r, slope = self.distribution.plain(means[0], self.exact.measured, self._weights)
        return r, (means[1:] * slope).T

    def misfit(self, z: np.ndarray) -> tuple[float, bool]:
        r = self.deviations(z)
        if self.distribution.robust:
            most = 4 * np.median(abs(r))
            r = np.clip(r, -most, most)
        return float(np.mean(r**2)), self.looks_white(r)

    @cached_property
    def _own_scatter(self) -> list[int]:
        """The series that are long enough to be weighted by their own scatter."""
        if self.setup.weighted or self.gains.size == 1:
            return []
        least = OWN_SCATTER + len(self.setup.parameters.positions(0))
        return np.flatnonzero(np.bincount(self.exact.series) >= least).tolist()

    def retuned(self, z: np.ndarray) -> Self | None:
        """Weigh each series by its own scatter about the fit, and set a robust loss's cutoff."""
        distribution = self.distribution
        if not (self._own_scatter or distribution.robust):
            return None
        r = self._plain(z)[0]
        common = max(distribution.scatter(r), RESOLUTION)
        factors = np.ones(self.gains.size)
        for series in self._own_scatter:
            scatter = max(distribution.scatter(r[self.exact.series == series]), RESOLUTION)
            factors[series] = np.clip(common / scatter, 1e-2, 1e2)
        changes = factors.tolist()
        if distribution.robust:
            balanced = distribution.scatter(r * factors[self.exact.series])
            sd = self.gains[0, 0] if self.setup.absolute else max(balanced, RESOLUTION)
            distribution = replace(distribution, cutoff=CUTOFFS[distribution.loss] * sd)
            changes.append(distribution.cutoff / self.distribution.cutoff)
        if np.abs(np.log(changes)).max() < TUNED:
            return None
        gains = self.gains * factors.reshape(self.gains.shape)
        return replace(self, distribution=distribution, gains=gains)

    @cached_property
    def _assessments(self) -> dict[bytes, Assessment]:
        return {}

    def assessment(self, z: np.ndarray) -> Assessment:
        """The noise that the residuals suggest, and the errors that follow from it."""
        if z.tobytes() not in self._assessments:
            self._assessments[z.tobytes()] = self._assess(z)
        return self._assessments[z.tobytes()]

    def _assess(self, z: np.ndarray) -> Assessment:
        r, J = self._plain(z)
        trust = self.distribution.trust
        # A robust loss acts like least squares on residuals that are clipped to r trust(r), and
        # then divided by the mean slope of that function.
        nudged = 1.001
        clipping = (nudged * trust(nudged * r) - trust(r)) / (nudged - 1)
        curving = max(float(np.mean(clipping)), 0.1)

        if self.setup.absolute:
            efficiency = ROBUST_EFFICIENCY if self.distribution.robust else 1
            found = Assessment.of_known_noise(J, self.gains[0, 0] / efficiency**0.5, KNOWN_FREEDOM)
        else:
            found = assess(r * trust(r) / curving, J, self.exact.gaps, self._size(r), self.hidden)
        errors = found.errors
        errors = replace(
            errors, flatness=errors.flatness / curving, variance=errors.variance * curving
        )
        return replace(found, errors=errors)

    def _size(self, r: np.ndarray) -> np.ndarray:
        """Of the fitted signal at each measurement, relative to that of its series."""
        series = self.exact.series
        signal = r + self._weights * self.setup.scale.forward(self.exact.measured)
        power = np.bincount(series, signal**2)[series] / np.bincount(series)[series]
        return signal / np.sqrt(power + 1e-300)

    def scatter(self, z: np.ndarray) -> tuple[Assessment, np.ndarray]:
        if not (self.setup.absolute or self.distribution.robust):
            return self.assessment(z), self._weights
        r, J = self._plain(z)
        tamed = clipped(r) if self.distribution.robust else r
        return assess(tamed, J, self.exact.gaps, self._size(r), self.hidden), self._weights

    def errors(self, z: np.ndarray) -> Errors:
        return self.assessment(z).errors

    @cached_property
    def _groups(self) -> dict[str, np.ndarray]:
        """The measurements that share each estimated noise level, by the level's name."""
        if self.setup.absolute:
            return {}
        experiments, width = self.gains.shape
        groups: dict[str, np.ndarray] = {}
        for series in np.unique(self.exact.series).tolist():
            experiment, column = divmod(series, width)
            where = []
            if width > 1 and not self.setup.weighted:
                where.append(self.setup.observer.labels[column])
            if experiments > 1 and series in self._own_scatter:
                where.append(str(experiment))
            name = f"sd[{', '.join(where)}]" if where else "sd"
            groups[name] = groups.get(name, False) | (self.exact.series == series)
        return groups

    def noise(self, z: np.ndarray) -> dict[str, float]:
        """Standard deviations on the fitted scale, for a measurement of weight 1."""
        r = self._plain(z)[0]
        gains = self.gains.flat[self.exact.series]
        return {
            name: max(self.distribution.scatter(r[members] / gains[members]), 1e-150)
            for name, members in self._groups.items()
        }

    @np.errstate(all="ignore")
    def log_likelihood(self, z: np.ndarray, noise: Mapping[str, float]) -> np.ndarray:
        precision = self._weights / self.gains.flat[self.exact.series]
        for name, members in self._groups.items():
            precision[members] /= noise[name]
        u = self.distribution.plain(self.exact.means(z)[:, 0], self.exact.measured, precision).r
        return np.sum(self.distribution.log_density(u) + np.log(precision), axis=1)

    def measurement_variance(self, z: np.ndarray, query: Query, x: np.ndarray) -> np.ndarray:
        sd = self.assessment(z).sd / self._weights
        variance = np.full(x.shape, np.nan)
        for column in range(x.shape[1]):
            own = self.exact.series == query.experiment * x.shape[1] + column
            if not own.any():
                continue
            if query.changed and not self.setup.weighted:
                # The times now mean something else, so the noise follows the signal's size.
                fitted = abs(self.fitted(z)[0, own])
                order = np.argsort(fitted)
                level = np.interp(abs(x[:, column]), fitted[order], sd[own][order])
            else:
                level = np.interp(query.times, self.exact.times[own], sd[own])
            variance[:, column] = level**2
        return variance

    def resample(self, z: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
        scale = self.setup.scale
        noise = self.assessment(z).draw(rng, runs) / self._weights
        return scale.inverse(scale.forward(self.fitted(z)[0]) + noise)

    def notes(self, z: np.ndarray) -> list[Note]:
        r = self._plain(z)[0]
        notes = []
        if not self.distribution.robust and np.mean(r**2) > 0.5:
            text = "The fit explains less than half of the data's variance. Look at its plot."
            notes.append(Note(text, "the fit explains less than half of the variance"))
        if self.setup.absolute:
            notes += self._lack_of_fit(z)
        return [*notes, *self._correlation(z), *super().notes(z)]

    def _lack_of_fit(self, z: np.ndarray) -> list[Note]:
        chi_square = np.sum((self.deviations(z) / self.gains[0, 0]) ** 2)
        freedom = self.exact.count - len(z) - self.hidden
        if freedom < 1:
            return []
        p = chdtrc(freedom, chi_square)
        ratio = digits(np.sqrt(chi_square / freedom), 2)
        facts = f"the residuals are {ratio} times sigma (χ² = {digits(chi_square, 3)} on {freedom} "
        if p < MISFIT_LEVEL:
            text = (
                f"There is a lack of fit: {facts}degrees of freedom, {p_value(p)}). The model is "
                "wrong or sigma is too small, and so the errors here are too small."
            )
            return [Note(text, f"the model does not fit within the error bars ({p_value(p)})")]
        if p > 1 - MISFIT_LEVEL / 10:
            return [Note(f"The error bars look too large: {facts}degrees of freedom).")]
        return []

    def _correlation(self, z: np.ndarray) -> list[Note]:
        found, setup = self.assessment(z), self.setup
        if not found.share or found.sd.max() < 10 * RESOLUTION:
            return []
        memory = f"{digits(found.memory, 2)} {setup.records[0].clock.unit or 'time units'}"
        text = (
            f"The residuals are correlated over about {memory}. The errors allow for that in the "
            "measurements, but not for noise in the dynamics or a wrong model."
        )
        notes = [Note(text, "the residuals are correlated")]

        r = self._plain(z)[0]
        opening = self.exact.times < self.exact.gather(lambda shot: shot.record.t0) + 2 * setup.pace
        guessed = any(history and history.guessed for history in setup.histories)
        if guessed and opening.any() and r[opening].var() > 3 * r.var():
            text = 'The start fits badly. If the system was already moving, try history="data".'
            notes.append(Note(text, "the start of the record fits badly"))
        return notes
