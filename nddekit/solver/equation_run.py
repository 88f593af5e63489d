"""Solving an equation: tensors in, the compiled engine, tensors out."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit import errors
from nddekit.arrays import as_array, as_tensor
from nddekit.checks import check_output
from nddekit.engine import kernel, work
from nddekit.engine.settings import Settings
from nddekit.models.equation import EquationModel
from nddekit.models.lowering import STATE
from nddekit.models.pieces import EARLIEST, Past
from nddekit.models.series import Series

from .history import as_past, require_finite
from .native import NO_INPUTS, SMALL_MEMORY, Arrays, Batch, Workspace, input_pieces
from .solution import Run


class EquationRun(Run):
    """A solve that keeps only its inputs, as solving again costs less than storing a batch."""

    def __init__(
        self,
        model: EquationModel,
        history: Any,
        x0: Any,
        inputs: Mapping[str, Series] | None,
        span: tuple[float, float],
        settings: Settings,
        stops: np.ndarray,
        rtol: float,
        lenient: bool,
    ) -> None:
        self.equation, self.history, self.x0 = model.equation, history, x0
        self.span, self.settings, self.stops = span, settings, stops
        self.rtol, self.lenient = rtol, lenient
        self.params = self.equation.flatten(model.values())
        self.sources: tuple[np.ndarray, Any] | None = None
        if inputs or len(self.equation.lowered.sources) > 1:
            self.sources = input_pieces(self.equation, inputs)
        self.reach = 0.0
        if callable(history):
            lags = model.delays.detach()
            self.reach = max([0.0, *lags[lags.isfinite()].tolist()])
            if any(j.varying and j.source == STATE for j in self.equation.lowered.lookups):
                vague = math.inf if isinstance(history, Series) else 1e-3 * (span[1] - span[0])
                self.reach = max(self.reach, vague)
        self.report: np.ndarray | None = None
        self.kept: Workspace | None = None
        self.prepare()

    def past(self, reach: float) -> Past:
        """The history, with a state axis."""
        d = len(self.equation.states)
        past = as_past(self.history, self.span[0], reach, self.rtol, adaptive=not self.settings.dt)
        coef, start = past.coef, past.start
        if start.ndim == 0:
            if d > 1 and callable(self.history):
                _check_state("history", start, d)
            coef, start = coef[..., None].expand(-1, -1, d), start.expand(d)
        past = Past(past.table, coef, _check_state("history", start, d))
        if self.x0 is None:
            return past
        start = as_tensor(self.x0, "x0")
        return past.jumping_to(_check_state("x0", start if start.ndim else start.expand(d), d))

    def prepare(self) -> None:
        """Lay the problem out as flat arrays, and note which tensors it came from."""
        d = len(self.equation.states)
        number = isinstance(self.history, float | int) and math.isfinite(self.history)
        if number and self.x0 is None:  # the common case is spared torch's cost
            past = Past.constant(np.array([self.history] * d, float), self.span[0])
        else:
            past = require_finite(self.past(self.reach))
        self.used = past
        table, coef = self.sources or (NO_INPUTS[0], NO_INPUTS[1][:, :, 0, 0])
        shapes = [past.start.shape[:-1], past.coef.shape[2:-1], coef.shape[2:]]
        shapes += [value.shape for value in self.params]
        self.shape = self._broadcast(shapes) if any(shapes) else ()
        self.size = math.prod(self.shape)
        self.one_mesh = self.size == 1
        check_output(self.size * max(d, len(self.params)))
        if self.shape:
            params = np.empty((self.size, len(self.params)))
            for i, value in enumerate(self.params):
                params[:, i] = np.broadcast_to(as_array(value), self.shape).reshape(-1)
        else:
            params = np.array([[value.item() for value in self.params]], dtype=np.float64)
        arrays = Arrays(
            params,
            table,
            self._flat(as_array(coef)[..., None], 2) if self.sources else NO_INPUTS[1],
            past.table,
            self._flat(as_array(past.coef), 2),
            self._flat(as_array(past.start), 0),
            self.stops,
        )
        self.batch = Batch(self.equation, self.settings, self.span, arrays)
        everything: list[Any] = [*self.params, past.start, past.coef, coef]
        tensors = [(i, x) for i, x in enumerate(everything) if isinstance(x, Tensor)]
        self.device = next((x.device for _, x in tensors if not x.is_cpu), None)
        self.wanted = [i for i, x in tensors if x.requires_grad]
        self.inputs = [everything[i] for i in self.wanted]

    def _broadcast(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            names = ["x0", "history", "inputs", *self.equation.parameters]
            listed = ", ".join(f"{n} {tuple(s)}" for n, s in zip(names, shapes, strict=True) if s)
            raise ValueError(f"These batch shapes do not broadcast: {listed}.") from None

    def _flat(self, array: np.ndarray, lead: int) -> np.ndarray:
        """(*lead, *batch, columns) with one batch axis, whose length is 1 if all members agree."""
        front, batch, columns = array.shape[:lead], array.shape[lead:-1], array.shape[-1]
        if math.prod(batch) == 1:
            return array.reshape(*front, 1, columns)
        aligned = array.reshape(*front, *[1] * (len(self.shape) - len(batch)), *batch, columns)
        full = np.broadcast_to(aligned, (*front, *self.shape, columns))
        return np.ascontiguousarray(full.reshape(*front, self.size, columns))

    def sample(self, times: np.ndarray) -> Tensor:
        """Sample a function further back for as long as a varying delay outreaches it."""
        while True:
            try:
                return super().sample(times)
            except errors.HistoryTooShort:
                self.reach *= 1.5
                self.prepare()

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        d = len(self.equation.states)
        check_output(len(times) * self.size * d)
        values = np.empty((len(times), self.size, d))
        if self.report is not None and self.one_mesh and not self.report[0, kernel.STATUS]:
            w = self.keep()
            w.sloping = sloping
            self._call(w, kernel.RESAMPLE, times, values)
        else:
            self.batch.sloping = sloping
            report = self.batch.run(kernel.SOLVE, times, values)
            if np.count_nonzero(report[:, kernel.STATUS]):
                values[:, self._failures(report)] = np.nan
            self.report = report
        x = torch.from_numpy(values.reshape(len(times), *self.shape, d))
        return x.to(self.device) if self.device else x

    def _failures(self, report: np.ndarray) -> np.ndarray:
        """Which members failed. Raise for the first, unless NaN was asked for."""
        lookups, status = self.equation.lowered.lookups, report[:, kernel.STATUS]
        if self.used.table[0, EARLIEST] > -math.inf and self.report is None:
            for culprit in report[status == work.OUTSIDE, kernel.CULPRIT]:
                if lookups[int(culprit)].source == STATE and self.reach < 1e300:
                    raise errors.HistoryTooShort
        failed = (status != work.OK) & (status != work.UNRESOLVED)
        if self.lenient or not failed.any():
            return failed
        member = int(np.argmax(failed))
        code, culprit, time, peak, *_, lag = report[member]
        initial = self.batch.arrays.initial
        raise errors.failure(
            int(code),
            time,
            errors.grew(
                peak, abs(initial[min(member, len(initial) - 1)]).max(), time - self.span[0]
            ),
            lookups[int(culprit)].text if lookups else "",
            lag,
            self.settings.max_steps,
            [int(i) for i in np.unravel_index(member, self.shape)],
        )

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> list[Tensor]:
        arrays, size, p = self.batch.arrays, self.size, len(self.params)
        d = len(self.equation.states)
        out = [np.zeros((1, 1, size, p)), np.zeros((1, 1, size, d))]
        for i, coef in enumerate((arrays.history_coef, arrays.input_coef), start=p + 1):
            pieces = len(coef) if i in self.wanted else 0
            out.append(np.zeros((pieces, coef.shape[1], size, coef.shape[3])))
        flat = as_array(cotangents).reshape(len(times), size, d)
        report = self.batch.run(kernel.DIFFERENTIATE, times, flat, tuple(out))
        if np.count_nonzero(report[:, kernel.STATUS]):
            assert self.report is not None
            lost = self._failures(report) & (self.report[:, kernel.STATUS] == work.OK)
            for part in out:
                part[:, :, lost] = np.nan
            if (report[:, kernel.STATUS] == work.UNRESOLVED).any():
                warnings.warn(errors.UNRESOLVED, RuntimeWarning, stacklevel=2)
        gradients = []
        for i, tensor in zip(self.wanted, self.inputs, strict=True):
            if i < p:
                part = out[0][0, 0, :, i].reshape(self.shape)
            elif i == p:
                part = out[1].reshape(*self.shape, d)
            else:  # sum over the batch axes that the pieces lack, which come after (piece, term)
                part = out[i - p + 1].reshape(*tensor.shape[:2], *self.shape, *[d] * (i == p + 1))
                part = part.sum(tuple(range(2, 2 + part.ndim - tensor.ndim)))
            gradient = torch.from_numpy(part)
            gradient = gradient.sum_to_size(tensor.shape) if self.shape else gradient
            gradients.append(gradient.to(tensor.device) if self.device else gradient)
        return gradients

    def _call(
        self, w: Workspace, job: int, times: np.ndarray, values: np.ndarray, member: int = 0
    ) -> None:
        """Run one member on a workspace of the caller's."""
        size, d = self.size, len(self.equation.states)
        out = [np.empty((n, 1, size, len(self.params) + d)) for n in (1, 1, 0, 0)]
        args = times, values, np.empty((size, kernel.COLUMNS)), tuple(out)
        kernel.kernel()(w.address, job, member, member + 1, 1, *self.batch.arrays, *args)

    def _solve_alone(
        self, job: int, times: np.ndarray, values: np.ndarray, member: int
    ) -> Workspace:
        """A workspace that holds one member's steps, and after a sweep its costates."""
        memory = SMALL_MEMORY
        while True:
            w = self.batch.workspace(job == kernel.DIFFERENTIATE, memory)
            w.tracing = w.taped
            self._call(w, job, times, values, member)
            if w.status != work.FULL or memory >= work.MEMORY:
                return w
            memory *= 32

    def keep(self) -> Workspace:
        """The steps of an unbatched solve, for evaluating it again and again."""
        if self.kept is None:
            nothing = np.empty((0, 1, len(self.equation.states)))
            self.kept = self._solve_alone(kernel.SOLVE, np.empty(0), nothing, 0)
        return self.kept

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        w = self.keep()
        nodes = slice(w.first, w.count + 1)
        return w.arrays["left"][nodes].copy(), w.arrays["rough"][nodes] > 0

    def costate(self, times: np.ndarray, cotangents: Tensor, member: int = 0) -> Tensor:
        flat = as_array(cotangents).reshape(len(times), self.size, -1)
        w = self.kept = self._solve_alone(kernel.DIFFERENTIATE, times, flat, member)
        return torch.tensor(w.arrays["trace"][w.first : w.count])

    @property
    def steps(self) -> int:  # type: ignore[override]
        assert self.report is not None
        return int(self.report[:, kernel.STEPS].max(initial=0))

    @property
    def evaluations(self) -> int:  # type: ignore[override]
        assert self.report is not None
        return int(self.report[:, kernel.EVALUATIONS].max(initial=0))


def _check_state(name: str, value: Tensor, d: int) -> Tensor:
    if value.shape[-1:] != (d,):
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}, but its last axis must run over the "
            f"equation's {d} state(s). A batch of n has the shape (n, {d})."
        )
    return value
