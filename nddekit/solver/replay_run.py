"""Solving an `nk.DDE` in the compiled engine, by replaying one call of its field."""

import warnings

import numpy as np
import torch
from torch import Tensor

from nddekit import errors
from nddekit.backends.compiled import jobs
from nddekit.backends.replay import Refusal
from nddekit.backends.replay.driver import Replay
from nddekit.backends.replay.graph import DTYPES
from nddekit.backends.replay.plan import plan_for
from nddekit.backends.replay.purity import without_effects
from nddekit.backends.replay.recording import Recording
from nddekit.backends.tensor.switches.reading import Reading
from nddekit.backends.tensor.switches.squeeze import SHORT, SUDDEN
from nddekit.backends.tensor.torch_internals import muted
from nddekit.checks import check_output
from nddekit.engine import outcome
from nddekit.engine.mesh import TERMS
from nddekit.engine.problem import Problem
from nddekit.engine.settings import Settings
from nddekit.models.pieces import Past, evaluate

from .field_problem import NO_PARAMETERS, FieldProblem
from .history import undefined_part
from .packing import NO_INPUTS
from .run import Run
from .stored_run import StoredRun
from .tensor_run import TensorRun, delay_name

NO_INPUT_COEF = np.empty((0, 1, 1, 1))
ROUNDING_UNITS = 100  # of the slope, by which it may change in a step and show no jump


def run_field(
    given: FieldProblem,
    span: tuple[float, float],
    settings: Settings,
    stops: np.ndarray,
    compiled: bool,
) -> Run:
    """Solve in the compiled engine if the field allows it, and else on tensors."""
    reason = "compiled=False asks for tensors."
    if compiled:
        try:
            return ReplayRun(given, span, settings, stops)
        except Refusal as refusal:
            reason = f"The field {refusal}."
    run = TensorRun(given, span, settings, stops)
    run.why_tensors = reason
    return run


@torch.no_grad()
def _starts_on_a_root(given: FieldProblem, t0: float) -> bool:
    table, coef, start = given.used
    t = torch.tensor(t0, dtype=torch.float64)
    delayed = evaluate(table, coef, t - t.new_tensor(given.lags))
    return Reading(given.checked, [t, start.clone(), *delayed], {}).on_root


class ReplayRun(Run):
    """A solve that keeps its steps, and a record of each stage. It may raise `Refusal`."""

    def __init__(
        self, given: FieldProblem, span: tuple[float, float], settings: Settings, stops: np.ndarray
    ) -> None:
        self.given = given
        self.span = span
        self.settings = settings
        table, coef, start = given.used
        adaptive = not settings.options.dt
        if not start.is_cpu:
            raise Refusal("is not on the CPU")
        if given.autocast:
            raise Refusal("runs under autocast")
        with without_effects(given.function):
            recording = Recording(given.checked, start, len(given.lags))
        tensors = given.delays, start, coef, *recording.constants
        taped = recording.taped and any(x.requires_grad for x in tensors)
        plan = self.plan = plan_for(recording, adaptive, taped)
        self.dtype = DTYPES[given.dtype]
        if taped and plan.has_roots and _starts_on_a_root(given, span[0]):
            raise Refusal("starts with a root of zero, whose slope is infinite")

        flat_coef = plan.in_blocks(coef.numpy(force=True).reshape(*coef.shape[:2], -1))
        initial = plan.in_blocks(start.numpy(force=True).reshape(-1))
        inputs = NO_INPUTS[0], NO_INPUT_COEF
        problem = Problem(settings, *span, stops, NO_PARAMETERS, *inputs, table, flat_coef, initial)
        self.replay = Replay(plan, recording, problem, given.lags, given.delays.requires_grad)
        self._check()
        counts = self.replay.report[:, jobs.STEPS : jobs.EVALUATIONS + 1].tolist()
        self._effort = max((int(steps), int(evaluations)) for steps, evaluations in counts)
        if taped:
            self._connect(recording)
            if adaptive and self.inputs and not plan.polynomial and self._squeezed():
                raise Refusal("seems to jump")

    def _connect(self, recording: Recording) -> None:
        """List what the solution depends on: the problem's tensors, and then the field's."""
        given = self.given
        self.constants = [recording.constants[i] for i in self.plan.learned]
        self.derived = [id(x) in recording.derived for x in self.constants]
        self.sources = list(recording.sources.values()) if any(self.derived) else []
        own = [given.delays, given.used.start, given.used.coef]
        self.wanted = [x.requires_grad for x in own]
        self.inputs = [x for x in own if x.requires_grad]
        for x, derived in zip(self.constants, self.derived, strict=True):
            if not derived:
                self.inputs.append(recording.sources.get(id(x), (x, x))[1])
        self.inputs += [original for _, original in self.sources]

    def _check(self) -> None:
        """Raise for the block that failed first, or warn."""
        rows = [row for row in self.replay.report.tolist() if row[jobs.STATUS] != outcome.OK]
        if not rows:
            return
        status, culprit, lag, time, *_ = min(rows, key=lambda row: row[jobs.TIME])
        if status == outcome.UNRESOLVED:
            warnings.warn(errors.UNRESOLVED, RuntimeWarning, stacklevel=2)
            return
        blamed = "the state" if culprit == outcome.NO_LOOKUP else delay_name(int(culprit))
        limit = self.settings.options.max_steps
        raise errors.failure(int(status), time, blamed, lag, limit, undefined_part(self.given.used))

    def _squeezed(self) -> bool:
        """Whether a step has the mark of a jump that no operation shows; see `switches.squeeze`.

        A corner can leave that mark too, but then the slope goes on changing as fast afterwards.
        """
        width = self.replay.steps("mesh", "width")
        short = width[1:-1] < SHORT * np.maximum.accumulate(width)[1:-1]
        if not short.any():
            return False
        coef = self.replay.steps("mesh", "coef")
        change = abs(np.arange(2.0, TERMS) @ coef[:, 2:])
        change -= ROUNDING_UNITS * np.finfo(self.dtype).eps * abs(coef[:, 1])
        curvature = change.max(1, initial=0) / width**2
        around = np.maximum(curvature[:-2], curvature[2:])
        return bool((short & (curvature[1:-1] > SUDDEN * around)).any())

    def _states(self, rows: np.ndarray) -> Tensor:
        """(..., states) as (..., *shape) in the state's dtype."""
        shape = (*rows.shape[:-1], *self.given.shape)
        return torch.from_numpy(rows.astype(self.dtype).reshape(shape))

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        plan = self.plan
        check_output(len(times) * plan.states)
        out = np.empty((len(times), plan.blocks, plan.script.states))
        self.replay.run(jobs.SOLVE_SLOPES if sloping else jobs.SOLVE, times, out)
        return self._states(plan.joined(out))

    def _sweep(self, times: np.ndarray, cotangents: Tensor) -> list[np.ndarray]:
        """The gradients in the lags, the initial state and the history's pieces."""
        plan = self.plan
        pushes = plan.in_blocks(
            -cotangents.numpy(force=True).reshape(-1, plan.states), copies=False
        )
        pieces, terms, blocks, states = self.replay.problem.history_coef.shape
        by_params = np.zeros((1, 1, blocks, plan.script.groups))
        by_initial = np.zeros((1, 1, blocks, states))
        by_history = np.zeros((pieces * self.wanted[-1], terms, blocks, states))
        out = by_params, by_initial, by_history, NO_INPUT_COEF
        self.replay.run(jobs.DIFFERENTIATE, times, pushes, out)
        self._check()
        return [by_params[0, 0, :, : plan.script.lags], by_initial[0, 0], by_history]

    def gradients(self, times: np.ndarray, cotangents: Tensor) -> list[Tensor | None]:
        by_lags, *by_past = self._sweep(times, cotangents)
        found: list[Tensor | None] = []
        if self.wanted[0]:
            found.append(torch.from_numpy(by_lags.sum(0)).to(self.given.delays))
        for wanted, rows in zip(self.wanted[1:], by_past, strict=True):
            if wanted:
                found.append(self._states(self.plan.joined(rows)))

        outputs = []  # the derived constants, from which autograd goes on to their sources
        parts = []
        blocks = self.replay.machine.gradients
        for x, derived, rows in zip(self.constants, self.derived, blocks, strict=True):
            total = rows[0] if len(rows) == 1 else rows.sum(0)
            gradient = torch.from_numpy(np.negative(total).reshape(x.shape))
            if derived:
                outputs.append(x)
                parts.append(gradient)
            else:
                found.append(gradient)
        if outputs:  # their graphs are kept, since the solution may be swept again
            leaves = [leaf for leaf, _ in self.sources]
            with muted(leaves):
                found += torch.autograd.grad(outputs, leaves, parts, True, allow_unused=True)
        return found

    def costate(self, times: np.ndarray, cotangents: Tensor) -> Tensor:
        self.replay.tracing = True
        self._sweep(times, cotangents)
        self.replay.tracing = False
        return -self._states(self.replay.steps("sweep", "trace"))

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        return self.replay.nodes(), np.append(self.replay.steps("mesh", "rough") > 0, False)

    def effort(self) -> tuple[int, int]:
        return self._effort

    def past(self, reach: float) -> Past:
        return self.given.start.past(reach)

    def detached(self) -> Run:
        return StoredRun(self, self._states(self.replay.steps("mesh", "coef")), self.given.start)
