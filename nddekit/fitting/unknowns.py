"""The parameters of a fit: their names, their bounds, and which experiments they belong to.

A *trial* z holds a value for each of the Q free parameters. Arrays that carry derivatives have an
axis of *lanes*: lane 0 holds a value, and each further lane its derivative in one free parameter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Parameter:
    """One number of the model, the history, the instrument or the noise."""

    symbol: str  # as the equation knows it, such as "ka"
    value: float  # where the search starts, or where it is held
    low: float = -np.inf
    high: float = np.inf
    free: bool = True
    experiment: int | None = None  # None if all experiments share it
    chosen: tuple[bool, bool] = (False, False)  # which bounds we chose, and so may widen
    typical: float = 1.0  # the size that the data suggest
    unit: float = 1.0  # the search moves it linearly below this size, and by factors above
    delay: bool = False  # whether it takes part in a delayed time
    lag: bool = False  # whether it is a length of time in its own right, and so not negative
    shape: bool = False  # whether it is the shape of a gamma kernel, and so positive
    moment: tuple[float, ...] = ()  # if it times something, the values that span the records
    measured: bool = False  # whether `value` was read from the data
    nuisance: bool = False  # whether it belongs to the noise, and is left out of `params`

    @property
    def name(self) -> str:
        """As the user sees it, such as "ka[3]"."""
        return self.symbol if self.experiment is None else f"{self.symbol}[{self.experiment}]"

    @property
    def aliases(self) -> list[str]:
        """What it answers to in `bounds` and `fixed`: its name, then those of its groups."""
        array = self.symbol.partition("[")[0]
        return [self.name, self.symbol, array, array.partition(".")[0]]


class _Layout(NamedTuple):
    """Where one experiment finds its parameters."""

    held: np.ndarray  # (N,), a value for each symbol
    slots: np.ndarray  # (q,), the symbols that are free
    positions: np.ndarray  # (q,), where those stand in a trial


@dataclass(frozen=True)
class Parameters:
    """All the parameters, with the equation's own first and in its order."""

    members: tuple[Parameter, ...]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.members)

    @cached_property
    def free(self) -> list[Parameter]:
        """Those that are fitted, in the order of a trial."""
        return [parameter for parameter in self if parameter.free]

    @cached_property
    def index(self) -> dict[str, int]:
        """The place of each of the N symbols on the last axis of `values`."""
        symbols = dict.fromkeys(parameter.symbol for parameter in self)
        return {symbol: slot for slot, symbol in enumerate(symbols)}

    @property
    def aliases(self) -> dict[str, None]:
        """Every name that stands for one parameter or for a group, in order."""
        return dict.fromkeys(alias for parameter in self for alias in parameter.aliases)

    def adding(self, *more: Parameter) -> "Parameters":
        """With more parameters at the end, such as those of a likelihood."""
        return Parameters((*self.members, *more))

    def named(self, z: np.ndarray) -> dict[str, float]:
        """Every value by name, from one trial."""
        fitted = dict(zip(self.free, z.tolist(), strict=True))
        return {p.name: fitted.get(p, p.value) for p in self if not p.nuisance}

    def positions(self, experiment: int) -> np.ndarray:
        """Which of the Q free parameters act on this experiment. It has a lane for each."""
        return self._layout(experiment).positions

    def values(self, z: np.ndarray, experiment: int, tangents: bool = False) -> np.ndarray:
        """An experiment's N symbols as (B, lanes, N), from the trials z (B, Q)."""
        held, slots, positions = self._layout(experiment)
        values = np.zeros((len(z), 1 + len(slots) * tangents, len(held)))
        values[:, 0] = held
        values[:, 0, slots] = z[:, positions]
        if tangents:
            values[:, 1 + np.arange(len(slots)), slots] = 1
        return values

    @cached_property
    def _layouts(self) -> dict[int, _Layout]:
        return {}

    def _layout(self, experiment: int) -> _Layout:
        if experiment not in self._layouts:
            held = np.zeros(len(self.index))
            for parameter in self:
                if parameter.experiment in (None, experiment):
                    held[self.index[parameter.symbol]] = parameter.value
            positions = [q for q, p in enumerate(self.free) if p.experiment in (None, experiment)]
            slots = [self.index[self.free[q].symbol] for q in positions]
            layout = _Layout(held, np.array(slots, int), np.array(positions, int))
            self._layouts[experiment] = layout
        return self._layouts[experiment]
