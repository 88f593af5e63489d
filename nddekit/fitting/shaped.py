"""A history whose shape is fitted: a function with keyword defaults, or a `torch.nn.Module`."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.mesh import EARLIEST, LEVEL, SMOOTH
from nddekit.models.pieces import Past
from nddekit.solver.corners import with_corners
from nddekit.solver.functions import over_times
from nddekit.solver.history import require_states
from nddekit.solver.sampling import find_knots, fit_quartics

from .observe import keyword_defaults
from .pasts import HistoryRule, Portable

# Derivatives are central differences, as users' functions need not suit forward-mode autograd.
# Both steps are relative to a parameter's size.
NUDGE = 2e-4
PROBE = 0.05  # large enough to show the sampler a term that is switched off, as b sin(ws) at b = 0
ROUGH = 1e-5  # above this tolerance, a few trials choose the knots for all
FEW = 3


def parameters_of(history: object) -> dict[str, float]:
    """The values to fit in a function or a module. A module's are named as "history.weight[0]"."""
    if not isinstance(history, nn.Module):
        return keyword_defaults(history)
    found = {}
    for name, tensor in _trainable(history).items():
        for i, value in enumerate(as_array(tensor).ravel().tolist()):
            found[f"history.{name}" + (f"[{i}]" if tensor.numel() > 1 else "")] = value
    return found


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


class ShapedHistory(HistoryRule):
    """A function of time with K parameters, followed by the solver's own sampler."""

    def __init__(self, history: Callable[..., object], d: int, sloped: bool = False) -> None:
        self.sloped = sloped
        if isinstance(history, nn.Module):
            history = copy.deepcopy(history).to("cpu", torch.float64)
        self.history = Portable(history)
        self.d = d
        self.starts = parameters_of(history)

    @property
    def defaults(self) -> dict[str, float]:
        return self.starts

    def must_go_alone(self, past: Past) -> bool:
        """Trials that jump at nearly the same time would leave slivers between their jumps."""
        return bool(np.any(past.table[1:-1, LEVEL] == 0))

    def _call(self, s: Tensor, point: Tensor | list[float]) -> Tensor:
        """The user's function at the times s, for one value of each parameter."""
        history = self.history.value
        assert callable(history)
        if not isinstance(history, nn.Module):
            return as_tensor(history(s, **dict(zip(self.starts, point, strict=True))), "history")
        tensors = _trainable(history)
        parts = torch.as_tensor(point).split([tensor.numel() for tensor in tensors.values()])
        given = {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts)}  # noqa: B905
        return torch.func.functional_call(history, given, (s,))

    @torch.no_grad()
    def _at(self, points: np.ndarray, t0: float, s: Tensor) -> Tensor:
        """(len(s), ..., d), for the parameters `points` (..., K)."""
        flat = torch.from_numpy(np.ascontiguousarray(points).reshape(-1, points.shape[-1]))
        try:
            # NumPy's functions take tensors, but under protest.
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                x = torch.vmap(partial(self._call, s))(flat)
        except (RuntimeError, TypeError, ValueError, DeprecationWarning):  # it is not plain PyTorch
            x = None
        if x is None or x.shape[1:2] != s.shape:
            x = torch.stack([self._alone(point, t0)(s) for point in flat])
        require_states(x.shape[2:], self.d)
        x = x.reshape(*x.shape[:2], -1).expand(-1, -1, self.d)
        return x.double().movedim(1, 0).reshape(len(s), *points.shape[:-1], self.d)

    def _alone(self, point: Tensor, t0: float) -> Callable[[Tensor], Tensor]:
        """The history for one value of each parameter, however the user wrote it."""
        if isinstance(self.history.value, nn.Module):
            return over_times(partial(self._call, point=point), t0, "cpu")
        try:
            return over_times(partial(self._call, point=point.tolist()), t0, "cpu")
        except TypeError:  # PyTorch's functions refuse a plain number
            return over_times(partial(self._call, point=point), t0, "cpu")

    def _finite_at(self, points: np.ndarray, t0: float, s: Tensor) -> Tensor:
        """With zero where a trial is undefined, so that it does not spoil the others' pieces."""
        return self._at(points, t0, s).nan_to_num(0, 0, 0)

    def past(
        self, values: np.ndarray, index: Mapping[str, int], t0: float, reach: float, rtol: float
    ) -> Past:
        own = np.zeros((*values.shape[:2], len(self.starts)))
        for k, (name, default) in enumerate(self.starts.items()):
            if name in index:
                own[:, :, k] = values[:, :, index[name]]
            else:
                own[:, 0, k] = default
        centre = own[:, :1]
        moving = np.flatnonzero(own[0, 1:].any(axis=0))
        sizes = abs(centre) + 0.01 * np.abs([start or 1 for start in self.starts.values()])
        steps = sizes * np.eye(len(self.starts))[moving]  # (B, moving, K)
        points = np.concatenate([centre, centre + NUDGE * steps, centre - NUDGE * steps], axis=1)

        if rtol > ROUGH:
            watched = centre[:FEW]
        else:
            watched = np.concatenate([points, centre + PROBE * steps], axis=1)
        knots, too_rough = self._knots(watched, t0 - reach, t0, 0.1 * rtol)
        sampled = fit_quartics(partial(self._finite_at, points, t0), knots, SMOOTH, rtol)
        if self.sloped:
            sampled = with_corners(sampled, rtol)

        def with_lanes(x: np.ndarray) -> np.ndarray:
            """(..., B, lanes, d), from the values (..., B, points, d)."""
            value, up, down = np.split(x, [1, 1 + len(moving)], axis=-2)
            slopes = (up - down) / (2 * NUDGE * sizes[:, 0, moving, None])
            return np.concatenate([value, own[:, 1:, moving] @ slopes], axis=-2)

        coef = with_lanes(as_array(sampled.coef))
        middles = torch.from_numpy((knots[:-1] + knots[1:]) / 2)
        undefined = ~np.isfinite(as_array(self._at(centre, t0, middles)))
        coef = np.where(undefined[:, None], np.nan, coef)
        at_t0 = self._at(points, t0, torch.tensor([t0], dtype=torch.float64))
        start = with_lanes(as_array(at_t0)[0])
        start[too_rough] = np.nan
        sampled.table[0, EARLIEST] = t0 - reach * (1 + 1e-9)
        return sampled._replace(coef=coef).jumping_to(start)

    def _knots(
        self, points: np.ndarray, first: float, last: float, tolerance: float
    ) -> tuple[np.ndarray, list[int]]:
        """Knots that suit the trials `points` (B, ..., K), and the trials that none can suit."""
        self._at(
            points[:1], last, torch.tensor([last], dtype=torch.float64)
        )  # a user's slip is raised
        try:
            function = partial(self._finite_at, points, last)
            return find_knots(function, first, last, tolerance, sloped=self.sloped), []
        except ValueError:  # too rough
            if len(points) == 1:
                return np.array([first, last]), [0]
        half = len(points) // 2
        knots, failed = self._knots(points[:half], first, last, tolerance)
        more_knots, more_failed = self._knots(points[half:], first, last, tolerance)
        return np.union1d(knots, more_knots), failed + [half + i for i in more_failed]
