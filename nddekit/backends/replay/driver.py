"""Running a recorded field through the compiled engine, with more memory when that is full."""

import collections
import math
from typing import Any

import numpy as np

from nddekit.engine.outcome import FULL, OK, UNRESOLVED
from nddekit.engine.problem import Problem
from nddekit.engine.work import MEMORY
from nddekit.models.pieces import evaluate

from ..compiled import jobs
from ..compiled.driver import NO_BUDGET, NO_GRADIENTS, NO_TIMES, kernel
from ..tensor.switches.follower import MOST_CORNER_STOPS
from . import Refusal, corners
from .machine import Machine
from .plan import FIRST_ROOM, Plan
from .recording import Recording
from .script import GATHER_GRADIENTS, PREPARE

MOST_BYTES = 2e9  # of a solve's steps. On tensors they take a quarter as much, or less
MEMORY_GROWTH = 8
RETRACES = 2  # a corner is located well only on a mesh that already stops near it
IDLE_BYTES = 600e6
MOST_IDLE = 32
_idle: collections.deque[Machine] = collections.deque(maxlen=MOST_IDLE)


def machine_for(plan: Plan, method: str, given: int, room: int) -> Machine:
    """An idle machine that is large enough, or a new one."""
    for machine in list(_idle):
        fits = machine.given >= given and room <= machine.room <= MEMORY_GROWTH * room
        if machine.kind == (plan, method) and fits:
            try:
                _idle.remove(machine)
            except ValueError:  # another thread took it
                continue
            return machine
    return Machine(plan, method, 2 * given, room)


class Replay:
    """One solve, which keeps its machine for as long as it may be sampled or swept.

    `problem` has the blocks for its members. `report` has a row for each; see `compiled.jobs`.
    """

    machine: Machine
    tracing = False  # see `engine.sweep.Sweep`
    most_bytes = MOST_BYTES  # until the first solve is done, after which there is no way back

    def __init__(
        self, plan: Plan, recording: Recording, problem: Problem, lags: list[float], learning: bool
    ) -> None:
        self.plan = plan
        self.problem = problem
        self.lags = lags
        self.learning = learning
        self.report = np.empty((plan.blocks, jobs.COLUMNS))
        self.no_values = np.empty((0, plan.blocks, 1))
        room = plan.room
        if dt := problem.settings.options.dt:
            # Fixed steps are cut short at breakpoints, so leave them room to spare.
            room = 2 ** math.ceil(math.log2(1 + 2 * (problem.end - problem.start) / dt))
        values = [x.numpy(force=True).ravel() for x in recording.constants]
        self._move_to(room, [*values, recording.numbers + plan.graph.literals])
        if math.isnan(sum(self.machine.params[0, len(lags) :].tolist())):
            raise Refusal("uses NaN, or does something with the state that cannot be seen")
        self.run(jobs.SOLVE, NO_TIMES, self.no_values)
        if plan.graph.windowed and self.solved and self._missed_a_window():
            raise Refusal("has a narrow window of ramps, on which steps must stop")
        self.most_bytes = math.inf

    def __del__(self, idle: collections.deque[Machine] = _idle) -> None:
        machine = vars(self).get("machine")
        if machine and machine.bytes < IDLE_BYTES:
            idle.append(machine)
            while sum([kept.bytes for kept in list(idle)]) > IDLE_BYTES:
                idle.popleft()

    def _move_to(self, room: int, constants: list[Any]) -> None:
        """Take a machine, and put the constants in it."""
        if room * self.plan.step_bytes * self.plan.blocks > self.most_bytes:
            raise Refusal("needs less memory on tensors")
        problem = self.problem
        given = len(problem.history_table) + len(problem.stops)
        machine = self.machine = machine_for(self.plan, problem.settings.method, given, room)
        for place, values in zip(machine.constants, constants, strict=True):
            place[:] = values
        machine.params[0, : len(self.lags)] = self.lags
        machine.ask(PREPARE)
        for w in machine.spaces:
            if w.settings is not problem.settings:
                w.apply(problem.settings)
            w.work.field.learning = self.learning
        self.solved = False
        self.corners_met = self.plan.graph.corners is None

    def run(
        self, job: int, times: np.ndarray, values: np.ndarray, gradients: Any = NO_GRADIENTS
    ) -> None:
        """Do a job of the kernel for every block, with more memory for as long as that is full."""
        while True:
            if job != jobs.DIFFERENTIATE or self.corners_met or self._stop_on_corners():
                self._attempt(job, times, values, gradients)
            machine = self.machine
            full = FULL in self.report[:, jobs.STATUS].tolist()
            if not full or machine.memory * self.plan.blocks >= MEMORY:
                return
            self.plan.room = min(MEMORY_GROWTH * machine.room, MEMORY_GROWTH * FIRST_ROOM)
            self._move_to(MEMORY_GROWTH * machine.room, machine.constants)

    def _attempt(self, job: int, times: np.ndarray, values: np.ndarray, gradients: Any) -> None:
        machine = self.machine
        problem = self.problem._replace(params=machine.params)
        arguments = *problem[1:], times, values, self.report, gradients
        solved, self.solved = self.solved, False  # in case of an interrupt
        for w in machine.spaces:
            w.work.outcome.halt = 0
            w.work.outcome.status = OK
            w.work.field.forgetful &= solved
            w.work.sweep.tracing = self.tracing

        def work(block: int) -> None:
            address = machine.spaces[block].address
            kernel()(address, job + jobs.SOLVED * solved, block, block + 1, NO_BUDGET, *arguments)
            if job == jobs.DIFFERENTIATE:
                machine.ask(GATHER_GRADIENTS, block)

        if solved and job in (jobs.SOLVE, jobs.SOLVE_SLOPES):
            for block in range(self.plan.blocks):
                work(block)
        else:
            machine.each_block(work)
        self.solved = {OK, UNRESOLVED}.issuperset(self.report[:, jobs.STATUS].tolist())
        self.corners_met &= solved or self.plan.graph.corners is None

    def _stop_on_corners(self) -> bool:
        """Solve again through the same nodes, with the stops of `corners`. Say if that worked."""
        if not self.solved:
            self._attempt(jobs.SOLVE, NO_TIMES, self.no_values, NO_GRADIENTS)
        if not self.solved:
            return False
        (w,) = self.machine.spaces
        nodes = first_nodes = self.nodes()
        pins = self.steps("mesh", "coef")[:, 0].copy()
        most = MOST_CORNER_STOPS // max(len(self.lags), 1)
        rtol = self.problem.settings.options.rtol
        for _ in range(RETRACES):
            times = corners.crossings(self._read_corners, nodes, most)
            if not len(times):
                break
            stops = np.append(first_nodes[:-1], corners.stops(times, first_nodes, self.lags, rtol))
            if len(stops) > w.work.mesh.room:
                self.report[0, jobs.STATUS] = FULL
                return False
            order = stops.argsort()
            pinned = order < len(pins)
            w.write("stops", count=len(stops), time=stops[order], pinned=pinned)
            w.arrays["stops", "pin"][np.flatnonzero(pinned)] = pins
            w.work.accuracy.rounds = 1
            self._attempt(jobs.RETRACE, NO_TIMES, self.no_values, NO_GRADIENTS)
            if not self.solved:
                return False
            nodes = self.nodes()
        self.corners_met = True
        return True

    def _missed_a_window(self) -> bool:
        peak = np.maximum.accumulate(abs(self.steps("mesh", "coef")[:, 0]))
        tolerance = self.problem.settings.options.rtol * peak
        return corners.missed_window(self._read_corners, self._defect, self.nodes(), tolerance)

    def _defect(self, times: np.ndarray) -> np.ndarray:
        """How far the solution's slope is from f, (n, states)."""
        slopes = np.empty((len(times), 1, self.plan.states))
        self._attempt(jobs.SOLVE_SLOPES, times, slopes, NO_GRADIENTS)
        rates = np.empty_like(slopes)
        self.machine.read(jobs.EVALUATE, times, self._arguments(times), rates)
        return abs(rates - slopes)[:, 0]

    def _read_corners(self, times: np.ndarray) -> np.ndarray:
        return self.machine.read_corners(self._arguments(times))

    def _arguments(self, times: np.ndarray) -> np.ndarray:
        """x and its lookups at each time, as one row."""
        problem = self.problem
        s = (times[:, None] - [0, *self.lags]).ravel()
        z = np.empty((len(s), 1, self.plan.states))
        self._attempt(jobs.SOLVE, s, z, NO_GRADIENTS)
        early = s < problem.start
        z[early] = evaluate(problem.history_table, np.asarray(problem.history_coef), s[early])
        return z.reshape(len(times), -1)

    def nodes(self) -> np.ndarray:
        """The ends of the steps."""
        return np.append(self.steps("mesh", "left"), self.problem.end)

    def steps(self, part: str, name: str) -> np.ndarray:
        """One of the engine's arrays, for each step, with the blocks on the last axis but one."""
        if not self.solved:
            self.run(jobs.SOLVE, NO_TIMES, self.no_values)
        mesh = self.machine.spaces[0].work.mesh
        arrays = [w.arrays[part, name][mesh.first : mesh.count] for w in self.machine.spaces]
        return arrays[0] if arrays[0].ndim == 1 else self.plan.joined(np.stack(arrays, -2))
