"""The residuals of a fit and their exact Jacobian, for a batch of trial parameters.

Arrays carry *lanes*: lane 0 holds a value and lane 1 + q its derivative in parameter q.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from nddekit.solver.simulator import Simulator

from .history import Spline, at
from .problem import SCALES, Problem, Stretch

ROUGH_ROWS = 400  # of each stretch, while searching


class Shot:
    """The m residuals of one stretch, column after column."""

    def __init__(self, problem: Problem, stretch: Stretch, fraction: float, effort: int) -> None:
        self.problem, self.effort = problem, effort
        self.source, self.record, self.history = source, record, _ = stretch
        used = ~np.isnan(record.y)
        if effort:
            end = record.t0 + fraction * (record.t[-1] - record.t0)
            end = max(end, record.t[record.t > record.t0][0]) if fraction < 1 else np.inf
            chosen = (record.t >= record.t0) & (record.t <= end)
            chosen &= np.arange(len(used)) * 0.6180339887 % 1 < ROUGH_ROWS / chosen.sum()
            used &= chosen[:, None]
        self.column, self.row = np.nonzero(used.T)
        self.times, self.moment = np.unique(record.t[self.row], return_inverse=True)
        self.target = SCALES[problem.scale][0](record.y[self.row, self.column])
        self.weight = record.weights[self.row, self.column] * problem.gains[source, self.column]
        self.simulator = self.prepare(self.times)

    def prepare(self, times: np.ndarray) -> Simulator:
        """A solver for those of these sorted times that are after the initial time."""
        problem, record = self.problem, self.record
        later = times[times > record.t0]
        t = np.append(record.t0, later if len(later) else record.t[-1])
        options: dict[str, Any] = {"rtol": problem.rtol * 1e-5, "tangent_rtol": 1e-6}
        if isinstance(self.history, Spline):  # which is itself less accurate than this
            options = {"rtol": problem.rtol * 1e-3, "tangent_rtol": 1e-3}
        if self.effort:  # a trial that is stiff or blows up is given up early
            corners = sum(len(u.times) for u in record.inputs.values())
            usual = 100 + 20 * (t[-1] - t[0]) / problem.pace + 3 * corners
            options = {
                "rtol": problem.rtol / self.effort,
                "max_steps": int(usual * min(self.effort**2, 16)),
            }
            options["tangent_rtol"] = np.inf
        return Simulator(problem.equation, t, inputs=record.inputs, **options)

    def states(
        self, simulator: Simulator, times: np.ndarray, values: np.ndarray, own: np.ndarray | None
    ) -> np.ndarray:
        """(B, len(times), lanes, d) at distinct sorted times. `own` is a spline history's."""
        problem, t0, history = self.problem, self.record.t0, self.history
        if isinstance(history, Spline):
            past = history.shaped(own, values.shape[1])
        else:
            past = history.past(values, problem.index, t0, problem.reach)
        params = values[..., : len(problem.equation.parameters)]
        x = simulator.tangents(params[:, 0], past, params[0, 1:])
        early = at(past, times[times < t0]).swapaxes(0, 1) if times[0] < t0 else None
        x = x[:, 0 if t0 in times else 1 : 1 + np.sum(times > t0)]
        if early is None:
            return x
        return np.concatenate([np.broadcast_to(early, (len(x), *early.shape[1:])), x], axis=1)

    def trace(self, z: np.ndarray, times: np.ndarray, observed: bool) -> tuple[np.ndarray, ...]:
        """Values (n, k), derivatives (n, Q, k), and the variance (n, k) that a spline history adds
        for noise of size 1."""
        problem, Q, spline = self.problem, len(z), isinstance(self.history, Spline)
        first = self.record.t[0] if spline else self.record.t0 - problem.reach
        if times[0] < first:
            raise ValueError(f"t goes back to {times[0]:g}, but the fit begins at {first:g}")
        _, own, moves, inverse = self.settle(z[None]) if spline else (None, None, 0, 0)
        values = problem.complete(z[None], 1 + Q + (0 if own is None else own.shape[1]))
        with np.errstate(all="ignore"):
            x = self.states(self.prepare(times), times, values, own)
            x = (problem.observer(x, values, problem.index) if observed else x)[0]
        x, dx, S = x[:, 0], x[:, 1 : 1 + Q], x[:, 1 + Q :]
        if spline:
            return x, dx + moves @ S, np.sum(S * (inverse @ S), axis=1)
        return x, dx, np.zeros_like(x)

    def compare(self, values: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """Weighted model minus data, as (B, lanes, m)."""
        x = self.states(self.simulator, self.times, values, own)
        seen = self.problem.observer(x, values, self.problem.index)
        r = seen.transpose(0, 2, 1, 3)[:, :, self.moment, self.column]
        if self.problem.scale != "linear":
            transform, slope, _ = SCALES[self.problem.scale]
            r[:, 1:] *= slope(r[:, :1])
            r[:, 0] = transform(r[:, 0])
        r[:, 0] -= self.target
        return r * self.weight

    @np.errstate(all="ignore")
    def settle(self, z: np.ndarray, shift: Any = 0.0) -> tuple[np.ndarray, ...]:
        """Fit a spline history's K coefficients for the given z, and eliminate them.

        Returns the residuals (B, 1 + Q, m), the coefficients (B, K), their sensitivity to z
        (B, Q, K) and their covariance for noise of size 1 (B, K, K).
        """
        assert isinstance(self.history, Spline)
        own, Q, sizes = np.tile(self.history.guess, (len(z), 1)), z.shape[1], self.history.sizes
        values = self.problem.complete(z, 1 + Q + own.shape[1])
        age = (self.times[self.moment] - self.record.t0) / (self.record.t[-1] - self.record.t0)
        step, kept, least = 0 * own, np.zeros((*values.shape[:2], len(age))), np.zeros(len(z))
        # Gauss-Newton on a growing horizon. A step that fails is tried again, shorter.
        for attempt, horizon in enumerate((0.15, 0.4, *[1] * 10)):
            r = self.compare(values, own + step)
            r[:, 0] -= shift
            loss = np.sum(self.problem.soften(r[:, :1]) ** 2, axis=(1, 2))
            loss[~(np.abs(r).max(axis=(1, 2)) < 1e50)] = np.inf
            better = (loss < least) | (attempt < 3)
            own[better], kept[better], least[better] = (own + step)[better], r[better], loss[better]
            r = np.where((age <= horizon) & (least < np.inf)[:, None, None], kept, 0)
            r, S = r[:, : 1 + Q], r[:, 1 + Q :]
            pulled = (S * self.problem.pull(r[:, :1])).transpose(0, 2, 1)
            inverse = np.linalg.inv(
                S @ pulled * (1 + 1e-12 * np.eye(len(sizes))) + np.diag(1e-4 / sizes**2)
            )
            moves = -r @ pulled @ inverse
            longest = np.maximum(np.abs(moves[:, 0] / sizes).max(axis=1, keepdims=True), 1)
            step = np.where(better[:, None], moves[:, 0] / longest, step / 4)
            settled = np.sum((moves[:, :1] @ S) ** 2, axis=(1, 2)) < 1e-3 * least
            if horizon == 1 and np.all(settled | (np.abs(step / sizes).max(axis=1) < 1e-3)):
                break
        moves[~settled, 0] = 0  # only a small last step is taken on trust
        r = np.where(least[:, None, None] < np.inf, r + moves @ S, np.nan)
        return r, own + moves[:, 0], moves[:, 1:], inverse

    def __call__(self, z: np.ndarray, tangents: bool, shift: Any) -> np.ndarray:
        if isinstance(self.history, Spline) and not self.effort:
            return self.settle(z, shift)[0]
        r = self.compare(self.problem.complete(z, 1 + z.shape[1] * tangents), None)
        r[:, 0] -= shift
        return r


class View:
    """Maps trials (B, Q) to residuals (B, m) and their Jacobians (B, Q, m).

    With a search `effort` they are rough and cheap, and cover a `fraction` of each stretch.
    """

    def __init__(self, problem: Problem, fraction: float = 1.0, effort: int = 0) -> None:
        self.problem, stretches = problem, problem.stretches
        if effort and problem.segment is not None:
            stretches = stretches[:: 1 + len(stretches) // 10]
        self.shots = [Shot(problem, stretch, fraction, effort) for stretch in stretches]
        self.ends = np.cumsum([len(shot.row) for shot in self.shots])
        self.numbers = sum(len(shot.times) for shot in self.shots) * len(problem.equation.states)

    @np.errstate(all="ignore")  # trials may blow up
    def raw(self, z: np.ndarray, tangents: bool = True, shift: Any = None) -> np.ndarray:
        """(B, lanes, m) before any robust loss. `shift` (B, m) is added to the weighted data."""
        shifts = [0.0] * len(self.shots) if shift is None else np.split(shift, self.ends[:-1], 1)
        parts = [shot(z, tangents, s) for shot, s in zip(self.shots, shifts, strict=True)]
        lanes = 1 + z.shape[1] * tangents
        return np.concatenate([part[:, :lanes] for part in parts], axis=2)

    @np.errstate(all="ignore")
    def __call__(
        self, z: np.ndarray, tangents: bool = True, shift: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        r = self.problem.soften(self.raw(z, tangents, shift))
        return r[:, 0], r[:, 1:]

    def gather(self, read: Callable[[Shot], Any]) -> np.ndarray:
        """One entry for each residual."""
        return np.concatenate([np.broadcast_to(read(s), s.row.shape) for s in self.shots])

    @cached_property
    def series(self) -> np.ndarray:
        """For each residual, a flat index into (experiments, columns)."""
        return self.gather(lambda shot: shot.source * shot.record.y.shape[1] + shot.column)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time from each residual to the next, infinite from one series to another."""
        steps = np.diff(self.gather(lambda shot: shot.record.t[shot.row]))
        return np.where(np.diff(self.series) == 0, steps, np.inf)
