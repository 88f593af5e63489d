import inspect
import math

import mpmath
import numpy as np
import pytest
import sympy
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.special import lambertw

import nddekit as nk
from nddekit import plots, stability, systems
from nddekit.stability import spectrum, steady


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


def first_crossing(a, b):
    """Of x' = a x + b x(t - tau), for b < -|a|."""
    return math.acos(-a / b) / math.sqrt(b * b - a * a)


@nk.equation
def two_delays(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -a * x(t - tau1) - b * x(t - tau2)


@nk.equation
def predation(t, x, y, tau=1.0, k=1000.0):
    return x(t) * (1 - x(t - tau) / k - y(t)), y(t) * (2 * x(t) / k - 1)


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


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (systems.logistic(), math.pi / 2),
        (systems.mackey_glass(), first_crossing(-0.1, -0.4)),
        (systems.decay(a=-1.0, b=-1.0001), first_crossing(-1, -1.0001)),
        (systems.decay(a=1.0, b=-1.01), first_crossing(1, -1.01)),
        (systems.decay(a=-2.0, b=-1.0), math.inf),
        (systems.decay(a=2.0, b=-1.0), 0.0),
    ],
)
def test_critical_delays_match_their_closed_forms(model, expected):
    assert stability.critical_delay(model) == pytest.approx(expected, rel=1e-8)


def test_mackey_glass_loses_stability_at_4_708():
    assert round(stability.critical_delay(systems.mackey_glass()), 3) == 4.708


def test_the_critical_delay_of_a_system_and_of_one_delay_among_two():
    # λ² + λ exp(-λτ) / 2 + 1/2 = 0 has λ = iω at ω = 1 and τ = π/2.
    assert stability.critical_delay(predation(), near=[500, 0.5]) == pytest.approx(math.pi / 2)
    model = two_delays(a=1.0, b=2.0, tau1=0.0)
    assert stability.critical_delay(model, "tau2") == pytest.approx(first_crossing(-1, -2))
    with pytest.raises(ValueError, match=r"tau1.*tau2"):
        stability.critical_delay(model)


def test_a_delay_that_also_moves_the_equilibrium():
    @nk.equation
    def mortal(t, x, tau=1.0):
        return 8 * sympy.exp(-0.05 * tau) * x(t - tau) * sympy.exp(-x(t - tau)) - 0.2 * x(t)

    tau = stability.critical_delay(mortal())
    assert tau == pytest.approx(first_crossing(-0.2, 0.2 * (1 - math.log(40) + 0.05 * tau)))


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


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


RANDOM = np.random.default_rng(0).normal(size=(40, 40)) / 40**0.5


@pytest.mark.parametrize(
    "W",
    [1.5 * RANDOM, -2 * np.eye(40) + 1e-4 * RANDOM, 2.5 * np.roll(np.eye(41), 1, axis=0)],
    ids=["dense", "crowded roots", "ring"],
)
def test_many_states_need_few_points_for_the_rightmost_roots(W, monkeypatch):
    rounds = spy(monkeypatch, spectrum, "_collocate")
    found = spectrum.rightmost(np.array([[-np.eye(len(W)), W]]), np.array([[0, 1.3]]), 3)[0]
    expected = network_roots(W, 1.3)
    np.testing.assert_allclose(found, expected[expected.imag > -1e-12][:3], rtol=0, atol=1e-10)
    assert max(n for *_, n in rounds) <= 8


def test_identical_units_do_not_crowd_out_each_others_roots(monkeypatch):
    monkeypatch.setattr(spectrum, "MAX_SIZE", 400)
    found = spectrum.rightmost(np.array([[-np.eye(12), -2 * np.eye(12)]]), np.array([[0, 1.0]]), 3)
    expected = lambert_roots(-1, -2, 1, 6)
    np.testing.assert_allclose(found[0], expected[expected.imag > 0], rtol=0, atol=1e-10)


def test_a_scan_over_a_delay_seeks_the_equilibria_once_and_strides(monkeypatch):
    W = 2 * (RANDOM - RANDOM.T)[:12, :12] - 0.5 * np.eye(12)
    model, modes = network(W), np.linalg.eigvals(W)
    modes = modes[(abs(modes) > 1) & (modes.imag > 0)]
    omega = np.sqrt(abs(modes) ** 2 - 1)  # from iω + 1 = mode · exp(-iωτ)
    expected = ((np.angle(modes) - np.arctan(omega)) / omega).min()
    searches = spy(monkeypatch, steady.Family, "equilibria")
    rounds = spy(monkeypatch, spectrum, "_collocate")
    assert stability.critical_delay(model) == pytest.approx(expected, rel=1e-10)
    assert len(searches) == 1
    assert len({A.tobytes() for batch, *_ in rounds for A in batch}) < 35  # of 50 steps
    chart = stability.chart(model, {"tau": [0.2, 3.0]})
    assert len(searches) == 2
    np.testing.assert_allclose(chart.root.real, [network_roots(W, s)[0].real for s in (0.2, 3)])


def test_feedback_too_weak_for_any_delay_needs_no_scan(monkeypatch):
    rounds = spy(monkeypatch, spectrum, "_collocate")
    assert stability.critical_delay(network(RANDOM[:3, :3])) == math.inf
    assert not rounds


def test_a_window_of_instability_is_not_strided_over():
    @nk.equation
    def spring(t, x, v, tau=1.0):
        return v(t), -x(t) - 0.2 * v(t) - 0.21 * x(t - tau)

    omega = np.sqrt(np.roots([1, 0.2**2 - 2, 1 - 0.21**2]).max())
    expected = np.arctan2(0.2 * omega, omega**2 - 1) / omega
    assert stability.critical_delay(spring()) == pytest.approx(expected, rel=1e-10)
    assert stability.chart(spring(), {"tau": [3.0]}).stable


def test_slopes_are_taken_beside_jumps_and_corners():
    @nk.equation
    def switched(t, x, c0=2.0):
        return sympy.Heaviside(x(t) + 1) * sympy.sign(x(t)) - c0 * sympy.Abs(x(t - 1))

    assert_same_roots(stability.roots(switched(), 2), lambert_roots(0, -2, 1, 2))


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

    cycle, chaos = stability.lyapunov(systems.mackey_glass(), 1.2, {"tau": [7.0, 30.0]})
    assert abs(cycle) < 1e-5
    assert chaos == pytest.approx(0.0071, rel=0.05)  # jitcdde's, over 50,000 delays
    assert stability.lyapunov(lorenz(), [1, 1, 20], span=3000) == pytest.approx(0.9056, rel=0.03)


def test_any_kind_of_history_will_do():
    for history in (nk.Series([-1, 0], [0.2, 0.7]), lambda s: 1 + torch.sin(s)[:, None] / 2):
        found = stability.lyapunov(systems.logistic(), history, span=500)
        assert found == pytest.approx(-0.318, abs=2e-3)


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


def test_a_slow_loop_is_not_hidden_by_a_fast_one_with_its_own_delay():
    @nk.equation
    def loops(t, fast, slow, quick=0.05, tau=1.0):
        pull = -10 * fast(t) - 12 * fast(t - quick) + slow(t)
        return pull, -0.002 * slow(t) - 0.01 * slow(t - 2 * tau - 3)

    expected = (first_crossing(-0.002, -0.01) - 3) / 2
    assert stability.critical_delay(loops(), "tau") == pytest.approx(expected, rel=1e-8)
