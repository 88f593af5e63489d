"""The critical delay."""

import math

import numpy as np
import pytest
import sympy
from linear_cases import (
    RANDOM,
    hunting,
    network,
    predation,
    threshold,
    two_delays,
)
from scipy.optimize import brentq

import nddekit as nk
from nddekit import stability, systems


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (systems.logistic(), math.pi / 2),
        (systems.mackey_glass(), threshold(-0.1, -0.4)),
        (systems.decay(a=-1.0, b=-1.0001), threshold(-1, -1.0001)),
        (systems.decay(a=1.0, b=-1.01), threshold(1, -1.01)),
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
    assert stability.critical_delay(model, "tau2") == pytest.approx(threshold(-1, -2))
    with pytest.raises(ValueError, match=r"tau1.*tau2"):
        stability.critical_delay(model)


def test_a_delay_that_also_moves_the_equilibrium():
    @nk.equation
    def mortal(t, x, tau=1.0):
        return 8 * sympy.exp(-0.05 * tau) * x(t - tau) * sympy.exp(-x(t - tau)) - 0.2 * x(t)

    tau = stability.critical_delay(mortal())
    assert tau == pytest.approx(threshold(-0.2, 0.2 * (1 - math.log(40) + 0.05 * tau)))


def test_a_window_of_instability_is_not_strided_over():
    @nk.equation
    def spring(t, x, v, tau=1.0):
        return v(t), -x(t) - 0.2 * v(t) - 0.21 * x(t - tau)

    omega = np.sqrt(np.roots([1, 0.2**2 - 2, 1 - 0.21**2]).max())
    expected = np.arctan2(0.2 * omega, omega**2 - 1) / omega
    assert stability.critical_delay(spring()) == pytest.approx(expected, rel=1e-10)
    assert stability.chart(spring(), {"tau": [3.0]}).stable


def test_a_slow_loop_is_not_hidden_by_a_fast_one_with_its_own_delay():
    @nk.equation
    def loops(t, fast, slow, quick=0.05, tau=1.0):
        pull = -10 * fast(t) - 12 * fast(t - quick) + slow(t)
        return pull, -0.002 * slow(t) - 0.01 * slow(t - 2 * tau - 3)

    expected = (threshold(-0.002, -0.01) - 3) / 2
    assert stability.critical_delay(loops(), "tau") == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_random_scalar_equations_in_random_units(seed):
    rng = np.random.default_rng(seed)
    b = -(10 ** rng.uniform(-8, 8))
    a = b * rng.uniform(-1, 1)
    model = systems.decay(a=a, b=b, tau=10 ** rng.uniform(-3, 3))
    assert stability.critical_delay(model) == pytest.approx(threshold(a, b), rel=1e-9, abs=0)


def test_a_network_loses_stability_with_its_first_mode():
    W = 2 * (RANDOM - RANDOM.T)[:12, :12] - 0.5 * np.eye(12)
    modes = np.linalg.eigvals(W)
    modes = modes[(abs(modes) > 1) & (modes.imag > 0)]
    omega = np.sqrt(abs(modes) ** 2 - 1)  # from iω + 1 = mode · exp(-iωτ)
    expected = ((np.angle(modes) - np.arctan(omega)) / omega).min()
    assert stability.critical_delay(network(W)) == pytest.approx(expected, rel=1e-10)
    assert stability.critical_delay(network(RANDOM[:3, :3])) == math.inf


@pytest.mark.parametrize("fading", [0, 1e-12])
def test_a_very_narrow_window_is_found(fading):
    gain = 1.00001 * math.sqrt(1 - 0.98**2)  # just above the least that can destabilise

    @nk.equation
    def spring(t, x, v, tau=1.0):
        return v(t), -x(t) - 0.2 * v(t) - gain * sympy.exp(-fading * tau) * x(t - tau)

    omega = np.sqrt(np.roots([1, 0.2**2 - 2, 1 - gain**2]).max())
    expected = np.arctan2(0.2 * omega, omega**2 - 1) / omega
    assert stability.critical_delay(spring()) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("slow", [0.02, 1e-6])
def test_a_delay_that_is_a_coefficient_beside_a_fast_loop(slow):
    @nk.equation
    def loops(t, x, y, tau=1.0):
        return -slow * sympy.exp(-slow * tau / 20) * x(t - tau), x(t) - 50 * y(t - 0.01)

    expected = brentq(lambda u: u * math.exp(-u / 20) - math.pi / 2, 1, 5) / slow
    assert stability.critical_delay(loops()) == pytest.approx(expected)


def test_delays_that_grow_at_different_rates_beside_a_fast_loop():
    @nk.equation
    def loops(t, x, y, tau=1.0):
        return -1e-3 * (x(t - tau) + x(t - 2 * tau)), x(t) - 50 * y(t - 0.01)

    # iω + 2k cos(ωτ/2) exp(-3iωτ/2) = 0 needs ωτ = π/3.
    assert stability.critical_delay(loops()) == pytest.approx(math.pi / 3 / 3**0.5 / 1e-3)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (
            lambda t, x, tau=1.0: -x(t) - tau / 5000 * x(t - tau),
            brentq(lambda s: threshold(-1, -s / 5000) - s, 5000.0001, 6000),
        ),
        (lambda t, x, tau=1.0: -x(t - tau**2), math.sqrt(math.pi / 2)),
        (lambda t, x, tau=3.0: -x(t - tau + 2), 2 + math.pi / 2),
        (lambda t, x, tau=1.0: -x(t - tau) / sympy.sqrt(tau), math.pi**2 / 4),
        (lambda t, x, tau=1.0: sympy.exp(-tau) - x(t) - x(t - tau) / 2, math.inf),
        (lambda t, x, tau=1.0: -x(t) + x(t - tau) / 4 - x(t - 2 * tau) / 2, math.inf),
        (lambda t, x, tau=0.5: 2 - tau - x(t) ** 2 - 1e-9 * x(t - tau), 2.0),
    ],
    ids=["growing gain", "square", "offset", "no value at 0", "dying out", "weak", "fold"],
)
def test_delays_that_enter_in_other_ways(f, expected):
    assert stability.critical_delay(nk.equation(f)()) == pytest.approx(expected, rel=1e-6)


def test_a_root_at_zero_is_left_out_but_one_that_passes_it_counts():
    trend = nk.equation(lambda t, x, tau=1.0: 0.25 * (x(t) - x(t - tau)))()
    assert stability.critical_delay(trend, near=1) == pytest.approx(4, rel=1e-5)
    pair = nk.equation(lambda t, x, y, tau=1.0: (y(t - tau) - x(t - tau), x(t - tau) - y(t - tau)))
    assert stability.critical_delay(pair(), near=1) == pytest.approx(math.pi / 4)
    damped = nk.equation(lambda t, x, tau=1.0: x(t - tau) - x(t))()
    assert stability.critical_delay(damped, near=1) == math.inf


def test_roots_that_start_on_the_axis_may_leave_it_either_way():
    spring = nk.equation(lambda t, x, v, k=0.0, tau=1.0: (v(t), -x(t) + k * (x(t - tau) - x(t))))
    assert stability.critical_delay(spring(k=-0.2)) == 0
    assert stability.critical_delay(spring(k=0.2)) == pytest.approx(math.pi / 1.4**0.5)


def test_the_answer_does_not_depend_on_the_delay_that_the_model_holds():
    critical = stability.critical_delay(hunting())
    assert critical == pytest.approx(10 * math.log(2.4))  # where the predator dies out
    np.testing.assert_allclose(critical.equilibrium, [3, 0], atol=1e-5)
    assert stability.chart(hunting(), {"tau": np.linspace(0, 0.99 * critical)}).stable.all()
    for tau in (0.0, 12.0):
        assert stability.critical_delay(hunting(tau=tau)) == pytest.approx(critical)
