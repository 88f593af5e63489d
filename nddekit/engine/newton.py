"""The matrix M of an implicit step: minus the derivative of its defects in its coefficients.

M has a 4 × 4 block for each pair of states, with a row for each node and a column for each power of
u. State r depends on state c through a *coupling*, which is one of three things:

- f_r reads x_c(t);
- f_r reads x_c(α), where the delay is so short that α lies in the step itself;
- f_r reads some value at the time α, and α depends on x_c(t).

The states are put in an order that keeps the blocks near the diagonal, and only those from each
row's first one on are stored. So a chain of many states costs no more for each than a short one.
Elimination exchanges no rows, which makes it independent of the states' units. Should a pivot come
near zero, the iteration fails to converge, and the step is shortened.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import reading, reading_rate
from .mesh import TERMS, position, powers, rates
from .methods import NODES
from .primitives import Bank, Floats, Ints, Weights, inline, sized

if TYPE_CHECKING:
    from .work import Work

SIDE = 4  # of a block

# The columns of `Newton.coupling`. ENTRY is one of the Jacobian of f, and Z_ROW and Z_COLUMN say
# which entry of z it belongs to. TIME_ENTRY is one of the Jacobian of α, or DIRECT.
# READER and READ are the ranks of the two states.
ENTRY, Z_ROW, Z_COLUMN, TIME_ENTRY, READER, READ, COLUMNS = range(7)
DIRECT = -1


class Newton:
    """M, and then its factors. `backends.compiled.sparsity` plans where its blocks go."""

    coupling: Ints = sized("couplings", COLUMNS)
    state: Ints = sized("ranks")  # the one that has this rank in the order
    first: Ints = sized("ranks")  # the first block of this row, and of this column
    base: Ints = sized("ranks")  # see `at`
    blocks: Floats = sized("blocks", SIDE, SIDE)
    spare: Floats = sized(SIDE, SIDE)
    first_change: float  # of the last iteration that had two passes
    second_change: float


@inline
def at(newton: Newton, r: int, c: int) -> int:
    """Where the block in row r and column c is. Each lies beside its mirror image."""
    return newton.base[max(r, c)] + 2 * min(r, c) + (r < c)


@inline
def strength(w: Work, slot: int, k: int) -> float:
    """The derivative of f through coupling k, in the evaluation that the slot holds."""
    coupling = w.newton.coupling[k]
    value = w.field.derivative(slot, coupling[ENTRY])
    if coupling[TIME_ENTRY] != DIRECT:
        slope = slope_read(w, slot, coupling[Z_ROW] - 1, coupling[Z_COLUMN])
        value *= slope * w.field.derivative(slot, coupling[TIME_ENTRY])
    return value if math.isfinite(value) else 0.0  # as for √x at 0, which the iteration must bear


def slope_read(w: Work, slot: int, j: int, column: int) -> float:
    """The derivative in α_j of one value that lookup j read."""
    piece = w.lookups.read[slot, j]
    weights = reading_rate(w, j, piece, position(w.mesh, piece, w.lookups.at[slot, j]))
    slope = 0.0
    for term in range(TERMS):
        slope += weights[term] * w.mesh.coef[piece, term, column]
    return slope


@inline
def is_delayed(w: Work, k: int) -> bool:
    """Whether coupling k reads the state at α, and not at t."""
    return w.newton.coupling[k, Z_ROW] > 0 and w.newton.coupling[k, TIME_ENTRY] == DIRECT


def factor_matrix(w: Work, n: int, slot: int, transposed: bool) -> None:
    """Make M or its transpose for step n, whose nodes follow this slot, and factor it."""
    newton = w.newton
    h = w.mesh.width[n]
    for number in range(newton.blocks.size):
        newton.blocks.flat[number] = 0.0
    for r in range(w.rows.states):
        block = newton.blocks[at(newton, r, r)]
        for i in range(1, TERMS):
            add_to_row(block, i, h, rates(w.mesh, n, NODES[i]), transposed)
    for k in range(len(newton.coupling)):
        r = newton.coupling[k, READER]
        c = newton.coupling[k, READ]
        block = newton.blocks[at(newton, c, r) if transposed else at(newton, r, c)]
        for i in range(1, TERMS):
            weights = powers(NODES[i])
            if is_delayed(w, k):
                j = newton.coupling[k, Z_ROW] - 1
                if w.lookups.read[slot + i, j] != n:
                    continue
                weights = reading(w, j, n, position(w.mesh, n, w.lookups.at[slot + i, j]))
            add_to_row(block, i, -h * strength(w, slot + i, k), weights, transposed)
    eliminate(newton)


@inline
def add_to_row(block: Floats, i: int, factor: float, weights: Weights, transposed: bool) -> None:
    """Add to node i's row of a block the weights of u to u⁴, times a factor."""
    for term in range(SIDE):
        if transposed:
            block[term, i - 1] += factor * weights[1 + term]
        else:
            block[i - 1, term] += factor * weights[1 + term]


def eliminate(newton: Newton) -> None:
    """Replace the blocks with L and U, where L has a unit diagonal and that of U is inverted."""
    blocks = newton.blocks
    for r in range(len(newton.state)):
        for c in range(newton.first[r], r):
            lower = blocks[at(newton, r, c)]
            upper = blocks[at(newton, c, r)]
            for k in range(max(newton.first[r], newton.first[c]), c):
                subtract_product(lower, blocks[at(newton, r, k)], blocks[at(newton, k, c)])
                subtract_product(upper, blocks[at(newton, c, k)], blocks[at(newton, k, r)])
            for number in range(lower.size):
                newton.spare.flat[number] = -lower.flat[number]
                lower.flat[number] = 0.0
            subtract_product(lower, newton.spare, blocks[at(newton, c, c)])
            subtract_product(blocks[at(newton, r, r)], lower, upper)
        invert(blocks[at(newton, r, r)])


def solve_matrix(w: Work, bank: Bank) -> None:
    """Multiply rows 1 to 4 of the bank by the inverse of the factored matrix, in every lane."""
    newton = w.newton
    blocks = newton.blocks
    states = w.rows.states
    for lane in range(0, bank.shape[1], states):
        for r in range(states):
            own = lane + newton.state[r]
            for c in range(newton.first[r], r):
                subtract_image(bank, own, blocks[at(newton, r, c)], lane + newton.state[c])
        for c in range(states - 1, -1, -1):
            own = lane + newton.state[c]
            solved = image(blocks[at(newton, c, c)], bank, own)
            for i in range(SIDE):
                bank[1 + i, own] = solved[i]
            for r in range(newton.first[c], c):
                subtract_image(bank, lane + newton.state[r], blocks[at(newton, r, c)], own)


@inline
def dot(u: Weights, v: Weights) -> float:
    """The product of a block's row and a column."""
    return (u[0] * v[0] + u[1] * v[1]) + (u[2] * v[2] + u[3] * v[3])


@inline
def row_of(a: Floats, i: int) -> Weights:
    """Row i of a block. A copy can stay in the processor while others are written."""
    return (a[i, 0], a[i, 1], a[i, 2], a[i, 3])


@inline
def column_of(a: Floats, j: int) -> Weights:
    """The same for column j."""
    return (a[0, j], a[1, j], a[2, j], a[3, j])


@inline
def image(a: Floats, bank: Bank, column: int) -> Weights:
    """A block, times rows 1 to 4 of a column."""
    v = (bank[1, column], bank[2, column], bank[3, column], bank[4, column])
    return (dot(row_of(a, 0), v), dot(row_of(a, 1), v), dot(row_of(a, 2), v), dot(row_of(a, 3), v))


@inline
def subtract_image(bank: Bank, target: int, a: Floats, column: int) -> None:
    """The target column -= that product."""
    found = image(a, bank, column)
    for i in range(SIDE):
        bank[1 + i, target] -= found[i]


def subtract_product(out: Floats, a: Floats, b: Floats) -> None:
    """out -= a b, for blocks."""
    columns = (column_of(b, 0), column_of(b, 1), column_of(b, 2), column_of(b, 3))
    for i in range(SIDE):
        row = row_of(a, i)
        for j in range(SIDE):
            out[i, j] -= dot(row, columns[j])


def invert(a: Floats) -> None:
    """Invert a block in place, by Gauss-Jordan elimination."""
    for k in range(SIDE):
        reciprocal = 1.0 / a[k, k]
        a[k, k] = 1.0
        for j in range(SIDE):
            a[k, j] *= reciprocal
        for i in range(SIDE):
            if i != k:
                multiple = a[i, k]
                a[i, k] = 0.0
                for j in range(SIDE):
                    a[i, j] -= multiple * a[k, j]
