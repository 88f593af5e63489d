"""The opening of a record as its own history."""

import numpy as np

from nddekit.engine.mesh import SMOOTH
from nddekit.models.pieces import Past

from .data import Record
from .pasts import values_before

MOST_PIECES = 60
# From four neighbouring coefficients of a cubic B-spline to the terms 1, θ, θ², θ³ of a piece.
B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


class Spline:
    """A cubic spline through the data up to t0, whose K coefficients are fitted with the rest.

    Treating noisy data as an exact history would bias the estimates and shrink their errors.

    Attributes
    ----------
    guess, sizes : (K,)
        The coefficients that follow the data alone, and the spread of the state that each shapes.
    """

    def __init__(
        self, record: Record, direct: list[int | None], states: tuple[str, ...], pace: float
    ) -> None:
        begin = record.t[0]
        length = record.t0 - begin
        most = np.sum(record.t <= record.t0) // 2  # two samples to a piece
        pieces = int(np.clip(min(np.ceil(2 * length / pace), most), 1, MOST_PIECES))

        # One more piece goes in front, on which the first value holds.
        self.knots = np.append(begin - length, np.linspace(begin, record.t0, pieces + 1))
        self.basis = np.zeros((1 + pieces, 4, pieces + 3))
        for i in range(pieces):
            self.basis[1 + i, :, i : i + 4] = B_SPLINE
        self.basis[0, 0] = self.basis[1, 0]

        fine = np.linspace(begin, record.t0, 20 * pieces)
        design = values_before(self._past(self.basis), fine)
        guesses, sizes = [], []
        for k, state in enumerate(states):
            y = record.y[:, direct.index(k)] if k in direct else record.t * np.nan
            seen = ~np.isnan(y)
            if not seen.any():
                raise ValueError(
                    f"to start from the data, every state must be measured, but {state} is not "
                    f"near t = {begin:g}; give another kind of history, and no segment"
                )
            guesses.append(np.linalg.lstsq(design, np.interp(fine, record.t[seen], y[seen]))[0])
            sizes.append(np.full(pieces + 3, np.std(y[seen]) or abs(y[seen][0]) or 1.0))
        self.guess = np.concatenate(guesses)
        self.sizes = np.concatenate(sizes)

    def _past(self, coef: np.ndarray) -> Past:
        levels = [SMOOTH] * len(coef) + [1]  # the slope jumps where the solution takes over
        return Past.between(self.knots, coef, coef[-1].sum(0), levels)

    def past(self, coefficients: np.ndarray | None, lanes: int) -> Past:
        """From coefficients (B, K), whose derivatives are the last K lanes, or from the guess."""
        count = len(self.guess)
        if coefficients is None:
            seeded = np.zeros((1, lanes, count))
            seeded[:, 0] = self.guess
        else:
            seeded = np.zeros((len(coefficients), lanes, count))
            seeded[:, 0] = coefficients
            seeded[:, -count:] = np.eye(count)
        by_state = seeded.reshape(len(seeded), lanes, -1, self.basis.shape[2])
        return self._past(np.tensordot(self.basis, by_state, (2, 3)))
