"""The space that the search moves in: the free parameters' bounds, and random starts inside."""

import copy

import numpy as np
from numpy.random import Generator

from .unknowns import Parameter

TOUCHING = 1e-4  # of the search coordinate: this near to a bound is on it
# The chances with which each entry of a random start is drawn in each way.
EVENLY = 0.35  # spread evenly between its bounds, and not evenly in the search coordinate
NEAR_TYPICAL = 0.15  # near a likely size, although the user gave both bounds
IN_RECORD = 0.7  # of one that says when something happens
KEEP_START = 0.05
KEEP_MEASURED = 0.5


class Box:
    """The Q free parameters as arrays, for work on many trials at once."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        self.start = np.array([p.value for p in parameters])
        self.low = np.array([p.low for p in parameters])
        self.high = np.array([p.high for p in parameters])
        self.unit = np.array([p.unit for p in parameters])
        self.chosen = np.array([p.chosen for p in parameters]).T
        self.delays = np.flatnonzero([p.delay for p in parameters])

    def holding(self, held: np.ndarray, values: np.ndarray | float) -> "Box":
        """The same box, in which the parameters at the positions `held` cannot move."""
        box = copy.copy(self)
        box.low, box.high = self.low.copy(), self.high.copy()
        box.low[held] = box.high[held] = values
        box.delays = np.setdiff1d(self.delays, held)
        return box

    def clip(self, z: np.ndarray) -> np.ndarray:
        """The nearest trials within the bounds."""
        return np.minimum(np.maximum(z, self.low), self.high)

    def squash(self, z: np.ndarray) -> np.ndarray:
        """The search coordinates, which are linear near zero and logarithmic beyond `unit`."""
        return np.arcsinh(z / self.unit)

    def unsquash(self, u: np.ndarray) -> np.ndarray:
        """The inverse of `squash`, kept inside the bounds."""
        return self.clip(self.unit * np.sinh(u))

    def stride(self, z: np.ndarray) -> np.ndarray:
        """How far each parameter moves for a unit step of its search coordinate."""
        return np.hypot(z, self.unit)

    def band(self, z: np.ndarray, q: int, count: int) -> np.ndarray:
        """In which of `count` ranges parameter q of each trial lies."""
        low, high = self.squash(self.low)[q], self.squash(self.high)[q]
        share = (self.squash(z)[:, q] - low) / (high - low)
        return np.minimum(share * count, count - 1).astype(int)

    def touched(self, z: np.ndarray) -> np.ndarray:
        """Whether each estimate sits on its lower and on its upper bound, shape (2, Q)."""
        edges = self.squash(np.array([self.low, self.high]))
        return np.abs(self.squash(z) - edges) < TOUCHING * np.minimum(edges[1] - edges[0], 1)

    def draw(self, rng: Generator, count: int, effort: int) -> np.ndarray:
        """Starts of shape (count, Q). Greater effort strays further from the starting values."""
        shape = (count, len(self.low))
        z = self._anywhere(rng, shape)

        # Our own bounds are far apart, so there a likely size is a much better guess.
        likely = self._likely(rng, shape, effort)
        inside = (self.low < likely) & (likely < self.high)
        vague = np.array([any(p.chosen) and not p.lag for p in self.parameters])
        z = np.where(inside & (vague | (rng.random(shape) < NEAR_TYPICAL)), likely, z)

        for q, parameter in enumerate(self.parameters):
            if parameter.moment and any(parameter.chosen):
                first, last = parameter.moment
                within = rng.uniform(first, last, count)
                z[:, q] = np.where(rng.random(count) < IN_RECORD, within, z[:, q])

        keep = [KEEP_MEASURED if p.measured else KEEP_START for p in self.parameters]
        noise = np.array([p.nuisance for p in self.parameters])
        z = np.where((rng.random(shape) < keep) | noise, self.start, z)
        return self.clip(z[:, self._leaders()])

    def _anywhere(self, rng: Generator, shape: tuple[int, int]) -> np.ndarray:
        """A Latin hypercube: each parameter visits every part of its range."""
        strata = (np.argsort(rng.random(shape), axis=0) + rng.random(shape)) / shape[0]
        even = self.low + strata * (self.high - self.low)
        low, high = self.squash(self.low), self.squash(self.high)
        squashed = self.unsquash(low + strata * (high - low))
        return np.where(rng.random(shape) < EVENLY, even, squashed)

    def _likely(self, rng: Generator, shape: tuple[int, int], effort: int) -> np.ndarray:
        """Values within a few times the user's start or the typical size, mostly of that sign."""
        trust = rng.choice([0.0, 0.5, 1.0], (shape[0], 1))  # none, some or all of the start
        trusted = (rng.random(shape) < trust) & (self.start != 0)
        size = np.where(trusted, np.abs(self.start), [p.typical for p in self.parameters])
        log_scatter = 0.8 + 0.3 * np.log2(effort)
        size = size * np.exp(rng.normal(0, log_scatter, shape))

        wrong_sign = np.where(self.start == 0, 0.5, 0.15 if effort == 1 else 0.3)
        negative = (rng.random(shape) < wrong_sign) ^ (self.start < 0)
        z = np.where(negative, -size, size)
        return np.where((z < self.low) | (z > self.high), -z, z)

    def _leaders(self) -> list[int]:
        """Whose draw each parameter takes. Subjects start alike, so they add no dimensions."""
        first: dict[str, int] = {}
        held = self.low == self.high
        return [
            q if p.measured or held[q] else first.setdefault(p.symbol, q)
            for q, p in enumerate(self.parameters)
        ]
