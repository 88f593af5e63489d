"""Characteristic roots, and charts of them."""

import copy
import math
import pickle

import numpy as np
import pytest
import sympy
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from linear_cases import (
    RANDOM,
    assert_same_roots,
    hunting,
    lambert_roots,
    network,
    network_roots,
    threshold,
    two_delays,
)
from scipy.special import lambertw

import nddekit as nk
from nddekit import stability, systems


def test_the_basic_equation_has_its_known_roots_and_threshold():
    model = systems.decay(a=0.0, b=-1.0, tau=1.0)
    expected = [-0.318132 + 1.337236j, -0.318132 - 1.337236j]
    np.testing.assert_allclose(stability.roots(model, 2), expected, atol=1e-6)
    for rate in (1e-6, 1.0, 7e5):
        critical = stability.critical_delay(model.replace(b=-rate))
        assert rate * critical == pytest.approx(math.pi / 2, rel=1e-10)


signed = st.builds(lambda s, e: s * 10**e, st.sampled_from([-1, 1]), st.floats(-3, 1.5))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(signed, signed, st.floats(-8, 1), st.sampled_from([1, 6, 25]))
def test_scalar_roots_are_those_of_lambert_w(a, b, exponent, count):
    tau = 10**exponent
    assume(abs(b * tau * math.exp(1 - a * tau) + 1) > 1e-6)  # not at the double root
    found = stability.roots(systems.decay(a=a, b=b, tau=tau), count, near=0)
    assert_same_roots(found, lambert_roots(a, b, tau, count))


def test_the_most_roots_that_may_be_asked_for():
    found = stability.roots(systems.decay(a=-0.1, b=-0.4, tau=17.0), 200)
    assert_same_roots(found, lambert_roots(-0.1, -0.4, 17.0, 200))


def test_a_double_root_is_found_to_half_the_digits():
    found = stability.roots(systems.decay(a=0.0, b=-1 / math.e, tau=1.0), 1)
    assert found[0] == pytest.approx(-1, abs=1e-7)


def test_a_system_has_the_roots_of_its_modes():
    # At the origin v' = A (v + v(t - τ)), and A has the eigenvalues -1 ± i.
    modes = np.concatenate([lambert_roots(m, m, 0.5, 8) for m in (-1 + 1j, -1 - 1j)])
    expected = modes[np.argsort(-modes.real)][:8]
    assert_same_roots(stability.roots(systems.planar_tanh(tau=0.5), 8), expected)


def test_with_two_delays_no_root_is_missed():
    found = stability.roots(two_delays(a=0.7, b=2.0, tau1=0.37, tau2=3.1), 10)

    def characteristic(z):
        return z + 0.7 * np.exp(-0.37 * z) + 2 * np.exp(-3.1 * z)

    assert abs(characteristic(found)).max() < 1e-11
    edge = found.real.min() - 1e-3  # the argument principle counts the roots to its right
    corners = [edge - 99j, 9 - 99j, 9 + 99j, edge + 99j, edge - 99j]
    path = np.linspace(corners[:-1], corners[1:], 200_000).T.ravel()
    phase = np.unwrap(np.angle(characteristic(path)))
    assert round((phase[-1] - phase[0]) / (2 * np.pi)) == len(found) == 10


def test_a_fast_oscillation_is_not_overlooked():
    @nk.equation
    def spring(t, x, v, tau=3.0):
        return v(t), -1e4 * x(t) - 0.1 * v(t) + 30 * x(t - tau)

    expected = sympy.nsolve(sympy.S("z**2 + z/10 + 10000 - 30*exp(-3*z)"), 100j)
    assert stability.roots(spring(), 1)[0] == pytest.approx(complex(expected), abs=1e-10)


def test_without_delayed_feedback_there_are_few_roots():
    @nk.equation
    def chain(t, x, y, tau=1.0):
        return -x(t), x(t - tau) - 2 * y(t)

    np.testing.assert_allclose(stability.roots(chain()), [-1, -2])
    np.testing.assert_allclose(stability.roots(systems.decay(a=-1.0, b=-2.0, tau=0.0)), [-3])
    nilpotent = systems.planar_tanh(a11=1.0)
    np.testing.assert_allclose(stability.roots(nilpotent, near=0), [0], atol=1e-7)
    assert stability.critical_delay(chain()) == math.inf


def test_a_chart_follows_the_equilibrium_and_matches_lambert_w():
    P, tau = np.geomspace(0.05, 40, 15), np.linspace(0.5, 20, 9)
    found = stability.chart(systems.blowflies(delta=0.2), {"P": P, "tau": tau})
    b = np.where(P > 0.2, 0.2 * (1 - np.log(P / 0.2)), P)[:, None]
    expected = -0.2 + lambertw(b * tau * np.exp(0.2 * tau)) / tau
    np.testing.assert_allclose(found.root, expected, atol=1e-10)
    assert (found.stable == (expected.real < 0)).all()


def test_a_chart_of_a_system_matches_its_modes():
    a11, tau = np.linspace(-2, 1, 34), np.linspace(0.05, 5, 25)
    found = stability.chart(systems.planar_tanh(), {"a11": a11, "tau": tau}, near=0)
    modes = np.linalg.eigvals([[[a, 1], [-1, -1]] for a in a11]).T[..., None]
    branches = [modes + lambertw(modes * tau * np.exp(-modes * tau), k) / tau for k in range(-3, 4)]
    np.testing.assert_allclose(found.root.real, np.real(branches).max(axis=(0, 1)), atol=1e-7)


def test_slopes_are_taken_beside_jumps_and_corners():
    @nk.equation
    def switched(t, x, c0=2.0):
        return sympy.Heaviside(x(t) + 1) * sympy.sign(x(t)) - c0 * sympy.Abs(x(t - 1))

    assert_same_roots(stability.roots(switched(), 2), lambert_roots(0, -2, 1, 2))


def test_a_fit_result_stands_for_its_model():
    t = np.linspace(0, 10, 51)
    data = nk.solve(systems.logistic(r=1.25), 2.0, t).x.detach()
    result = nk.fit(systems.logistic(), t, data, history=2.0, search="local")
    assert stability.critical_delay(result) == pytest.approx(math.pi / 2.5, rel=1e-4)


def test_what_has_no_answer_is_refused_with_the_reason():
    varying = nk.equation(lambda t, x, q=0.5: -x(q * t))
    forced = nk.equation(lambda t, x: sympy.sin(t) - x(t - 1))
    driven = nk.equation(inputs=["u"])(lambda t, x, u: u(t - 1) - x(t))
    logistic = systems.logistic()
    for error, message, call in [
        (TypeError, "nk.equation", lambda: stability.roots(nk.DDE(lambda t, x, y: -y, 1.0))),
        (ValueError, "constant delays", lambda: stability.roots(varying())),
        (ValueError, "depends on t", lambda: stability.equilibria(forced())),
        (ValueError, "inputs", lambda: stability.roots(driven())),
        (ValueError, "batch", lambda: stability.roots(systems.logistic(r=[1.0, 2.0]))),
        (ValueError, "count is 0", lambda: stability.roots(logistic, 0)),
        (ValueError, "near is", lambda: stability.roots(logistic, near=[1, 2])),
        (ValueError, "tau would be -1", lambda: stability.chart(logistic, {"tau": [-1, 1]})),
        (ValueError, "'k' is not a known parameter", lambda: stability.chart(logistic, {"k": [1]})),
        (ValueError, "limit", lambda: stability.chart(logistic, {"r": np.ones(2_000_000)})),
        (ValueError, "positive", lambda: stability.lyapunov(logistic, 1.0, span=-1)),
        (ValueError, "shape", lambda: stability.lyapunov(logistic, [1.0, 2.0])),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "W",
    [
        1.5 * RANDOM[:20, :20],
        -2 * np.eye(12) + 1e-4 * RANDOM[:12, :12],
        2.5 * np.roll(np.eye(41), 1, axis=0),
    ],
    ids=["dense", "crowded roots", "ring"],
)
def test_a_network_has_the_roots_of_its_modes(W):
    found = stability.roots(network(W).replace(tau=1.3), 5, near=0)
    assert_same_roots(found, network_roots(W, 1.3)[:5])


def test_identical_units_do_not_crowd_out_each_others_roots():
    found = stability.roots(network(-2 * np.eye(12)), 6)
    assert_same_roots(found, lambert_roots(-1, -2, 1, 6))


def test_a_fast_loop_beside_a_long_delay():
    @nk.equation
    def loops(t, x, y, gain=50.0):
        return -0.02 * x(t - 200), x(t) - gain * y(t - 0.01)

    assert_same_roots(stability.roots(loops(), 4), lambert_roots(0, -0.02, 200, 4))
    assert_same_roots(stability.roots(loops(gain=170.0), 2), lambert_roots(0, -170, 0.01, 2))


def test_a_lag_that_depends_on_the_state_is_frozen_at_the_equilibrium():
    @nk.equation
    def varying(t, x, level=0.0, c=0.5, tau=1.5):
        return 3 * level - x(t) - 2 * x(t - tau - c * x(t))

    assert_same_roots(stability.roots(varying(), 2), lambert_roots(-1, -2, 1.5, 2))
    assert_same_roots(stability.roots(varying(level=2.0), 2), lambert_roots(-1, -2, 2.5, 2))
    critical = stability.critical_delay(varying(level=2.0), "tau")
    assert critical == pytest.approx(threshold(-1, -2) - 1)
    chart = stability.chart(varying(), {"level": [-1.0, 1.0]})
    assert chart.stable.tolist() == [True, False]
    with pytest.raises(ValueError, match="at least 0"):
        stability.roots(varying(level=-4.0))


def test_a_line_of_equilibria_is_judged_by_its_other_roots():
    @nk.equation
    def consensus(t, x, y, a=1.0, b=1.0, tau=0.3):
        gap = y(t - tau) - x(t - tau)
        return a * gap, -b * gap

    over = {"tau": np.linspace(0.01, 2, 30), "a": np.linspace(0.1, 1.7, 7)}
    for near in (0, 1, [0.3, 1e4]):
        chart = stability.chart(consensus(b=0.7), over, near=near)
        expected = np.outer(over["tau"], over["a"] + 0.7) < math.pi / 2
        np.testing.assert_array_equal(chart.stable, expected)
        assert (chart.root[expected] == 0).all()


def test_a_zero_root_on_its_own_is_not_called_stable():
    @nk.equation
    def cubic(t, x, tau=0.3):
        return x(t - tau) - sympy.tanh(x(t))

    chart = stability.chart(cubic(), {"tau": np.linspace(0.01, 3, 20)})
    assert (chart.root == 0).all() and not chart.stable.any()


def test_a_slow_root_is_not_taken_for_zero():
    @nk.equation
    def slow(t, x, y, leak=1e-9):
        return y(t - 1) - x(t), x(t) - (1 + leak) * y(t)

    chart = stability.chart(slow(), {"leak": [-1e-9, 1e-9]}, near=0)
    np.testing.assert_allclose(chart.root, [1e-9 / 3, -1e-9 / 3], rtol=1e-4)


@pytest.mark.parametrize(
    "feedback",
    [
        lambda y: sympy.sign(y - 1),
        lambda y: 2 * sympy.Heaviside(y - 1) - 1,
        lambda y: sympy.Abs(y - 1) / 2,
        lambda y: sympy.Max(5 * y - 5, 0),
        lambda y: sympy.Piecewise((y - 1, y < 1), (3 * y - 3, True)),
        lambda y: sympy.sign(y - 1) * sympy.sqrt(sympy.Abs(y - 1)),
    ],
)
def test_a_jump_or_corner_at_the_equilibrium_has_no_verdict(feedback):
    model = nk.equation(lambda t, x, tau=1.0: 1 - x(t) - feedback(x(t - tau)))()
    for call in (stability.roots, stability.critical_delay):
        for near in (None, 0.9):
            with pytest.raises(ValueError, match="no linearisation at the equilibrium x = 1,"):
                call(model, near=near)
    chart = stability.chart(model, {"tau": [0.5, 1.0]})
    assert chart.failed.all() and not chart.stable.any()
    assert "no linearisation at 2 of 2 points" in repr(chart)


def test_a_switch_that_leaves_the_slope_continuous_is_no_obstacle():
    drag = nk.equation(lambda t, x: -x(t - 1) - x(t) * sympy.Abs(x(t)))()
    assert_same_roots(stability.roots(drag, 2), lambert_roots(0, -1, 1, 2))


@pytest.mark.parametrize("seed", range(3))
def test_a_twin_in_other_units_has_the_same_stability(seed):
    u, v, rate = 10 ** np.random.default_rng(seed).uniform(-9, 9, 3)
    twin = hunting(u=u, v=v, rate=rate, tau=0.4 / rate)
    prey = math.exp(0.04) / 0.8
    expected = [[0, 0], [prey, 1 - prey / 3], [3, 0]]
    np.testing.assert_allclose(sorted((stability.equilibria(twin) / [u, v]).tolist()), expected)
    assert_same_roots(stability.roots(twin, 5) / rate, stability.roots(hunting(), 5), 1e-9)
    critical = stability.critical_delay(twin, near=[1.5 * u, 0.5 * v])
    assert rate * critical == pytest.approx(10 * math.log(2.4))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_results_say_their_equilibrium_and_survive_copying(clone):
    model = systems.logistic(a=0.5)
    roots = stability.roots(model)
    delay = stability.critical_delay(model)
    chart = stability.chart(model, {"tau": [1.0, 2.0]})
    for result in (roots, delay, chart):
        assert repr(clone(result)) == repr(result) and "x = 2" in repr(result)
        np.testing.assert_allclose(clone(result).equilibrium, 2)
    np.testing.assert_array_equal(clone(roots), roots)
    np.testing.assert_array_equal(clone(chart).root, chart.root)
    assert clone(delay) == delay and f"{delay}" == str(float(delay))
    assert isinstance(roots.real.max(), float)
    diagram = stability.bifurcation(model, 1.0, {"tau": [2.0]})
    np.testing.assert_array_equal(clone(diagram).extrema, diagram.extrema)
