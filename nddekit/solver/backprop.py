"""`gradient="backprop"`: the same steps, taken in autograd's graph.

Autograd cannot refine a mesh that is too coarse for the derivatives. So an adaptive solve first
takes its mesh from an adjoint sweep of a random loss.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.kernel import STATUS
from nddekit.engine.past import sample
from nddekit.engine.settings import Settings
from nddekit.engine.tensor_backprop import BackpropWork
from nddekit.models.pieces import Past

from .equation_run import EquationRun
from .solution import Run, final
from .tensor_run import Problem, TensorRun, advance, delay_name, mesh_of


class BackpropRun(Run):
    """One `BackpropWork` for each member that has its own mesh, or None where it failed."""

    def __init__(
        self,
        works: Sequence[BackpropWork | None],
        past: Callable[[float], Past],
        x: Tensor,
        span: tuple[float, float],
        settings: Settings,
    ) -> None:
        self.works, self.past, self.x = works, past, x
        self.span, self.settings = span, settings
        self.one_mesh = len(works) == 1
        self.steps = max((w.count - w.first for w in works if w), default=0)
        self.evaluations = max((w.evaluations for w in works if w), default=0)
        self.inputs = []

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        members = []
        for w in self.works:
            rows = [self.x.new_full((self.x.numel() // len(self.works),), np.nan)] * len(times)
            if w:
                w.sloping = sloping
                sample(w, times.tolist(), rows)
            members.append(torch.stack(rows))
        return torch.stack(members, 1).reshape(len(times), *self.x.shape).to(self.x)

    def sample(self, times: np.ndarray) -> Tensor:
        return _FirstOrder.apply(self.values(times))

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.works[0] is not None
        return mesh_of(self.works[0])


class _FirstOrder(torch.autograd.Function):
    """The identity, whose derivative may not be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> Tensor:
        return final(cotangents, *ctx.saved_tensors)


def _stops(run: Run, sweep: Callable[..., Any], times: np.ndarray, x: Tensor) -> np.ndarray:
    """The mesh that the adjoint needs, without its breakpoints."""
    sweep(times, x.new_tensor(np.random.default_rng(0).normal(size=(len(times), *x.shape))))
    mesh, rough = run.mesh()
    return mesh[~rough]


def backprop_dde(problem: Problem, times: np.ndarray, settings: Settings, stops: np.ndarray) -> Run:
    """Solve an `nk.DDE`."""
    past, span = problem.used, (float(times[0]), float(times[-1]))
    if not settings.dt:
        pilot = TensorRun(problem, span, settings, stops)
        stops = _stops(pilot, pilot.costate, times, past.start)
    w = BackpropWork(settings, span, past.start, len(problem.lags))
    w.give(past.table, [list(piece) for piece in past.coef.reshape(*past.coef.shape[:2], -1)])
    w.call, w.times = problem.field, [lambda t, *z, lag=lag: t - lag for lag in problem.delays]
    w.causal.update(dict.fromkeys(range(w.lookups), 1))
    w.carrying = problem.delays.requires_grad
    advance(w, stops, delay_name)
    return BackpropRun([w], problem.past, past.start.detach(), span, settings)


def backprop_equation(pilot: EquationRun, times: np.ndarray) -> Run:
    """Solve an equation as a PyTorch field, member by member."""
    x = pilot.sample(times)[0].detach()
    equation, past, d = pilot.equation, pilot.used, x.shape[-1]
    lookups, sources = equation.lowered.lookups, equation.lowered.sources

    def members(value: Any, lead: int, columns: int) -> Tensor:
        """(*lead, *batch, columns) as (member, *lead, columns)."""
        value = torch.as_tensor(value).cpu().double()
        value = value.movedim(tuple(range(lead)), tuple(range(-1 - lead, -1)))
        tail = (*value.shape[value.ndim - 1 - lead : -1], columns)
        return value.expand(*pilot.shape, *tail).reshape(pilot.size, *tail)

    params = [members(value[..., None], 0, 1)[:, 0] for value in pilot.params]
    given = [(past.table, members(past.coef, 2, d))]
    if pilot.sources:
        given.insert(0, (pilot.sources[0], members(pilot.sources[1][..., None], 2, d)))
    works: list[BackpropWork | None] = [None] * pilot.size
    for member, start in enumerate(members(past.start, 0, d)):
        if pilot.report is None or pilot.report[member, STATUS]:
            continue
        stops, p = pilot.stops, [value[member] for value in params]
        if not pilot.settings.dt:
            stops = _stops(pilot, functools.partial(pilot.costate, member=member), times, x)
        w = works[member] = BackpropWork(pilot.settings, pilot.span, start, len(lookups))
        for table, coef in given:
            w.give(table, [list(piece) for piece in coef[member]])
        for j, lookup in enumerate(lookups):
            w.source[j], w.varying[j] = sources.index(lookup.source), lookup.varying
            w.causal[j] = not lookup.switch
        w.call = functools.partial(equation.torch_rhs, p)
        w.times = [functools.partial(time, p) for time in equation.torch_times]
        advance(w, stops, lambda j: lookups[j].text)
    return BackpropRun(works, pilot.past, x, pilot.span, pilot.settings)
