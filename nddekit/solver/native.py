"""The compiled engine on NumPy arrays: its arguments, its memory and its threads."""

import ctypes
import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from nddekit.engine.kernel import COLUMNS, SOLVE, kernel
from nddekit.engine.layout import Struct
from nddekit.engine.settings import Settings
from nddekit.engine.tableaus import METHODS, TERMS
from nddekit.engine.work import FIRST_SLOT, FULL, MEMORY
from nddekit.models.equation import Equation
from nddekit.models.lowering import CORNER, JUMP
from nddekit.models.pieces import tabulate
from nddekit.models.series import Series

EPS = float(np.finfo(np.float64).eps)
MAX_STEPS = 2_000_000
SMALL_MEMORY = 8e6  # bytes: a solve that fits is brief enough to run on the calling thread
BUDGET = 3000  # steps, about a millisecond's worth, after which a batch is spread over threads
NO_TIMES = np.empty(0)
NO_INPUTS = np.empty((0, 5)), np.empty((0, 1, 1, 1))
NO_GRADIENTS = (np.empty((0, 0, 0, 0)),) * 4


class Arrays(NamedTuple):
    """The kernel's arguments. A batch axis of length 1 serves every member."""

    params: np.ndarray  # (batch, parameter)
    input_table: np.ndarray
    input_coef: np.ndarray  # (piece, term, batch, 1)
    history_table: np.ndarray
    history_coef: np.ndarray  # (piece, term, batch, lane and state)
    initial: np.ndarray  # (batch, lane and state)
    stops: np.ndarray


def input_pieces(equation: Equation, inputs: Mapping[str, Series] | None) -> tuple[np.ndarray, Any]:
    """The table, and coefficients (piece, term, *batch), of every source but the state."""
    inputs = inputs or {}
    if inputs.keys() != set(equation.inputs):
        raise ValueError(
            f"{equation.name} has the inputs {list(equation.inputs)}, but was given "
            f"{list(inputs)}. Pass each as inputs={{name: nk.Series(times, values)}}."
        )
    tables, parts = [], []
    for source in equation.lowered.sources[:-1]:
        if source in (JUMP, CORNER):
            table, coef = tabulate([-1, 0], 1, source == CORNER), torch.tensor([[0.0], [1.0]])
        elif isinstance(inputs[source], Series):
            table, coef = inputs[source].pieces()
        else:
            raise TypeError(f"The input {source!r} must be an nk.Series(times, values).")
        tables.append(table)
        coef = coef[..., 0] if coef.shape[2:] == (1,) else coef
        coef = coef.cpu().double().movedim((0, 1), (-2, -1))
        parts.append(torch.nn.functional.pad(coef, (0, 4 - coef.shape[-1])))
    if not tables:
        return NO_INPUTS[0], np.empty((0, 1))
    batch = np.broadcast_shapes(*(part.shape[:-2] for part in parts))
    joined = torch.cat([part.expand(*batch, -1, -1) for part in parts], -2)
    return np.vstack(tables), joined.movedim((-2, -1), (0, 1))


class Workspace(Struct):
    """Memory for one member at a time, with room for as many steps as fit in `memory` bytes."""

    def __init__(
        self, equation: Equation, method: str, lanes: int, taped: bool, given: int, memory: float
    ) -> None:
        super().__init__()
        tableau, lowered, model = METHODS[method], equation.lowered, equation.compiled
        d, m, p = len(equation.states), len(lowered.lookups), len(equation.parameters)
        stages, nonzeros, width = len(tableau.c), max(len(model.entries), 1), lanes * d
        words = 8 + 6 * width + taped * (1 + 14 * d + p + stages * (nonzeros + 2 * m))
        self.room = max(min(int(memory / (8 * words)), 100 * MAX_STEPS), 100)
        self.memory, self.given, pieces = memory, given, given + self.room + 3
        slots = FIRST_SLOT + stages * (self.room + 1 if taped else 1)
        self.function, self.states, self.lanes, self.lookups = model.function.address, d, lanes, m
        self.stages, self.order, self.state_group, self.groups = stages, tableau.order, p, p + d
        self.taped, self.learning, self.carrying = taped, True, lanes > 1
        self.linearising = taped or lanes > 1
        self.attach(
            c=tableau.c,
            a=tableau.a,
            dense=np.pad(tableau.dense, [(0, TERMS - len(tableau.dense)), (0, 0)]),
            job_start=model.job_start,
            entries=model.entries,
            source=[lowered.sources.index(lookup.source) for lookup in lowered.lookups],
            varying=[lookup.varying for lookup in lowered.lookups],
            causal=[not lookup.switch for lookup in lowered.lookups],
        )
        self.attach(dense_t=self.arrays["dense"].T)
        self.allocate(m + 1, "lag", "segment", "cursor", "lowest", "highest", "origin", "reach")
        self.allocate(len(lowered.sources), "opening", "earliest", "latest")
        self.allocate(p + d, "params", "values", "size", "slip", "unit", "summit", "allowed")
        self.allocate(lanes, "lane_peak")
        self.allocate(slots * m, "at", "read")
        self.allocate((slots, nonzeros), "tape")
        self.allocate(pieces + len(lowered.sources), "break_time", "break_piece", "break_level")
        self.allocate(pieces, "left", "width", "rough", "implicit", "stop")
        self.allocate(pieces, "kick_piece", "kick_lookup")
        self.allocate((pieces, width), "kick")
        self.allocate((pieces, TERMS, width), "coef")
        self.allocate((2, width), "initial", "ahead", "spare")
        self.allocate((1 + stages, width), "k")
        self.allocate((1 + m, width), "z")
        if taped:
            self.allocate((pieces, TERMS, 2 * d), "bar")
            self.allocate((pieces, d), "trace", "pin")
            self.allocate(pieces, "pinned")
            self.allocate(pieces * (p + d), "slipped")
            self.allocate((1 + stages, 2 * d), "kbar")
            self.allocate((1 + m, 2 * d), "zbar")
            self.allocate((2, 2 * d), "costate")
            self.allocate((2, p), "gradient")


class Batch:
    """A batch of problems, ready for the kernel."""

    def __init__(
        self, equation: Equation, options: Settings, span: tuple[float, float], arrays: Arrays
    ) -> None:
        self.equation, self.options, self.span, self.arrays = equation, options, span, arrays
        self.given = len(arrays.input_table) + len(arrays.history_table) + len(arrays.stops)
        self.lanes = arrays.initial.shape[1] // len(equation.states)
        self.seeds: np.ndarray | None = None
        self.tangent_rtol = 10 * options.rtol
        self.sloping = False

    def workspace(self, taped: bool, memory: float = SMALL_MEMORY) -> Workspace:
        """Memory set up for this batch. Small workspaces are reused, by way of `release`."""
        method = self.options.method
        idle = self.equation.workspaces.setdefault((method, self.lanes, taped), [])
        try:
            w = idle.pop() if memory == SMALL_MEMORY else None
        except IndexError:
            w = None
        if w is None or w.given < self.given:
            w = Workspace(self.equation, method, self.lanes, taped, 2 * self.given, memory)
        self.options.apply(w)
        w.start, w.end = self.span
        w.sloping = self.sloping
        if self.seeds is not None:
            w.attach(seeds=self.seeds)
            w.tangent_rtol = self.tangent_rtol
        return w

    def release(self, w: Workspace) -> None:
        """Hand a workspace back."""
        if w.memory == SMALL_MEMORY and not w.halt:
            self.equation.workspaces[self.options.method, self.lanes, bool(w.taped)].append(w)

    def run(
        self, job: int, times: np.ndarray, values: np.ndarray, gradients: Any = NO_GRADIENTS
    ) -> np.ndarray:
        """Do a job of the kernel for every member, and return its report."""
        size = values.shape[1]
        report = np.empty((size, COLUMNS))
        args = (*self.arrays, times, values, report, gradients)
        w = self.workspace(job != SOLVE)
        done = kernel()(w.address, job, 0, size, BUDGET, *args)
        self.release(w)
        if done < size:
            self._spread(job, range(done, size, max(done, 1)), args)
        return report

    def _spread(self, job: int, chunks: range, args: tuple[Any, ...]) -> None:
        """Run the rest on threads, which leaves this one free to hear an interrupt."""
        claims, halted = itertools.count(), ctypes.c_bool()
        busy: dict[int, Workspace] = {}

        def work(thread: int) -> None:
            w = busy[thread] = self.workspace(job != SOLVE)
            while (claim := next(claims)) < len(chunks):
                member, stop = chunks[claim], min(chunks[claim] + chunks.step, chunks.stop)
                while member < stop and not halted:
                    member = kernel()(w.address, job, member, stop, 2**62, *args)
                    if member < stop and w.status == FULL and w.memory < MEMORY:
                        w = busy[thread] = self.workspace(job != SOLVE, 32 * w.memory)
                    elif member < stop:
                        member += 1
            self.release(w)

        threads = min(numba.config.NUMBA_NUM_THREADS, len(chunks))
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work, thread) for thread in range(threads)]
                while wait(futures, timeout=0.1).not_done:
                    pass
            except BaseException:
                halted.value = True
                for w in list(busy.values()):
                    w.halt = 1
                raise
        for future in futures:
            future.result()
