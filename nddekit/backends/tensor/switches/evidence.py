"""Whether f really jumps.

A hand-written ReLU on a large batch switches thousands of times, and f is continuous at each. To
stop on them all would be slow and needless. So a switch of the state is held only once f has been
seen to jump at it, and a large one is tested less often with each test that it passes.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .locating import Search, Trial, sliver
from .reading import Key, Levels, numbers

SMALL = 8  # entries; a switch with no more has every one of its crossings tested
ENTRIES_TRIED = 4  # of a large switch in one step, if those before had no effect on f
EARLY_PASSES = 2  # until then a small switch is tested on rejected steps too, which finds it sooner
ROUNDING_UNITS = 30  # by which f may change without that being a jump
STEEPEST = 100  # times its mean slope in the step: a change of f that is no steeper is no jump

# A jump just on a step's end spoils the last stages, so that its polynomial gets there only later.
OVERRUN = 1.5  # of a rejected step

ZOOMS = 12  # halvings of a step that a hidden jump must outlast
SURE_ZOOMS = 3  # or this many, if f is then undefined
PERSISTENCE = 0.7  # at each, a jump keeps its size, a corner halves, and a smooth bend quarters


class Noise:
    """How much f can change by rounding alone."""

    def __init__(self, span: float) -> None:
        self.span = span
        self.level = 0.0

    def take_in(self, trial: Trial) -> None:
        """Allow for the sizes of f and x at the start of a step."""
        start = trial(0.0)
        size = largest(start.value) + largest(start.arguments[1]) / self.span
        self.level = max(self.level, ROUNDING_UNITS * torch.finfo(start.value.dtype).eps * size)


class Suspect:
    """A switch of the state at which f has not been seen to jump."""

    def __init__(self, key: Key, size: int) -> None:
        self.key = key
        self.small = size <= SMALL
        self.tests = 0
        self.passes = 0
        self.accurate = True  # whether the trial step is
        self.wait = 0  # trial steps until the next test
        self.corners: list[float] = []  # the fractions of the step at which the last test passed

    def due(self, accurate: bool) -> bool:
        """Count a trial step, and say whether to test on it."""
        self.accurate = accurate
        if self.small:
            return accurate or self.passes < EARLY_PASSES
        self.wait -= 1
        return self.wait < 0

    def jumps(self, trial: Trial, at_end: Callable[[Levels], Tensor], noise: float) -> bool:
        """Test it on a trial step. `at_end` gives f at the step's end, with more levels held."""
        self.corners = []
        first = trial(0.0).switches.get(self.key)
        if first is None:
            return False
        if self.small:
            return any(self._jumps_at(trial, i, noise) for i in range(first.level.numel()))
        last = trial(1.0).switches.get(self.key)
        if last is None or last.level.shape != first.level.shape:
            return False
        crossed = np.flatnonzero(numbers(first.level) != numbers(last.level))
        if not len(crossed) and (visit := Search(trial, [self.key]).first()):
            crossed = visit.entries[self.key]  # which leave their cells and return within the step
        for entry in (
            np.random.default_rng(self.tests).permutation(crossed)[:ENTRIES_TRIED].tolist()
        ):
            if self._jumps_at(trial, entry, noise):
                return True
            self.tests += 1
            # The test shows nothing if the entry has no effect, as in 0 * sign(y).
            unswitched = with_entries(last.level, first.level, np.array([entry]))
            if not torch.equal(at_end({self.key: unswitched}), trial(1.0).value):
                self.wait = 2**self.passes
                break
        return False

    def _jumps_at(self, trial: Trial, entry: int, noise: float) -> bool:
        moment = sliver(torch.finfo(trial(0.0).value.dtype).eps)
        # Rounding may put a crossing between the end of this step and the start of the next.
        crossing = Search(trial, [self.key], entry).first(
            [1 + moment if self.accurate else OVERRUN]
        )
        if crossing is None:
            return False
        # The crossing may have been placed just on zero, where heaviside(g, 0) has yet to jump.
        beyond = crossing.high + moment
        jump = largest(trial(beyond).value - trial(crossing.low).value)
        slope = max(largest(trial(theta).value - trial(0.0).value) for theta in (0.5, 1.0))
        if jump > noise + STEEPEST * slope * (beyond - crossing.low):
            return True
        if crossing.high <= 1 + moment:
            self.passes += 1
            self.corners.append(crossing.high)
        return False


def hidden_jump(trial: Trial, noise: float) -> bool:
    """Whether f jumps in the step, judged by its values alone."""

    def bend(low: float, width: float) -> float:
        a, b, c = (trial(low + share * width).value for share in (0.0, 0.5, 1.0))
        return largest(a - 2 * b + c)

    low = 0.0
    width = 1.0
    size = 0.0
    for zoom in range(ZOOMS):
        width /= 2
        before = size
        bends = [(bend(left, width), left) for left in (low, low + width)]
        if any(math.isnan(found) for found, _ in bends):  # as relu(g) / g is, just on its jump
            return zoom >= SURE_ZOOMS
        size, low = max(bends)
        if not size > max(noise, PERSISTENCE * before):
            return False
    return True


def with_entries(level: Tensor, other: Tensor, entries: np.ndarray) -> Tensor:
    """A copy of the levels, with these entries taken from others."""
    flat = level.flatten().clone()
    flat[entries] = other.flatten()[entries]
    return flat.view(level.shape)


def largest(x: Tensor) -> float:
    """The largest magnitude in a tensor."""
    return x.detach().abs().max().item()
