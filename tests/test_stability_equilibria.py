"""Finding equilibria, choosing one, and following it."""

import math

import numpy as np
import pytest
import sympy
from linear_cases import (
    allee,
    lambert_roots,
    predation,
)

import nddekit as nk
from nddekit import stability, systems


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_equilibria_are_found_in_any_units(scale):
    flies = systems.blowflies(P=8.0, N0=scale, delta=0.2)
    np.testing.assert_allclose(stability.equilibria(flies), [[0], [scale * math.log(40)]])
    np.testing.assert_allclose(stability.equilibria(systems.logistic(a=scale)), [[0], [1 / scale]])


def test_equilibria_of_a_system_of_close_neighbours_and_of_none():
    @nk.equation
    def square(t, x, c=0.0):
        return c + x(t - 1) ** 2

    @nk.equation
    def close(t, x):
        return -(x(t) - 1.1) * (x(t) - 1.2) * (x(t - 1) - 1.3)

    np.testing.assert_allclose(stability.equilibria(close()), [[1.1], [1.2], [1.3]])
    np.testing.assert_allclose(stability.equilibria(predation()), [[0, 0], [500, 0.5], [1000, 0]])
    np.testing.assert_allclose(stability.equilibria(predation(), near=[400, 1]), [[500, 0.5]])
    assert stability.equilibria(square(c=1.0)).shape == (0, 1)
    with pytest.raises(ValueError, match="no equilibrium"):
        stability.roots(square(c=1.0))
    assert np.isnan(stability.chart(square(), {"c": [-1.0, 1.0]}).root).tolist() == [False, True]


def test_a_line_of_equilibria_needs_a_choice():
    model = systems.sir(beta=0.5, gamma=0.1, tau=4.0)
    with pytest.raises(ValueError, match="near="):
        stability.roots(model)
    outbreak = lambert_roots(-0.1, 0.5 * 0.9, 4.0, 1)[0]
    found = stability.roots(model, 2, near=[0.9, 0, 0.1])
    np.testing.assert_allclose(found, [outbreak, 0], atol=1e-10)
    assert stability.critical_delay(model, near=[0.1, 0, 0.9]) == math.inf


@pytest.mark.parametrize(("gain", "centre", "unit"), [(40, 0, 1), (300, 0, 1e-9), (40, 1e5, 1e7)])
def test_every_equilibrium_of_a_scalar_equation(gain, centre, unit):
    @nk.equation
    def ikeda(t, x):
        return centre - x(t) / unit + gain * sympy.sin(x(t - 1) / unit - centre)

    u = np.linspace(-gain - 1, gain + 1, 1_000_000)
    expected = u[np.flatnonzero(np.diff(np.sign(gain * np.sin(u) - u)))]
    found = stability.equilibria(ikeda())[:, 0] / unit - centre
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x**2 - 2 * x + 1, [1]),
        (lambda x: (x - 0.3) ** 3, [0.3]),
        (lambda x: (x - 7) * (x - 7.00001), [7, 7.00001]),
        (lambda x: sympy.tanh(x) - x, [0]),
        (lambda x: sympy.log(1 + x) - x / 2, [0, 2.5128624]),
        (lambda x: sympy.exp(x) - 1, [0]),
        (lambda x: x * sympy.exp(-x), [0]),
        (lambda x: 1 - sympy.tanh(x), []),
        (lambda x: 1 / (x - 1), []),
        (lambda x: sympy.sqrt(x) - x, [0, 1]),
        (lambda x: sympy.Heaviside(0.4 - x) - x, []),
        (lambda x: sympy.sign(x) - x, [-1, 0, 1]),
    ],
)
def test_awkward_roots_are_found_once_and_false_ones_never(f, expected):
    found = stability.equilibria(nk.equation(lambda t, x: f(x(t - 1)))())
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-7)


def test_all_nine_equilibria_of_two_switches_in_different_units():
    @nk.equation
    def switches(t, x, y):
        u, v = 1e8 * x(t - 1), 1e-7 * y(t)
        return (u - 1) * (u - 2) * (4 - u), 3 * sympy.tanh(v - 5) - (v - 5)

    assert len(stability.equilibria(switches())) == 9


def test_seven_competitors_have_an_equilibrium_for_each_set_of_survivors():
    rng = np.random.default_rng(0)
    A, r = rng.random((7, 7)) + np.eye(7), rng.random(7) + 0.5
    model = nk.equation(shapes={"x": 7})(lambda t, x: x(t) * (r - A @ x(t - 1)))()
    found = stability.equilibria(model)
    assert len(found) == len(np.unique(found != 0, axis=0)) == 2**7
    assert abs(found * (r - found @ A.T)).max() < 1e-9


def test_endless_equilibria_need_a_choice():
    phase = nk.equation(lambda t, x: -sympy.sin(x(t - 1)))()
    with pytest.raises(ValueError, match=r"more than 1000.*near="):
        stability.roots(phase)
    np.testing.assert_allclose(stability.equilibria(phase, near=1e4), [[3183 * math.pi]])


@pytest.mark.parametrize("seed", range(5))
def test_near_finds_an_equilibrium_at_which_f_is_only_rounding(seed):
    k, bias = np.random.default_rng(seed).uniform([15, 1], [40, 3])

    def push(x):
        return k * (1 / (1 + sympy.exp(bias - x)) - 1 / (1 + sympy.exp(bias)))

    slope = k * math.exp(bias) / (1 + math.exp(bias)) ** 2
    one = nk.equation(lambda t, x: push(x(t - 1)) - x(t))()
    two = nk.equation(lambda t, x, y: (push(x(t - 1)) - x(t), 5 + x(t) - 9 * y(t)))()
    for model, near in [(one, 0), (one, 0.01), (two, [0, 0.5])]:
        found = stability.roots(model, 1, near=near)
        assert found[0] == pytest.approx(lambert_roots(-1, slope, 1, 1)[0])
        assert found.equilibrium[0] == 0
    assert len(stability.equilibria(one)) == len(stability.equilibria(two)) == 3


@nk.equation
def endemic(t, S, I, R, beta=0.5, tau=2.0):  # noqa: E741
    new = beta * S(t) * I(t - tau)
    return 0.01 - new - 0.01 * S(t), new - 0.11 * I(t), 0.1 * I(t) - 0.01 * R(t)


@nk.equation
def enriched(t, x, y, K=9.0):
    eaten = x(t) * y(t) / (1 + x(t))
    return x(t) * (1 - x(t - 0.1) / K) - eaten, eaten - y(t) / 2


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (systems.mackey_glass(), [1]),
        (systems.el_nino(), [0.5]),
        (systems.blowflies(P=0.1), [0]),
        (endemic(), [0.22, 0.78 / 11, 7.8 / 11]),
        (endemic(beta=0.05), [1, 0, 0]),
        (enriched(), [1, 16 / 9]),  # none is stable
        (nk.equation(lambda t, x: -x(t - 1) * (1 + x(t)))(), [0]),
        (nk.equation(lambda t, x: (x(t) + 2) * (x(t - 1) - 5))(), [-2]),
        (nk.equation(lambda t, x, y: (x(t) * (1 - y(t - 1)), y(t) * (x(t) - 2)))(), [2, 1]),
    ],
)
def test_the_default_is_the_equilibrium_that_a_user_means(model, expected):
    np.testing.assert_allclose(stability.roots(model, 1).equilibrium, expected)


def test_a_real_ambiguity_is_refused_with_the_candidates():
    for call in (
        stability.roots,
        stability.critical_delay,
        lambda m: stability.chart(m, {"tau": [1]}),
    ):
        with pytest.raises(ValueError, match=r"(?s)x = 0\n  x = 3\n.*near="):
            call(allee())
    tilted = nk.equation(lambda t, x: x(t) - x(t) ** 3 - x(t - 1) / 2 + 0.01)()
    with pytest.raises(ValueError, match="2 equilibria"):
        stability.roots(tilted)
    with pytest.raises(ValueError, match="2 equilibria"):
        stability.roots(allee(), near=2)


def test_a_chart_keeps_to_the_branch_that_near_names():
    a = np.geomspace(1e-4, 1e3, 30)
    chart = stability.chart(systems.logistic(), {"a": a}, near=1)
    np.testing.assert_allclose(chart.equilibrium[:, 0], 1 / a)
    P = np.linspace(0.05, 2, 40)  # at 0.2 the two branches cross
    flies = systems.blowflies(N0=1.0, delta=0.2)
    for near, expected in [(0, 0), (4, np.log(P / 0.2))]:
        chart = stability.chart(flies, {"P": P}, near=near)
        np.testing.assert_allclose(chart.equilibrium[:, 0], expected, atol=1e-6)


def test_a_branch_ends_at_its_fold():
    harvest = np.linspace(0, 2, 40)
    chart = stability.chart(allee(), {"harvest": harvest}, near=3)
    alive = harvest < 1
    np.testing.assert_allclose(chart.equilibrium[alive, 0], 2 + np.sqrt(1 - harvest[alive]))
    np.testing.assert_array_equal(chart.failed, ~alive)
    assert "no equilibrium on this branch at 20 of 40 points" in repr(chart)

    folded = nk.equation(lambda t, x, c=-2.0: x(t - 0.1) - x(t) ** 3 + c)()
    c = np.linspace(-3, 3, 200)
    np.testing.assert_array_equal(stability.chart(folded, {"c": c}).failed, c > 2 / 27**0.5)


def test_by_default_a_chart_goes_on_with_the_equilibrium_that_takes_over():
    beta = np.linspace(0.02, 0.4, 30)
    cells = stability.chart(systems.mackey_glass(), {"beta": beta}).equilibrium[:, 0]
    np.testing.assert_allclose(cells, np.maximum(beta / 0.1 - 1, 0) ** 0.1)
    for own in (0.05, 0.5):
        chart = stability.chart(endemic(beta=own), {"beta": beta})
        np.testing.assert_allclose(chart.equilibrium[:, 0], np.minimum(0.11 / beta, 1))
        assert chart.stable.all()


def test_a_chart_keeps_a_conserved_total():
    @nk.equation
    def exchange(t, x, y, k=1.0):
        flow = k * x(t - 0.1) - y(t)
        return -flow, flow

    k = np.array([0.2, 3.0])
    chart = stability.chart(exchange(), {"k": k}, near=[1, 1])
    np.testing.assert_allclose(chart.equilibrium[:, 0], 2 / (1 + k), rtol=1e-5)


def test_an_equilibrium_with_no_linear_terms_gets_no_verdict():
    cubic = nk.equation(lambda t, x, tau=1.0: x(t - tau) ** 3)()
    with pytest.raises(ValueError, match="Every derivative"):
        nk.stability.critical_delay(cubic)
