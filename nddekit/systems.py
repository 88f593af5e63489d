"""Ready-made equations, with their sources."""

from typing import Any

import sympy

from nddekit.models.equation import equation


@equation
def logistic(t: Any, x: Any, r: Any = 1.0, a: Any = 1.0, tau: Any = 1.0) -> Any:
    """Growth that is checked by an earlier population. It oscillates for ever if r τ > π/2.

    Hutchinson, *Circular causal systems in ecology* (1948).
    """
    return r * x(t) * (1 - a * x(t - tau))


@equation
def decay(t: Any, x: Any, a: Any = -2.0, b: Any = -2.0, tau: Any = 1.0) -> Any:
    """Linear decay with a delayed term.

    The second experiment of Stephany et al., *Learning the Delay in Delay Differential Equations*.
    """
    return a * x(t) + b * x(t - tau)


@equation
def mackey_glass(
    t: Any, x: Any, beta: Any = 0.2, gamma: Any = 0.1, n: Any = 10.0, tau: Any = 17.0
) -> Any:
    """The production of blood cells. It is chaotic at the default values.

    Mackey and Glass, *Oscillation and chaos in physiological control systems* (1977).
    """
    return beta * x(t - tau) / (1 + x(t - tau) ** n) - gamma * x(t)


@equation
def planar_tanh(
    t: Any,
    x: Any,
    y: Any,
    a11: Any = -1.0,
    a12: Any = 1.0,
    a21: Any = -1.0,
    a22: Any = -1.0,
    tau: Any = 0.5,
) -> Any:
    """v' = A tanh(v(t) + v(t - τ)) in the plane.

    Zhu, Guo and Lin, *Neural Delay Differential Equations* (2021), with the matrix of Holt, Qian
    and van der Schaar, *Neural Laplace* (2022).
    """
    u, v = sympy.tanh(x(t) + x(t - tau)), sympy.tanh(y(t) + y(t - tau))
    return a11 * u + a12 * v, a21 * u + a22 * v


@equation
def blowflies(
    t: Any, N: Any, P: Any = 8.0, N0: Any = 450.0, delta: Any = 0.19, tau: Any = 14.8
) -> Any:
    """Adult flies that hatch from eggs laid τ days before.

    Gurney, Blythe and Nisbet, *Nicholson's blowflies revisited* (1980).
    """
    return P * N(t - tau) * sympy.exp(-N(t - tau) / N0) - delta * N(t)


@equation
def el_nino(t: Any, T: Any, alpha: Any = 0.75, tau: Any = 6.0) -> Any:
    """The sea's temperature anomaly, pushed back by a wave that has crossed the Pacific.

    Suarez and Schopf, *A delayed action oscillator for ENSO* (1988).
    """
    return T(t) - T(t) ** 3 - alpha * T(t - tau)


@equation
def sir(
    t: Any,
    S: Any,
    I: Any,  # noqa: E741
    R: Any,
    beta: Any = 0.5,
    gamma: Any = 0.1,
    tau: Any = 4.0,
) -> Any:
    """An epidemic in fractions of a population, with a latent period in its transmission.

    The delayed incidence of Cooke, *Stability analysis for a vector disease model* (1979).
    """
    infections = beta * S(t) * I(t - tau)
    return -infections, infections - gamma * I(t), gamma * I(t)
