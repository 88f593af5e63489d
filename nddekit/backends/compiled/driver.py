"""Running a batch of problems through the kernel: its memory, its threads, and interrupts."""

import functools
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nddekit.engine import mesh
from nddekit.engine.methods import DEFAULT_METHOD, METHODS
from nddekit.engine.outcome import FULL
from nddekit.engine.primitives import FIRST_SLOT
from nddekit.engine.problem import Problem, Wiring
from nddekit.engine.settings import Settings
from nddekit.engine.tolerance import limits_of
from nddekit.engine.work import MEMORY, sizes

from .integrals import Average, AverageSpace, Integral, nest
from .integrals.records import IntegralWork
from .jobs import COLUMNS, DIFFERENTIATE, SOLVE, Gradients
from .memory import Memory, bytes_of
from .sparsity import Sparsity, plan_sparsity

SMALL_MEMORY = 8e6  # bytes: a solve that fits is brief enough to run on the calling thread
MEMORY_GROWTH = 32
LEAST_ROOM = 100  # steps
USUAL_ROOM = 1000  # steps. To outgrow a workspace doubles the cost, so a large model may take
STRETCH = 8  # this many times the memory to have them
BUDGET = 3000  # steps, about a millisecond's worth, after which a batch is spread over threads
NO_BUDGET = 2**62
NO_TIMES = np.empty(0)
EVERYWHEN = np.array([-np.inf, np.inf])
NO_GRADIENTS: Any = (np.empty((0, 0, 0, 0)),) * 4


@functools.cache
def kernel() -> Callable[..., int]:
    """The compiled engine. Numba is not imported until it is first needed."""
    from .kernel import compile_kernel

    return compile_kernel()


def thread_count() -> int:
    """How many threads a batch may use, which NUMBA_NUM_THREADS limits."""
    import numba

    return numba.config.NUMBA_NUM_THREADS


class Steps(NamedTuple):
    """One member's steps, copied out of its `Mesh`."""

    table: np.ndarray  # of pieces, with a last row at which they end
    coef: np.ndarray
    rough: np.ndarray
    end: float
    events: np.ndarray  # their times
    jumps: np.ndarray  # the times of the breakpoints that move with the parameters
    woken: float  # when a state last left zero, if a switch is still at rest; see `engine.rest`
    lam: np.ndarray  # λ at the start of each step, if there was a sweep


@dataclass
class Program:
    """A model as machine code; see `memory.ModelField`. It keeps idle workspaces for reuse."""

    function: Any  # which has an address, and keeps the code alive
    states: int
    parameters: int
    wiring: Wiring
    job_start: np.ndarray
    entries: np.ndarray
    gauge_kinds: list[int]
    integrals: list[Integral]
    root_gauges: int = 0  # the last of the gauges, which only derivatives need
    averages: list[Average] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)  # of the states, if any is fading
    idle: dict[tuple[str, int, bool], list["Workspace"]] = field(
        default_factory=lambda: defaultdict(list)
    )

    @functools.cached_property
    def sparsity(self) -> Sparsity:
        """The plan of an implicit step's matrix."""
        return plan_sparsity(self.states, self.wiring, self.job_start, self.entries)


class Workspace(Memory):
    """Memory for one member at a time, with room for as many steps as fit in `memory` bytes."""

    def __init__(
        self, program: Program, method: str, lanes: int, taped: bool, given: int, memory: float
    ) -> None:
        lookups = len(program.wiring.source)
        gauges = len(program.gauge_kinds)
        sparsity = program.sparsity

        def all_sizes(pieces: int) -> dict[str, int]:
            counts = program.states, lanes, lookups, gauges, program.parameters
            return sizes(METHODS[method], *counts, pieces, taped) | {
                "parameters": max(program.parameters, 1),
                "nonzeros": max(len(program.entries), 1),
                "jobs": len(program.job_start),
                "couplings": len(sparsity.coupling),
                "ranks": len(sparsity.state),
                "blocks": sparsity.blocks,
            }

        def all_bytes(pieces: int) -> int:
            named = all_sizes(pieces)
            return bytes_of(named) + sum(average.bytes(named) for average in program.averages)

        fitting = int(memory / (all_bytes(2) - all_bytes(1)))
        room = max(fitting, min(STRETCH * fitting, USUAL_ROOM), LEAST_ROOM)
        pieces = given + lookups + room + 4
        super().__init__(all_sizes(pieces))
        self.program = weakref.proxy(program)
        self.kind = method, lanes, taped
        self.pushed = False
        self.memory = memory
        self.given = given
        self.settings: Settings | None = None
        self.solved: Problem | None = None  # one with no batch, whose steps are still here
        self.write("mesh", room=room)
        self.write("rows", states=program.states)
        self.write("method", **vars(METHODS[method]))
        self.write("lookups", count=lookups, **program.wiring._asdict())
        self.write("lookups", any_neutral=any(program.wiring.neutral))
        self.write("lookups", any_integral=any(program.wiring.integral))
        self.write(
            "jumps", first_slot=FIRST_SLOT + METHODS[method].stages * (pieces if taped else 1)
        )
        self.write("gauges", kind=program.gauge_kinds)
        self.write("tolerance", **limits_of(np.finfo(np.float64)))
        self.write("fading", possible=bool(program.roles), role=program.roles)
        self.write("sweep", taped=taped)
        self.write("stiffness", cost=sparsity.cost if method == DEFAULT_METHOD else 0.0)
        self.write("newton", coupling=sparsity.coupling, state=sparsity.state)
        self.write("newton", first=sparsity.first, base=sparsity.base)
        self.write(
            "field",
            function=program.function.address,
            states=program.states,
            lanes=lanes,
            carrying=lanes > 1,
            learning=True,
            differentiating=taped or lanes > 1,
            linearising=taped or lanes > 1,
            gauges=gauges if taped or lanes > 1 else gauges - program.root_gauges,
            gauge_job=1 + lookups,
            groups=program.parameters,
            job_start=program.job_start,
            entries=program.entries,
        )
        self.nested = [
            nest(self, integral, _IntegrandSpace(integral.program, method, lanes, False, 0, 0))
            for integral in program.integrals
        ]
        self.nested += [AverageSpace(self, one, all_sizes(pieces)) for one in program.averages]

    def jump_times(self, flag: str) -> np.ndarray:
        """The times of the last solve's lasting jumps that have this flag of `engine.jumps`."""
        count = self.work.jumps.count
        if not (count and self.work.jumps.lasting):
            return NO_TIMES
        flagged = self.arrays["jumps", flag][:count] != 0
        return self.arrays["mesh", "left"][self.arrays["jumps", "piece"][:count][flagged]]

    def steps(self, end: float) -> Steps:
        """A copy of the last solve's steps."""
        work, arrays = self.work, self.arrays
        first, count = work.mesh.first, work.mesh.count
        rows = slice(first, count + 1)
        rough = arrays["mesh", "rough"][rows].copy()
        table = np.empty((len(rough), mesh.COLUMNS))
        table[:, mesh.LEFT] = arrays["mesh", "left"][rows]
        table[:, mesh.WIDTH] = arrays["mesh", "width"][rows]
        table[:, mesh.LEVEL] = np.where(rough, work.crossing.depth, mesh.SMOOTH)
        table[:, mesh.DETAIL] = arrays["mesh", "detail" if work.method.adaptive else "width"][rows]
        table[:, mesh.EARLIEST :] = EVERYWHEN
        breaks = slice(work.breaks.given, work.breaks.count)
        recorded = arrays["breaks", "piece"][breaks] - first
        table[recorded, mesh.LEVEL] = arrays["breaks", "level"][breaks]
        return Steps(
            table=table,
            coef=arrays["mesh", "coef"][first:count].copy(),
            rough=rough,
            end=min(work.mesh.time, end),
            events=self.jump_times("listed"),
            jumps=self.jump_times("abrupt"),
            woken=work.rest.woken if work.rest.any else -np.inf,
            lam=arrays["sweep", "trace"][first:count].copy(),
        )

    def release(self) -> None:
        """Offer it to the next solve, unless it is too large to keep."""
        if self.memory == SMALL_MEMORY:
            self.program.idle[self.kind].append(self)

    def push_events(self, pushes: np.ndarray) -> None:
        """Say how the loss depends on the events' times. If they do not fit, nor will the solve."""
        kept = pushes[: len(self.arrays["jumps", "pushes"])]
        self.write("jumps", pushed=len(kept), pushes=kept)
        self.pushed = len(kept) > 0

    def apply(self, settings: Settings) -> None:
        """Take on a solve's settings."""
        self.settings = settings
        self.write("options", **vars(settings.options))
        self.arrays["tolerance", "atol"][:] = settings.atol


class _IntegrandSpace(Workspace):
    record = IntegralWork


@dataclass
class Batch:
    """A problem and its program. With `seeds`, the parameters' tangents, it has further lanes."""

    program: Program
    problem: Problem
    seeds: np.ndarray | None = None
    tangent_rtol: float = 0.0
    event_pushes: np.ndarray | None = None  # minus the loss's derivatives in the events' times

    def run(
        self, job: int, times: np.ndarray, values: np.ndarray, gradients: Gradients = NO_GRADIENTS
    ) -> np.ndarray:
        """Do a job of the kernel for every member, and return their reports."""
        size = values.shape[1]
        report = np.empty((size, COLUMNS))
        arguments = (*self.problem[1:], times, values, report, gradients)
        w = self._workspace(job)
        done = kernel()(w.address, job, 0, size, BUDGET, *arguments)
        outgrown = done < size and w.work.outcome.status == FULL
        w.solved = self.problem if done == size == 1 and job == SOLVE else None
        w.release()
        if done < size:
            memory = MEMORY_GROWTH * SMALL_MEMORY if outgrown else SMALL_MEMORY
            self._spread(job, range(done, size, max(done, 1)), arguments, memory)
        return report

    def steps(
        self, member: int, times: np.ndarray = NO_TIMES, pushes: np.ndarray | None = None
    ) -> Steps:
        """Solve one member, and sweep it too if there are pushes."""
        job = SOLVE if pushes is None else DIFFERENTIATE
        w = self._workspace(job)
        if w.solved is not self.problem:
            w.solved = None
            values = np.empty((0, member + 1, self.program.states)) if pushes is None else pushes
            size = values.shape[1]
            room = np.empty((1, 1, size, max(self.program.parameters, self.program.states)))
            unwanted = room, room, *NO_GRADIENTS[2:]
            arguments = (*self.problem[1:], times, values, np.empty((size, COLUMNS)), unwanted)
            while True:
                w.work.sweep.tracing = job == DIFFERENTIATE
                kernel()(w.address, job, member, member + 1, NO_BUDGET, *arguments)
                w.work.sweep.tracing = False
                if w.work.outcome.status != FULL or w.memory >= MEMORY:
                    break
                w = self._workspace(job, MEMORY_GROWTH * w.memory)
        found = w.steps(self.problem.end)
        w.release()
        return found

    def _workspace(self, job: int, memory: float = SMALL_MEMORY) -> Workspace:
        """Memory that is set up for this batch, and that no other thread holds."""
        problem = self.problem
        given = len(problem.input_table) + len(problem.history_table) + len(problem.stops)
        lanes = 1 if self.seeds is None else 1 + len(self.seeds)
        kind = problem.settings.method, lanes, job == DIFFERENTIATE
        try:
            w = self.program.idle[kind].pop() if memory == SMALL_MEMORY else None
        except IndexError:
            w = None
        if w is None or w.given < given:
            w = Workspace(self.program, *kind, 2 * given, memory)
        if w.settings is not problem.settings:
            w.apply(problem.settings)
        if job == DIFFERENTIATE and (w.pushed or self.event_pushes is not None):
            w.push_events(NO_TIMES if self.event_pushes is None else self.event_pushes)
        if self.seeds is not None:
            w.arrays["field", "seeds"][:-1, : self.program.parameters] = self.seeds
            w.work.tolerance.tangent_rtol = self.tangent_rtol
        return w

    def _spread(self, job: int, chunks: range, arguments: tuple[Any, ...], memory: float) -> None:
        """Run the rest on threads, which leaves this one free to hear an interrupt.

        The workspaces are kept for reuse only if all went well, so a halted one is never met again.
        """
        claims = itertools.count()
        halted = threading.Event()
        threads = min(thread_count(), len(chunks))
        spaces = [self._workspace(job, memory) for _ in range(threads)]

        def work(thread: int) -> None:
            while (claim := next(claims)) < len(chunks) and not halted.is_set():
                member = chunks[claim]
                stop = min(member + chunks.step, chunks.stop)
                while member < stop and not halted.is_set():
                    w = spaces[thread]
                    member = kernel()(w.address, job, member, stop, NO_BUDGET, *arguments)
                    if member < stop and w.work.outcome.status == FULL and w.memory < MEMORY:
                        spaces[thread] = self._workspace(job, MEMORY_GROWTH * w.memory)
                    elif member < stop:
                        member += 1

        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work, thread) for thread in range(threads)]
                while wait(futures, timeout=0.1).not_done:
                    pass
            except BaseException:
                halted.set()
                for w in spaces:
                    w.work.outcome.halt = 1
                raise
        for future in futures:
            future.result()
        for w in spaces:
            w.solved = None
            w.release()
