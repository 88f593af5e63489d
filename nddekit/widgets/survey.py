"""The dashboard's landscape, scanned a little in each frame."""

import copy
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from nddekit.training import parameters
from nddekit.training.descent import Training
from nddekit.training.landscapes import Landscape, scan


class Survey:
    """Keeps the slice through the present values: coarse while they move, fine once they rest."""

    def __init__(self, training: Training, ranges: dict, options: dict, publish: Callable) -> None:
        self.training, self.ranges, self.options, self.publish = training, ranges, options, publish
        self._pieces = self._scans()

    def work(self, seconds: float) -> bool:
        """Scan for about so long, and say whether there is more to do."""
        deadline = time.perf_counter() + seconds
        while (more := next(self._pieces)) and time.perf_counter() < deadline:
            pass
        return more

    def _slice(self) -> tuple[dict, dict[str, torch.Tensor]]:
        """What the landscape depends on: the ranges, and all the numbers but its own axes."""
        held = parameters.snapshot(self.training.learned)
        for name, index in parameters.locate(held, self.ranges).values():
            held[name][index] = 0
        return dict(self.ranges), held

    def _scans(self) -> Iterator[bool]:
        learned, objective = self.training.learned, copy.copy(self.training.objective)
        objective.tensors = self.training.tensors
        size = quick = 8 if len(self.ranges) == 2 else 16
        while True:
            limit = 10 * int(np.max(self.training.solution.steps)) + 100
            objective.options = {"rtol": 1e-4, "max_steps": limit} | self.options
            (ranges, held), spent = self._slice(), 0.0
            centres = (np.arange(size) + 0.5) / size
            axes = {name: low + (high - low) * centres for name, (low, high) in ranges.items()}
            land = Landscape(axes, np.full([size] * len(axes), np.nan))
            pieces, more = scan(objective, land, 0.002), True
            while more:
                start = time.perf_counter()
                with parameters.borrowed(learned):
                    parameters.restore(learned, held)
                    more = bool(next(pieces, 0))
                spent += time.perf_counter() - start
                yield True
            self.publish(land)
            finer = min(size * 3 // 2, 90 if len(axes) == 2 else 200)
            if spent < 0.012:
                quick = max(quick, finer)
            while self._unchanged(ranges, held) and (finer == size or spent > 2):
                yield False
            size = finer if self._unchanged(ranges, held) else quick

    def _unchanged(self, ranges: dict, held: dict[str, torch.Tensor]) -> bool:
        now, values = self._slice()
        return now == ranges and all(torch.equal(values[name], held[name]) for name in held)
