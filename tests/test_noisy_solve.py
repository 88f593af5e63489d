"""`nk.solve(..., noise=)` has the variances that theory gives."""

import numpy as np
import pytest
import torch

import nddekit as nk
from nddekit.systems import decay

PATHS = torch.zeros(1000, 1)
CHANCE = 3 * np.sqrt(2 / 1000)  # three standard errors of a variance


def test_an_ornstein_uhlenbeck_process_spreads_as_it_should():
    t = np.array([0, 0.01, 0.3, 5])
    x = nk.solve(decay(a=-2.0, b=0.0), PATHS, t, noise={"x": 0.5}, seed=0).x.detach()
    exact = 0.5**2 / 4 * -np.expm1(-4 * t)
    np.testing.assert_allclose(x.var(1).ravel(), exact, rtol=CHANCE)


def test_a_fast_equation_gets_knots_that_are_close_enough():
    t = np.linspace(0, 20, 21)
    x = nk.solve(decay(a=-30.0, b=0.0), PATHS[:100], t, noise={"x": 1.0}, seed=0).x.detach()
    assert x[1:].var() == pytest.approx(1 / 60, rel=0.1)


def test_delayed_feedback_has_the_variance_of_kuchler_and_mensch():
    x = nk.solve(decay(a=0.0, b=-1.0, tau=0.93), PATHS, np.arange(31), noise={"x": 0.5}, seed=1).x
    exact = 0.5**2 / 2 * (1 + np.sin(0.93)) / np.cos(0.93)
    assert x[12:].var().item() == pytest.approx(exact, rel=0.05)


def test_only_the_named_states_are_driven_each_by_its_own_noise():
    @nk.equation(shapes={"x": 2})
    def still(t, x, y, a=0.0):
        return a * x(t), a * y(t)

    sizes = {"x": [1.0, 2.0]}
    x = nk.solve(still(), torch.zeros(1000, 3), [0, 4], noise=sizes, seed=0).x[-1].detach()
    np.testing.assert_allclose(x.var(0), [4, 16, 0], rtol=CHANCE)
    assert abs(np.corrcoef(x[:, 0], x[:, 1])[0, 1]) < 0.1


def test_a_seed_repeats_a_path_and_no_noise_is_the_plain_solution():
    def path(size=0.1, **options):
        return nk.solve(decay(), 1.0, [0, 1, 2], noise={"x": size}, **options).x

    assert torch.equal(path(seed=3), path(seed=3))
    assert not torch.equal(path(seed=3), path(seed=4)) and not torch.equal(path(), path())
    assert torch.equal(path(0.0), nk.solve(decay(), 1.0, [0, 1, 2]).x)
    assert path([0.1, 0.2, 0.3], seed=0).shape == (3, 3, 1)


def test_gradients_reach_the_delay_and_the_size_along_a_path():
    def end(tau, size):
        noise = {"x": size}
        return nk.solve(decay(tau=tau), 1.0, [0, 3], noise=noise, seed=0, dt=0.05).x[-1, 0]

    point = torch.tensor([0.83, 0.3], dtype=torch.float64, requires_grad=True)
    end(*point).backward()
    by_tau = (end(0.83 + 1e-4, 0.3) - end(0.83 - 1e-4, 0.3)).item() / 2e-4
    by_size = (end(0.83, 0.4) - end(0.83, 0.2)).item() / 0.2  # the equation is linear
    assert point.grad.tolist() == pytest.approx([by_tau, by_size], rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": 0.1}, "by name"),
        ({"noise": {"y": 0.1}}, "'y'"),
        ({"noise": {"x": -0.1}}, "finite and ≥ 0"),
        ({"dt": 1e-9}, "limit of 20,000,000"),
        ({"model": nk.DDE(lambda t, x, y: -y, 1.0)}, "needs an nk.equation"),
    ],
)
def test_bad_noise_gets_a_clear_error(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.solve(**{"model": decay(), "history": 1.0, "t": [0, 1], "noise": {"x": 0.1}} | changes)
