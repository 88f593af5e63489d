"""The methods of `engine.primitives.Rows`, as loops for Numba.

With d states, lane q of a row is its columns q d to (q + 1) d. The tensor backend borrows `mix` and
`unmix` for its short rows, and gives them None for `rows`.
"""

import math

import numpy as np

from nddekit.engine.primitives import Bank, Rows, Weights

from . import vectors


def mix(rows: Rows, out: Bank, i: int, weights: Weights, bank: Bank, n: int) -> None:
    if rows is not None and out.shape[1] >= vectors.LONG:
        vectors.mix(out[i], weights, bank, n)
        return
    column = 0
    while True:  # rows are never empty, and LLVM's set-up for a vector loop would dominate
        total = weights[0] * bank[0, column]
        for r in range(1, n):
            total += weights[r] * bank[r, column]
        out[i, column] = total
        column += 1
        if column == out.shape[1]:
            break


def unmix(rows: Rows, bank: Bank, n: int, weights: Weights, given: Bank, i: int) -> None:
    if rows is not None and given.shape[1] >= vectors.LONG:
        vectors.unmix(bank, n, weights, given[i])
        return
    for column in range(given.shape[1]):
        value = given[i, column]
        for r in range(n):
            bank[r, column] += weights[r] * value


def product(rows: Rows, out: Bank, matrix: np.ndarray, bank: Bank) -> None:
    for i in range(matrix.shape[0]):
        rows.mix(out, i, matrix[i], bank, matrix.shape[1])


def put(rows: Rows, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
    for column in range(min(out.shape[1], bank.shape[1])):
        out[i, column] = factor * bank[r, column]


def add(rows: Rows, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
    for column in range(out.shape[1]):
        out[i, column] += factor * bank[r, column]


def clear(rows: Rows, bank: Bank) -> None:
    for entry in range(bank.size):
        bank.flat[entry] = 0.0


def discard(rows: Rows, banks: Bank, piece: int) -> None:
    rows.clear(banks[piece])


def largest(rows: Rows, bank: Bank, n: int) -> float:
    most = 0.0
    for r in range(n):
        for column in range(rows.states):
            size = abs(bank[r, column])
            if size > most or math.isnan(size):
                most = size
    return most


def seed(rows: Rows, out: Bank, weights: Weights, bank: Bank) -> None:
    if rows.states >= vectors.LONG:
        vectors.unmix(out[:, rows.states :], len(weights), weights, bank[0])
        return
    for column in range(rows.states):
        for r in range(len(weights)):
            out[r, rows.states + column] += weights[r] * bank[0, column]


def entries(rows: Rows) -> range:
    return range(rows.states)


def second_lane(rows: Rows, i: int) -> int:
    return rows.states + i


def larger(rows: Rows, a: float, b: float) -> float:
    return max(a, b)


def smaller(rows: Rows, a: float, b: float) -> float:
    return min(a, b)


def worst(rows: Rows, value: float) -> float:
    return value
