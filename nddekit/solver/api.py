"""`solve`, the one door to the engine."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nddekit.arrays import as_array, as_times
from nddekit.backends.compiled.driver import NO_TIMES
from nddekit.backends.tensor.surroundings import autocasts, outside_compilation, plainly
from nddekit.backends.tensor.torch_internals import forward_mode, inside_transform
from nddekit.checks import check_output, require_known
from nddekit.engine.methods import METHODS
from nddekit.engine.settings import FLOAT64_RTOL, Settings, settings
from nddekit.errors import SolveError
from nddekit.models.dde import DDE
from nddekit.models.equation import Equation, EquationModel
from nddekit.models.impulses import Impulses
from nddekit.models.series import Series

from . import packing, tensor_run
from .backprop_run import backprop_dde, backprop_equation
from .equation_run import EquationRun
from .field_problem import FieldProblem
from .history import History, in_order_of, labels_of, plain_state, restart_time
from .moving_jumps import refusing_shifts
from .noisy import solve_noisy
from .replay_run import run_field
from .solution import Solution

_Shape = tuple[int, ...]
_NO_TRANSFORMS = (
    "solve supports neither forward-mode autograd nor torch.func. Use backward() or "
    "torch.autograd.grad, and give tensors a batch axis in place of vmap."
)


@outside_compilation
def solve(
    model: EquationModel | DDE,
    history: Any,
    t: Any,
    *,
    x0: Any = None,
    inputs: Mapping[str, Series | Impulses] | None = None,
    rtol: float | None = None,
    atol: float | Sequence[float] | None = None,
    method: str = "dopri5",
    dt: float | None = None,
    gradient: str = "adjoint",
    breakpoints: bool | Sequence[float] = True,
    max_step: float | None = None,
    max_steps: int | None = None,
    on_failure: str = "raise",
    noise: Mapping[str, Any] | None = None,
    seed: int | None = None,
    compiled: bool = True,
) -> Solution:
    """Solve a delay equation from t[0] to t[-1], differentiably.

    Parameters
    ----------
    model
        An `equation` called with its parameters, or a `DDE`.
    history
        x before t[0]: a number, an array (*batch, *state), a `Series`, an earlier solution, or a
        function from one time to a state or from n times to (n, *batch, *state).
        An equation's state is (d,).
    t : (n,)
        The increasing times to report. They do not affect the steps.
    x0
        The value at t[0], where it differs from the history.
    inputs
        A `Series` for each measured input of the equation, or `Impulses` for doses.
    rtol, atol
        The tolerance of each step and of the gradient. rtol is 1e-7 in float64 and 1e-5 in
        float32. By default each state is held to its own size, so units do not matter. atol is
        one number, or one for each state.
    method : "dopri5", "euler", "heun" or "rk4"
        The first is adaptive. The others need the step `dt`.
    gradient : "adjoint" or "backprop"
        "backprop" lets autograd record the steps, which is slower and is there for comparison.
    breakpoints
        False lets fixed steps ignore breakpoints. A sequence adds times to stop on.
    max_step
        The longest step.
    max_steps
        By default 2,000,000 for an equation and 100,000 for a `DDE`.
    on_failure : "raise" or "nan"
        With "nan", a member of a batch of equations that fails is NaN and has no gradient.
    noise
        For an equation: {"x": 0.1} adds 0.1 dW to the state x, where W is a Wiener process. Each
        member of a batch gets its own. `dt` is then the longest gap between the noise's draws.
    seed
        The same seed, times and batch give the same noise. By default it is new each time.
    compiled
        False keeps a `DDE` on tensors. By default its field is compiled if it can be, and the
        solution's `compiled` and `reason` say whether it was.

    Raises
    ------
    SolveError
        If the solution blows up, or the steps run out.

    Examples
    --------
    >>> model = DDE(lambda t, x, y: -y, delays=1.0)
    >>> x = solve(model, history=1.0, t=[0, 1.5]).x[-1]
    >>> x.backward()
    >>> round(x.item(), 6), round(model.delays.grad.item(), 6)
    (-0.375, -0.5)
    """
    if forward_mode():
        raise NotImplementedError(_NO_TRANSFORMS)
    times = as_times(t, "t", 2)
    if noise is not None:
        require_known(method, METHODS, "method")
        solve_once = functools.partial(
            solve,
            history=history,
            x0=x0,
            rtol=rtol,
            atol=atol,
            method=method,
            dt=None if METHODS[method].adaptive else dt,  # which then only spaces the noise
            gradient=gradient,
            breakpoints=breakpoints,
            max_step=max_step,
            max_steps=max_steps,
            on_failure=on_failure,
        )
        return solve_noisy(solve_once, model, times, inputs or {}, noise, seed, dt)
    span = times.item(0), times.item(-1)
    if gradient != "adjoint" or on_failure != "raise":
        require_known(gradient, ("adjoint", "backprop"), "way to take a gradient")
        require_known(on_failure, ("raise", "nan"), "value of on_failure")
    backprop = gradient == "backprop" and torch.is_grad_enabled()
    lenient = on_failure == "nan"
    stops = NO_TIMES
    if not isinstance(breakpoints, bool) and len(breakpoints):
        stops = as_times(breakpoints, "breakpoints", 1)
    history_rtol = rtol or FLOAT64_RTOL

    def choose(eps: float, usual_limit: int, shape: _Shape) -> Settings:
        limit = usual_limit if max_steps is None else max_steps
        each = None if atol is None else _for_each_entry(atol, shape)
        chosen = settings(eps, limit, method, dt, rtol, each, max_step, breakpoints is not False)
        return _feasible(chosen, span)

    try:
        if isinstance(model, EquationModel):
            limit = tensor_run.MAX_STEPS if backprop else packing.MAX_STEPS
            chosen = choose(packing.EPS, limit, (model.state_count,))
            if isinstance(history, Solution) and x0 is None and model.equation.lowered.switching:
                span = restart_time(history, span[0]), span[1]
            if x0 is not None or labels_of(history):
                history, x0 = (in_order_of(model.equation.states, x) for x in (history, x0))
            past = History(
                plain_state(history),
                span[0],
                history_rtol,
                dt is None,
                sloped=model.equation.neutral,
            )
            run = EquationRun(model, past, x0, inputs, span, chosen, stops, lenient)
            return Solution(backprop_equation(run, times) if backprop else run, times)

        _require_field(model, inputs, lenient)
        casts = autocasts()
        with plainly():
            given = FieldProblem(model, history, x0, span[0], history_rtol, dt is None, casts)
            check_output(len(times) * given.shape.numel())
            chosen = choose(torch.finfo(given.dtype).eps, tensor_run.MAX_STEPS, given.shape)
            if backprop or breakpoints is False:
                given.used = refusing_shifts(given.used)
            if backprop:
                return Solution(backprop_dde(given, times, chosen, stops), times)
            return Solution(run_field(given, span, chosen, stops, compiled), times)
    except RuntimeError as error:
        if inside_transform():  # whose tensors refuse to be read
            raise NotImplementedError(_NO_TRANSFORMS) from error
        raise


def _require_field(model: object, inputs: object, lenient: bool) -> None:
    """Refuse what is not an `nk.DDE`, and the options that only an equation takes."""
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
    if lenient:
        raise ValueError(
            "on_failure='nan' needs an nk.equation: an nk.DDE's batch shares one mesh."
        )


def _for_each_entry(atol: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    """atol as one number, or as one for each entry of a state of this shape."""
    values = as_array(atol, "atol")
    if values.size == 1:
        return (values.item(),)
    try:
        return tuple(np.broadcast_to(values, shape).ravel().tolist())
    except ValueError:
        raise ValueError(
            f"atol has the shape {values.shape}, and the state {tuple(shape)}. Give one number, "
            "or one for each state."
        ) from None


def _feasible(chosen: Settings, span: tuple[float, float]) -> Settings:
    """The same settings, unless their steps are too short to reach the end."""
    options = chosen.options
    step = options.dt or options.max_step
    if span[1] - span[0] > step * options.max_steps * (1 + 1e-9):
        raise SolveError(
            f"Steps of {step:g} from t = {span[0]:g} to {span[1]:g} would pass the limit of "
            f"{options.max_steps:,} steps. Take longer steps, or raise max_steps.",
            span[0],
        )
    return chosen
