"""The linear equation of small disturbances, and its characteristic matrix."""

from dataclasses import dataclass

import numpy as np

# A matrix counts as singular if changing its terms by one part in this many could make it so.
SINGULAR = 1e13


@dataclass(frozen=True)
class Linearisation:
    """A batch of B equations u'(t) = Σ A_k u(t - τ_k).

    A disturbance can go like exp(z t) where the matrix Δ(z) = z I - Σ A_k exp(-z τ_k) is singular.

    Attributes
    ----------
    A : (B, K, d, d)
    lags : (B, K)
        The first is 0, for the present state.
    """

    A: np.ndarray
    lags: np.ndarray

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, members: np.ndarray | slice | list[int]) -> "Linearisation":
        return Linearisation(self.A[members], self.lags[members])

    @property
    def d(self) -> int:
        """The number of states."""
        return self.A.shape[-1]

    @property
    def finite(self) -> np.ndarray:
        """Which members exist, shape (B,)."""
        return np.isfinite(self.A).all(axis=(1, 2, 3)) & np.isfinite(self.lags).all(axis=1)

    def terms(self, z: np.ndarray) -> np.ndarray:
        """Each A_k exp(-z τ_k), with one z for each member."""
        return self.A * np.exp(-z[:, None] * self.lags)[..., None, None]

    def matrix(self, z: np.ndarray) -> np.ndarray:
        """Δ(z), shape (B, d, d)."""
        return z[:, None, None] * np.eye(self.d) - self.terms(z).sum(axis=1)

    def slope(self, z: np.ndarray) -> np.ndarray:
        """The derivative of Δ with respect to z."""
        return np.eye(self.d) + np.einsum("bk,bkpq->bpq", self.lags, self.terms(z))

    def only(self, kept: np.ndarray) -> "Linearisation":
        """The equations with just the terms marked in `kept`, of shape (K,) or (B, K)."""
        return Linearisation(self.A * kept[..., None, None], self.lags * kept)

    def remembered(self) -> np.ndarray:
        """The states whose past is read. Only these need a history."""
        return np.flatnonzero(self.A[:, 1:].any(axis=(0, 1, 2)))

    def has_zero_root(self) -> np.ndarray:
        """Whether Δ(0) is singular but for rounding, shape (B,)."""
        return invert(self.A.sum(axis=1), abs(self.A).sum(axis=1))[1]


@np.errstate(all="ignore")
def invert(matrices: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverses (B, d, d), and which of the matrices are singular, and so have none.

    `sizes` says how large the terms were that each entry is the sum of. Judged against those,
    being singular does not depend on the units of the states or of time.
    """
    singular = ~np.isfinite(np.linalg.slogdet(matrices).logabsdet)
    identity = np.eye(matrices.shape[-1])
    inverses = np.linalg.inv(np.where(singular[:, None, None], identity, matrices))
    condition = np.einsum("bpq,bqp->bp", abs(inverses), sizes).max(axis=1)
    return inverses, singular | ~(condition < SINGULAR)
