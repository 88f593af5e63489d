"""Turning every kind of history into piecewise polynomials that gradients flow back through."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import all_finite, as_array, as_numbers, only_numbers
from nddekit.engine.mesh import DETAIL, EARLIEST, LEFT, LEVEL, SMOOTH, TERMS
from nddekit.engine.primitives import TINY
from nddekit.models.pieces import Past
from nddekit.models.series import SHORT, FrozenSeries, Series

from .corners import least_change, mark_sharp_corners, with_corners, with_slopes_of
from .functions import OverTimes, over_times
from .handover import handed_over
from .landmarks import near_landmarks
from .moving_jumps import (
    EARLIER_JUMPS,
    EARLIER_ONSET,
    refusing_corners,
    with_shifts,
    without_gradient,
)
from .run import Run
from .sampling import FIRST_PIECES, MARGIN, Function, find_knots, fit_quartics, follow_gradient
from .solution import Solution
from .taped.fingerprint import Fingerprint, fingerprint
from .taped.recording import taped_past

FUNCTION_RTOL = 0.01  # times rtol, to which a function is followed
BATCH_RTOL = 0.1  # and an earlier solution of a batch, which has no one mesh
LEAST_REACH = 1e-6  # of an earlier solution's span, which is sampled even with no delay
SHORT_ROW = 100  # numbers
MOST_STRETCHES = 64
STRETCH_GROWTH = 30
# Crossings are located to far less than these fractions of a span, and of the time itself.
OVERLAP = 1e-11
TIME_OVERLAP = 1e-13
SPARE_REACH = 4  # times what is needed: more is not handed on from one continuation to the next
MOST_CHECKED = 40  # times beside a function's landmarks, that it is also given singly
MOST_KEPT = 64  # stretches of each earlier solution
MOST_KEPT_NUMBERS = 100_000  # in each


class History:
    """A history as it was when the solve began. `past` gives as much of it as is needed.

    A function or an earlier solution is sampled only as far back as is asked for, and what has
    been sampled is never read again. If `sloped`, a neutral term reads its slope.
    """

    def __init__(
        self,
        given: Any,
        t0: float,
        rtol: float,
        adaptive: bool = True,
        device: Tensor | str = "cpu",
        sloped: bool = False,
    ) -> None:
        self.sloped = sloped
        self.t0 = t0
        self.rtol = rtol
        self.adaptive = adaptive
        self.source: FrozenSeries | Solution | Callable[[], OverTimes] | None = None
        self.mark: Fingerprint | None = None  # of a function
        self.sampled: Past | None = None
        self.reach = -1.0  # how far back `sampled` goes
        if not callable(given):
            self.sampled = _constant(given, t0)
            self.reach = math.inf
        elif isinstance(given, Series) and len(given.times) <= SHORT:  # one past serves any delay
            self.sampled = given.frozen().past(t0, math.inf)
            self.reach = math.inf
        elif isinstance(given, Series):
            self.source = given.frozen()
        elif isinstance(given, Solution):
            self.source = given
        else:
            self.source = functools.partial(over_times, given, t0, device)
            self.mark = fingerprint(given) if isinstance(device, str) else None

    def past(self, reach: float) -> Past:
        """The history on [t0 - reach, t0] at least. Constant numbers come as NumPy arrays."""
        if self.sampled is None or reach > self.reach:
            self.sampled = self._sample(reach)
            if self.sloped and not isinstance(self.source, FrozenSeries):
                self.sampled = with_corners(self.sampled, self.rtol)
            self.reach = reach
        return self.sampled

    def detached(self) -> "History":
        """A copy that holds no graph, and no function of the user's."""
        kept = copy.copy(self)
        kept.sampled = None if self.sampled is None else self.sampled.detached()
        kept.source = None
        kept.mark = None
        if isinstance(self.source, FrozenSeries):
            kept.source = self.source.detached()
        elif kept.sampled is not None and kept.sampled.table[0, EARLIEST] == -math.inf:
            kept.reach = math.inf
        return kept

    def _sample(self, reach: float) -> Past:
        if self.source is None:
            raise ValueError(
                f"A copy of a solution keeps its history back to t = {self.t0 - self.reach:g}, "
                f"but it is needed at {self.t0 - reach:g}. Continue the original, or from later on."
            )
        if isinstance(self.source, FrozenSeries):
            return self.source.past(self.t0, reach)
        if isinstance(self.source, Solution):
            return self._continue(self.source, reach)
        if self.sampled is None:
            return self._follow(self.source, self.t0, reach)
        return self._extend(self.source(), self.sampled.tensors(), self.t0 - reach)

    def _extend(self, function: OverTimes, past: Past, far: float) -> Past:
        """Back to `far`, in stretches. Each is followed to a share of its own size.

        So one must not grow by much, or its near end would be lost beside its far one.
        """
        shortest = (past.table[0, LEFT] - far) / MOST_STRETCHES
        while True:
            known = past.table[0, LEFT]
            starts = np.linspace(far, known, 2 + int((known - far) / shortest))[:-1]
            sizes = abs(as_array(function(torch.from_numpy(starts)))).reshape(len(starts), -1)
            steep = sizes.max(axis=1) > STRETCH_GROWTH * abs(as_array(past.coef)).max()
            start = starts[np.flatnonzero(steep).max(initial=0)]
            earlier = self._follow(lambda: function, known, known - start).tensors()
            earlier.table[-1, LEVEL] = 1
            past = earlier.then(past)
            if start == far:
                return past

    def _follow(self, source: Callable[[], OverTimes], end: float, reach: float) -> Past:
        """A function on [end - reach, end]: from its tape if it has one, and else by a scan."""
        reach = max(reach, 10 * MARGIN * abs(end), TINY)
        if self.mark is None:
            return self._scan(source(), end, reach)
        bound = FUNCTION_RTOL * self.rtol
        past = taped_past(self.mark, source, end - reach, end, bound)
        if past and self.sloped:
            past = taped_past(self.mark, source, end - reach, end, bound * least_change(past))
        if past:
            past.table[0, EARLIEST] = end - reach * (1 + MARGIN)
            if not self.adaptive:  # fixed steps stop only on its jumps and corners
                past.table[past.table[:, LEVEL] > 0, LEVEL] = SMOOTH
            return past
        return self._scan(source(), end, reach)

    def _scan(self, function: OverTimes, end: float, reach: float) -> Past:
        hints = near_landmarks(function.watchable, end - reach, end)
        if len(hints) and function.singly:  # each side of a comparison, however close the next is
            beside = torch.from_numpy(hints[:: 1 + len(hints) // MOST_CHECKED])
            with torch.no_grad():
                function.agrees(beside, function(beside))
        bound = FUNCTION_RTOL * self.rtol
        knots = find_knots(function, end - reach, end, bound, hints, self.sloped)
        past = fit_quartics(function, knots, SMOOTH, self.rtol)
        if past.coef.requires_grad:
            knots, level = follow_gradient(function, knots, self.rtol)
            past = fit_quartics(function, knots, level if self.adaptive else SMOOTH, self.rtol)
        if self.adaptive and past.coef.dtype is not torch.float64 and len(knots) > FIRST_PIECES + 1:
            # The slopes of such coarse pieces do not meet, and the delay's gradient reads them.
            past.table[:, LEVEL] = np.minimum(past.table[:, LEVEL], TERMS - 1)
        past.table[0, EARLIEST] = end - reach * (1 + MARGIN)
        if self.sloped:
            past = refusing_corners(function.watchable, past, self.rtol)
        else:
            mark_sharp_corners(past, bound)
        past = with_shifts(function.watchable, past)
        return past.jumping_to(function.example[0])

    def _continue(self, earlier: Solution, reach: float) -> Past:
        """An earlier solution as a history, with its own history before it."""
        run = earlier.run
        if not run.span[0] < self.t0 <= run.span[1]:
            run.require(np.array([self.t0]))
        solved = self.t0 - run.span[0]
        if solved <= 0:
            return run.past(reach)
        length = min(max(reach, LEAST_REACH * solved), solved)
        if steps := run.plain_steps():
            lefts = steps.table[:-1, LEFT]
            first = lefts[1:].searchsorted(self.t0 - length * (1 - MARGIN)) if reach < solved else 0
            far = lefts.item(first)
            slack = min(_overlap(run, self.t0) / 10, LEAST_REACH * solved)
            how = run, steps, far, self.t0, slack, self.adaptive
            past = self._recall(earlier, far, lambda: handed_over(*how))
        elif run.inputs or not earlier.x.requires_grad:
            past = self._recall(earlier, length, lambda: self._resample(earlier, length))
        else:  # its graph would not outlast a backward pass
            past = self._resample(earlier, length)
        learning = getattr(past.start, "requires_grad", False)
        if learning and run.woken() > max(self.t0 - length, run.span[0]):
            past = past._replace(start=without_gradient(past.start, EARLIER_ONSET))
        if reach < solved:
            return past
        return run.past(reach - solved).since(self.t0 - SPARE_REACH * reach).then(past)

    def _recall(self, earlier: Solution, extent: float, make: Callable[[], Past]) -> Past:
        """A stretch of an earlier solution, which keeps it for the next solve that asks alike."""
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = extent, self.t0, self.rtol, self.adaptive, self.sloped, modes
        kept = earlier.as_history
        past = kept.get(key)
        if past is None:
            past = make()
            if len(kept) >= MOST_KEPT:
                kept.clear()
            if math.prod(past.coef.shape) <= MOST_KEPT_NUMBERS:
                kept[key] = past
        return past

    def _resample(self, earlier: Solution, length: float) -> Past:
        """An earlier solution on [t0 - length, t0], piece for piece where it has one mesh."""
        run = earlier.run
        far = self.t0 - length if length < self.t0 - run.span[0] else run.span[0]
        options = run.settings.options
        rtol = max(self.rtol, options.rtol)
        breakpoints = np.empty(0)
        jumps = run.jump_times()
        jumps = jumps[(jumps > far) & (jumps <= self.t0)]
        if run.one_mesh:
            mesh, rough = run.mesh()
            inside = (mesh > far + MARGIN * (self.t0 - far)) & (
                mesh < self.t0 - _overlap(run, self.t0) / 10
            )
            knots = np.concatenate([[far], mesh[inside], [self.t0]])
            breakpoints = mesh[rough]
        else:
            knots = find_knots(earlier, far, self.t0, BATCH_RTOL * rtol, sloped=self.sloped)
        level = SMOOTH
        if not options.dt:
            knots, level = follow_gradient(_on_its_own(earlier), knots, rtol)
        jump_rtol = math.inf if run.one_mesh or not len(jumps) else rtol
        past = fit_quartics(earlier, knots, level if self.adaptive else SMOOTH, jump_rtol)
        if self.sloped and run.one_mesh:
            past = with_slopes_of(run, past)
        past.table[1:][np.isin(knots[1:], breakpoints), LEVEL] = min(level, 2)
        past.table[-1, LEVEL] = 1
        past.table[0, EARLIEST] = far - MARGIN * length
        past.table[[0, -2], DETAIL] = math.inf  # these two may be mere ends of steps
        if run.levels_at(self.t0):  # x(t0) has the gradient of just those jumps that these show
            past = past._replace(start=earlier(self.t0))
        if not len(jumps):
            return past
        past.table[1:][np.isin(knots[1:], jumps), LEVEL] = 0
        return past._replace(coef=without_gradient(past.coef, EARLIER_JUMPS))


def restart_time(earlier: Solution, t0: float) -> float:
    """Where an equation with switches takes over from an earlier solution: a moment before t0.

    If a switch is thrown just at t0, rounding could otherwise leave its jump to neither solve.
    """
    sooner = t0 - _overlap(earlier.run, t0)
    return sooner if sooner > earlier.run.span[0] else t0


def _overlap(run: Run, t0: float) -> float:
    return max(OVERLAP * (run.span[1] - run.span[0]), TIME_OVERLAP * abs(t0))


def _on_its_own(earlier: Solution) -> Function:
    """The same solution, with gradients that stop at its own inputs and go back no further."""
    run = copy.copy(earlier.run)
    run.inputs = [x.detach().requires_grad_() for x in run.inputs]
    return lambda s: run.sample(s.numpy())


def labels_of(given: Any) -> tuple[Any, ...]:
    """The names along the last axis of a `Series` or of pandas' data."""
    if isinstance(given, Series):
        return given.labels
    return tuple(given.axes[-1]) if hasattr(given, "iloc") else ()


def in_order_of(states: Sequence[str], given: Any) -> Any:
    """A history or an initial value. If it has the states' names, it is put in their order."""
    labels = labels_of(given)
    if len(labels) != len(states) or set(labels) != set(states):
        return given
    order = [labels.index(name) for name in states]
    if isinstance(given, Series):
        return Series(given.times, given.values[:, order], given.kind)
    return as_array(given)[..., order]


def plain_state(history: Any) -> Any:
    """An equation's history, as a list if it is one short row of numbers that need no gradient."""
    if type(history) is Tensor:
        plain = history.is_cpu and not history.requires_grad
    else:
        plain = type(history) is np.ndarray and history.dtype.kind == "f"
    if plain and history.ndim <= 1:
        return history.tolist() if history.ndim == 0 or len(history) <= SHORT_ROW else history
    return history


def _constant(state: Any, t0: float) -> Past:
    """A constant history. Plain numbers are remembered, as a loop gives the same ones each time."""
    if isinstance(state, (float, int)):
        return _remembered(state, t0)
    if isinstance(state, (list, tuple)) and only_numbers(state):
        return _remembered(tuple(state), t0)
    return Past.constant(finite(state, "The history"), t0)


@functools.lru_cache(maxsize=16)
def _remembered(state: float | tuple[float, ...], t0: float) -> Past:
    return Past.constant(finite(state, "The history"), t0)


def finite(value: Any, name: str) -> np.ndarray | Tensor:
    """A copy of a state that must be finite: a tensor if it holds any, and else an array."""
    state = as_numbers(value, name)
    if isinstance(state, Tensor):
        state = state.clone()
        sound = all_finite(state)
    else:
        sound = bool(np.isfinite(state).all())
    if not sound:
        raise ValueError(f"{name} must be finite at the start, but it holds NaN or infinity.")
    return state


def undefined_part(past: Past) -> str:
    """Words for where a history function is not finite, if there is such a place."""
    gaps = np.flatnonzero(np.isnan(as_array(past.coef[:, 0])).reshape(len(past.coef), -1).any(1))
    if not len(gaps):
        return ""
    first, last = past.table[[gaps[0], gaps[-1] + 1], LEFT]
    return f"The history is NaN or infinite between t = {first:.6g} and {last:.6g}."


def plain_past(
    history: Any, d: int, t0: float, reach: float, rtol: float, sloped: bool = False
) -> Past:
    """One history of an equation with d states, as new NumPy arrays for a `Simulator`."""
    with torch.no_grad():
        table, coef, start = History(history, t0, rtol, sloped=sloped).past(reach)
    if callable(history) or start.shape != (1,):
        require_states(start.shape, d)
    start = as_array(finite(start, "The history"))
    coef = as_array(coef).reshape(*coef.shape[:2], -1)
    return Past(table.copy(), coef * np.ones(d), start.ravel() * np.ones(d))


def require_states(shape: Sequence[int], d: int) -> None:
    """Refuse a history that gives neither one value for each of d states, nor one for all."""
    if tuple(shape) not in ((d,), ()):
        raise ValueError(
            f"The history has the shape {tuple(shape)} at each time, but needs ({d},): one value "
            "for each state."
        )
