"""An `nk.DDE` and its history, checked and brought to one dtype and one device."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_tensor
from nddekit.engine.problem import Problem
from nddekit.engine.settings import Settings
from nddekit.models.dde import DDE
from nddekit.models.pieces import Past

from .functions import largest_weight
from .history import History, finite
from .packing import NO_INPUTS, pack
from .solution import Solution

NO_PARAMETERS = np.empty(0)


class Start:
    """The history and the initial value of a field, in its dtype and on its device."""

    def __init__(self, history: History, x0: Tensor | None, like: Tensor | None) -> None:
        self.history = history
        self.x0 = x0
        self.like = None if like is None else like.new_empty(0)

    def past(self, reach: float) -> Past:
        """The history on [t0 - reach, t0] at least."""
        table, coef, start = self.history.past(reach).tensors()
        like = start if self.like is None else self.like
        past = Past(table, coef.to(like), start.to(like))
        if self.x0 is None:
            return past
        try:
            shape = torch.broadcast_shapes(self.x0.shape, start.shape)
        except RuntimeError:
            shapes = f"{tuple(self.x0.shape)} and the history {tuple(start.shape)}"
            raise ValueError(f"x0 has the shape {shapes}. They must match.") from None
        return past.spread_to(shape).jumping_to(self.x0.to(like).expand(shape))

    def detached(self) -> "Start":
        """A copy that holds no graph, and no function of the user's."""
        x0 = None if self.x0 is None else self.x0.detach()
        return Start(self.history.detached(), x0, self.like)


class FieldProblem:
    """A field, its delays and its past.

    A tensor history sets the dtype and the device. Any other follows the field's weights.
    """

    def __init__(
        self,
        model: DDE,
        history: Any,
        x0: Any,
        t0: float,
        rtol: float,
        adaptive: bool,
        autocasts: Mapping[str, torch.dtype],
    ) -> None:
        self.function = model.field
        continued = isinstance(history, Solution) and x0 is None
        self.handover = history.run.levels_at(t0) if continued else None
        delays = model.delays
        self.delays = delays if delays.ndim else delays[None]
        self.lags: list[float] = self.delays.tolist()
        typed = isinstance(history, Tensor) and history.is_floating_point()
        weight = None if typed else largest_weight(model.field)
        examples = [x for x in (history, x0, weight) if isinstance(x, Tensor)]
        like = next((x for x in examples if x.is_floating_point()), None)
        if autocasts and like is not None and like.dtype in autocasts.values():
            like = like.new_empty(0, dtype=torch.float32)  # the output of an earlier layer
        # Off the CPU a history function gets its times in the weights' dtype, as the field does.
        device = "cpu" if weight is None or weight.is_cpu else weight.new_empty(0)
        initial = None if x0 is None else torch.as_tensor(finite(x0, "x0"))
        self.start = Start(History(history, t0, rtol, adaptive, device), initial, like)

        self.used = self.start.past(max([0.0, *(lag for lag in self.lags if lag < math.inf)]))
        state = self.used.start
        if state.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The history is {state.dtype}. The solver needs float32 or float64.")
        if not state.numel():
            raise ValueError(f"The history has the shape {tuple(state.shape)}, so it is empty.")
        if callable(history):
            finite(state, "The history")
        self.shape = state.shape
        self.dtype = state.dtype
        # Half precision is noise to error control, so only fixed steps use autocast.
        kind = state.device.type
        self.autocast = kind in autocasts and not adaptive
        if self.autocast:
            autocast: Any = torch.autocast(kind, autocasts[kind])
            self.function = autocast(functools.partial(model.field))

    def packed(self, settings: Settings, span: tuple[float, float], stops: np.ndarray) -> Problem:
        """The problem for the engine, to which the whole batch is one state."""
        table, coef, start = self.used
        flat = Past(table, coef.reshape(*coef.shape[:2], -1), start.reshape(-1))
        return pack(settings, span, stops, NO_PARAMETERS, NO_INPUTS, flat)[0]

    def field(self, t: Tensor, *z: Tensor) -> Tensor:
        """The user's field, on copies of the states, as it may write to them."""
        return self.checked(t, *map(torch.clone, z))

    def checked(self, t: Tensor, *z: Tensor) -> Tensor:
        """The user's field, with its result checked."""
        try:
            value = self.function(t, *z)
        except TypeError as error:
            try:
                inspect.signature(getattr(self.function, "forward", self.function)).bind(t, *z)
            except TypeError:
                raise TypeError(
                    f"With {len(z) - 1} delay(s) the field must take {len(z) + 1} arguments: "
                    "t, x, and one delayed state for each delay."
                ) from error
            raise
        if not isinstance(value, Tensor):
            raise TypeError(f"The field must return a tensor, but it returned {value!r:.60}.")
        if value.shape != self.shape:
            if value.numel() != 1 or self.shape.numel() != 1:
                raise ValueError(
                    f"The field returned the shape {tuple(value.shape)} for a state of shape "
                    f"{tuple(self.shape)}. They must match: check the history's shape too."
                )
            value = value.reshape(self.shape)
        if value.dtype is not self.dtype:
            value = as_tensor(value, "The field's result").to(self.dtype)
        return value
