"""Doses and events: the terms that make a state jump."""

from typing import Any, NoReturn

import numpy as np
import sympy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.mesh import IMPULSE, OPENING

from .pieces import tabulate
from .symbolic import each

MAX_IMPULSES = 1_000_000  # a step ends on each, and a solve may take two million


class Impulses:
    """An input that is a sum of Dirac deltas, such as a course of doses.

    Where an equation has the term c * dose(t - lag), its state jumps by c times the amount, a lag
    after each of the times. c is taken just before the jump. An impulse at the initial time counts,
    and the solution at the time of a jump is its value after it.

    Parameters
    ----------
    times : (n,)
        In any order. Amounts that are given at the same time add up.
    amounts : number or (n, ...)
        For an input that is an array, the last axes are its shape. Any others are a batch. A
        tensor is used as given, so gradients reach it.

    Examples
    --------
    >>> Impulses([0, 12, 24], 100.0)
    Impulses(3 from t = 0 to 24)
    """

    def __init__(self, times: ArrayLike | Tensor, amounts: ArrayLike | Tensor = 1.0) -> None:
        if as_tensor(times, "The impulses' times").requires_grad:
            raise ValueError(
                "The impulses' times require a gradient, which is not supported. To learn when "
                "they act, give the equation a lag, as in dose(t - lag)."
            )
        self.times = np.atleast_1d(as_array(times, "The impulses' times"))
        self.values = as_tensor(amounts, "The impulses' amounts")
        if self.times.ndim != 1 or self.values.shape[:1] not in ((), self.times.shape):
            raise ValueError(
                f"The impulses have times of shape {self.times.shape} and amounts of shape "
                f"{tuple(self.values.shape)}. Give 1-D times, and one amount for all or for each."
            )
        if len(self.times) > MAX_IMPULSES:
            raise ValueError(
                f"There are {len(self.times):,} impulses, and the limit is {MAX_IMPULSES:,}. Solve "
                "in shorter stretches, or give so dense a train as a rate, in an nk.Series."
            )
        if not (np.isfinite(self.times).all() and self.values.isfinite().all()):
            raise ValueError("The impulses hold NaN or infinity. Drop those rows.")

    def __repr__(self) -> str:
        if not len(self.times):
            return "Impulses(none)"
        return f"Impulses({len(self.times)} from t = {self.times.min():g} to {self.times.max():g})"

    @property
    def first_change(self) -> float:
        """The time of the first, or infinity."""
        return float(self.times.min(initial=np.inf))

    def __call__(self, _: object) -> NoReturn:
        raise TypeError(
            "Impulses have no value at a time. They can only drive an nk.equation, as in "
            "nk.solve(model, history, t, inputs={'dose': nk.Impulses(times, amounts)})."
        )

    def pieces(self) -> tuple[np.ndarray, Tensor]:
        """The table and coefficients of a source that is zero, with an impulse at each time.

        A piece is infinitely wide, so its second term never shows. That term holds the amount.
        """
        times, place = np.unique(self.times, return_inverse=True)
        amounts = self.values if self.values.ndim else self.values.expand(len(self.times))
        totals = amounts.new_zeros(1 + len(times), *amounts.shape[1:])
        totals = totals.index_add(0, torch.as_tensor(1 + place, device=amounts.device), amounts)
        table = tabulate(np.append(0.0, times), np.inf, [OPENING, *[IMPULSE] * len(times)])
        return table, torch.stack([torch.zeros_like(totals), totals], 1)


class Event(sympy.Function):
    """The term that `crossing` makes."""

    is_real = True

    def _sympystr(self, printer: Any) -> str:
        return f"crossing({printer.doprint(self.args[0])})"

    def _latex(self, printer: Any) -> str:
        return rf"\delta_{{\uparrow}}\left({printer._print(self.args[0])}\right)"


def crossing(g: Any) -> Any:
    """In an equation's body: a unit impulse whenever g rises through zero.

    The state jumps by the term's coefficient, taken just before the jump. `Solution.events` has
    the times. For g falling through zero, use crossing(-g).

    Examples
    --------
    >>> import nddekit as nk
    >>> clock = nk.equation(lambda t, x: 1 - x(t) * nk.crossing(x(t) - 2))  # back to 0 at 2
    >>> nk.solve(clock(), 0.0, [0, 5]).events.round(decimals=6).tolist()
    [2.0, 4.0]
    """
    return each(Event, g)
