"""`gradient="backprop"`: the same steps, taken in autograd's graph.

Autograd cannot refine a mesh that is too coarse for the derivatives. So an adaptive solve first
takes its mesh from a *pilot*: an ordinary solve, with an adjoint sweep of a random loss.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.compiled.jobs import STATUS
from nddekit.backends.tensor.backprop import LEAST_PASSES, GraphField, GraphRows
from nddekit.backends.tensor.loops import coef_of, integrate, mesh_of
from nddekit.backends.tensor.records import make_work
from nddekit.backends.tensor.switches.follower import Follower
from nddekit.backends.tensor.switches.reading import Levels
from nddekit.engine.mesh import sample
from nddekit.engine.outcome import OK
from nddekit.engine.problem import Problem, Wiring
from nddekit.engine.settings import Settings
from nddekit.engine.work import Work
from nddekit.errors import SolveError
from nddekit.models.pieces import Past

from .equation_run import EquationRun
from .field_problem import FieldProblem
from .moving_jumps import refusing_shifts
from .packing import pack
from .run import Run, final
from .stored_run import StoredRun
from .tensor_run import TensorRun, check, delay_name, require_located


class BackpropRun(Run):
    """One `Work` for each member that has its own mesh, or None where it failed."""

    why_tensors = "gradient='backprop' records the steps on tensors."

    def __init__(
        self,
        works: Sequence[Work | None],
        origin: EquationRun | FieldProblem,
        like: Tensor,
        problem: Problem,
    ) -> None:
        self.works = works
        self.origin = origin
        self.like = like  # the states of all members at one time
        self.span = problem.start, problem.end
        self.settings = problem.settings
        self.one_mesh = len(works) == 1
        self.follower: Follower | None = None  # of a field

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        members = []
        for w in self.works:
            failed = self.like.new_full((self.like.numel() // len(self.works),), np.nan)
            rows: Any = [failed] * len(times)
            if w:
                sample(w, times.tolist(), rows, sloping)
            members.append(torch.stack(rows))
        return torch.stack(members, 1).reshape(len(times), *self.like.shape).to(self.like)

    def sample(self, times: np.ndarray) -> Tensor:
        x = self.values(times)
        lost = self.follower.register.lost if self.follower else None
        if lost and isinstance(self.origin, FieldProblem):  # the jump may be their only effect
            x = x + 0 * self.origin.delays.to(x).sum()
        return _FirstOrder.apply(x, lost)

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.works[0] is not None
        return mesh_of(self.works[0])

    def events(self) -> Tensor:
        return self.origin.events() if isinstance(self.origin, Run) else super().events()

    def jump_times(self) -> np.ndarray:
        return self.origin.jump_times() if isinstance(self.origin, Run) else super().jump_times()

    def woken(self) -> float:
        return self.origin.woken() if isinstance(self.origin, Run) else super().woken()

    def levels_at(self, t: float) -> Levels:
        return self.follower.levels_at(t) if self.follower else {}

    def effort(self) -> tuple[int, int]:
        done = [w for w in self.works if w]
        steps = max((w.mesh.count - w.mesh.first for w in done), default=0)
        return steps, max((w.outcome.evaluations for w in done), default=0)

    def past(self, reach: float) -> Past:
        origin = self.origin
        return origin.past(reach) if isinstance(origin, EquationRun) else origin.start.past(reach)

    def detached(self) -> Run:
        if isinstance(self.origin, EquationRun):
            return self.origin.detached()
        assert self.works[0] is not None
        return StoredRun(self, coef_of(self.works[0]), self.origin.start)


class _FirstOrder(torch.autograd.Function):
    """The identity, whose derivative may not be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lost: tuple[float, str] | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.lost = lost
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor, None]:
        require_located(ctx.lost)
        return final(cotangents, *ctx.saved_tensors), None


def _pilot_stops(pilot: Run, sweep: Callable[..., Any], times: np.ndarray, x: Tensor) -> np.ndarray:
    """The mesh that the adjoint needs, without its breakpoints."""
    sweep(times, x.new_tensor(np.random.default_rng(0).normal(size=(len(times), *x.shape))))
    mesh, rough = pilot.mesh()
    return mesh[~rough]


def _solve(problem: Problem, wiring: Wiring, field: GraphField, member: int = 0) -> Work:
    w = make_work(problem, wiring, field.rows, field, member)
    w.step.least_passes = LEAST_PASSES
    if field.follower:
        field.follower.attach(w)
        field.follower.integrate()
    else:
        integrate(w)
    return w


def backprop_dde(
    given: FieldProblem, times: np.ndarray, settings: Settings, stops: np.ndarray
) -> Run:
    """Solve an `nk.DDE`."""
    span = float(times[0]), float(times[-1])
    start = given.used.start.detach()
    corners = False
    if not settings.options.dt:
        pilot = TensorRun(given, span, settings, stops)
        if not pilot.follower.register.lost:
            stops = _pilot_stops(pilot, pilot.costate, times, start)
            corners = pilot.follower.register.corners
    alphas = [lambda t, *z, lag=lag: t - lag for lag in given.delays.cpu()]
    follower = Follower(given.field, given.handover, corners)
    field = GraphField(GraphRows(start), follower, alphas, given.delays.requires_grad)
    field.follower = follower
    problem = given.packed(settings, span, stops)
    w = _solve(problem, Wiring.of_delays(len(alphas)), field)
    check(w, delay_name, given.used)
    run = BackpropRun([w], given, start, problem)
    run.follower = follower
    return run


def backprop_equation(pilot: EquationRun, times: np.ndarray) -> Run:
    """Solve an equation as a PyTorch field, member by member."""
    equation = pilot.equation
    for term in equation.distributed:
        raise ValueError(
            f"gradient='backprop' cannot take the term {term} of {equation.name}. Leave the option "
            "out: the default differentiates the same steps."
        )
    x = pilot.sample(times)[0].detach()
    problem = _as_tensors(pilot)
    rows = GraphRows(problem.initial[0])
    works: list[Work | None] = [None] * pilot.size
    assert pilot.report is not None
    for member in np.flatnonzero(pilot.report[:, STATUS] == 0).tolist():
        if not pilot.settings.options.dt:
            sweep = functools.partial(pilot.costate, member=member)
            problem = problem._replace(stops=_pilot_stops(pilot, sweep, times, x))
        p = problem.params[min(member, len(problem.params) - 1)].unbind()
        alphas = [functools.partial(time, p) for time in equation.torch_times]
        field = GraphField(rows, functools.partial(equation.torch_rhs, p), alphas, True)
        w = works[member] = _solve(problem, equation.compiled.wiring, field, member)
        if w.outcome.status != OK:  # although the pilot got through
            raise SolveError(
                f"gradient='backprop' stopped near t = {w.mesh.time:.6g}. It cannot take implicit "
                "steps, or a root whose base passes through zero. Leave the option out.",
                w.mesh.time,
            )
    return BackpropRun(works, pilot, x, problem)


def _as_tensors(pilot: EquationRun) -> Problem:
    """The pilot's problem, packed again inside autograd's graph."""

    def tensor(value: Any) -> Tensor:
        return torch.as_tensor(value).cpu().double()

    columns = torch.broadcast_tensors(*pilot.equation.flatten(map(tensor, pilot.params)))
    params = torch.stack(columns, -1) if columns else torch.empty(0)
    inputs = pilot.sources[0], tensor(pilot.sources[1])
    table, coef, start = refusing_shifts(pilot.used)
    past = Past(table, tensor(coef), tensor(start))
    return pack(pilot.settings, pilot.span, pilot.stops, params, inputs, past)[0]
