"""Orders of convergence with a delay that is off the grid, against the method of steps."""

import math

import numpy as np
import pytest
import sympy
import torch
from reference import leaf
from scipy.integrate import solve_ivp

import nddekit as nk

TAU, END = 0.937, 2.6
DENSE = np.linspace(0, END, 301)


@nk.equation
def model(t, x, tau=TAU):
    return -x(t) * x(t - tau) + sympy.sin(t)


def method_of_steps(tau):
    stretches = [lambda s: np.ones(1)]
    for k in range(3):
        past = stretches[-1]
        stretch = solve_ivp(
            lambda t, x, past=past: -x * past(t - tau) + math.sin(t),
            (k * tau, (k + 1) * tau),
            past(k * tau),
            "DOP853",
            dense_output=True,
            rtol=1e-13,
            atol=1e-13,
        )
        stretches.append(stretch.sol)
    return np.array([stretches[1 + int(s // tau)](s)[0] for s in DENSE])


@pytest.fixture(scope="module")
def truth():
    shifted = [method_of_steps(TAU + k * 1e-3)[-1] for k in (-2, -1, 1, 2)]
    return method_of_steps(TAU), np.dot([1, -8, 8, -1], shifted) / 12e-3


def orders(truth, steps, options):
    errors = []
    for step in steps:
        tau = leaf(TAU)
        solution = nk.solve(model(tau=tau), 1.0, [0, END], **options(step))
        dense = abs(solution(DENSE)[:, 0].detach().numpy() - truth[0])
        (slope,) = torch.autograd.grad(solution.x[-1, 0], tau)
        errors.append([dense[-1], dense.max(), abs(slope.item() - truth[1])])
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2), ("rk4", 4)])
def test_fixed_steps(truth, method, order):
    steps = np.geomspace(0.04, 0.005, 12)
    measured = orders(truth, steps, lambda dt: {"method": method, "dt": dt})
    assert measured == pytest.approx([order] * 3, abs=0.25)


def test_the_adaptive_method(truth):
    steps = np.geomspace(0.15, 0.04, 12)
    measured = orders(truth, steps, lambda h: {"rtol": 1.0, "max_step": h})
    assert measured[:2] == pytest.approx([5, 5], abs=0.25)
    assert measured[2] > 3.75  # the delay's gradient uses the slope of a quartic


def test_ignoring_breakpoints_spoils_the_order(truth):
    steps = np.geomspace(0.04, 0.005, 12)
    assert orders(truth, steps, lambda dt: {"method": "rk4", "dt": dt, "breakpoints": False})[0] < 3
