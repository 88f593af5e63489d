"""A narrow bump in the state is not stepped over."""

import functools
import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.integrate import quad

import nddekit as nk

# Each takes NumPy or PyTorch.
BUMPS = {
    "gaussian": lambda m, u: m.exp(-(u**2)),
    "cusp": lambda m, u: m.exp(-abs(u)),
    "window": lambda m, u: m.tanh(u + 1) - m.tanh(u - 1),
    "flat top": lambda m, u: 1 / (1 + u**8),
    "hat": lambda m, u: m.clip(1 - abs(u), 0, None),
    "cap": lambda m, u: m.clip(1 - u * u, 0, None),
}
WIDTH = 1e-4


@functools.cache
def equation(name):
    def body(t, x, total, c=0.5, w=WIDTH):
        return -x(t), 1 + BUMPS[name](np, (x(t - 1) - c) / w) / w

    return nk.equation(body)


def field(name, c):
    def f(t, x, y):
        return torch.stack([-x[0], 1 + BUMPS[name](torch, (y[0] - c) / WIDTH) / WIDTH])

    return nk.DDE(f, 1.0)


@pytest.mark.parametrize("name", BUMPS)
def test_a_state_that_passes_a_bump(name, kind):
    # x = e^-t, so dt = -dx / x.
    for c in np.linspace(0.2, 0.8, 2 if kind == "dde" else 4).tolist():
        area, _ = quad(
            lambda u, c=c: BUMPS[name](np, u) / (c + WIDTH * u), -30, 30, points=[-1, 0, 1]
        )
        model = equation(name)(c=c) if kind == "equation" else field(name, c)
        assert nk.solve(model, [1.0, 1.0], [0, 4]).x[-1, 1].item() == approx(5 + area, rel=1e-4)


def ramp(m, u):
    return m.clip(u, 0, None)


# Windows of the height 1 and the half-width w around d = 0, in which no argument shows that scale.
WINDOWS = {
    "hat": lambda m, d, w: ramp(m, w - abs(d)) / w,
    "three ramps": lambda m, d, w: (ramp(m, d + w) - 2 * ramp(m, d) + ramp(m, d - w)) / w,
    "two clamps": lambda m, d, w: (m.clip(d, -w, 0) + w - m.clip(d, 0, w)) / w,
    "cap": lambda m, d, w: ramp(m, w * w - d * d) / w**2,
    "product": lambda m, d, w: ramp(m, w + d) * ramp(m, w - d) / w**2,
    "where": lambda m, d, w: m.where((d > -w) & (d < w), 1 - (d / w) ** 2, 0 * d),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize(("c", "w"), [(0.23, 1e-2), (0.5, 1e-2), (0.71, 1e-4)])
def test_a_state_that_passes_a_window_of_ramps(name, c, w, each_backend):
    centre = torch.tensor(c, dtype=torch.float64, requires_grad=True)

    def f(t, x, y):
        return torch.stack([-x[0], 1 + WINDOWS[name](torch, y[0] - centre, w) / w])

    def moment(n):
        return quad(lambda u: WINDOWS[name](np, w * u, w) / (c + w * u) ** n, -1, 1, points=[0])[0]

    total = nk.solve(nk.DDE(f, 1.0), [1.0, 1.0], [0, 4]).x[-1, 1]
    assert total.item() == approx(5 + moment(1), rel=1e-4)
    assert torch.autograd.grad(total, centre)[0].item() == approx(-moment(2), rel=1e-2)


def test_a_corner_to_which_the_error_estimate_is_blind():
    c, w, height = 0.4477378056085357, 0.043275484811873904, 1.7906591442303808

    def f(t, x, y):
        return torch.stack([-x[0], 1 + height * WINDOWS["hat"](torch, y[0] - c, w) / w])

    area, _ = quad(lambda u: (1 - abs(u)) / (c + w * u), -1, 1, points=[0])
    total = nk.solve(nk.DDE(f, 1.0), [1.0, 1.0], [0, 4]).x[-1, 1].item()
    assert total == approx(5 + height * area, rel=1e-4)


def test_ramps_that_make_no_window_stay_compiled():
    model = nk.DDE(lambda t, x, y: x.relu() - 2 * y.clamp(-0.5, 0.5) - x.abs() * x, 1.0)
    assert nk.solve(model, torch.randn(20), [0, 20]).compiled


def test_a_bump_that_is_steep_only_later(each_backend):
    # x = t, which starts in one of the bumps.
    def f(t, x):
        bumps = torch.exp(-((torch.sin(x[0]) / 1e-3) ** 2))
        return torch.stack([torch.ones_like(bumps), 1 + 1e3 * bumps])

    total = nk.solve(nk.DDE(f), [0.0, 1.0], [0, 7]).x[-1, 1].item()
    assert total == approx(8 + 2.5 * math.sqrt(math.pi), rel=1e-5)


def test_a_window_that_a_network_makes(each_backend):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 2))
    values = [[[1e4, 0], [1e4, 0]], [-6129, -6131], [[0, 0], [1e4, -1e4]], [1, 1]]
    for weight, value in zip(net.double().parameters(), values, strict=True):
        weight.data = torch.tensor(value).double()
    x = nk.solve(nk.DDE(lambda t, x: net(x)), [0.1, 1.0], [0, 2]).x
    assert x[-1].tolist() == approx([2.1, 7], rel=1e-5)


@pytest.mark.parametrize(
    "bend", [lambda x: torch.tanh(1e9 * (x - 1)), lambda x: (1 - x * x).relu()]
)
def test_steps_do_not_close_in_on_the_rounding_of_float32(bend, each_backend):
    model = nk.DDE(lambda t, x: 2 + bend(x))
    solution = nk.solve(model, torch.tensor([0.1, 0.4]), [0, 2])
    fine = nk.solve(model, torch.tensor([0.1, 0.4]).double(), [0, 2], method="rk4", dt=2e-3)
    assert solution.steps < 400
    assert solution.x[-1].tolist() == approx(fine.x[-1].tolist(), rel=1e-3)
