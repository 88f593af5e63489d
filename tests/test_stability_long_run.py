"""Bifurcation diagrams, Lyapunov exponents, and the pictures of stability."""

import math

import numpy as np
import pytest
import sympy
import torch
from linear_cases import (
    allee,
    lambert_roots,
)

import nddekit as nk
from nddekit import plots, stability, systems


def test_a_diagram_shows_rest_a_cycle_and_its_doubling():
    model = systems.mackey_glass()
    diagram = stability.bifurcation(model, 1.2, {"tau": [2.0, 7.0, 15.0]})
    np.testing.assert_allclose(diagram.extrema[diagram.values == 2], 1, atol=1e-5)
    for tau in (7, 15):
        t = np.append(0, np.linspace(1500, 2250, 100_000))
        x = nk.solve(model.replace(tau=tau), 1.2, t, rtol=1e-9).x.detach().numpy()[1:, 0]
        expected = x[1:-1][np.diff(np.sign(np.diff(x))) != 0]
        np.testing.assert_allclose(diagram.extrema[diagram.values == tau], expected, atol=2e-4)


def test_a_solution_that_blows_up_is_reported():
    @nk.equation
    def runaway(t, x, a=1.0):
        return a * x(t) ** 2 * x(t - 2)

    diagram = stability.bifurcation(runaway(), 1.0, {"a": [-1.0, 1.0]})
    assert (set(diagram.values), list(diagram.failed)) == ({-1}, [1])
    assert np.isnan(stability.lyapunov(runaway(), 1.0, {"a": [-1, 1]})).tolist() == [False, True]
    with pytest.raises(nk.SolveError):
        stability.lyapunov(runaway(), 1.0)


@pytest.mark.parametrize(("a", "b", "tau"), [(0, -1, 1), (-30, 0.01, 1), (-1, -2, 0), (3, 1, 2)])
def test_the_lyapunov_exponent_of_an_equilibrium_is_its_rightmost_root(a, b, tau):
    expected = lambert_roots(a, b, tau, 1)[0].real if tau else a + b
    found = stability.lyapunov(systems.decay(a=a, b=b, tau=tau), 0.0, span=1000)
    assert found == pytest.approx(expected, rel=3e-3)


def test_lyapunov_exponents_of_a_cycle_and_of_chaos():
    @nk.equation
    def lorenz(t, x, y, z):
        return 10 * (y(t) - x(t)), x(t) * (28 - z(t)) - y(t), x(t) * y(t) - 8 * z(t) / 3

    cycle, chaos = stability.lyapunov(systems.mackey_glass(), 1.2, {"tau": [7.0, 30.0]}, span=1.5e6)
    assert abs(cycle) < 1e-5
    assert chaos == pytest.approx(0.0071, rel=0.05)  # jitcdde's, over 50,000 delays
    assert stability.lyapunov(lorenz(), [1, 1, 20], span=3000) == pytest.approx(0.9056, rel=0.03)


def test_any_kind_of_history_will_do():
    for history in (nk.Series([-1, 0], [0.2, 0.7]), lambda s: 1 + torch.sin(s)[:, None] / 2):
        found = stability.lyapunov(systems.logistic(), history, span=500)
        assert found == pytest.approx(-0.318, abs=2e-3)


def test_the_pictures_show_the_results():
    _, (left, middle, right) = plots.subplots(1, 3, live=True)
    model = systems.logistic()
    found = stability.roots(model)
    np.testing.assert_array_equal(
        plots.roots(found, left).collections[0].get_offsets() @ [1, 1j], found
    )
    over = {"tau": np.linspace(1, 3, 15), "r": np.linspace(0.5, 2, 12)}
    edge = plots.chart(stability.chart(model, over), middle).collections[1].get_paths()[0]
    np.testing.assert_allclose(edge.vertices.prod(axis=1), math.pi / 2, rtol=0.01)
    diagram = stability.bifurcation(model, 0.5, {"tau": [1.0, 2.0]})
    np.testing.assert_array_equal(
        plots.bifurcation(diagram, right).lines[0].get_ydata(), diagram.extrema
    )
    assert (middle.get_xlabel(), middle.get_ylabel()) == ("τ", "r")


def test_a_diagram_waits_for_a_slow_transient():
    near_threshold = {"tau": [1.55]}
    diagram = stability.bifurcation(systems.logistic(), 0.5, near_threshold)
    np.testing.assert_allclose(diagram.extrema, 1, atol=1e-3)
    assert not len(diagram.unsettled)
    hurried = stability.bifurcation(systems.logistic(), 0.5, near_threshold, transient=50)
    assert list(hurried.unsettled) == [1.55] and "1 had not settled" in repr(hurried)

    creeping = nk.equation(lambda t, x, y, goal=1.0: (y(t - 1) - x(t), (goal - y(t)) / 500))()
    diagram = stability.bifurcation(creeping, [0, 0], {"goal": [1.0, 2.0]})
    np.testing.assert_allclose(diagram.extrema, diagram.values, rtol=3e-3)


def test_the_pictures_say_what_failed():
    def words(ax):
        return " ".join(text.get_text() for text in ax.get_legend().get_texts())

    _, panels = plots.subplots(1, 4, live=True)
    runaway = nk.equation(lambda t, x, a=1.0: a * x(t) ** 2 * x(t - 2))()
    for ax, a in zip(panels, ([-0.1, 1, 2], [1, 2]), strict=False):
        plots.bifurcation(stability.bifurcation(runaway, 1.0, {"a": a}), ax)
        assert f"2 of {len(a)} solves failed" in words(ax)
    over = {"harvest": [0, 2, 3]}
    plots.chart(stability.chart(allee(), over, near=3), panels[2])
    assert "no equilibrium on this branch at 2 of 3 points" in words(panels[2])
    plots.chart(stability.chart(allee(), over | {"tau": [1, 2]}, near=3), panels[3])
    assert "at 4 of 6 points" in words(panels[3])


def test_the_swings_of_a_disturbance_do_not_bias_its_exponent():
    breathing = nk.equation(lambda t, x: (2 * sympy.cos(t) - 0.01) * x(t))()
    assert stability.lyapunov(breathing, 1.0, span=500) == pytest.approx(-0.01, abs=2e-4)


@pytest.mark.parametrize("tau", [3.5, 3.8, 4.0, 5.0])
def test_a_cycle_with_a_deep_crash_is_not_chaos(tau):
    assert abs(stability.lyapunov(systems.logistic(tau=tau), 0.5)) < 1e-4
