"""A field's solution as plain data, which is what a copy or a pickle of it holds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.tensor.loops import mesh_of
from nddekit.engine.work import Work
from nddekit.models.pieces import Past, evaluate, tabulate

from .field_problem import Start
from .run import Run


class StoredRun(Run):
    """The steps' polynomials, without the field that made them."""

    def __init__(self, run: Run, w: Work, start: Start) -> None:
        rows: Any = w.rows
        self.span = run.span
        self.settings = run.settings
        self.start = start.detached()
        self._effort = run.effort()
        self._mesh = mesh_of(w)
        pieces = [w.mesh.coef[n] for n in range(w.mesh.first, w.mesh.count)]
        self.coef = torch.stack([torch.stack([*map(rows.state, p)]) for p in pieces]).detach()

    def values(self, times: np.ndarray, sloping: bool = False) -> Tensor:
        nodes = self._mesh[0]
        table = tabulate(nodes[:-1], np.diff(nodes), 0)
        return evaluate(table, self.coef, torch.tensor(times), sloping)

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        return self._mesh[0].copy(), self._mesh[1]

    def effort(self) -> tuple[int, int]:
        return self._effort

    def past(self, reach: float) -> Past:
        return self.start.past(reach)

    def detached(self) -> Run:
        return self
