"""Planning how to run a recorded field: its cost, its blocks and its script."""

import functools
import math
import types
from typing import Any

import numpy as np

from nddekit.engine.problem import Wiring

from ..compiled.driver import Program
from ..compiled.memory import WORD
from . import Refusal
from .continuity import POLYNOMIAL, ROOTS
from .elementary import FUNCTIONS
from .graph import Graph
from .recording import Recording
from .script import Script
from .translation import Translation

# A field's cost is counted in multiplications of a matrix product, each about 0.05 ns.
STATE_COST = 400  # for the engine's own work on one entry
LIBRARY_COST = 300
ENTRY_COST = 15  # for any other operation
MOST_COST = 3e7  # of one evaluation. Beyond it the overhead of PyTorch no longer matters
MOST_SCALAR_COST = 2e7  # of the part that PyTorch would do with vectors
BLOCK_COST = 1.5e5  # the least that is worth a block of its own
BLOCK_MEMBERS = 8  # a block has a multiple of this
MOST_BLOCKS = 16
STEP_WORDS = 20, 100  # about what the engine keeps of a step: for each state, and besides
FIRST_ROOM = 200  # adaptive steps
MOST_PLANS = 64


def costs(graph: Graph) -> tuple[float, float]:
    """The cost of one evaluation, and the part of that which goes one number at a time."""
    scalar = STATE_COST * graph.result.size
    rest = 0
    for node in graph.nodes:
        if node.operation == "product":
            rest += node.size * node.operands[1].size // node.columns
        elif node.operation in FUNCTIONS and FUNCTIONS[node.operation].scalar:
            scalar += LIBRARY_COST * node.size
        elif not node.fixed:
            rest += ENTRY_COST * node.size
    return scalar + rest, scalar


class Plan:
    """How to run the calls with one signature.

    With fixed steps, the members of a batch that do not interact are solved in `blocks`, which
    suit the processor's cache and can run on threads. The last is filled up with copies.
    """

    def __init__(self, recording: Recording, adaptive: bool, taped: bool) -> None:
        graph = Translation(recording, adaptive).graph()
        self.cost, scalar = costs(graph)
        if self.cost > MOST_COST or scalar > MOST_SCALAR_COST:
            raise Refusal("is too large to gain from compiling")
        self.states = graph.result.size
        self.blocks = 1
        members = math.prod(recording.arguments[1].shape[:-1])
        wanted = min(self.cost // BLOCK_COST, MOST_BLOCKS)
        if wanted > 1 and not adaptive:
            even = 2 ** int(math.log2(wanted))
            kept = BLOCK_MEMBERS * math.ceil(members / even / BLOCK_MEMBERS)
            if kept < members and (block := graph.block(members, kept)):
                graph = block
                self.blocks = math.ceil(members / kept)
        self.graph = graph
        self.polynomial = all(node.operation in POLYNOMIAL for node in graph.nodes)
        self.has_roots = any(node.operation in ROOTS for node in graph.nodes)
        self.script = Script(graph, taped * (1 + adaptive))
        self.step_bytes = WORD * int(np.dot(STEP_WORDS, (self.script.states, 1)))  # in each block
        self.room = FIRST_ROOM  # for adaptive steps; it grows to what solves have needed

        lags = self.script.lags
        self.program = Program(
            function=types.SimpleNamespace(address=0),
            states=self.script.states,
            parameters=self.script.groups,
            wiring=Wiring.of_delays(lags),
            job_start=np.array([0, *range(1 + lags)]),
            entries=np.array([[0, -1, j] for j in range(lags)], int).reshape(lags, 3),
            gauge_kinds=graph.gauge_kinds,
            integrals=[],
        )
        self.learned = [
            i for i, node in enumerate(graph.constants) if (node, 0) in self.script.cotangents
        ]

    def in_blocks(self, array: np.ndarray, copies: bool = True) -> np.ndarray:
        """(..., states) as (..., block, its states) in float64."""
        missing = self.blocks * self.script.states - self.states
        if missing:
            start = array[..., :missing]
            array = np.concatenate([array, start if copies else np.zeros_like(start)], -1)
        return np.ascontiguousarray(array, np.float64).reshape(*array.shape[:-1], self.blocks, -1)

    def joined(self, array: np.ndarray) -> np.ndarray:
        """The reverse of `in_blocks`."""
        return array.reshape(*array.shape[:-2], math.prod(array.shape[-2:]))[..., : self.states]


@functools.lru_cache(maxsize=MOST_PLANS)
def _shelf(*signature: Any) -> list[Plan | str]:
    """Where the plan for a signature is kept, or the reason that there is none."""
    return []


def plan_for(recording: Recording, adaptive: bool, taped: bool) -> Plan:
    """The plan for a recorded call, which is made if no call like it has been seen.

    It is `taped` if a sweep may follow the solve.
    """
    try:
        shelf = _shelf(adaptive, taped, *recording.signature)
    except TypeError:
        raise Refusal("gives an operation an unusual argument") from None
    if not shelf:
        try:
            shelf.append(Plan(recording, adaptive, taped))
        except Refusal as refusal:
            shelf.append(str(refusal))
    if isinstance(shelf[0], str):
        raise Refusal(shelf[0])
    return shelf[0]
