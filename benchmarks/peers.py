"""The other solvers, each set up to be as quick as its documentation allows."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jitcdde
import numpy as np
import symengine
import torch
import torchdde
from chspy import Anchor

import nddekit as nk


def compile_c(dde: Any) -> None:
    """Compile in an empty folder, as jitcdde's setuptools would read our pyproject.toml."""
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        dde.compile_C(simplify=False)


class Peer:
    """A solver with a tolerance."""

    tolerance = 1e-6

    def match(self, error: Callable[[], float], ours: float) -> float:
        """Take the tightest tolerance, by half decades, that is less accurate than ours.

        If none is as accurate as ours, take the loosest whose error is within twice its least.
        """
        errors = {}
        for self.tolerance in 10 ** -np.arange(3, 12, 0.5):
            if (theirs := error()) <= ours:
                self.tolerance = min(errors, default=1e-3)
                break
            errors[self.tolerance] = theirs
        else:
            self.tolerance = max(key for key in errors if errors[key] <= 2 * min(errors.values()))
        return errors.get(self.tolerance, np.nan)


class Anchors(NamedTuple):
    """A past in jitcdde's own form, which costs it least to take."""

    points: list[Anchor]  # each is a time, a state and its slope
    continued: bool  # whether they come from a solve, so that the last slope fits the equation


class Jitcdde(Peer):
    """A compiled jitcdde model that is reset for each solve.

    `rhs(y, t, *parameters)` gives the right-hand side in jitcdde's symbols, or a list of them.
    """

    def __init__(self, rhs: Callable[..., Any], parameters: int, max_delay: float) -> None:
        symbols = symengine.symbols(f"p0:{parameters + 1}")[:parameters]
        rates = rhs(jitcdde.y, jitcdde.t, *symbols)
        self.dde = jitcdde.jitcdde(
            rates if isinstance(rates, list) else [rates],
            control_pars=symbols,
            max_delay=max_delay,
            verbose=False,
        )
        compile_c(self.dde)

    def __call__(self, values: Sequence[float], history: Any, times: np.ndarray) -> np.ndarray:
        """x as (times, states), or as (times,) if the history is one number.

        The history may also be a function, or `Anchors`.
        """
        dde = self.dde
        dde.purge_past()
        if callable(history):
            dde.past_from_function(history)
        elif isinstance(history, Anchors):
            dde.past.extend(history.points)
        else:
            dde.constant_past(np.atleast_1d(history), times[0])
        dde.set_parameters(*values)
        dde.set_integration_parameters(rtol=self.tolerance, atol=1e-3 * self.tolerance)
        if isinstance(history, Anchors) and history.continued:
            dde.initial_discontinuities_handled = True
        else:
            dde.adjust_diff(1e-8)
        x = np.array([dde.integrate(time) for time in times])
        return x[:, 0] if np.isscalar(history) else x

    def anchors(self, values: Sequence[float], history: Any, times: np.ndarray) -> Anchors:
        """The end of a solve, as a past."""
        self(values, history, times)
        past = self.dde.get_state()
        past.truncate(times[-1])
        return Anchors([Anchor(time, x.copy(), slope.copy()) for time, x, slope in past], True)

    def match_solve(self, model: Any, history: Any, times: np.ndarray) -> Callable[[], np.ndarray]:
        """Its solve of the model, set to be just less accurate than our defaults."""
        values = list(model.numbers().values())

        def solve() -> np.ndarray:
            return self(values, history, times)

        with torch.no_grad():
            exact = nk.solve(model, history, times, rtol=1e-12).x.numpy().ravel()
            ours = nk.solve(model, history, times).x.numpy().ravel()
        self.match(lambda: abs(solve().ravel() - exact).max(), abs(ours - exact).max())
        return solve


def torchdde_rk4(
    field: Callable[..., torch.Tensor], history: torch.Tensor, t: torch.Tensor, delays: torch.Tensor
) -> torch.Tensor:
    """RK4 with one step between outputs, differentiable by backprop, as (time, batch, state)."""
    x = torchdde.integrate(
        lambda time, x, _, *, history: field(time, x, *history),
        torchdde.RK4(),
        t[0],
        t[-1],
        t,
        lambda _: history,
        None,
        dt0=t[1] - t[0],
        delays=delays,
        discretize_then_optimize=True,
    )
    return x.transpose(0, 1)


warnings.filterwarnings("ignore", module="jitcdde")  # it warns of each output inside a step
warnings.filterwarnings("ignore", message="The target time is smaller|b_err_list is only")
warnings.filterwarnings("ignore", module="chspy")  # it divides 0 by 0 in a history that is 0
