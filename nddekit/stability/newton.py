"""From a guess to an equilibrium. No test here depends on the units of a state or of time."""

import numpy as np

from .characteristic import invert
from .family import Family

MAX_ITERATIONS = 80  # far from its root a quadratic halves the guess, and 1e12 is 40 halvings
PATIENCE = 6  # iterations in a row that do not lower f, after which a guess is given up
CANCELLED = 1e-11  # a step that leaves less than this of a state was meant to leave 0
SHIFT = 1e-7  # of a singular Jacobian, relative to its rates; see `inverse_jacobian`
BESIDE = 1 + 1e-8  # a point so much further out is clear of a pole that x might sit on
AT_REST = 64  # rounding errors that f may come to: at a double root Newton's method gets no closer
UNDERFLOW = 1e-290


@np.errstate(all="ignore")
def newton(
    family: Family,
    guesses: np.ndarray,
    theta: np.ndarray,
    iterations: int = MAX_ITERATIONS,
    per_head: bool = False,
) -> np.ndarray:
    """The equilibrium to which Newton's method takes each guess (B, d), or NaN.

    With `per_head` it is applied to f / x, and so is not drawn to where one more state is 0.
    """
    x = guesses.astype(float)
    theta = np.broadcast_to(theta, (len(x), theta.shape[1]))
    live = np.arange(len(x))
    lowest = np.full(len(x), np.inf)
    scale = family.noise(x, theta)
    scale[scale == 0] = np.inf
    idle = np.zeros(len(x), dtype=int)
    for _ in range(iterations):
        f = family.f(x[live], theta[live])
        noise = family.noise(x[live], theta[live])
        # A row that is down to its rounding error would only shake the other states.
        f[abs(f) <= noise] = 0
        # Each row is compared with its own size at the guess.
        residual = np.nan_to_num(abs(f) / scale[live]).max(axis=1)
        idle[live] = np.where(residual < 0.7 * lowest[live], 0, idle[live] + 1)
        lowest[live] = np.minimum(lowest[live], residual)
        moving = f.any(axis=1) & np.isfinite(f).all(axis=1) & (idle[live] < PATIENCE)
        live = live[moving]
        if not len(live):
            break
        A = family.A(x[live], theta[live])
        if per_head:
            rates = np.where(x[live] == 0, 0, f[moving] / x[live])
            A[:, 0] -= rates[:, None] * np.eye(family.d)
        inverse = inverse_jacobian(A)
        after = x[live] - np.einsum("bpq,bq->bp", inverse, f[moving])
        error = np.einsum("bpq,bq->bp", abs(inverse), noise[moving])
        x[live] = np.where(abs(after) <= CANCELLED * abs(x[live]) + error, 0, after)
    return np.where(at_rest(family, x, theta)[:, None], x + 0.0, np.nan)


@np.errstate(all="ignore")
def at_rest(family: Family, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Whether each x is an equilibrium: f is 0 but for rounding, and not by having levelled off.

    Far out, x exp(-x) and 1 - tanh(x) both round to 0, and neither has a root there.
    """
    noise = family.noise(BESIDE * x, theta)
    balanced = (abs(family.f(x, theta)) <= AT_REST * noise).all(axis=1)
    strength = abs(family.A(BESIDE * x, theta)).sum(axis=1)
    # How much f responds to doubling x. A state at 0 has no size, so any response to it will do.
    response = np.einsum("bpq,bq->bp", strength, np.where(x == 0, 1e100, abs(x)))
    level = (response < 1e3 * noise).any(axis=1) | (response < UNDERFLOW).all(axis=1)
    return balanced & (~level | ~x.any(axis=1)) & np.isfinite(x).all(axis=1)


def on_a_line(family: Family, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Whether each equilibrium is one of a continuum, as where a quantity is conserved."""
    theta = np.broadcast_to(theta, (len(x), theta.shape[1]))
    system = family.linearise(x, theta)
    answer = system.finite & system.has_zero_root()
    suspects = np.flatnonzero(answer)
    if not len(suspects):
        return answer
    rates, modes = np.linalg.eig(system.static[suspects].sum(axis=1))
    along = modes[np.arange(len(suspects)), :, abs(rates).argmin(axis=1)].real
    x = x[suspects]
    # Step along the direction in which f does not change, and see whether Newton's method returns.
    # The step changes each state that it moves by a tenth or more. States at 0 have no size to go
    # by, so from those both a short and a long step are tried.
    moves = abs(along) > 1e-9
    tenth = 0.1 * abs(np.divide(x, along, out=np.zeros_like(x), where=moves)).max(axis=1)
    for from_zero in (1.0, 1e12):
        length = np.where(tenth > 0, tenth, from_zero)
        landed = newton(family, x + length[:, None] * along, theta[suspects])
        stayed = np.linalg.norm(landed - x, axis=1) > length / 3
        answer[suspects] &= stayed & family.linearise(landed, theta[suspects]).has_zero_root()
    return answer


def inverse_jacobian(A: np.ndarray) -> np.ndarray:
    """The inverse of each Jacobian J = Σ A_k, or of J - εI if J is singular.

    That is one long implicit step of the equation itself, so it keeps a conserved total as it is.
    """
    J = A.sum(axis=1)
    strength = abs(A).sum(axis=1)
    inverse, singular = invert(J, strength)
    if singular.any():
        strength = strength[singular]
        rate = np.sqrt((strength * strength.mT).max(axis=(1, 2)))
        shift = SHIFT * rate[:, None, None] * np.eye(J.shape[-1])
        shifted, hopeless = invert(J[singular] - shift, strength)
        inverse[singular] = np.where(hopeless[:, None, None], np.nan, shifted)
    return inverse
