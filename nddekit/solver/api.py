"""`solve`, the one door to the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from nddekit.arrays import as_times
from nddekit.checks import check_output, require_known
from nddekit.engine.settings import Settings, default_rtol, settings
from nddekit.errors import SolveError
from nddekit.models.dde import DDE
from nddekit.models.equation import Equation, EquationModel
from nddekit.models.series import Series

from . import native, tensor_run
from .backprop import backprop_dde, backprop_equation
from .equation_run import EquationRun
from .solution import Run, Solution


def solve(
    model: EquationModel | DDE,
    history: Any,
    t: Any,
    *,
    x0: Any = None,
    inputs: Mapping[str, Series] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    method: str = "dopri5",
    dt: float | None = None,
    gradient: str = "adjoint",
    breakpoints: bool | Sequence[float] = True,
    max_step: float | None = None,
    max_steps: int | None = None,
    on_failure: str = "raise",
) -> Solution:
    """Solve a delay equation from t[0] to t[-1], differentiably.

    Parameters
    ----------
    model
        An `equation` called with its parameters, or a `DDE`.
    history
        x before t[0]: a number, an array (*batch, *state), a `Series`, an earlier solution, or a
        PyTorch function from n times to (n, *batch, *state). An equation's state is (d,).
    t : (n,)
        The increasing times to report. They do not affect the steps.
    x0
        The value at t[0], where it differs from the history.
    inputs
        A `Series` for each measured input of the equation.
    rtol, atol
        The tolerance of each step and of the gradient. rtol is 1e-7 in float64 and 1e-5 in
        float32. By default atol follows the largest |x| so far, so units do not matter.
    method : "dopri5", "euler", "heun" or "rk4"
        The first is adaptive. The others need the step `dt`.
    gradient : "adjoint" or "backprop"
        "backprop" lets autograd record the steps, which is slower and is there for comparison.
    breakpoints
        False lets fixed steps ignore breakpoints. A sequence adds times to stop on, such as
        corners in a field's dependence on t.
    max_step
        The longest step. Set it for a smooth pulse in t that lasts under 1% of the span.
    max_steps
        By default 2,000,000 for an equation and 100,000 for a `DDE`.
    on_failure : "raise" or "nan"
        With "nan", a member of a batch of equations that fails is NaN and has no gradient.

    Raises
    ------
    SolveError
        If the solution blows up, the equation is too stiff, or the steps run out.

    Examples
    --------
    >>> model = DDE(lambda t, x, y: -y, delays=1.0)
    >>> x = solve(model, history=1.0, t=[0, 1.5]).x[-1]
    >>> x.backward()
    >>> round(x.item(), 6), round(model.delays.grad.item(), 6)
    (-0.375, -0.5)
    """
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "solve supports neither forward-mode autograd nor torch.func. Use backward() or "
            "torch.autograd.grad, and give tensors a batch axis in place of vmap."
        )
    times = as_times(t, "t", 2)
    span = times.item(0), times.item(-1)
    require_known(gradient, ("adjoint", "backprop"), "way to take a gradient")
    require_known(on_failure, ("raise", "nan"), "value of on_failure")
    backprop = gradient == "backprop" and torch.is_grad_enabled()
    stops = native.NO_TIMES
    if not isinstance(breakpoints, bool) and len(breakpoints):
        stops = as_times(breakpoints, "breakpoints", 1)
    options = method, dt, rtol, atol, max_step, breakpoints is not False
    run: Run
    if isinstance(model, EquationModel):
        limit = native.MAX_STEPS if max_steps is None else max_steps
        chosen = _feasible(settings(native.EPS, limit, *options), span)
        if model.equation.lowered.pulsed:
            chosen = chosen.watchful(span)
        accuracy = rtol or default_rtol(native.EPS)
        run = EquationRun(
            model, history, x0, inputs, span, chosen, stops, accuracy, on_failure == "nan"
        )
        return Solution(backprop_equation(run, times) if backprop else run, times)
    if not isinstance(model, DDE):
        fix = f"Call it first: {model.name}()." if isinstance(model, Equation) else ""
        raise TypeError(
            f"model must be an equation with its parameters or an nk.DDE, not a "
            f"{type(model).__name__}. {fix or 'Wrap a PyTorch field as nk.DDE(field, delays).'}"
        )
    if inputs:
        raise ValueError(
            "inputs are for an nk.equation. In an nk.DDE, call the Series in the field."
        )
    if on_failure == "nan":
        raise ValueError(
            "on_failure='nan' needs an nk.equation: an nk.DDE's batch shares one mesh."
        )
    problem = tensor_run.Problem(model, history, x0, span[0], rtol, dt is None)
    check_output(len(times) * problem.shape.numel())
    limit = tensor_run.MAX_STEPS if max_steps is None else max_steps
    chosen = _feasible(settings(torch.finfo(problem.dtype).eps, limit, *options), span)
    if dt is None and problem.dtype is torch.float64 and problem.reads_time():
        chosen = chosen.watchful(span)
    if backprop:
        return Solution(backprop_dde(problem, times, chosen, stops), times)
    return Solution(tensor_run.TensorRun(problem, span, chosen, stops), times)


def _feasible(chosen: Settings, span: tuple[float, float]) -> Settings:
    step = chosen.dt or chosen.max_step
    if span[1] - span[0] > step * chosen.max_steps * (1 + 1e-9):
        raise SolveError(
            f"Steps of {step:g} from t = {span[0]:g} to {span[1]:g} would pass the limit of "
            f"{chosen.max_steps:,} steps. Take longer steps, or raise max_steps.",
            span[0],
        )
    return chosen
