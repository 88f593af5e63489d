"""Corners whose two sides are equal for a while, exactly or but for rounding."""

import numpy as np
import pytest
import torch
from pytest import approx

import nddekit as nk

# Terms that are zero for as long as y = 3 x and x + y + z = 1
TIES = {
    "a total": lambda x, y, z: np.maximum(1 - x - y - z, 0),
    "a divisor": lambda x, y, z: 1 / np.maximum(x + y + z, 1) - 1,
    "a proportion": lambda x, y, z: np.minimum(y - 3 * x, 0),
}


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("name", TIES)
def test_a_corner_on_a_conserved_quantity(name, unit):
    @nk.equation
    def exchange(t, x, y, z, w=1.3):
        flow = unit * np.cos(w * t)
        tie = unit * TIES[name](x(t) / unit, y(t) / unit, z(t) / unit)
        return flow + tie, 3 * flow, -4 * flow

    model = exchange()
    x = nk.solve(model, unit * np.array([0.1, 0.3, 0.6]), [0, 40]).x[-1, 0] / unit
    x.backward()
    assert x.item() == approx(0.1 + np.sin(52) / 1.3, rel=1e-5)
    assert model.w.grad.item() == approx(40 * np.cos(52) / 1.3 - np.sin(52) / 1.3**2, rel=1e-5)


def test_a_tie_that_ends():
    """y - z is 1 until t = 1, while both read the history. Then it falls, as 2 - t."""
    model = nk.equation(lambda t, x: np.minimum(x(t - 1) - x(t - 2), 1) - 1)()
    assert nk.solve(model, lambda s: 0.5 + s, [0, 2]).x[-1].item() == approx(0, abs=1e-7)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_field_that_leaves_a_tie_on_a_breakpoint(compiled):
    """x = 1 + a t, so y - z is 0 until t = 1 and positive afterwards."""
    a = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    model = nk.DDE(lambda t, x, y, z: a + (y - z).clamp(max=0), [1.0, 2.0])
    solution = nk.solve(model, 1.0, [0, 4], compiled=compiled)
    solution.x[-1].backward()
    assert a.grad.item() == approx(4, rel=1e-5)
