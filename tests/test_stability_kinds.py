"""Stability with distributed delays and neutral terms, against closed forms."""

import math

import numpy as np
import pytest
import sympy
from pytest import approx
from scipy.integrate import quad
from scipy.optimize import brentq

import nddekit as nk
from nddekit import stability

s = sympy.Symbol("s")


@nk.equation
def gamma(t, x, a=0.0, b=1.0, mean=1.0, shape=2.0, dead=0.0):
    return -a * x(t) - b * nk.average(lambda s: x(t - dead - s), nk.Gamma(mean, shape))


@nk.equation
def window(t, x, b=1.0, near=0.0, far=1.0):
    return b * x(t) * (1 - nk.average(lambda s: x(t - s), nk.Uniform(near, far)))


@nk.equation
def neutral(t, x, a=1.0, b=0.0, c=0.6, tau=0.9):
    return -a * x(t) - b * x(t - tau) + c * x(t - tau).diff(t)


def ordered(roots):
    return sorted(roots, key=lambda z: (-round(z.real, 7), -z.imag))


def count_right_of(delta, edge, height):
    """By the argument principle, in a box that reaches `height` up, down and to the right."""
    corners = [edge - 1j * height, height - 1j * height, height + 1j * height, edge + 1j * height]
    path = np.interp(np.linspace(0, 4, 80_001), range(5), [*corners, corners[0]])
    return round(np.ptp(np.unwrap(np.angle(delta(path)))[[0, -1]]) / (2 * math.pi))


def all_found(found, delta, height=60):
    """They are roots, and no other lies right of the last."""
    assert abs(delta(np.asarray(found))) == approx(0, abs=1e-9)
    assert count_right_of(delta, found[-1].real - 1e-3, height) == len(found)


@pytest.mark.parametrize(
    ("a", "b", "mean", "shape"),
    [
        (0.3, 2, 1.5, 1),
        (10, 0.1, 1, 1),
        (0, 1, 9, 2),
        (0.5, -2, 1, 3),
        (1, 5, 4, 12),
        (1, 2, 1e-4, 2),
    ],
)
def test_a_whole_shape_has_the_roots_of_its_polynomial(a, b, mean, shape):
    u = np.polynomial.Polynomial([0, 1])  # which is 1 + z mean / shape
    rate = shape / mean
    expected = ordered(rate * (((rate * (u - 1) + a) * u**shape + b).roots() - 1 + 0j))
    found = stability.roots(gamma(a=a, b=b, mean=mean, shape=shape), 6)
    assert len(found) >= min(6, shape + 1)
    assert list(found) == approx(expected[: len(found)], rel=1e-8)
    assert found.limit == -math.inf


@pytest.mark.parametrize(
    ("shape", "dead", "count"), [(4.4, 0, 2), (0.5, 3, 2), (150.5, 0, 6), (1e7 + 0.5, 0.5, 8)]
)
def test_other_shapes_and_a_dead_time(shape, dead, count):
    found = stability.roots(gamma(a=0.2, b=1.5, mean=2, shape=shape, dead=dead), count)
    assert found.limit == approx(-shape / 2)
    transform = lambda z: np.exp(-dead * z - shape * np.log1p(np.clongdouble(2 * z / shape)))  # noqa: E731
    all_found(found, lambda z: (z + 0.2 + 1.5 * transform(z)).astype(complex))


@pytest.mark.parametrize(
    "body",
    [
        lambda s, n: np.exp(-0.2 * s) * n / (1 + n**10),
        lambda s, n: np.exp(-0.2 * (s + n)) * np.exp(0.2 * n) * n / (1 + n**10),
        lambda s, n: (np.exp(-0.1 * s) * n) ** 2 / (n + n**11),
    ],
    ids=["as in a textbook", "in one exponential", "in a power"],
)
def test_survival_times_a_quotient(body):
    @nk.equation
    def maturing(t, n):
        return 3 * nk.average(lambda s: body(s, n(t - s)), nk.Gamma(2, 3)) - 0.5 * n(t)

    gain = 6 * (1 + 0.4 / 3) ** -3  # which is 1 + n¹⁰ at the equilibrium
    slope = (10 - 9 * gain) / gain**2
    found = stability.roots(maturing(), 2, near=1)
    assert found.equilibrium == approx([(gain - 1) ** 0.1])
    all_found(found, lambda z: z + 0.5 - 3 * slope * (1 + 2 * (z + 0.2) / 3) ** -3)


def test_a_tail_that_outlasts_every_root_sets_the_rate():
    found = stability.roots(gamma(a=10, b=0.1, shape=0.5))
    assert found + 10 + 0.1 / np.sqrt(1 + 2 * found) == approx([0, 0], abs=1e-10)
    assert found[0].real < found.limit == -0.5


@pytest.mark.parametrize("shape", [1.5, 2, 4.4, 300])
def test_the_critical_mean(shape):
    turn = math.pi / (2 * shape)
    expected = shape * math.tan(turn) / math.cos(turn) ** shape / 1.2
    assert stability.critical_delay(gamma(b=1.2, shape=shape), "mean") == approx(expected, rel=1e-9)


def test_a_fading_memory_is_never_unstable_but_for_a_dead_time():
    assert stability.critical_delay(gamma(a=0.1, shape=1), "mean") == math.inf
    omega = math.sqrt((math.sqrt(5) - 1) / 2)
    expected = (math.pi / 2 - math.atan(omega)) / omega
    assert stability.critical_delay(gamma(shape=1), "dead") == approx(expected, rel=1e-9)


def test_stability_returns_at_long_means():
    """Routh and Hurwitz: with the shape 2, it is unstable where b m > 4 (1 + a m / 2)²."""
    means, gains = np.geomspace(0.1, 100, 12), np.linspace(5, 20, 6)
    chart = stability.chart(gamma(a=1), {"mean": means, "b": gains})
    assert (chart.stable == (np.outer(means, gains) < 4 * (1 + means[:, None] / 2) ** 2)).all()
    first = min(np.roots([1, 4 - 8.5, 4]))
    assert stability.critical_delay(gamma(a=1, b=8.5, mean=500), "mean") == approx(first, rel=1e-8)


def test_a_window():
    found = stability.roots(window(b=2, near=0.5, far=2), 8)
    assert found.equilibrium == approx([1])
    all_found(found, lambda z: z + 2 * (np.exp(-0.5 * z) - np.exp(-2 * z)) / (1.5 * z))
    assert list(stability.roots(window(b=2, near=2, far=0.5), 8)) == approx(list(found))
    assert stability.critical_delay(window(b=2), "far") == approx(math.pi**2 / 4, rel=1e-9)


def test_an_integral_with_weights_of_its_own():
    @nk.equation
    def fading(t, x, k=1.5, tau=2.0):
        return 1 - sympy.Integral(np.exp(k * (s - t)) * x(s) ** 2, (s, t - tau, t))

    found = stability.roots(fading(), 20, near=1)
    level = math.sqrt(1.5 / -math.expm1(-3))
    assert found.equilibrium == approx([level], rel=1e-12)
    all_found(found, lambda z: z - 2 * level * np.expm1(-2 * (z + 1.5)) / (z + 1.5), 100)


def test_weights_that_jump_are_refused():
    @nk.equation
    def halved(t, x):
        return 1 - nk.average(lambda s: np.where(s < 1, 1, 0.5) * x(t - s), nk.Uniform(0, 2))

    with pytest.raises(ValueError, match="Split the integral at its jumps"):
        stability.roots(halved())


def test_the_critical_length_of_a_ramp():
    ramp = nk.equation(lambda t, x, tau=1: -sympy.Integral(s * x(t - s), (s, 0, tau)))
    turn = brentq(lambda w: quad(lambda v: v * math.cos(w * v), 0, 1)[0], 1, 3)
    expected = (turn / quad(lambda v: v * math.sin(turn * v), 0, 1)[0]) ** (1 / 3)
    assert stability.critical_delay(ramp()) == approx(expected, rel=1e-8)


def test_an_integral_whose_length_sets_the_equilibrium():
    crowding = nk.equation(lambda t, x, tau=1: x(t) * (1 - sympy.Integral(x(t - s), (s, 0, tau))))
    assert stability.critical_delay(crowding()) == approx(math.pi**2 / 2, rel=1e-8)


def test_a_range_that_outlasts_its_kernel():
    fading = nk.equation(
        lambda t, x, tau=18: -x(t) - sympy.Integral(4 * np.exp(-s) * x(t - s), (s, 0, tau))
    )
    delta = lambda z: z + 1 - 4 * np.expm1(-18 * (z + 1)) / (z + 1)  # noqa: E731
    found = stability.roots(fading(), 2)
    assert abs(delta(np.asarray(found))) == approx(0, abs=1e-4)
    assert count_right_of(delta, found[-1].real - 1e-3, 20) == 2


def test_deaths_on_the_way_through_a_gamma_kernel():
    @nk.equation
    def spread(t, x, mu=0.3, mean=2.0):
        births = nk.average(lambda s: np.exp(-mu * s - x(t - s)) * x(t - s), nk.Gamma(mean, 2))
        return 40 * births - x(t)

    @nk.equation
    def chain(t, x, u, v, mu=0.3, mean=2.0):
        k = 2 / mean
        born = np.exp(-x(t)) * x(t)
        return 40 * v(t) - x(t), k * born - (k + mu) * u(t), k * u(t) - (k + mu) * v(t)

    ours, theirs = stability.roots(spread(), 3), stability.roots(chain(), 3)
    assert ours.equilibrium[0] == approx(theirs.equilibrium[0])
    assert list(ours) == approx(list(theirs))


def test_an_array_whose_mean_follows_a_state():
    W = np.array([[0, -3, 0.3], [2, 0, -1], [0.5, 1, -1]])

    @nk.equation(shapes={"x": 3})
    def network(t, x):
        kernel = nk.Gamma(np.array([0.5, 1, 2]) + x(t)[0] ** 2, 1)
        return W @ nk.average(lambda s: np.tanh(x(t - s)), kernel) - x(t)

    rates = np.diag([2, 1, 0.5])
    expected = ordered(np.linalg.eigvals(np.block([[-np.eye(3), W], [rates, -rates]])))
    assert list(stability.roots(network(), 6, near=0)) == approx(expected)


def test_neutral_roots_crowd_towards_their_limit():
    found = stability.roots(neutral(b=2), 6)
    assert found.limit == approx(math.log(0.6) / 0.9)
    assert "limit Re z = -0.567584" in repr(found)
    all_found(found, lambda z: z + 1 + (2 - 0.6 * z) * np.exp(-0.9 * z))

    # These come from the left, so there is no rightmost.
    found = stability.roots(neutral(a=3), 6)
    assert abs(found + 3 - 0.6 * found * np.exp(-0.9 * found)) == approx(0, abs=1e-9)
    assert found.limit - 0.02 < found[0].real < found.limit


@pytest.mark.parametrize("c", [0.6, -0.9, 0])
def test_the_critical_delay_of_a_neutral_equation(c):
    omega = math.sqrt(3 / (1 - c * c))
    expected = -np.angle((1j * omega + 1) / (1j * omega * c - 2)) % (2 * math.pi) / omega
    assert stability.critical_delay(neutral(b=2, c=c)) == approx(expected, rel=1e-9)


def test_an_echo_that_grows_is_unstable_at_any_delay():
    assert stability.critical_delay(neutral(c=-1.1)) == 0
    assert stability.critical_delay(neutral(c=0.9)) == math.inf
    chart = stability.chart(neutral(a=30), {"c": [-1.001, -0.99, 0, 0.99, 1, 1.5]})
    assert chart.stable.tolist() == [False, True, True, True, False, False]
    assert list(stability.roots(neutral(b=2, tau=0))) == approx([-3 / 0.4])


def test_a_neutral_system_with_two_lags_and_an_averaged_slope():
    @nk.equation
    def pair(t, x, y):
        slope = nk.average(lambda s: y(t - s).diff(t), nk.Gamma(0.5, 40))
        return 0.3 * x(t - 1).diff(t) - 2 * y(t - 0.7) + slope, x(t) - y(t) + x(t - 0.4).diff(t) / 5

    def delta(z):
        around = (z * (1 + z / 80) ** -40 - 2 * np.exp(-0.7 * z)) * (1 + z * np.exp(-0.4 * z) / 5)
        return z * (1 - 0.3 * np.exp(-z)) * (z + 1) - around

    all_found(stability.roots(pair(), 4), delta)


def test_the_long_run():
    for model in (gamma(a=0.2, mean=1.5, shape=4.4), neutral(b=1.2), window(far=3)):
        rate = stability.roots(model)[0].real
        assert stability.lyapunov(model, 0.9, transient=10, span=100) == approx(rate, abs=3e-3)
    diagram = stability.bifurcation(window(), lambda t: 0.5 + 0 * t, {"far": [3, 6]})
    assert diagram.extrema[diagram.values == 3] == approx(1, abs=1e-4)
    assert np.ptp(diagram.extrema[diagram.values == 6]) > 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda t, x: -sympy.Integral(abs(s - 1) * x(t - s), (s, 0, 3)), "Split the integral"),
        (lambda t, x: -nk.average(lambda s: x(t - s) / (1 + s), nk.Gamma(1, 2)), "sympy.Integral"),
        (lambda t, x: -nk.average(lambda s: x(t - s * s), nk.Uniform(1, 2)), "not linear in s"),
        (lambda t, x: -nk.average(lambda s: x(t - s), nk.Uniform(-1, 2)), "in average.*be -1"),
        (lambda t, x: -x(t) - nk.crossing(x(t) - 1), r"term crossing\(x\(t\) - 1\).*leave"),
    ],
)
def test_what_has_no_characteristic_equation_is_refused(body, words):
    with pytest.raises(ValueError, match=words):
        stability.roots(nk.equation(body)())


def test_a_shape_must_be_positive():
    with pytest.raises(ValueError, match=r"shape in average.*would be -1"):
        stability.chart(gamma(), {"shape": [-1, 2]})
