"""Solving an `nk.DDE`: the engine as ordinary Python, with autograd for the field alone."""

import itertools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nddekit import errors
from nddekit.backends.tensor.adjoint import AutogradField
from nddekit.backends.tensor.banks import rows_like
from nddekit.backends.tensor.capture import Watcher
from nddekit.backends.tensor.loops import coef_of, differentiate, mesh_of, retrace
from nddekit.backends.tensor.records import make_work
from nddekit.backends.tensor.snapshot import Snapshot
from nddekit.backends.tensor.surroundings import plainly
from nddekit.backends.tensor.switches.follower import WITNESS_SLOT, Follower
from nddekit.backends.tensor.switches.reading import Levels
from nddekit.checks import check_output
from nddekit.engine import outcome
from nddekit.engine.mesh import sample
from nddekit.engine.problem import Wiring
from nddekit.engine.settings import Settings
from nddekit.engine.work import Work
from nddekit.models.pieces import Past

from .field_problem import FieldProblem
from .history import undefined_part
from .run import Run
from .stored_run import StoredRun

MAX_STEPS = 100_000
# The field's graphs are kept for the sweep while they fit in this many bytes. Otherwise the sweep
# repeats each call, and memory holds only the steps. Images, where memory runs out first, get less.
KEPT_BYTES = 256e6
KEPT_IMAGE_BYTES = 8e6
CHANGED = 1e-4  # a field whose value moves by this fraction is not the one that was solved


def check(w: Work, name: Callable[[int], str], past: Past) -> None:
    """Raise or warn, if the status calls for it. `name` says how to refer to a lookup."""
    status = w.outcome.status
    culprit = w.outcome.culprit
    if status == outcome.UNRESOLVED:
        warnings.warn(errors.UNRESOLVED, RuntimeWarning, stacklevel=2)
    elif status != outcome.OK:
        blamed = "the state" if culprit == outcome.NO_LOOKUP else name(culprit)
        lag = w.lookups.lag[culprit]
        limit = w.options.max_steps
        raise errors.failure(status, w.mesh.time, blamed, lag, limit, undefined_part(past))


def require_located(lost: tuple[float, str] | None) -> None:
    """Refuse a gradient that would lack the part that a jump adds."""
    if lost:
        time, cause = lost
        raise errors.SolveError(
            f"The gradient would be wrong, since the field has a jump near t = {time:.6g} that "
            f"cannot be located: {cause}",
            time,
        )


def delay_name(j: int) -> str:
    """How messages refer to a delay of an `nk.DDE`."""
    return f"x(t - delays[{j}])"


class TensorRun(Run):
    """A solve that keeps its steps for the adjoint sweep."""

    def __init__(
        self, given: FieldProblem, span: tuple[float, float], settings: Settings, stops: np.ndarray
    ) -> None:
        self.given = given
        self.span = span
        self.settings = settings
        self.follower = Follower(given.field, given.handover)
        self.watcher = Watcher(self.follower)
        self.rows = rows_like(given.used.start)
        field = self.field = AutogradField(self.rows, given.lags, 1 if settings.options.dt else 2)
        field.taped = torch.is_grad_enabled()
        field.learning = given.delays.requires_grad
        field.function = self._first_call if field.taped else self.follower
        field.follower = self.follower
        field.leaves = self.watcher.leaves

        wiring = Wiring.of_delays(len(given.lags))
        w = self.w = make_work(given.packed(settings, span, stops), wiring, self.rows, field)
        w.sweep.taped = field.taped
        self.follower.attach(w)
        self.follower.integrate()
        check(w, delay_name, given.used)
        self._effort = w.mesh.count - w.mesh.first, w.outcome.evaluations

        w.accuracy.cornered = self.watcher.cornered or bool(self.follower.register.suspects)
        self.corners_unmet = field.taped and w.method.adaptive and w.accuracy.cornered
        self.watcher.look_behind_caches()
        self.tensors = [given.delays, given.used.start, given.used.coef, *self.watcher.originals]
        self.wanted = [field.taped and x.requires_grad for x in self.tensors]
        self.inputs = list(itertools.compress(self.tensors, self.wanted))
        self.snapshot = Snapshot([*self.watcher.used, *self.watcher.leaves] if self.inputs else [])
        if not self.inputs:
            field.forgetful = True
            field.calls.clear()

    def _first_call(self, *args: Tensor) -> Tensor:
        """Learn what kind of field this is, and so whether to keep its graphs."""
        watcher = self.watcher
        field = self.field
        dt = self.settings.options.dt
        value = watcher(*args)
        if watcher.random and not dt:
            raise ValueError(
                "The field draws random numbers, as dropout does, so its error cannot be "
                "controlled. Call eval() on it, or take fixed steps with method='rk4' and dt."
            )
        self.witness = args, value.detach().clone()
        field.function = watcher
        if not (watcher.random or watcher.stateful):  # then a call can be repeated
            room = KEPT_BYTES if len(self.rows.shape) < 3 else KEPT_IMAGE_BYTES
            field.keeps = room / watcher.bytes
            if dt:
                calls = (self.span[1] - self.span[0]) / dt * self.w.method.stages
                field.forgetful = calls > field.keeps
        return value

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        check_output(len(times) * self.rows.states)
        out = self.rows.zeros(len(times), self.rows.states)
        sample(self.w, times.tolist(), out, sloping)
        return torch.as_tensor(out.reshape(len(times), *self.rows.shape)).detach()

    def _sweep(self, times: np.ndarray, cotangents: Tensor) -> None:
        field = self.field
        watcher = self.watcher
        states = self.rows.states
        pushes = self.rows.zeros(len(times), field.sweep_lanes * states)
        pushes[:, :states] = -self.rows.row(cotangents).reshape(len(times), states)
        field.function = self._call_again
        self.w.outcome.status = outcome.OK
        with (
            torch.enable_grad(),
            plainly(),
            watcher.gathering(),
            self.snapshot.restored() as changed,
        ):
            # Autograd refuses a graph whose tensors an optimiser has written to, so make new ones.
            field.forgetful |= changed and not (watcher.random or watcher.stateful)
            self._stop_on_corners()
            differentiate(self.w, times, pushes)
        field.function = watcher
        if field.forgetful:
            field.calls.clear()
        check(self.w, delay_name, self.given.used)

    def _stop_on_corners(self) -> None:
        """The gradient's integrand jumps at a corner, so solve again with steps that end there."""
        if self.corners_unmet:
            self.corners_unmet = False
            if self.follower.take_up_corners(self.witness[0]):
                retrace(self.w)

    def _call_again(self, *args: Tensor) -> Tensor:
        """Before the sweep's first new call, check that the field is the one that was solved."""
        first, before = self.witness
        slot = self.follower.slot
        self.follower.slot = WITNESS_SLOT
        now = self.watcher(*first)
        self.follower.slot = slot
        new_tensors = len(self.watcher.originals) != len(self.tensors) - 3
        moved = (now - before).abs().max() > CHANGED * before.abs().max()
        if new_tensors or (moved and not self.watcher.stateful):
            raise RuntimeError(
                "The field has changed since the solve, or is random. Call backward() before "
                "changing anything in it but its tensors, or use gradient='backprop'."
            )
        self.field.function = self.watcher
        return self.watcher(*args)

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> list[Tensor]:
        require_located(self.follower.register.lost)
        self._sweep(times, cotangents)
        require_located(self.follower.register.lost)  # the sweep may have solved again
        rows = self.rows
        sweep = self.w.sweep
        delays, _, coef, *_ = self.tensors
        by_delays = torch.as_tensor(self.field.lag_gradient[:, 0]).to(delays)
        by_start = -rows.state(sweep.lam[0, : rows.states])
        by_history = coef
        if coef.requires_grad:
            pieces = [sweep.advanced[n][: coef.shape[1], : rows.states] for n in range(len(coef))]
            by_history = -torch.as_tensor(rows.xp.stack(pieces)).reshape(coef.shape)
        parts = [by_delays, by_start, by_history, *self.field.gradient[0]]
        return list(itertools.compress(parts, self.wanted))

    def costate(self, times: np.ndarray, cotangents: Tensor) -> Tensor:
        w = self.w
        w.sweep.tracing = 1
        self._sweep(times, cotangents)
        w.sweep.tracing = 0
        lam = [w.sweep.trace[n][: self.rows.states] for n in range(w.mesh.first, w.mesh.count)]
        return -torch.stack([*map(self.rows.state, lam)])

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        return mesh_of(self.w)

    def levels_at(self, t: float) -> Levels:
        return self.follower.levels_at(t)

    def effort(self) -> tuple[int, int]:
        return self._effort

    def past(self, reach: float) -> Past:
        return self.given.start.past(reach)

    def detached(self) -> Run:
        return StoredRun(self, coef_of(self.w), self.given.start)
