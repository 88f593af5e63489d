"""Random small systems, on which independent routes must agree."""

import numpy as np
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import nddekit as nk

quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)
TIMES, WEIGHTS = np.array([0, 0.7, 1.9, 3]), torch.tensor([[1.0, -2.0]]).double()


@nk.equation
def pair(t, x, y, a=1.0, b=1.0, c=1.0, d=1.0, tau=1.0, sigma=1.0, rate=1.0, t0=0.0):
    forcing = d * sympy.cos(3 * rate * (t - t0))
    return (
        rate * (a * sympy.tanh(y(t - tau)) - x(t) + forcing),
        rate * (b * sympy.sin(x(t - sigma)) + c * x(t) * sympy.tanh(y(t - tau))),
    )


def draw(seed):
    """Coefficients, two delays, a history and a start. Some are zero, and some delays tiny."""
    rng = np.random.default_rng(seed)
    values = rng.uniform(-1.5, 1.5, 10) * (rng.random(10) > 0.2)
    values[4:6] = 10 ** rng.uniform(-2.5, 0.5, 2)
    return torch.tensor(values, requires_grad=True)


def compiled(p, rate=1.0, t0=0.0, **options):
    model = pair(
        a=p[0], b=p[1], c=p[2], d=p[3], tau=p[4] / rate, sigma=p[5] / rate, rate=rate, t0=t0
    )
    return (nk.solve(model, p[6:8], t0 + TIMES / rate, x0=p[8:], **options).x * WEIGHTS).sum()


def tensors(p):
    def field(t, now, first, second):
        x = p[0] * first[1].tanh() - now[0] + p[3] * torch.cos(3 * t)
        return torch.stack([x, p[1] * second[0].sin() + p[2] * now[0] * first[1].tanh()])

    return (nk.solve(nk.DDE(field, p[4:6]), p[6:8], TIMES, x0=p[8:]).x * WEIGHTS).sum()


def both(loss, p):
    return np.append(loss.item(), torch.autograd.grad(loss, p)[0])


def close(expected):
    return approx(expected, abs=1e-4 * max(1, abs(expected).max()))


@settings(quick, max_examples=60)
@given(seeds)
def test_the_adjoint_matches_finite_differences(seed):
    p = draw(seed)
    with torch.no_grad():
        shifts = 1e-5 * torch.eye(10).double()
        rises = [compiled(p + h, rtol=1e-12) - compiled(p - h, rtol=1e-12) for h in shifts]
    assert both(compiled(p), p)[1:] == close(np.array(rises) / 2e-5)


@settings(quick, max_examples=6)
@given(seeds)
def test_both_kinds_of_model_agree(seed):
    p = draw(seed)
    assert both(tensors(p), p) == close(both(compiled(p), p))


@settings(quick, max_examples=60)
@given(seeds, st.floats(-6, 6), st.floats(-1e4, 1e4))
def test_shifting_and_rescaling_time_changes_nothing(seed, exponent, shift):
    p, rate = draw(seed), 10**exponent
    assert both(compiled(p, rate, shift / rate), p) == close(both(compiled(p), p))
