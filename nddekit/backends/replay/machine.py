"""The memory and the threads of one solve of a recorded field."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from nddekit.engine.methods import METHODS
from nddekit.engine.primitives import LAG_SLOT, SCRATCH_SLOT
from nddekit.engine.tolerance import limits_of
from nddekit.engine.work import MEMORY

from ..compiled.driver import Workspace
from ..compiled.memory import WORD
from . import kernels
from .kernels import AREAS
from .plan import Plan
from .script import ALIGNMENT, READ_CORNERS, aligned

BRIEF = 1e9  # the cost of a solve that gains nothing from threads, and need not hear an interrupt
TAPE_BYTES = 256e6  # beyond which the sweep repeats each step

_DELEGATE = ctypes.CFUNCTYPE(
    None, *[ctypes.c_int64] * 3, *[ctypes.c_double] * 2, *[ctypes.c_void_p] * 2
)


def _area(rows: int, size: int) -> np.ndarray:
    """Rows of zero bytes that begin where a vector may."""
    raw = np.zeros(rows * size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + rows * size].reshape(rows, size)


def _addresses(rows: np.ndarray) -> range:
    first = rows.ctypes.data
    return range(first, first + rows.nbytes, rows[0].nbytes)


class Machine:
    """The memory for one solve: for each block, the engine's workspace and the script's areas."""

    def __init__(self, plan: Plan, method: str, given: int, room: int) -> None:
        script = plan.script
        self.plan = plan
        self.kind = plan, method
        self.given = given
        self.room = room
        self.memory = min(room * plan.step_bytes, MEMORY / plan.blocks)
        self.spaces = [
            Workspace(plan.program, method, 1, script.lanes > 0, given, self.memory)
            for _ in range(plan.blocks)
        ]
        stages = METHODS[method].stages
        self.brief = plan.cost * room * stages < BRIEF
        record = script.sizes[kernels.RECORD]
        slots = len(self.spaces[0].arrays["field", "tape"])
        records = max(min(slots, int(TAPE_BYTES / plan.blocks / max(record, 1))), stages)
        self.bytes = plan.blocks * (self.memory + records * record)

        own = kernels.SCRATCH, kernels.COTANGENTS, kernels.GRADIENTS
        self.areas = {area: _area(plan.blocks, script.sizes[area]) for area in own}
        self.areas[kernels.TAPE] = _area(plan.blocks, records * record)
        self.areas[kernels.CONSTANTS] = _area(1, script.sizes[kernels.CONSTANTS])
        self.areas[kernels.TABLES] = script.tables[None]
        context_bytes = aligned(WORD * (kernels.ENTRIES + len(script.entries)))
        self.areas[kernels.CONTEXT] = _area(plan.blocks, context_bytes)
        self.contexts = [context.ctypes.data for context in self.areas[kernels.CONTEXT]]
        delegate = kernels.dispatcher()
        for block, w in enumerate(self.spaces):
            context = self.areas[kernels.CONTEXT][block].view(np.int64)
            for area, rows in self.areas.items():
                context[area] = rows[block % len(rows)].ctypes.data
            context[[kernels.RECORD_BYTES, kernels.RECORDS]] = record, records
            context[kernels.ENTRIES :][: len(script.entries)] = script.entries
            w.write("field", delegate=delegate, context=self.contexts[block], records=records)
            w.write("accuracy", cornered=plan.graph.cornered)
            w.write("tolerance", **limits_of(np.finfo(plan.graph.dtype)))
            w.arrays["field", "tape"][LAG_SLOT] = -1.0  # the slope of t - τ in τ

        constants = plan.graph.constants
        self.constants = [self._view(script.value(x), x.size, x.dtype)[0] for x in constants]
        learned = [constants[i] for i in plan.learned]
        self.gradients = [self._view(script.cotangent(x, 0), x.size, x.dtype) for x in learned]
        self.params = np.zeros((1, script.groups))  # the lags, and the size of each constant
        self._params = self.params.ctypes.data
        self._delegate = _DELEGATE(delegate)

    def _view(self, word: int, size: int, dtype: np.dtype) -> np.ndarray:
        offset, area = divmod(word, AREAS)
        return self.areas[area][:, offset : offset + size * dtype.itemsize].view(dtype)

    def ask(self, request: int, block: int = 0) -> None:
        """Run one of the requests that the engine does not make."""
        self._delegate(self.contexts[block], request, 0, 0.0, 0.0, None, self._params)

    def read_corners(self, z: np.ndarray) -> np.ndarray:
        """For (n, x and lookups, states), how far each corner's argument is from its edge."""
        assert self.plan.graph.corners
        sides = np.empty((len(z), 2, self.plan.graph.corners.size // 2))
        self.read(READ_CORNERS, np.zeros(len(z)), z, sides)
        return sides[:, 0] - sides[:, 1]

    def read(self, request: int, times: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
        """Fill each row of `out` with the answer to a request at that time and that row of z."""
        for t, given, result in zip(times.tolist(), _addresses(z), _addresses(out), strict=True):
            self._delegate(self.contexts[0], request, SCRATCH_SLOT, t, 1.0, given, result)

    def each_block(self, work: Callable[[int], object]) -> None:
        """Long work runs on other threads, which leaves this one free to hear an interrupt."""
        blocks = range(self.plan.blocks)
        if self.brief:
            for block in blocks:
                work(block)
            return
        with ThreadPoolExecutor(min(torch.get_num_threads(), len(blocks))) as pool:
            try:
                futures = [pool.submit(work, block) for block in blocks]
                while wait(futures, timeout=0.1).not_done:
                    pass
            except BaseException:
                for w in self.spaces:
                    w.work.outcome.halt = 1
                raise
        for future in futures:
            future.result()
