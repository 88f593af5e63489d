"""Ready-made equations, with their sources."""

import sympy
from sympy import Expr

from nddekit.models.definition import equation
from nddekit.models.tracing import Signal


@equation
def logistic(t: Expr, x: Signal, r: float = 1.0, a: float = 1.0, tau: float = 1.0) -> Expr:
    """Growth that is checked by an earlier population. It oscillates for ever if r τ > π/2.

    Hutchinson, *Circular causal systems in ecology* (1948).
    """
    return r * x(t) * (1 - a * x(t - tau))


@equation
def decay(t: Expr, x: Signal, a: float = -2.0, b: float = -2.0, tau: float = 1.0) -> Expr:
    """Linear decay with a delayed term.

    The second experiment of Stephany et al., *Learning the Delay in Delay Differential Equations*.
    """
    return a * x(t) + b * x(t - tau)


@equation
def mackey_glass(
    t: Expr, x: Signal, beta: float = 0.2, gamma: float = 0.1, n: float = 10.0, tau: float = 17.0
) -> Expr:
    """The production of blood cells. It is chaotic at the default values.

    Mackey and Glass, *Oscillation and chaos in physiological control systems* (1977).
    """
    return beta * x(t - tau) / (1 + x(t - tau) ** n) - gamma * x(t)


@equation
def planar_tanh(
    t: Expr,
    x: Signal,
    y: Signal,
    a11: float = -1.0,
    a12: float = 1.0,
    a21: float = -1.0,
    a22: float = -1.0,
    tau: float = 0.5,
) -> tuple[Expr, Expr]:
    """v' = A tanh(v(t) + v(t - τ)) in the plane.

    Zhu, Guo and Lin, *Neural Delay Differential Equations* (2021), with the matrix of Holt, Qian
    and van der Schaar, *Neural Laplace* (2022).
    """
    u = sympy.tanh(x(t) + x(t - tau))
    v = sympy.tanh(y(t) + y(t - tau))
    return a11 * u + a12 * v, a21 * u + a22 * v


@equation
def blowflies(
    t: Expr, N: Signal, P: float = 8.0, N0: float = 450.0, delta: float = 0.19, tau: float = 14.8
) -> Expr:
    """Adult flies that hatch from eggs laid τ days before.

    Gurney, Blythe and Nisbet, *Nicholson's blowflies revisited* (1980).
    """
    return P * N(t - tau) * sympy.exp(-N(t - tau) / N0) - delta * N(t)


@equation
def el_nino(t: Expr, T: Signal, alpha: float = 0.75, tau: float = 6.0) -> Expr:
    """The sea's temperature anomaly, pushed back by a wave that has crossed the Pacific.

    Suarez and Schopf, *A delayed action oscillator for ENSO* (1988).
    """
    return T(t) - T(t) ** 3 - alpha * T(t - tau)


@equation
def sir(
    t: Expr,
    S: Signal,
    I: Signal,  # noqa: E741
    R: Signal,
    beta: float = 0.5,
    gamma: float = 0.1,
    tau: float = 4.0,
) -> tuple[Expr, Expr, Expr]:
    """An epidemic in fractions of a population, with a latent period in its transmission.

    The delayed incidence of Cooke, *Stability analysis for a vector disease model* (1979).
    """
    infections = beta * S(t) * I(t - tau)
    return -infections, infections - gamma * I(t), gamma * I(t)
