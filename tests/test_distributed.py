"""Distributed delays, against closed forms and against equations that say the same without them."""

import copy
import math
import pickle

import numpy as np
import pytest
import sympy
import torch
from scipy.integrate import quad
from scipy.special import gammainc

import nddekit as nk
from nddekit import widgets
from nddekit.backends.compiled.integrals import panels
from nddekit.engine.mesh import SPAN_RESOLUTION
from nddekit.models.pieces import Past
from nddekit.solver.simulator import Simulator

s = sympy.Symbol("s")
TIMES = np.linspace(0, 6, 7)


def slopes(model, x):
    """The derivative in each parameter of a sum that weights the times unequally."""
    loss = x @ torch.cos(torch.arange(len(x), dtype=x.dtype))
    found = torch.autograd.grad(loss, list(model.values().values()))
    return np.concatenate([part.flatten() for part in found])


def same(model, history, other, other_history, tolerance=2e-6, **options):
    """The first states agree, and so do their derivatives."""
    x = nk.solve(model, history, TIMES, **options).x[:, 0]
    expected = nk.solve(other, other_history, TIMES, **options | {"rtol": 1e-11}).x[:, 0]
    assert x.detach().numpy() == pytest.approx(expected.detach().numpy(), abs=tolerance)
    assert slopes(model, x) == pytest.approx(slopes(other, expected), rel=1e-5, abs=10 * tolerance)


def test_the_rules_are_exact_for_polynomials():
    for weights, degree in ((panels.KRONROD, 23), (panels.GAUSS, 13)):
        moments = weights @ np.vander(panels.NODES, degree + 1, increasing=True)
        assert moments == pytest.approx(1 / np.arange(1, degree + 2), abs=1e-15)


@nk.equation
def wave(t, x, y, w=1.0, mean=1.0, shape=1.0):
    """x is sin(w t), so y' is a known average."""
    return w * np.cos(w * t), nk.average(lambda s: x(t - s), nk.Gamma(mean, shape))


@pytest.mark.parametrize(
    ("w", "shape", "rtol"),
    [
        (1, 0.2, 1e-7),
        (12, 1.0, 1e-7),
        (9, 200, 1e-7),
        (3, 1e6, 1e-7),
        (3, 1e15, 1e-7),
        (2, 2.5, 1e-11),
    ],
)
def test_a_wave_is_filtered_as_the_kernel_s_transform_says(w, shape, rtol):
    model = wave(w=w, mean=0.7, shape=shape)
    y = nk.solve(model, lambda t: [np.sin(w * t), 0 * t], [0, 1.3], rtol=rtol).x[-1, 1]
    turn = -1j * w * model.mean
    gain = torch.exp(-model.shape * torch.log1p(-turn / model.shape))
    expected = (gain * (np.exp(1.3j * w) - 1) / (1j * w)).imag
    assert y.item() == pytest.approx(expected.item(), abs=2 * rtol)
    found, wanted = (torch.autograd.grad(v, [model.mean, model.shape]) for v in (y, expected))
    assert np.array(found) == pytest.approx(np.array(wanted), abs=100 * rtol)


def by_quadrature(body, kernel):
    """The same average, with a factor that is 1 for every lag but hides that from a convolution."""
    return nk.average(lambda s: body(s) * np.exp(1e-300 * s), kernel)


@pytest.mark.parametrize("average", [nk.average, by_quadrature])
def test_the_derivative_in_a_large_shape_keeps_its_digits(average):
    @nk.equation
    def squared(t, x, y, shape=1.0):
        return 3 * np.cos(3 * t), average(lambda s: x(t - s) ** 2, nk.Gamma(0.7, shape))

    for shape in (1e4, 1e6):
        model = squared(shape=shape)
        nk.solve(model, lambda t: [np.sin(3 * t), 0 * t], [0, 1.3]).x[-1, 1].backward()
        turn = 6j * 0.7 / shape
        gain = np.exp(-shape * turn * (1 - turn / 2 + turn**2 / 3))  # (1 + turn)^-shape
        by_shape = gain * turn**2 * (2 * turn / 3 - 1 / 2)
        expected = -(by_shape * (np.exp(6j * 1.3) - 1) / 6j).real / 2
        assert model.shape.grad.item() == pytest.approx(expected, rel=1e-4, abs=0)


def with_doses(average):
    @nk.equation(inputs=["dose"])
    def pair(t, x, y, dose, lag=0.3, dead=0.4, n=6.0, mean=0.8, shape=1.0):
        def body(s):
            return x(t) * np.tanh(y(t - s)) - 2 / (1 + x(t - dead - s) ** n * y(t - dead - s) ** 2)

        kernel = nk.Gamma(mean * (1 + 0.2 * np.sin(y(t))), shape)
        return dose(t - lag) - x(t) - average(body, kernel), x(t) - y(t)

    return pair


def test_the_two_methods_agree_and_so_do_forward_sensitivities():
    quick, general = with_doses(nk.average), with_doses(by_quadrature)
    assert quick.compiled.averages and not quick.compiled.integrals
    assert general.compiled.integrals and not general.compiled.averages
    for shape in (0.6, 3.3, 80):
        model, other = quick(shape=shape), general(shape=shape)
        x, expected = (nk.solve(m, 0.5, TIMES, inputs=DOSES).x[:, 0] for m in (model, other))
        assert x.detach().numpy() == pytest.approx(expected.detach().numpy(), abs=2e-6)
        wanted = slopes(other, expected)
        assert slopes(model, x) == pytest.approx(wanted, rel=1e-4, abs=1e-5)
        past = Past.constant(np.r_[[[0.5, 0.5]], np.zeros((5, 2))], 0.0)
        simulator = Simulator(quick, TIMES, inputs=DOSES)
        lanes = simulator.tangents(list(model.numbers().values()), past, np.eye(5))[0, :, 1:, 0]
        assert np.cos(np.arange(7)) @ lanes == pytest.approx(wanted, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("shape", [0.6, 3.3, 300])
def test_survival_over_the_lag_is_a_convolution_too(shape):
    def maturing(average):
        @nk.equation
        def model(t, x, mu=0.3, dead=0.4, mean=1.5, shape=1.0):
            def recruits(s):
                born = x(t - dead - s)
                return np.exp(-mu * (s + dead)) * (born * np.exp(-born) + 0.1)

            return 4 * average(recruits, nk.Gamma(mean, shape)) - x(t)

        return model

    quick, general = maturing(nk.average), maturing(by_quadrature)
    assert not quick.compiled.integrals and not general.compiled.averages
    same(quick(shape=shape), 0.2, general(shape=shape), 0.2)


@pytest.mark.parametrize("x0", [None, 1.0])
def test_an_infinite_shape_has_the_gradient_of_a_sharp_delay(x0):
    def blowflies(average):
        def rate(t, x, mean=1.9, shape=np.inf):
            return 2 * average(lambda s: x(t - s) * np.exp(-x(t - s)), mean, shape) - x(t)

        return nk.equation(rate)()

    spread = blowflies(lambda body, *kernel: nk.average(body, nk.Gamma(*kernel)))
    sharp = blowflies(lambda body, mean, shape: body(mean) + 1 / shape)
    same(spread, 0.2, sharp, 0.2, tolerance=3e-7, x0=x0)


def test_a_steep_body_over_one_long_piece_of_the_history():
    def body(x):
        return np.tanh(3e3 * (x - 0.37))

    equation = nk.equation(
        lambda t, x, y: (0, nk.average(lambda s: body(x(t - s)), nk.Gamma(1, 1)))
    )
    y = nk.solve(equation(), nk.Series([-1, 0], [[0, 0], [1, 0]]), [0, 2]).x[-1, 1].item()
    memory, _ = quad(lambda s: body(1 - s) * math.exp(-s), 0, 1, points=[0.62, 0.63, 0.64])
    assert y == pytest.approx(2 + (memory - math.exp(-1) - 1) * (1 - math.exp(-2)), abs=1e-7)


def hill(x):
    return 1 / (1 + (1.2 * x) ** 20)


def test_a_steep_body_against_a_chain_of_compartments():
    @nk.equation
    def spread(t, x, a=2.0, mean=1.5):
        return a * nk.average(lambda s: hill(x(t - s)), nk.Gamma(mean, 3)) - x(t)

    @nk.equation
    def chain(t, x, u, v, w, a=2.0, mean=1.5):
        flows = hill(x(t)) - u(t), u(t) - v(t), v(t) - w(t)
        return a * w(t) - x(t), *(3 / mean * flow for flow in flows)

    same(spread(), 0.3, chain(), [0.3, *[hill(0.3)] * 3])


def test_a_body_may_use_the_time_and_the_present_state():
    @nk.equation
    def spread(t, x, k=1.3, far=1.2):
        return nk.average(lambda s: k * np.sin(t - s + x(t - s) - x(t)), nk.Uniform(0, far))

    @nk.equation
    def plain(t, x, S, C, k=1.3, far=1.2):
        """S and C are integrals from 0 of the sine and the cosine of t + x."""
        sine, cosine = ((F(t) - F(t - far)) / far for F in (S, C))
        rate = k * (sine * np.cos(x(t)) - cosine * np.sin(x(t)))
        return rate, np.sin(t + x(t)), np.cos(t + x(t))

    same(spread(), 0.5, plain(), lambda t: [0.5 + 0 * t, -np.cos(t + 0.5), np.sin(t + 0.5)])


def test_an_integral_may_run_over_lags_or_over_times_and_its_limit_may_follow_the_state():
    def reach(x, tau):
        return tau * (1 + 0.3 * np.tanh(x))

    over_lags = nk.equation(
        lambda t, x, tau=1.1: -sympy.Integral(x(t - s), (s, 0, reach(x(t), tau)))
    )
    over_times = nk.equation(
        lambda t, x, tau=1.1: -sympy.Integral(x(s), (s, t - reach(x(t), tau), t))
    )
    plain = nk.equation(lambda t, x, X, tau=1.1: (X(t - reach(x(t), tau)) - X(t), x(t)))
    for spread in (over_lags, over_times):
        same(spread(), 1.0, plain(), lambda t: [1 + 0 * t, t])


def test_a_memory_of_the_whole_solve():
    volterra = nk.equation(lambda t, x: -sympy.Integral(x(s), (s, 0, t)))
    assert nk.solve(volterra(), 1.0, TIMES).x[:, 0] == pytest.approx(np.cos(TIMES), abs=1e-6)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda s: 100 * np.exp(-(((s - 2.345) / 0.004) ** 2)),
        lambda s: 1 / np.sqrt(s),
        lambda s: np.where(s < 2.345, s, -1),
        lambda s: np.abs(s - 2.345),
    ],
)
def test_kernels_with_a_narrow_peak_a_pole_a_jump_and_a_corner(kernel):
    equation = nk.equation(
        lambda t, x, y: (np.cos(t), sympy.Integral(kernel(s) * x(t - s), (s, 0, 9)))
    )
    y = nk.solve(equation(), lambda t: [np.sin(t), 0 * t], [0, 1]).x[-1, 1]
    points = [2.3, 2.345, 2.4]
    expected, _ = quad(lambda s: kernel(s) * (np.cos(s) - np.cos(1 - s)), 0, 9, points=points)
    assert y.item() == pytest.approx(expected, abs=1e-6)


def test_a_narrow_pulse_in_the_body_is_not_missed():
    def pulse(t):
        return np.exp(-(((t - 50) / 0.1) ** 2))

    equation = nk.equation(lambda t, y: nk.average(lambda s: pulse(t - s), nk.Gamma(2, 3)))
    y = nk.solve(equation(), 0.0, [0, 200]).x[-1].item()
    assert y == pytest.approx(0.1 * math.sqrt(math.pi), rel=1e-6)


def test_the_time_spent_above_a_threshold():
    @nk.equation
    def above(t, x, y, level=3.0, far=2.0):
        return 1, nk.average(lambda s: sympy.Heaviside(x(t - s) - level), nk.Uniform(0, far))

    model = above()
    nk.solve(model, 0.0, [0, 10]).x[-1, 1].backward()
    assert (model.level.grad.item(), model.far.grad.item()) == pytest.approx((-1, -0.5))


def test_a_washout_is_remembered_by_the_far_tail():
    @nk.equation
    def washout(t, x, y):
        return -5 * x(t), nk.average(lambda s: x(t - s), nk.Gamma(1, 1)) - 5 * y(t)

    y = nk.solve(washout(), [1, 0], [0, 25]).x[-1, 1].item()
    assert y == pytest.approx(5 / 16 * math.exp(-25), rel=1e-6, abs=0)


def test_a_narrow_pulse_in_the_history_is_not_missed():
    equation = nk.equation(lambda t, x, y: (0, nk.average(lambda s: x(t - s), nk.Uniform(0, 10))))
    x = nk.solve(equation(), lambda t: [np.exp(-(((t + 3.7) / 0.01) ** 2)), 0 * t], [0, 20]).x
    assert x[-1, 1].item() == pytest.approx(0.01 * math.sqrt(math.pi) * 6.3 / 10, rel=1e-6)


@pytest.mark.parametrize(("shape", "drain"), [(1, -0.5), (2, 0.5)])
def test_a_threshold_in_the_body_has_its_gradient(shape, drain):
    @nk.equation
    def spread(t, x, level=0.4, mean=0.8):
        return 2 * nk.average(lambda s: x(t - s) < level, nk.Gamma(mean, shape)) - x(t) - drain

    @nk.equation
    def chain(t, x, u, v, level=0.4, mean=0.8):
        flows = (x(t) < level) - u(t), u(t) - v(t)
        return 2 * [u(t), v(t)][shape - 1] - x(t) - drain, *(shape / mean * f for f in flows)

    same(spread(), 0.0, chain(), [0, 1, 1], tolerance=1e-5)


DOSES = {"dose": nk.Impulses([0, 2.2], [1.0, 2.0])}


@nk.equation(inputs=["dose"])
def dosed(t, x, dose, lag=0.3, near=0.4, far=1.3):
    return dose(t - lag) - nk.average(lambda s: x(t - s), nk.Uniform(near, far))


def test_doses_that_pass_through_a_window():
    @nk.equation(inputs=["dose"])
    def plain(t, x, X, dose, lag=0.3, near=0.4, far=1.3):
        return dose(t - lag) - (X(t - near) - X(t - far)) / (far - near), x(t)

    same(dosed(), 0.0, plain(), 0.0, inputs=DOSES)


@nk.equation(inputs=["dose"])
def bolus(t, x, y, dose, lag=0.3, dead=0.0, shape=1.0):
    return dose(t - lag), nk.average(lambda s: x(t - s), nk.Gamma(1, shape))


@nk.equation(inputs=["dose"])
def late_bolus(t, x, y, dose, lag=0.3, dead=0.0, shape=1.0):
    return dose(t - lag), nk.average(lambda s: x(t - dead - s) ** 2, nk.Gamma(1, shape))


@nk.equation(inputs=["dose"])
def general_bolus(t, x, y, dose, lag=0.3, dead=0.0, shape=1.0):
    return dose(t - lag), by_quadrature(lambda s: x(t - dead - s), nk.Gamma(1, shape))


@pytest.mark.parametrize(
    ("equation", "dead", "shape"),
    [
        *((bolus, 0.0, shape) for shape in (0.02, 0.3, 1.0, 1.5)),
        (late_bolus, 0.2, 0.1),
        (general_bolus, 0.0, 0.1),
        (general_bolus, 0.2, 0.4),
    ],
)
def test_a_dose_that_enters_a_kernel_at_its_pole(equation, dead, shape):
    model = equation(dead=dead, shape=shape)
    nk.solve(model, 0.0, [0, 2], inputs={"dose": nk.Impulses([0])}).x[-1, 1].backward()
    expected = -gammainc(shape, (1.7 - dead) * shape)
    assert model.lag.grad.item() == pytest.approx(expected, rel=5e-5)
    assert not dead or model.dead.grad.item() == pytest.approx(expected, rel=5e-5)


@nk.equation
def growing(t, x, y, level=0.5, shape=1.0):
    return 1 + x(t), nk.average(lambda s: x(t - s) > level, nk.Gamma(1, shape))


@pytest.mark.parametrize("shape", [0.1, 1.0])
def test_a_threshold_that_enters_a_kernel_at_its_pole(shape):
    model = growing(shape=shape)
    nk.solve(model, 0.0, [0, 2]).x[-1, 1].backward()
    expected = -gammainc(shape, (2 - math.log(1.5)) * shape) / 1.5
    assert model.level.grad.item() == pytest.approx(expected, rel=2e-5)


def test_a_dose_into_a_fast_state_whose_outflow_is_averaged():
    @nk.equation(inputs=["dose"])
    def absorbed(t, x, y, dose, lag=0.5, rate=1e5):
        outflow = nk.average(lambda s: rate * x(t - s), nk.Gamma(1, 1))
        return dose(t - lag) - rate * x(t), outflow

    model = absorbed()
    nk.solve(model, 0.0, [0, 3], inputs={"dose": nk.Impulses([0])}, atol=1e-12).x[-1, 1].backward()
    assert model.lag.grad.item() == pytest.approx(-math.exp(1e-5 - 2.5), rel=1e-4)


@pytest.mark.parametrize("rate", [-1, -1.7])
def test_a_past_that_grows_nearly_as_fast_as_the_tail_fades(rate):
    fading = nk.equation(lambda t, x, b=1.0: b * nk.average(lambda s: x(t - s), nk.Gamma(1, 2)))
    x = nk.solve(fading(b=rate * (1 + rate / 2) ** 2), lambda t: np.exp(rate * t), [0, 1]).x
    assert x[-1].item() == pytest.approx(math.exp(rate), rel=1e-6)


def test_a_stiff_equation_with_a_brief_transient():
    def rate(t, x, memory):
        return -3e3 * (x(t) - np.cos(t) + memory / 2)

    @nk.equation
    def spread(t, x, mean=0.8):
        return rate(t, x, nk.average(lambda s: x(t - s), nk.Gamma(mean, 1)))

    chain = nk.equation(lambda t, x, u, mean=0.8: (rate(t, x, u(t)), (x(t) - u(t)) / mean))
    same(spread(), 0.0, chain(), 0.0)


@pytest.mark.parametrize("shape", [1, 2])
def test_events_that_pass_through_a_gamma_kernel(shape):
    def rate(t, v, drive, memory):
        return drive - v(t) - 0.4 * memory - v(t) * nk.crossing(v(t) - 1)

    @nk.equation
    def spread(t, v, drive=1.6, mean=0.8):
        return rate(t, v, drive, nk.average(lambda s: v(t - s), nk.Gamma(mean, shape)))

    @nk.equation
    def chain(t, v, a, b, drive=1.6, mean=0.8):
        flows = v(t) - a(t), a(t) - b(t)
        return rate(t, v, drive, [a(t), b(t)][shape - 1]), *(shape / mean * f for f in flows)

    same(spread(), 0.0, chain(), 0.0, tolerance=1e-5)


def test_neutral_terms_inside_and_beside_a_window():
    @nk.equation
    def spread(t, x, c=0.4, near=0.4, far=1.3):
        slope = nk.average(lambda s: x(t - s).diff(t), nk.Uniform(near, far))
        return c * x(t - 0.77).diff(t) - x(t) - slope

    @nk.equation
    def plain(t, x, c=0.4, near=0.4, far=1.3):
        return c * x(t - 0.77).diff(t) - x(t) - (x(t - near) - x(t - far)) / (far - near)

    same(spread(), 1.0, plain(), 1.0)


@pytest.mark.parametrize("gap", np.linspace(-1.6, 1.6, 9))
def test_a_jump_leaves_the_kernel_all_but_when_a_breakpoint_enters_it(gap):
    """x falls from 2 to 1 in the history. So z gains 1 for each unit of the delay."""

    @nk.equation
    def gathering(t, x, z, tau=2.1):
        return 0, nk.average(lambda s: x(t - s), nk.Uniform(tau, tau + 1))

    span = 8
    fall = -1 + gap * SPAN_RESOLUTION * span
    history = nk.Series([-5, fall, 0], [[2, 0], [1, 0], [1, 0]], "previous")
    model = gathering()
    nk.solve(model, history, [0, span]).x[-1, 1].backward()
    assert model.tau.grad.item() == pytest.approx(1, rel=1e-6)


def test_an_input_that_steps_is_averaged():
    @nk.equation(inputs=["u"])
    def spread(t, x, u, mean=0.8, dead=0.3):
        return nk.average(lambda s: u(t - dead - s), nk.Gamma(mean, 1)) - x(t)

    @nk.equation(inputs=["u"])
    def chain(t, x, m, u, mean=0.8, dead=0.3):
        return m(t) - x(t), (u(t - dead) - m(t)) / mean

    steps = nk.Series([0, 1, 2.5, 6], [0, 1, -1, -1], kind="previous")
    same(spread(), 0.0, chain(), 0.0, inputs={"u": steps})


def test_arrays_with_a_mean_for_each_state():
    W = np.array([[0, -1.5, 0.3], [1, 0, -1], [0.5, 1, -1]])

    @nk.equation(shapes={"x": 3, "means": 3})
    def spread(t, x, means=(0.5, 1.0, 1.5), mean=0.7):
        each = nk.average(lambda s: np.tanh(x(t - s)), nk.Gamma(means, 1))
        return W @ each - nk.average(lambda s: x(t - s), nk.Gamma(mean, 1))

    @nk.equation(shapes={"x": 3, "a": 3, "b": 3, "means": 3})
    def chain(t, x, a, b, means=(0.5, 1.0, 1.5), mean=0.7):
        return W @ a(t) - b(t), (np.tanh(x(t)) - a(t)) / means, (x(t) - b(t)) / mean

    start = np.array([1.0, -0.5, 0.2])
    same(spread(), start, chain(), np.r_[start, np.tanh(start), start])
    assert len(spread.lowered.integrands) == 4  # the second average's three terms share their nodes


@nk.equation
def maturing(t, x, r=1.2, mean=2.0, shape=4.4):
    return r * x(t) * (1 - nk.average(lambda s: x(t - s), nk.Gamma(mean, shape)))


def test_the_quadrature_breeds_no_breakpoints():
    assert nk.solve(maturing(), 0.5, [0, 30]).breakpoints.tolist() == [0, 2]


def test_forward_sensitivities_agree_with_the_sweep():
    model = dosed()
    x = nk.solve(model, 0.0, TIMES, inputs=DOSES).x[:, 0]
    past = Past.constant(np.zeros((4, 1)), 0.0)
    simulator = Simulator(model.equation, TIMES, inputs=DOSES)
    lanes = simulator.tangents(list(model.numbers().values()), past, np.eye(3))[0, :, 1:, 0]
    assert np.cos(np.arange(7)) @ lanes == pytest.approx(slopes(model, x), abs=1e-5)


def test_a_batch_is_its_members():
    shapes = [0.7, 4.4, 50]
    model = maturing(shape=shapes)
    x = nk.solve(model, np.cos, TIMES).x
    x[-1].sum().backward()
    for i, shape in enumerate(shapes):
        one = maturing(shape=shape)
        alone = nk.solve(one, np.cos, TIMES).x
        alone[-1].backward()
        assert torch.allclose(x[:, i], alone, atol=1e-7)
        assert model.shape.grad[i].item() == pytest.approx(one.shape.grad.item(), rel=1e-4)


def test_a_solution_is_continued_with_its_gradient():
    model = maturing()
    whole = nk.solve(model, 0.5, TIMES).x[3:, 0]
    continued = nk.solve(model, nk.solve(model, 0.5, [0, 3]), TIMES[3:]).x[:, 0]
    assert torch.allclose(continued, whole, atol=1e-6)
    assert slopes(model, continued) == pytest.approx(slopes(model, whole), rel=1e-4)


@pytest.mark.parametrize("kind", ["previous", "linear", "cubic"])
def test_every_sample_of_a_history_gets_its_gradient(kind):
    values = torch.tensor([0.3, 0.9, 0.1, 0.5, 0.7], dtype=torch.float64, requires_grad=True)

    def loss():
        history = nk.Series([-9, -4, -2, -1, 0], values, kind=kind)
        return nk.solve(maturing(), history, [0, 3], rtol=1e-9).x[-1, 0]

    assert nk.check_gradient(loss, {"values": values}, rtol=1e-5)


def test_fit_puts_the_ends_of_a_window_in_order():
    t = np.linspace(0, 6, 25)
    data = nk.solve(dosed(), 0.0, t, inputs=DOSES).x.detach().numpy()
    data = np.random.default_rng(0).normal(data, 0.005)
    options = {"history": 0.0, "inputs": DOSES, "fixed": ["lag"], "process_noise": False}
    fit = nk.fit(dosed(near=2, far=1), t, data, **options)
    assert fit.interval("near") == pytest.approx((0.4, 0.4), abs=0.06)
    assert fit.interval("far") == pytest.approx((1.3, 1.3), abs=0.06)


def test_fit_says_whether_a_delay_is_sharp():
    t = np.linspace(0, 8, 33)
    options = {"history": np.cos, "fixed": ["r"], "process_noise": False}
    for shape, words in ((4.4, "The delay is spread out"), (math.inf, "A sharp delay fits")):
        data = nk.solve(maturing(shape=shape), np.cos, t).x.detach().numpy()
        data = data + 0.02 * (-1) ** np.arange(len(t))[:, None]  # noise that favours no shape
        fit = nk.fit(maturing(mean=1, shape=1), t, data, **options)
        assert fit.params["mean"] == pytest.approx(2, abs=0.03)
        low, high = fit.interval("shape", level=0.999)
        assert 3 < low < shape <= high
        assert words in fit.notes[0]


def test_training_and_the_explorer_keep_a_shape_positive():
    data = nk.solve(maturing(shape=0.2), 0.5, TIMES).x.detach()
    record = nk.train(
        maturing(shape=1), TIMES, data, history=0.5, fixed=["r", "mean"], lr=2, epochs=2
    )
    assert 0 < record.params["shape"][1] < 0.01
    explorer = widgets.explore(maturing(), 0.5, TIMES)
    assert explorer.update(**{name: slider.min for name, slider in explorer.sliders.items()})


def test_fixed_steps_and_noise_take_it():
    exact = nk.solve(maturing(), 0.5, [0, 4]).x[-1].item()
    fixed = nk.solve(maturing(), 0.5, [0, 4], method="rk4", dt=0.1).x[-1].item()
    faint = nk.solve(maturing(), 0.5, [0, 4], noise={"x": 1e-6}, seed=0).x[-1].item()
    assert (fixed, faint) == pytest.approx((exact, exact), abs=1e-4)


def test_a_body_that_cancels_to_rounding_is_no_trouble():
    equation = nk.equation(lambda t, x: nk.average(lambda s: x(t - s) - x(t), nk.Gamma(1, 2)))
    x = nk.solve(equation(), lambda t: np.sin(t) ** 2 + np.cos(t) ** 2, [0, 5]).x
    assert x[-1].item() == pytest.approx(1, abs=1e-10)


def test_kernels_of_no_width_are_sharp_delays():
    window = nk.equation(lambda t, x, a=1, b=1: -nk.average(lambda s: x(t - s), nk.Uniform(a, b)))
    assert nk.solve(window(), 1.0, [0, 1.5]).x[-1].item() == pytest.approx(-0.375, abs=1e-7)
    logistic = 1 / (1 + math.exp(-1.2))
    model = maturing(mean=0)
    x = nk.solve(model, 0.5, [0, 1]).x[-1]
    assert x.item() == pytest.approx(logistic, abs=1e-6)
    by_mean = 1.2 * logistic * (1 - logistic) * math.log((1 + math.exp(1.2)) / 2)
    assert torch.autograd.grad(x, model.mean)[0].item() == pytest.approx(by_mean, rel=1e-5)


def test_a_kernel_that_is_far_shorter_than_the_steps():
    spread = nk.equation(lambda t, x, mean=1e-3: -nk.average(lambda s: x(t - s), nk.Gamma(mean, 1)))
    chain = nk.equation(lambda t, x, u, mean=1e-3: (-u(t), (x(t) - u(t)) / mean))
    same(spread(), 1.0, chain(), 1.0)


def test_a_root_of_a_state_that_leaves_zero():
    root = nk.equation(lambda t, x, y: (1, nk.average(lambda s: np.sqrt(x(t - s)), nk.Gamma(1, 1))))
    expected, _ = quad(lambda u: math.sqrt(u) * (1 - math.exp(u - 2)), 0, 2)
    assert nk.solve(root(), 0.0, [0, 2]).x[-1, 1].item() == pytest.approx(expected, rel=1e-6)


def test_models_and_solutions_are_copied():
    solution = nk.solve(maturing(), np.cos, TIMES)
    for copied in (copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))):
        assert torch.equal(nk.solve(copied(maturing()), np.cos, TIMES).x, solution.x)
        assert torch.allclose(copied(solution)(TIMES), solution.x)


def test_it_is_shown_as_it_was_written():
    assert "average(lambda s: x(t - s), Gamma(mean, shape))" in repr(maturing)
    assert r"\left\langle x{\left(t - s \right)} \right\rangle_{s \sim " in maturing.latex()
    integral = nk.equation(lambda t, x, tau=1: sympy.Integral(x(t - s) + 1, (s, 0, tau)) ** 2)
    assert r"\left(\int_{0}^{\tau} \left(x{\left(t - s \right)} + 1\right)\, ds" in integral.latex()
    assert maturing.delay_parameters == ("mean",)
    assert dosed.durations == ("lag", "near", "far")


def twice(t, x):
    def memory(t):
        return nk.average(lambda s: x(t - s), nk.Gamma(1, 2))

    return nk.average(lambda s: memory(t - s), nk.Gamma(1, 2))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (twice, "state of its own"),
        (lambda t, x: sympy.Integral(x(t - s), (s, 0, sympy.oo)), "nk.Gamma"),
        (lambda t, x: sympy.Integral(x(t - s), s), "two limits"),
        (lambda t, x: nk.average(lambda s: x(t - s), nk.Gamma(1, 0)), "positive shape"),
        (lambda t, x: nk.average(x(t), nk.Gamma(1, 2)), "a function of the lag"),
        (lambda t, x: nk.average(lambda s: nk.crossing(x(t - s)), nk.Gamma(1, 2)), "an event"),
    ],
)
def test_what_cannot_be_read_is_refused(body, words):
    with pytest.raises((ValueError, TypeError), match=words):
        nk.equation(body)


def test_what_cannot_be_solved_is_refused():
    with pytest.raises(ValueError, match="shape is -1"):
        nk.solve(maturing(shape=-1), 0.5, [0, 1])
    with pytest.raises(ValueError, match=r"x\(t - mean\) is -1"):
        nk.solve(maturing(mean=-1), 0.5, [0, 1])
    with pytest.raises(ValueError, match=r"average.*Leave the option out"):
        nk.solve(maturing(), 0.5, [0, 1], gradient="backprop")
    with pytest.raises(ValueError, match=r"average.*backward"):
        nk.adjoint_equation(maturing())

    @nk.equation(inputs=["dose"])
    def transit(t, x, dose):
        return nk.average(lambda s: dose(t - s), nk.Gamma(1, 2))

    with pytest.raises(ValueError, match="state of their own"):
        nk.solve(transit(), 0.0, [0, 1], inputs=DOSES)
    with pytest.raises(ValueError, match="end of its Series"):
        nk.solve(transit(), 0.0, [0, 1], inputs={"dose": nk.Series([0, 0.9], [1, 2])})


def test_a_corner_under_a_gamma_kernel():
    """x is t, so with the shape 1 the average is T - 1 + exp(-T), where T is t - p."""

    @nk.equation
    def excess(t, x, y, p=1.3):
        return 1, nk.average(lambda s: np.maximum(x(t - s) - p, 0), nk.Gamma(1, 1))

    model = excess()
    y = nk.solve(model, 0.0, [0, 4]).x[-1, 1]
    y.backward()
    assert y.item() == pytest.approx(2.7**2 / 2 - 2.7 + 1 - math.exp(-2.7), abs=1e-6)
    assert model.p.grad.item() == pytest.approx(1 - 2.7 - math.exp(-2.7), abs=1e-5)


@pytest.mark.parametrize("over_lags", [True, False])
def test_abel_s_kernel_from_the_start(over_lags):
    @nk.equation
    def memory(t, x, y, p=1.3):
        body = x(t - s) / sympy.sqrt(s) if over_lags else x(s) / sympy.sqrt(t - s)
        return p, sympy.Integral(body, (s, 0, t))

    model = memory()
    y = nk.solve(model, [1.0, 0.0], [0, 2]).x[-1, 1]
    y.backward()
    assert y.item() == pytest.approx(4 / 3 * 2**1.5 + 1.3 * 8 / 15 * 2**2.5, abs=1e-6)
    assert model.p.grad.item() == pytest.approx(8 / 15 * 2**2.5, abs=1e-5)


MOSTLY_WET = {
    "a product": lambda wet, c: 1.0 * (nk.average(wet, nk.Uniform(0, 2)) > c),
    "where": lambda wet, c: np.where(nk.average(wet, nk.Uniform(0, 2)) > c, 1, 0),
    "Piecewise": lambda wet, c: sympy.Piecewise(
        (1, nk.average(wet, nk.Uniform(0, 2)) > c), (0, True)
    ),
    "Integral": lambda wet, c: 1.0 * (sympy.Integral(1.0 * wet(s), (s, 0, 2)) > 2 * c),
}


@pytest.mark.parametrize("name", MOSTLY_WET)
def test_a_comparison_of_the_average_of_a_comparison(name):
    @nk.equation(inputs=["rain"])
    def mould(t, x, rain, share=0.5):
        return MOSTLY_WET[name](lambda s: rain(t - s) > 0, share)

    model = mould()
    rain = nk.Series([0, 2, 3.5, 10], [0, 3, 0, 0], kind="previous")
    x = nk.solve(model, 0.0, [0, 10], inputs={"rain": rain}).x[-1]
    assert x.item() == pytest.approx(1.5)  # from 2 + 2 share until 5.5 - 2 share
    assert slopes(model, x) == pytest.approx([-4], rel=1e-5)
    assert ", rain(t - s) > 0), (0, True))" in str(mould)
