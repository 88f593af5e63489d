"""The dashboard's landscape, scanned a little in each frame."""

import copy
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch

from nddekit.training import parameters
from nddekit.training.descent import Training
from nddekit.training.landscapes import Landscape, scan

from .examples import Ranges

COARSEST = {1: 16, 2: 8}  # points along each axis, by the number of axes
FINEST = {1: 200, 2: 90}
PIECE = 0.002  # seconds of scanning, after which the frame may go on
QUICK = 0.012  # a scan that took less is quick enough to repeat while the values move
SLOW = 2.0  # one that took more is not refined


class Survey:
    """Keeps the slice through the present values: coarse while they move, fine once they rest."""

    def __init__(
        self,
        training: Training,
        ranges: Ranges,
        options: dict[str, Any],
        publish: Callable[[Landscape], None],
    ) -> None:
        self.training = training
        self.ranges = ranges
        self.options = options
        self.publish = publish
        self._pieces = self._scans()

    def work(self, seconds: float) -> bool:
        """Scan for about so long, and say whether there is more to do."""
        deadline = time.perf_counter() + seconds
        while (more := next(self._pieces)) and time.perf_counter() < deadline:
            pass
        return more

    def _slice(self) -> tuple[Ranges, dict[str, torch.Tensor]]:
        """What the landscape depends on: the ranges, and all the numbers but its own axes."""
        held = parameters.snapshot(self.training.learned)
        for name, index in parameters.locate(held, self.ranges).values():
            held[name][index] = 0
        return dict(self.ranges), held

    def _scans(self) -> Iterator[bool]:
        """Scan ever finer while the slice stays the same. Yield whether there is work left."""
        size = quick = COARSEST[len(self.ranges)]
        while True:
            ranges, held = self._slice()
            spent = yield from self._scan(ranges, held, size)
            finer = min(size * 3 // 2, FINEST[len(ranges)])
            if spent < QUICK:
                quick = max(quick, finer)
            while self._unchanged(ranges, held) and (finer == size or spent > SLOW):
                yield False
            size = finer if self._unchanged(ranges, held) else quick

    def _scan(
        self, ranges: Ranges, held: dict[str, torch.Tensor], size: int
    ) -> Generator[bool, None, float]:
        """Publish one slice, computed piece by piece. Return the seconds that it took."""
        objective = copy.copy(self.training.objective)
        objective.tensors = self.training.tensors
        # A point that needs ten times the present steps is given up, or it would stall the frames.
        limit = 10 * int(np.max(self.training.solution.steps)) + 100
        objective.options = {"rtol": 1e-4, "max_steps": limit} | self.options
        centres = (np.arange(size) + 0.5) / size
        axes = {name: low + (high - low) * centres for name, (low, high) in ranges.items()}
        land = Landscape(axes, np.full([size] * len(axes), np.nan))
        pieces = scan(objective, land, PIECE)
        spent = 0.0
        more = True
        while more:
            start = time.perf_counter()
            with parameters.borrowed(self.training.learned):
                parameters.restore(self.training.learned, held)
                more = bool(next(pieces, 0))
            spent += time.perf_counter() - start
            yield True
        self.publish(land)
        return spent

    def _unchanged(self, ranges: Ranges, held: dict[str, torch.Tensor]) -> bool:
        now, values = self._slice()
        return now == ranges and all(torch.equal(values[name], held[name]) for name in held)
