"""Equations whose stability is known in closed form."""

import inspect
import math

import mpmath
import numpy as np
import pytest
import sympy
from scipy.special import lambertw

import nddekit as nk

RANDOM = np.random.default_rng(0).normal(size=(40, 40)) / 40**0.5


def lambert_roots(a, b, tau, count):
    """Of x' = a x + b x(t - tau), rightmost first."""
    branches = range(-count - 1, count + 2)
    z = b * tau * np.exp(-a * tau)
    roots = a + np.array([complex(mpmath.lambertw(z, k)) for k in branches]) / tau
    return roots[np.argsort(-roots.real)][:count]


def assert_same_roots(found, expected, tolerance=1e-10):
    assert len(found) >= len(expected)
    for root in expected:
        assert abs(found - root).min() <= tolerance * max(1, abs(root))
    assert (np.diff(found.real) <= 0).all()
    assert found.real.min() == pytest.approx(expected.real.min(), rel=1e-9, abs=1e-9)


def threshold(a, b):
    """Of x' = a x + b x(t - tau), for b < -|a|."""
    return math.acos(-a / b) / math.sqrt(b * b - a * a)


@nk.equation
def two_delays(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -a * x(t - tau1) - b * x(t - tau2)


@nk.equation
def predation(t, x, y, tau=1.0, k=1000.0):
    return x(t) * (1 - x(t - tau) / k - y(t)), y(t) * (2 * x(t) / k - 1)


def network(W):
    """x' = -x + tanh(W x(t - tau)), whose modes at the origin are the eigenvalues of W."""

    def rhs(t, *rest):
        *x, tau = rest
        heard = W @ [y(t - tau) for y in x]
        return [sympy.tanh(total) - y(t) for y, total in zip(x, heard, strict=True)]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [inspect.Parameter(name, kind) for name in ["t", *(f"x{i}" for i in range(len(W)))]]
    rhs.__signature__ = inspect.Signature([*names, inspect.Parameter("tau", kind, default=1.0)])
    return nk.equation(rhs)()


def network_roots(W, tau):
    modes = np.linalg.eigvals(W)
    roots = np.ravel([lambertw(modes * tau * np.exp(tau), k) / tau - 1 for k in range(-4, 5)])
    return roots[np.argsort(-roots.real)]


@nk.equation
def hunting(t, prey, predator, tau=0.4, u=1.0, v=1.0, rate=1.0):
    """The delay also moves the equilibrium. u, v and rate only change the units."""
    born = 0.8 * sympy.exp(-0.1 * rate * tau) * prey(t - tau) / u * predator(t - tau)
    grown = prey(t) * (1 - prey(t) / (3 * u) - predator(t) / v)
    return rate * grown, rate * (born - predator(t))


@nk.equation
def allee(t, x, harvest=0.0, tau=1.0):
    """Without harvest, both 0 and 3 are stable without delay."""
    return x(t) * ((x(t) - 1) * (3 - x(t - tau)) - harvest)
