"""A switch whose argument comes to rest just on its threshold, or leaves from there."""

import numpy as np
import pytest
import sympy
from pytest import approx
from scipy.special import gammainc

import nddekit as nk


def either(condition, on=1.0, off=0.0):
    return np.where(condition, on, off)


def check(model, span, exact, history=0.0, tolerance=1e-6, **options):
    """The last state at the end, and its derivative in p, against a closed form."""
    for value in (0.93, 1.1234, 1.4):
        at_value = model(p=value)
        x = nk.solve(at_value, history, [0, span], **options).x[-1].reshape(-1)[-1]
        x.backward()
        slope = (exact(value + 1e-6) - exact(value - 1e-6)) / 2e-6
        assert [x.item(), at_value.p.grad.item()] == approx([exact(value), slope], abs=tolerance)


RATES = {
    "daylight": (lambda t, x, p: either(np.maximum(np.sin(p * t), 0) > 0), lambda p: np.pi / p),
    "onset": (lambda t, x, p: either(np.maximum(t - p, 0) > 0), lambda p: 4 - p),
    "offset": (lambda t, x, p: either(np.maximum(p - t, 0) > 0), lambda p: p),
    "half at rest": (lambda t, x, p: sympy.Heaviside(sympy.Max(p - t, 0)), lambda p: 2 + p / 2),
    "saturation": (
        lambda t, x, p: either(np.clip(p * x, 0, 1) >= 1, 0.2, 1),
        lambda p: 0.8 + 0.8 / p,
    ),
    "overflow": (
        lambda t, x, p: either(np.maximum(p * x - 1, 0) > 0, 0.2, 1),
        lambda p: 0.8 + 0.8 / p,
    ),
    "top stair": (lambda t, x, p: np.floor(np.minimum(p * t, 2)), lambda p: 8 - 3 / p),
}


@pytest.mark.parametrize("name", RATES)
def test_an_argument_that_is_clipped(name):
    rate, exact = RATES[name]
    check(nk.equation(lambda t, x, p=1.0: rate(t, x(t), p)), 4, exact)


INPUTS = {
    "rain": (lambda u: either(u > 0), [0, 0, 0.3, 0], lambda p: 1.4 * (1.4 + p)),
    "flat top": (lambda u: either(sympy.Eq(u, 1)), [0, 0.1, 1, 1, 0.3], lambda p: 0.7 * (1.75 + p)),
    "never above": (lambda u: either(u > 0.9), [0, 0.1, 0.9, 0.9, 0.3], lambda p: 0),
    "only touching": (lambda u: either(u > 0), [1, 0.3, 0, 0.7], lambda p: 12.5),
    "through a sample": (np.sign, [1, 0.3, 0, -0.7], lambda p: (p + 1.4) ** 2 - 12.5),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_that_is_flat(name):
    switch, values, exact = INPUTS[name]
    series = nk.Series([*0.7 * np.arange(len(values)), 9], [*values, values[-1]])
    model = nk.equation(inputs=["u"])(lambda t, x, u, p=1.0: t * switch(u(t - p)))
    check(model, 5, exact, inputs={"u": series})


def test_a_stock_that_ran_out_a_delay_ago():
    @nk.equation
    def stock(t, x, days, p=1.0):
        return either(x(t) > 0, -p), either(x(t - 1) > 0)

    check(stock, 5, lambda p: 1 + 1 / p, history=[1.0, 0.0])


GENTLE = {
    "a ramp": (lambda t, x, p: np.maximum(t - p, 0), lambda t, x, p: x(t) > 0),
    "a delayed ramp": (lambda t, x, p: np.maximum(t - p + 0.5, 0), lambda t, x, p: x(t - 0.5) > 0),
    "a lag to learn": (lambda t, x, p: t, lambda t, x, p: x(t - p) > 0),
    "a Hill function": (
        lambda t, x, p: either(t > p),
        lambda t, x, p: x(t) ** 4 / (1 + x(t) ** 4) > 0,
    ),
    "an average": (
        lambda t, x, p: either(t > p),
        lambda t, x, p: nk.average(lambda s: x(t - s), nk.Gamma(1, 2.5)) > 0,
    ),
    "a cube": (lambda t, x, p: 1, lambda t, x, p: (x(t) - p) ** 3 > 0),
    "a weir": (lambda t, x, p: 1, lambda t, x, p: p * np.sqrt(np.maximum(x(t) - p, 0)) > 0),
    "a square that ends": (
        lambda t, x, p: 1,
        lambda t, x, p: p * np.maximum(4 - p - x(t), 0) ** 2 > 0,
    ),
}


@pytest.mark.parametrize("name", GENTLE)
def test_an_argument_with_no_speed_at_its_threshold(name):
    rate, condition = GENTLE[name]
    model = nk.equation(lambda t, x, y, p=1.0: (rate(t, x, p), either(condition(t, x, p))))
    check(model, 4, lambda p: 4 - p)


def test_a_dose_that_reaches_a_third_compartment():
    @nk.equation(inputs=["dose"])
    def chain(t, gut, blood, site, alarm, dose, p=1.0):
        onset = t * nk.crossing(site(t)) + either(site(t) > 0, 2)
        return dose(t - p) - gut(t), gut(t) - blood(t), blood(t) - site(t), onset

    check(chain, 4, lambda p: 7.5 - p, inputs={"dose": nk.Impulses([0.5], 1.0)})


@pytest.mark.parametrize("tau", [0.0, 0.7])
@pytest.mark.parametrize("length", [4, 5, 7, 12])
def test_the_end_of_a_long_transit_chain(length, tau):
    @nk.equation(shapes={"A": length}, inputs=["dose"])
    def transit(t, A, y, dose, p=1.0):
        return np.concatenate([[dose(t - p)], A(t)[:-1]]) - A(t), either(A(t - tau)[-1] > 0)

    check(transit, 4, lambda p: 3.5 - p - tau, inputs={"dose": nk.Impulses([0.5], 100.0)})


@pytest.mark.parametrize("level", [0, 1e-4, 0.03])
def test_a_threshold_on_the_mean_of_a_downpour(level):
    """It is on from 1 + level p / 3 until as long before 1.5 + p."""

    @nk.equation(inputs=["rain"])
    def mould(t, y, rain, p=1.0):
        return either(nk.average(lambda s: rain(t - s), nk.Uniform(0, p)) > level)

    inputs = {"rain": nk.Series([0, 1, 1.5, 9], [0, 3, 0, 0], kind="previous")}
    check(mould, 4, lambda p: 0.5 + p - 2 * level * p / 3, tolerance=1e-5, inputs=inputs)


@pytest.mark.parametrize("rtol", [1e-7, 1e-10])
def test_rounding_does_not_throw_a_switch_to_and_fro_as_it_leaves_rest(rtol):
    @nk.equation(inputs=["u"])
    def chain(t, a, b, c, y, u, p=1.0):
        signs = np.sign(u(t - p)) + np.sign(b(t)) + either(c(t - 0.7) > 0)
        arrivals = t * nk.crossing(b(t - 0.7)) + t * nk.crossing(c(t - 0.7))
        return u(t - p) - a(t), a(t) - b(t), b(t) - c(t), signs + 2 * arrivals

    inputs = {"u": nk.Series([0, 1, 9], [0, 0, 5])}
    check(chain, 4, lambda p: 15.1 + p, inputs=inputs, rtol=rtol)


def test_a_window_over_a_state_that_has_only_just_left_zero():
    @nk.equation
    def model(t, a, b, y, p=1.0):
        seen = np.sign(nk.average(lambda s: a(t - s), nk.Uniform(0.7, 2)))
        return np.maximum(t - p, 0) - a(t), a(t) - b(t), seen + np.sign(b(t))

    check(model, 2.5, lambda p: 4.3 - 2 * p)


def test_an_onset_that_a_continuation_is_yet_to_read_is_refused():
    @nk.equation
    def infusion(t, x, y, p=1.5):
        return np.maximum(t - p, 0), either(x(t - 1) > 0)

    def slope(cut):
        model = infusion()
        nk.solve(model, nk.solve(model, 0.0, [0, cut]), [cut, 4]).x[-1, 1].backward()
        return model.p.grad.item()

    assert [slope(0.5), slope(1.4), slope(2.7)] == approx([-1, -1, -1])
    with pytest.raises(NotImplementedError, match="has left zero"):
        slope(2.0)


def entered(span, kernel):
    """The integral over a span of the share of a kernel that a unit step has entered."""
    if isinstance(kernel, nk.Uniform):
        return span - (kernel.low + kernel.high) / 2
    reach = kernel.shape * span / kernel.mean
    return span * gammainc(kernel.shape, reach) - kernel.mean * gammainc(kernel.shape + 1, reach)


KERNELS = [nk.Gamma(1, 2), nk.Gamma(1, 0.5), nk.Uniform(0.2, 1)]
UNDER_A_KERNEL = {
    "leaving rest": (lambda t, p: either(t > p), lambda x, p: x > 0),
    "leaving it gently": (lambda t, p: np.maximum(t - p, 0), lambda x, p: x > 0),
    "clipped": (lambda t, p: 1, lambda x, p: np.maximum(x - p, 0) > 0),
}


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("name", UNDER_A_KERNEL)
def test_an_argument_that_is_flat_under_a_kernel(name, kernel):
    rate, condition = UNDER_A_KERNEL[name]

    @nk.equation
    def model(t, x, y, p=1.0):
        return rate(t, p), nk.average(lambda s: either(condition(x(t - s), p)), kernel)

    check(model, 4, lambda p: entered(4 - p, kernel))


def test_the_rainy_share_of_the_past():
    kernel = nk.Gamma(1, 2)

    @nk.equation(inputs=["rain"])
    def model(t, wet, rain, p=1.0):
        return nk.average(lambda s: either(rain(t - p - s) > 0), kernel)

    inputs = {"rain": nk.Series([0, 0.5, 1, 2, 9], [0, 0, 1, 0, 0])}
    check(model, 5, lambda p: entered(4.5 - p, kernel) - entered(3 - p, kernel), inputs=inputs)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_switch_that_falls_on_a_kernel_s_breakpoint_by_chance_keeps_its_own_gradient(sign):
    @nk.equation
    def shifts(t, x, y, on=2.0, far=2.0):
        memory = nk.average(lambda s: x(t - s), nk.Uniform(0, far))
        return 1 - memory, either(sign * (t % 5 - on) > 0)

    model = shifts()
    nk.solve(model, 0.0, [0, 4]).x[-1, 1].backward()
    assert [model.on.grad.item(), model.far.grad.item()] == approx([-sign, 0], abs=1e-6)


@pytest.mark.parametrize(("tau", "other"), [(0, 1), (1, 1), (1, 2)])
def test_an_onset_that_shares_its_instant_with_an_unrelated_jump(tau, other):
    @nk.equation
    def model(t, x, y, p=1.0, other=1.0):
        return np.maximum(t - p, 0), either(x(t - tau) > 0) + 2 * either(t > other)

    both = model(other=other)
    nk.solve(both, 0.0, [0, 4]).x[-1, 1].backward()
    assert [both.p.grad.item(), both.other.grad.item()] == approx([-1, -2])
