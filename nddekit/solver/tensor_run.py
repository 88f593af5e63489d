"""Solving an `nk.DDE`: the engine as ordinary Python, with autograd for the field alone."""

import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nddekit import errors
from nddekit.arrays import as_tensor
from nddekit.checks import check_output
from nddekit.engine import work
from nddekit.engine.adjoint import refine, sweep
from nddekit.engine.forward import integrate
from nddekit.engine.past import sample
from nddekit.engine.settings import Settings, default_rtol
from nddekit.engine.tensor_adjoint import AdjointWork
from nddekit.engine.tensors import TensorWork
from nddekit.models.dde import DDE
from nddekit.models.pieces import Past

from .capture import Watcher, reads_first
from .history import as_past, require_finite
from .solution import Run

MAX_STEPS = 100_000
# The field's graphs are kept for the sweep while they fit in this many bytes. Otherwise the sweep
# repeats each call, and memory holds only the steps. Images, where memory runs out first, get less.
KEPT_BYTES, KEPT_IMAGE_BYTES = 256e6, 8e6
BATCH_BYTES = 3e6  # of small calls that the sweep repeats as one batch, to suit a CPU's cache


class Problem:
    """A field, its delays and its past, in one dtype and on one device."""

    def __init__(
        self, model: DDE, history: Any, x0: Any, t0: float, rtol: float | None, adaptive: bool
    ) -> None:
        self.function, self.history, self.x0, self.t0 = model.field, history, x0, t0
        self.delays = model.delays.reshape(-1)
        self.lags: list[float] = self.delays.tolist()
        owner = getattr(model.field, "__self__", model.field)
        weights = owner.parameters() if isinstance(owner, nn.Module) else ()
        self.like = max(weights, key=Tensor.numel, default=None)
        self.rtol, self.adaptive = rtol or default_rtol(0.0), adaptive
        self.used = self.past(max([0.0, *(lag for lag in self.lags if lag < np.inf)]))
        start = self.used.start
        if start.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The history is {start.dtype}. The solver needs float32 or float64.")
        if not start.numel():
            raise ValueError(f"The history has the shape {tuple(start.shape)}, so it is empty.")
        require_finite(self.used)
        self.shape, self.dtype = start.shape, start.dtype

    def past(self, reach: float) -> Past:
        """The history. A tensor sets the dtype and device; anything else follows the field's."""
        device = "cpu" if self.like is None else self.like.device
        past = as_past(self.history, self.t0, reach, self.rtol, device, self.adaptive)
        tensors = [x for x in (self.history, self.x0) if isinstance(x, Tensor)]
        like = next(
            (x for x in (*tensors, self.like) if x is not None and x.is_floating_point()),
            past.start,
        )
        coef, start = past.coef.to(like), past.start.to(like)
        if self.x0 is None:
            return Past(past.table, coef, start)
        x0 = as_tensor(self.x0, "x0").to(like)
        try:
            shape = torch.broadcast_shapes(x0.shape, start.shape)
        except RuntimeError:
            shapes = f"{tuple(x0.shape)} and the history {tuple(start.shape)}"
            raise ValueError(f"x0 has the shape {shapes}. They must match.") from None
        coef = coef.reshape(*coef.shape[:2], *[1] * (len(shape) - start.ndim), *start.shape)
        return Past(past.table, coef.expand(-1, -1, *shape), start).jumping_to(x0.expand(shape))

    def reads_time(self) -> bool:
        """Whether the field depends on t itself."""
        z = [self.used.start.detach().clone() for _ in range(1 + len(self.lags))]
        return reads_first(self.field, z[0].new_tensor(self.t0), *z)

    def field(self, t: Tensor, *z: Tensor) -> Tensor:
        """The user's field, with its result checked."""
        try:
            value = self.function(t, *z)
        except TypeError as error:
            try:
                inspect.signature(getattr(self.function, "forward", self.function)).bind(t, *z)
            except TypeError:
                raise TypeError(
                    f"With {len(z) - 1} delay(s) the field must take {len(z) + 1} arguments: "
                    "t, x, and one delayed state for each delay."
                ) from error
            raise
        if not isinstance(value, Tensor):
            raise TypeError(f"The field must return a tensor, but it returned {value!r:.60}.")
        if value.shape != self.shape:
            if value.numel() != 1 or self.shape.numel() != 1:
                raise ValueError(
                    f"The field returned the shape {tuple(value.shape)} for a state of shape "
                    f"{tuple(self.shape)}. They must match: check the history's shape too."
                )
            value = value.reshape(self.shape)
        return value if value.dtype is self.dtype else value.to(self.dtype)


def advance(w: TensorWork, stops: np.ndarray, name: Callable[[int], str]) -> None:
    """Integrate, or raise."""
    w.stops = len(stops)
    w.stop.update(enumerate(stops.tolist()))
    if w.device.type == "cpu":
        w.room = min(w.room, int(work.MEMORY / (5 * w.dtype.itemsize * w.length)))
    with np.errstate(all="ignore"):
        integrate(w)
    check(w, name)


def check(w: TensorWork, name: Callable[[int], str]) -> None:
    """Raise or warn, if the status calls for it."""
    if w.status == work.UNRESOLVED:
        warnings.warn(errors.UNRESOLVED, RuntimeWarning, stacklevel=2)
    elif w.status != work.OK:
        grew = errors.grew(w.peak, abs(w.initial[0]).max().item(), w.time - w.start)
        blamed = name(w.culprit) if w.culprit >= 0 and w.lookups else ""
        raise errors.failure(w.status, w.time, grew, blamed, w.lag[w.culprit], w.max_steps, ())


def delay_name(j: int) -> str:
    """How messages refer to a delay of an `nk.DDE`."""
    return f"x(t - delays[{j}])"


def mesh_of(w: TensorWork) -> tuple[np.ndarray, np.ndarray]:
    """See `Run.mesh`."""
    nodes = range(w.first, w.count + 1)
    return np.array([w.left[n] for n in nodes]), np.array([w.rough[n] > 0 for n in nodes])


class TensorRun(Run):
    """A solve that keeps its steps for the adjoint sweep."""

    one_mesh = True

    def __init__(
        self, problem: Problem, span: tuple[float, float], settings: Settings, stops: np.ndarray
    ) -> None:
        self.problem, self.span, self.settings, self.past = problem, span, settings, problem.past
        past = problem.used
        w = self.w = AdjointWork(settings, span, past.start.detach().clone(), problem.lags)
        coef = past.coef.detach().clone(memory_format=torch.contiguous_format)
        w.give(past.table, list(w.row(coef).reshape(*coef.shape[:2], -1)))
        w.taped, w.learning = torch.is_grad_enabled(), problem.delays.requires_grad
        self.watcher = Watcher(problem.field)
        w.call, w.leaves = self._first_call if w.taped else problem.field, self.watcher.leaves
        advance(w, stops, delay_name)
        self.steps, self.evaluations = w.count - w.first, w.evaluations
        self.tensors = [problem.delays, past.start, past.coef, *self.watcher.originals]
        self.wanted = [bool(w.taped) and x.requires_grad for x in self.tensors]
        self.inputs = list(itertools.compress(self.tensors, self.wanted))
        if not self.inputs:
            w.forgetful, w.graphs = 1, {}

    def _first_call(self, *args: Tensor) -> Tensor:
        """Learn what kind of field this is, and so whether to keep its graphs."""
        w, watcher = self.w, self.watcher
        value = watcher(*args)
        if watcher.random and not w.dt:
            raise ValueError(
                "The field draws random numbers, as dropout does, so its error cannot be "
                "controlled. Call eval() on it, or take fixed steps with method='rk4' and dt."
            )
        self.witness = args, value.detach().clone()
        w.call, w.cornered = watcher, watcher.cornered
        if not (watcher.random or watcher.stateful):  # then a call can be repeated
            w.keeps = (KEPT_BYTES if len(w.shape) < 3 else KEPT_IMAGE_BYTES) / watcher.bytes
            w.forgetful = w.dt > 0 and (w.end - w.start) / w.dt * w.stages > w.keeps
        return value

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        w = self.w
        check_output(len(times) * w.length)
        out, w.sloping = w.zeros((len(times), w.length)), sloping
        sample(w, times.tolist(), out)
        shaped = out.reshape(len(times), *w.shape)
        return torch.from_numpy(shaped) if w.xp is np else shaped.detach()

    def _sweep(self, times: np.ndarray, cotangents: Tensor) -> None:
        w = self.w
        rows = w.zeros((len(times), w.lanes * w.length))
        rows[:, : w.length] = w.row(cotangents).reshape(len(times), w.length)
        w.call, w.status, w.rounds = self._call_again, work.OK, 0
        small = self.watcher.bytes < BATCH_BYTES / 16 and not w.forgetful
        w.deferred = [] if w.dt and w.leaves and small and self.watcher.plain else None
        with torch.enable_grad(), np.errstate(all="ignore"):
            while w.status == work.OK and refine(w, sweep(w, times.tolist(), rows)):
                integrate(w)
            calls, size = w.deferred or [], int(BATCH_BYTES / max(self.watcher.bytes, 1))
            for first in range(0, len(calls), size or 1):
                w.settle_up(self.problem.field, calls[first : first + size])
        w.call, w.deferred = self.watcher, None
        if w.forgetful:
            w.graphs.clear()
        check(w, delay_name)

    def _call_again(self, *args: Tensor) -> Tensor:
        """Before the sweep's first new call, check that the field is the one that was solved."""
        first, before = self.witness
        now = self.watcher(*first)
        if len(self.watcher.originals) != len(self.tensors) - 3 or (
            not self.watcher.stateful and (now - before).abs().max() > 1e-4 * before.abs().max()
        ):
            raise RuntimeError(
                "The field has changed since the solve, or is random. Call backward() before "
                "changing its parameters, or use gradient='backprop'."
            )
        self.w.call = self.watcher
        return self.watcher(*args)

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> list[Tensor]:
        self._sweep(times, cotangents)
        w, (delays, _, coef, *_) = self.w, self.tensors
        pieces = [
            w.bar[piece][: coef.shape[1], : w.length]
            for piece in range(w.first if coef.requires_grad else 0)
        ]
        parts = [
            torch.as_tensor(w.lag_gradient[:, 0]).to(delays),
            w.state(w.costate[0, : w.length]),
            torch.as_tensor(w.xp.stack(pieces)).reshape(coef.shape) if pieces else coef,
            *w.gradient[0],
        ]
        return list(itertools.compress(parts, self.wanted))

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        return mesh_of(self.w)

    def costate(self, times: np.ndarray, cotangents: Tensor) -> Tensor:
        w = self.w
        w.tracing = 1
        self._sweep(times, cotangents)
        w.tracing = 0
        return torch.stack([w.state(w.trace[n][: w.length]) for n in range(w.first, w.count)])
