"""Solving an equation: tensors in, the compiled engine, tensors out."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit import errors
from nddekit.arrays import as_array
from nddekit.backends.compiled import jobs
from nddekit.backends.compiled.driver import NO_TIMES, Batch, Steps
from nddekit.checks import check_output
from nddekit.engine import outcome
from nddekit.engine.mesh import EARLIEST, IMPULSE, LEFT, LEVEL
from nddekit.engine.problem import Array
from nddekit.engine.settings import Settings
from nddekit.models.equation import EquationModel
from nddekit.models.impulses import Impulses
from nddekit.models.lowering import INTEGRAL, STATE
from nddekit.models.pieces import Past, evaluate
from nddekit.models.series import FrozenSeries, Series

from .history import SHORT_ROW, History, finite, undefined_part
from .moving_jumps import refusing_shifts
from .packing import NO_INPUTS, Mismatch, broadcast, input_pieces, pack, unpack
from .run import Run, final

REACH_GROWTH = 2.0  # of a sampled history that a varying delay has outreached
FURTHEST_REACH = 1e300
SLOPE_REACH = 1e-3  # of the span: a neutral term whose lag starts at zero reads the last slope
# What a gradient can be wanted for. The model's own tensors are numbered from 0.
INITIAL, HISTORY, INPUTS = -3, -2, -1


class HistoryTooShort(Exception):
    """A delay that varies reached back past the part of a history that was sampled."""

    def __init__(self, reach: float) -> None:
        self.reach = reach


class EquationRun(Run):
    """A solve that keeps only its problem, as solving again costs less than storing a batch."""

    report: np.ndarray | None = None  # of the first solve
    kept: Steps | None = None

    def __init__(
        self,
        model: EquationModel,
        history: History,
        x0: Any,
        inputs: Mapping[str, Series | Impulses] | None,
        span: tuple[float, float],
        settings: Settings,
        stops: np.ndarray,
        lenient: bool,
    ) -> None:
        self.equation = model.equation
        self.states = len(self.equation.states)
        self.history = history
        self.x0 = None if x0 is None else self._state(finite(x0, "x0"), "x0")
        self.span = span
        self.settings = settings
        self.stops = stops
        self.lenient = lenient
        self.params = list(model.values().values())
        self.sources = input_pieces(self.equation, inputs)
        try:
            self.stacked = self._stacked_params()
            self.reach = 0.0 if history.source is None else self._first_reach(model)
            self._pack()
        except Mismatch:
            raise self._mismatch() from None

    def _first_reach(self, model: EquationModel) -> float:
        """How far back to sample at first. A delay that varies will ask for more."""
        equation = self.equation
        if isinstance(self.history.source, FrozenSeries):
            varying = [j for j in equation.lowered.lookups if j.varying and j.source == STATE]
            if varying or equation.distributed:
                return math.inf
        least = SLOPE_REACH * (self.span[1] - self.span[0]) if equation.neutral else 0.0
        if equation.lag_columns is not None and self.stacked.ndim == 1:  # which is far quicker
            lags = map(self.stacked.item, equation.lag_columns)
            return max([least, *filter(math.isfinite, lags)])
        with torch.no_grad():
            delays = model.delays.numpy(force=True)
        return float(delays.max(initial=least, where=np.isfinite(delays)))

    def past(self, reach: float) -> Past:
        """The history, with a state axis."""
        past = self.history.past(reach)
        if past.start.shape[-1:] != (self.states,):
            start = self._state(past.start, "history")
            past = Past(past.table, _for_every_state(past.coef, self.states), start)
        if self.x0 is not None:
            return past.jumping_to(self.x0)
        if self.history.source is not None and not math.isfinite(_sum_of(past.start)):
            finite(past.start, "The history")
        return past

    def _state(self, value: Array, name: str) -> Array:
        """One number serves every state. Anything else needs a state axis."""
        if value.ndim == 0:
            return _for_every_state(value, self.states)
        if value.shape[-1] != self.states:
            self._refuse(value, name)
        return value

    def _refuse(self, value: Array, name: str) -> None:
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}, but its last axis must run over the "
            f"equation's {self.states} state(s). A batch of n has the shape (n, {self.states})."
        )

    def _pack(self) -> None:
        """Lay the problem out as flat arrays, and note which tensors it came from."""
        past = self.past(self.reach)
        table, coef = self.sources
        if getattr(past.coef, "requires_grad", False) and not self._takes_shifts():
            past = refusing_shifts(past)
        self.used = past
        everything: list[Any] = [past.start, past.coef, coef, *self.params]
        self.device = None
        self.wanted = []
        self.inputs = []
        for i, x in enumerate(everything, start=INITIAL):
            if not isinstance(x, np.ndarray):
                if x.requires_grad:
                    self.wanted.append(i)
                    self.inputs.append(x)
                if not x.is_cpu:
                    self.device = x.device
                if i < 0:
                    everything[i - INITIAL] = as_array(x)
        start, history_coef, coef = everything[:-INITIAL]
        plain = Past(past.table, history_coef, start)
        self.problem, self.shape = pack(
            self.settings, self.span, self.stops, self.stacked, (table, coef), plain
        )
        self.size = math.prod(self.shape)
        self.one_mesh = self.size == 1

    def _takes_shifts(self) -> bool:
        """Whether each jump of the history reaches the solution through `engine.jumps`."""
        plain = not (self.equation.distributed or self._makes_jumps(self.sources[0]))
        return plain and bool(self.settings.options.tracking)

    def _makes_jumps(self, input_table: np.ndarray) -> bool:
        """Whether there are doses, events or neutral terms."""
        wiring = self.equation.compiled.wiring
        doses = len(input_table) > 0 and IMPULSE in input_table[:, LEVEL]
        return doses or any(wiring.event) or any(wiring.neutral)

    def _stacked_params(self) -> np.ndarray:
        """The parameters as (*batch, p)."""
        if not any(map(Tensor.dim, self.params)):
            return np.array([*map(Tensor.item, self.params)], np.float64)
        blocks = [as_array(block) for block in self.equation.blocks(self.params)]
        shape = broadcast([block.shape[:-1] for block in blocks], len(blocks))
        return np.concatenate([np.broadcast_to(b, (*shape, b.shape[-1])) for b in blocks], -1)

    def _mismatch(self) -> ValueError:
        past = self.past(0.0)
        shapes = {
            "x0": past.start.shape[:-1],
            "history": past.coef.shape[2:-1],
            "inputs": self.sources[1].shape[2:],
        }
        for name, block in zip(
            self.equation.defaults, self.equation.blocks(self.params), strict=True
        ):
            shapes[name] = block.shape[:-1]
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items() if shape)
        return ValueError(f"These batch shapes do not broadcast: {listed}.")

    def _batch(self) -> Batch:
        return Batch(self.equation.compiled, self.problem)

    def sample(self, times: np.ndarray) -> Tensor:
        """Sample the history further back, for as long as a varying delay outreaches it."""
        while True:
            try:
                return super().sample(times)
            except HistoryTooShort as short:
                self.reach = max(short.reach, REACH_GROWTH * self.reach)
                self._pack()

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        check_output(len(times) * self.size * self.states)
        if self.report is not None and self.one_mesh and not self.report[0, jobs.STATUS]:
            values = evaluate(self._steps().table, self._steps().coef, times, sloping)
        else:
            values = np.empty((len(times), self.size, self.states))
            report = self._batch().run(jobs.SOLVE_SLOPES if sloping else jobs.SOLVE, times, values)
            if _any_status(report):
                values[:, self._failures(report)] = np.nan
            self.report = report
        x = torch.from_numpy(values.reshape(len(times), *self.shape, self.states))
        return x.to(self.device) if self.device else x

    def _failures(self, report: np.ndarray) -> np.ndarray:
        """Which members failed. Raise for the first, unless NaN was asked for."""
        status = report[:, jobs.STATUS]
        if self.report is None:
            self._check_reach(report[status == outcome.OUTSIDE])
        failed = (status != outcome.OK) & (status != outcome.UNRESOLVED)
        if self.lenient or not failed.any():
            return failed
        member = int(np.argmax(failed))
        code, culprit, lag, time, *_ = report[member]
        lookups = self.equation.lowered.lookups
        self._require_shapes(member)
        raise errors.failure(
            int(code),
            time,
            lookups[int(culprit)].text if lookups else "",
            lag,
            self.settings.options.max_steps,
            undefined_part(self.used),
            "",
            [int(i) for i in np.unravel_index(member, self.shape)],
        )

    def _require_shapes(self, member: int) -> None:
        """Blame a gamma kernel's shape, if that is why the member failed."""
        params = self.problem.params[min(member, len(self.problem.params) - 1)]
        for name in self.equation.kernel_shapes:
            if not (shape := params[self.equation.parameters.index(name)]) > 0:
                raise ValueError(
                    f"{name} is {shape:g}, but the shape of a gamma kernel must be positive. "
                    "While learning one, clamp it."
                )

    def _check_reach(self, report: np.ndarray) -> None:
        """Ask for more of the history, if these members read beyond what was sampled of it."""
        lookups = self.equation.lowered.lookups
        sources = [lookups[int(j)].source for j in report[:, jobs.CULPRIT]]
        report = report[[source in (STATE, INTEGRAL) for source in sources]]
        if len(report) and self.used.table[0, EARLIEST] > -math.inf:
            reach = self.span[0] - (report[:, jobs.TIME] - report[:, jobs.LAG]).min()
            if max(reach, self.reach) < FURTHEST_REACH:
                raise HistoryTooShort(reach)

    def gradients(
        self, times: np.ndarray, cotangents: Tensor, by_events: Tensor | None = None
    ) -> list[Tensor]:
        by_params = np.zeros((1, 1, self.size, len(self.equation.parameters)))
        by_initial = np.zeros((1, 1, self.size, self.states))
        by_history = self._room_for(self.problem.history_coef, HISTORY in self.wanted)
        by_inputs = self._room_for(self.problem.input_coef, INPUTS in self.wanted)
        out = by_params, by_initial, by_history, by_inputs
        batch = self._batch()
        batch.event_pushes = None if by_events is None else -as_array(by_events)
        report = batch.run(jobs.DIFFERENTIATE, times, self._pushes(cotangents), out)
        if _any_status(report):
            self._check_sweeps(report, out)

        gradients = []
        for i, tensor in zip(self.wanted, self.inputs, strict=True):
            if i >= 0:
                columns, shape = self.equation.layout[i]
                gradient = torch.from_numpy(by_params[0, 0, :, columns].reshape(self.shape + shape))
            elif i == INITIAL:
                gradient = torch.from_numpy(by_initial.reshape(*self.shape, self.states))
            elif i == HISTORY:
                gradient = unpack(by_history, self.shape, tensor.shape)
            else:
                gradient = unpack(by_inputs, self.shape, (*tensor.shape, 1))[..., 0]
            if self.shape:
                gradient = gradient.sum_to_size(tensor.shape)
            gradients.append(gradient.to(tensor.device) if self.device else gradient)
        return gradients

    def _room_for(self, coef: np.ndarray, wanted: bool) -> np.ndarray:
        pieces, terms, _, columns = coef.shape
        return np.zeros((pieces if wanted else 0, terms, self.size, columns))

    def _pushes(self, cotangents: Tensor) -> np.ndarray:
        """Minus the cotangents, as (time, member, column)."""
        pushes = np.negative(cotangents.numpy(force=True), dtype=np.float64, order="C")
        return pushes.reshape(len(pushes), self.size, self.states)

    def _check_sweeps(self, report: np.ndarray, out: jobs.Gradients) -> None:
        """A member whose solve went well but whose sweep failed has a gradient of NaN."""
        assert self.report is not None
        lost = self._failures(report) & (self.report[:, jobs.STATUS] == outcome.OK)
        for part in out:
            part[:, :, lost] = np.nan
        if (report[:, jobs.STATUS] == outcome.UNRESOLVED).any():
            warnings.warn(errors.UNRESOLVED, RuntimeWarning, stacklevel=2)

    def _steps(self) -> Steps:
        """The steps of an unbatched solve, for evaluating it again and again."""
        if self.kept is None:
            self.kept = self._batch().steps(0)
        return self.kept

    def plain_steps(self) -> Steps | None:
        assert self.report is not None
        if self.shape or self.device or self.report.item(jobs.STATUS):
            return None
        return None if len(self._steps().jumps) else self.kept

    def swept(self, times: np.ndarray, pushes: np.ndarray) -> Steps:
        return self._batch().steps(0, times, pushes)

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        steps = self._steps()
        return np.append(steps.table[:-1, LEFT], steps.end), np.append(steps.rough[:-1] > 0, False)

    def costate(self, times: np.ndarray, cotangents: Tensor, member: int = 0) -> Tensor:
        self.kept = self._batch().steps(member, times, self._pushes(cotangents))
        return torch.from_numpy(-self.kept.lam)

    def events(self) -> Tensor:
        if self.inputs and torch.is_grad_enabled():
            return _Events.apply(self, *self.inputs)
        return torch.tensor(self._steps().events)

    def jump_times(self) -> np.ndarray:
        if not self._makes_jumps(self.problem.input_table):
            return NO_TIMES
        return np.unique(np.concatenate([steps.jumps for steps in self._all_steps()]))

    def woken(self) -> float:
        if not any(self.equation.compiled.wiring.eager):
            return -np.inf
        return max((steps.woken for steps in self._all_steps()), default=-np.inf)

    def _all_steps(self) -> Iterable[Steps]:
        return [self._steps()] if self.one_mesh else map(self._batch().steps, range(self.size))

    def effort(self) -> tuple[int, int]:
        assert self.report is not None
        steps, evaluations = self.report[:, [jobs.STEPS, jobs.EVALUATIONS]].max(0, initial=0)
        return int(steps), int(evaluations)

    def detached(self) -> "EquationRun":
        kept = copy.copy(self)
        kept.history = self.history.detached()
        kept.x0 = None if self.x0 is None else as_array(self.x0)
        kept.used = self.used.detached()
        kept.params = []
        kept.sources = NO_INPUTS
        kept.inputs = ()
        return kept


class _Events(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: EquationRun, *inputs: Tensor) -> Tensor:
        ctx.run = run
        return run.events()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run
        gradients = run.gradients(NO_TIMES, torch.empty(0), cotangents)
        return None, *(final(gradient, cotangents, *run.inputs) for gradient in gradients)


def _any_status(report: np.ndarray) -> bool:
    """Whether any member has something to report."""
    return bool(report.item(jobs.STATUS) if len(report) == 1 else report[:, jobs.STATUS].any())


def _sum_of(state: Array) -> float:
    """Python sums a short row sooner than NumPy or PyTorch can begin."""
    short = state.ndim == 1 and state.shape[0] <= SHORT_ROW
    return sum(state.tolist()) if short else state.sum().item()


def _for_every_state(value: Array, states: int) -> Array:
    """The same numbers along a new last axis."""
    if isinstance(value, Tensor):
        return value[..., None].expand(*value.shape, states)
    return value[..., None] if states == 1 else value[..., None].repeat(states, -1)
